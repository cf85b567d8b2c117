"""Reverse mode in a kernel: repeating a loop's passes onto a tape, and walking back along it.

The passes are cut into segments, and a ring holds the carries of one. Checkpoints hold the first
carry of some segments, chosen by the digits of a segment's number in base 16: one whose last
nonzero digit is d, at place p, goes to slot (p, d). Walking back finds every checkpoint that it
needs still there, so the memory grows with the logarithm of the cap, and each further digit that a
loop reaches costs one more repetition of its passes (Griewank, 1992, has the optimal schedule).
"""

import math
from collections.abc import Callable, Sequence

from jaxplan.control.iteration import Iteration, Operands
from jaxplan.control.native import arrays, cells
from jaxplan.control.native.arrays import Array, Stored
from jaxplan.control.native.cells import Cell
from jaxplan.control.native.evaluate import Evaluator, always, mask_of
from jaxplan.control.native.forward import RunningLoop, record_place
from jaxplan.control.native.ir import flow
from jaxplan.control.native.ir import values as ir
from jaxplan.control.native.ir.memory import Variable
from jaxplan.control.native.ir.pairs import choose, element
from jaxplan.control.native.ir.values import Value, where
from jaxplan.control.tracing.cost import size_in_bytes
from jaxplan.control.tracing.staging import Mask, present, scatter, select

PutRow = Callable[[int, Value, Array, Value], None]
"""`(operand, pass, cotangent, mask)` takes the cotangent of one row of an operand."""

_DIGIT_BITS = 4
_FEWEST_BITS, _MOST_BITS = 2, 13
"""A ring has from 4 to 8,192 carries, whatever their size."""


class _Tape:
    def __init__(self, iteration: Iteration, ring_bytes: int) -> None:
        self.kept = iteration.read_carry
        types = select(iteration.carry_types, self.kept)
        affordable = ring_bytes // max(sum(map(size_in_bytes, types)), 1)
        needed = int(iteration.most_passes - 1).bit_length()
        self.bits = min(max(affordable.bit_length() - 1, _FEWEST_BITS), _MOST_BITS, needed)
        digits = math.ceil((needed - self.bits) / _DIGIT_BITS)
        self.has_checkpoints = digits > 0
        # The leading digit may not reach its largest value.
        leading = int(iteration.most_passes - 1) >> (self.bits + max(digits - 1, 0) * _DIGIT_BITS)
        slots = (max(digits - 1, 0) << _DIGIT_BITS) + leading + 1
        self.ring, self.checkpoints = (
            [arrays.scratch((count, *t.shape), t.dtype) for t in types]
            for count in (min(1 << self.bits, int(iteration.most_passes)), slots)
        )

    def offset(self, index: Value) -> Value:
        return index & ((1 << self.bits) - 1)

    def _last_digit(self, start: Value) -> Value:
        """The lowest bit of the last nonzero digit in the number of the segment at `start`."""
        return where(start.eq(0), 0, ir.unary("cttz", start >> self.bits) & -_DIGIT_BITS)

    def slot(self, start: Value) -> Value:
        shift = self._last_digit(start)
        digit = (start >> self.bits >> shift) & ((1 << _DIGIT_BITS) - 1)
        return ((shift // _DIGIT_BITS) << _DIGIT_BITS) + digit

    def restart(self, start: Value) -> Value:
        """The latest pass before the segment at `start` that still has a checkpoint."""
        return start - (1 << (self._last_digit(start) + self.bits))

    def save(self, memories: Sequence[Stored], slot: Value, carry: Sequence[Cell]) -> None:
        for memory, cell in zip(memories, select(carry, self.kept), strict=True):
            arrays.write_row(memory, slot, cell.get())

    def read(self, memories: Sequence[Stored], slot: Value) -> list[Array]:
        rows = [arrays.row(memory, slot) for memory in memories]
        return [arrays.unrolled(x) if arrays.is_small(x.shape) else x for x in rows]


def pull(
    evaluator: Evaluator,
    iteration: Iteration,
    operands: Operands,
    passes: Value,
    wrt: Mask,
    cts: Sequence[Array | None],
    put_row: PutRow,
    ring_bytes: int,
    is_spare: Callable[[Array], bool] = lambda _: False,
) -> list[Array | None]:
    """The cotangents of the consts and the carry, given `cts` for the carry and the history.

    `is_spare` is asked about those of the carry.
    """
    reach, tape = iteration.reached(wrt, present(cts)), _Tape(iteration, ring_bytes)
    live_carry, live_history = iteration.groups(reach.results)
    carry_cts, history_cts = iteration.groups(cts)
    history_cts = [arrays.addressable(arrays.settled(x)) for x in select(history_cts, live_history)]
    first_carry = list(map(arrays.settled, operands.carry))
    loop = RunningLoop.of(iteration.as_differentiated(wrt), operands, list(map(Cell, first_carry)))
    live_consts = iteration.split(reach.operands).consts
    totals = [Cell(arrays.zeros(x)) for x in select(operands.consts, live_consts)]
    pairs = select(zip(carry_cts, first_carry, strict=True), live_carry)
    adjoint = [Cell(arrays.zeros(x)) if ct is None else Cell(ct, is_spare(ct)) for ct, x in pairs]
    passes = ir.as_index(ir.clamp(passes, 0, iteration.most_passes))

    def repeat_passes(start: Value, end: Value) -> None:
        with flow.counting(start, end) as index:
            if tape.has_checkpoints:
                with flow.only_if(tape.offset(index).eq(0)):
                    tape.save(tape.checkpoints, tape.slot(index), loop.carry)
            tape.save(tape.ring, tape.offset(index), loop.carry)
            flow.leave_if(index + 1 >= end)
            loop.take_pass(evaluator, index, mask_of(index + 1 < passes))

    def reverse_pass(index: Value) -> None:
        flag = mask_of(index < passes)
        carry = scatter(tape.read(tape.ring, tape.offset(index)), tape.kept, first_carry)
        result_cts = [cell.get() for cell in adjoint]
        result_cts += [_record(iteration, x, index) for x in history_cts]
        inner = evaluator.within(flag)
        args = [*loop.arguments(carry, index), *result_cts]
        outs = inner.run(iteration.reversed_pass(reach), args, cells.memories(adjoint))
        pass_cts = iteration.split(scatter(outs, reach.operands))
        for total, ct in zip(totals, select(pass_cts.consts, live_consts), strict=True):
            total.add(ct, flag)
        for place, ct in enumerate(pass_cts.rows, iteration.n_consts + iteration.n_carry):
            if ct is not None:
                put_row(place, index, ct, inner.live)
        pairs = zip(select(pass_cts.carry, live_carry), adjoint, strict=True)
        earlier = [arrays.zeros(cell) if ct is None else ct for ct, cell in pairs]
        cells.assign(adjoint, earlier, flag, evaluator.live)

    longest = where(evaluator.live, passes, 0)
    if ir.current().has_lanes:
        longest = ir.over_slots(ir.maximum, longest)
    start, end = Variable(ir.as_index(0)), Variable(longest)
    with flow.forever():
        stop = end.get()
        repeat_passes(start.get(), stop)
        first = ir.maximum(stop - 1, 0) & -(1 << tape.bits)
        with flow.counting(first, stop) as turn:
            reverse_pass(stop - 1 + first - turn)
        flow.leave_if(first.eq(0) if tape.has_checkpoints else always())
        if tape.has_checkpoints:
            start.set(restart := tape.restart(first))
            end.set(first)
            saved = tape.read(tape.checkpoints, tape.slot(restart))
            cells.assign(select(loop.carry, tape.kept), saved, always(), always())
    return [
        *scatter((cell.get() for cell in totals), tuple(live_consts)),
        *scatter((cell.get() for cell in adjoint), tuple(live_carry)),
    ]


def _record(iteration: Iteration, history: Array, index: Value) -> Array:
    """The cotangent of what a pass records."""
    place, is_due = record_place(iteration, index)
    x, zero = arrays.row(history, place), element(0, history.dtype)
    return arrays.computed(x.shape, x.dtype, lambda i, x: choose(is_due, x.at(i), zero), x)
