"""Transcendental functions of complex numbers, from the real ones.

An error is a few ulps of the result's modulus. On a branch cut, each takes the side that XLA takes.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxplan.control.native.ir.flow import rarely, routine
from jaxplan.control.native.ir.pairs import Complex, choose, parts
from jaxplan.control.native.ir.values import Value, copysign, fma, is_nan, like, where
from jaxplan.control.native.maths import exponentials, logarithms, powers
from jaxplan.control.native.maths.arithmetic import balance
from jaxplan.control.native.maths.complex_algebra import (
    above_cut,
    complex_routine,
    divide,
    is_zero,
    modulus,
    over_i,
    real_like,
    signed_root,
    times_i,
)
from jaxplan.control.native.maths.floats import is_finite, is_infinite, layout
from jaxplan.control.native.maths.trigonometry import atan2, sin_and_cos

_LN2 = math.log(2)


def _is_unbounded(z: Complex) -> Value:
    """Whether exp(|x| + i y) is infinite, in a direction that is not known."""
    return is_infinite(z.real) & ~is_finite(z.imag)


def _spiral(growth: Callable[[Value], Value], x: Value, angle: Value) -> Complex:
    """growth(x) exp(i angle), where `growth` is exp or exp2."""
    # A part may be finite though the modulus is not, so a large modulus is applied in two halves.
    is_large = x > (layout(x).bias - 1) * (_LN2 if growth is exponentials.exp else 1)
    first = growth(where(is_large, x * 0.5, x))
    second = where(is_large, first, 1)
    sine, cosine = sin_and_cos(angle)
    real = where(_is_unbounded(Complex(x, angle)), first, first * cosine * second)
    is_real = angle.eq(0) | (x.eq(-np.inf) & ~is_finite(angle))
    return Complex(real, where(is_real, 0, first * sine * second))


@complex_routine
def exp(z: Complex) -> Complex:
    return _spiral(exponentials.exp, z.real, z.imag)


@complex_routine
def exp2(z: Complex) -> Complex:
    """The angle is a rounded product, so the error grows with the imaginary part."""
    real, imag = parts(_spiral(exponentials.exp2, z.real, z.imag * _LN2))
    return Complex(real, where(z.imag.eq(0), z.imag, imag))


@complex_routine
def expm1(z: Complex) -> Complex:
    whole, (sine, cosine) = exp(z), sin_and_cos(z.imag)
    versine = where(cosine > 0, sine * sine / (1 + cosine), 1 - cosine)
    near = fma(exponentials.expm1(z.real), cosine, -versine) + 0
    usual = Complex(where(abs(z.real) < 1, near, whole.real - 1), whole.imag)
    return choose(is_finite(z.imag), usual, Complex(sine, sine))


@complex_routine
def logistic(z: Complex) -> Complex:
    is_left = z.real < 0
    w = choose(is_left, z, -z)
    small, (sine, cosine) = exp(w), sin_and_cos(w.imag)
    # Near a pole, 1 + exp(w) cancels. These two terms are both positive.
    near = fma(exponentials.expm1(w.real), cosine, sine * sine / (1 - cosine))
    divisor = Complex(where(small.real < -0.25, near, 1 + small.real), small.imag + 0)
    return divide(choose(is_left, small, real_like(1, z)), divisor)


def _log_modulus(z: Complex) -> Value:
    unit, shrink = balance(z.real, z.imag)
    x, y = parts(z * shrink)
    norm = fma(x, x, y * y)
    k, m = logarithms.decompose(norm)
    k = fma(logarithms.decompose(unit)[0], 2, k)
    # Near the unit circle, |z|² - 1 needs the bits that rounding a square loses.
    is_steep = abs(y) > abs(x)
    larger, smaller = where(is_steep, z.imag, z.real), where(is_steep, z.real, z.imag)
    square = larger * larger
    excess = fma(smaller, smaller, square - 1) + fma(larger, larger, -square)
    logarithm = logarithms.log_of_parts(k, where(k.eq(0), excess, m - 1))
    return 0.5 * logarithms.with_edges(norm, logarithm)


@complex_routine
def log(z: Complex) -> Complex:
    return Complex(_log_modulus(z), atan2(z.imag, z.real))


def log2(z: Complex) -> Complex:
    return log(z) * like(exponentials.LOG2_E, z.real)


@complex_routine
def log1p(z: Complex) -> Complex:
    x, y = z.real + 1, z.imag
    real, imag = parts(log(Complex(x, y)))
    lost = z.real - (x - 1)  # What the sum rounded away comes back through the derivative.
    return Complex(real + where((x > 0.5) & (x < 4), lost * x / fma(x, x, y * y), 0), imag)


@complex_routine
def power(z: Complex, w: Complex) -> Complex:
    """The error grows with |w log(z)|, except for a real power of a positive number."""
    logarithm, is_real = log(z), w.imag.eq(0)
    size = exponentials.exp(fma(w.real, logarithm.real, -w.imag * logarithm.imag))
    size = where(is_real & is_finite(modulus(z)), powers.power(modulus(z), w.real), size)
    sine, cosine = sin_and_cos(fma(w.real, logarithm.imag, w.imag * logarithm.real))
    usual = Complex(size * cosine, size * sine)
    vanishes, is_infinity = is_zero(z) & (w.real > 0), z.real.eq(np.inf) & z.imag.eq(0)
    limit = Complex(size, where(is_nan(size), size, 0))
    usual = choose(is_real & (vanishes | is_infinity), limit, usual)
    return choose(is_zero(w) | (z.real.eq(1) & z.imag.eq(0)), real_like(1, z), usual)


@routine
def _sinh_and_cosh(x: Value, y: Value) -> tuple[Value, ...]:
    is_large = abs(x) > layout(x).bias * _LN2  # As in `_spiral`.
    odd, even = exponentials.sinh_and_cosh(where(is_large, x * 0.5, x))
    rest = where(is_large, even + even, 1)
    sine, cosine = sin_and_cos(y)
    # A sine of 0 outweighs an infinity or a NaN.
    return (
        odd * cosine * rest,
        where(y.eq(0), y * 0, even * sine * rest),
        even * cosine * rest,
        where(y.eq(0), 0, odd * sine * rest),
    )


def sinh(z: Complex) -> Complex:
    real, imag = _sinh_and_cosh(z.real, z.imag)[:2]
    return Complex(where(_is_unbounded(z), z.real, real + 0), imag + 0)


def cosh(z: Complex) -> Complex:
    real, imag = _sinh_and_cosh(z.real, z.imag)[2:]
    return Complex(where(_is_unbounded(z), np.inf, real), imag + 0)


def sin(z: Complex) -> Complex:
    imag, real = _sinh_and_cosh(z.imag, z.real)[:2]
    return Complex(real + 0, imag)


def cos(z: Complex) -> Complex:
    return Complex(*_sinh_and_cosh(-z.imag, z.real)[2:])


@complex_routine
def _signed_tanh(z: Complex) -> Complex:
    """(sinh x cosh x + i sin y cos y) / (sinh² x + cos² y), in which nothing cancels."""
    x, y = parts(z)
    is_flat = abs(x) > (layout(x).bias + 1) * _LN2 / 2
    (odd, even), (sine, cosine) = exponentials.sinh_and_cosh(x), sin_and_cos(y)
    divisor = fma(odd, odd, cosine * cosine)
    imag = where(y.eq(0), y, where(is_infinite(x), copysign(0, y), sine * cosine / divisor))
    is_flat = is_flat & (is_finite(y) | is_infinite(x))
    return Complex(where(is_flat, copysign(1, x), odd * even / divisor), imag)


def tanh(z: Complex) -> Complex:
    return above_cut(_signed_tanh(z))


def tan(z: Complex) -> Complex:
    imag, real = parts(tanh(Complex(z.imag, z.real)))
    return Complex(real, imag)


def _is_huge(z: Complex) -> Value:
    """Whether 1 is lost beside z. Below this, a square does not overflow."""
    limit = 2.0 ** (layout(z.real).fraction + 2)
    return (abs(z.real) > limit) | (abs(z.imag) > limit)


def _far_inverse_sine(x: Value, y: Value) -> tuple[Value, Value, Value]:
    size = where(is_infinite(x) | is_infinite(y), np.inf, _log_modulus(Complex(x, y)) + _LN2)
    return atan2(x, abs(y)), atan2(abs(y), x), copysign(size, y)


@routine
def _inverse_sine(x: Value, y: Value) -> tuple[Value, Value, Value]:
    """The real parts of asin and acos, and the imaginary part of asin, by Kahan's formulas."""
    y = y + 0
    left, right = signed_root(Complex(1 - x, -y)), signed_root(Complex(1 + x, y))
    usual = (
        atan2(x, fma(left.real, right.real, -left.imag * right.imag)),
        2 * atan2(left.real, right.real),
        logarithms.asinh(fma(left.real, right.imag, -left.imag * right.real)),
    )
    return rarely(_is_huge(Complex(x, y)), _far_inverse_sine, (x, y), usual)


def asin(z: Complex) -> Complex:
    real, _, imag = _inverse_sine(*parts(z))
    return Complex(real, imag)


def acos(z: Complex) -> Complex:
    _, real, imag = _inverse_sine(*parts(z))
    return Complex(real, -imag)


def asinh(z: Complex) -> Complex:
    return over_i(asin(times_i(z)))


def acosh(z: Complex) -> Complex:
    _, angle, size = _inverse_sine(*parts(z))
    return Complex(abs(size), copysign(angle, z.imag + 0))


def _extreme_atanh(x: Value, y: Value) -> tuple[Value, ...]:
    """Of a huge number, or of one so near ±1 that y² underflows. x is not negative."""
    z = Complex(x, y)
    far = Complex(divide(real_like(1, z), z).real, where(is_nan(y), y, copysign(math.pi / 2, y)))
    near = Complex(0.5 * (_LN2 - logarithms.log(abs(y))), copysign(math.pi / 4, y))
    far = Complex(where(is_infinite(x) | is_infinite(y), 0, far.real), far.imag)
    return parts(choose(_is_huge(z), far, Complex(near.real, where(y.eq(0), y, near.imag))))


@complex_routine
def atanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    real = 0.25 * logarithms.log1p(4 * x / fma(1 - x, 1 - x, y * y))
    imag = 0.5 * atan2(y + y, fma(-y, y, fma(-x, x, 1)))
    is_extreme = _is_huge(z) | (x.eq(1) & (abs(y) < 2.0 ** -(layout(x).fraction + 2)))
    real, imag = rarely(is_extreme, _extreme_atanh, (x, y), (real, imag))
    return Complex(copysign(real, z.real + 0), imag)


def atan(z: Complex) -> Complex:
    imag, real = parts(atanh(Complex(-z.imag, z.real)))
    return Complex(real, -imag)
