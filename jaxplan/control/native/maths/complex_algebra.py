"""Quotients and roots of complex numbers, with no overflow or underflow on the way."""

import functools
from collections.abc import Callable

import numpy as np

from jaxplan.control.native.ir.flow import rarely, routine
from jaxplan.control.native.ir.pairs import Complex, by_part, choose, parts
from jaxplan.control.native.ir.values import Value, binary, copysign, fma, is_nan, like, sqrt, where
from jaxplan.control.native.maths.arithmetic import balance, hypot
from jaxplan.control.native.maths.floats import is_finite, is_infinite, layout


def complex_routine(fn: Callable[..., Complex]) -> Callable[..., Complex]:
    """`routine`, for a function of complex numbers."""

    @routine
    @functools.wraps(fn)
    def of_parts(*values: Value) -> tuple[Value, ...]:
        return parts(fn(*map(Complex, values[::2], values[1::2])))

    @functools.wraps(fn)
    def use(*numbers: Complex) -> Complex:
        return Complex(*of_parts(*(value for z in numbers for value in parts(z))))

    return use


def real_like(number: float, z: Complex) -> Complex:
    return Complex(like(number, z.real), like(0, z.real))


def times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def over_i(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


def is_zero(z: Complex) -> Value:
    return z.real.eq(0) & z.imag.eq(0)


def has_infinity(z: Complex) -> Value:
    return is_infinite(z.real) | is_infinite(z.imag)


def modulus(z: Complex) -> Value:
    return hypot(z.real, z.imag)


@complex_routine
def sign(z: Complex) -> Complex:
    scaled = z * balance(z.real, z.imag)[1]
    size = sqrt(fma(scaled.real, scaled.real, scaled.imag * scaled.imag))
    return choose(is_zero(z), z, Complex(scaled.real / size, scaled.imag / size))


def one_minus_square(z: Complex) -> Complex:
    return (real_like(1, z) + z) * (real_like(1, z) - z)


def _direction(z: Complex) -> Complex:
    """For a number with an infinite part: ±1 in place of each such part, and ±0 for the other."""
    return Complex(*(copysign(is_infinite(x).astype(x.dtype), x) for x in parts(z)))


def _limit_of_quotient(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, ...]:
    """Where division gives two NaNs, the infinity or zero that Annex G of C asks for, if any."""
    top, bottom, infinity = Complex(a, b), Complex(c, d), like(np.inf, a)
    limit = Complex(like(np.nan, a), like(np.nan, a))
    vanishes = has_infinity(bottom) & is_finite(a) & is_finite(b)
    limit = choose(vanishes, top * _direction(bottom).conj() * like(0, a), limit)
    grows = has_infinity(top) & is_finite(c) & is_finite(d)
    limit = choose(grows, _direction(top) * bottom.conj() * infinity, limit)
    return parts(choose(is_zero(bottom), top * copysign(infinity, c), limit))


@complex_routine
def divide(top: Complex, bottom: Complex) -> Complex:
    """Smith's method, after a scaling that keeps its sums clear of both ends of the range."""
    half = layout(top.real).bias // 2
    size = (abs(top.real) + abs(top.imag)) + (abs(bottom.real) + abs(bottom.imag))
    scale = where(size > 2.0**half, like(0.25, size), 2.0 ** (half - 2))
    is_steep = abs(bottom.real) < abs(bottom.imag)
    (a, b), (c, d) = parts(top * scale), parts(bottom * scale)
    larger, smaller = where(is_steep, d, c), where(is_steep, c, d)
    ratio = smaller / larger
    divisor = fma(smaller, ratio, larger)
    real = fma(where(is_steep, a, b), ratio, where(is_steep, b, a)) / divisor
    # Without `fma`, the rounding of the ratio cancels more often, as in z / z.
    imag = where(is_steep, b * ratio - a, b - a * ratio) / divisor
    operands = (*parts(top), *parts(bottom))
    return Complex(*rarely(is_nan(real) & is_nan(imag), _limit_of_quotient, operands, (real, imag)))


def _root_and_modulus(z: Complex) -> tuple[Complex, Value, Value]:
    """√z by Kahan's method, and |z| as a numerator and a denominator."""
    form, run, rise = layout(z.real), abs(z.real), abs(z.imag)
    is_large, lift = run + rise > 1, 2.0**form.fraction
    scale = where(is_large, like(1 / 4, run), lift**2)
    size = hypot(run * scale, rise * scale)
    larger = sqrt(fma(run, scale, size) * 0.5) * where(is_large, like(2, run), 1 / lift)
    smaller = where(rise.eq(0) | rise.eq(np.inf), rise, rise / (larger + larger))
    is_left = z.real < 0
    real, imag = where(is_left, smaller, larger), where(is_left, larger, smaller)
    return Complex(real, copysign(imag, z.imag)), size, scale


@complex_routine
def signed_root(z: Complex) -> Complex:
    """√z, where the sign of a zero chooses the side of the cut."""
    return _root_and_modulus(z)[0]


def above_cut(z: Complex) -> Complex:
    """z, with 0 for an imaginary part of -0. XLA reads several functions' arguments so."""
    return Complex(z.real, z.imag + 0)


def root(z: Complex) -> Complex:
    has_nan = binary("unordered", z.real, z.imag)
    return by_part(lambda x: where(has_nan, np.nan, x), signed_root(above_cut(z)))


@complex_routine
def reciprocal_root(z: Complex) -> Complex:
    square_root, size, scale = _root_and_modulus(z)
    usual = Complex(*(x * scale / size for x in parts(square_root.conj())))
    usual = Complex(where(is_zero(z), np.inf, usual.real), usual.imag)
    limit = Complex(where(z.real.eq(-np.inf), -0.0, like(0, size)), copysign(0, -z.imag))
    return choose(has_infinity(z), limit, usual)
