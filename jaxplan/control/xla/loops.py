"""The two loop primitives, as `lax.while_loop`s."""

from jaxplan.control import lanes
from jaxplan.control.calls import LoopCall, PullCall
from jaxplan.control.iteration import Iteration, Residuals
from jaxplan.control.tape import layout_of
from jaxplan.control.tracing.staging import Arrays, Mask, over_axes, select
from jaxplan.control.xla import backward, forward, policy
from jaxplan.control.xla.blocks import pull_in_blocks
from jaxplan.control.xla.refill import run_lanes


def run(call: LoopCall, args: Arrays) -> Arrays:
    def one_loop(iteration: Iteration, operands: Arrays) -> Arrays:
        layout = layout_of(iteration) if call.taped else None
        return forward.run(iteration, iteration.split(operands), layout)

    iteration, is_batched = call.iteration, call.is_batched
    if is_batched is None:
        return one_loop(iteration, args)
    if iteration.stop_together(is_batched):
        return lanes.run_together(one_loop, iteration, args, is_batched)
    if policy.runs_one_by_one(lanes.lane_count(args, is_batched)):
        return lanes.one_by_one(lambda own: one_loop(iteration, own), args, is_batched)
    return run_lanes(iteration, args, is_batched)


def _pull_one(iteration: Iteration, residuals: Residuals, wrt: Mask, cts: Arrays) -> Arrays:
    tape = layout_of(iteration).unflatten(residuals.tape) if residuals.tape else None
    operands = iteration.split(residuals.operands)
    return backward.pull(iteration, operands, residuals.passes, tape, wrt, cts)


def pull(call: PullCall, args: Arrays) -> Arrays:
    iteration, wrt = call.iteration, call.wrt
    residuals, cts = call.split(args)

    def one_row(cts: Arrays) -> Arrays:
        if call.is_batched is None:
            return _pull_one(iteration, residuals, wrt, cts)
        is_batched, passes_differ = call.is_batched[:-1], call.is_batched[-1]
        if not passes_differ:
            return lanes.pull_in_lockstep(_pull_one, iteration, residuals, is_batched, wrt, cts)
        width = policy.block_width(
            iteration.step, iteration.apart(is_batched), residuals.passes.shape[0]
        )
        if width == 1:
            return lanes.pull_one_by_one(_pull_one, iteration, residuals, is_batched, wrt, cts)
        return pull_in_blocks(_pull_one, iteration, residuals, is_batched, wrt, cts, width)

    return select(over_axes(one_row, call.axes)(cts), call.reached)
