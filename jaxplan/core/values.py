"""Which leaves of a pytree are data, and which are static.

Arrays and numbers are data. Everything else is static. Python numbers held by an Equinox module
are static too, as they are to Equinox: they are settings such as `Dropout.inference`.
"""

import functools
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

from jaxplan.core.narrowing import is_wide, narrow

PyTree: TypeAlias = Any
"""Nested containers of arrays and other leaves. Python's types cannot say more than that."""


def is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OUSMm"
    return isinstance(leaf, jax.Array)


def is_number(leaf: object) -> bool:
    """Whether `leaf` is a Python number. (`np.float64` subclasses `float`, but is an array.)"""
    return isinstance(leaf, int | float | complex) and not isinstance(leaf, np.generic)


def is_inexact(leaf: Any) -> bool:
    """Whether an array, or an array's type, can have a derivative."""
    return jax.dtypes.issubdtype(leaf.dtype, np.inexact)


def is_float(leaf: Any) -> bool:
    """Whether any leaf is an array that can have a derivative."""
    return is_array(leaf) and is_inexact(leaf)


def flatten(tree: PyTree) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose own annotation type checkers cannot resolve."""
    return jax.tree.flatten(tree)


def is_module(value: object) -> bool:
    # Importing Equinox takes 0.2 s, and there can be no module unless somebody has.
    return isinstance(value, getattr(sys.modules.get("equinox"), "Module", ()))


def data_mask(tree: PyTree) -> list[bool]:
    """For each leaf of `tree`, whether it is data."""
    mask: list[bool] = []
    for item in jax.tree.leaves(tree, is_leaf=is_module):
        if is_module(item):
            mask += map(is_array, jax.tree.leaves(item))
        else:
            mask.append(is_array(item) or is_number(item))
    return mask


def native(leaf: Any) -> Any:
    """`leaf` in this machine's byte order, the only one that JAX takes. Files may have another."""
    if isinstance(leaf, np.ndarray) and not leaf.dtype.isnative:
        return leaf.astype(leaf.dtype.newbyteorder())
    return leaf


class HostFloat(np.float64):
    """A Python float from host code: all its digits on the host, weakly typed on the device."""


def to_jax(leaf: Any, what: str = "a value", node: str | None = None) -> jax.Array:
    """A data leaf as a JAX array. Python numbers become weakly typed. Errors call it `what`."""
    if isinstance(leaf, jax.Array):
        return leaf
    narrowed = narrow(leaf, what=what, node=node)
    if is_number(leaf) or isinstance(leaf, HostFloat):
        return jnp.asarray(np.asarray(leaf).item())  # An IntEnum would not be weakly typed.
    return jnp.array(narrowed)  # A copy: on CPU, `asarray` may alias a buffer that is refilled.


def narrow_wide(tree: PyTree, what: str, node: str, is_part: bool = False) -> PyTree:
    """`tree` with JAX arrays for the 64-bit values that host code gave. The rest is `narrow`'s."""

    def put(leaf: Any) -> jax.Array:
        narrowed = narrow(leaf, what=what, node=node, is_part=is_part)
        return jax.device_put(narrowed.item() if isinstance(leaf, HostFloat) else narrowed)

    if not any(map(is_wide, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: put(leaf) if is_wide(leaf) else leaf, tree)


def stand_in(leaf: Any) -> Any:
    """`leaf`, or for a 64-bit value from host code, zeros of the type it has on the device."""
    if isinstance(leaf, HostFloat):
        return to_jax(0.0)
    return np.zeros(leaf.shape, jax.typeof(leaf).dtype) if is_wide(leaf) else leaf


def weaken(value: Any) -> Any:
    """`value` typed as a Python number is, so that it takes the precision of what it meets."""
    return convert_element_type_p.bind(value, new_dtype=value.dtype, weak_type=True, sharding=None)


def normalise(tree: PyTree, what: str = "a value", node: str | None = None) -> PyTree:
    """`tree` as a kernel sees it: data as JAX arrays, and dict keys sorted."""
    if isinstance(tree, jax.Array):
        return tree
    data, skeleton = split(tree)
    return skeleton.fill([to_jax(leaf, what, node) for leaf in data])


def static_key(leaf: Any) -> tuple[type, Any]:
    """Equal for static leaves that may stand in for each other, so 1, 1.0 and True differ."""
    if isinstance(leaf, float):
        return float, leaf.hex()
    try:
        hash(leaf)
    except TypeError:
        return type(leaf), id(leaf)
    return type(leaf), leaf


@dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree with its data taken out. Hashable. `None` in `statics` marks a place for data."""

    treedef: Any
    statics: tuple[Any, ...]

    def fill(self, data: Sequence[Any]) -> PyTree:
        rest = iter(data)
        return self.treedef.unflatten([next(rest) if s is None else s for s in self.statics])

    def _key(self) -> Hashable:
        return self.treedef, tuple(s if s is None else static_key(s) for s in self.statics)

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key() == other._key()


def split(tree: PyTree, mask: Sequence[bool] | None = None) -> tuple[list[Any], Skeleton]:
    """The data leaves of `tree`, or those in `mask`, and the skeleton that they fill."""
    leaves, treedef = jax.tree.flatten(tree)
    pairs = list(zip(leaves, data_mask(tree) if mask is None else mask, strict=True))
    statics = tuple(None if is_data else leaf for leaf, is_data in pairs)
    return [leaf for leaf, is_data in pairs if is_data], Skeleton(treedef, statics)


def leaf_names(tree: PyTree, root: str) -> list[str]:
    """A name for each leaf, such as `carry['x'][0]`."""
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def describe(leaf: Any) -> str:
    """A leaf's type for an error message, such as `float32[3,2]`."""
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
    text = repr(leaf)
    return text if len(text) <= 60 else f"a {type(leaf).__name__}"


def function_name(fn: object) -> str:
    """A function's name as users know it: for messages, and as the stem of a default node id."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", None)
    return (name if isinstance(name, str) else type(fn).__name__).strip("<>_") or "call"
