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
from jax.typing import ArrayLike

from jaxplan.control.iteration import Iteration, Operands
from jaxplan.control.lanes import take_own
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
from jaxplan.control.xla.forward import LoopState, get_row, set_row
from jaxplan.control.xla.lockstep import run_until_first_finishes
from jaxplan.control.xla.policy import Stage

_DONE = np.uint32(2**31)
"""The bit of a lane's clock that no count of passes reaches."""


class LaneProgress(NamedTuple):
    """How far each lane, or each slot, has come."""

    clock: jax.Array
    """The passes taken, plus `_DONE` once done. A separate array of bools halves the speed."""
    carry: Arrays

    @classmethod
    def of(cls, passes: jax.Array, carry: Arrays, done: jax.Array) -> "LaneProgress":
        return cls(passes.astype(np.uint32) + jnp.where(done, _DONE, np.uint32(0)), list(carry))

    @property
    def passes(self) -> jax.Array:
        return (self.clock & ~_DONE).astype(np.int32)

    @property
    def done(self) -> jax.Array:
        return self.clock >= _DONE

    def stopped(self, flags: jax.Array) -> "LaneProgress":
        return self._replace(clock=jnp.where(flags, self.clock | _DONE, self.clock))


class LaneStates(NamedTuple):
    """All that the lanes have computed so far."""

    lanes: LaneProgress
    history: Arrays


def run_lanes(iteration: Iteration, flat: Arrays, is_batched: Mask) -> list[Any]:
    """`forward.run` for each lane. Operands that are not `is_batched` are shared."""
    size = len(select(flat, is_batched)[0])
    runner = _Runner(iteration, iteration.split(flat), iteration.split(is_batched), size)
    flow, done_differs = iteration.batched(is_batched)
    apart = iteration.apart(is_batched)
    in_step = size > 1 and policy.starts_in_lockstep(
        iteration.step, flow.operands, size, done_differs
    )
    if in_step:
        outs = run_until_first_finishes(iteration, flat, is_batched, size)
        batch = LaneStates(LaneProgress.of(outs.passes, outs.carry, outs.done), list(outs.history))
    else:
        everything = (True,) * iteration.n_carry
        carry = spread(runner.operands.carry, tuple(runner.is_batched.carry), everything, size)
        history = [zeros(t, size) for t in iteration.history_types]
        lanes = LaneProgress(jnp.zeros(size, np.uint32), carry)
        batch = LaneStates(lanes.stopped(~flat[0]) if iteration.has_gate else lanes, history)
    if in_step and done_differs and (first := policy.first_round(iteration.step, apart, size)):
        batch = LaneStates(*runner.advance(first, None, None, *batch, keep=None))
    # Only a NaN can leave lanes over from a run in lockstep, if they share their `done`.
    stages = policy.stages(iteration.step, apart, size, is_rare=in_step and not done_differs)
    for number, stage in enumerate(stages):
        all_wait = number == 0 and not (in_step or iteration.has_gate)
        batch = runner.run(stage, batch, all_wait)
    return [*batch.lanes.carry, *batch.history, batch.lanes.passes, batch.lanes.done]


def takes_turns(iteration: Iteration, is_batched: Mask, size: int) -> bool:
    """Whether `run_lanes` runs every pass of every lane by itself."""
    flow, done_differs = iteration.batched(is_batched)
    if size > 1 and policy.starts_in_lockstep(iteration.step, flow.operands, size, done_differs):
        return False
    stages = policy.stages(iteration.step, iteration.apart(is_batched), size, is_rare=False)
    return all(stage.width == 1 for stage in stages)


class _Runner(NamedTuple):
    """Runs the stages of one loop on `size` lanes."""

    iteration: Iteration
    operands: Operands
    is_batched: Operands
    size: int

    @property
    def end(self) -> Any:
        return self.iteration.end(self.operands.consts)

    def is_live(self, progress: LaneProgress) -> jax.Array:
        return progress.clock < self.end.astype(np.uint32)

    def run(self, stage: Stage, batch: LaneStates, all_wait: bool) -> LaneStates:
        lanes = jnp.arange(self.size, dtype=np.int32)

        def run_queue(batch: LaneStates, queue: jax.Array) -> LaneStates:
            if stage.width == 1:
                return self.one_by_one(batch, queue)
            if stage.width == self.size and stage.masks:
                return LaneStates(*self.advance(stage, None, None, *batch, stage.leave))
            return self.refill(stage, batch, queue)

        def run_live(batch: LaneStates) -> LaneStates:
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

    def one_by_one(self, batch: LaneStates, queue: jax.Array) -> LaneStates:
        flat, is_batched = self.operands.flat(), self.is_batched.flat()

        def run_lane(place: jax.Array, batch: LaneStates) -> LaneStates:
            lane = get_row(queue, place)
            mine = scatter([get_row(x, lane) for x in select(flat, is_batched)], is_batched, flat)
            at, history = jax.tree.map(lambda x: get_row(x, lane), batch)
            start = LoopState(at.passes, at.carry, history, at.done)
            end = forward.advance(self.iteration, self.iteration.split(mine), start, self.end, None)
            after = LaneStates(LaneProgress.of(end.passes, end.carry, end.is_over), end.history)
            return jax.tree.map(lambda x, row: set_row(x, lane, row), batch, after)

        return lax.fori_loop(np.int32(0), _count(queue < self.size), run_lane, batch)

    def refill(self, stage: Stage, batch: LaneStates, queue: jax.Array) -> LaneStates:
        total, slot_numbers = _count(queue < self.size), np.arange(stage.width, dtype=np.int32)

        def dequeue(places: ArrayLike) -> jax.Array:
            waiting = take_lanes(queue, jnp.minimum(places, self.size - 1))
            return jnp.where(places < total, waiting, self.size)

        def run_and_refill(state: tuple[LaneStates, Any, Any]) -> tuple[LaneStates, Any, Any]:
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
            return LaneStates(lanes, history), lane, jnp.minimum(started + rank[-1], total)

        start = batch, dequeue(slot_numbers), jnp.minimum(total, stage.width)
        return lax.while_loop(
            lambda s: _count(s[1] < self.size) > stage.leave, run_and_refill, start
        )[0]

    def advance(
        self,
        stage: Stage,
        source: jax.Array | None,
        target: jax.Array | None,
        slots: LaneProgress,
        history: Arrays,
        keep: ArrayLike | None,
    ) -> tuple[LaneProgress, Arrays]:
        """Take passes until no more than `keep` slots are live, or one round if it is None.

        A stage without masks takes one pass.
        A slot reads the operands of lane `source` and records to `target`. None is its own number.
        """
        iteration, consts = self.iteration, self.operands.consts
        limit = self.end.astype(np.uint32)
        if source is None or target is None:
            source = target = jnp.arange(self.size, dtype=np.int32)
        else:
            consts = take_own(consts, tuple(self.is_batched.consts), source)
        axes = lane_axes(iteration.apart(self.is_batched.flat()))

        def one_pass(
            slots: LaneProgress, history: Arrays, pause: ArrayLike
        ) -> tuple[LaneProgress, Arrays]:
            live, index = slots.clock < pause, jnp.minimum(slots.passes, self.end - 1)
            pairs = zip(self.operands.rows, self.is_batched.rows, strict=True)
            row = [take_lanes(x, (source, index) if own else index) for x, own in pairs]
            run_pass = jax.vmap(forward.run_pass(iteration), axes)
            *outs, done = run_pass(*consts, *slots.carry, *row, index)
            carry, records = iteration.groups(outs)
            if stage.masks:
                carry = [where_lanes(live, *pair) for pair in zip(carry, slots.carry, strict=True)]
            place = lax.div(index, np.int32(iteration.record_every))
            lane = jnp.where(live & (place * iteration.record_every == index), target, self.size)
            history = [
                put_lanes(h, (lane, place), r) for h, r in zip(history, records, strict=True)
            ]
            clock = slots.clock + jnp.where(done, _DONE + 1, np.uint32(1))
            return LaneProgress(jnp.where(live, clock, slots.clock), list(carry)), history

        def check(slots: LaneProgress, history: Arrays) -> tuple[LaneProgress, Arrays]:
            is_broken = is_alarming(iteration.watch, (*consts, *slots.carry), lanes=1)
            return slots.stopped(forward.is_check_due(slots.passes) & is_broken), history

        def one_round(state: tuple[LaneProgress, Arrays]) -> tuple[LaneProgress, Arrays]:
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


def _count(flags: jax.Array) -> jax.Array:
    return flags.sum(dtype=np.int32)
