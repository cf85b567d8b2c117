"""Where reverse mode keeps a loop's carries.

The passes are cut into segments, and the segments are grouped into spans. A ring holds every carry
of the latest segment, checkpoints hold the first carry of each segment of the latest span, and
anchors hold the first carry of each span. A loop that ends within one segment is never recomputed,
one that ends within a span is recomputed once, and a longer one twice.

XLA fills a buffer with zeros before it is used. So the sizes follow the cost of a pass, and grow
only as the cube root of the cap.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.core.status import NAN_CHECK_EVERY
from jaxplan.xla import policy
from jaxplan.xla.cost import size_in_bytes
from jaxplan.xla.loop.iteration import FLAG, Iteration
from jaxplan.xla.staging import Arrays, Mask, select, type_of, zeros

_SLOTS = 128
"""However large the carry, a level may have this many before another level is added."""


class Tape(NamedTuple):
    is_filled: Any
    """False if the forward pass did not write it, because it ran on lanes."""
    ring: Arrays
    marks: list[Arrays]
    """The checkpoints and then the anchors, as far as they are needed."""


@dataclass(frozen=True)
class Layout:
    kept: Mask
    """The leaves of the carry that a pass reads."""
    types: Arrays
    reach: tuple[int, ...]
    """The passes that the ring covers, and then each level of marks. The last is the cap."""

    def offset(self, level: int, index: Any) -> Any:
        """How far pass `index` is into the stretch that a level covers. The ring is level 0."""
        is_top = level == len(self.reach) - 1
        return index if is_top else lax.rem(index, np.int32(self.reach[level]))

    def mark(self, level: int, index: Any) -> Any:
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


def layout_of(it: Iteration) -> Layout:
    assert it.limit is not None
    kept = tuple(it.split(it.step.read((*[True] * it.n_results, False))).carry)
    types = select(it.carry_types, kept)
    affordable = policy.tape_bytes(it.step, it.stops) // max(sum(map(size_in_bytes, types)), 1)
    slots = max(affordable, min(math.isqrt(it.limit), _SLOTS), math.ceil(it.limit ** (1 / 3)))
    segment = -(-slots // NAN_CHECK_EVERY) * NAN_CHECK_EVERY
    span = segment * max(segment, _SLOTS)
    return Layout(kept, types, (*[r for r in (segment, span) if r < it.limit], it.limit))
