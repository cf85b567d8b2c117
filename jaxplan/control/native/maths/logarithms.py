"""Logarithms, and the inverse hyperbolic functions that are made of them.

Each writes its argument as 2**k (1 + f), with 1 + f between √½ and √2.
"""

import math

import numpy as np

from jaxplan.control.native.ir.flow import rarely, routine
from jaxplan.control.native.ir.values import F32, Value, copysign, fma, sqrt, where
from jaxplan.control.native.maths.coefficients import LOG
from jaxplan.control.native.maths.exponentials import LOG2_E
from jaxplan.control.native.maths.floats import (
    bits,
    is_positive_normal,
    is_within,
    layout,
    polynomial,
)

_LN2 = math.log(2)


def _offset_bits(x: Value) -> Value:
    """The bits of x, moved so that the exponent steps up at √2 and not at 2."""
    return bits(x) + (layout(x).bits(1) - layout(x).bits(math.sqrt(0.5)))


def decompose(x: Value) -> tuple[Value, Value]:
    """k and m, such that x = 2**k m. x must be positive and normal."""
    form, moved = layout(x), _offset_bits(x)
    whole = 2.0**form.fraction  # Its low bits count in ones, so the exponent field goes there.
    k = ((moved >> form.fraction) | form.bits(whole)).view(x.dtype) - (whole + form.bias)
    return k, ((moved & form.fraction_mask) + form.bits(math.sqrt(0.5))).view(x.dtype)


def decompose_widely(x: Value) -> tuple[Value, Value]:
    """The same, where x may be subnormal."""
    form = layout(x)
    is_subnormal = x < form.tiny
    k, m = decompose(where(is_subnormal, x * 2.0**form.fraction, x))
    return where(is_subnormal, k - form.fraction, k), m


def log1p_excess(f: Value) -> tuple[Value, Value]:
    """Two factors of log(1 + f) - f, for the caller to multiply as it adds them."""
    if f.dtype == F32:
        return f * f, polynomial(f, LOG, horner=1)
    # A polynomial in f would have 20 terms. One for 2 atanh(s), where 2 s = f - s f, has 7.
    s = f / (f + 2)
    square = s * s
    return s, fma(square, polynomial(square, LOG), -f)


def log_of_parts(k: Value, f: Value) -> Value:
    """log(2**k (1 + f))."""
    return fma(*log1p_excess(f), fma(k, _LN2, f))


def _log2_of_parts(k: Value, f: Value) -> Value:
    return fma(fma(*log1p_excess(f), f), LOG2_E, k)


def with_edges(x: Value, logarithm: Value) -> Value:
    """`logarithm` if x is positive and finite, and else the logarithm that x has in any base."""
    return where(x > 0, where(x < np.inf, logarithm, x), where(x.eq(0), -np.inf, x * np.nan))


def log_of_normal(x: Value) -> Value:
    """For an x that is known to be positive and normal."""
    k, m = decompose(x)
    return log_of_parts(k, m - 1)


def _log_anywhere(x: Value) -> Value:
    k, m = decompose_widely(x)
    return with_edges(x, log_of_parts(k, m - 1))


def _log2_anywhere(x: Value) -> Value:
    k, m = decompose_widely(x)
    return with_edges(x, _log2_of_parts(k, m - 1))


@routine
def log(x: Value) -> Value:
    return rarely(~is_positive_normal(x), _log_anywhere, (x,), log_of_normal(x))


@routine
def log2(x: Value) -> Value:
    k, m = decompose(x)
    return rarely(~is_positive_normal(x), _log2_anywhere, (x,), _log2_of_parts(k, m - 1))


@routine
def log1p(x: Value) -> Value:
    form, total = layout(x), x + 1
    k, _ = decompose(total)
    # The sum has lost the low bits of x, so f comes from x itself.
    shrink = (2 * form.bits(1) - (_offset_bits(total) & form.bits(np.inf))).view(x.dtype)
    usual = copysign(log_of_parts(k, fma(x, shrink, shrink - 1)), x)
    return rarely(~is_within(total, form.tiny, 1 / form.tiny), _log_anywhere, (total,), usual)


def _log1p_or_doubled(x: Value, usual: Value) -> Value:
    """log1p(usual), or log(2 x) where the x² in `usual` may have overflowed."""
    is_huge = x > 2.0 ** (layout(x).bias // 2)
    logarithm = log1p(where(is_huge, x, usual))
    return where(is_huge, logarithm + _LN2, logarithm)


@routine
def asinh(x: Value) -> Value:
    size = abs(x)
    excess = fma(size, size / (1 + sqrt(fma(x, x, 1))), size)
    return copysign(_log1p_or_doubled(size, excess), x)


@routine
def acosh(x: Value) -> Value:
    above = x - 1
    excess = above + sqrt(fma(above, above, above + above))
    return where(x < 1, np.nan, _log1p_or_doubled(x, excess))


@routine
def atanh(x: Value) -> Value:
    size = abs(x)
    return copysign(0.5, x) * log1p((size + size) / (1 - size))
