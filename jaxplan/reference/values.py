"""The values that loops and maps pass on: carries that keep their types, and rows."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.errors import GraphError, LoopError
from jaxplan.core.narrowing import is_wide
from jaxplan.core.values import (
    PyTree,
    describe,
    is_array,
    is_number,
    leaf_names,
    split,
    stand_in,
    static_key,
    to_jax,
)
from jaxplan.graph.nodes import Loop
from jaxplan.graph.semantics.bindings import kind_of
from jaxplan.graph.semantics.rules import carry_mismatch


def reconcile(
    node: Loop, before: PyTree, after: PyTree, may_reshape: bool
) -> tuple[Any, Any, bool]:
    """`before` and `after` in the same types, and whether that changed a type in `before`."""
    structure: Any = jax.tree.structure(before)
    if structure != jax.tree.structure(after):
        raise _structure_mismatch(node, before, after)
    olds, news = jax.tree.leaves(before), jax.tree.leaves(after)
    retyped = False
    for i, (old, new) in enumerate(zip(olds, news, strict=True)):
        if (pair := _reconcile_leaf(old, new, may_reshape)) is None:
            raise carry_mismatch(node, leaf_names(before, "carry")[i], describe(old), describe(new))
        olds[i], news[i] = pair
        retyped |= olds[i] is not old
    return structure.unflatten(olds), structure.unflatten(news), retyped


def _reconcile_leaf(old: Any, new: Any, may_reshape: bool) -> tuple[Any, Any] | None:
    """The two leaves in one type, or None if a carry may not change from `old` to `new`."""
    if not (is_array(old) or is_array(new)) and static_key(old) == static_key(new):
        return old, new
    if not all(is_array(leaf) or is_number(leaf) for leaf in (old, new)):
        return None
    if is_wide(old) or is_wide(new):  # Host code gave it, and may get it back.
        if (pair := _reconcile_leaf(stand_in(old), stand_in(new), may_reshape)) is None:
            return None
        if is_wide(new) and jax.typeof(new).dtype == pair[1].dtype:
            return old if is_wide(old) else pair[0], new
        return old if is_wide(old) else pair[0], _as(pair[1], new)
    old, new = to_jax(old), to_jax(new)
    if old.shape != new.shape and not may_reshape:
        return None
    old_is_weak, new_is_weak = jax.typeof(old).weak_type, jax.typeof(new).weak_type
    if old.dtype == new.dtype:
        return old, new.astype(old.dtype) if new_is_weak and not old_is_weak else new
    if any(jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in (old, new)):
        return None
    if new_is_weak and kind_of(new.dtype) <= kind_of(old.dtype):
        return old, new.astype(old.dtype)
    if old_is_weak and kind_of(old.dtype) <= kind_of(new.dtype):
        return old.astype(new.dtype), new
    return None


def _as(like: Any, leaf: Any) -> Any:
    return to_jax(leaf).astype(like.dtype) if is_wide(leaf) else like


def _structure_mismatch(node: Loop, before: PyTree, after: PyTree) -> LoopError:
    olds, news = (
        dict(zip(leaf_names(tree, "carry"), map(describe, jax.tree.leaves(tree)), strict=True))
        for tree in (before, after)
    )
    if (odd := olds.keys() ^ news.keys()) and "carry" not in odd:
        name = min(odd)
        return carry_mismatch(node, name, olds.get(name, "nothing"), news.get(name, "nothing"))
    structures = (str(jax.tree.structure(tree)) for tree in (before, after))
    return carry_mismatch(node, "carry", *structures)


def _on_data(change: Callable[[Any], Any], tree: PyTree) -> PyTree:
    data, skeleton = split(tree)
    return skeleton.fill([change(leaf) for leaf in data])


def _library(leaves: Sequence[Any]) -> Any:
    """NumPy, where JAX would narrow what host code gave."""
    return np if any(map(is_wide, leaves)) else jnp


def row(xs: PyTree, number: int) -> PyTree:
    return _on_data(lambda leaf: leaf[number], xs)


def zero_row(xs: PyTree) -> PyTree:
    return _on_data(lambda leaf: jnp.zeros(leaf.shape[1:], leaf.dtype), xs)


def stack(node: str, rows: Sequence[Any]) -> PyTree:
    parts = [split(item) for item in rows]
    types = [(skeleton, [jnp.shape(leaf) for leaf in data]) for data, skeleton in parts]
    for number, row_type in enumerate(types):
        if row_type != types[0]:
            raise GraphError(
                f"node {node!r} cannot stack its rows: row 0 is {describe(rows[0])}, but row "
                f"{number} is {describe(rows[number])}.",
                "Give every row the same structure and shapes.",
                node,
            )
    columns = zip(*(data for data, _ in parts), strict=True)
    return parts[0][1].fill([_library(column).stack(column) for column in columns])


def pad(xs: PyTree, length: int) -> PyTree:
    """`xs` with exactly `length` rows: cut short, or continued with zeros."""

    def change(leaf: Any) -> Any:
        xp = _library([leaf])
        zeros = xp.zeros((max(length - len(leaf), 0), *leaf.shape[1:]), leaf.dtype)
        return xp.concatenate([leaf[:length], zeros])

    return _on_data(change, xs)


def zeros(types: PyTree, reshape: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple) -> PyTree:
    """`types`, with zeros in place of each `jax.ShapeDtypeStruct`."""

    def change(leaf: Any) -> Any:
        is_type = isinstance(leaf, jax.ShapeDtypeStruct)
        return jnp.zeros(reshape(leaf.shape), leaf.dtype) if is_type else leaf

    return jax.tree.map(change, types)
