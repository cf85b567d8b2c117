"""Reverse mode: pulling cotangents back along the passes that a loop took."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.control.iteration import Iteration, Operands
from jaxplan.control.tape import Tape, TapeLayout, layout_of
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    present,
    scatter,
    select,
    zeros,
)
from jaxplan.control.xla.forward import LoopState, advance, get_row, set_row
from jaxplan.control.xla.stencils import without_recomputation


class Adjoint(NamedTuple):
    passes: jax.Array
    """How many are still to be reversed."""
    cts: Operands


def pull(
    iteration: Iteration,
    operands: Operands,
    passes: jax.Array,
    tape: Tape | None,
    wrt: Mask,
    cts: Arrays,
) -> list[Any]:
    """The operands' cotangents, or None, given `cts` for the carry and the history."""
    layout = layout_of(iteration)
    rewrites = tape is None or len(layout.reach) > 2
    flow = iteration.reached(wrt, present(cts))
    live_carry, live_history = iteration.groups(flow.results)
    carry_cts, history_cts = iteration.groups(cts)
    live = iteration.split(flow.operands)._replace(carry=live_carry)

    def record_ct(ct: jax.Array, index: jax.Array) -> jax.Array:
        row = lax.div(index, np.int32(iteration.record_every))
        is_due = iteration.record_every == 1 or row * iteration.record_every == index
        return jnp.where(is_due, get_row(ct, row), 0)

    pull_pass = without_recomputation(iteration.reversed_pass(flow), iteration.step)

    def reverse_pass(ring: Arrays, a: Adjoint) -> Adjoint:
        index = a.passes - 1
        carry = scatter(
            [get_row(r, layout.offset(0, index)) for r in ring], layout.kept, operands.carry
        )
        args = (*operands.consts, *carry, *[get_row(x, index) for x in operands.rows], index)
        records = [record_ct(ct, index) for ct in select(history_cts, live_history)]
        outs = pull_pass(*args, *select(a.cts.carry, live_carry), *records)
        pass_cts = iteration.split(scatter(outs, flow.operands))

        def combine(old: Arrays, new: Arrays, update: Any) -> list[Any]:
            pairs = zip(old, new, strict=True)
            return [x if x is None else update(x, ct) for x, ct in pairs]

        return Adjoint(
            index,
            Operands(
                combine(a.cts.consts, pass_cts.consts, lambda x, ct: x + ct),
                combine(a.cts.carry, pass_cts.carry, lambda x, ct: zeros(x) if ct is None else ct),
                combine(a.cts.rows, pass_cts.rows, lambda x, ct: set_row(x, index, ct)),
            ),
        )

    def reverse_segment(state: tuple[Adjoint, Tape]) -> tuple[Adjoint, Tape]:
        a, tape = state
        first = a.passes - 1 - layout.offset(0, a.passes - 1)
        resume, carry = _restart(layout, tape, operands.carry, a.passes)
        # The ring already holds the last segment.
        resume = jnp.where(tape.is_filled & (a.passes == passes), passes, resume)
        start = LoopState(resume, carry, [], np.False_, tape.ring, tape.marks if rewrites else ())
        end = advance(iteration.as_differentiated(wrt).counted(), operands, start, a.passes, layout)
        a = lax.while_loop(lambda a: a.passes > first, lambda a: reverse_pass(end.ring, a), a)
        filled = Tape(np.True_, end.ring, list(end.marks))
        return a, filled if rewrites else tape._replace(ring=end.ring)

    final_cts = Operands([None] * iteration.n_consts, carry_cts, [None] * len(operands.rows))
    start = [
        None if not is_live else zeros(x) if ct is None else ct
        for x, ct, is_live in zip(operands.flat(), final_cts.flat(), live.flat(), strict=True)
    ]
    state = Adjoint(passes, iteration.split(start)), layout.blank() if tape is None else tape
    if len(layout.reach) > 1:
        state = lax.while_loop(lambda state: state[0].passes > 0, reverse_segment, state)
    else:
        state = reverse_segment(state)
    reached = iteration.reached_operands(wrt, present(cts))
    return scatter(select(state[0].cts.flat(), reached), reached)


def _restart(layout: TapeLayout, tape: Tape, init: Arrays, end: jax.Array) -> tuple[Any, Arrays]:
    """The latest pass before `end` whose carry is on the tape, and that carry."""
    resume: Any = np.int32(0)
    kept = select(init, layout.kept)
    for level, marks in reversed(list(enumerate(tape.marks, 1))):
        first = end - 1 - layout.offset(level - 1, end - 1)
        # On entering an earlier span, the checkpoints are still those of the later one.
        is_there = tape.is_filled & (layout.offset(level, end) > 0)
        resume = jnp.where(is_there, first, resume)
        saved = [get_row(x, layout.mark(level, first)) for x in marks]
        kept = [jnp.where(is_there, *pair) for pair in zip(saved, kept, strict=True)]
    return resume, scatter(kept, layout.kept, init)
