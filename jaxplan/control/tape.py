"""Where reverse mode keeps a loop's carries.

The passes are cut into segments, and the segments are grouped into spans. A ring holds every carry
of the latest segment, checkpoints hold the first carry of each segment of the latest span, and
anchors hold the first carry of each span. A loop that ends within one segment is never recomputed,
one that ends within a span is recomputed once, and a longer one twice.

XLA fills a buffer with zeros before it is used. So the sizes follow the cost of a pass, and grow
only as the cube root of the cap. A loop with no cap gets more levels, up to the 2**31 passes that
can be counted, and is recomputed once for each level that it reaches.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.control.iteration import FLAG, Iteration
from jaxplan.control.lanes import lane_count
from jaxplan.control.tracing.cost import cost_of, size_in_bytes
from jaxplan.control.tracing.staging import Arrays, Mask, select, type_of, zeros
from jaxplan.core.status import NAN_CHECK_EVERY

_SLOTS = 128
"""However large the carry, a level may have this many before another level is added."""
_RADIX = 8
"""With no cap, each level of marks covers at least this many times as much as the one below."""
_LARGE_LANE = 500.0
"""Nanoseconds a pass. Smaller lanes come in such numbers that a tape for each would be waste."""
_SURE_BYTES = 16 << 20
"""The tape of a loop that always reaches its cap, which is sure to use all of it."""
_BYTES_A_NANOSECOND, _FEWEST_BYTES, _MOST_BYTES = 1000, 64 << 10, 4 << 20
"""The tape of any other loop follows the time of a pass, between bounds. Filling it with zeros
should take no longer than a few dozen passes do."""


class Tape(NamedTuple):
    is_filled: Any
    """False if the forward pass did not write it, because it ran on lanes."""
    ring: Arrays
    marks: list[Arrays]
    """The checkpoints and then the anchors, as far as they are needed."""


@dataclass(frozen=True)
class TapeLayout:
    """The sizes of a tape's levels, and the slot of each pass in them."""

    kept: Mask
    """The leaves of the carry that a pass reads."""
    types: Arrays
    reach: tuple[int, ...]
    """The passes that the ring covers, and then each level of marks. The last is the cap."""

    def offset(self, level: int, index: jax.Array) -> jax.Array:
        """How far pass `index` is into the stretch that a level covers. The ring is level 0."""
        is_top = level == len(self.reach) - 1
        return index if is_top else lax.rem(index, np.int32(self.reach[level]))

    def mark(self, level: int, index: jax.Array) -> jax.Array:
        """The slot that a block starting at `index` writes. The last to do so is the one kept."""
        offset = self.offset(level, index)
        return lax.div(jnp.maximum(offset - 1, 0), np.int32(self.reach[level - 1])) + (offset > 0)

    def tape_types(self) -> Tape:
        def slots(count: int) -> Arrays:
            return [type_of(t, (count, *t.shape)) for t in self.types]

        marks = [slots(-(-reach // step) + 1) for step, reach in itertools.pairwise(self.reach)]
        return Tape(FLAG, slots(self.reach[0]), marks)

    def blank(self) -> Tape:
        return jax.tree.map(zeros, self.tape_types())

    def unflatten(self, flat: Arrays) -> Tape:
        return jax.tree.unflatten(jax.tree.structure(self.tape_types()), flat)


def _cheap_bytes(iteration: Iteration) -> int:
    """The size of a tape that is cheap beside a few dozen passes, or that is sure to be used."""
    if not iteration.stops:
        return _SURE_BYTES
    cost = cost_of(iteration.step, (True,) * len(iteration.step.in_types))
    return int(min(_MOST_BYTES, max(_FEWEST_BYTES, _BYTES_A_NANOSECOND * cost.per_lane)))


def layout_of(iteration: Iteration) -> TapeLayout:
    kept = iteration.read_carry
    types = select(iteration.carry_types, kept)
    affordable = _cheap_bytes(iteration) // max(sum(map(size_in_bytes, types)), 1)
    limit = int(iteration.most_passes)
    if iteration.limit is None:
        segment, radix = _whole_blocks(affordable), min(max(affordable // 4, _RADIX), _SLOTS)
        reaches = (segment * radix**level for level in itertools.count())
        return TapeLayout(kept, types, (*itertools.takewhile(limit.__gt__, reaches), limit))
    slots = max(affordable, min(math.isqrt(limit), _SLOTS), math.ceil(limit ** (1 / 3)))
    segment = _whole_blocks(slots)
    span = segment * max(segment, _SLOTS)
    return TapeLayout(kept, types, (*[r for r in (segment, span) if r < limit], limit))


def _whole_blocks(passes: int) -> int:
    return max(-(-passes // NAN_CHECK_EVERY), 1) * NAN_CHECK_EVERY


def wants_tape(iteration: Iteration, is_batched: Mask | None) -> bool:
    """Whether the forward passes should write a tape, to save the pullback from repeating them."""
    if iteration.step.effects:  # The pullback runs other passes, which have none.
        return False
    if is_batched is None:
        return True
    return (
        iteration.stop_together(is_batched)
        and cost_of(iteration.step, iteration.apart(is_batched)).per_lane > _LARGE_LANE
    )


def tape_types(iteration: Iteration, operands: Arrays, is_batched: Mask | None) -> Arrays:
    """The leaves of a loop's tape. Lanes, which then stop together, have one between them."""
    if is_batched is not None:
        flow, _ = iteration.batched(is_batched)
        iteration = iteration.in_lockstep(flow, lane_count(operands, is_batched))
    return jax.tree.leaves(layout_of(iteration).tape_types())
