"""LU and Cholesky factors, and triangular and tridiagonal solves, with LAPACK's conventions."""

from typing import Any

import numpy as np
from jax import Array, lax

from jaxplan.control.native.ir.values import Unfusable
from jaxplan.control.native.rewrites.rows import (
    ONE,
    Take,
    batched,
    column,
    column_numbers,
    conj,
    entry,
    magnitude,
    nan_unless,
    real,
    repeat,
    row,
    row_numbers,
    transposed,
    update_rows,
    where,
    with_row,
)


@batched(2)
def lu(a: Array) -> tuple[Array, Array, Array]:
    m, n = a.shape

    def eliminate(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        a, pivots = carry
        numbers, columns = row_numbers(m), column_numbers(n)
        sizes = where(lax.ge(numbers, k), magnitude(column(a, k)), -1)
        best = lax.argmax(lax.squeeze(sizes, (1,)), 0, np.int32)
        displaced, top = row(a, k), row(a, best)
        pivot = column(top, k)
        # Below a pivot of 0 there are only zeros, and they stay.
        divisor = where(lax.eq(pivot, a.dtype.type(0)), 1, pivot)

        def reduced(rows: Array, take: Take) -> Array:
            # The best row differs between lanes, so a choice here is cheaper than a store there.
            rows = where(lax.eq(take(numbers), best), displaced, rows)
            factors = lax.div(column(rows, k), divisor)
            left = where(lax.eq(columns, k), factors, rows)
            return where(lax.gt(columns, k), lax.sub(rows, lax.mul(factors, top)), left)

        a = update_rows(with_row(a, k, top), lax.add(k, ONE), m, reduced)
        return a, with_row(pivots, k, lax.reshape(best, (1, 1)))

    count = min(m, n)
    a, pivots = repeat(count, eliminate, (a, lax.full((count, 1), 0, np.int32)))
    pivots = lax.squeeze(pivots, (1,))
    return a, pivots, lu_pivots_to_permutation(pivots, permutation_size=m)


@batched(1)
def lu_pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    numbers, swaps = row_numbers(permutation_size), lax.expand_dims(pivots, (1,))

    def swap(k: Array, order: Array) -> Array:
        other = lax.squeeze(row(swaps, k), (0, 1))
        return with_row(where(lax.eq(numbers, other), row(order, k), order), k, row(order, other))

    return lax.squeeze(repeat(len(pivots), swap, numbers), (1,))


@batched(2)
def cholesky(a: Array) -> Array:
    """Only the lower triangle is read and written. A failure fills the whole matrix with NaN."""
    n = len(a)

    def eliminate(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        upper, is_definite = carry
        pivot = real(entry(upper, k, k))
        root = lax.convert_element_type(lax.sqrt(pivot), a.dtype)
        top = where(lax.eq(column_numbers(n), k), root, lax.div(row(upper, k), root))
        factors = conj(transposed(top))
        upper = update_rows(
            with_row(upper, k, top),
            lax.add(k, ONE),
            n,
            lambda rows, take: lax.sub(rows, lax.mul(take(factors), top)),
        )
        return upper, lax.bitwise_and(is_definite, lax.gt(pivot, pivot.dtype.type(0)))

    upper, is_definite = repeat(n, eliminate, (transposed(a), lax.full((1, 1), True)))
    is_lower = lax.ge(row_numbers(n), column_numbers(n))
    return nan_unless(is_definite, where(is_lower, transposed(upper), a))


@batched(2)
def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    if b.size == 0:
        return b
    n, a = len(a), conj(a) if conjugate_a else a
    if transpose_a == left_side:  # x a = b is the transpose of aᵀ xᵀ = bᵀ.
        a, lower = transposed(a), not lower

    def substitute(k: Array, x: Array) -> Array:
        known = row(x, k)
        if not unit_diagonal:
            known = lax.div(known, entry(a, k, k))
            x = with_row(x, k, known)
        factors = column(a, k)
        start, stop = (lax.add(k, ONE), n) if lower else (0, k)
        return update_rows(
            x, start, stop, lambda rows, take: lax.sub(rows, lax.mul(take(factors), known))
        )

    x = repeat(n, substitute, b if left_side else transposed(b), reverse=not lower)
    return x if left_side else transposed(x)


@batched(1)
def tridiagonal_solve(
    below: Array, diagonal: Array, above: Array, b: Array, *, perturb_singular: bool = False
) -> Array:
    """With partial pivoting, as LAPACK's `gtsv`. A singular matrix gives NaN throughout."""
    if perturb_singular:
        raise Unfusable("kernels do not perturb a singular tridiagonal matrix")
    if b.size == 0:
        return b
    zero = b.dtype.type(0)

    # An equation is its three coefficients from the current column on, and its right side.
    def eliminate(held: Any, following: Any) -> tuple[Any, Any]:
        swaps = lax.lt(magnitude(held[0]), magnitude(following[0]))
        top = [where(swaps, x, y) for x, y in zip(following, held, strict=True)]
        bottom = [where(swaps, y, x) for x, y in zip(following, held, strict=True)]
        factor = lax.div(bottom[0], top[0])
        first, second, right = (lax.sub(bottom[i], lax.mul(factor, top[i])) for i in (1, 2, 3))
        return (first, second, zero, right), top

    def substitute(known: tuple[Array, Array], equation: Any) -> tuple[Any, Array]:
        pivot, first, second, right = equation
        right = lax.sub(lax.sub(right, lax.mul(first, known[0])), lax.mul(second, known[1]))
        x = lax.div(right, pivot)
        return (x, known[0]), x

    def from_second(x: Array) -> Array:
        return lax.pad(x, zero, [(-1, 1, 0)] + [(0, 0, 0)] * (x.ndim - 1))

    above = lax.pad(lax.slice_in_dim(above, 0, len(b) - 1), zero, [(0, 1, 0)])
    pivot, first, right = (lax.index_in_dim(x, 0, keepdims=False) for x in (diagonal, above, b))
    following = [from_second(x) for x in (below, diagonal, above, b)]
    _, upper = lax.scan(eliminate, (pivot, first, zero, right), following)
    nothing = lax.full_like(right, 0)
    _, x = lax.scan(substitute, (nothing, nothing), upper, reverse=True)
    return nan_unless(lax.reduce_and(lax.ne(upper[0], zero), (0,)), x)
