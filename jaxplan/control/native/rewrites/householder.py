"""QR factors by Householder's reflections, with LAPACK's signs.

A reflection is 1 - tau v vᴴ. The k-th has a v that is 0 before entry k and 1 there. Matrices are
held transposed, so that the columns that it acts on are rows.
"""

from typing import Any

import numpy as np
from jax import Array, lax

from jaxplan.control.native.ir.values import Unfusable
from jaxplan.control.native.rewrites.rows import (
    ONE,
    Take,
    batched,
    column_numbers,
    conj,
    entry,
    is_complex,
    magnitude,
    real,
    repeat,
    row,
    row_numbers,
    transposed,
    update_rows,
    where,
    with_row,
)


def _products(rows: Array, v: Array) -> Array:
    """vᴴ times each row."""
    return lax.dot_general(rows, conj(v), (((1,), (1,)), ((), ())), lax.Precision.HIGHEST)


def _norm(x: Array, rough: Array) -> Array:
    """Of a row of about the size `rough`. A power of two scales its squares into range."""
    number, limit = rough.dtype.type, 2.0 ** (np.finfo(rough.dtype).maxexp // 3)
    scale = where(lax.lt(rough, number(1 / limit)), number(limit**2), 1)
    scale = where(lax.gt(rough, number(limit)), limit**-2, scale)
    scaled = lax.mul(x, lax.convert_element_type(scale, x.dtype))
    return lax.div(lax.sqrt(real(_products(scaled, scaled))), scale)


def _reflection(columns: Array, k: Array) -> tuple[Array, Array]:
    """Column k as LAPACK stores it, with R up to the diagonal and v after it; and tau."""
    x, alpha, numbers = row(columns, k), entry(columns, k, k), column_numbers(columns.shape[1])
    is_after = lax.gt(numbers, k)
    rest = lax.reshape(lax.reduce_sum(where(is_after, magnitude(x), 0), (1,)), (1, 1))
    if is_complex(x):
        rest = lax.add(rest, lax.abs(lax.imag(alpha)))
    norm = _norm(where(lax.ge(numbers, k), x, 0), lax.add(rest, lax.abs(real(alpha))))
    signed = np.dtype(f"i{norm.dtype.itemsize}")
    is_negative = lax.lt(lax.bitcast_convert_type(real(alpha), signed), signed.type(0))
    beta = lax.convert_element_type(where(is_negative, norm, lax.neg(norm)), x.dtype)
    gap = lax.sub(alpha, beta)
    tail = lax.mul(x, lax.div(x.dtype.type(1), gap))
    is_done = lax.eq(rest, rest.dtype.type(0))  # Such a column is left as it is.
    stored = where(is_after, tail, where(lax.eq(numbers, k), beta, x))
    return where(is_done, x, stored), where(is_done, 0, lax.neg(lax.div(gap, beta)))


def _reflect(columns: Array, start: Any, stored: Array, tau: Array, k: Array) -> Array:
    """Applies the k-th reflection to the columns from `start` on."""
    numbers = column_numbers(columns.shape[1])
    v = where(lax.gt(numbers, k), stored, lax.convert_element_type(lax.eq(numbers, k), tau.dtype))
    is_identity = lax.eq(tau, tau.dtype.type(0))

    def reflected(rows: Array, _: Take) -> Array:
        weights = where(is_identity, 0, lax.mul(tau, _products(rows, v)))
        return where(lax.ge(numbers, k), lax.sub(rows, lax.mul(weights, v)), rows)

    return update_rows(columns, start, len(columns), reflected)


def _factor(columns: Array) -> tuple[Array, Array]:
    def step(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, taus = carry
        stored, tau = _reflection(columns, k)
        columns = _reflect(with_row(columns, k, stored), lax.add(k, ONE), stored, conj(tau), k)
        return columns, with_row(taus, k, tau)

    count = min(columns.shape)
    return repeat(count, step, (columns, lax.full((count, 1), 0, columns.dtype)))


def _orthogonal(stored: Array, taus: Array, count: int) -> Array:
    """The first `count` columns of Q. In this order, the k-th reflection spares the first k."""
    is_diagonal = lax.eq(row_numbers(count), column_numbers(stored.shape[1]))
    columns = repeat(
        len(taus),
        lambda k, columns: _reflect(columns, k, row(stored, k), row(taus, k), k),
        lax.convert_element_type(is_diagonal, stored.dtype),
        reverse=True,
    )
    return transposed(columns)


@batched(2)
def geqrf(a: Array) -> tuple[Array, Array]:
    stored, taus = _factor(transposed(a))
    return transposed(stored), lax.squeeze(taus, (1,))


@batched(2)
def householder_product(a: Array, taus: Array) -> Array:
    return _orthogonal(transposed(a), lax.expand_dims(taus, (1,)), a.shape[1])


@batched(2)
def qr(a: Array, *, pivoting: bool, full_matrices: bool, **_: Any) -> tuple[Array, Array]:
    if pivoting:
        raise Unfusable("kernels have no QR with pivoting")
    m, n = a.shape
    count = m if full_matrices else min(m, n)
    stored, taus = _factor(transposed(a))
    r = transposed(lax.slice(stored, (0, 0), (n, count)))
    is_upper = lax.le(row_numbers(count), column_numbers(n))
    return _orthogonal(stored, taus, count), where(is_upper, r, 0)


@batched(2)
def ormqr(a: Array, taus: Array, c: Array, *, left: bool, transpose: bool) -> Array:
    if c.size == 0:
        return c
    is_adjoint = transpose == left  # c Q is the adjoint of Qᴴ cᴴ.
    stored, taus = transposed(a), lax.expand_dims(conj(taus) if is_adjoint else taus, (1,))
    columns = repeat(
        len(taus),
        lambda k, columns: _reflect(columns, 0, row(stored, k), row(taus, k), k),
        transposed(c) if left else conj(c),
        reverse=not is_adjoint,
    )
    return transposed(columns) if left else conj(columns)
