"""Primitives that work on each element alone, with JAX's meaning at every edge."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxplan.control.native import arrays, maths
from jaxplan.control.native.arrays import Array, Index
from jaxplan.control.native.evaluate import Rule, Site
from jaxplan.control.native.ir import values as ir
from jaxplan.control.native.ir.pairs import Complex, Element, choose, element, part_type, parts
from jaxplan.control.native.ir.values import BOOL, Unfusable, Value, where


def mapped(site: Site, fn: Callable[..., Element], *operands: Array) -> Array:
    """An operand may be a scalar, or have axes of length 1 that are repeated."""

    def at(index: Index, *operands: Array) -> Element:
        return fn(*(x.at([i if n > 1 else 0 for i, n in zip(index, x.shape)]) for x in operands))  # noqa: B905

    if arrays.is_small(site.shape) and all(x.shape in ((), site.shape) for x in operands):
        size = int(np.prod(site.shape))
        columns = [x.elements() * (1 if x.shape else size) for x in operands]
        return arrays.Unrolled(site.shape, site.dtype, list(map(fn, *columns)))
    repeated = [x if x.shape == site.shape else arrays.settled(x) for x in operands]
    return arrays.computed(site.shape, site.dtype, at, *repeated)


def _is_float(x: Element) -> bool:
    return isinstance(x, Value) and x.dtype.kind == "f"


def _with_kind(x: Value, kind: str) -> Value:
    return x.view(f"{kind}{x.dtype.itemsize}")


def convert(x: Element, dtype: Any) -> Element:
    """A float that an integer cannot hold becomes the nearest that it can, and NaN becomes 0."""
    part = part_type(dtype)
    if np.dtype(dtype).kind == "c":
        pair = x if isinstance(x, Complex) else Complex(x, ir.like(0, x))
        return Complex(pair.real.astype(part), pair.imag.astype(part))
    x = x.real if isinstance(x, Complex) else x
    if not (_is_float(x) and part.kind in "iu"):
        return x.astype(part)
    limits = np.iinfo(part)
    converted = where(x >= float(limits.max + 1), limits.max, x.astype(part))
    return where(ir.is_nan(x), 0, where(x <= float(limits.min), limits.min, converted))


def _integer_division(a: Value, b: Value, is_remainder: bool) -> Value:
    overflows = a.eq(np.iinfo(a.dtype).min) & b.eq(-1) if a.dtype.kind == "i" else b.eq(0)
    safe = where(b.eq(0) | overflows, 1, b)
    return where(b.eq(0), *((a, a % safe) if is_remainder else (~a.dtype.type(0), a // safe)))


def _divide(a: Element, b: Element) -> Element:
    if isinstance(a, Complex):
        return maths.COMPLEX["div"](a, b)
    if not _is_float(a):
        return _integer_division(a, b, False)
    # XLA too multiplies by the reciprocal of a constant.
    tiny = np.finfo(a.dtype).tiny
    is_plain = a.known is None and b.known is not None and tiny <= abs(b.known) <= 1 / tiny
    return a * (1 / b) if is_plain else a / b


def _remainder(a: Value, b: Value) -> Value:
    return maths.REAL["rem"](a, b) if _is_float(a) else _integer_division(a, b, True)


def _integer_power(x: Element, y: int) -> Element:
    one = element(1, parts(x)[0].dtype)
    one = Complex(one, ir.like(0, one)) if isinstance(x, Complex) else one
    power, left = None, abs(y)
    while left:
        if left & 1:
            power = x if power is None else power * x
        if left := left >> 1:
            x = x * x
    return one if power is None else _divide(one, power) if y < 0 else power


def _power(x: Element, y: Element) -> Element:
    if isinstance(x, Complex):
        return maths.COMPLEX["pow"](x, convert(y, np.result_type(x.real.dtype, np.complex64)))
    return maths.REAL["pow"](x, convert(y, x.dtype))


def _shift(x: Value, count: Value, kind: str, shift: Callable[[Value, Value], Value]) -> Value:
    width, count = 8 * x.dtype.itemsize, _with_kind(count, "u")
    moved = shift(_with_kind(x, kind), _with_kind(ir.minimum(count, width - 1), kind))
    return (moved if kind == "i" else where(count < width, moved, 0)).view(x.dtype)


def _sign(x: Element) -> Element:
    if isinstance(x, Complex):
        return maths.COMPLEX["sign"](x)
    if _is_float(x):
        return where(abs(x) > 0, ir.copysign(1, x), x)
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _round(x: Value, rounding_method: int) -> Value:
    if rounding_method == 1:
        return ir.rint(x)
    almost_half = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))
    return ir.unary("trunc", x + ir.copysign(almost_half, x))


def equal(a: Element, b: Element) -> Value:
    return functools.reduce(operator.and_, map(Value.eq, parts(a), parts(b)))


def _in_total_order(x: Value) -> Value:
    """An integer that orders floats with -0 below 0, and NaN beyond the infinities."""
    if not _is_float(x):
        return x
    bits = _with_kind(x, "i")
    return where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _extreme(real: Callable[..., Value], beats: Any) -> Callable[[Element, Element], Element]:
    def pick(a: Element, b: Element) -> Element:
        if isinstance(a, Value):
            return real(a, b)
        return choose(where(a.real.eq(b.real), beats(a.imag, b.imag), beats(a.real, b.real)), a, b)

    return pick


maximum, minimum = _extreme(ir.maximum, operator.gt), _extreme(ir.minimum, operator.lt)


def add(a: Element, b: Element) -> Element:
    return a | b if isinstance(a, Value) and a.dtype == BOOL else a + b


def multiply(a: Element, b: Element) -> Element:
    return a & b if isinstance(a, Value) and a.dtype == BOOL else a * b


def _add_cotangents(a: Element, b: Element) -> Element:
    """Zeros here stand for terms that are absent, so they are left out."""
    terms = [x for x in (a, b) if not all(part.known == 0 for part in parts(x))]
    return functools.reduce(add, terms) if terms else a


def _multiply_add(a: Value, b: Value, c: Value, signs: tuple[int, int] = (1, 1)) -> Value:
    a, c = (x if sign > 0 else -x for x, sign in zip((a, c), signs, strict=True))
    if isinstance(a, Complex) or a.known in (1, -1) or b.known in (1, -1):
        return a * b + c
    return ir.fma(a, b, c)


def _select(which: Value, *cases: Element) -> Element:
    if which.dtype == BOOL:
        return choose(which, cases[-1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = choose(which >= number, case, chosen)
    return chosen


def _polygamma(order: Value, x: Value) -> Value:
    if order.known not in (0, 1):
        raise Unfusable("kernels have polygamma only of orders 0 and 1")
    return maths.REAL["trigamma" if order.known else "digamma"](x)


def _from_maths(name: str) -> Callable[..., Element]:
    def fn(*xs: Element) -> Element:
        table = maths.COMPLEX if isinstance(xs[0], Complex) else _REAL
        if name not in table:
            raise Unfusable(f"kernels have no {name} of complex numbers")
        return table[name](*xs)

    return fn


_REAL: dict[str, Callable[..., Any]] = {**maths.REAL, "abs": abs, "sqrt": ir.sqrt}
_FUNCTIONS: dict[str, Callable[..., Element]] = {
    **{name: _from_maths(name) for name in _REAL if name != "trigamma"},
    **{name: getattr(operator, name) for name in ("sub", "neg", "xor", "lt", "le", "gt", "ge")},
    **{name: functools.partial(ir.unary, name) for name in ("floor", "ceil")},
    "add": add,
    "add_any": _add_cotangents,
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "square": lambda x: x * x,
    "fma": _multiply_add,
    "fmuladd": _multiply_add,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "sign": _sign,
    "polygamma": _polygamma,
    "is_finite": lambda x: abs(x) < np.inf,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shift_left": lambda x, n: _shift(x, n, "u", operator.lshift),
    "shift_right_logical": lambda x, n: _shift(x, n, "u", operator.rshift),
    "shift_right_arithmetic": lambda x, n: _shift(x, n, "i", operator.rshift),
    "population_count": functools.partial(ir.unary, "ctpop"),
    "clz": functools.partial(ir.unary, "ctlz"),
    "eq": equal,
    "ne": lambda a, b: ~equal(a, b),
    "eq_to": lambda a, b: _in_total_order(a).eq(_in_total_order(b)),
    "lt_to": lambda a, b: _in_total_order(a) < _in_total_order(b),
    "le_to": lambda a, b: _in_total_order(a) <= _in_total_order(b),
    "select_n": _select,
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "complex": Complex,
    "conj": lambda x: x.conj() if isinstance(x, Complex) else Complex(x, ir.like(0, x)),
}


def _rule(fn: Callable[..., Element], *wanted: str) -> Rule:
    def rule(site: Site, *operands: Array, **params: Any) -> Array:
        bound = functools.partial(fn, **{name: params[name] for name in wanted}) if wanted else fn
        return mapped(site, bound, *operands)

    return rule


def _convert(site: Site, x: Array, **_: Any) -> Array:
    return x if x.dtype == site.dtype else mapped(site, lambda a: convert(a, site.dtype), x)


def _product(site: Site, *operands: Array, **_: Any) -> Array:
    return mapped(site, lambda *xs: multiply(*(convert(x, site.dtype) for x in xs)), *operands)


def _select_n(site: Site, which: Array, *cases: Array) -> Array:
    """A large array is not copied where the choice is known."""
    if not which.shape and (known := which.at(()).known) is not None:
        return cases[min(max(int(known), 0), len(cases) - 1)]
    return mapped(site, _select, which, *cases)


def _polynomial(site: Site, x: Array, *coefficients: Array, **_: Any) -> Array:
    def horner(x: Element, *terms: Element) -> Element:
        return functools.reduce(lambda total, term: _multiply_add(total, x, term), terms[::-1])

    return mapped(site, horner, x, *coefficients)


RULES: dict[str, Rule] = {
    **{name: _rule(fn) for name, fn in _FUNCTIONS.items()},
    "integer_pow": _rule(_integer_power, "y"),
    "round": _rule(_round, "rounding_method"),
    "multiply_add": _rule(_multiply_add, "signs"),
    "bitcast_convert_type": _rule(lambda x, new_dtype: x.view(part_type(new_dtype)), "new_dtype"),
    "convert_element_type": _convert,
    "mul": _product,
    "select_n": _select_n,
    "polynomial": _polynomial,
}
