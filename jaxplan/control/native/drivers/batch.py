"""A kernel's arguments, and how its threads divide the lanes between them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from jaxplan.control.native import arrays
from jaxplan.control.native.arrays import Array, Stored
from jaxplan.control.native.ir import flow
from jaxplan.control.native.ir import values as ir
from jaxplan.control.native.ir.memory import Kind, Memory, Variable, take_from_queue
from jaxplan.control.native.ir.pairs import part_type
from jaxplan.control.native.ir.values import I32, INDEX, Value
from jaxplan.control.tracing.cost import size_in_bytes

WINDOW = 4096
"""The most lanes in a window that is sorted."""
_COPIED_BYTES = 16 << 10
"""The largest operand that a slot copies. A larger one is gathered from where it is."""
_BUCKETS = 256


class Division(NamedTuple):
    """The first argument of every kernel, so that one kernel serves batches of any size.

    The lanes are cut into windows. A window's blocks, each as wide as a vector, are dealt out to
    its parts. A part is a task: one thread runs all of it.
    """

    threads: Any
    lanes: Any
    window: Any
    parts: Any
    tasks: Any

    @classmethod
    def loaded(cls) -> "Division":
        memory = Memory("input", I32, source="division")
        return cls(*(ir.as_index(memory.load(i)) for i in range(len(cls._fields))))


class Argument(NamedTuple):
    """An operand or a result of a kernel. `type` is that of one lane's part."""

    memory: Memory
    type: Any
    has_lanes: bool

    @classmethod
    def of(cls, kind: Kind, place: int, type: Any, has_lanes: bool) -> "Argument":
        return cls(Memory(kind, part_type(type.dtype), source=f"{kind}{place}"), type, has_lanes)

    def at(self, lane: Value) -> Stored:
        offset = lane * math.prod(self.type.shape) if self.has_lanes else 0
        return Stored.of(self.memory, self.type.shape, self.type.dtype, offset)

    @property
    def is_copied(self) -> bool:
        return self.has_lanes and size_in_bytes(self.type) <= _COPIED_BYTES

    def fetched(self, lane: Value) -> Array:
        """The lane's part, in the form that is quickest to read in every pass."""
        x = self.at(lane)
        if arrays.is_small(x.shape):
            return arrays.unrolled(x) if self.has_lanes else x
        return arrays.copied(x) if self.is_copied and ir.current().has_lanes else x


def arguments(kind: Kind, types: Sequence[Any], is_batched: Sequence[bool]) -> list[Argument]:
    return [
        Argument.of(kind, i, *pair) for i, pair in enumerate(zip(types, is_batched, strict=True))
    ]


@contextmanager
def each_task(division: Division, has_queue: bool) -> Iterator[Value]:
    """Threads of a CPU draw tasks from a queue. A GPU starts a thread for each."""
    if has_queue:
        with flow.forever():
            task = take_from_queue(1)
            flow.leave_if(task >= division.tasks)
            yield task
    else:
        task = ir.pure("parameter", INDEX, (), "thread")
        with flow.only_if(task < division.tasks):
            yield task


class Order:
    """The lanes of a window, longest first, so that the slots of a block end together.

    It is a counting sort, by the leading bits of the number of passes as a float.
    """

    def __init__(self, passes: Argument) -> None:
        self._passes, self._first = passes, Variable(ir.as_index(-1))
        self._places, self._lanes = Memory("common", I32, _BUCKETS), Memory("common", I32, WINDOW)

    def sort(self, first: Value, count: Value) -> None:
        places = self._places

        def bucket(i: Value) -> Value:
            passes = ir.maximum(self._passes.at(first + i).at(()), 1)
            # A float32's exponent less its bias, and three bits more: eight buckets to a doubling.
            rank = (passes.astype(ir.F32).view(I32) >> 20) - (127 << 3)
            return ir.as_index(_BUCKETS - 1 - rank)

        with flow.only_if(self._first.get().ne(first)):
            self._first.set(first)
            with flow.counting(0, ir.as_index(_BUCKETS)) as k:
                places.store(k, ir.constant(0, I32))
            with flow.counting(0, count) as i:
                places.store(bucket(i), places.load(bucket(i)) + 1)
            total = Variable(ir.constant(0, I32))
            with flow.counting(0, ir.as_index(_BUCKETS)) as k:
                members, before = places.load(k), total.get()
                places.store(k, before)
                total.set(before + members)
            with flow.counting(0, count) as i:
                place = places.load(bucket(i))
                places.store(bucket(i), place + 1)
                self._lanes.store(place, i.astype(I32))

    def lane(self, position: Value) -> Value:
        return ir.as_index(self._lanes.load(position))


@contextmanager
def each_block(
    division: Division, task: Value, order: Order | None = None
) -> Iterator[tuple[Value, Value]]:
    """Each slot's lane, and whether it is real. A slot past the end repeats the last lane."""
    has_lanes = ir.current().has_lanes
    width = ir.current().width if has_lanes else 1
    first = task // division.parts * division.window
    count = ir.minimum(division.lanes - first, division.window)
    if order is not None:
        order.sort(first, count)
    with flow.counting(task % division.parts * width, count, division.parts * width) as start:
        if not has_lanes:
            yield first + start, ir.constant(True, ir.BOOL)
        else:
            position = ir.minimum(ir.ramp(start), count - 1)
            lane = position if order is None else order.lane(position)
            yield first + lane, ir.ramp(start) < count
