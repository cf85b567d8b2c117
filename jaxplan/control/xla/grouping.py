"""Sorting lanes by the arm that they chose."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxplan.control.tracing.staging import take_lanes


class Groups(NamedTuple):
    index: Any
    order: Any
    """The lanes, sorted by arm."""
    members: Any
    end: Any
    """For each arm, where its lanes end in `order`."""

    @classmethod
    def of(cls, index: Any, arms: int) -> "Groups":
        members = jnp.zeros(arms, np.int32).at[index].add(1)
        order = jnp.argsort(index).astype(np.int32)
        return cls(index, order, members, jnp.cumsum(members, dtype=np.int32))

    def lanes(self, arm: Any, places: Any) -> Any:
        """The lanes at `places` in `order`. Past its end an arm repeats its last lane, so it never
        sees an operand that was not meant for it."""
        return take_lanes(self.order, jnp.clip(places, 0, jnp.maximum(self.end[arm] - 1, 0)))

    def blocks(self, width: int) -> tuple[Any, Any, Any]:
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
        sorted_slots = slots[:size] + shift[self.index[self.order]]
        return arm, lanes, jnp.zeros(size, np.int32).at[self.order].set(sorted_slots)
