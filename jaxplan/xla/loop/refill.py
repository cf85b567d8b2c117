"""Running a loop on many lanes that take different numbers of passes.

A few slots run in step. After each round of passes, the lanes that have finished are written out
and waiting ones take their slots. Until then a finished lane repeats its last pass: a pass that it
never took could hang or fault.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.core.status import NAN_CHECK_EVERY
from jaxplan.graph.builder import MAX_COUNT
from jaxplan.xla import policy
from jaxplan.xla.loop import forward
from jaxplan.xla.loop.iteration import COUNT, FLAG, Iteration, Operands
from jaxplan.xla.staging import (
    Arrays,
    Mask,
    lane_axes,
    scatter,
    select,
    take_lanes,
    where_lanes,
    zeros,
)


class Slots(NamedTuple):
    lane: Any
    """Where each slot's result goes. Past the last lane, if the slot is idle."""
    source: Any
    """Whose operands it reads. An idle slot copies a busy one, so that it costs no more."""
    passes: Any
    carry: Arrays


class Round(NamedTuple):
    count: Any
    passes: Any
    carry: Arrays
    """What the next pass starts from. For a finished lane, what its last pass started from."""
    result: Arrays
    done: Any
    finished: Any
    history: Arrays


class Batch(NamedTuple):
    slots: Slots
    waiting: Any
    """The first lane that has not started."""
    finals: Arrays
    history: Arrays


def run_lanes(it: Iteration, flat: Arrays, laned: Mask) -> list[Any]:
    """`forward.run` for each lane. Operands that are not `laned` are shared."""
    size = len(select(flat, laned)[0])
    types = (*it.carry_types, *it.history_types, COUNT, FLAG)
    if size == 0:
        return [zeros(t, 0) for t in types]
    width, period = policy.refill(it.step, it.batched(laned)[0].operands, size)
    if width == 1:
        return lax.map(
            lambda mine: forward.run(it, it.split(scatter(mine, laned, flat))), select(flat, laned)
        )
    return _refill(it, it.split(flat), it.split(laned), size, width, period)


def _refill(
    it: Iteration, operands: Operands, laned: Operands, size: int, width: int, period: int
) -> list[Any]:
    last_pass = np.int32((MAX_COUNT if it.limit is None else it.limit) - 1)
    axes = (*lane_axes(laned.consts), *[0] * (it.n_operands - it.n_consts + 1))
    step = jax.vmap(it.step, axes)

    def first_carry(source: Any) -> list[Any]:
        pairs = zip(operands.carry, laned.carry, strict=True)
        return [take_lanes(x, source) if own else lax.broadcast(x, (width,)) for x, own in pairs]

    def run_round(slots: Slots, history: Arrays) -> Round:
        pairs = zip(operands.consts, laned.consts, strict=True)
        consts = [take_lanes(x, slots.source) if own else x for x, own in pairs]
        is_idle = slots.lane >= size

        def one_pass(r: Round) -> Round:
            row = [
                take_lanes(x, (slots.source, r.passes) if own else r.passes)
                for x, own in zip(operands.rows, laned.rows, strict=True)
            ]
            *outs, done = step(*consts, *r.carry, *row, r.passes)
            result, records = it.groups(outs)
            finished = done | (r.passes >= last_pass)
            return Round(
                r.count + 1,
                jnp.where(finished, r.passes, r.passes + 1),
                [where_lanes(finished, *pair) for pair in zip(r.carry, result, strict=True)],
                list(result),
                done,
                finished,
                [
                    _record(it, *pair, slots.lane, r.passes)
                    for pair in zip(r.history, records, strict=True)
                ],
            )

        no = jnp.zeros(width, bool)
        start = Round(np.int32(0), slots.passes, slots.carry, slots.carry, no, no, history)
        if period == 1:
            return one_pass(start)
        return lax.while_loop(
            lambda r: (r.count < period) & ~(r.finished | is_idle).all(), one_pass, start
        )

    def run_and_refill(batch: Batch) -> Batch:
        slots = batch.slots
        r = run_round(slots, batch.history)
        passes, done, leaving = r.passes + r.finished, r.done, r.finished
        if any(it.watch):
            # `period` divides the interval, so every lane is seen at the passes that count.
            is_due = lax.rem(passes, np.int32(NAN_CHECK_EVERY)) == 0
            broken = is_due & forward.has_nan(select(r.result, it.watch), lanes=1)
            done, leaving = done | broken, leaving | broken
        target = jnp.where(leaving, slots.lane, size)
        finals = [
            _put(final, target, x)
            for final, x in zip(batch.finals, (*r.result, passes, done), strict=True)
        ]

        rank = jnp.cumsum(leaving, dtype=np.int32)
        lane = jnp.where(leaving, jnp.minimum(batch.waiting + rank - 1, size), slots.lane)
        source = jnp.where(leaving, jnp.minimum(lane, size - 1), slots.source)
        carry = [
            where_lanes(leaving, *pair) for pair in zip(first_carry(source), r.carry, strict=True)
        ]
        work = (source, jnp.where(leaving, 0, passes), carry)
        if policy.has_loops(it.step):
            copied = jnp.where(lane < size, np.arange(width, dtype=np.int32), jnp.argmin(lane))
            work = jax.tree.map(lambda x: take_lanes(x, copied), work)
        waiting = jnp.minimum(batch.waiting + rank[-1], size)
        return Batch(Slots(lane, *work), waiting, finals, r.history)

    lanes = jnp.arange(width, dtype=np.int32)
    batch = Batch(
        Slots(lanes, lanes, jnp.zeros(width, np.int32), first_carry(lanes)),
        np.int32(width),
        [zeros(t, size) for t in (*it.carry_types, COUNT, FLAG)],
        [zeros(t, size) for t in it.history_types],
    )
    batch = lax.while_loop(lambda b: (b.slots.lane < size).any(), run_and_refill, batch)
    *carry, passes, done = batch.finals
    return [*carry, *batch.history, passes, done]


def _put(buffer: Any, index: Any, rows: Any) -> Any:
    return buffer.at[index].set(rows, mode="drop", wrap_negative_indices=False)


def _record(it: Iteration, history: Any, record: Any, lane: Any, index: Any) -> Any:
    row = lax.div(index, np.int32(it.record_every))
    return _put(history, (lane, jnp.where(row * it.record_every == index, row, MAX_COUNT)), record)
