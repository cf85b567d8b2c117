"""The types that a loop's carry may take from one pass to the next."""

from typing import Any

import jax

from jaxplan.core.errors import LoopError
from jaxplan.core.narrowing import is_wide
from jaxplan.core.values import (
    describe,
    is_array,
    is_number,
    leaf_names,
    stand_in,
    static_key,
    to_jax,
)
from jaxplan.graph.nodes import Loop
from jaxplan.graph.semantics.bindings import kind_of
from jaxplan.graph.semantics.rules import carry_mismatch


def reconcile(node: Loop, before: Any, after: Any, may_reshape: bool) -> tuple[Any, Any, bool]:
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


def _structure_mismatch(node: Loop, before: Any, after: Any) -> LoopError:
    olds, news = (
        dict(zip(leaf_names(tree, "carry"), map(describe, jax.tree.leaves(tree)), strict=True))
        for tree in (before, after)
    )
    if (odd := olds.keys() ^ news.keys()) and "carry" not in odd:
        name = min(odd)
        return carry_mismatch(node, name, olds.get(name, "nothing"), news.get(name, "nothing"))
    structures = (str(jax.tree.structure(tree)) for tree in (before, after))
    return carry_mismatch(node, "carry", *structures)
