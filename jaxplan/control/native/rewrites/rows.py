"""What the rewrites share: choices, and work on the rows of a matrix.

They call `lax` and not `jnp` or an array's operators, which take several times as long to trace.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax

Carry = TypeVar("Carry")
Take = Callable[[Array], Array]

ZERO, ONE = np.int32(0), np.int32(1)
_SMALL = 32
"""A kernel takes an array of up to this many elements apart into scalars."""


def is_complex(x: Array) -> bool:
    return x.dtype.kind == "c"


def conj(x: Array) -> Array:
    return lax.conj(x) if is_complex(x) else x


def real(x: Array) -> Array:
    return lax.real(x) if is_complex(x) else x


def magnitude(x: Array) -> Array:
    """|re| + |im|, by which LAPACK compares pivots."""
    return lax.add(lax.abs(lax.real(x)), lax.abs(lax.imag(x))) if is_complex(x) else lax.abs(x)


def transposed(a: Array) -> Array:
    return lax.transpose(a, (1, 0))


def where(flag: Any, yes: Any, no: Any) -> Array:
    """A Python number takes the other's type. Arrays have one rank, and axes of size 1 stretch."""
    dtype = (yes if hasattr(yes, "dtype") else no).dtype
    yes, no = (x if hasattr(x, "dtype") else dtype.type(x) for x in (yes, no))
    shape = np.broadcast_shapes(flag.shape, yes.shape, no.shape)

    def stretched(x: Any) -> Any:
        return x if x.shape == shape else lax.broadcast_in_dim(x, shape, range(x.ndim))

    return lax.select(stretched(flag) if flag.shape else flag, stretched(yes), stretched(no))


def nan_unless(flag: Array, x: Array) -> Array:
    return where(flag, x, complex(np.nan, np.nan) if is_complex(x) else np.nan)


def row_numbers(count: int) -> Array:
    return lax.broadcasted_iota(np.int32, (count, 1), 0)


def column_numbers(count: int) -> Array:
    return lax.broadcasted_iota(np.int32, (1, count), 1)


def block(a: Array, start: Any, shape: Any) -> Array:
    return lax.dynamic_slice(a, start, shape, allow_negative_indices=False)


def row(a: Array, i: Any) -> Array:
    """As a matrix of one row. `column` and `entry` keep both axes too."""
    return block(a, (i, ZERO), (1, a.shape[1]))


def column(a: Array, j: Any) -> Array:
    return block(a, (ZERO, j), (a.shape[0], 1))


def entry(a: Array, i: Any, j: Any) -> Array:
    return block(a, (i, j), (1, 1))


def with_row(a: Array, i: Any, new: Array) -> Array:
    return lax.dynamic_update_slice(a, new, (i, ZERO), allow_negative_indices=False)


def repeat(
    count: int, step: Callable[[Array, Carry], Carry], start: Carry, reverse: bool = False
) -> Carry:
    """`step(k, carry)` for each k below `count`, as a scan that a kernel may unroll."""
    if count == 0:  # The step would slice an empty array.
        return start
    counters = lax.iota(np.int32, count)
    return lax.scan(lambda carry, k: (step(k, carry), None), start, counters, reverse=reverse)[0]


def update_rows(a: Array, start: Any, stop: Any, fn: Callable[[Array, Take], Array]) -> Array:
    """`a`, with `fn(rows, take)` in place of its rows from `start` to `stop`.

    `take` picks the same rows of another matrix. A small matrix is updated whole and then masked,
    since a kernel drops the scalars that a known mask discards. A large one goes row by row.
    """
    start, stop = (np.int32(x) if isinstance(x, int) else x for x in (start, stop))
    if a.size <= _SMALL:
        numbers = row_numbers(len(a))
        is_inside = lax.bitwise_and(lax.ge(numbers, start), lax.lt(numbers, stop))
        return where(is_inside, fn(a, lambda other: other), a)

    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        i, a = carry
        return lax.add(i, ONE), with_row(a, i, fn(row(a, i), lambda other: row(other, i)))

    return lax.while_loop(lambda carry: lax.lt(carry[0], stop), step, (start, a))[1]


def each(fn: Callable[..., Any], rank: int, *operands: Array) -> Any:
    """`fn` at each index of the operands' first `rank` axes, one after another."""
    if rank == 0:
        return fn(*operands)
    batch = operands[0].shape[:rank]
    flat = [lax.reshape(x, (math.prod(batch), *x.shape[rank:])) for x in operands]
    stacked = lax.map(lambda xs: fn(*xs), flat)
    return jax.tree.map(lambda x: lax.reshape(x, (*batch, *x.shape[1:])), stacked)


def batched(rank: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Lets a function, whose first operand has `rank` axes, take leading axes before those."""

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fn)
        def of_batch(*operands: Array, **params: Any) -> Any:
            return each(functools.partial(fn, **params), operands[0].ndim - rank, *operands)

        return of_batch

    return decorate
