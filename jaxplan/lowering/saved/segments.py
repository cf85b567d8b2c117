"""One run of a saved loop, as the host holds it between segments."""

import time
from typing import Any

import numpy as np

from jaxplan.control.tracing.staging import Arrays
from jaxplan.lowering.saved.window import Window


class Segments:
    """Each array has a row for each lane, on all the devices."""

    def __init__(self, window: Window, operands: Arrays, carry: Arrays) -> None:
        self.loop, self.window, self._operands = window.loop, window, operands
        self.carry = list(carry)
        self.history = [np.zeros(t.shape, t.dtype) for t in self.loop.host_history]
        self.passes = np.zeros(self.loop.total, np.int32)
        self.done = np.zeros(self.loop.total, bool)

    @property
    def running(self) -> np.ndarray:
        return ~self.done & (self.passes < self.loop.limit)

    @property
    def is_finished(self) -> bool:
        return not self.running.any()

    def state(self) -> list[np.ndarray]:
        """All but the history, as it is now."""
        return [self.passes.copy(), self.done.copy(), *map(np.asarray, self.carry)]

    def rows(self, passes: int | np.ndarray) -> Any:
        """How many records that many passes make."""
        return -(-passes // self.loop.iteration.record_every)

    def advance(self) -> tuple[int, np.ndarray]:
        """Run a segment of the lanes that are furthest behind. Gives its start, and those lanes."""
        window, running = self.window, self.running
        first = start = int(self.passes.min(where=running, initial=self.loop.limit))
        ran = active = running & (self.passes == start)
        lanes, began, total = int(np.count_nonzero(ran)), time.perf_counter(), 0
        goal = window.goal(start, lanes)
        while start < goal and active.any():
            stop = window.next_stop(start, goal)
            self.carry, records, taken, done = window.advance(
                self._operands, self.carry, active, np.int32(start), np.int32(stop - start)
            )
            low, high = self.rows(start), self.rows(stop)
            chosen = slice(None) if active.all() else active
            for history, rows in zip(self.history, records, strict=True):
                history[chosen, low:high] = np.asarray(rows)[chosen, : high - low]
            taken = np.asarray(taken) * active
            self.passes += taken
            self.done |= active & np.asarray(done)
            start, active, total = stop, active & ~self.done, total + int(taken.sum(dtype=np.int64))
        window.pace.note(lanes, int(self.passes.max()) - first, total, time.perf_counter() - began)
        return first, ran

    def results(self, wanted: np.ndarray | None = None) -> Arrays:
        """`(*carry, *history, passes, done)`.

        `wanted` has a flag for each equal share of the lanes. The other shares get the results of
        one that is wanted, so that what follows the loop neither hangs nor fails on them.
        """
        results = [*self.carry, *self.history, self.passes, self.done]
        if wanted is None or wanted.all() or not wanted.any():
            return results
        lanes = np.arange(self.loop.total).reshape(len(wanted), -1)
        source = np.where(wanted[:, None], lanes, lanes[wanted.argmax()]).ravel()
        return [np.asarray(x)[source] for x in results]
