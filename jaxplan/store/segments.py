"""Running a pure `save_every` loop a segment at a time, with a checkpoint after each."""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.control.tracing.staging import Arrays
from jaxplan.core.errors import ReplayError
from jaxplan.core.threads.cancelling import CancelScope
from jaxplan.core.values import Skeleton, describe
from jaxplan.lowering.saved.loop import SavedLoop
from jaxplan.store.checkpoints import Checkpoints, Records, Saved, joined, save_all
from jaxplan.store.database import Store
from jaxplan.store.replay import escaped


def column_names(record: Skeleton) -> list[str]:
    """A name for each array of a record, such as `loss.train`. None is `pass`, or another's."""
    marks = [object()] * record.statics.count(None)
    names = ["pass"]
    for (path, _), static in zip(
        jax.tree.leaves_with_path(record.fill(marks)), record.statics, strict=True
    ):
        if static is None:
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "record"
            while name in names:
                name += "_"
            names.append(name)
    return names[1:]


def misfit(node: str, passes: int) -> ReplayError:
    return ReplayError(
        f"the checkpoint of loop {node!r}, at pass {passes}, does not fit the loop's carry, "
        "records or cap as they are now.",
        "Undo the change to the loop, or use a new run_id.",
        node,
    )


class Segments:
    """A loop's progress. Each of `owners` has an equal share of its lanes, and saves them together.

    An owner is a run, or one trial of a sweep. Those that are None are padding, and come last.
    """

    def __init__(
        self,
        node: str,
        loop: SavedLoop,
        operands: Arrays,
        carry: Arrays,
        owners: Sequence[Checkpoints | None],
        outer_axes: int = 0,
    ) -> None:
        self._share = math.prod(loop.lanes[outer_axes:])
        if self._share:  # The batch may have padded the lanes, to fill its devices.
            owners = [*owners, *[None] * (loop.total // self._share - len(owners))]
        self._node, self._loop, self._operands, self._owners = node, loop, operands, owners
        self._inner = loop.lanes[outer_axes:]
        self._names = column_names(loop.record)
        self._carry, self._history = list(carry), loop.blank_history()
        self._passes = np.zeros(loop.total, np.int32)
        self._done = np.repeat([owner is None for owner in owners], self._share)
        restored = {i: saved for i, owner in enumerate(owners) if owner and (saved := owner.load())}
        if restored:
            self._carry = [np.array(x) for x in carry]
        for number, saved in restored.items():
            self._restore(number, saved)

    def _lanes(self, owner: int) -> slice:
        return slice(owner * self._share, (owner + 1) * self._share)

    def _rows(self, passes: int) -> int:
        return -(-passes // self._loop.iteration.record_every)

    def _restore(self, owner: int, saved: Saved) -> None:
        lanes, records = self._lanes(owner), joined(saved.records)
        targets = [x[lanes] for x in (self._passes, self._done, *self._carry)]
        targets += self.records(owner, stop=saved.done).values()
        state, own = list(saved.state), 2 + self._loop.own_leaves
        if [*map(describe, state[own:])] != [*map(describe, targets[own : len(self._carry) + 2])]:
            # Another release kept other notes beside the user's carry.
            if state[1].any() or any(notes.any() for notes in state[own:]):
                return  # They cannot be read, and a pure loop can start again.
            state[own:] = targets[own : len(self._carry) + 2]
        sources = [*state, *records.values()]
        if saved.done > self._loop.limit or [*map(describe, targets)] != [*map(describe, sources)]:
            raise misfit(self._node, saved.done)
        for target, source in zip(targets, sources, strict=True):
            target[...] = source

    def passes(self, owner: int) -> int:
        return int(self._passes[self._lanes(owner)].max(initial=0))

    def records(self, owner: int, start: int = 0, stop: int | None = None) -> Records:
        """Views of what the owner's passes from `start` have recorded, with the rows first."""
        if not self._history:
            return {}
        first, last = self._rows(start), self._rows(self.passes(owner) if stop is None else stop)
        columns = {"pass": np.arange(first, last) * self._loop.iteration.record_every}
        for name, history in zip(self._names, self._history, strict=True):
            rows = history[self._lanes(owner), first:last].swapaxes(0, 1)
            columns[name] = rows.reshape(len(rows), *self._inner, *rows.shape[2:])
        return columns

    @property
    def _running(self) -> np.ndarray:
        return ~self._done & (self._passes < self._loop.limit)

    @property
    def is_finished(self) -> bool:
        return not self._running.any()

    def running_owners(self) -> list[int]:
        return self._owners_of(self._running)

    def _owners_of(self, lanes: np.ndarray) -> list[int]:
        return np.flatnonzero(lanes.reshape(len(self._owners), -1).any(1)).tolist()

    def stop(self, owner: int) -> None:
        self._done[self._lanes(owner)] = True

    def advance(self) -> tuple[int, dict[int, Records]]:
        """Run and save a segment of the lanes that are furthest behind.

        Gives the passes that they have reached, and for each of their owners, its new records.
        """
        loop, running = self._loop, self._running
        first = start = int(self._passes[running].min())
        ran = active = running & (self._passes == start)
        goal = min(start - start % loop.save_every + loop.save_every, loop.limit)
        while start < goal and active.any():
            stop = loop.next_stop(start, goal)
            self._carry, records, taken, done = loop.advance(
                self._operands, self._carry, active, np.int32(start), np.int32(stop - start)
            )
            low, high = self._rows(start), self._rows(stop)
            for history, rows in zip(self._history, records, strict=True):
                history[active, low:high] = np.asarray(rows)[active, : high - low]
            self._passes[active] += np.asarray(taken)[active]
            self._done |= active & np.asarray(done)
            start, active = stop, active & ~self._done

        state = [self._passes, self._done, *map(np.asarray, self._carry)]
        added = {owner: self.records(owner, first) for owner in self._owners_of(ran)}
        save_all(
            [
                (saved, self.passes(owner), [x[self._lanes(owner)] for x in state], records)
                for owner, records in added.items()
                if (saved := self._owners[owner])
            ]
        )
        return int(self._passes[ran].max()), added

    def results(self) -> list[Any]:
        """`(*carry, *history, passes, done)`. Padding gets a real owner's, to be safe to use."""
        results = [*self._carry, *self._history, self._passes, self._done]
        real = sum(owner is not None for owner in self._owners) * self._share
        if real == self._loop.total:
            return results
        source = np.arange(self._loop.total)
        source[real:] = real - self._share + source[real:] % self._share
        return [np.asarray(x)[source] for x in results]


class Segment(NamedTuple):
    """A segment that has been run and saved."""

    loop: str
    passes: int
    lanes: list[int]
    running: list[int]
    """Those of `lanes` that have not finished."""
    records: Callable[[int], Records]
    """All of a lane's records so far."""


class LaneCheckpoints:
    """Drives the saved loops of a `Batch`, taking each lane on from its own run's checkpoints.

    Args:
        runs: the id of each lane's run. Lanes after the last are padding.
        on_segment: called after each segment is saved. It may give lanes to stop there.
    """

    def __init__(
        self,
        store: Store,
        runs: Sequence[str],
        on_segment: Callable[[Segment], Iterable[int] | None] | None = None,
        cancel: threading.Event | None = None,
    ) -> None:
        self._store, self._runs, self._on_segment = store, runs, on_segment
        self._scope = CancelScope(trigger=cancel)
        self.stopped: dict[int, int] = {}
        """The passes taken by each lane that `on_segment` stopped."""

    def __call__(self, node: str, loop: SavedLoop, operands: Arrays, carry: Arrays) -> Arrays:
        owners = [Checkpoints(self._store, run, escaped(node)) for run in self._runs]
        segments = Segments(node, loop, operands, carry, owners, outer_axes=1)
        for damage in filter(None, (owner.damage for owner in owners)):
            logging.getLogger("jaxplan").warning(f"loop {node!r} goes back: {damage}")
        for lane in self.stopped:
            segments.stop(lane)
        while not segments.is_finished:
            self._scope.check()
            passes, added = segments.advance()
            running = [lane for lane in segments.running_owners() if lane in added]
            segment = Segment(node, passes, list(added), running, segments.records)
            for lane in (self._on_segment(segment) if self._on_segment else None) or ():
                self.stopped[lane] = segments.passes(lane)
                segments.stop(lane)
        return segments.results()
