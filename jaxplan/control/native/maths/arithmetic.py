"""Functions that need no polynomial."""

import numpy as np

from jaxplan.control.native.ir.flow import forever, leave_if, rarely, routine
from jaxplan.control.native.ir.memory import Variable
from jaxplan.control.native.ir.values import (
    Value,
    binary,
    copysign,
    floor,
    fma,
    in_any_slot,
    sqrt,
    where,
)
from jaxplan.control.native.maths.floats import binade, bits, has_sign_bit, is_infinite, layout


def _short_remainder(a: Value, b: Value) -> Value:
    """Of numbers that are not negative, if a float holds the whole part of their quotient."""
    quotient = floor(a / b)
    # The division may have rounded up to a whole number. The sign shows it, even after underflow.
    left = fma(-quotient, b, a)
    return where(a < b, a, where(has_sign_bit(left), fma(1 - quotient, b, a), left))


def _long_remainder(a: Value, b: Value) -> Value:
    """Long division, by b times the power of two that leaves a short quotient each time."""
    form = layout(a)
    normal = where(b < form.tiny, b * 2.0**form.fraction, b)
    mantissa = ((bits(normal) & form.fraction_mask) | form.bits(1)).view(a.dtype)
    remainder = Variable(where(b > 0, a, np.nan))
    with forever():
        left = remainder.get()
        leave_if(~in_any_slot(left >= b))  # An infinity becomes NaN in one step.
        multiple = mantissa * (binade(left) * 2.0 ** (2 - form.fraction))
        remainder.set(_short_remainder(left, where(multiple > b, multiple, b)))
    return remainder.get()


@routine
def rem(x: Value, y: Value) -> Value:
    """C's `fmod`, which is exact and has the sign of x."""
    a, b = abs(x), abs(y)
    is_long = a / b >= 2.0 ** layout(x).fraction
    return copysign(rarely(is_long, _long_remainder, (a, b), _short_remainder(a, b)), x)


def nextafter(x: Value, y: Value) -> Value:
    """It compares bits, since a processor that flushes subnormals takes them all to equal 0."""
    form = layout(x)
    size, target = bits(abs(x)), bits(abs(y))
    is_inwards = (size > target) | (has_sign_bit(x) ^ has_sign_bit(y))
    moved = where(is_inwards, bits(x) - 1, bits(x) + 1)
    moved = where(size.eq(0), (bits(y) & form.sign_mask) | 1, moved)
    is_there = bits(x).eq(bits(y)) | (size | target).eq(0)
    return where(binary("unordered", x, y), np.nan, where(is_there, y, moved.view(x.dtype)))


def one_minus_square(x: Value) -> Value:
    return fma(-x, x, 1)


def balance(x: Value, y: Value) -> tuple[Value, Value]:
    """A power of two near the larger of |x| and |y|, and its reciprocal. Both are normal."""
    form = layout(x)
    unit = binade(where(abs(x) > abs(y), x, y))
    unit = where(unit > form.tiny, unit, form.tiny)
    unit = where(unit < 1 / form.tiny, unit, 1 / form.tiny)
    return unit, (2 * form.bits(1) - bits(unit)).view(x.dtype)


@routine
def hypot(x: Value, y: Value) -> Value:
    """√(x² + y²), with no overflow or underflow on the way. An infinity outweighs a NaN."""
    unit, shrink = balance(x, y)
    a, b = x * shrink, y * shrink
    return where(is_infinite(x) | is_infinite(y), np.inf, sqrt(fma(a, a, b * b)) * unit)
