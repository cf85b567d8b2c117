"""Calling a program again with values of the same kinds, at little more than the cost of `jit`.

Checking bindings and finding the executable give the same answer for any values of the same
types. So the answer is kept, with a quick test of whether it applies.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxplan.core.narrowing import DoesNotFit, narrow
from jaxplan.core.settings import BACKEND
from jaxplan.core.values import flatten, is_array, is_number, split, static_key
from jaxplan.lowering.cache import CACHE
from jaxplan.lowering.function import Prepared

MAX_SHORTCUTS = 8

Convert = Callable[[Any], Sequence[Any] | None]
"""From a value as it is given to the executable's arguments for it, or None if it does not fit."""

_x64 = jax.enable_x64


class _Absent:
    """Stands for an input that a call left to its default."""


_ABSENT = _Absent()


def _leaf_kind(leaf: Any) -> Any:
    # A number within a pytree may be static, so its value counts.
    return (
        (type(leaf), leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False))
        if is_array(leaf)
        else static_key(leaf)
    )


def _converter(given: Any, bound: Any) -> Convert | None:
    """How checking turned `given` into `bound`, if that holds for all values of its kind."""
    if given is _ABSENT:
        default = split(bound)[0]
        return lambda _: default
    if type(given) is int and getattr(bound, "weak_type", False):
        return lambda x: (x,) if -(2**31) < x < 2**31 else None
    if isinstance(bound, np.ndarray | np.generic) and (is_number(given) or is_array(given)):
        return _host_converter(given, bound.shape, bound.dtype)
    (old, skeleton), (new, _) = split(given), split(bound)
    if len(old) != len(new) or not all(map(operator.is_, old, new)):
        return None
    kinds, places = list(map(_leaf_kind, flatten(given)[0])), [s is None for s in skeleton.statics]

    def from_tree(tree: Any) -> Sequence[Any] | None:
        try:
            leaves, found = flatten(tree)
        except (TypeError, ValueError):
            return None
        # Holding `skeleton` keeps alive the static leaves that are known by their address.
        if found != skeleton.treedef or list(map(_leaf_kind, leaves)) != kinds:
            return None
        return [leaf for leaf, is_data in zip(leaves, places, strict=True) if is_data]

    return from_tree


def _host_converter(given: Any, shape: tuple[int, ...], dtype: np.dtype) -> Convert | None:
    if type(given) is int and dtype.kind != "u" and dtype.itemsize >= 4:
        return lambda x: (np.asarray(x, dtype),) if -(2**31) < x < 2**31 else None
    source = np.asarray(given).dtype
    if type(given) is int or (dtype.kind in "iu" and source != dtype):
        return None  # Whether it fits depends on its value.
    if type(given) is float and dtype in (np.float32, np.float64):
        low, high = float(np.finfo(dtype).tiny), float(np.finfo(dtype).max)
        return lambda x: (
            (np.asarray(x, dtype),) if low <= abs(x) <= high or not x else _checked(x, dtype)
        )
    if is_number(given):
        return lambda x: _checked(x, dtype)
    if source == dtype and not isinstance(given, np.ma.MaskedArray):
        return lambda x: (np.asarray(x),) if x.shape == shape and x.dtype == source else None
    is_usual = (source, dtype) == (np.float64, np.float32) and not hasattr(given, "mask")
    convert = _rounded if is_usual else _checked
    return lambda x: convert(x, dtype) if x.shape == shape and x.dtype == source else None


def _rounded(value: Any, dtype: np.dtype) -> Sequence[Any] | None:
    """`_checked`, where the processor's flags tell of a misfit. They cost no pass over `value`."""
    try:
        with np.errstate(over="raise", under="raise"):
            return (np.asarray(value).astype(dtype),)
    except FloatingPointError:
        return _checked(value, dtype)


def _checked(value: Any, dtype: np.dtype) -> Sequence[Any] | None:
    """None for a value that does not fit, so that the full check reports it by its input's name."""
    try:
        return (np.asarray(narrow(value, dtype)),)
    except DoesNotFit:
        return None


class Shortcut:
    """The way to run `prepared` for calls like one that gave `given`, which became `bound`."""

    def __init__(
        self,
        given: Mapping[str, Any],
        bound: Mapping[str, Any],
        prepared: Prepared,
        outputs: Sequence[str],
    ) -> None:
        # Like `jit`, this does not look at JAXPLAN_BACKEND again, which would slow every call.
        self._x64, self._backend, self._count = _x64.value, BACKEND.value, len(given)
        self._steps: list[tuple[str, Any, Any, Any]] = []
        for name, after in bound.items():
            before = given.get(name, _ABSENT)
            is_direct = before is after and isinstance(before, jax.Array)
            aval, convert = (before.aval, None) if is_direct else (None, _converter(before, after))
            self._steps.append((name, type(before), aval, convert))
        self.is_possible = given.keys() <= bound.keys() and all(
            aval is not None or convert is not None for _, _, aval, convert in self._steps
        )
        self._prepared, self._data = prepared, jax.tree.leaves(prepared.data)
        self._function = prepared.executable.function
        self._outputs = tuple(enumerate(outputs))
        self._is_plain = (
            self._function.out_tree.num_leaves == len(outputs)
            and prepared.executable.results == split([0] * len(outputs))[1]
        )

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The outputs, or None if this shortcut is not for these inputs."""
        if (
            len(inputs) != self._count
            or _x64.value is not self._x64
            or BACKEND.value != self._backend
        ):
            return None
        args = [*self._data]
        for name, cls, aval, convert in self._steps:
            value: Any = inputs.get(name, _ABSENT)
            if type(value) is not cls:
                return None
            if convert is None:
                if value.aval is not aval and value.aval != aval:
                    return None
                args.append(value)
            elif (more := convert(value)) is not None:
                args += more
            else:
                return None
        CACHE.hits += 1
        outs = self._function.flat(*args)
        if not self._is_plain:
            outs = self._prepared.checked(*self._function.out_tree.unflatten(outs))
        return {name: outs[place] for place, name in self._outputs}
