"""The two loop primitives, as `lax.while_loop`s."""

from jaxplan.control import lanes
from jaxplan.control.calls import LoopCall, PullCall
from jaxplan.control.iteration import Iteration
from jaxplan.control.tape import layout_of
from jaxplan.control.tracing.staging import Arrays, Mask, over_axes, select, spread
from jaxplan.control.xla import backward, forward, policy
from jaxplan.control.xla.blocks import pull_in_blocks
from jaxplan.control.xla.refill import run_lanes


def run(call: LoopCall, args: Arrays) -> Arrays:
    def one_loop(it: Iteration, operands: Arrays) -> Arrays:
        return forward.run(it, it.split(operands), layout_of(it) if call.taped else None)

    it, laned = call.it, call.laned
    if laned is None:
        return one_loop(it, args)
    if not it.stop_together(laned):
        if policy.runs_one_by_one(lanes.lane_count(args, laned)):
            return lanes.one_by_one(lambda own: one_loop(it, own), args, laned)
        return run_lanes(it, args, laned)
    outs, batched = lanes.run_in_lockstep(one_loop, it, args, laned)
    n, size = len(batched), lanes.lane_count(args, laned)
    return [*spread(outs[:n], batched, (True,) * n, size), *outs[n:]]


def _pull_one(it: Iteration, residuals: Arrays, wrt: Mask, cts: Arrays) -> Arrays:
    passes, *flat_tape = residuals[it.n_operands :]
    tape = layout_of(it).unflatten(flat_tape) if flat_tape else None
    return backward.pull(it, it.split(residuals), passes, tape, wrt, cts)


def pull(call: PullCall, args: Arrays) -> Arrays:
    it, laned, wrt = call.it, call.laned, call.wrt
    residuals, cts = call.split(args)

    def one_row(cts: Arrays) -> Arrays:
        if laned is None:
            return _pull_one(it, residuals, wrt, cts)
        if not laned[-1]:
            return lanes.pull_in_lockstep(_pull_one, it, residuals, laned[:-1], wrt, cts)
        *operands, passes = residuals
        width = policy.block_width(it.step, it.apart(laned[:-1]), passes.shape[0])
        if width == 1:
            return lanes.pull_one_by_one(_pull_one, it, residuals, laned, wrt, cts)
        return pull_in_blocks(_pull_one, it, operands, laned[:-1], passes, wrt, cts, width)

    return select(over_axes(one_row, call.axes)(cts), call.reached)
