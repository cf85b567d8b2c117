"""The rows and carries of constructs that run on the host, typed as they are on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.errors import GraphError
from jaxplan.core.host import is_key, keep_wide
from jaxplan.core.narrowing import is_masked, is_wide
from jaxplan.core.values import PyTree, describe, flatten, is_array, leaf_names, split, stand_in
from jaxplan.graph.nodes import Loop
from jaxplan.graph.semantics import rules
from jaxplan.graph.template import Template
from jaxplan.lowering.tracing import unify


def rows_of(xs: Any) -> Callable[[int], Any]:
    data, skeleton = split(xs)
    data = [x if is_key(x) else np.asarray(x) for x in data]
    return lambda index: keep_wide(skeleton.fill([x[index] for x in data]))


def stack(node: str, rows: Sequence[Any], result: Template, length: int) -> Any:
    """`rows`, continued with zeros. With none, `result` gives what is known of their structure."""
    if not rows:
        return result.treedef.unflatten([jnp.zeros(length) for _ in result.leaves])
    parts = [split(row) for row in rows]
    layouts = [(skeleton, [x.shape for x in data]) for data, skeleton in parts]
    for number, layout in enumerate(layouts):
        if layout != layouts[0]:
            first, other = (jax.tree.map(describe, rows[i]) for i in (0, number))
            raise GraphError(
                f"the rows of node {node!r} differ: row 0 is {first}, and row {number} is {other}.",
                "Give every row the same structure and shapes.",
                node,
            )
    columns = zip(*(data for data, _ in parts), strict=True)
    return parts[0][1].fill([_column(column, length) for column in columns])


def _column(items: Sequence[Any], length: int) -> Any:
    if is_key(items[0]):
        data = _column(list(map(jax.random.key_data, items)), length)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(items[0]))
    kinds = {(jax.typeof(x), x.dtype): x for x in items}.values()
    dtype = (np if any(map(is_wide, kinds)) else jnp).result_type(*kinds)
    column = np.zeros((length, *items[0].shape), dtype)
    column[: len(items)] = list(map(np.asarray, items))
    return column if is_wide(column) else jnp.asarray(column)


def reconcile(node: Loop, before: PyTree, after: PyTree) -> tuple[PyTree, PyTree]:
    """`after` in the carry's types, which may change shape; and as the next pass takes it.

    As on the device, a leaf that started as a Python number goes into every pass weakly typed,
    unless its dtype changes. So the second pass compiles nothing. A 64-bit value from host code
    stays as it is, if the carry has the dtype that it would be narrowed to.
    """
    (olds, structure), (news, new_structure) = flatten(before), flatten(after)
    if structure != new_structure:
        raise rules.carry_mismatch(node, "the carry", str(structure), str(new_structure))
    carry, next_carry = list(news), list(news)
    for i, (old, new) in enumerate(zip(map(stand_in, olds), map(stand_in, news), strict=True)):
        if is_array(old) and is_array(new) and jax.typeof(old) == jax.typeof(new):
            continue
        was, now = unify.leaf_type(old), unify.leaf_type(new)
        if unify.is_type(was) and unify.is_type(now):
            was = was.update(shape=now.shape)
        try:
            common = unify.unify(was, now)
        except unify.Disagreement:
            name = leaf_names(before, "carry")[i]
            raise rules.carry_mismatch(node, name, describe(old), describe(new)) from None
        if unify.is_type(common) and not (is_wide(news[i]) and now.dtype == common.dtype):
            carry[i] = next_carry[i] = unify.cast(news[i], common)
            if unify.is_type(was) and was.dtype == common.dtype:
                next_carry[i] = unify.cast(news[i], was)
    return structure.unflatten(carry), structure.unflatten(next_carry)


def input_kind(value: Any) -> Any:
    """All that an input's checks depend on. A number's size counts, because it may not fit."""
    kind = type(value)
    if kind is bool:
        return kind
    if kind is float:
        return kind, _magnitude(abs(value))
    if is_masked(value):
        return id(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc":
        largest = np.abs(np.asarray(value)[np.isfinite(value)]).max(initial=0)
        return value.dtype, value.shape, _magnitude(largest)
    if kind is int:
        return kind, value < 0, max((value + (value < 0)).bit_length(), 7)
    if isinstance(value, np.ndarray | np.integer) and value.dtype.kind in "iu" and value.size:
        return value.dtype, value.shape, input_kind(int(value.min())), input_kind(int(value.max()))
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.dtype, value.shape
    try:
        data, skeleton = split(value)
    except (TypeError, ValueError):
        return id(value)
    return id(value) if data and data[0] is value else (skeleton, *map(input_kind, data))


def _magnitude(size: float) -> float | None:
    """None for the sizes that even float16 holds, and otherwise what the size is checked by."""
    return None if size == 0 or 1e-7 < size < 6e4 or size != size else size
