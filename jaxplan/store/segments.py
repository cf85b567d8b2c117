"""Running a pure `save_every` loop a segment at a time, with a checkpoint after each."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxplan.control.tracing.staging import Arrays
from jaxplan.core.errors import ReplayError
from jaxplan.core.threads.cancelling import CancelScope
from jaxplan.core.values import Skeleton, describe
from jaxplan.lowering.batch import BatchResult
from jaxplan.lowering.saved.loop import SavedLoop
from jaxplan.store.checkpoints import Keeper, Records, Saved, State, joined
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

    An owner is a run, or one trial of a sweep. Those that are None take no passes.
    """

    def __init__(
        self,
        node: str,
        loop: SavedLoop,
        operands: Arrays,
        carry: Arrays,
        keeper: Keeper,
        key: str,
        owners: Sequence[str | None],
        outer_axes: int = 0,
    ) -> None:
        self._share = math.prod(loop.lanes[outer_axes:])
        if self._share:  # The batch may have padded the lanes, to fill its devices.
            owners = [*owners, *[None] * (loop.total // self._share - len(owners))]
        self._node, self._loop, self._operands, self._owners = node, loop, operands, owners
        self._keeper, self._key = keeper, key
        self._inner = loop.lanes[outer_axes:]
        self._names = column_names(loop.record)
        self._carry, self._history = list(carry), loop.blank_history()
        self._passes = np.zeros(loop.total, np.int32)
        self._is_idle = np.repeat([owner is None for owner in owners], self._share)
        self._done = self._is_idle.copy()
        if restored := keeper.load([run for run in owners if run], key):
            self._carry = [np.array(x) for x in carry]
        for number, run in enumerate(owners):
            if run in restored:
                self._restore(number, restored[run])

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
        self._keeper.save(
            [
                State(
                    run, self._key, self.passes(i), [x[self._lanes(i)].copy() for x in state], new
                )
                for i, new in added.items()
                if (run := self._owners[i])
            ]
        )
        return int(self._passes[ran].max()), added

    def results(self) -> list[Any]:
        """`(*carry, *history, passes, done)`. Padding gets a real owner's, to be safe to use."""
        results = [*self._carry, *self._history, self._passes, self._done]
        if self._is_idle.all() or not self._is_idle.any():
            return results
        lanes = np.arange(self._loop.total)
        source = np.where(self._is_idle, self._is_idle.argmin() + lanes % self._share, lanes)
        return [np.asarray(x)[source] for x in results]


class LaneCheckpoints:
    """Drives the saved loops of a `Batch`, taking each lane on from its checkpoints.

    Args:
        runs: the id of each lane's run, or None if its result is not wanted.
        batch: the id under which the batch keeps its own checkpoints.
        pause: a loop, and the passes of it at which lanes stop.
        on_finished: gets a result, and the lanes of it that have finished before the others.
    """

    def __init__(
        self,
        keeper: Keeper,
        runs: Sequence[str | None],
        batch: str,
        *,
        pause: tuple[str, int] | None = None,
        on_finished: Callable[[BatchResult, list[int]], None] | None = None,
        cancel: threading.Event | None = None,
    ) -> None:
        self._keeper, self._runs, self._batch = keeper, runs, batch
        self._pause, self._on_finished = pause, on_finished
        self._scope = CancelScope(trigger=cancel)
        self.stopped: dict[int, int] = {}
        """The passes taken by each lane that `pause` stopped."""

    def __call__(self, node: str, loop: SavedLoop, operands: Arrays, carry: Arrays) -> Arrays:
        segments = Segments(node, loop, operands, carry, self._keeper, escaped(node), self._runs, 1)
        for lane in self.stopped:
            segments.stop(lane)
        while True:
            if self._pause and self._pause[0] == node:
                for lane in segments.running_owners():
                    if segments.passes(lane) >= self._pause[1]:
                        self.stopped[lane] = segments.passes(lane)
                        segments.stop(lane)
            if segments.is_finished:
                return segments.results()
            self._scope.check()
            segments.advance()
