"""Running one loop, with or without a tape for reverse mode."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxplan.control.iteration import Iteration, Operands
from jaxplan.control.nans import is_alarming
from jaxplan.control.tape import Tape, TapeLayout
from jaxplan.control.tracing.staging import Arrays, Flat, select, zeros
from jaxplan.control.xla.stencils import without_recomputation
from jaxplan.core.status import NAN_CHECK_EVERY


class LoopState(NamedTuple):
    """What one loop holds between its passes. `ring` and `marks` are those of its tape."""

    passes: Any
    carry: Arrays
    history: Arrays
    done: Any
    ring: Arrays = ()
    marks: Arrays = ()
    has_nan: Any = None
    """Whether a NaN stopped it, if one can."""

    @property
    def is_over(self) -> jax.Array:
        return self.done if self.has_nan is None else self.done | self.has_nan


def get_row(x: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def set_row(x: jax.Array, index: jax.Array, row: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(x, row, index, 0, allow_negative_indices=False)


def run_pass(iteration: Iteration) -> Flat:
    """`iteration.step`, for code that is about to be compiled."""
    return without_recomputation(iteration.step, iteration.step)


def is_check_due(passes: jax.Array) -> jax.Array:
    return lax.rem(passes, np.int32(NAN_CHECK_EVERY)) == 0


def _record(
    iteration: Iteration, history: jax.Array, index: jax.Array, record: jax.Array
) -> jax.Array:
    if iteration.record_every == 1:
        return set_row(history, index, record)
    row = lax.div(index, np.int32(iteration.record_every))
    is_due = row * iteration.record_every == index
    return set_row(history, row, jnp.where(is_due, record, get_row(history, row)))


def advance(
    iteration: Iteration,
    operands: Operands,
    state: LoopState,
    end: ArrayLike,
    layout: TapeLayout | None,
) -> LoopState:
    """Take passes until `iteration` is done or has taken `end`. An empty history stays empty."""

    def write(buffers: Arrays, slot: jax.Array, leaves: Arrays) -> Arrays:
        return [set_row(buffer, slot, x) for buffer, x in zip(buffers, leaves, strict=True)]

    def one_pass(s: LoopState) -> LoopState:
        ring = s.ring
        if layout is not None:
            ring = write(ring, layout.offset(0, s.passes), select(s.carry, layout.kept))
        row = [get_row(x, s.passes) for x in operands.rows]
        *outs, done = run_pass(iteration)(*operands.consts, *s.carry, *row, s.passes)
        carry, records = iteration.groups(outs)
        history = [
            _record(iteration, h, s.passes, r) for h, r in zip(s.history, records, strict=False)
        ]
        return LoopState(s.passes + 1, list(carry), history, done, ring)

    def repeat(body: Callable[[LoopState], LoopState], s: LoopState, end: ArrayLike) -> LoopState:
        return lax.while_loop(lambda s: (s.passes < end) & ~s.is_over, body, s)

    def one_block(s: LoopState) -> LoopState:
        marks = s.marks
        if layout is not None:
            marks = [
                write(buffers, layout.mark(level, s.passes), select(s.carry, layout.kept))
                for level, buffers in enumerate(s.marks, 1)
            ]
        block = NAN_CHECK_EVERY - lax.rem(s.passes, np.int32(NAN_CHECK_EVERY))
        block_end = s.passes + jnp.minimum(end - s.passes, block)
        s = repeat(one_pass, s._replace(marks=(), has_nan=None), block_end)
        has_nan = is_alarming(iteration.watch, (*operands.consts, *s.carry))
        if iteration.bound is not None:  # The passes may go on after `end`.
            has_nan &= is_check_due(s.passes)
        return s._replace(has_nan=has_nan, marks=marks)

    if iteration.watch or state.marks:
        return repeat(one_block, state._replace(has_nan=np.False_), end)
    return repeat(one_pass, state._replace(marks=(), has_nan=None), end)


def run(iteration: Iteration, operands: Operands, layout: TapeLayout | None = None) -> list[Any]:
    """`(*carry, *history, passes, done)`, followed by the tape if there is a `layout`."""
    history = [zeros(t) for t in iteration.history_types]
    is_shut = ~jnp.all(operands.consts[0]) if iteration.has_gate else np.False_
    state = LoopState(np.int32(0), list(operands.carry), history, is_shut)
    if layout is not None:
        blank = layout.blank()
        state = state._replace(ring=blank.ring, marks=blank.marks)
    state = advance(iteration, operands, state, iteration.end(operands.consts), layout)
    tape = [] if layout is None else Tape(np.True_, state.ring, list(state.marks))
    return [*state.carry, *state.history, state.passes, state.done, *jax.tree.leaves(tape)]
