"""The driver's end of running jobs: it stores what they send, and tells those who listen."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import jax
import numpy as np

from jaxplan.core.secrets import redacted
from jaxplan.core.threads.cancelling import Cancelled
from jaxplan.store import checkpoints
from jaxplan.store.checkpoints import Records, Saved, State, StoreKeeper
from jaxplan.store.sweeps import Outcome, SweepFolder
from jaxplan.store.values.arrays import INLINE_BYTES
from jaxplan.store.values.codec import Unstorable
from jaxplan.sweep.config.document import plain
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.run.batches import check_objective
from jaxplan.sweep.run.freshness import Witness
from jaxplan.sweep.run.jobs import Ended
from jaxplan.sweep.run.longer import saved_caps
from jaxplan.sweep.trials.experiment import explain
from jaxplan.sweep.trials.groups import Group, Work

OnRecord = Callable[[str, dict[str, Any], str, Records], object]
"""`(trial_id, params, loop, records)`."""


class SweepListener:
    """Hears how a sweep goes, from any thread but one call at a time."""

    def trials(self, done: int, total: int) -> None:
        """So many have ended, of the trials that were not stored already."""

    def compiling(self, is_compiling: bool) -> None:
        """Whether anything is being traced or compiled now."""

    def passes(self, loop: str, count: int) -> None:
        """A loop has been saved."""

    def best(self, name: str, value: float) -> None:
        """The best of the trials' latest records of this name."""


class Recorder:
    """The `DriverLink` of one round of trials. Threads may share it.

    What a listener raises cancels the job that it was called for. `tick` then raises it.
    """

    def __init__(
        self,
        config: Config,
        folder: SweepFolder,
        run: int,
        work: list[Work],
        witness: Witness,
        listener: SweepListener,
        on_records: Sequence[OnRecord],
        on_ended: Callable[[int], None],
    ) -> None:
        self._config, self._folder, self._run, self._witness = config, folder, run, witness
        self._work, self._listener, self._on_records = work, listener, on_records
        self._on_ended, self._keeper = on_ended, StoreKeeper(folder.store)
        self._lock = threading.RLock()
        self._error: BaseException | None = None
        self._compiles = 0
        self._running: dict[str, list[str]] = {}
        self._waiting: dict[str, set[str]] = {}
        """For each running batch, its trials that have not ended."""
        self._noted: set[str] = set()
        self._saved: set[str] = set()
        self._stored: set[str] = set()
        self._latest: dict[str, float] = {}
        self._places: dict[str, tuple[Group, int]] = {}
        self.paused: dict[str, Ended] = {}
        """The trials that wait for pruning's verdict, and so are not stored."""

    def tick(self) -> None:
        with self._lock:
            if self._error is not None:
                raise self._error
            self._note_running()

    def close(self) -> None:
        """Nothing is running any more, whatever a killed run has noted."""
        self._folder.note_running({})

    def _note_running(self) -> None:
        if self._noted != self._running.keys():
            self._folder.note_running(self._running)
            self._noted = set(self._running)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._error = self._error or error
            raise Cancelled from None

    def compiling(self, is_compiling: bool) -> None:
        with self._lock, self._listening():
            self._compiles += 1 if is_compiling else -1
            self._listener.compiling(self._compiles > 0)

    def started(self, batch: str, trials: list[str]) -> None:
        with self._lock:
            self._running[batch], self._waiting[batch] = trials, set(trials) - self._stored

    def load(self, runs: Sequence[str], key: str) -> dict[str, Saved]:
        if loaded := self._keeper.load(runs, key):
            with self._lock:
                self._saved.update(loaded)
        return loaded

    def save(self, states: Sequence[State]) -> float:
        """Gives the seconds that the listeners took."""
        self._keeper.save(states)
        began = time.monotonic()
        loops: dict[str, tuple[int, dict[str, Records]]] = {}
        with self._lock:
            for state in states:
                self._saved.add(state.run)
                passes, added = loops.get(state.key, (0, {}))
                if (trials := self._running.get(state.run)) is None:
                    added |= {state.run: state.records} if state.records else {}
                else:
                    lanes = checkpoints.by_lane(state).items()
                    added |= {trials[lane]: x for lane, x in lanes if lane < len(trials)}
                loops[state.key] = max(passes, state.done), added
            for key, (passes, added) in loops.items():
                self.has_saved(unquote(key), passes, added)
        return time.monotonic() - began

    def has_saved(self, loop: str, passes: int, added: dict[str, Records]) -> None:
        """Tell the listeners of a stored segment, with each trial's new records."""
        with self._lock:
            self._note_running()
            with self._listening():
                for trial, records in added.items():
                    for on_record in self._on_records:
                        on_record(trial, self._params(trial), loop, records)
                self._note_best(added)
                self._listener.passes(loop, passes)

    def _params(self, trial: str) -> dict[str, Any]:
        if not self._places:
            for item in self._work:
                self._places |= {item.group.ids[m]: (item.group, m) for m in item.members.tolist()}
        group, member = self._places[trial]
        return {name: plain(param.written) for name, param in group.trial(member).params.items()}

    def _note_best(self, added: dict[str, Records]) -> None:
        """By pruning's metric or the objective, if that is recorded, or else the first scalar."""
        prune, objective = self._config.settings.sweep.prune, self._config.settings.sweep.objective
        directions = {objective.output: objective.direction} if objective else {}
        if prune and prune.metric and prune.direction:
            directions = {prune.metric: prune.direction}
        name = None
        for trial, records in added.items():
            scalars = [n for n, x in records.items() if n != "pass" and _is_real_series(x)]
            if name := next((n for n in [*directions, *scalars] if n in scalars), None):
                self._latest[trial] = float(records[name][-1])
        if name and (finite := list(filter(math.isfinite, self._latest.values()))):
            self._listener.best(name, (max if directions.get(name) == "maximize" else min)(finite))

    def deliver(self, ended: list[Ended]) -> None:
        with self._lock:
            for item in ended:
                if item.status == "pruned" and "pruned" not in item.notes:
                    self.paused |= dict.fromkeys(item.trials, _lightened(item))
            final = [x for x in ended if x.status != "pruned" or "pruned" in x.notes]
            new = self._witness.vouched([x for x in final if not self._stored.issuperset(x.trials)])
            self._store(new)
            count = len(self._stored)
            self._stored.update(*(item.trials for item in new))
            self._clear_up(ended)
            with self._listening():
                self._on_ended(len(self._stored) - count)
                for item in new:  # With effects, an output's shape is not known any sooner.
                    if item.status == "completed" and not item.is_stacked:
                        check_objective(self._config, item.outputs)

    def _store(self, ended: list[Ended]) -> None:
        codec, secrets, rows = self._folder.store.codec, self._config.secrets, []
        for item in ended:
            try:
                outputs = redacted(item.outputs, secrets.redact_data)
                if item.is_stacked:
                    self._folder.save_completed(item.trials, outputs, self._run)
                    continue
                notes = plain({"run": self._run} | redacted(item.notes, secrets.redact))
                blobs = codec.encode(outputs, True), codec.encode(notes, True)
                rows += [Outcome(trial, item.status, *blobs) for trial in item.trials]
            except Unstorable as error:
                self._store([Ended.failed(item.trials, explain(error))])
        if rows:
            self._folder.save_outcomes(rows)

    def _clear_up(self, ended: list[Ended]) -> None:
        """Drop the checkpoints of no more use. A capped loop keeps its last, to train longer."""
        store, over = self._folder.store, []
        for batch, waiting in list(self._waiting.items()):
            waiting.difference_update(*(item.trials for item in ended))
            if not waiting:
                over += [] if self._running.pop(batch) == [batch] else [batch]
                del self._waiting[batch]
        if batches := self._saved.intersection(over):
            checkpoints.delete(store, batches)
        completed = (t for item in ended if item.status == "completed" for t in item.trials)
        if self._saved and (saved := self._saved.intersection(completed)):
            has_caps = any(saved_caps(g.built.compiled) for g, _ in self._work if g.built.compiled)
            (checkpoints.keep_latest if has_caps else checkpoints.forget)(store, saved)
        if self._noted - self._running.keys():
            self._note_running()

    def has_checkpoints(self, trial: str) -> None:
        """For a trial that writes to the store itself."""
        with self._lock:
            self._saved.add(trial)


def _is_real_series(column: Any) -> bool:
    return (
        isinstance(column, np.ndarray)
        and column.ndim == 1
        and column.size > 0
        and column.dtype.kind in "fiu"
    )


def _lightened(ended: Ended) -> Ended:
    """With only its small outputs, as copies that do not keep the whole batch in memory."""
    small = {
        name: jax.tree.map(lambda leaf: leaf.copy() if hasattr(leaf, "copy") else leaf, value)
        for name, value in ended.outputs.items()
        if sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(value)) <= INLINE_BYTES
    }
    return ended._replace(outputs=small)
