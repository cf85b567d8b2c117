"""A `save_every` loop, whose passes the host asks for a segment at a time.

The loop is traced as a primitive of its own, which only gathers lanes under `vmap`. The region's
jaxpr is then cut at those primitives (see `pieces.py`), so keys, faults and maps need no care.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxplan.control.iteration import COUNT, FLAG, Iteration
from jaxplan.control.loop import loop
from jaxplan.control.nans import is_alarming
from jaxplan.control.tracing.primitive import define
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    Staged,
    either,
    key_words,
    lane_axes,
    type_of,
    where_lanes,
    with_keys,
    zeros,
)
from jaxplan.core.status import NAN_CHECK_EVERY
from jaxplan.core.values import Skeleton
from jaxplan.graph.nodes import MAX_COUNT

LANE_AXIS = "lanes"
BY_LANE, WHOLE = PartitionSpec(LANE_AXIS), PartitionSpec()


def on_each_device(fn: Callable[..., Any], mesh: Mesh | None, in_specs: Any) -> Any:
    """`jit(fn)`, with the first axis of its results, and of arguments `BY_LANE`, split by device.

    Each device then runs its own loops. Under plain `jit` they would meet at every pass.
    """
    if mesh is not None:
        fn = jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=BY_LANE, check_vma=False)
    return jax.jit(fn)


@dataclass(frozen=True, eq=False)
class SavedLoop:
    """The host sees its carry and records as plain arrays, with one axis for all of its lanes."""

    iteration: Iteration
    site: int
    save_every: int
    record: Skeleton
    own_leaves: int
    """How many leaves of the carry are the user's. The others follow them."""
    is_batched: Mask
    lanes: tuple[int, ...] = ()
    """The size of each `vmap` around it, outermost first."""
    stoppable: bool = False
    """Whether the host may stop some lanes early, so that running them in step would be waste."""
    mesh: Mesh | None = None
    """Its devices each have these `lanes`. Their operands are stacked on a new first axis."""

    @property
    def size(self) -> int:
        """The lanes on one device."""
        return math.prod(self.lanes)

    @property
    def total(self) -> int:
        """The lanes that the host sees."""
        return self.size * (self.mesh.size if self.mesh else 1)

    @property
    def limit(self) -> int:
        return MAX_COUNT if self.iteration.limit is None else self.iteration.limit

    def enter(self, args: Arrays) -> tuple[Arrays, Arrays]:
        """The operands for `advance`, and the first carry."""
        flat = [
            x.reshape(self.size, *x.shape[len(self.lanes) :]) if own else x
            for x, own in zip(args, self.is_batched, strict=False)
        ]
        (consts, carry, rows), is_batched = (
            self.iteration.split(flat),
            self.iteration.split(self.is_batched),
        )
        pairs = zip(carry, is_batched.carry, strict=True)
        first = [key_words(x if own else lax.broadcast(x, (self.size,))) for x, own in pairs]
        return [*consts, *rows], first

    def leave(self, results: Arrays) -> Arrays:
        """The primitive's results, from the host's `(*carry, *history, passes, done)`."""
        typed = map(with_keys, results, self.result_types())
        return [x.reshape((*self.lanes, *x.shape[1:])) for x in typed]

    def result_types(self) -> Arrays:
        types = (*self.iteration.carry_types, *self.iteration.history_types, COUNT, FLAG)
        return [type_of(t, (*self.lanes, *t.shape)) for t in types]

    def blank_history(self) -> list[np.ndarray]:
        types = jax.eval_shape(lambda: [key_words(zeros(t)) for t in self.iteration.history_types])
        return [np.zeros((self.total, *t.shape), t.dtype) for t in types]

    def next_stop(self, start: int, goal: int) -> int:
        """How far one call of `advance` may go.

        It counts from `start` to tell when to record and when to look for NaN. Where that count
        is out of step with the whole loop's, it has to stop before the difference shows.
        """
        periods = [self.iteration.record_every] * bool(self.iteration.history_types)
        periods += [NAN_CHECK_EVERY] * bool(self.iteration.watch)
        return min([goal, *(start - start % n + n for n in periods if start % n)])

    @cached_property
    def advance(self) -> Any:
        """`(operands, carry, active, start, count) -> (carry, records, passes taken, done)`.

        The `active` lanes, which have all taken `start` passes, take up to `count` more. With a
        static `count`, XLA would round differently than in one long loop.
        """
        if self.mesh is None:
            return jax.jit(self._advance)

        def on_device(stacked: Arrays, carry: Arrays, active: jax.Array, *span: jax.Array) -> Any:
            run = partial(self._advance, [x[0] for x in stacked], carry, active, *span)
            # With no active lane, the idle ones have none to copy.
            blank = jax.tree.map(zeros, jax.eval_shape(run))
            return lax.cond(active.any(), run, lambda: (list(carry), *blank[1:]))

        return on_each_device(on_device, self.mesh, (BY_LANE, BY_LANE, BY_LANE, WHOLE, WHOLE))

    def _advance(self, operands: Arrays, carry: Arrays, active: Any, start: Any, count: Any) -> Any:
        iteration, window = self.iteration, self._window()
        has_gate = window.has_gate
        before = list(map(with_keys, carry, iteration.carry_types))
        consts_mask, _, rows_mask = iteration.split(self.is_batched)
        index = start + jnp.arange(window.limit or 0, dtype=np.int32)
        rows = [
            jnp.take(x, index, int(own), mode="clip")
            for x, own in zip(operands[iteration.n_consts :], rows_mask, strict=True)
        ]
        flow, is_ragged = iteration.batched(self.is_batched)
        is_ragged = bool(self.lanes) and (is_ragged or self.stoppable or has_gate)
        carry_mask = (True,) * iteration.n_carry if is_ragged else flow.results[: iteration.n_carry]

        def run(args: Arrays, is_active: Any) -> Arrays:
            consts, carry, rows = iteration.split(args)
            bound = jnp.where(is_active, count, 1) if is_ragged else count
            gate = [is_active] * has_gate
            return loop(window, (*gate, *consts, start, bound, *carry, np.False_, *rows))

        # An idle lane copies an active one: a pass that it would never take could hang.
        first = jnp.argmax(active)
        source = jnp.where(active, jnp.arange(self.size), first)
        pairs = zip(before, carry_mask, strict=True)
        args = [
            *operands[: iteration.n_consts],
            *(x if own else x[first] for x, own in pairs),
            *rows,
        ]
        if self.lanes:
            mask = (*consts_mask, *carry_mask, *rows_mask)
            args = [x[source] if own else x for x, own in zip(args, mask, strict=True)]
            outs = jax.vmap(run, (list(lane_axes(mask)), 0))(args, active)
        else:
            outs = [x[None] for x in run(args, True)]
        after, (fired, *records, taken, _) = outs[: iteration.n_carry], outs[iteration.n_carry :]
        is_due = (start + taken) % NAN_CHECK_EVERY == 0
        done = (
            fired
            | (taken < count)
            | (
                is_due
                & is_alarming(iteration.watch, (*operands[: iteration.n_consts], *after), lanes=1)
            )
        )
        kept = [key_words(where_lanes(active, *pair)) for pair in zip(after, before, strict=True)]
        return kept, list(map(key_words, records)), taken, done

    def _window(self) -> Iteration:
        """The loop from any pass on. It has two more consts, and carries whether it is done.

        If its passes have effects, it also has a gate, since those of an idle lane would be seen.
        """
        iteration, gated = self.iteration, bool(self.iteration.step.effects)
        a, b = iteration.n_consts, iteration.n_consts + iteration.n_carry

        def step(*args: Any) -> Arrays:
            args = args[gated:]
            (start, count), index = args[a : a + 2], args[-1]
            *outs, done = iteration.step(
                *args[:a], *args[a + 2 : b + 2], *args[b + 3 : -1], start + index
            )
            return (
                *outs[: iteration.n_carry],
                done,
                *outs[iteration.n_carry :],
                done | (index + 1 >= count),
            )

        types = iteration.step.in_types
        return replace(
            iteration,
            step=Staged(
                step, (*[FLAG] * gated, *types[:a], COUNT, COUNT, *types[a:b], FLAG, *types[b:])
            ),
            n_consts=gated + a + 2,
            has_gate=gated,
            n_carry=iteration.n_carry + 1,
            limit=min(self.save_every, self.limit),
            stops=True,
            watch=iteration.watch
            and iteration.watch.moved(lambda place: gated + place + 2 * (place >= a)),
        )


def saved_loop(
    iteration: Iteration,
    operands: Arrays,
    site: int,
    every: int,
    record: Skeleton,
    own_leaves: int,
    place: Sequence[Any],
) -> list[Any]:
    """As `loop`. `place` has a value that varies with each `vmap` around it."""
    saved = SavedLoop(iteration, site, every, record, own_leaves, (False,) * len(operands))
    return saved_loop_p.bind(*operands, *place, saved=saved)


def _batch(args: Arrays, mask: Mask, size: int, *, saved: SavedLoop) -> tuple[Arrays, Mask]:
    n, lanes = len(saved.is_batched), (size, *saved.lanes)

    def spread(x: Any, has_outer: bool, has_inner: bool) -> Any:
        if not (has_outer or has_inner):
            return x
        x = x if has_outer else x[None]
        x = x if has_inner else jnp.expand_dims(x, range(1, len(lanes)))
        return jnp.broadcast_to(x, (*lanes, *x.shape[len(lanes) :]))

    wider = replace(saved, is_batched=either(saved.is_batched, mask[:n]), lanes=lanes)
    outs = saved_loop_p.bind(*map(spread, args, mask, saved.is_batched), *args[n:], saved=wider)
    return outs, (True,) * len(outs)


def _never(*args: Any, saved: SavedLoop) -> Arrays:
    raise AssertionError("a saved loop is cut out of its region, and never lowered")


saved_loop_p = define("jaxplan_saved_loop", _never, lambda *_, saved: saved.result_types(), _batch)
