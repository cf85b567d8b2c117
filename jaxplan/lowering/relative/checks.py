"""Refusing bindings and inputs that do not fit a relative graph."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxplan.core.errors import InputShapeMismatch, InvalidBindingNode
from jaxplan.core.identity import fingerprint
from jaxplan.core.values import describe, is_array, leaf_names, split, static_key
from jaxplan.lowering.lifted import is_scalar, is_wide, scalar_dtype
from jaxplan.lowering.relative.form import GraphBindings, RelativeGraph, Tensor

_FIX = "Pass both results of jp.relativize, or the bindings of a graph with the same key."


def _misfit(problem: str, fix: str = _FIX) -> InvalidBindingNode:
    return InvalidBindingNode(f"the bindings do not fit the relative graph: {problem}.", fix)


def _is_tuple(value: Any, *kinds: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) == len(kinds)
        and all(map(isinstance, value, kinds))
    )


def _type_text(tensor: Tensor, sizes: Sequence[int]) -> str:
    return f"{tensor.dtype}[{','.join(str(sizes[dim]) for dim in tensor.dims)}]"


def check_bindings(relative: RelativeGraph, bindings: GraphBindings) -> None:
    if not (isinstance(relative, RelativeGraph) and isinstance(bindings, GraphBindings)):
        raise _misfit(f"got a {type(relative).__name__} and a {type(bindings).__name__}")
    if relative.precision != jax.enable_x64.value:
        problem = f"it was made with 64-bit precision {'on' if relative.precision else 'off'}"
        raise _misfit(problem, f"Run it under jax.enable_x64({relative.precision}).")

    def table(name: str, slots: Sequence[Any], fits: Callable[..., Any], expected: str) -> None:
        """Each entry of a table must fit its slot. `expected` may show the slot."""
        entries = getattr(bindings, name)
        if not isinstance(entries, list | tuple) or len(entries) != len(slots):
            raise _misfit(f"{name} must be a list of {len(slots)}, but is {reprlib.repr(entries)}")
        for place, (entry, slot) in enumerate(zip(entries, slots, strict=True)):
            if not fits(entry, slot):
                found = describe(entry)
                raise _misfit(f"{name}[{place}] must be {expected.format(slot)}, but is {found}")

    count, sizes = len(relative.inputs), bindings.shapes
    ids = range(count + len(relative.body.results))
    table("tensors", ids, lambda t, i: _is_tuple(t, int, str) and t[0] == i, "({}, a name)")
    names = [name for _, name in bindings.tensors]
    for group in ([*names[:count], "seed"], names[count:]):
        if len(set(group)) < len(group):
            raise _misfit(f"the names {group} are not distinct")
    dims = range(1 + max((dim for t in relative.tensors for dim in t.dims), default=-1))
    table("shapes", dims, lambda size, _: type(size) is int and size >= 0, "a size")
    if len(set(sizes)) < len(sizes):
        raise _misfit(f"shapes has each size once, but is {list(sizes)}")
    table(
        "scalars",
        [dtype for dtype in relative.literals if dtype is not None],
        lambda x, dtype: is_scalar(x) and not is_wide(x) and scalar_dtype(x) == dtype,
        "a number of dtype {}",
    )
    table(
        "ranges",
        relative.steps,
        lambda r, step: _is_tuple(r, *[int | None] * 3) and (1 if r[2] is None else r[2]) == step,
        "(start, stop, {})",
    )
    table(
        "arrays",
        [_type_text(t, sizes) for t in relative.tensors[: relative.literals.count(None)]],
        lambda x, text: is_array(x) and not is_scalar(x) and describe(jax.typeof(x)) == text,
        "a {} array",
    )
    table("keys", range(relative.key_count), lambda id, _: isinstance(id, str), "an id")
    if not isinstance(bindings.defaults, dict):
        raise _misfit(f"defaults must be a dict, but is {describe(bindings.defaults)}")


def check_values(relative: RelativeGraph, bindings: GraphBindings, values: Sequence[Any]) -> None:
    """Each input must have the structure, the static leaves and the types that were relativized."""
    types = relative.input_tensors
    slots = relative.skeleton.fill([_Slot(_type_text(t, bindings.shapes)) for t in types])
    if len(values) != len(slots):
        raise _misfit(f"it has {len(slots)} inputs, but got {len(values)} values")
    for (_, name), expected, value in zip(bindings.tensors, slots, values, strict=False):
        data, skeleton = split(value)
        found = skeleton.fill([_Slot(describe(jax.typeof(x))) for x in data])
        pairs = zip(jax.tree.leaves(expected), jax.tree.leaves(found), strict=False)
        places = zip(leaf_names(expected, name), pairs, strict=False)
        odd = [(where, a, b) for where, (a, b) in places if not _is_alike(a, b)]
        if not _is_alike(*(trees := [jax.tree.structure(tree) for tree in (expected, found)])):
            odd = [(name, *trees)]
        for where, a, b in odd:
            raise InputShapeMismatch(
                f"input {where} is {b}, but the relative graph and its bindings are for {a}.",
                "Pass such a value, or call jp.relativize with this one.",
                name,
            )


class _Slot(str):
    """An array's type, in the array's place."""


def _is_alike(a: Any, b: Any) -> bool:
    """Code that was unpickled is another object, with the same content."""
    return static_key(a) == static_key(b) or fingerprint(a) == fingerprint(b)
