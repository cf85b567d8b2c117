"""Running all of a loop's lanes in step, unmasked, until the first one finishes.

Until then no lane needs a mask, and what the lanes share is computed once. If they all take the
same number of passes, that is the whole loop. If not, `refill.py` goes on from there.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxplan.control.iteration import FLAG, Iteration, LoopOutputs
from jaxplan.control.lanes import swap_results, widened
from jaxplan.control.nans import is_alarming
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    Staged,
    lane_axes,
    spread,
    with_lanes,
    zeros,
)
from jaxplan.control.xla import forward


def run_until_first_finishes(
    iteration: Iteration, flat: Arrays, is_batched: Mask, size: int
) -> LoopOutputs:
    """Where each lane stands when the first is done, or when all have reached the cap."""
    flow, done_differs = iteration.batched(is_batched)
    n, end = iteration.n_carry, iteration.n_consts + iteration.n_carry
    axes = (*lane_axes(flow.operands), None), list(lane_axes((*flow.results, done_differs)))
    (flags,) = with_lanes([FLAG], (done_differs,), size)

    def step(*args: jax.Array) -> Arrays:
        """The lanes' flags ride in the carry, and the first that is set ends the loop."""
        *outs, done = jax.vmap(iteration.step, *axes)(*args[:end], *args[end + 1 :])
        return (*outs[:n], done, *outs[n:], done.any())

    types = with_lanes(iteration.step.in_types, (*flow.operands, False), size)
    staged = Staged(step, (*types[:end], flags, *types[end:]))
    wide = replace(iteration, step=staged, n_carry=n + 1)
    operands = widened(iteration, flat, is_batched, flow.operands, size)
    is_shut = jnp.broadcast_to(~operands[0], flags.shape) if iteration.has_gate else zeros(flags)
    operands.insert(end, is_shut)
    outs = wide.outputs(forward.run(wide, wide.split(operands)))

    *carry, done = outs.carry
    results = swap_results(iteration, (*carry, *outs.history), flow.results)
    lane_carry, history = iteration.groups(
        spread(results, flow.results, (True,) * iteration.n_results, size)
    )
    # One lane's shut gate leaves all of them with no pass, after which no check is due.
    is_due = forward.is_check_due(outs.passes) & (outs.passes > 0)
    is_broken = is_due & is_alarming(
        iteration.watch, (*iteration.split(flat).consts, *lane_carry), lanes=1
    )
    passes = jnp.broadcast_to(outs.passes, size)
    return LoopOutputs(lane_carry, history, passes, jnp.broadcast_to(done | is_broken, size))
