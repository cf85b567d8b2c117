"""Exponentials, and the hyperbolic functions that are made of them.

Each writes its argument as n log(2) + r, with n whole and r small (Cody and Waite's reduction),
takes a polynomial of r, and builds 2**n from its bits.
"""

import math
from typing import NamedTuple

from jaxplan.control.native.ir.flow import rarely, routine
from jaxplan.control.native.ir.values import Value, copysign, floor, fma, where
from jaxplan.control.native.maths.coefficients import EXP, EXP2, LN2, TANH
from jaxplan.control.native.maths.floats import bits, layout, odd_series, polynomial

LOG2_E = 1 / math.log(2)


class Exponent(NamedTuple):
    """A whole number n, as a float."""

    n: Value
    power: Value
    """2**n, if that is a normal number."""

    @property
    def is_extreme(self) -> Value:
        """Whether a result of about 2**n may not be a normal number. It is false for NaN."""
        return abs(self.n) > layout(self.n).bias - 3


def nearest_exponent(x: Value, factor: Value | float | None = None) -> Exponent:
    """The whole number that is nearest to `x`, or to `x * factor`."""
    form = layout(x)
    offset = form.rounder + form.bias
    total = x + offset if factor is None else fma(x, factor, offset)
    return Exponent(total - offset, (bits(total) << form.fraction).view(x.dtype))


def scale_widely(mantissa: Value, n: Value) -> Value:
    """`mantissa * 2**n` for any whole n. If n is far out of range, the mantissa may be anything."""
    limit = 2 * layout(n).bias - 8
    is_beyond = abs(n) > limit
    n, mantissa = where(is_beyond, copysign(limit, n), n), where(is_beyond, 1, mantissa)
    half = floor(n * 0.5)
    return mantissa * nearest_exponent(half).power * nearest_exponent(n - half).power


def reduce_by_ln2(x: Value) -> tuple[Exponent, Value]:
    """n and r, such that x = n log(2) + r."""
    exponent = nearest_exponent(x, LOG2_E)
    high, low = LN2[x.dtype]
    return exponent, fma(exponent.n, -low, fma(exponent.n, -high, x))


def small_expm1(r: Value) -> Value:
    """exp(r) - 1, for |r| up to log(2) / 2."""
    return fma(r * r, polynomial(r, EXP), r)


def small_exp2m1(r: Value) -> Value:
    """2**r - 1, for |r| up to a little over 1/2."""
    return fma(r * r, polynomial(r, EXP2), r * LN2[r.dtype][0])


def _scaled(excess: Value, exponent: Exponent) -> Value:
    """(1 + excess) 2**n."""
    usual = fma(exponent.power, excess, exponent.power)
    return rarely(exponent.is_extreme, scale_widely, (excess + 1, exponent.n), usual)


@routine
def exp(x: Value) -> Value:
    exponent, r = reduce_by_ln2(x)
    return _scaled(small_expm1(r), exponent)


@routine
def exp2(x: Value) -> Value:
    exponent = nearest_exponent(x)
    return _scaled(small_exp2m1(x - exponent.n), exponent)


@routine
def expm1(x: Value) -> Value:
    exponent, r = reduce_by_ln2(where(x < -50, -50, x))  # From there down, it rounds to -1.
    excess = small_expm1(r)
    usual = copysign(fma(exponent.power, excess, exponent.power - 1), x)
    return rarely(exponent.is_extreme, scale_widely, (excess + 1, exponent.n), usual)


@routine
def logistic(x: Value) -> Value:
    small = exp(-abs(x))  # exp(-x) would overflow before the result underflows.
    return where(x < 0, small, 1) / (1 + small)


@routine
def sinh_and_cosh(x: Value) -> tuple[Value, Value]:
    """By the addition formulas for n log(2) + r, which need no division."""
    exponent, r = reduce_by_ln2(abs(x))
    square = r * r
    cosh_excess = square * polynomial(square, EXP[x.dtype][::2])
    sinh_r = fma(r * square, polynomial(square, EXP[x.dtype][1::2]), r)
    rising = exponent.power * 0.5
    falling = (layout(x).bits(0.5) + layout(x).bits(1) - bits(exponent.power)).view(x.dtype)
    sinh_n, cosh_n = rising - falling, rising + falling
    usual = (
        fma(cosh_n, sinh_r, fma(sinh_n, cosh_excess, sinh_n)),
        cosh_n + fma(sinh_n, sinh_r, cosh_n * cosh_excess),
    )
    args = sinh_r + cosh_excess + 1, exponent.n - 1
    sinh, cosh = (rarely(exponent.is_extreme, scale_widely, args, part) for part in usual)
    return copysign(sinh, x), cosh


def sinh(x: Value) -> Value:
    return sinh_and_cosh(x)[0]


def cosh(x: Value) -> Value:
    return sinh_and_cosh(x)[1]


@routine
def tanh(x: Value) -> Value:
    """By the addition formula for n log(2) / 2 + r. The first's tanh is a ratio of 2**n ∓ 1."""
    size = abs(x)
    size = where(size > 20, 20, size)  # From there up, it rounds to 1.
    exponent = nearest_exponent(size, 2 * LOG2_E)
    # tanh does not magnify a relative error in x, so one float holds log(2) closely enough.
    r = fma(exponent.n, -math.log(2) / 2, size)
    tanh_r = odd_series(r, r * r, TANH)
    below, above = exponent.power - 1, exponent.power + 1
    return copysign(fma(above, tanh_r, below) / fma(below, tanh_r, above), x)
