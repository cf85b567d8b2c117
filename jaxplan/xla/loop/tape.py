"""Where reverse mode keeps a loop's carries.

The passes are cut into segments. A ring holds every carry of the latest segment, and a checkpoint
holds the first carry of each. A loop that ends within one segment is never recomputed; a longer
one is recomputed once. Buffers are filled with zeros before use, so the ring's size follows the
cost of a pass and not the cap.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxplan.core.status import NAN_CHECK_EVERY
from jaxplan.xla import policy
from jaxplan.xla.cost import size_in_bytes
from jaxplan.xla.loop.iteration import FLAG, Iteration
from jaxplan.xla.staging import Arrays, Mask, select, type_of, zeros


class Tape(NamedTuple):
    is_filled: Any
    """False if the forward pass did not write it, because it ran on lanes."""
    ring: Arrays
    checkpoints: Arrays


@dataclass(frozen=True)
class Layout:
    kept: Mask
    """The leaves of the carry that a pass reads."""
    types: Arrays
    segment: int
    checkpoints: int

    def slot(self, index: Any) -> Any:
        return lax.rem(index, np.int32(self.segment)) if self.checkpoints else index

    def next_checkpoint(self, index: Any) -> Any:
        """Each block of passes writes here. The last to do so is the first of a segment."""
        return lax.div(index - 1, np.int32(self.segment)) + (index > 0)

    def tape_types(self) -> Tape:
        ring = [type_of(t, (self.segment, *t.shape)) for t in self.types]
        checkpoints = [type_of(t, (self.checkpoints, *t.shape)) for t in self.types]
        return Tape(FLAG, ring, checkpoints if self.checkpoints else [])

    def blank(self) -> Tape:
        return jax.tree.map(zeros, self.tape_types())

    def unflatten(self, flat: Arrays) -> Tape:
        return jax.tree.unflatten(jax.tree.structure(self.tape_types()), flat)


def layout_of(it: Iteration) -> Layout:
    assert it.limit is not None
    kept = tuple(it.split(it.step.read((*[True] * it.n_results, False))).carry)
    types = select(it.carry_types, kept)
    affordable = policy.tape_bytes(it.step, it.stops) // max(sum(map(size_in_bytes, types)), 1)
    blocks = -(-max(affordable, math.isqrt(it.limit)) // NAN_CHECK_EVERY)
    segment = blocks * NAN_CHECK_EVERY
    if segment >= it.limit:
        return Layout(kept, types, it.limit, 0)
    return Layout(kept, types, segment, -(-it.limit // segment) + 1)
