"""The logarithm of the gamma function, and its first two derivatives.

Each has an asymptotic series for large x, a recurrence that moves a small x into the range of a
polynomial or of that series, and a reflection formula for negative x.
"""

import math

import numpy as np

from jaxplan.control.native.ir.flow import rarely, routine
from jaxplan.control.native.ir.values import Value, floor, fma, like, rint, where
from jaxplan.control.native.maths.coefficients import (
    COSECANT,
    COTANGENT,
    DIGAMMA,
    DIGAMMA_FAR,
    DIGAMMA_ROOT,
    LGAMMA,
    LGAMMA_FAR,
    LN2,
    SIN_PI,
    TRIGAMMA_FAR,
)
from jaxplan.control.native.maths.floats import is_positive_normal, odd_series, polynomial
from jaxplan.control.native.maths.logarithms import decompose, log, log1p_excess, log_of_normal

_STEPS = 4
"""Of a recurrence, at most. Each step saves about two terms of an asymptotic series."""


def _positive_lgamma(x: Value) -> Value:
    # lgamma(x) is lgamma(2 + t) ± log(product), with t from -0.7 to 0.3.
    n = floor(x + 0.7)
    t, is_far = x - n, n > 2 + _STEPS
    product = where(n < 1, fma(x, x, x), where(is_far | (n < 2), x, 1))
    for step in range(1, _STEPS + 1):
        product = where((n >= step + 2) & ~is_far, product * (x - step), product)
    k, m = decompose(product)
    (first, second), (ln2, ln2_low) = log1p_excess(m - 1), LN2[x.dtype]
    leading, trailing = fma(k, ln2, m - 1), fma(first, second, k * ln2_low)
    slope, curve = 1 - np.euler_gamma, polynomial(t, LGAMMA, horner=2)
    # Near x = 1 the two linear terms cancel in part, so they meet in one `fma`.
    below = fma(t, slope, -leading) + fma(t * t, curve, -trailing)
    near = where(n < 2, below, fma(t, fma(t, curve, slope), leading + trailing))
    inverse = 1 / x
    series = fma(inverse, polynomial(inverse * inverse, LGAMMA_FAR), math.log(math.tau) / 2 - 0.5)
    return where(is_far, fma(x - 0.5, (leading - 1) + trailing, series), near)


def _reflected_lgamma(x: Value) -> Value:
    # This also serves 0 and the positive subnormals, for which it gives -log(x).
    d = abs(x - rint(x))
    reflected = -log(odd_series(d, d * d, SIN_PI)) - _positive_lgamma(1 - x)
    return where(x.eq(rint(x)), np.inf, reflected)


@routine
def lgamma(x: Value) -> Value:
    """For x < 0 it is a difference, with an error of a few ulps of 2 or of lgamma(1 - x) too."""
    return rarely(~is_positive_normal(x), _reflected_lgamma, (x,), _positive_lgamma(x))


def _positive_digamma(x: Value) -> Value:
    # digamma(x) is digamma(y) plus or minus some reciprocals, with y from 1 to 2.5.
    y, reciprocals = x, like(0, x)
    for step in range(1, _STEPS + 1):
        is_above = x > step + 1.5
        y = where(is_above, x - step, y)
        reciprocals = reciprocals + where(is_above, 1 / (x - step), 0)
    inverse = 1 / x
    y, reciprocals = where(x < 1, x + 1, y), where(x < 1, -inverse, reciprocals)
    root, root_low = DIGAMMA_ROOT[x.dtype]
    offset = (y - root) - root_low
    near = fma(offset / y, polynomial(offset, DIGAMMA, horner=2), reciprocals)
    series = fma(inverse, polynomial(inverse * inverse, DIGAMMA_FAR), -0.5)
    return where(x > _STEPS + 2.5, fma(inverse, series, log_of_normal(x)), near)


def _reflected_digamma(x: Value) -> Value:
    d = x - rint(x)
    reflected = _positive_digamma(1 - x) - fma(d, polynomial(d * d, COTANGENT, horner=2), 1 / d)
    # A negative whole number is a pole with no sign. The pole at 0 has that of its zero.
    pole = where(x < 0, np.nan, -1 / x)
    return where(x.eq(np.inf), x, where(d.eq(0), pole, reflected))


@routine
def digamma(x: Value) -> Value:
    """For x < 0 it is a difference, with an error of a few ulps of 2 or of digamma(1 - x) too."""
    return rarely(~is_positive_normal(x), _reflected_digamma, (x,), _positive_digamma(x))


def _positive_trigamma(x: Value) -> Value:
    inverse = 1 / (x + _STEPS)
    square = inverse * inverse
    total = fma(square, fma(inverse, polynomial(square, TRIGAMMA_FAR), 0.5), inverse)
    smaller = like(0, x)
    for step in reversed(range(1, _STEPS)):
        smaller = smaller + 1 / fma(x, x + 2 * step, step * step)
    return (total + smaller) + (1 / x) / x


def _reflected_trigamma(x: Value) -> Value:
    d = where(x.eq(rint(x)), 0, x - rint(x))  # -inf counts as a pole.
    return (1 / d) / d + (polynomial(d * d, COSECANT, horner=1) - _positive_trigamma(1 - x))


@routine
def trigamma(x: Value) -> Value:
    return rarely(x < 0, _reflected_trigamma, (x,), _positive_trigamma(x))
