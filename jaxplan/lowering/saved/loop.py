"""A loop whose passes the host asks for a segment at a time.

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
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxplan.control.iteration import COUNT, FLAG, Iteration
from jaxplan.control.tracing.primitive import define
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    either,
    key_words,
    type_of,
    with_keys,
    zeros,
)
from jaxplan.core.values import Skeleton
from jaxplan.graph.nodes import MAX_COUNT

LANE_AXIS = "lanes"
BY_LANE, WHOLE = PartitionSpec(LANE_AXIS), PartitionSpec()


def on_each_device(fn: Callable[..., Any], mesh: Mesh | None, in_specs: Any) -> Any:
    """`jit(fn)`, with the first axis of its results, and of arguments `BY_LANE`, split by device.

    Each device then runs its own loops. Under plain `jit` they would meet at every pass.
    """
    if mesh is None:
        return jax.jit(fn)
    spread = jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=BY_LANE, check_vma=False)
    ins, outs = jax.tree.map(partial(NamedSharding, mesh), (in_specs, BY_LANE))
    return jax.jit(spread, in_shardings=ins, out_shardings=outs)


@dataclass(frozen=True, eq=False)
class SavedLoop:
    """The host sees its carry and records as plain arrays, with one axis for all of its lanes."""

    iteration: Iteration
    name: str
    is_batched: Mask
    lanes: tuple[int, ...] = ()
    """The size of each `vmap` around it, outermost first."""
    save_every: int | None = None
    """If it has none, its segments are as long as suits the host."""
    site: int = 0
    """With `save_every`: its node's number. Graphs with other names may share the executable."""
    own_leaves: int = 0
    """With `save_every`: how many leaves of the carry are the user's. The others follow them."""
    marked_axes: int = 0
    """How many of `lanes` it had when it was marked. Only the others can be a batch's."""
    keeps_records: bool = False
    """Whether its records are wanted even if it is quick."""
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
    def spans_batch(self) -> bool:
        """In a batch: whether the first of `lanes` are the batch's. If not, they share it."""
        return len(self.lanes) > self.marked_axes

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

    @cached_property
    def host_history(self) -> Arrays:
        """The types of the history as the host holds it."""
        types = jax.eval_shape(lambda: [key_words(zeros(t)) for t in self.iteration.history_types])
        return [type_of(t, (self.total, *t.shape)) for t in types]

    @cached_property
    def columns(self) -> list[str]:
        """A name for each array of the history."""
        paths, count = self.iteration.record_paths, len(self.host_history)
        numbers = [""] if count == 1 else list(map(str, range(count)))
        return column_names(paths if len(paths) == count else numbers)


def record_paths(record: Skeleton) -> tuple[str, ...]:
    """The path of each array of a record, such as `loss.train`."""
    marks = [object()] * record.statics.count(None)
    pairs = zip(jax.tree.leaves_with_path(record.fill(marks)), record.statics, strict=True)
    paths = (path for (path, _), static in pairs if static is None)
    return tuple(jax.tree_util.keystr(path, simple=True, separator=".") for path in paths)


def column_names(paths: Sequence[str]) -> list[str]:
    """A name for each of a record's arrays. None is empty, or `pass`, or another's."""
    names = ["pass"]
    for path in paths:
        name = path or "record"
        while name in names:
            name += "_"
        names.append(name)
    return names[1:]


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
    if saved.save_every or not saved.iteration.stop_together(mask[:n]):
        return outs, (True,) * len(outs)
    # What the lanes share stays shared, as in `loop`, so what follows is computed once.
    differs = (*saved.iteration.batched(mask[:n])[0].results, False, False)
    return [x if own else x[0] for x, own in zip(outs, differs, strict=True)], differs


def _never(*args: Any, saved: SavedLoop) -> Arrays:
    raise AssertionError("a saved loop is cut out of its region, and never lowered")


saved_loop_p = define("jaxplan_saved_loop", _never, lambda *_, saved: saved.result_types(), _batch)
"""As `loop`. Values after the operands give it the lanes of each `vmap` that they vary with."""
