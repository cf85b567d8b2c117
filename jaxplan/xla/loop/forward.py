"""Running one loop, with or without a tape for reverse mode."""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.core.status import NAN_CHECK_EVERY
from jaxplan.core.values import is_inexact
from jaxplan.xla.loop.iteration import Iteration, Operands
from jaxplan.xla.loop.tape import Layout, Tape
from jaxplan.xla.staging import Arrays, select, zeros

_FEW = 4
"""Elements of a leaf that are quicker to check for NaN one by one."""
_PARTS = 16
_MANY = 16_384
"""Elements, from which a product is quicker than adding `_PARTS` parts."""


class State(NamedTuple):
    passes: Any
    carry: Arrays
    history: Arrays
    done: Any
    ring: Arrays = ()
    marks: Arrays = ()
    has_nan: Any = None
    """Whether a NaN stopped it, if one can."""

    @property
    def is_over(self) -> Any:
        return self.done if self.has_nan is None else self.done | self.has_nan


def get_row(x: Any, index: Any) -> Any:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def set_row(x: Any, index: Any, row: Any) -> Any:
    return lax.dynamic_update_index_in_dim(x, row, index, 0, allow_negative_indices=False)


def has_nan(leaves: Arrays, lanes: int = 0) -> Any:
    """Whether any leaf holds a NaN, for each lane of the first `lanes` axes."""
    found: Any = np.False_
    for leaf in filter(is_inexact, leaves):
        if (count := math.prod(leaf.shape[lanes:])) <= _FEW:
            # With no reduction, this fuses into what uses it.
            flat = leaf.reshape(*leaf.shape[:lanes], count)
            found = functools.reduce(
                operator.or_, (jnp.isnan(flat[..., i]) for i in range(count)), found
            )
            continue
        # Faster than `isnan(leaf).any()`. A `max` can drop a NaN, and inf - inf would make one.
        x = abs(leaf.real) + abs(leaf.imag) if jnp.iscomplexobj(leaf) else leaf
        found = found | jnp.isnan(abs(x).sum(range(lanes, x.ndim)) if lanes else _norm(x.ravel()))
    return found


def _norm(x: Any) -> Any:
    """A sum of magnitudes. XLA vectorises a product, or the adding of parts, but not a long sum."""
    length = len(x) // _PARTS
    if length < _PARTS // 2:
        return abs(x).sum()
    if len(x) >= _MANY:
        return x @ x
    parts = [abs(x[i * length : (i + 1) * length]) for i in range(_PARTS)]
    return sum(parts[1:], parts[0]).sum() + abs(x[_PARTS * length :]).sum()


def is_check_due(passes: Any) -> Any:
    return lax.rem(passes, np.int32(NAN_CHECK_EVERY)) == 0


def _record(it: Iteration, history: Any, index: Any, record: Any) -> Any:
    if it.record_every == 1:
        return set_row(history, index, record)
    row = lax.div(index, np.int32(it.record_every))
    is_due = row * it.record_every == index
    return set_row(history, row, jnp.where(is_due, record, get_row(history, row)))


def advance(
    it: Iteration, operands: Operands, state: State, end: Any, layout: Layout | None
) -> State:
    """Take passes until `it` is done or has taken `end`. An empty history stays empty."""

    def write(buffers: Arrays, slot: Any, leaves: Arrays) -> Arrays:
        return [set_row(buffer, slot, x) for buffer, x in zip(buffers, leaves, strict=True)]

    def one_pass(s: State) -> State:
        ring = s.ring
        if layout is not None:
            ring = write(ring, layout.offset(0, s.passes), select(s.carry, layout.kept))
        row = [get_row(x, s.passes) for x in operands.rows]
        *outs, done = it.run_pass(*operands.consts, *s.carry, *row, s.passes)
        carry, records = it.groups(outs)
        history = [_record(it, h, s.passes, r) for h, r in zip(s.history, records, strict=False)]
        return State(s.passes + 1, list(carry), history, done, ring)

    def repeat(body: Any, s: State, end: Any) -> State:
        return lax.while_loop(lambda s: (s.passes < end) & ~s.is_over, body, s)

    def one_block(s: State) -> State:
        marks = s.marks
        if layout is not None:
            marks = [
                write(buffers, layout.mark(level, s.passes), select(s.carry, layout.kept))
                for level, buffers in enumerate(s.marks, 1)
            ]
        block = NAN_CHECK_EVERY - lax.rem(s.passes, np.int32(NAN_CHECK_EVERY))
        block_end = s.passes + jnp.minimum(end - s.passes, block)
        s = repeat(one_pass, s._replace(marks=(), has_nan=None), block_end)
        return s._replace(has_nan=has_nan(select(s.carry, it.watch)), marks=marks)

    if any(it.watch) or state.marks:
        return repeat(one_block, state._replace(has_nan=np.False_), end)
    return repeat(one_pass, state._replace(marks=(), has_nan=None), end)


def run(it: Iteration, operands: Operands, layout: Layout | None = None) -> list[Any]:
    """`(*carry, *history, passes, done)`, followed by the tape if there is a `layout`."""
    history = [zeros(t) for t in it.history_types]
    state = State(np.int32(0), list(operands.carry), history, np.False_)
    if layout is not None:
        blank = layout.blank()
        state = state._replace(ring=blank.ring, marks=blank.marks)
    state = advance(it, operands, state, it.most_passes, layout)
    tape = [] if layout is None else Tape(np.True_, state.ring, list(state.marks))
    return [*state.carry, *state.history, state.passes, state.done, *jax.tree.leaves(tape)]
