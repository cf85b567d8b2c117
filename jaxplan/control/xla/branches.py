"""A branch on lanes, in XLA's operations. An arm runs only for the lanes that chose it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxplan.control.arms import Arms
from jaxplan.control.lanes import one_by_one, take_own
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

Switch = Callable[[Arms, Any, Arrays], Arrays]
"""`(arms, index, operands) -> results`, for one lane."""


class Groups(NamedTuple):
    """The lanes, grouped by the arm that they chose."""

    choices: jax.Array
    order: jax.Array
    """The lanes, sorted by arm."""
    members: jax.Array
    """For each arm, how many lanes chose it."""
    end: jax.Array
    """For each arm, where its lanes end in `order`."""

    @classmethod
    def of(cls, index: jax.Array, arms: int) -> "Groups":
        members = jnp.zeros(arms, np.int32).at[index].add(1)
        order = jnp.argsort(index).astype(np.int32)
        return cls(index, order, members, jnp.cumsum(members, dtype=np.int32))

    def lanes(self, arm: int | jax.Array, places: ArrayLike) -> jax.Array:
        """The lanes at `places` in `order`. Past its end an arm repeats its last lane, so it never
        sees an operand that was not meant for it."""
        return take_lanes(self.order, jnp.clip(places, 0, jnp.maximum(self.end[arm] - 1, 0)))

    def blocks(self, width: int) -> tuple[ArrayLike, jax.Array, jax.Array]:
        """Each block's arm (one past the last, if it is spare) and lanes, and each lane's slot."""
        size, arms = len(self.order), len(self.members)
        blocks = (self.members + (width - 1)) // width
        block_end = jnp.cumsum(blocks, dtype=np.int32)
        # For each arm, how far its lanes move from their sorted places to make room for padding.
        shift = (block_end - blocks) * width - (self.end - self.members)

        count = (size + min(arms, size) * (width - 1)) // width
        arm = (np.arange(count)[:, None] >= block_end).sum(1, dtype=np.int32)
        slots = np.arange(count * width, dtype=np.int32)
        owner = jnp.minimum(arm, arms - 1)[:, None]
        lanes = self.lanes(owner, slots.reshape(count, width) - shift[owner])
        sorted_slots = slots[:size] + shift[self.choices[self.order]]
        return arm, lanes, jnp.zeros(size, np.int32).at[self.order].set(sorted_slots)


def run_lanes(
    switch: Switch,
    arms: Arms,
    index: jax.Array,
    operands: Arrays,
    is_batched: Mask,
    differentiable: bool,
) -> Arrays:
    """Each lane has an `index`. `is_batched` says which operands have lanes too."""
    width = policy.group_width(arms.functions, is_batched, index.shape[0])
    mask = (True, *is_batched)
    if width is None:
        every_arm = jax.vmap(lambda i, *xs: lax.switch(i, arms.functions, *xs), lane_axes(mask))
        return every_arm(index, *operands)
    if width == 1:
        return one_by_one(lambda own: switch(arms, own[0], own[1:]), (index, *operands), mask)
    if differentiable:
        return _by_block(switch, arms, index, operands, is_batched, width)
    return _by_arm(arms, index, operands, is_batched, width)


def _by_block(
    switch: Switch, arms: Arms, index: jax.Array, operands: Arrays, is_batched: Mask, width: int
) -> Arrays:
    """Lanes grouped by arm, in a form that JAX can transpose: a fixed number of blocks."""

    def one_block(block: tuple[Any, Arrays]) -> Arrays:
        wide = arms.in_lockstep(is_batched, width).with_idle_arm()
        outs = switch(wide, block[0], scatter(block[1], is_batched, operands))
        return spread(outs, arms.batched(is_batched), (True,) * len(outs), width)

    arm, lanes, place = Groups.of(index, len(arms.functions)).blocks(width)
    outs = lax.map(one_block, (arm, [take_lanes(x, lanes) for x in select(operands, is_batched)]))
    return [take_lanes(x.reshape(lanes.size, *x.shape[2:]), place) for x in outs]


def _by_arm(arms: Arms, index: jax.Array, operands: Arrays, is_batched: Mask, width: int) -> Arrays:
    """The same, in the form that runs fastest: for each arm, a loop that works in place."""
    groups = Groups.of(index, len(arms.functions))

    def run(arm: int, width: int, spare: int, start: jax.Array, outs: Arrays) -> tuple[Any, Arrays]:
        def one_block(state: tuple[Any, Arrays]) -> tuple[Any, Arrays]:
            start, outs = state
            lanes = groups.lanes(arm, start + np.arange(width, dtype=np.int32))
            mine = take_own(operands, is_batched, lanes)
            rows = jax.vmap(arms.functions[arm], lane_axes(is_batched), axis_size=width)(*mine)
            return start + width, [
                put_lanes(x, lanes, row) for x, row in zip(outs, rows, strict=True)
            ]

        return lax.while_loop(lambda s: s[0] + spare < groups.end[arm], one_block, (start, outs))

    outs: Arrays = [zeros(t, len(index)) for t in arms.out_types]
    for arm, fn in enumerate(arms.functions):
        start = groups.end[arm] - groups.members[arm]
        if (bulk := policy.bulk_width(fn, is_batched, len(index))) > width:
            # Wide blocks run for as long as they would be over three quarters full.
            start, outs = run(arm, bulk, bulk * 3 // 4, start, outs)
        _, outs = run(arm, width, 0, start, outs)
    return outs
