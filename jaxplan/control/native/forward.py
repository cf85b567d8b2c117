"""The passes of a loop, in a kernel. All slots start together, and wait for the last to finish."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxplan.control.iteration import COUNT, Iteration, Operands
from jaxplan.control.native import arrays, cells
from jaxplan.control.native.arrays import Array, Stored
from jaxplan.control.native.cells import Cell
from jaxplan.control.native.evaluate import Evaluator, always, mask_of
from jaxplan.control.native.ir import flow
from jaxplan.control.native.ir import values as ir
from jaxplan.control.native.ir.memory import Variable
from jaxplan.control.native.ir.pairs import parts
from jaxplan.control.native.ir.values import I32, Value, where
from jaxplan.control.tracing.staging import select
from jaxplan.core.status import NAN_CHECK_EVERY


class RunningLoop(NamedTuple):
    """An iteration, with the arrays that its passes read and write."""

    iteration: Iteration
    consts: Sequence[Array]
    carry: Sequence[Cell]
    rows: Sequence[Array]
    history: Sequence[Stored | None]
    """It starts as zeros. None stands for a history that nothing reads."""

    @classmethod
    def of(
        cls,
        iteration: Iteration,
        operands: Operands,
        carry: Sequence[Cell],
        history: Sequence[Stored | None] = (),
    ) -> "RunningLoop":
        rows = [arrays.addressable(arrays.settled(x)) for x in operands.rows]
        return cls(iteration, list(map(arrays.settled, operands.consts)), carry, rows, history)

    @property
    def end(self) -> Any:
        """The most passes that it may take."""
        end = self.iteration.end(self.consts)
        return end if self.iteration.bound is None else end.at(())

    def arguments(self, carry: Sequence[Array], index: Value) -> list[Array]:
        rows = [arrays.row(x, ir.minimum(index, x.shape[0] - 1)) for x in self.rows]
        return [*self.consts, *carry, *rows, arrays.scalar(index.astype(I32), COUNT.dtype)]

    def take_pass(
        self, evaluator: Evaluator, index: Value, flag: Value, keeps_results: bool = True
    ) -> Value:
        """Advance the slots where `flag` is set. It gives their `done`.

        The other slots keep their carry. Unless it `keeps_results`, only what a pass reads.
        """
        iteration, inner = self.iteration, evaluator.within(flag)
        args = self.arguments([cell.get() for cell in self.carry], index)
        *outs, done = inner.run(iteration.step, args, cells.memories(self.carry))
        carry, records = iteration.groups(outs)
        place, is_due = record_place(iteration, index)
        for history, record in zip(self.history, records, strict=False):
            if history is not None:
                arrays.write_row(history, place, record, inner.live & is_due)
        fired = done.at(())
        kept = [
            keeps_results or is_read or cell.stored is not None
            for is_read, cell in zip(iteration.read_carry, self.carry, strict=True)
        ]
        rest = [not is_kept for is_kept in kept]
        cells.assign(select(self.carry, kept), select(carry, kept), flag, evaluator.live)
        cells.assign(select(self.carry, rest), select(carry, rest), always(), always())
        return fired

    def is_blind(self) -> Value:
        place = self.iteration.watch and self.iteration.watch.blind
        return (
            ~always() if place is None else self.carry[place - self.iteration.n_consts].get().at(())
        )

    def is_alarming(self) -> Value:
        """Whether it shows the signs of a NaN that stop it."""
        if (watch := self.iteration.watch) is None:
            return ~always()
        turned = [
            _has_turned(self.carry[leaf - self.iteration.n_consts].get(), self.consts[marks])
            for leaf, marks in watch.leaves
        ]
        return watch.stops(functools.reduce(operator.or_, turned, ~always()), self.is_blind())


def record_place(iteration: Iteration, index: Value) -> tuple[Value, Value]:
    """The row of the history for a pass, and whether that pass is recorded."""
    if iteration.record_every == 1:
        return index, always()
    place = ir.as_index(index.astype(I32) // iteration.record_every)
    return place, (place * iteration.record_every).eq(index)


def is_check_due(passes: Value) -> Value:
    return (passes & (NAN_CHECK_EVERY - 1)).eq(0)


def _has_turned(x: Array, was_nan: Array) -> Value:
    has_turned = Variable(~always())
    was_nan = was_nan if arrays.is_small(x.shape) else arrays.addressable(was_nan)
    for index in arrays.each_index(x.shape):
        is_nan = functools.reduce(operator.or_, map(ir.is_nan, parts(x.at(index))))
        has_turned.set(has_turned.get() | (is_nan & ~was_nan.at(index)))
    return has_turned.get() if ir.current().has_lanes else ir.in_any_slot(has_turned.get())


def run(
    evaluator: Evaluator,
    iteration: Iteration,
    operands: Operands,
    history: Sequence[Stored | None],
    is_spare: Callable[[int], bool] = lambda _: False,
) -> tuple[list[Array], Array, Array]:
    """The last carry, the passes and `done`. `is_spare` is asked about the carry's leaves."""
    carry = [Cell(x, is_spare(i)) for i, x in enumerate(operands.carry)]
    loop = RunningLoop.of(iteration, operands, carry, history)
    starts = loop.consts[0].at(()) if iteration.has_gate else always()
    is_running, done = Variable(starts), Variable(~starts)
    passes = Variable(ir.constant(0, I32))
    with flow.counting(0, ir.as_index(loop.end)) as index:
        if iteration.has_gate:
            flow.leave_if(~ir.in_any_slot(is_running.get() & evaluator.live))
        flag = mask_of(is_running.get())
        fired = loop.take_pass(evaluator, index, flag)
        passes.set(where(flag, (index + 1).astype(I32), passes.get()))
        done.set(where(flag, fired, done.get()))
        is_running.set(flag & ~fired)
        if iteration.watch:
            with flow.only_if(is_check_due(index + 1)):
                is_running.set(is_running.get() & ~loop.is_alarming())
        if not iteration.has_gate:
            flow.leave_if(~ir.in_any_slot(is_running.get() & evaluator.live))
        evaluator.alarms.leave_if_raised()
    ended = arrays.scalar(passes.get(), I32), arrays.scalar(done.get(), ir.BOOL)
    return [cell.get() for cell in carry], *ended
