"""Elements that are two values: complex numbers, and PRNG keys. Memory holds them side by side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxplan.control.native.ir.values import U32, Unfusable, Value, constant, fma, where


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: "Complex | Value") -> "Complex":
        a, b = self.real, self.imag
        if isinstance(other, Value):
            return Complex(a * other, b * other)
        return Complex(a * other.real - b * other.imag, a * other.imag + b * other.real)

    def conj(self) -> "Complex":
        return Complex(self.real, -self.imag)


@dataclass(frozen=True)
class PairKey:
    """A key of JAX's default generator, Threefry."""

    first: Value
    second: Value


Element = Any
"""A `Value`, a `Complex` or a `PairKey`."""

_KEY = "key<fry>"
_PARTS: dict[str, np.dtype] = {
    **{name: np.dtype(name) for name in ("bool", "float32", "float64")},
    **{
        (name := f"{sign}int{bits}"): np.dtype(name)
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
    **{"complex64": np.dtype("float32"), "complex128": np.dtype("float64"), _KEY: U32},
}


def part_type(dtype: Any) -> np.dtype:
    """The type of the values that make up an element of a JAX `dtype`."""
    if dtype not in _known_types:
        if str(dtype) not in _PARTS:
            raise Unfusable(f"kernels have no values of type {dtype}")
        _known_types[dtype] = _PARTS[str(dtype)]
    return _known_types[dtype]


_known_types: dict[Any, np.dtype] = {}  # NumPy works out a dtype's name in Python, each time.


def part_count(dtype: Any) -> int:
    return 1 if part_type(dtype) == dtype else 2


def parts(x: Element) -> tuple[Value, ...]:
    if isinstance(x, Value):
        return (x,)
    return (x.real, x.imag) if isinstance(x, Complex) else (x.first, x.second)


def joined(values: Sequence[Value]) -> Element:
    """The inverse of `parts`."""
    if len(values) == 1:
        return values[0]
    return Complex(*values) if values[0].dtype.kind == "f" else PairKey(*values)


def by_part(fn: Callable[..., Value], *elements: Element) -> Element:
    if isinstance(elements[0], Value):
        return fn(*elements)
    return joined([fn(*xs) for xs in zip(*map(parts, elements), strict=True)])


def choose(flag: Value, yes: Element, no: Element) -> Element:
    return by_part(lambda a, b: where(flag, a, b), yes, no)


def element(number: Any, dtype: Any) -> Element:
    """A constant of a JAX `dtype`. A key has `number` in both of its words."""
    part = part_type(dtype)
    if part == dtype:
        return constant(number, dtype)
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return PairKey(constant(number, part), constant(number, part))
    return Complex(constant(np.real(number), part), constant(np.imag(number), part))


def multiply_add(a: Element, b: Element, c: Element) -> Element:
    """`a * b + c`, for any type of number. Real floats round once."""
    return fma(a, b, c) if isinstance(a, Value) and a.dtype.kind == "f" else a * b + c
