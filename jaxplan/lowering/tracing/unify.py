"""Giving one type to values that have to agree: a carry before and after, or a branch's arms."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.control.tracing.staging import equations
from jaxplan.core.values import (
    PyTree,
    describe,
    flatten,
    is_array,
    is_number,
    leaf_names,
    static_key,
    to_jax,
    weaken,
)
from jaxplan.graph.nodes import Node
from jaxplan.graph.semantics import rules


class Disagreement(Exception):
    """Two leaves have no type in common."""


def leaf_type(leaf: Any, shape: Sequence[int] | None = None) -> Any:
    """An array's type, perhaps with another shape, or any other leaf itself."""
    if not is_array(leaf):
        return leaf
    aval = jax.typeof(leaf)
    shape = aval.shape if shape is None else tuple(shape)
    return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type)


def is_type(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def unify(a: Any, b: Any) -> Any:
    """The common `leaf_type`. A weak type gives way, and numbers that differ become data."""
    if not (is_type(a) or is_type(b)) and static_key(a) == static_key(b):
        return a
    a, b = (leaf_type(to_jax(x)) if is_number(x) else x for x in (a, b))
    if not (is_type(a) and is_type(b)) or a.shape != b.shape:
        raise Disagreement
    if a.dtype == b.dtype:
        return b if a.weak_type else a
    for weak, other in ((a, b), (b, a)):
        is_numeric = not jax.dtypes.issubdtype(other.dtype, jax.dtypes.extended)
        if (
            weak.weak_type
            and is_numeric
            and jnp.result_type(_example(weak), _example(other)) == other.dtype
        ):
            return other
    raise Disagreement


def _example(t: Any) -> Any:
    """Something that promotes as a value of type `t` does."""
    return t.dtype.type(0).item() if t.weak_type else t.dtype


def dtypes_in(jaxpr: Any) -> set[Any]:
    values = (v for eqn in equations(jaxpr) for v in (*eqn.invars, *eqn.outvars))
    return {v.aval.dtype for v in values if hasattr(v.aval, "dtype")}


def gives_way(weak: Iterable[Any], around: set[Any]) -> bool:
    """Whether Python numbers of the dtypes `weak` have another width among the dtypes `around`."""
    has_integer = any(jax.dtypes.issubdtype(dtype, np.integer) for dtype in weak)
    rivals = np.number if has_integer else np.inexact
    defaults = set(map(jax.dtypes.canonicalize_dtype, (int, float, complex)))
    return any(jax.dtypes.issubdtype(dtype, rivals) for dtype in around - defaults)


def cast(value: Any, t: Any) -> Any:
    """`value` with the dtype and the weakness of `t`."""
    value = to_jax(value)
    if value.dtype != t.dtype or (jax.typeof(value).weak_type and not t.weak_type):
        value = lax.convert_element_type(value, t.dtype)
    return weaken(value) if t.weak_type and not jax.typeof(value).weak_type else value


def cast_all(values: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    """The values whose type is an array's, cast to it."""
    return [cast(x, t) for x, t in zip(values, types, strict=True) if is_type(t)]


def fill(treedef: Any, types: Sequence[Any], data: Sequence[Any]) -> Any:
    """The pytree with `data` where `types` has an array's type, and its static leaves elsewhere."""
    rest = iter(data)
    return treedef.unflatten([cast(next(rest), t) if is_type(t) else t for t in types])


def carry_types(node: Node, before: PyTree, after: PyTree) -> list[Any]:
    """For each leaf of a loop's carry or a stage's state, the type it has before and after."""
    (old, old_def), (new, new_def) = flatten(before), flatten(after)
    if old_def != new_def:
        raise rules.carry_mismatch(node, "the carry", str(old_def), str(new_def))
    types = []
    for place, (a, b) in enumerate(zip(old, new, strict=True)):
        try:
            types.append(unify(leaf_type(a), leaf_type(b)))
        except Disagreement:
            name = leaf_names(before, "carry")[place]
            raise rules.carry_mismatch(node, name, describe(a), describe(b)) from None
    return types
