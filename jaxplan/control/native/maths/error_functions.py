"""The error function, its complement and its inverse."""

import math

import numpy as np

from jaxplan.control.native.ir.flow import rarely, routine
from jaxplan.control.native.ir.values import F32, F64, Value, copysign, fma, sqrt, where
from jaxplan.control.native.maths.coefficients import ERF, ERF_FAR, ERF_INV, ERF_INV_FAR, ERFC
from jaxplan.control.native.maths.exponentials import (
    nearest_exponent,
    reduce_by_ln2,
    scale_widely,
    small_exp2m1,
    small_expm1,
)
from jaxplan.control.native.maths.floats import polynomial
from jaxplan.control.native.maths.logarithms import log_of_normal

_ERF_IS_ONE = {F32: 4, F64: 6}
_ERFC_IS_ZERO = {F32: 10.25, F64: 27.5}
# The middles of the ranges that ERF_INV and ERF_INV_FAR were fitted on.
_NEAR_MIDDLE = {F32: 2.5, F64: 3}
_FAR_MIDDLE = {F32: 3, F64: 4.25}


@routine
def erf(x: Value) -> Value:
    size, limit = abs(x), _ERF_IS_ONE[x.dtype]
    near = fma(x, polynomial(x * x, ERF, horner=2), x)
    log2_erfc = polynomial(where(size > limit, limit, size) - 1, ERF_FAR, horner=1)
    exponent = nearest_exponent(log2_erfc)
    far = fma(-exponent.power, small_exp2m1(log2_erfc - exponent.n), 1 - exponent.power)
    return where(size < 1, near, copysign(far, x))


@routine
def erfc(x: Value) -> Value:
    """Shepherd and Laframboise's method: (1 + 2 x) exp(x²) erfc(x) is near 1 for all x >= 0."""
    size, limit = abs(x), _ERFC_IS_ZERO[x.dtype]
    size = where(size > limit, limit, size)
    share = size / (size + 2)
    excess = share * polynomial(fma(share, 2, -1), ERFC, horner=2)
    inverse = 1 / fma(size, 2, 1)
    ratio = fma(excess, inverse, inverse)
    ratio_low = (fma(size * -2, ratio, 1 - ratio) + excess) * inverse
    square = size * size
    exponent, r = reduce_by_ln2(-square)
    r = r - fma(size, size, -square)  # The exponential would magnify the square's rounding.
    mantissa = ratio + fma(ratio, small_expm1(r), ratio_low)
    tail = rarely(
        exponent.is_extreme, scale_widely, (mantissa, exponent.n), mantissa * exponent.power
    )
    return where(x < 0, 2 - tail, tail)


def _far_erf_inv(x: Value, w: Value) -> Value:
    root = sqrt(w)
    inside = x * (root + polynomial(root - _FAR_MIDDLE[x.dtype], ERF_INV_FAR))
    return where(abs(x) < 1, inside, where(abs(x) > 1, np.nan, x * np.inf))


@routine
def erf_inv(x: Value) -> Value:
    """Giles's method: polynomials in w = -log(1 - x²), and in its root for the last 0.3% of x."""
    middle, gap = _NEAR_MIDDLE[x.dtype], fma(-x, x, 1)
    w = -log_of_normal(gap)
    near = x * fma(w, polynomial(w - middle, ERF_INV, horner=2), math.sqrt(math.pi) / 2)
    return rarely(gap < math.exp(-2 * middle), _far_erf_inv, (x, w), near)
