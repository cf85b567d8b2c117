"""What the functions share: the layout of a float, and the evaluation of a polynomial."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxplan.control.native.ir.values import F32, F64, I32, I64, U32, U64, Value, fma, like


class FloatFormat(NamedTuple):
    """How a type of float is stored."""

    dtype: np.dtype
    unsigned: np.dtype
    signed: np.dtype
    width: int
    fraction: int
    """The number of bits below the exponent."""
    bias: int
    """The exponent field of 1, which is also the largest exponent."""

    @property
    def tiny(self) -> float:
        """The smallest normal number."""
        return 2.0 ** (1 - self.bias)

    @property
    def sign_mask(self) -> int:
        return 1 << (self.width - 1)

    @property
    def fraction_mask(self) -> int:
        return (1 << self.fraction) - 1

    @property
    def rounder(self) -> float:
        """A number whose last bit is worth 1.

        Adding it rounds to a whole number, and leaves that number in the low bits of the sum.
        AVX2 has no other quick way between float64 and integers.
        """
        return 1.5 * 2.0**self.fraction

    def bits(self, number: float) -> int:
        return int(self.dtype.type(number).view(self.unsigned))


_LAYOUTS = {
    F32: FloatFormat(F32, U32, I32, 32, 23, 127),
    F64: FloatFormat(F64, U64, I64, 64, 52, 1023),
}


def layout(x: Value) -> FloatFormat:
    return _LAYOUTS[x.dtype]


def bits(x: Value) -> Value:
    return x.view(layout(x).unsigned)


def has_sign_bit(x: Value) -> Value:
    """Unlike `x < 0`, it holds for -0."""
    return x.view(layout(x).signed) < 0


def is_finite(x: Value) -> Value:
    return abs(x) < np.inf


def is_infinite(x: Value) -> Value:
    return abs(x).eq(np.inf)


def is_within(x: Value, low: float, high: float) -> Value:
    """`low <= x < high` for positive bounds, in one comparison. It is false for NaN."""
    form = layout(x)
    return bits(x) - form.bits(low) < form.bits(high) - form.bits(low)


def is_positive_normal(x: Value) -> Value:
    return is_within(x, layout(x).tiny, np.inf)


def binade(x: Value) -> Value:
    """The largest power of two that is at most `|x|`, or 0 for a subnormal."""
    return (bits(x) & layout(x).bits(np.inf)).view(x.dtype)


def polynomial(
    x: Value, coefficients: Mapping[np.dtype, Sequence[float]] | Sequence[float], horner: int = 0
) -> Value:
    """By Estrin's scheme, whose chain of dependent operations is as long as the degree's logarithm.

    That scheme rounds the leading terms several times, so the first `horner` of them are added
    last, one by one.
    """
    listed = coefficients[x.dtype] if isinstance(coefficients, Mapping) else coefficients
    terms: list[Any] = list(listed[horner:])
    power = x
    while len(terms) > 3:
        pairs = [fma(high, power, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, power = pairs + terms[2 * len(pairs) :], power * power
    total = like(terms.pop(), x)
    for term in reversed(terms):
        total = fma(total, power, term)
    for term in reversed(listed[:horner]):
        total = fma(total, x, term)
    return total


def odd_series(x: Value, square: Value, coefficients: Mapping[np.dtype, Sequence[float]]) -> Value:
    """`x + x³ P(x²)`. If P(0) is negative, a zero keeps its sign."""
    cube = fma(x, square, 0)  # Adding 0 turns -0 into 0, which P(0) then turns into -0.
    return fma(cube, polynomial(square, coefficients), x)
