"""Running saved loops a segment at a time, with their checkpoints."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from jaxplan.control.tracing.staging import Arrays
from jaxplan.core.errors import ReplayError
from jaxplan.core.threads.cancelling import CancelScope
from jaxplan.core.values import describe
from jaxplan.lowering.batch import BatchLoop, BatchResult
from jaxplan.lowering.saved.segments import Segments
from jaxplan.store.autosave import Autosave, Timer, WholeLoop, records_of
from jaxplan.store.checkpoints import Keeper, Saved, State, joined
from jaxplan.store.replay import escaped


def misfit(node: str, passes: int) -> ReplayError:
    return ReplayError(
        f"the checkpoint of loop {node!r}, at pass {passes}, does not fit the loop's carry, "
        "records or cap as they are now.",
        "Undo the change to the loop, or use a new run_id.",
        node,
    )


class SharedLoop:
    """A `save_every` loop. Each of `owners` has an equal share of its lanes, and saves that.

    An owner is a run, or one trial of a sweep. Those that are None take no passes. `outer_axes`
    is how many of the loop's axes of lanes tell owners apart.
    """

    def __init__(
        self,
        node: str,
        segments: Segments,
        keeper: Keeper,
        key: str,
        owners: Sequence[str | None],
        outer_axes: int = 0,
    ) -> None:
        self._node, self._segments, self._owners = node, segments, owners
        self._keeper, self._key, self._inner = keeper, key, segments.loop.lanes[outer_axes:]
        self._share = math.prod(self._inner)
        segments.done |= np.repeat([owner is None for owner in owners], self._share)
        if restored := keeper.load([run for run in owners if run], key):
            segments.carry = [np.array(x) for x in segments.carry]
        for number, run in enumerate(owners):
            if run in restored:
                self._restore(number, restored[run])

    def _lanes(self, owner: int) -> slice:
        return slice(owner * self._share, (owner + 1) * self._share)

    def _restore(self, owner: int, saved: Saved) -> None:
        segments, lanes = self._segments, self._lanes(owner)
        if not saved.done:
            return
        targets = [x[lanes] for x in (segments.passes, segments.done, *segments.carry)]
        state, own = list(saved.state), 2 + segments.loop.own_leaves
        if [*map(describe, state[own:])] != [*map(describe, targets[own:])]:
            # Another release kept other notes beside the user's carry.
            if state[1].any() or any(notes.any() for notes in state[own:]):
                # They cannot be read, and a pure loop can start again.
                self._keeper.save([State(str(self._owners[owner]), self._key, 0, None, None)])
                return
            state[own:] = targets[own:]
        targets += records_of(segments, lanes, self._inner, 0, saved.done).values()
        sources = [*state, *joined(saved.records).values()]
        fits = [*map(describe, targets)] == [*map(describe, sources)]
        if saved.done > segments.loop.limit or not fits:
            raise misfit(self._node, saved.done)
        for target, source in zip(targets, sources, strict=True):
            target[...] = source

    def passes(self, owner: int) -> int:
        return int(self._segments.passes[self._lanes(owner)].max(initial=0))

    def owners_of(self, lanes: np.ndarray) -> list[int]:
        return np.flatnonzero(lanes.reshape(len(self._owners), -1).any(1)).tolist()

    def stop(self, owner: int) -> None:
        self._segments.done[self._lanes(owner)] = True

    def advance(self) -> list[State]:
        """Run and save a segment of the lanes that are furthest behind."""
        start, ran = self._segments.advance()
        arrays, states = self._segments.state(), []
        for owner in self.owners_of(ran):
            run, lanes, passes = str(self._owners[owner]), self._lanes(owner), self.passes(owner)
            records = records_of(self._segments, lanes, self._inner, start, passes)
            states.append(State(run, self._key, passes, [x[lanes] for x in arrays], records))
        self._keeper.save(states)
        return states


class LaneCheckpoints:
    """Drives the saved loops of one call of a `Batch`, taking each on from its checkpoints.

    Args:
        runs: the id of each lane's run, or None if its result is not wanted. A `save_every` loop
            keeps its checkpoints under these.
        batch: the id under which the other loops keep theirs. It has to stand for the inputs of
            all the lanes, in order. Those loops run every lane, since on XLA one lane's rounding
            depends on the others.
        pause: a `save_every` loop, and the passes of it at which lanes stop.
        on_finished: every few seconds, gets a result and the lanes of it that have newly finished.
            Its other lanes mean nothing.
        cancel: once it is set, the next segment's end saves, and raises `Cancelled`.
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
        self._scope, self._autosave = CancelScope(trigger=cancel), Autosave(keeper)
        self._delivery, self._delivered = Timer(), np.array(False)
        self.stopped: dict[int, int] = {}
        """The passes taken by each lane that `pause` stopped."""

    def __call__(self, loop: BatchLoop) -> Arrays:
        return self._run_shared(loop) if loop.segments.loop.save_every else self._run_whole(loop)

    def _run_shared(self, loop: BatchLoop) -> Arrays:
        segments, runs = loop.segments, _padded(self._runs, loop.lanes)
        shared = SharedLoop(loop.name, segments, self._keeper, escaped(loop.name), runs, 1)
        for lane in self.stopped:
            shared.stop(lane)
        while True:
            if self._pause and self._pause[0] == loop.name:
                for lane in shared.owners_of(
                    segments.running & (segments.passes >= self._pause[1])
                ):
                    self.stopped[lane] = shared.passes(lane)
                    shared.stop(lane)
            if segments.is_finished:
                return segments.results(np.array([run is not None for run in runs]))
            self._autosave.save(now=self._scope.cancelled)
            if self._delivery.is_due():
                self._deliver(loop)
            self._scope.check()
            shared.advance()

    def _run_whole(self, loop: BatchLoop) -> Arrays:
        segments = loop.segments
        wanted = partial(_wanted, self._runs, loop.lanes, list(self.stopped))
        whole = WholeLoop(segments, self._batch, escaped(loop.name), lambda: loop.code, wanted)
        self._autosave.resume(whole)
        while not segments.is_finished:
            if self._scope.cancelled:
                self._autosave.save(whole, now=True)
                self._scope.check()
            segments.advance()
            if segments.is_finished:
                self._autosave.save(whole, now=segments.loop.keeps_records)
            elif self._autosave.save(whole) and self._delivery.is_affordable():
                self._deliver(loop)  # Only after a save, so that no stored lane runs again.
        return segments.results()

    def _deliver(self, loop: BatchLoop) -> None:
        """Take the lanes that have finished through the rest of the function."""
        if not (self._on_finished and loop.finish):
            return
        with self._delivery.doing():
            is_running = loop.segments.running.reshape(loop.lanes, -1).any(1)
            fresh = (
                _wanted(self._runs, loop.lanes, list(self.stopped)) & ~is_running & ~self._delivered
            )
            try:
                result = loop.finish(loop.segments.results(fresh)) if fresh.any() else None
            except Exception as error:  # If it is a real fault, it comes again at the end.
                logging.getLogger("jaxplan").debug(f"finished lanes wait for the others: {error}")
                self._on_finished = None
                return
        if result is not None:
            self._delivered = self._delivered | fresh
            self._on_finished(result, np.flatnonzero(fresh).tolist())


def _padded(runs: Sequence[str | None], lanes: int) -> list[str | None]:
    return [*runs, *[None] * (lanes - len(runs))]


def _wanted(runs: Sequence[str | None], lanes: int, stopped: list[int]) -> np.ndarray:
    """As a method, it would make a cycle of references, which would keep the loop's arrays."""
    wanted = np.array([run is not None for run in _padded(runs, lanes)])
    wanted[stopped] = False
    return wanted
