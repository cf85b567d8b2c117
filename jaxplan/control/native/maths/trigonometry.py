"""The circular functions and their inverses."""

import math

import numpy as np

from jaxplan.control.native.ir.flow import rarely, routine
from jaxplan.control.native.ir.memory import table
from jaxplan.control.native.ir.values import F32, F64, Value, copysign, fma, like, sqrt, where
from jaxplan.control.native.maths.coefficients import (
    ASIN,
    ATAN,
    COS,
    HALF_PI,
    HALF_PI_LONG,
    SIN,
    TWO_OVER_PI,
)
from jaxplan.control.native.maths.floats import (
    bits,
    has_sign_bit,
    is_within,
    layout,
    odd_series,
    polynomial,
)

_HUGE = {F32: 2.0**18, F64: 2.0**40}
"""Below this, three floats hold π / 2 closely enough even for the floats nearest its multiples."""


def _high_product(a: Value, b: Value) -> Value:
    """The upper word of the product of two unsigned words."""
    half = 4 * a.dtype.itemsize
    mask = (1 << half) - 1
    a_high, a_low, b_high, b_low = a >> half, a & mask, b >> half, b & mask
    first = a_high * b_low + ((a_low * b_low) >> half)
    second = a_low * b_high + (first & mask)
    return a_high * b_high + (first >> half) + (second >> half)


def _window_of_two_over_pi(x: Value) -> list[Value]:
    """Three words of 2 / π, from the first bit whose product with x is not a multiple of 4."""
    form = layout(x)
    digits = np.frombuffer(bytes.fromhex(TWO_OVER_PI), form.unsigned.newbyteorder(">"))
    # A word of zeros stands before the point. The table is long enough for any exponent field.
    words = table(np.insert(digits, 0, 0).astype(form.unsigned)[: form.bias // form.width + 5])
    field, first = bits(abs(x)) >> form.fraction, form.bias + form.fraction + 2 - form.width
    position = where(field > first, field - first, 0)
    index, shift = position >> (form.width.bit_length() - 1), position & (form.width - 1)
    loaded = [words.load(index + i) for i in range(4)]
    # The right shift is in two steps, since one by the whole width is undefined.
    back = shift ^ (form.width - 1)
    return [(loaded[i] << shift) | (loaded[i + 1] >> 1 >> back) for i in range(3)]


def _reduce_huge(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: |x| 2 / π modulo 4, in a fixed-point number of two words."""
    form = layout(x)
    mantissa = (bits(x) & form.fraction_mask) | (1 << form.fraction)
    first, second, third = _window_of_two_over_pi(x)
    middle = mantissa * second
    low = middle + _high_product(mantissa, third)
    high = mantissa * first + _high_product(mantissa, second) + (low < middle).astype(low.dtype)
    # Both words are read as signed, so that a remainder just below 0 is small in each.
    high, point = high + (low >> (form.width - 1)), form.width - 2
    quadrant = (high + (1 << (point - 1))) >> point
    whole = (high - (quadrant << point)).view(form.signed)
    leading = whole.astype(x.dtype)
    lost = (whole - leading.astype(form.signed)).astype(x.dtype)
    trailing = fma(low.view(form.signed).astype(x.dtype), 2.0**-form.width, lost)
    unit, unit_low = (part * 2.0**-point for part in HALF_PI[x.dtype])
    r = fma(leading, unit, fma(trailing, unit, leading * unit_low))
    return where(x < 0, -quadrant, quadrant), where(x < 0, -r, r)


def _reduce(x: Value) -> tuple[Value, Value]:
    """An integer whose last two bits are those of n, and r, such that x = n π / 2 + r."""
    rounder = layout(x).rounder
    total = fma(x, 2 / math.pi, rounder)
    n, r = total - rounder, x
    for part in HALF_PI_LONG[x.dtype]:  # Cody and Waite's reduction. Positive parts keep -0.
        r = fma(n, -part, r)
    # An infinity has become NaN by now, and need not take the slow path.
    is_huge = is_within(abs(x), _HUGE[x.dtype], np.inf)
    return rarely(is_huge, _reduce_huge, (x,), (bits(total), r))


def _negated_by_second_bit(x: Value, quadrant: Value) -> Value:
    form = layout(x)
    return (bits(x) ^ ((quadrant << (form.width - 2)) & form.sign_mask)).view(x.dtype)


@routine
def sin_and_cos(x: Value) -> tuple[Value, Value]:
    quadrant, r = _reduce(x)
    square = r * r
    sin_r, cos_r = odd_series(r, square, SIN), fma(square, polynomial(square, COS), 1)
    is_odd = has_sign_bit((quadrant << (layout(x).width - 1)).view(x.dtype))
    return (
        _negated_by_second_bit(where(is_odd, cos_r, sin_r), quadrant),
        _negated_by_second_bit(where(is_odd, sin_r, cos_r), quadrant + 1),
    )


def sin(x: Value) -> Value:
    return sin_and_cos(x)[0]


def cos(x: Value) -> Value:
    return sin_and_cos(x)[1]


def tan(x: Value) -> Value:
    sine, cosine = sin_and_cos(x)
    return sine / cosine


def _turned(quarters: Value, angle: Value) -> Value:
    """`quarters` π / 2 + `angle`."""
    high, low = HALF_PI[angle.dtype]
    return fma(quarters, high, fma(quarters, low, angle))


def _small_asin(x: Value) -> tuple[Value, Value]:
    """Whether |x| is over 1/2. If so acos(|x|) / 2, by the half-angle formula, else asin(|x|)."""
    size = abs(x)
    is_steep = size > 0.5
    square = where(is_steep, fma(size, -0.5, 0.5), x * x)
    return is_steep, odd_series(where(is_steep, sqrt(square), size), square, ASIN)


@routine
def asin(x: Value) -> Value:
    is_steep, angle = _small_asin(x)
    high, low = HALF_PI[x.dtype]
    return copysign(where(is_steep, fma(angle, -2, high) + low, angle), x)


@routine
def acos(x: Value) -> Value:
    is_steep, angle = _small_asin(x)
    signed = copysign(angle, x)
    quarters = where(is_steep, 1 - copysign(1, x), 1)
    return _turned(quarters, where(is_steep, signed + signed, -signed))


@routine
def atan(x: Value) -> Value:
    size = abs(x)
    is_steep = size > 1
    slope = where(is_steep, 1 / size, size)
    angle = odd_series(slope, slope * slope, ATAN)
    high, low = HALF_PI[x.dtype]
    return copysign(where(is_steep, high - (angle - low), angle), x)


@routine
def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    is_steep, is_left = rise > run, has_sign_bit(x)
    slope = where(is_steep, run, rise) / where(is_steep, rise, run)
    slope = where(rise.eq(run), where(run.eq(0), run, 1), slope)  # 0 / 0 and inf / inf.
    angle = odd_series(slope, slope * slope, ATAN)
    quarters = where(is_steep, 1, where(is_left, like(2, x), 0))
    return copysign(_turned(quarters, where(is_steep ^ is_left, -angle, angle)), y)
