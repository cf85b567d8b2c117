"""One lane's arrays, while a kernel is built. Each is a function from an index to an element.

A small array is taken apart into values, which live in registers. A large one is a view of memory,
or a formula that is computed inside the loop that reads it.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxplan.control.native.ir import flow
from jaxplan.control.native.ir.memory import Kind, Memory, table
from jaxplan.control.native.ir.pairs import (
    Element,
    choose,
    element,
    joined,
    part_count,
    part_type,
    parts,
)
from jaxplan.control.native.ir.values import Value, as_index, current, minimum, ramp

Shape = tuple[int, ...]
Index = Sequence[Any]
"""For each axis, an `int` or a `Value` of type `INDEX`. It is always within the array."""

_LONG_ROW = 16
_LONGEST_CHAIN = 8
"""Constants among which choices pick faster than a table in memory does."""


class Array:
    shape: Shape
    dtype: Any
    reads: frozenset[Memory] = frozenset()
    """The memory that it depends on, of that which can change."""
    depth = 0
    """How many formulas are nested in it."""

    def at(self, index: Index) -> Element:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def elements(self) -> list[Element]:
        return [self.at(index) for index in indices(self.shape)]


@dataclass(eq=False)
class Unrolled(Array):
    shape: Shape
    dtype: Any
    items: list[Element]

    def elements(self) -> list[Element]:
        return self.items

    def _candidates(self, index: Index) -> list[tuple[int, Value | None]]:
        """The places that `index` may stand for, each with the condition under which it does."""
        places: list[tuple[int, Value | None]] = [(0, None)]
        for i, n in zip(map(known_if_so, index), self.shape, strict=True):
            if isinstance(i, int) or n == 1:
                places = [(place * n + (i if n > 1 else 0), flag) for place, flag in places]
            else:
                pairs = itertools.product(places, range(n))
                places = [(place * n + k, both(flag, i.eq(k))) for (place, flag), k in pairs]
        return places

    def at(self, index: Index) -> Element:
        (first, _), *others = self._candidates(index)
        if len(others) >= _LONGEST_CHAIN and _is_constant(self.items):
            return in_memory(self).at(index)
        chosen = self.items[first]
        for place, flag in others:
            assert flag is not None
            chosen = choose(flag, self.items[place], chosen)
        return chosen

    def put(self, index: Index, x: Element, mask: Value | None = None) -> None:
        for place, flag in self._candidates(index):
            flag = both(mask, flag)
            self.items[place] = x if flag is None else choose(flag, x, self.items[place])


@dataclass(eq=False)
class Stored(Array):
    """A view of memory. The offset and the strides count elements."""

    shape: Shape
    dtype: Any
    memory: Memory
    offset: Any
    strides: Sequence[int]
    slot: Value | None = None
    """If given, the view is of that slot's copy of private memory."""

    def __post_init__(self) -> None:
        if self.memory.kind not in ("input", "table"):
            self.reads = frozenset([self.memory])

    @classmethod
    def of(cls, memory: Memory, shape: Shape, dtype: Any, offset: Any = 0) -> "Stored":
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(tuple(shape), dtype, memory, offset, strides)

    @property
    def is_contiguous(self) -> bool:
        plain = Stored.of(self.memory, self.shape, self.dtype).strides
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, plain))  # noqa: B905

    @property
    def is_whole(self) -> bool:
        return self.is_contiguous and self.size * part_count(self.dtype) == self.memory.size

    def in_slot(self, slot: Value) -> "Stored":
        return replace(self, slot=slot)

    def offset_of(self, index: Index) -> Any:
        """The constant terms are added last, so that neighbouring elements share the rest."""
        terms = [self.offset, *(i * step for i, step in zip(index, self.strides, strict=True))]
        terms = list(map(known_if_so, terms))
        return sum(t for t in terms if isinstance(t, Value)) + sum(
            t for t in terms if isinstance(t, int)
        )

    def _places(self, index: Index) -> list[Any]:
        count = part_count(self.dtype)
        first = self.offset_of(index) * count
        return [first + part for part in range(count)]

    def at(self, index: Index) -> Element:
        if self.slot is None:
            return joined([self.memory.load(place) for place in self._places(index)])
        return joined([self.memory.load_slot(place, self.slot) for place in self._places(index)])

    def put(self, index: Index, x: Element, mask: Value | None = None) -> None:
        for place, part in zip(self._places(index), parts(x), strict=True):
            if self.slot is None:
                self.memory.store(place, part, mask)
            else:
                self.memory.store_slot(place, self.slot, part)


@dataclass(eq=False)
class Lazy(Array):
    shape: Shape
    dtype: Any
    formula: Callable[[Index], Element]
    reads: frozenset[Memory] = frozenset()
    depth: int = 0
    is_cheap: bool = False
    """Whether computing an element again is as quick as reading it would be."""

    def at(self, index: Index) -> Element:
        return self.formula(index)


def known_if_so(i: Any) -> Any:
    return int(i.known) if isinstance(i, Value) and i.known is not None else i


def both(a: Value | None, b: Value | None) -> Value | None:
    return b if a is None else a if b is None else a & b


def _is_constant(items: Sequence[Element]) -> bool:
    return all(part.known is not None for item in items for part in parts(item))


def indices(shape: Shape) -> Iterator[Index]:
    return itertools.product(*map(range, shape))


def is_small(shape: Shape) -> bool:
    """Whether an array is taken apart. A row that could fill vectors is not."""
    has_long_rows = spread_width() > 1 and bool(shape) and shape[-1] >= _LONG_ROW and all(shape)
    return math.prod(shape) <= current().unrolled and not has_long_rows


def spread_width() -> int:
    """How many of an array's elements one vector takes. Where its slots are lanes, that is 1."""
    return 1 if current().has_lanes else current().width


def each_index(shape: Shape, spreads: bool = True, unrolls: bool = True) -> Iterator[Index]:
    """For a `for` statement: every index of a small array, or the counters of a nest of loops.

    If it `spreads`, one step may stand for a vector of elements, and the last vector of a row may
    overlap the one before it. So the statement must give the same result when it is repeated.
    """
    if not all(shape) or (unrolls and is_small(shape)):
        yield from indices(shape)
    elif not shape or shape[0] == 1:
        yield from ((0, *rest) for rest in each_index(shape[1:], spreads, False)) if shape else [()]
    else:
        width = spread_width() if spreads and math.prod(shape[1:]) == 1 else 1
        width = width if shape[0] >= width else 1
        with flow.counting(0, shape[0], width) as i:
            if width > 1:
                i = ramp(minimum(i, as_index(shape[0] - width)) if shape[0] % width else i)
            yield from ((i, *rest) for rest in each_index(shape[1:], spreads, False))


def scalar(x: Element, dtype: Any) -> Array:
    return Unrolled((), dtype, [x])


def filled(shape: Shape, dtype: Any, x: Element) -> Array:
    if is_small(shape):
        return Unrolled(shape, dtype, [x] * math.prod(shape))
    return Lazy(shape, dtype, lambda _: x, is_cheap=True)


def zeros(like: Any) -> Array:
    return filled(like.shape, like.dtype, element(0, like.dtype))


def computed(shape: Shape, dtype: Any, fn: Callable[..., Element], *operands: Array) -> Array:
    """The array whose elements are `fn(index, *operands)`."""
    if is_small(shape):
        return Unrolled(shape, dtype, [fn(index, *operands) for index in indices(shape)])
    ready = list(map(addressable, operands))
    reads = frozenset().union(*(x.reads for x in ready))
    depth = 1 + max((x.depth for x in ready), default=0)
    return Lazy(shape, dtype, lambda index: fn(index, *ready), reads, depth)


def scratch(shape: Shape, dtype: Any) -> Stored:
    """New memory, which holds anything until it is written."""
    kind: Kind = "common" if spread_width() > 1 else "private"
    memory = Memory(kind, part_type(dtype), math.prod(shape) * part_count(dtype))
    return Stored.of(memory, shape, dtype)


def blank(like: Any, is_in_memory: bool = False) -> Unrolled | Stored:
    """An array that is about to be written. A loop can write only one that `is_in_memory`."""
    if is_in_memory or not is_small(like.shape):
        return scratch(like.shape, like.dtype)
    return Unrolled(like.shape, like.dtype, list(zeros(like).elements()))


def write(
    target: Unrolled | Stored,
    x: Array,
    place: Callable[[Index], Index] = lambda index: index,
    mask: Value | None = None,
) -> None:
    """Put each element of `x`, which must not depend on `target`, at its `place` there."""
    is_unrolled = is_small(x.shape) or isinstance(x, Unrolled) or isinstance(target, Unrolled)
    x = x if is_unrolled else addressable(x)
    for index in indices(x.shape) if is_unrolled else each_index(x.shape):
        target.put(place(index), x.at(index), mask)


def copied(x: Array) -> Stored:
    write(target := scratch(x.shape, x.dtype), x)
    return target


def in_memory(x: Array) -> Stored:
    if isinstance(x, Stored):
        return x
    if isinstance(x, Unrolled) and _is_constant(x.items):
        numbers = [part.known for item in x.items for part in parts(item)]
        return Stored.of(table(np.array(numbers, part_type(x.dtype))), x.shape, x.dtype)
    return copied(x)


def addressable(x: Array) -> Array:
    """`x`, in a form that a loop's counter can index quickly."""
    if not isinstance(x, Unrolled):
        return x
    if x.items and all(item == x.items[0] for item in x.items):
        return Lazy(x.shape, x.dtype, lambda _: x.items[0], is_cheap=True)
    return in_memory(x)


def settled(x: Array) -> Array:
    """`x`, in a form that can be read many times."""
    return copied(x) if isinstance(x, Lazy) and not x.is_cheap else x


def unrolled(x: Array) -> Unrolled:
    return Unrolled(x.shape, x.dtype, list(x.elements()))


def view(x: Array, shape: Shape, starts: Index, axes: Sequence[tuple[int, int] | None]) -> Array:
    """Elements of `x` from `starts` on.

    For each axis of the result, `axes` has the axis of `x` that it moves along and its step, or
    None if it repeats what is there.
    """
    if isinstance(x, Unrolled) and not is_small(shape):
        x = addressable(x)
    if isinstance(x, Stored):
        strides = [0 if axis is None else x.strides[axis[0]] * axis[1] for axis in axes]
        return replace(x, shape=shape, offset=x.offset_of(starts), strides=strides)

    def at(index: Index, x: Array) -> Element:
        source = list(starts)
        for i, axis in zip(index, axes, strict=True):
            if axis is not None:
                source[axis[0]] = i * axis[1] + source[axis[0]]
        return x.at(source)

    moved = computed(shape, x.dtype, at, x)
    if isinstance(moved, Lazy) and isinstance(x, Lazy):
        moved.is_cheap = x.is_cheap
    return moved


def row(x: Array, i: Any, axis: int = 0) -> Array:
    kept = [k for k in range(len(x.shape)) if k != axis]
    starts = [i if k == axis else 0 for k in range(len(x.shape))]
    return view(x, tuple(x.shape[k] for k in kept), starts, [(k, 1) for k in kept])


def write_row(target: Unrolled | Stored, i: Any, x: Array, mask: Value | None = None) -> None:
    write(target, x, lambda index: (i, *index), mask)


def add_to(target: Stored, terms: Callable[[Index], Element], mask: Value | None = None) -> None:
    """Add `terms(index)` to each element, in place."""
    fits = not target.shape or (target.shape[-1] > 1 and target.shape[-1] % spread_width() == 0)
    for index in each_index(target.shape, spreads=fits):
        target.put(index, target.at(index) + terms(index), mask)
