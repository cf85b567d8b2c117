"""Scalars in a kernel, and the basic operations on them.

A `Value` is one number of one lane. Code that is written with values does not know whether it will
run as a CUDA thread or in each slot of a CPU's vector. An operation folds constants, reuses an
equal value that is in scope, and moves itself out of the loops that it does not depend on.

Operations are exact: each rounds once, and none is reordered or fused. So a result does not depend
on the target or the width of its vectors. Where LLVM leaves a result undefined, as for a shift by
the whole width or a float that no integer holds, it is some number. Integer division is the one
exception: its caller must rule out a zero divisor, and overflow.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

BOOL, INDEX = np.dtype(np.bool_), np.dtype(np.int64)
I32, I64, U32, U64, F32, F64 = map(np.dtype, ("i4", "i8", "u4", "u8", "f4", "f8"))


class Unfusable(Exception):
    """A loop cannot be a kernel. The message says why, as a phrase about that loop."""


class TooLong(Unfusable):
    """A kernel has more operations than compile quickly."""


@dataclass(eq=False)
class LexicalScope:
    """A run of statements: a function's, or those inside a loop or a conditional."""

    parent: "LexicalScope | None"
    depth: int
    floor: int
    """The depth of the innermost conditional. What moved out of it could no longer be skipped."""
    body: list["Value"] = field(default_factory=list)
    owner: "Value | None" = None
    is_open: bool = True


def _binary(op: str, swap: bool = False) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        if not isinstance(other, Value | int | float | np.generic):
            return NotImplemented
        other = like(other, self)
        return binary(op, other, self) if swap else binary(op, self, other)

    return method


class Value:
    """The result of an operation, or a statement. `==` is identity: compare with `eq` and `ne`."""

    __slots__ = ("args", "attr", "dtype", "op", "scope")
    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to these operators.

    def __init__(
        self, op: str, dtype: Any, args: tuple["Value", ...], attr: Any, scope: LexicalScope
    ) -> None:
        self.op, self.dtype, self.args, self.attr, self.scope = op, dtype, args, attr, scope

    @property
    def known(self) -> Any:
        """Its number, as a NumPy scalar, if that is known while the kernel is built; or None."""
        return self.attr if self.op == "constant" else None

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __mod__ = _binary("div"), _binary("rem")  # Of integers, towards zero.
    __and__, __rand__ = _binary("and"), _binary("and", True)
    __or__, __ror__ = _binary("or"), _binary("or", True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", True)
    __rshift__ = _binary("shr")  # It keeps the sign of a signed integer.
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> "Value":
        if self.op == "neg":
            return self.args[0]
        return unary("neg", self) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> "Value":
        return unary("abs", self) if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __invert__(self) -> "Value":
        return self ^ ~self.dtype.type(0)

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until its kernel runs")

    def astype(self, dtype: Any) -> "Value":
        """The same number in another type. A float is cut towards zero, and an integer wraps."""
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.ne(0)
        if self.op == "constant":
            with np.errstate(all="ignore"):
                return constant(self.attr.astype(dtype), dtype)
        if self.op == "convert" and _is_lossless(self.args[0].dtype, self.dtype, dtype):
            return self.args[0]
        return pure("convert", dtype, (self,))

    def view(self, dtype: Any) -> "Value":
        """The same bits, as another type of the same size."""
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if self.op == "constant":
            return constant(self.attr.view(dtype), dtype)
        return self.args[0].view(dtype) if self.op == "view" else pure("view", dtype, (self,))


def _is_lossless(first: np.dtype, via: np.dtype, last: np.dtype) -> bool:
    return first == last and first.kind == via.kind and first.itemsize <= via.itemsize


class Builder:
    """A function while it is written.

    Args:
        width: the slots of a vector.
        has_lanes: whether each slot runs a lane of its own. Then a loop or a branch has to mask
            those that do not take part. If not, slots take neighbouring elements of an array.
        unrolled: the most elements of an array that is taken apart into values.
        most: an operation beyond this many raises `TooLong`.
    """

    def __init__(
        self, width: int = 1, has_lanes: bool = False, unrolled: int = 32, most: float = np.inf
    ) -> None:
        self.root = self.scope = LexicalScope(None, 0, 0)
        self.width, self.has_lanes, self.unrolled, self.most = width, has_lanes, unrolled, most
        self.count = self.inlined = 0
        self.seen: dict[Hashable, Value] = {}

    def add(
        self, op: str, dtype: Any, args: tuple[Value, ...], attr: Any, scope: LexicalScope
    ) -> Value:
        self.count += 1
        if self.count > self.most:
            raise TooLong(f"its body is over {self.most:,} operations long")
        scope.body.append(value := Value(op, dtype, args, attr, scope))
        return value

    def outermost(self, args: Any) -> LexicalScope:
        """The first open scope in which something that needs only `args` can stand."""
        scope, depth = self.scope, self.scope.floor
        for arg in args:
            assert arg.scope.is_open, "a value has escaped its loop or conditional"
            depth = max(depth, arg.scope.depth)
        while scope.depth > depth and scope.parent:
            scope = scope.parent
        return scope


_builder: ContextVar[Builder] = ContextVar("builder")
current = _builder.get


@contextmanager
def building(builder: Builder) -> Iterator[Builder]:
    token = _builder.set(builder)
    try:
        yield builder
    finally:
        _builder.reset(token)


def pure(op: str, dtype: Any, args: tuple[Value, ...] = (), attr: Any = None) -> Value:
    """An operation that has no effect and cannot fail, so that it may run early or not at all."""
    builder, key = current(), (op, dtype, args, attr)
    interned = builder.seen.get(key)
    if interned is None or not interned.scope.is_open:
        interned = builder.seen[key] = builder.add(op, dtype, args, attr, builder.outermost(args))
    return interned


def statement(op: str, dtype: Any, args: tuple[Value, ...] = (), attr: Any = None) -> Value:
    """An operation that runs where it is written."""
    builder = current()
    return builder.add(op, dtype, args, attr, builder.scope)


def constant(number: Any, dtype: Any) -> Value:
    builder, dtype = current(), np.dtype(dtype)
    number = dtype.type(number)
    key = dtype, number.tobytes()
    if (interned := builder.seen.get(key)) is None:
        interned = builder.seen[key] = Value("constant", dtype, (), number, builder.root)
    return interned


def like(x: Any, other: Value) -> Value:
    """`x` as a value. A plain number takes the type of `other`."""
    return x if isinstance(x, Value) else constant(x, other.dtype)


def as_index(x: Any) -> Value:
    return x.astype(INDEX) if isinstance(x, Value) else constant(x, INDEX)


def _quotient(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_COMPARISONS: dict[str, Any] = {
    **{op: getattr(operator, op) for op in ("lt", "le", "eq", "ne")},
    "unordered": lambda a, b: np.isnan(a) | np.isnan(b),
}
_FOLDS: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _quotient, "rem": np.fmod},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    **{"shl": operator.lshift, "shr": operator.rshift, "copysign": np.copysign},
    **{"neg": np.negative, "abs": np.abs, "sqrt": np.sqrt},
    **{"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rint": np.rint},
    "cttz": lambda x: np.bitwise_count((x & -x) - 1),
    **_COMPARISONS,
}
_COMMUTATIVE = {"add", "mul", "and", "or", "xor", "eq", "ne", "max", "min"}


def unary(op: str, x: Value) -> Value:
    if x.op == "constant" and op in _FOLDS:
        with np.errstate(all="ignore"):
            return constant(_FOLDS[op](x.attr), x.dtype)
    return pure(op, x.dtype, (x,))


def binary(op: str, a: Value, b: Value) -> Value:
    assert a.dtype == b.dtype, f"{op} of {a.dtype} and {b.dtype}"
    dtype = BOOL if op in _COMPARISONS else a.dtype
    if a.op == "constant":
        if b.op == "constant" and op in _FOLDS:
            with np.errstate(all="ignore"):
                return constant(_FOLDS[op](a.attr, b.attr), dtype)
        if op in _COMMUTATIVE:
            a, b = b, a
    if b.op == "constant" and (simpler := _with_constant(op, a, b)) is not None:
        return simpler
    if op in _COMPARISONS and a.op == "where" and all(x.op == "constant" for x in (*a.args[1:], b)):
        # Both cases may compare alike.
        return where(a.args[0], binary(op, a.args[1], b), binary(op, a.args[2], b))
    if a is b and op in ("and", "or"):
        return a
    if op == "add" and "ramp" in (a.op, b.op):
        first, second = (a, b) if a.op == "ramp" else (b, a)
        return ramp(first.args[0] + second)
    return pure(op, dtype, (a, b))


def _with_constant(op: str, a: Value, b: Value) -> Value | None:
    if op in ("mul", "div") and b.attr == 1:
        return a
    if a.dtype.kind == "f":
        return None
    if b.attr == 0:
        if op in ("mul", "and"):
            return b
        return a if op in ("add", "sub", "or", "xor", "shl", "shr") else None
    if op in ("and", "or") and b.attr == ~a.dtype.type(0):
        return a if op == "and" else b
    if op == "xor" and a.op == "xor" and a.args[1] is b:
        return a.args[0]
    return None


def where(flag: Value, yes: Any, no: Any) -> Value:
    """One of `yes` and `no` must be a value, and the other takes its type."""
    yes = like(yes, no)
    no = like(no, yes)
    assert yes.dtype == no.dtype, f"a choice of {yes.dtype} and {no.dtype}"
    if flag.op == "constant":
        return yes if flag.attr else no
    return yes if yes is no else pure("where", yes.dtype, (flag, yes, no))


def fma(a: Any, b: Any, c: Any) -> Value:
    """`a * b + c`, rounded once."""
    typed = next(x for x in (a, b, c) if isinstance(x, Value))
    return pure("fma", typed.dtype, (like(a, typed), like(b, typed), like(c, typed)))


def maximum(a: Value, b: Any) -> Value:
    """Of floats, it is NaN if either is, and takes -0 to be less than 0."""
    b = like(b, a)
    if a.dtype.kind == "f":
        return binary("max", a, b)
    return a | b if a.dtype == BOOL else where(a > b, a, b)


def minimum(a: Value, b: Any) -> Value:
    b = like(b, a)
    if a.dtype.kind == "f":
        return binary("min", a, b)
    return a & b if a.dtype == BOOL else where(a < b, a, b)


def clamp(x: Value, low: Any, high: Any) -> Value:
    return minimum(maximum(x, low), high)


def copysign(magnitude: Any, sign: Value) -> Value:
    return binary("copysign", like(magnitude, sign), sign)


def is_nan(x: Value) -> Value:
    return binary("unordered", x, x)


def sqrt(x: Value) -> Value:
    return unary("sqrt", x)


def floor(x: Value) -> Value:
    return unary("floor", x)


def rint(x: Value) -> Value:
    """The nearest whole number, and of two the even one."""
    return unary("rint", x)


def ramp(start: Value) -> Value:
    """`start` plus each slot's number. Memory at such an index is read as one vector."""
    return pure("ramp", INDEX, (start,))


def in_any_slot(flag: Value) -> Value:
    return flag if flag.op == "constant" else pure("any", BOOL, (flag,))


def slot_bits(flag: Value) -> Value:
    """The slots' flags, as the bits of one integer."""
    return pure("bits", U64, (flag,))


def from_slot(x: Value, distance: int) -> Value:
    """For each slot, `x` in the slot whose number differs from its own in the bits `distance`."""
    return pure("exchange", x.dtype, (x,), distance)


def in_first_slot(x: Value) -> Value:
    return x if x.op == "constant" else pure("first", x.dtype, (x,))


def over_slots(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """The values of all slots combined into one, in a fixed order."""
    distance = current().width
    while distance := distance // 2:
        x = combine(x, from_slot(x, distance))
    return in_first_slot(x)
