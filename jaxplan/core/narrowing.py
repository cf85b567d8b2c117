"""NumPy values in the dtypes that JAX takes. A value may be rounded, but never becomes another."""

from typing import Any

import jax
import numpy as np

from jaxplan.core.errors import InputShapeMismatch

ENABLE_X64 = (
    'Enable float64 and int64 with jax.config.update("jax_enable_x64", True), or with '
    "precision: float64 in a config."
)
FILL_MASK = "Fill it first, as in x.filled(np.nan), or pass x.data and x.mask as two arrays."


class DoesNotFit(InputShapeMismatch, OverflowError):
    """A value would wrap, overflow, vanish or lose its mask on its way to the device."""


def is_masked(leaf: Any) -> bool:
    """Whether `leaf` is an array that hides an element."""
    return isinstance(leaf, np.ndarray) and type(leaf) is not np.ndarray and np.ma.is_masked(leaf)


def check_unmasked(leaf: Any, what: str = "a value", node: str | None = None) -> None:
    if is_masked(leaf):
        problem = f"{what} is a masked array, and JAX would use the numbers under its mask."
        raise DoesNotFit(problem, FILL_MASK, node)


def is_wide(leaf: Any) -> bool:
    """Whether `leaf` is a NumPy value of more bits than the precision in use has."""
    return (
        isinstance(leaf, np.ndarray | np.generic)
        and leaf.dtype.kind in "iufc"
        and leaf.itemsize == (16 if leaf.dtype.kind == "c" else 8)
        and not jax.enable_x64.value
    )


def narrow(
    value: Any,
    dtype: Any = None,
    what: str = "a value",
    node: str | None = None,
    is_part: bool = False,
) -> Any:
    """A NumPy value or a number in `dtype`, or else in the precision in use. It may not be a copy.

    Raises `DoesNotFit`, which calls it `what`, if an element is masked, an integer would wrap, a
    finite number would be infinite, or all that is not zero would be. The last is only rounding
    if the value `is_part` of a larger one.
    """
    check_unmasked(value, what, node)
    source = value if isinstance(value, np.generic) else np.asarray(value)
    if dtype is None:
        dtype = int if source.dtype == object else source.dtype.newbyteorder("=")
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if source.dtype == dtype:
        return source
    with np.errstate(all="ignore"):
        converted = None if source.dtype == object else source.astype(dtype)
    if converted is None:
        lost = np.ones(source.shape, bool)  # A Python integer of more than 64 bits.
    elif dtype.kind in "iub":
        lost = converted != source
    else:
        lost = ~np.isfinite(converted)
        lost = lost & np.isfinite(source) if lost.any() else lost
        if not (is_part or converted.any()):
            lost = source != 0
    if lost.any():
        number = np.asarray(source)[lost][0]
        fix = "Scale the value, or declare a wider dtype." if jax.enable_x64.value else ENABLE_X64
        raise DoesNotFit(f"{what} holds {number}, which does not fit in {dtype}.", fix, node)
    return converted


def as_declared(given: Any) -> np.dtype:
    """`np.dtype(given)`, which remembers if 64 bits were asked for by name.

    Python's `float`, `int` and `complex` stand for the precision in use, but NumPy makes the same
    dtypes of them as of "float64", "int64" and "complex128".
    """
    dtype = np.dtype(given)
    is_python = given is float or given is int or given is complex
    is_python |= isinstance(given, str) and given in ("float", "int", "complex")
    if is_python or dtype.name not in ("float64", "int64", "uint64", "complex128"):
        return dtype
    return np.dtype(dtype.name, metadata={"needs_x64": True})


def needs_x64(dtype: np.dtype | None) -> bool:
    """Whether `as_declared` made this dtype from a name for 64 bits."""
    return dtype is not None and "needs_x64" in (dtype.metadata or ())
