"""Checkpoints for loops with no `save_every`: all of a loop's lanes together, by the clock."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import jax
import numpy as np

from jaxplan.core.identity import fingerprint
from jaxplan.core.values import describe
from jaxplan.lowering.saved.segments import Segments
from jaxplan.store.checkpoints import ROWS_BY_LANE, Keeper, Records, Saved, State

SAVE_SECONDS = 3.0
"""The time between saves, unless they are slow."""
OVERHEAD = 0.02
"""The share of the time that saving may take."""
_BYTES_A_SECOND = 500e6
"""No more than this is likely to be hashed and written."""


class Timer:
    """Tells when a chore is due: every few seconds, or as rarely as it takes to stay cheap."""

    def __init__(self) -> None:
        self._since, self._costs = time.monotonic(), (0.0, 0.0)

    def is_due(self, nbytes: int = 0) -> bool:
        """`nbytes` is how much it would write."""
        return time.monotonic() - self._since >= SAVE_SECONDS and self.is_affordable(nbytes)

    def is_affordable(self, nbytes: int = 0) -> bool:
        # One slow time may be a busy disk, and should not put minutes of work at risk.
        cost = max(min(self._costs), nbytes / _BYTES_A_SECOND)
        return time.monotonic() - self._since >= cost / OVERHEAD

    @contextmanager
    def doing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._since = time.monotonic()
        self._costs = self._costs[1], self._since - began

    def discount(self, seconds: float) -> None:
        """So much of the last time went to work that doing it more rarely would not save."""
        self._costs = self._costs[0], self._costs[1] - seconds


def records_of(
    segments: Segments, lanes: slice, shape: Sequence[int], start: int, stop: int
) -> Records:
    """Views of what these lanes recorded between two passes: rows first, then lanes as `shape`."""
    if not segments.history:
        return {}
    first, last = segments.rows(start), segments.rows(stop)
    columns = {"pass": np.arange(first, last) * segments.loop.iteration.record_every}
    for name, history in zip(segments.loop.columns, segments.history, strict=True):
        rows = history[lanes, first:last].swapaxes(0, 1)
        columns[name] = rows.reshape(len(rows), *shape, *rows.shape[2:])
    return columns


class WholeLoop:
    """The checkpoint of all of a loop's lanes.

    Args:
        origin: gives a hash of the code and the values that lead to the loop.
        wanted: for a batch, gives the lanes whose results matter. The others may have come to
            the loop with false values, so the checkpoint is of no use to a run that wants them.
        on_saved: gets the passes and the new records after each save.
    """

    def __init__(
        self,
        segments: Segments,
        run: str,
        key: str,
        origin: Callable[[], str],
        wanted: Callable[[], np.ndarray] | None = None,
        on_saved: Callable[[int, Records], None] | None = None,
    ) -> None:
        self.segments, self.run, self.key, self.on_saved = segments, run, key, on_saved
        self._origin, self._wanted, self.saved_passes = origin, wanted, 0

    @property
    def passes(self) -> int:
        return int(self.segments.passes.max(initial=0))

    @cached_property
    def _stamp(self) -> str:
        """All that decides the bits. It is not worked out for a loop that is never saved."""
        loop, window = self.segments.loop, self.segments.window
        how = jax.__version__, jax.default_backend(), loop.iteration.backend, window.follows_clock
        types = [*map(describe, (*self.segments.carry, *self.segments.history))]
        return fingerprint(self._origin(), how, loop.lanes, types)

    def restore(self, saved: Saved) -> bool:
        """Go on from `saved`, if it fits."""
        segments, (stamp, *state) = self.segments, saved.state or [None]
        if not isinstance(stamp, str) or stamp != self._stamp:
            return False
        if self._wanted and (self._wanted() & ~state[0]).any():
            return False
        _, passes, done, *segments.carry = state
        segments.passes[:], segments.done[:], self.saved_passes = passes, done, saved.done
        row = 0
        for chunk in saved.records:
            rows = slice(row, row := row + len(chunk["pass"]))
            for name, history in zip(segments.loop.columns, segments.history, strict=True):
                target = history[:, rows].swapaxes(0, 1)
                target[...] = chunk[name].reshape(target.shape)
        return True

    def state(self) -> State:
        segments, loop = self.segments, self.segments.loop
        wanted = self._wanted() if self._wanted else None
        if wanted is None:
            shape = loop.lanes
        else:
            shape = (len(wanted), *loop.lanes[1:]) if loop.spans_batch else (loop.total,)
        records = records_of(segments, slice(None), shape, self.saved_passes, self.passes)
        if records and wanted is not None:
            records[ROWS_BY_LANE] = self._new_rows(wanted)
        state = [self._stamp, wanted, *segments.state()]
        has_rows = records and len(records["pass"])
        return State(self.run, self.key, self.passes, state, records if has_rows else None)

    def _new_rows(self, wanted: np.ndarray) -> np.ndarray:
        """For each lane of a batch, the rows of its own that have not been saved."""
        segments = self.segments
        if not segments.loop.spans_batch:
            return np.zeros(len(wanted), np.int32)
        rows = segments.rows(segments.passes.reshape(len(wanted), -1).max(1))
        return np.maximum(rows - segments.rows(self.saved_passes), 0) * wanted


class Autosave:
    """Saves the loops of one job or run. A save takes in those that have ended since the last."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._timer = keeper, Timer()
        self._ended: list[WholeLoop] = []
        self._lock = threading.Lock()

    def resume(self, loop: WholeLoop) -> None:
        saved = self._keeper.load([loop.run], loop.key).get(loop.run)
        if saved and not loop.restore(saved):
            self._keeper.save([State(loop.run, loop.key, 0, None, None)])

    def save(self, current: WholeLoop | None = None, now: bool = False) -> bool:
        """Save if it is time, and say whether it was. `current` has just run a segment."""
        with self._lock:
            loops = [x for x in (*self._ended, current) if x and x.passes > x.saved_passes]
            nbytes = sum(x.nbytes for loop in loops for x in loop.segments.carry)
            if not (loops and (now or self._timer.is_due(nbytes))):
                if current and current.segments.is_finished:
                    self._ended.append(current)
                return False
            with self._timer.doing():
                states = [loop.state() for loop in loops]
                listening = self._keeper.save(states)
            self._timer.discount(listening or 0.0)
            self._ended = []
        for loop, state in zip(loops, states, strict=True):
            loop.saved_passes = state.done
            if loop.on_saved:
                loop.on_saved(state.done, state.records or {})
        return True
