"""Sorting by a network, in which no index depends on the data, so all lanes take the same steps."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxplan.control.native.rewrites.rows import is_complex, where


def _network(size: int) -> np.ndarray:
    """For each round, the position that each position is compared with, which may be its own.

    This is the bitonic sorter in the form that always moves the lesser element down. Positions
    past the end would hold the greatest elements and never move, so they can be left out.
    """
    masks = []
    for level in range((size - 1).bit_length()):
        masks += [(2 << level) - 1, *(1 << step for step in reversed(range(level)))]
    positions = np.arange(size, dtype=np.int32)
    partners = positions ^ np.array(masks, np.int32)[:, None]
    return np.where(partners < size, partners, positions)


def _take(x: Array, positions: Array, axis: int) -> Array:
    others = tuple(i for i in range(x.ndim) if i != axis)
    numbers = lax.GatherDimensionNumbers(others, (axis,), (axis,))
    sizes = [1 if i == axis else size for i, size in enumerate(x.shape)]
    return lax.gather(x, positions, numbers, sizes, mode=lax.GatherScatterMode.PROMISE_IN_BOUNDS)


def _sorted_by(keys: Sequence[Array], operands: Sequence[Array], axis: int) -> list[Array]:
    """The operands and then their first positions, in the order of integer keys."""
    shape = keys[0].shape
    positions = lax.broadcasted_iota(np.int32, shape, axis)
    if shape[axis] < 2 or 0 in shape:
        return [*operands, positions]

    def exchange(arrays: list[Array], partners: Any) -> tuple[list[Array], None]:
        index = lax.expand_dims(partners, (1,))
        others = [_take(x, index, axis) for x in arrays]
        # The first position breaks ties, so the sort is stable and a pair always agrees.
        is_before = lax.lt(others[-1], arrays[-1])
        for i in reversed(range(len(keys))):
            is_tied = lax.bitwise_and(lax.eq(others[i], arrays[i]), is_before)
            is_before = lax.bitwise_or(lax.lt(others[i], arrays[i]), is_tied)
        is_upper = lax.lt(lax.broadcast_in_dim(partners, shape, (axis,)), positions)
        swaps = lax.ne(is_before, is_upper)
        return [lax.select(swaps, *pair) for pair in zip(others, arrays, strict=True)], None

    arrays, _ = lax.scan(exchange, [*keys, *operands, positions], _network(shape[axis]))
    return arrays[len(keys) :]


def _total_order(x: Array) -> Array:
    """Integers in the order of `x`, with -NaN first, -0 before 0, and NaN last."""
    if not jnp.issubdtype(x.dtype, np.floating):
        return x
    signed = np.dtype(f"i{x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, signed)
    mirrored = lax.bitwise_xor(bits, signed.type(np.iinfo(signed).max))
    return lax.select(lax.lt(bits, signed.type(0)), mirrored, bits)


def _sort_keys(x: Array) -> list[Array]:
    """`sort` takes both zeros as equal, and puts all NaNs last."""
    if is_complex(x):
        return [*_sort_keys(lax.real(x)), *_sort_keys(lax.imag(x))]
    if jnp.issubdtype(x.dtype, np.floating):
        x = where(lax.ne(x, x), np.nan, where(lax.eq(x, x.dtype.type(0)), 0, x))
    return [_total_order(x)]


def sort(*operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    keys = [key for x in operands[:num_keys] for key in _sort_keys(x)]
    return _sorted_by(keys, operands, dimension)[:-1]


def top_k(x: Array, *, k: int, axis: int, **_: Any) -> list[Array]:
    ordered = _sorted_by([lax.bitwise_not(_total_order(x))], [x], axis)
    return [lax.slice_in_dim(y, 0, k, axis=axis) for y in ordered]
