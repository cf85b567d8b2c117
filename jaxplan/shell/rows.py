"""Taking values apart into rows and putting rows together, on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.errors import GraphError
from jaxplan.core.host import is_key, keep_wide
from jaxplan.core.narrowing import is_wide
from jaxplan.core.values import describe, split
from jaxplan.graph.template import Template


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
