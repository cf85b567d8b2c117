"""Lanes in terms of fewer lanes: as one wider loop, one after another, or two levels as one.

Throughout, `laned` says which operands have a leading axis of lanes. The others are shared.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxplan.control.iteration import Iteration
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
    zeros,
)

Run = Callable[[Iteration, Arrays], Arrays]
"""`(iteration, operands) -> (*carry, *history, passes, done, *tape)`, for one lane."""
Pull = Callable[[Iteration, Arrays, Mask, Arrays], Arrays]
"""`(iteration, (*operands, passes, *tape), wrt, cotangents) -> cotangents`, for one lane."""

_COPY_BYTES = 16 << 20
"""How much of shared operands may be copied for each lane, in all, to save a nested loop."""


def lane_count(args: Arrays, laned: Mask) -> int:
    return next(x.shape[0] for x, own in zip(args, laned, strict=False) if own)


def swap_axes(items: Arrays, mask: Mask, start: int = 0) -> list[Any]:
    """Swap the first two axes of the items in `mask`, from `start` on."""
    swapped = [i for i in range(start, len(mask)) if mask[i]]
    return [jnp.swapaxes(x, 0, 1) if i in swapped else x for i, x in enumerate(items)]


def swap_rows(it: Iteration, operands: Arrays, laned: Mask) -> list[Any]:
    """Move the rows' lanes inside the axis of passes, or back out."""
    return swap_axes(operands, laned, it.n_consts + it.n_carry)


def swap_results(it: Iteration, results: Arrays, laned: Mask) -> list[Any]:
    """Move the history's lanes inside the axis of passes, or back out."""
    return swap_axes(results, laned, it.n_carry)


def run_in_lockstep(run: Run, it: Iteration, args: Arrays, laned: Mask) -> tuple[Arrays, Mask]:
    """Lanes that stop together, as one loop. Also: which of its results have lanes."""
    flow, size = it.batched(laned)[0], lane_count(args, laned)
    operands = swap_rows(it, spread(args, laned, flow.operands, size), flow.operands)
    outs = swap_results(it, run(it.in_lockstep(flow, size), operands), flow.results)
    return outs, (*flow.results, False, False)


def pull_in_lockstep(
    pull: Pull, it: Iteration, residuals: Arrays, laned: Mask, wrt: Mask, cts: Arrays
) -> list[Any]:
    """The pullback of lanes that took the same passes, as that of one loop."""
    n, size = it.n_operands, len(select(cts, present(cts))[0])
    # What is shared in every pass stays shared. Its tape was made so, too.
    base = it if it.stop_together(laned) else it.counted()
    flow = base.batched(laned)[0]
    operands = swap_rows(it, spread(residuals[:n], laned, flow.operands, size), flow.operands)
    pairs = zip(cts, flow.results, strict=True)
    cts = [ct if ct is None or own else ct.sum(0) for ct, own in pairs]
    cts = swap_results(it, cts, both(present(cts), flow.results))
    found = pull(base.in_lockstep(flow, size), (*operands, *residuals[n:]), wrt, cts)
    found = swap_rows(it, found, both(present(found), flow.operands))
    triples = zip(found, flow.operands, laned, strict=True)
    return [ct if ct is None or wide == own else ct.sum(0) for ct, wide, own in triples]


def one_by_one(run: Callable[[Arrays], Arrays], args: Arrays, laned: Mask) -> Arrays:
    return lax.map(lambda own: list(run(scatter(own, laned, args))), select(args, laned))


def pull_one_by_one(
    pull: Pull, it: Iteration, residuals: Arrays, laned: Mask, wrt: Mask, cts: Arrays
) -> list[Any]:
    """`laned` covers the operands and the passes. Shared operands' cotangents are summed."""
    reached = it.reached_operands(wrt, present(cts))
    own = both(reached, laned[:-1])
    shared = both(reached, [not m for m in own])

    def one_lane(totals: Arrays, lane: Any) -> tuple[Arrays, Arrays]:
        found = pull(it, scatter(lane[0], laned, residuals), wrt, lane[1])
        terms = or_zeros(select(found, shared), totals)
        return [a + b for a, b in zip(totals, terms, strict=True)], select(found, own)

    start: Arrays = [zeros(x) for x in select(residuals[:-1], shared)]
    totals, stacked = lax.scan(one_lane, start, (select(residuals, laned), list(cts)))
    return scatter(stacked, own, scatter(totals, shared))


def over_two_levels(
    run: Callable[[Arrays, Mask], Arrays],
    args: Arrays,
    inner: Mask,
    outer: Mask,
    summed: Mask | None = None,
) -> Arrays:
    """Lanes of lanes become one queue, unless that would copy large shared operands.

    `run(args, laned)` gives results with lanes. Those that are `summed` are cotangents of operands
    that the inner lanes share.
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

    def merge(x: Any, has_inner: bool, has_outer: bool) -> Any:
        if not (has_inner or has_outer):
            return x
        x = x if has_outer else x[None]
        x = x if has_inner else x[:, None]
        return jnp.broadcast_to(x, (size, count, *x.shape[2:])).reshape(size * count, *x.shape[2:])

    merged = run(list(map(merge, args, inner, outer)), either(inner, outer))
    outs = [x.reshape(size, count, *x.shape[1:]) for x in merged]
    return [x.sum(1) if summed and summed[i] else x for i, x in enumerate(outs)]
