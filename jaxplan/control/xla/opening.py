"""The first passes of a loop on lanes, for as long as none has finished.

They need no masks, and what lanes share is computed once. A batch with equal pass counts is all
opening.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxplan.control.iteration import FLAG, Iteration
from jaxplan.control.lanes import swap_results, swap_rows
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


def run_opening(it: Iteration, flat: Arrays, laned: Mask, size: int) -> tuple[Arrays, Any, Any]:
    """For each lane: its carry and history, its passes, and whether it is done."""
    flow, done_differs = it.batched(laned)
    n, end = it.n_carry, it.n_consts + it.n_carry
    axes = (*lane_axes(flow.operands), None), list(lane_axes((*flow.results, done_differs)))
    (flags,) = with_lanes([FLAG], (done_differs,), size)

    def step(*args: Any) -> Arrays:
        """The lanes' flags ride in the carry, and the first that is set ends the opening."""
        *outs, done = jax.vmap(it.step, *axes)(*args[:end], *args[end + 1 :])
        return (*outs[:n], done, *outs[n:], done.any())

    types = with_lanes(it.step.in_types, (*flow.operands, False), size)
    staged = Staged(step, (*types[:end], flags, *types[end:]))
    wide = replace(it, step=staged, n_carry=n + 1)
    operands = swap_rows(it, spread(flat, laned, flow.operands, size), flow.operands)
    is_shut = jnp.broadcast_to(~operands[0], flags.shape) if it.has_gate else zeros(flags)
    *outs, passes, _ = forward.run(wide, wide.split([*operands[:end], is_shut, *operands[end:]]))

    results = swap_results(it, (*outs[:n], *outs[n + 1 :]), flow.results)
    results = spread(results, flow.results, (True,) * it.n_results, size)
    is_broken = forward.is_check_due(passes) & is_alarming(
        it.watch, (*flat[: it.n_consts], *results[:n]), 1
    )
    return results, jnp.broadcast_to(passes, size), jnp.broadcast_to(outs[n] | is_broken, size)
