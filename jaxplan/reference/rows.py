"""Taking a pytree apart into rows, and putting rows together."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxplan.core.errors import GraphError
from jaxplan.core.narrowing import is_wide
from jaxplan.core.values import describe, split


def _on_data(change: Callable[[Any], Any], tree: Any) -> Any:
    data, skeleton = split(tree)
    return skeleton.fill([change(leaf) for leaf in data])


def _library(leaves: Sequence[Any]) -> Any:
    """NumPy, where JAX would narrow what host code gave."""
    return np if any(map(is_wide, leaves)) else jnp


def row(xs: Any, number: int) -> Any:
    return _on_data(lambda leaf: leaf[number], xs)


def zero_row(xs: Any) -> Any:
    return _on_data(lambda leaf: jnp.zeros(leaf.shape[1:], leaf.dtype), xs)


def stack(node: str, rows: Sequence[Any]) -> Any:
    parts = [split(item) for item in rows]
    types = [(skeleton, [jnp.shape(leaf) for leaf in data]) for data, skeleton in parts]
    for number, found in enumerate(types):
        if found != types[0]:
            raise GraphError(
                f"node {node!r} cannot stack its rows: row 0 is {describe(rows[0])}, but row "
                f"{number} is {describe(rows[number])}.",
                "Give every row the same structure and shapes.",
                node,
            )
    columns = zip(*(data for data, _ in parts), strict=True)
    return parts[0][1].fill([_library(column).stack(column) for column in columns])


def pad(xs: Any, length: int) -> Any:
    """`xs` with exactly `length` rows: cut short, or continued with zeros."""

    def change(leaf: Any) -> Any:
        xp = _library([leaf])
        zeros = xp.zeros((max(length - len(leaf), 0), *leaf.shape[1:]), leaf.dtype)
        return xp.concatenate([leaf[:length], zeros])

    return _on_data(change, xs)
