"""The compiled function that takes a saved loop on from any pass."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.control import backends
from jaxplan.control.calls import LoopCall
from jaxplan.control.iteration import COUNT, FLAG, Iteration
from jaxplan.control.loop import loop
from jaxplan.control.nans import is_alarming
from jaxplan.control.tracing.cost import size_in_bytes
from jaxplan.control.tracing.primitive import default_target
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    Staged,
    key_words,
    lane_axes,
    type_of,
    where_lanes,
    with_keys,
    with_lanes,
    zeros,
)
from jaxplan.control.xla import policy, refill
from jaxplan.control.xla.forward import get_row
from jaxplan.core.status import NAN_CHECK_EVERY
from jaxplan.lowering.saved import pace
from jaxplan.lowering.saved.loop import BY_LANE, WHOLE, SavedLoop, on_each_device

WINDOW_BYTES = 4 << 20
"""The rows and records of one call. It pays for all of them, however few passes it takes."""


class Advanced(NamedTuple):
    """What a call gives, with a row for each lane. Keys are plain numbers."""

    carry: Arrays
    records: Arrays
    passes: Any
    done: Any


class Window:
    """A saved loop's passes, at most `length` at a time.

    Attributes:
        advance: `(operands, carry, active, start, count) -> Advanced`. The `active` lanes, which
            have all taken `start` passes, take up to `count` more. With a static `count`, XLA
            would round differently than in one long loop.
        follows_clock: whether the bits are the same wherever segments end. They are not where XLA
            runs lanes that stop apart, since its refill stages round differently.
    """

    def __init__(self, saved: SavedLoop) -> None:
        self.loop, self.pace, iteration = saved, pace.Pace(), saved.iteration
        flow, done_differs = iteration.batched(saved.is_batched)
        if saved.save_every:  # Some lanes may be idle, and their effects would be seen.
            is_ragged = done_differs or saved.stoppable or bool(iteration.step.effects)
        else:
            is_ragged = not iteration.stop_together(saved.is_batched)
        self.is_ragged = is_ragged = is_ragged and bool(saved.lanes)
        self._masks = iteration.split(saved.is_batched)._replace(
            carry=(True,) * iteration.n_carry if is_ragged else flow.results[: iteration.n_carry]
        )
        self._copies_rows, self._is_stepwise, self.follows_clock = True, False, True
        self._iteration = self._windowed()
        if not saved.save_every and not self._is_native():
            self._adapt_to_xla()
        specs = BY_LANE, BY_LANE, BY_LANE, WHOLE, WHOLE
        self.advance = on_each_device(
            self._on_device if saved.mesh else self._advance, saved.mesh, specs
        )

    def _adapt_to_xla(self) -> None:
        step, size = self.loop.iteration.step, self.loop.size
        if not self.is_ragged:
            self._copies_rows = False
        elif policy.on_cpu() and not refill.takes_turns(self._iteration, self._mask, size):
            # If no fixed number of passes is sure to be quick, every pass ends as a segment does.
            self._is_stepwise = self.follows_clock = pace.overrun(step.jaxpr) > 1
        self._iteration = replace(self._windowed(), backend="xla")

    def _is_native(self) -> bool:
        window, lanes = self._iteration, self._mask if any(self._mask) else None
        consts, carry, rows = window.split(window.step.in_types)
        types = [*consts, *carry, *(type_of(t, (self.length, *t.shape)) for t in rows)]
        types = with_lanes(types, self._mask, self.loop.size)
        choice = backends.choose(LoopCall(window, lanes), types, default_target())
        # If a kernel is demanded and there is none, lowering says so.
        return isinstance(choice, backends.Native) or window.backend == "native"

    @property
    def length(self) -> int:
        saved, iteration = self.loop, self.loop.iteration
        records = iteration.groups(iteration.step.out_types)[1]
        per_pass = sum(map(size_in_bytes, records)) * saved.size / iteration.record_every
        if self._copies_rows:
            rows = with_lanes(self._row_types, tuple(self._masks.rows), saved.size)
            per_pass += sum(map(size_in_bytes, rows))
        fitting = max(int(WINDOW_BYTES / per_pass), 1) if per_pass else saved.limit
        return min(saved.save_every or fitting, saved.limit)

    def goal(self, start: int, lanes: int) -> int:
        """Where the next segment ends, for this many lanes that have taken `start` passes."""
        saved = self.loop
        if saved.save_every:
            return min(start - start % saved.save_every + saved.save_every, saved.limit)
        if self.follows_clock:
            count = min(self.pace.passes(lanes), pace.safe_passes(saved.iteration, lanes, start))
        else:
            count = pace.fixed_passes(saved.iteration, lanes)
        goal = start + min(count, self.length)
        in_step = goal - goal % math.lcm(*self._periods)
        return saved.limit if goal >= saved.limit else in_step if in_step > start else goal

    def next_stop(self, start: int, goal: int) -> int:
        """How far one call of `advance` may go.

        It counts from `start` to tell when to record and when to look for NaN. Where that count
        is out of step with the whole loop's, it has to stop before the difference shows.
        """
        return min([goal, *(start - start % n + n for n in self._periods if start % n)])

    @property
    def _periods(self) -> list[int]:
        iteration = self.loop.iteration
        periods = [iteration.record_every] * bool(iteration.history_types)
        return periods + [NAN_CHECK_EVERY] * bool(iteration.watch)

    @property
    def _row_types(self) -> Arrays:
        return self.loop.iteration.split(self.loop.iteration.step.in_types).rows

    @property
    def _has_gate(self) -> bool:
        return self.is_ragged or self.loop.iteration.has_gate

    def _arranged(self, gate: Any, operands: Any, start: Any, count: Any) -> list[Any]:
        """The operands of the windowed loop, or their types or mask, from those of the loop."""
        consts, carry, rows = operands
        stacks, rows = ((), rows) if self._copies_rows else (rows, ())
        return [*[gate] * self._has_gate, *consts, start, count, *stacks, *carry, *rows]

    @property
    def _mask(self) -> Mask:
        return tuple(self._arranged(self.is_ragged, self._masks, False, False))

    def _windowed(self) -> Iteration:
        """The loop from any pass on. If lanes stop apart, a gate shuts out the idle ones."""
        iteration, gated = self.loop.iteration, self._has_gate
        types = iteration.split(iteration.step.in_types)
        if not self._copies_rows:
            stacks = [type_of(t, (self.loop.limit, *t.shape)) for t in types.rows]
            types = types._replace(rows=stacks)
        a = iteration.n_consts
        added = 2 + (0 if self._copies_rows else len(types.rows))

        def step(*args: Any) -> Arrays:
            *rest, index = args[gated:]
            start, _, *stacks = rest[a : a + added]
            row = [get_row(x, start + index) for x in stacks]
            return iteration.step(*rest[:a], *rest[a + added :], *row, start + index)

        return replace(
            iteration,
            step=Staged(step, (*self._arranged(FLAG, types, COUNT, COUNT), COUNT)),
            n_consts=gated + a + added,
            has_gate=gated,
            limit=1 if self._is_stepwise else self.length,
            bound=gated + a + 1,
            stops=True,
            watch=iteration.watch
            and iteration.watch.moved(lambda place: gated + place + added * (place >= a)),
        )

    def _on_device(self, stacked: Arrays, carry: Arrays, active: Any, *span: Any) -> Advanced:
        run = partial(self._advance, [x[0] for x in stacked], carry, active, *span)
        # With no active lane, the idle ones have none to copy.
        blank = jax.tree.map(zeros, jax.eval_shape(run))
        return lax.cond(active.any(), run, lambda: blank._replace(carry=list(carry)))

    def _advance(self, operands: Arrays, *state: Any) -> Advanced:
        run = partial(self._run, operands)
        return self._pass_by_pass(run, *state) if self._is_stepwise else run(*state)

    def _pass_by_pass(
        self, run: Callable[..., Advanced], carry: Arrays, active: Any, start: Any, count: Any
    ) -> Advanced:
        every = self.loop.iteration.record_every

        def one_pass(state: tuple[Any, Advanced]) -> tuple[Any, Advanced]:
            index, old = state
            new = run(old.carry, active & ~old.done, start + index, np.int32(1))
            place = jnp.where(index % every == 0, index // every, self.length)
            pairs = zip(old.records, new.records, strict=True)
            records = [rows.at[:, place].set(row[:, 0], mode="drop") for rows, row in pairs]
            return index + 1, Advanced(new.carry, records, old.passes + new.passes, new.done)

        blank = jax.tree.map(zeros, jax.eval_shape(run, carry, active, start, count))
        records = [x.repeat(-(-self.length // every), 1) for x in blank.records]
        first = np.int32(0), blank._replace(carry=list(carry), records=records)
        return lax.while_loop(
            lambda state: (state[0] < count) & (active & ~state[1].done).any(), one_pass, first
        )[1]

    def _run(
        self, operands: Arrays, carry: Arrays, active: Any, start: Any, count: Any
    ) -> Advanced:
        saved, iteration, mask = self.loop, self.loop.iteration, self._mask
        consts, rows = operands[: iteration.n_consts], operands[iteration.n_consts :]
        if rows and self._copies_rows:
            index = start + jnp.arange(self._iteration.most_passes, dtype=np.int32)
            pairs = zip(rows, self._masks.rows, strict=True)
            rows = [jnp.take(x, index, int(own), mode="clip") for x, own in pairs]
        before, first = list(map(with_keys, carry, iteration.carry_types)), jnp.argmax(active)
        carry = [x if own else x[first] for x, own in zip(before, self._masks.carry, strict=True)]
        gate = active if self.is_ragged else np.True_
        gate = gate & consts[0] if iteration.has_gate else gate
        args = self._arranged(gate, (consts, carry, rows), start, count)

        idles_in_step = bool(saved.save_every and saved.lanes and not self.is_ragged)
        if idles_in_step:  # It copies an active lane: a pass that it would never take could hang.
            source = jnp.where(active, jnp.arange(saved.size), first)
            args = [x[source] if own else x for x, own in zip(args, mask, strict=True)]
        run = jax.vmap(
            partial(loop, self._iteration), (list(lane_axes(mask)),), 0, None, saved.size
        )
        outs = self._iteration.outputs(run(args))
        after = outs.carry
        if idles_in_step:
            after = [where_lanes(active, *pair) for pair in zip(after, before, strict=True)]
        is_due = (start + outs.passes) % NAN_CHECK_EVERY == 0
        has_nan = is_due & is_alarming(iteration.watch, (*consts, *after), lanes=1)
        carry, records = (list(map(key_words, arrays)) for arrays in (after, outs.history))
        return Advanced(carry, records, outs.passes, outs.done | (outs.passes < count) | has_nan)
