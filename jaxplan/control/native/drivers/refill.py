"""The kernel for lanes that take different numbers of passes, on a CPU.

All slots take passes, in registers, until one has finished. Then their state goes to memory, each
finished slot writes its lane out and reads the next, and they go on.
"""

from collections.abc import Sequence

from jaxplan.control.iteration import Iteration
from jaxplan.control.native import arrays
from jaxplan.control.native.arrays import Stored
from jaxplan.control.native.cells import Cell
from jaxplan.control.native.drivers.batch import Argument, Division
from jaxplan.control.native.evaluate import Evaluator
from jaxplan.control.native.forward import RunningLoop, is_check_due
from jaxplan.control.native.ir import flow
from jaxplan.control.native.ir import values as ir
from jaxplan.control.native.ir.memory import Variable, take_from_queue
from jaxplan.control.native.ir.values import BOOL, I32, U64, Value, where


class _Slots:
    """What each slot holds between runs of passes."""

    def __init__(self, iteration: Iteration, inputs: Sequence[Argument]) -> None:
        self.iteration, self.inputs = iteration, iteration.split(inputs)
        self.consts = [_home(x) if x.is_copied else None for x in self.inputs.consts]
        self.carry = list(map(_home, self.inputs.carry))
        self.lane, self.passes = arrays.scratch((), I32), arrays.scratch((), I32)
        self.is_busy, self.done = arrays.scratch((), BOOL), arrays.scratch((), BOOL)
        self.is_busy.put((), ir.constant(False, BOOL))

    def write_out(self, slot: Value, outputs: Sequence[Argument | None]) -> None:
        lane = ir.as_index(self.lane.in_slot(slot).at(()))
        wanted = self.iteration.outputs(outputs)
        targets = (*wanted.carry, wanted.passes, wanted.done)
        for target, x in zip(targets, (*self.carry, self.passes, self.done), strict=True):
            if target is not None:
                arrays.write(target.at(lane), x.in_slot(slot))

    def read_in(self, slot: Value, lane: Value, is_busy: Value) -> None:
        sources = (*self.inputs.consts, *self.inputs.carry)
        for home, source in zip((*self.consts, *self.carry), sources, strict=True):
            if home is not None:
                arrays.write(home.in_slot(slot), source.at(lane))
        self.lane.in_slot(slot).put((), lane.astype(I32))
        self.passes.in_slot(slot).put((), ir.constant(0, I32))
        self.is_busy.in_slot(slot).put((), is_busy)
        self.done.in_slot(slot).put((), ir.constant(True, BOOL))  # If its gate is shut.

    def advance(self, evaluator: Evaluator, history: Sequence[Argument | None]) -> Value:
        """Take passes until a slot may have finished, and tell which have."""
        iteration, is_busy, before = self.iteration, self.is_busy.at(()), self.passes.at(())
        lane = ir.as_index(self.lane.at(()))
        pairs = zip(self.consts, self.inputs.consts, strict=True)
        consts = [x.at(lane) if home is None else _fetched(home) for home, x in pairs]
        carry = [Cell(home, spare=True) for home in self.carry]
        rows = [x.at(lane) for x in self.inputs.rows]
        loop = RunningLoop(iteration, consts, carry, rows, [x and x.at(lane) for x in history])
        room = ir.as_index(loop.end - ir.over_slots(ir.maximum, before))
        taken = Variable(ir.as_index(0))
        done = Variable(~is_busy)
        with flow.forever():
            index = ir.as_index(before + where(is_busy, taken.get().astype(I32), 0))
            # An idle slot stays at a lane's first pass: passes that never happen could be slow.
            done.set(fired := loop.take_pass(evaluator, index, is_busy, keeps_results=False))
            may_stop = (
                loop.is_blind()
                if iteration.watch and iteration.watch.needs_both
                else loop.is_alarming()
            )
            taken.set(count := taken.get() + 1)
            flow.leave_if(ir.in_any_slot((fired | may_stop) & is_busy) | (count >= room))
            evaluator.alarms.leave_if_raised()
        is_broken = Variable(~is_busy)
        with flow.only_if(
            ir.in_any_slot(
                loop.is_blind()
                | ir.constant(not (iteration.watch and iteration.watch.needs_both), BOOL)
            )
        ):
            is_broken.set(loop.is_alarming())
        for home, cell in zip(self.carry, carry, strict=True):
            if cell.stored is None:
                arrays.write(home, cell.get())
        passes = before + where(is_busy, taken.get().astype(I32), 0)
        self.passes.put((), passes)
        self.done.put((), done.get())
        is_over = done.get() | passes.eq(loop.end) | (is_broken.get() & is_check_due(passes))
        return is_over & is_busy


def _home(x: Argument) -> Stored:
    return arrays.scratch(x.type.shape, x.type.dtype)


def _fetched(home: Stored) -> arrays.Array:
    return arrays.unrolled(home) if arrays.is_small(home.shape) else home


def run(
    evaluator: Evaluator,
    iteration: Iteration,
    inputs: Sequence[Argument],
    outputs: Sequence[Argument | None],
) -> None:
    division, slots = Division.loaded(), _Slots(iteration, inputs)
    finished = Variable(ir.constant((1 << ir.current().width) - 1, U64))
    following, end = Variable(ir.as_index(0)), Variable(ir.as_index(0))
    with flow.forever():
        with flow.forever(trips=0):  # It is no part of a pass.
            flow.leave_if((bits := finished.get()).eq(0))
            finished.set(bits & (bits - 1))
            slot = ir.as_index(ir.unary("cttz", bits))
            with flow.only_if(slots.is_busy.in_slot(slot).at(())):
                slots.write_out(slot, outputs)
            with flow.only_if(following.get().eq(end.get())):
                following.set(first := take_from_queue(division.window))
                end.set(first + division.window)
            lane = following.get()
            following.set(lane + 1)
            slots.read_in(slot, ir.minimum(lane, division.lanes - 1), lane < division.lanes)
            if iteration.has_gate:  # A lane that takes no pass has finished already.
                is_shut = ~inputs[0].at(ir.minimum(lane, division.lanes - 1)).at(())
                finished.set(where(is_shut & (lane < division.lanes), bits, finished.get()))
        flow.leave_if(~ir.in_any_slot(slots.is_busy.at(())))
        finished.set(ir.slot_bits(slots.advance(evaluator, iteration.groups(outputs)[1])))
        evaluator.alarms.leave_if_raised()
