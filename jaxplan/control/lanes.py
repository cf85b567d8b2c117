"""Lanes in terms of fewer lanes: as one wider loop, one after another, or two levels as one.

Throughout, `is_batched` says which operands have a leading axis of lanes. The others are shared.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxplan.control.iteration import Iteration, Residuals
from jaxplan.control.tracing.cost import size_in_bytes
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    both,
    either,
    or_zeros,
    present,
    scatter,
    select,
    spread,
    take_lanes,
    zeros,
)

Run = Callable[[Iteration, Arrays], Arrays]
"""`(iteration, operands) -> (*carry, *history, passes, done, *tape)`, for one lane."""
Pull = Callable[[Iteration, Residuals, Mask, Arrays], Arrays]
"""`(iteration, residuals, wrt, cotangents) -> cotangents`, for one lane."""

_COPY_BYTES = 16 << 20
"""How much of shared operands may be copied for each lane, in all, to save a nested loop."""


def lane_count(args: Arrays, is_batched: Mask) -> int:
    return next(x.shape[0] for x, own in zip(args, is_batched, strict=False) if own)


def swap_axes(items: Arrays, mask: Mask, start: int = 0) -> list[Any]:
    """Swap the first two axes of the items in `mask`, from `start` on."""
    swapped = [i for i in range(start, len(mask)) if mask[i]]
    return [jnp.swapaxes(x, 0, 1) if i in swapped else x for i, x in enumerate(items)]


def swap_rows(iteration: Iteration, operands: Arrays, is_batched: Mask) -> list[Any]:
    """Move the rows' lanes inside the axis of passes, or back out."""
    return swap_axes(operands, is_batched, iteration.n_consts + iteration.n_carry)


def swap_results(iteration: Iteration, results: Arrays, is_batched: Mask) -> list[Any]:
    """Move the history's lanes inside the axis of passes, or back out."""
    return swap_axes(results, is_batched, iteration.n_carry)


def widened(iteration: Iteration, operands: Arrays, has: Mask, wants: Mask, size: int) -> list[Any]:
    """The operands of lanes as those of one wider loop, which has lanes where it `wants` them."""
    return swap_rows(iteration, spread(operands, has, wants, size), wants)


def take_own(operands: Arrays, is_batched: Mask, lanes: jax.Array) -> list[Any]:
    """The operands of some of the lanes. Those that all lanes share stay as they are."""
    own = [take_lanes(x, lanes) for x in select(operands, is_batched)]
    return scatter(own, is_batched, operands)


def run_in_lockstep(
    run: Run, iteration: Iteration, args: Arrays, is_batched: Mask
) -> tuple[Arrays, Mask]:
    """The outputs of lanes that stop together, run as one loop, and which of them have lanes."""
    flow, size = iteration.batched(is_batched)[0], lane_count(args, is_batched)
    operands = widened(iteration, args, is_batched, flow.operands, size)
    outs = swap_results(iteration, run(iteration.in_lockstep(flow, size), operands), flow.results)
    return outs, (*flow.results, False, False)


def run_together(run: Run, iteration: Iteration, args: Arrays, is_batched: Mask) -> Arrays:
    """`run_in_lockstep`, with lanes on every output but the tape."""
    flat, has_lanes = run_in_lockstep(run, iteration, args, is_batched)
    outs, everything = iteration.outputs(flat), (True,) * len(has_lanes)
    return [
        *spread(outs.without_tape(), has_lanes, everything, lane_count(args, is_batched)),
        *outs.tape,
    ]


def pull_in_lockstep(
    pull: Pull, iteration: Iteration, residuals: Residuals, is_batched: Mask, wrt: Mask, cts: Arrays
) -> list[Any]:
    """The pullback of lanes that took the same passes, as that of one loop."""
    size = len(select(cts, present(cts))[0])
    # What is shared in every pass stays shared. Its tape was made so, too.
    base = iteration if iteration.stop_together(is_batched) else iteration.counted()
    flow = base.batched(is_batched)[0]
    operands = widened(iteration, residuals.operands, is_batched, flow.operands, size)
    pairs = zip(cts, flow.results, strict=True)
    cts = [ct if ct is None or own else ct.sum(0) for ct, own in pairs]
    cts = swap_results(iteration, cts, both(present(cts), flow.results))
    operand_cts = pull(
        base.in_lockstep(flow, size), residuals._replace(operands=operands), wrt, cts
    )
    operand_cts = swap_rows(iteration, operand_cts, both(present(operand_cts), flow.operands))
    triples = zip(operand_cts, flow.operands, is_batched, strict=True)
    return [ct if ct is None or wide == own else ct.sum(0) for ct, wide, own in triples]


def one_by_one(run: Callable[[Arrays], Arrays], args: Arrays, is_batched: Mask) -> Arrays:
    """`run` on each lane in turn, with its results stacked."""
    return lax.map(lambda own: list(run(scatter(own, is_batched, args))), select(args, is_batched))


def pull_one_by_one(
    pull: Pull, iteration: Iteration, residuals: Residuals, is_batched: Mask, wrt: Mask, cts: Arrays
) -> list[Any]:
    """The pullback of lanes with passes of their own. Shared operands' cotangents are summed."""
    reached = iteration.reached_operands(wrt, present(cts))
    own = both(reached, is_batched)
    shared = both(reached, [not m for m in own])

    def one_lane(totals: Arrays, lane: tuple[Arrays, jax.Array, Arrays]) -> tuple[Arrays, Arrays]:
        mine, passes, cts = lane
        operand_cts = pull(
            iteration, Residuals(scatter(mine, is_batched, residuals.operands), passes), wrt, cts
        )
        terms = or_zeros(select(operand_cts, shared), totals)
        return [a + b for a, b in zip(totals, terms, strict=True)], select(operand_cts, own)

    start: Arrays = [zeros(x) for x in select(residuals.operands, shared)]
    stacks = select(residuals.operands, is_batched), residuals.passes, list(cts)
    totals, stacked = lax.scan(one_lane, start, stacks)
    return scatter(stacked, own, scatter(totals, shared))


def over_two_levels(
    run: Callable[[Arrays, Mask], Arrays],
    args: Arrays,
    inner: Mask,
    outer: Mask,
    summed: Mask | None = None,
) -> Arrays:
    """Lanes of lanes become one queue, unless that would copy large shared operands.

    `run(args, is_batched)` gives results with lanes. Those that are `summed` are cotangents of
    operands that the inner lanes share.
    """
    size = lane_count(args, outer)
    x, has_outer = select(zip(args, outer, strict=True), inner)[0]
    count = x.shape[has_outer]
    copied = sum(
        size_in_bytes(x) * (size if a else count)
        for x, a, b in zip(args, inner, outer, strict=True)
        if a != b
    )
    if copied > _COPY_BYTES:
        return one_by_one(lambda own: run(own, inner), args, outer)

    def merge(x: jax.Array, has_inner: bool, has_outer: bool) -> Any:
        if not (has_inner or has_outer):
            return x
        x = x if has_outer else x[None]
        x = x if has_inner else x[:, None]
        return jnp.broadcast_to(x, (size, count, *x.shape[2:])).reshape(size * count, *x.shape[2:])

    merged = run(list(map(merge, args, inner, outer)), either(inner, outer))
    outs = [x.reshape(size, count, *x.shape[1:]) for x in merged]
    return [x.sum(1) if summed and summed[i] else x for i, x in enumerate(outs)]
