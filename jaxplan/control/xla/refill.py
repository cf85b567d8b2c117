"""Running a loop on many lanes that take different numbers of passes.

The lanes go through stages, each narrower than the last. A stage runs a fixed number of slots in
step. When enough have finished, it writes them out and loads waiting lanes in their place. When
none are waiting and few are left, it hands those to the next stage, so a straggler costs little.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.control.iteration import Iteration, Operands
from jaxplan.control.nans import is_alarming
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    lane_axes,
    put_lanes,
    scatter,
    select,
    spread,
    take_lanes,
    where_lanes,
    zeros,
)
from jaxplan.control.xla import forward, policy
from jaxplan.control.xla.forward import State, get_row, set_row
from jaxplan.control.xla.opening import run_opening
from jaxplan.control.xla.policy import Stage

_DONE = np.uint32(2**31)


class Progress(NamedTuple):
    """How far each lane, or each slot, has come."""

    clock: Any
    """The passes taken, plus `_DONE` once done. A separate array of bools halves the speed."""
    carry: Arrays

    @classmethod
    def of(cls, passes: Any, carry: Arrays, done: Any) -> "Progress":
        return cls(passes.astype(np.uint32) + jnp.where(done, _DONE, np.uint32(0)), list(carry))

    @property
    def passes(self) -> Any:
        return (self.clock & ~_DONE).astype(np.int32)

    @property
    def done(self) -> Any:
        return self.clock >= _DONE

    def stopped(self, flags: Any) -> "Progress":
        return self._replace(clock=jnp.where(flags, self.clock | _DONE, self.clock))


class Batch(NamedTuple):
    lanes: Progress
    history: Arrays


def run_lanes(it: Iteration, flat: Arrays, laned: Mask) -> list[Any]:
    """`forward.run` for each lane. Operands that are not `laned` are shared."""
    size = len(select(flat, laned)[0])
    runner = _Runner(it, it.split(flat), it.split(laned), size)
    flow, done_differs = it.batched(laned)
    opens = size > 1 and policy.opens_in_step(it.step, flow.operands, size, done_differs)
    if opens:
        results, passes, done = run_opening(it, flat, laned, size)
        carry, history = it.groups(results)
        batch = Batch(Progress.of(passes, carry, done), list(history))
    else:
        everything = (True,) * it.n_carry
        carry = spread(runner.operands.carry, tuple(runner.laned.carry), everything, size)
        history = [zeros(t, size) for t in it.history_types]
        lanes = Progress(jnp.zeros(size, np.uint32), carry)
        batch = Batch(lanes.stopped(~flat[0]) if it.has_gate else lanes, history)
    if opens and done_differs and (first := policy.first_round(it.step, it.apart(laned), size)):
        batch = Batch(*runner.advance(first, None, None, *batch, keep=None))
    # Only a NaN can leave lanes over from an opening in which they share their `until`.
    stages = policy.stages(it.step, it.apart(laned), size, is_rare=opens and not done_differs)
    for number, stage in enumerate(stages):
        batch = runner.run(stage, batch, all_wait=number == 0 and not (opens or it.has_gate))
    return [*batch.lanes.carry, *batch.history, batch.lanes.passes, batch.lanes.done]


class _Runner(NamedTuple):
    it: Iteration
    operands: Operands
    laned: Operands
    size: int

    def is_live(self, progress: Progress) -> Any:
        return progress.clock < np.uint32(self.it.most_passes)

    def run(self, stage: Stage, batch: Batch, all_wait: bool) -> Batch:
        lanes = jnp.arange(self.size, dtype=np.int32)

        def run_queue(batch: Batch, queue: Any) -> Batch:
            if stage.width == 1:
                return self.one_by_one(batch, queue)
            if stage.width == self.size and stage.masks:
                return Batch(*self.advance(stage, None, None, *batch, stage.leave))
            return self.refill(stage, batch, queue)

        def run_live(batch: Batch) -> Batch:
            # Past the last waiting lane, the queue holds `size`.
            live = self.is_live(batch.lanes)
            place = jnp.where(live, jnp.cumsum(live, dtype=np.int32) - 1, self.size)
            return run_queue(batch, put_lanes(jnp.full_like(lanes, self.size), place, lanes))

        if all_wait:
            return run_queue(batch, lanes)
        # This runs once at most. Under a `cond`, XLA would not spread kernels over cores.
        return lax.while_loop(
            lambda b: _count(self.is_live(b.lanes)) > stage.leave, run_live, batch
        )

    def one_by_one(self, batch: Batch, queue: Any) -> Batch:
        flat, laned = self.operands.flat(), self.laned.flat()

        def run_lane(place: Any, batch: Batch) -> Batch:
            lane = get_row(queue, place)
            mine = scatter([get_row(x, lane) for x in select(flat, laned)], laned, flat)
            at, history = jax.tree.map(lambda x: get_row(x, lane), batch)
            start = State(at.passes, at.carry, history, at.done)
            end = forward.advance(self.it, self.it.split(mine), start, self.it.most_passes, None)
            after = Batch(Progress.of(end.passes, end.carry, end.is_over), end.history)
            return jax.tree.map(lambda x, row: set_row(x, lane, row), batch, after)

        return lax.fori_loop(np.int32(0), _count(queue < self.size), run_lane, batch)

    def refill(self, stage: Stage, batch: Batch, queue: Any) -> Batch:
        total, slot_numbers = _count(queue < self.size), np.arange(stage.width, dtype=np.int32)

        def dequeue(places: Any) -> Any:
            found = take_lanes(queue, jnp.minimum(places, self.size - 1))
            return jnp.where(places < total, found, self.size)

        def run_and_refill(state: tuple[Batch, Any, Any]) -> tuple[Batch, Any, Any]:
            batch, lane, started = state
            # An idle slot copies a busy one: it can neither hang nor cost more.
            is_busy = lane < self.size
            source = jnp.where(is_busy, lane, lane.min())
            slots = jax.tree.map(lambda x: take_lanes(x, source), batch.lanes)
            if stage.masks:
                slots = slots.stopped(~is_busy)
            keep = jnp.where(started < total, stage.width - stage.refill_at, stage.leave)
            slots, history = self.advance(stage, source, lane, slots, batch.history, keep)
            lanes = jax.tree.map(lambda x, rows: put_lanes(x, lane, rows), batch.lanes, slots)
            is_free = ~(is_busy & self.is_live(slots))
            rank = jnp.cumsum(is_free, dtype=np.int32)
            lane = jnp.where(is_free, dequeue(started + rank - 1), lane)
            return Batch(lanes, history), lane, jnp.minimum(started + rank[-1], total)

        start = batch, dequeue(slot_numbers), jnp.minimum(total, stage.width)
        return lax.while_loop(
            lambda s: _count(s[1] < self.size) > stage.leave, run_and_refill, start
        )[0]

    def advance(
        self, stage: Stage, source: Any, target: Any, slots: Progress, history: Arrays, keep: Any
    ) -> tuple[Progress, Arrays]:
        """Take passes until no more than `keep` slots are live, or one round if it is None.

        A stage without masks takes one pass.
        A slot reads the operands of lane `source` and records to `target`. None is its own number.
        """
        it, consts, limit = self.it, self.operands.consts, np.uint32(self.it.most_passes)
        if source is None:
            source = target = jnp.arange(self.size, dtype=np.int32)
        else:
            mine = [take_lanes(x, source) for x in select(consts, self.laned.consts)]
            consts = scatter(mine, tuple(self.laned.consts), consts)
        axes = lane_axes(it.apart(self.laned.flat()))

        def one_pass(slots: Progress, history: Arrays, pause: Any) -> tuple[Progress, Arrays]:
            live, index = slots.clock < pause, jnp.minimum(slots.passes, it.most_passes - 1)
            pairs = zip(self.operands.rows, self.laned.rows, strict=True)
            row = [take_lanes(x, (source, index) if own else index) for x, own in pairs]
            *outs, done = jax.vmap(forward.run_pass(it), axes)(*consts, *slots.carry, *row, index)
            carry, records = it.groups(outs)
            if stage.masks:
                carry = [where_lanes(live, *pair) for pair in zip(carry, slots.carry, strict=True)]
            place = lax.div(index, np.int32(it.record_every))
            lane = jnp.where(live & (place * it.record_every == index), target, self.size)
            history = [
                put_lanes(h, (lane, place), r) for h, r in zip(history, records, strict=True)
            ]
            clock = slots.clock + jnp.where(done, _DONE + 1, np.uint32(1))
            return Progress(jnp.where(live, clock, slots.clock), list(carry)), history

        def check(slots: Progress, history: Arrays) -> tuple[Progress, Arrays]:
            is_broken = is_alarming(it.watch, (*consts, *slots.carry), lanes=1)
            return slots.stopped(forward.is_check_due(slots.passes) & is_broken), history

        def one_round(state: tuple[Progress, Arrays]) -> tuple[Progress, Arrays]:
            # A slot pauses at its next multiple of the period, which divides the interval between
            # NaN checks. So every lane is seen at the passes that count.
            pause = jnp.minimum((state[0].clock & ~_DONE | np.uint32(stage.period - 1)) + 1, limit)
            state = lax.while_loop(
                lambda s: (s[0].clock < pause).astype(np.int32).max() > 0,
                lambda s: one_pass(*s, pause),
                state,
            )
            return check(*state)

        if not stage.masks:
            return check(*one_pass(slots, history, limit))
        if keep is None:
            return one_round((slots, history))
        return lax.while_loop(
            lambda s: _count(self.is_live(s[0])) > keep, one_round, (slots, history)
        )


def _count(flags: Any) -> Any:
    return flags.sum(dtype=np.int32)
