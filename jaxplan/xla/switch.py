"""A branch as a JAX primitive. On lanes, an arm runs only for the lanes that chose it."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxplan.xla import policy
from jaxplan.xla.arms import Arms
from jaxplan.xla.grouping import Groups
from jaxplan.xla.linear import LinearMap
from jaxplan.xla.primitive import define
from jaxplan.xla.staging import (
    Arrays,
    Mask,
    lane_axes,
    present,
    push_forward,
    put_lanes,
    scatter,
    select,
    spread,
    take_lanes,
    type_of,
    zeros,
)


def switch(arms: Arms, index: Any, operands: Arrays) -> list[Any]:
    """The results of arm `index`, which must exist."""
    return switch_p.bind(index, *operands, arms=arms)


def _run(index: Any, *operands: Any, arms: Arms) -> Arrays:
    return lax.switch(index, arms.functions, *operands)


def _push(args: Arrays, tangents: Arrays, *, arms: Arms) -> tuple[Arrays, Arrays]:
    given, n = present(tangents[1:]), len(arms.out_types)
    outs = switch(arms.pushed(given), args[0], (*args[1:], *select(tangents[1:], given)))
    return outs[:n], scatter(outs[n:], arms.perturbed(given))


def _jvp(args: Arrays, tangents: Arrays, *, arms: Arms) -> tuple[Arrays, Arrays]:
    # Reverse mode recomputes the arm. Keeping its intermediate values instead would mean keeping
    # every arm's, and on lanes copying any weights among them for each lane.
    wrt = present(tangents[1:])

    def push(residuals: Arrays, tangents: Arrays) -> Arrays:
        return _push(residuals, (None, *tangents), arms=arms)[1]

    def pull(residuals: Arrays, cts: Arrays) -> Arrays:
        given = present(cts)
        found = switch(arms.pulled(wrt, given), residuals[0], (*residuals[1:], *select(cts, given)))
        return scatter(found, arms.reached(wrt, given))

    outs, results = switch_p.bind(*args, arms=arms.as_differentiated(wrt)), arms.perturbed(wrt)
    derivative = LinearMap(push, pull, arms.functions)
    return outs, derivative(args, tangents[1:], scatter(select(outs, results), results))


def _batch(args: Arrays, mask: Mask, size: int, *, arms: Arms) -> tuple[Arrays, Mask]:
    index, operands, laned = args[0], args[1:], mask[1:]
    if not mask[0]:
        return switch(arms.in_lockstep(laned, size), index, operands), arms.batched(laned)
    width = policy.group_width(arms.functions, laned, size)
    if width is None:
        outs = jax.vmap(lambda *xs: _run(*xs, arms=arms), lane_axes(mask))(*args)
    elif width == 1:
        outs = lax.map(
            lambda lane: switch(arms, lane[0], scatter(lane[1:], laned, operands)),
            select(args, mask),
        )
    else:
        outs = grouped_p.bind(*args, arms=arms, laned=laned, width=width)
    return outs, (True,) * len(outs)


def _run_block(arms: Arms, arm: Any, operands: Arrays, laned: Mask, width: int) -> Arrays:
    outs = switch(arms.in_lockstep(laned, width).with_idle_arm(), arm, operands)
    return spread(outs, arms.batched(laned), (True,) * len(outs), width)


def _by_block(index: Any, *operands: Any, arms: Arms, laned: Mask, width: int) -> Arrays:
    """Lanes grouped by arm, in a form that JAX can transform: a fixed number of blocks."""
    arm, lanes, place = Groups.of(index, len(arms.functions)).blocks(width)
    outs = lax.map(
        lambda block: _run_block(arms, block[0], scatter(block[1], laned, operands), laned, width),
        (arm, [take_lanes(x, lanes) for x in select(operands, laned)]),
    )
    return [take_lanes(x.reshape(lanes.size, *x.shape[2:]), place) for x in outs]


def _by_arm(index: Any, *operands: Any, arms: Arms, laned: Mask, width: int) -> Arrays:
    """The same, in the form that runs fastest: for each arm, a loop that works in place."""
    groups = Groups.of(index, len(arms.functions))

    def run(arm: int, width: int, spare: int, start: Any, outs: Arrays) -> tuple[Any, Arrays]:
        def one_block(state: tuple[Any, Arrays]) -> tuple[Any, Arrays]:
            start, outs = state
            lanes = groups.lanes(arm, start + np.arange(width, dtype=np.int32))
            mine = scatter([take_lanes(x, lanes) for x in select(operands, laned)], laned, operands)
            rows = jax.vmap(arms.functions[arm], lane_axes(laned), axis_size=width)(*mine)
            return start + width, [
                put_lanes(x, lanes, row) for x, row in zip(outs, rows, strict=True)
            ]

        return lax.while_loop(lambda s: s[0] + spare < groups.end[arm], one_block, (start, outs))

    outs: Arrays = [zeros(t, len(index)) for t in arms.out_types]
    for arm, fn in enumerate(arms.functions):
        start = groups.end[arm] - groups.members[arm]
        if (bulk := policy.bulk_width(fn, laned, len(index))) > width:
            start, outs = run(arm, bulk, bulk * 3 // 4, start, outs)
        _, outs = run(arm, width, 0, start, outs)
    return outs


def _batch_groups(args: Arrays, mask: Mask, size: int, **params: Any) -> tuple[Arrays, Mask]:
    outs = jax.vmap(functools.partial(_by_block, **params), lane_axes(mask))(*args)
    return outs, (True,) * len(outs)


switch_p = define("jaxplan_switch", _run, lambda *_, arms: arms.out_types, _batch, _jvp, _push)
grouped_p = define(
    "jaxplan_grouped",
    _by_arm,
    lambda index, *_, arms, **__: [type_of(t, (*index.shape, *t.shape)) for t in arms.out_types],
    _batch_groups,
    lambda args, ts, **params: push_forward(functools.partial(_by_block, **params), args, ts),
)
