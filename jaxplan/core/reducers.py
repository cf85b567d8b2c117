"""Combining the outputs of children into their parent's state."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxplan.core.errors import ChildFailure, problem_of, remedy_of, suggest
from jaxplan.core.requests import Reduction, Spawn

_ABSENT: Any = object()


def _fold(combine: Callable[[Any, Any], Any], old: Any, values: list[Any]) -> Any:
    items = values if old is _ABSENT else [old, *values]
    return functools.reduce(combine, items) if items else None


def _sum_integer(old: Any, values: list[Any]) -> int:
    """In Python's integers, which do not overflow."""
    items = (np.asarray(x)[()] for x in (values if old is _ABSENT else [old, *values]))
    return sum(int(x) if isinstance(x, np.bool_) else operator.index(x) for x in items)


def _add(a: Any, b: Any) -> Any:
    """Arrays of integers or booleans add in 64 bits, and never wrap around."""
    if (isinstance(a, int) and isinstance(b, int)) or not (_is_integral(a) and _is_integral(b)):
        return a + b
    if (np.abs(np.add(a, b, dtype=float)) >= 2.0**63).any():
        raise OverflowError("the sum does not fit 64 bits")
    return np.add(np.asarray(a, np.int64), np.asarray(b, np.int64))


def _is_integral(value: Any) -> bool:
    return isinstance(value, int) or (hasattr(value, "dtype") and value.dtype.kind in "biu")


def _sum(old: Any, values: list[Any]) -> Any:
    if not values:
        return 0 if old is _ABSENT else old
    if all(isinstance(value, np.ndarray) for value in values):
        return _fold(_add, old, values)
    return _fold(functools.partial(jax.tree.map, _add), old, values)


def _append_array(old: Any, values: list[Any]) -> Any:
    """Adds each child's items. A value with no items of its own is one item."""
    if isinstance(old, np.ndarray | jax.Array):
        return np.concatenate([old, *map(np.atleast_1d, values)])
    if not isinstance(old, list | tuple) and old is not _ABSENT:
        raise TypeError(f"the old value is a {type(old).__name__}, not a list or an array")
    items = [] if old is _ABSENT else list(old)
    for value in values:
        value = np.atleast_1d(value) if isinstance(value, np.ndarray) else value
        items += list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    return items


def _merge_object(old: Any, values: list[Any]) -> dict[Any, Any]:
    merged: dict[Any, Any] = {}
    for value in values if old is _ABSENT else [old, *values]:
        if not isinstance(value, Mapping):
            raise TypeError(f"a {type(value).__name__} is not a dict")
        merged.update(value)
    return merged


_REDUCERS: dict[str, Callable[[Any, list[Any]], Any]] = {
    "sum_integer": _sum_integer,
    "sum": _sum,
    "append_array": _append_array,
    "merge_object": _merge_object,
    "collect": lambda old, values: values,
    "reject_concurrent": functools.partial(_fold, lambda old, new: new),
}


def check_reductions(node: str, spawn: Spawn, outputs: Sequence[Collection[str]]) -> None:
    """Refuse reductions that cannot work. `outputs` has the names of each child's outputs."""

    def refuse(reduction: Reduction, problem: str, fix: str) -> ChildFailure:
        return ChildFailure(f"step {node!r} started no child: {reduction} {problem}.", fix, node)

    def writers(reduction: Reduction) -> int:
        return sum(reduction.source in names for names in outputs)

    for reduction in spawn.reductions:
        reducer = reduction.reducer
        if not callable(reducer) and not (isinstance(reducer, str) and reducer in _REDUCERS):
            fix = suggest(reducer, _REDUCERS, "reducers")
            raise refuse(reduction, "has an unknown reducer", fix)
        if outputs and not writers(reduction):
            fix = suggest(reduction.source, dict.fromkeys(outputs[0]), "first child's outputs")
            raise refuse(reduction, "reads an output that no child has", fix)
        if reducer == "reject_concurrent":
            count = sum(writers(r) for r in spawn.reductions if r.target == reduction.target)
            if count > 1:
                fix = "Give that output to one child only, or use another reducer."
                raise refuse(reduction, f"allows one writer, but has {count}", fix)


def reduce(node: str, spawn: Spawn, outputs: list[dict[str, Any]]) -> Any:
    """What the step gets for `spawn`, given its children's outputs in their original order."""
    if not spawn.reductions:
        return outputs
    state = dict(spawn.state)
    for reduction in spawn.reductions:
        reducer = reduction.reducer
        apply = functools.partial(_fold, reducer) if callable(reducer) else _REDUCERS[reducer]
        values = [child[reduction.source] for child in outputs if reduction.source in child]
        try:
            state[reduction.target] = apply(state.get(reduction.target, _ABSENT), values)
        except Exception as error:
            cause = f"{type(error).__name__}: {problem_of(error)}"
            fix = "Choose a reducer that fits the old value and the children's outputs."
            raise ChildFailure(
                f"step {node!r} cannot apply {reduction}: {cause}", remedy_of(error) or fix, node
            ) from error
    return state
