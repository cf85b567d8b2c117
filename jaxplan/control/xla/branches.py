"""A branch on lanes, in XLA's operations. An arm runs only for the lanes that chose it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxplan.control.arms import Arms
from jaxplan.control.lanes import one_by_one
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    lane_axes,
    put_lanes,
    scatter,
    select,
    spread,
    take_lanes,
    zeros,
)
from jaxplan.control.xla import policy
from jaxplan.control.xla.grouping import Groups

Switch = Callable[[Arms, Any, Arrays], Arrays]
"""`(arms, index, operands) -> results`, for one lane."""


def run_lanes(
    switch: Switch, arms: Arms, index: Any, operands: Arrays, laned: Mask, differentiable: bool
) -> Arrays:
    """Each lane has an `index`. `laned` says which operands have lanes too."""
    width, mask = policy.group_width(arms.functions, laned, index.shape[0]), (True, *laned)
    if width is None:
        every_arm = jax.vmap(lambda i, *xs: lax.switch(i, arms.functions, *xs), lane_axes(mask))
        return every_arm(index, *operands)
    if width == 1:
        return one_by_one(lambda own: switch(arms, own[0], own[1:]), (index, *operands), mask)
    if differentiable:
        return _by_block(switch, arms, index, operands, laned, width)
    return _by_arm(arms, index, operands, laned, width)


def _by_block(
    switch: Switch, arms: Arms, index: Any, operands: Arrays, laned: Mask, width: int
) -> Arrays:
    """Lanes grouped by arm, in a form that JAX can transpose: a fixed number of blocks."""

    def one_block(block: tuple[Any, Arrays]) -> Arrays:
        wide = arms.in_lockstep(laned, width).with_idle_arm()
        outs = switch(wide, block[0], scatter(block[1], laned, operands))
        return spread(outs, arms.batched(laned), (True,) * len(outs), width)

    arm, lanes, place = Groups.of(index, len(arms.functions)).blocks(width)
    outs = lax.map(one_block, (arm, [take_lanes(x, lanes) for x in select(operands, laned)]))
    return [take_lanes(x.reshape(lanes.size, *x.shape[2:]), place) for x in outs]


def _by_arm(arms: Arms, index: Any, operands: Arrays, laned: Mask, width: int) -> Arrays:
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
