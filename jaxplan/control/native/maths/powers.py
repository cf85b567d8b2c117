"""Powers and roots. In general, x**y is 2**(y log2(x))."""

from collections.abc import Callable

import numpy as np

from jaxplan.control.native.ir.flow import rarely, routine
from jaxplan.control.native.ir.values import Value, copysign, floor, fma, is_nan, like, sqrt, where
from jaxplan.control.native.maths.coefficients import EXP2, LN2, LOG2, LOG2_LONG, TWO_OVER_LN2
from jaxplan.control.native.maths.exponentials import (
    Exponent,
    nearest_exponent,
    scale_widely,
    small_exp2m1,
)
from jaxplan.control.native.maths.floats import (
    has_sign_bit,
    is_positive_normal,
    layout,
    polynomial,
)
from jaxplan.control.native.maths.logarithms import decompose, decompose_widely

_MILD = 5 / 6
"""No power up to this size takes a float out of the normal range, even from a subnormal."""


def _long_log2(k: Value, m: Value) -> tuple[Value, Value]:
    """k + log2(m) as a sum of two floats, since a power magnifies its error up to 700 times.

    With s = (m - 1) / (m + 1), log2(m) is s (lead + s² (next + s² P(s²))). Each of these steps
    recovers its rounding error with a second `fma`, as in the compensated Horner scheme.
    """
    f, inverse = m - 1, 1 / (m + 1)
    s = f * inverse
    s_low = fma(-s, f, fma(s, -2, f)) * inverse
    z = s * s
    z_low = fma(s, s, -z)

    def step(a: Value, b: Value, c: Value | float) -> tuple[Value, Value]:
        total = fma(a, b, c)
        return total, fma(a, b, c - total)

    lead, lead_low = TWO_OVER_LN2[m.dtype]
    following, *rest = LOG2_LONG[m.dtype]
    inner, inner_low = step(z, polynomial(z, rest, horner=1), following)
    outer, outer_low = step(z, inner, lead)
    outer_low = outer_low + fma(z, inner_low, fma(z_low, inner, lead_low))
    high, low = step(s, outer, k)
    slope = fma(z, fma(z, lead, lead), lead)  # Of log2(m), with respect to s.
    return high, low + fma(s, outer_low, s_low * slope)


def _power_parts(k: Value, m: Value, y: Value) -> tuple[Value, Exponent]:
    """(2**k m)**y, as a mantissa and an exponent."""
    high, low = _long_log2(k, m)
    exponent = nearest_exponent(y, high)
    r = fma(y, low, fma(y, high, -exponent.n))
    # Only the last sum loses much, so a power that a float can hold, like 10**2, comes out exact.
    ln2 = LN2[y.dtype][0]
    linear = fma(r, ln2, 1)
    return linear + fma(r * r, polynomial(r, EXP2, horner=1), fma(r, ln2, 1 - linear)), exponent


def _power_anywhere(x: Value, y: Value) -> Value:
    """With the special cases of C's `pow`."""
    size = abs(x)
    mantissa, exponent = _power_parts(*decompose_widely(size), y)
    is_ordinary = (size > 0) & (size < np.inf)
    # For 0 and infinity, only the sign of the logarithm matters.
    n = where(is_ordinary, exponent.n, (size - 1) * y * np.inf)
    power = where(size.eq(1), 1, scale_widely(mantissa, n))
    is_whole = floor(y).eq(y)
    is_odd = is_whole & floor(y * 0.5).ne(y * 0.5)
    power = where(has_sign_bit(x) & is_odd, -power, power)
    is_undefined = is_nan(x) | is_nan(y) | ((x < 0) & is_ordinary & ~is_whole)
    return where(x.eq(1) | y.eq(0), 1, where(is_undefined, np.nan, power))


@routine
def _power(x: Value, y: Value) -> Value:
    mantissa, exponent = _power_parts(*decompose(x), y)
    is_usual = is_positive_normal(x) & (abs(exponent.n) < layout(x).bias - 2)
    return rarely(~is_usual, _power_anywhere, (x, y), mantissa * exponent.power)


def _mild_power_of_parts(k: Value, m: Value, y: Value) -> Value:
    """A mild exponent does not magnify the error of log2(m), so one float holds that."""
    s = (m - 1) / (m + 1)
    scaled = y * s
    # The series' first term is close enough to choose n, which then need not wait for the rest.
    exponent = nearest_exponent(fma(scaled, LOG2[y.dtype][0], y * k))
    r = fma(scaled, polynomial(s * s, LOG2, horner=1), fma(y, k, -exponent.n))
    return fma(exponent.power, small_exp2m1(r), exponent.power)


def _mild_power_anywhere(x: Value, y: Value) -> Value:
    size = abs(x)
    power = where(x > 0, _mild_power_of_parts(*decompose_widely(x), y), np.nan)
    return where(size.eq(0) | size.eq(np.inf), where(y > 0, size, 1 / size), power)


@routine
def _mild_power(x: Value, y: Value) -> Value:
    """For 0 < |y| <= `_MILD`."""
    usual = _mild_power_of_parts(*decompose(x), y)
    return rarely(~is_positive_normal(x), _mild_power_anywhere, (x, y), usual)


def _radicand(x: Value) -> Value:
    """Unlike a square root, a power takes -0 for 0 and -inf for inf."""
    return where(x.eq(-np.inf), np.inf, x + 0)


# None rounds more than three times, or leaves the range of floats before its result does.
_SIMPLE_POWERS: dict[float, Callable[[Value], Value]] = {
    0: lambda x: like(1, x),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1 / x,
    -2: lambda x: (1 / x) * (1 / x),
    -3: lambda x: (1 / x) / (x * x),
    0.5: lambda x: sqrt(_radicand(x)),
    1.5: lambda x: _radicand(x) * sqrt(_radicand(x)),
    -0.5: lambda x: 1 / sqrt(_radicand(x)),
    -1.5: lambda x: (1 / _radicand(x)) / sqrt(_radicand(x)),
}


def power(x: Value, y: Value) -> Value:
    """C's `pow`. An exponent that is known as the kernel is built may take a shorter way."""
    if y.known is None:
        return _power(x, y)
    known = float(y.known)
    if known in _SIMPLE_POWERS:
        return _SIMPLE_POWERS[known](x)
    if layout(y).tiny <= abs(known) <= _MILD:
        return _mild_power(x, y)
    if known.is_integer():  # A negative x is then ordinary, and should not take the slow path.
        size = _power(abs(x), y)
        return copysign(size, x) if known % 2 else size
    return _power(x, y)


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


@routine
def cbrt(x: Value) -> Value:
    size = abs(x)
    guess = _mild_power_of_parts(*decompose_widely(size), like(1 / 3, x))
    # A step of Newton's method makes up for the rounding of 1/3, and makes exact roots exact.
    root = fma(size / (guess * guess) - guess, 1 / 3, guess)
    return copysign(where((size > 0) & (size < np.inf), root, size), x)
