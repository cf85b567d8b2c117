"""Kernels that take a block of lanes at a time. On a GPU, or for one loop, a block is one lane."""

import operator
from collections.abc import Sequence

from jaxplan.control.calls import PullCall
from jaxplan.control.iteration import Iteration, Operands
from jaxplan.control.native import arrays, backward, forward
from jaxplan.control.native.arrays import Array, Stored
from jaxplan.control.native.drivers.batch import Argument, Division, Order, each_block, each_task
from jaxplan.control.native.evaluate import Evaluator
from jaxplan.control.native.ir import values as ir
from jaxplan.control.native.ir.pairs import by_part
from jaxplan.control.native.ir.values import Value
from jaxplan.control.tracing.staging import scatter, select


def _operands(iteration: Iteration, inputs: Sequence[Argument], lane: Value) -> Operands:
    consts, carry, rows = iteration.split(inputs)
    operands = [x.fetched(lane) for x in consts] + [x.at(lane) for x in (*carry, *rows)]
    return iteration.split(operands)


def run(
    evaluator: Evaluator,
    iteration: Iteration,
    inputs: Sequence[Argument],
    outputs: Sequence[Argument | None],
    has_queue: bool,
) -> None:
    division = Division.loaded()
    with each_task(division, has_queue) as task, each_block(division, task) as (lane, is_real):
        targets = [x and x.at(lane) for x in outputs]
        operands, history = _operands(iteration, inputs, lane), iteration.groups(targets)[1]
        carry, *ended = forward.run(evaluator.within(is_real), iteration, operands, history)
        for target, x in zip(targets, (*carry, *[None] * len(history), *ended), strict=True):
            if target and x:
                arrays.write(target, x, mask=is_real)


def pull(
    evaluator: Evaluator,
    call: PullCall,
    inputs: Sequence[Argument],
    outputs: Sequence[Argument | None],
    has_queue: bool,
    ring_bytes: int,
) -> None:
    """The cotangent of an operand that lanes share has a row for each task, which adds to it."""
    iteration, division = call.iteration, Division.loaded()
    residuals, ct_inputs = call.split(inputs)
    order = (
        Order(residuals.passes) if residuals.passes.has_lanes and ir.current().has_lanes else None
    )
    results = scatter(outputs, call.reached)
    with (
        each_task(division, has_queue) as task,
        each_block(division, task, order) as (lane, is_real),
    ):

        def put(place: int, index: Value | None, ct: Array, mask: Value) -> None:
            if (result := results[place]) is None:
                return
            is_own = inputs[place].has_lanes
            target = result.at(lane if is_own else task)
            if is_own:
                arrays.write(target, ct, lambda i: i if index is None else (index, *i), mask)
            else:
                _add_slots(target if index is None else arrays.row(target, index), ct, mask)

        cts = [x and x.at(lane) for x in ct_inputs]
        operands, passes = _operands(iteration, inputs, lane), residuals.passes.at(lane).at(())
        inner = evaluator.within(is_real)
        operand_cts = backward.pull(
            inner, iteration, operands, passes, call.wrt, cts, put, ring_bytes
        )
        for place in select(range(len(operand_cts)), call.reached[: len(operand_cts)]):
            put(place, None, operand_cts[place] or arrays.zeros(inputs[place].type), is_real)


def _add_slots(target: Array, x: Array, mask: Value) -> None:
    def total(part: Value) -> Value:
        return ir.over_slots(operator.add, ir.where(mask, part, 0))

    assert isinstance(target, Stored)
    x = x if arrays.is_small(x.shape) else arrays.addressable(x)
    arrays.add_to(target, (lambda i: by_part(total, x.at(i))) if ir.current().has_lanes else x.at)
