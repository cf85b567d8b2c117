"""Trials that write to the store as they go: those with effects, and those with saved loops."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from jaxplan.core.errors import StoreError
from jaxplan.core.host import to_host
from jaxplan.core.threads.cores import BUDGET, overlap
from jaxplan.lowering.batch import Batch
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.shell import run as shell
from jaxplan.shell.context import Event
from jaxplan.store import Store
from jaxplan.store.cache import recomputed, watched_files
from jaxplan.store.checkpoints import State, StoreKeeper
from jaxplan.store.segments import LaneCheckpoints
from jaxplan.store.values.codec import Unstorable
from jaxplan.sweep.config.schema import Settings
from jaxplan.sweep.results.ranking import unfinished_notes
from jaxplan.sweep.run.jobs import BatchSpec, Finished, Job, Lane, jax_settings
from jaxplan.sweep.run.lanes import Threads, Worker, unstack
from jaxplan.sweep.trials.experiment import explain
from jaxplan.sweep.trials.groups import BoundTrial, Work

_ALWAYS_FITS = 8
"""So few saved lanes are not worth the compile that it takes to measure them."""


class Pause(NamedTuple):
    """Trials stop, with the status "pruned", once this loop has saved this many passes."""

    loop: str
    passes: int


class Durable:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        graphs: Mapping[str, CompiledGraph],
        on_passes: Callable[[str, int], None],
        rerun: bool = False,
    ) -> None:
        self._recomputed: set[str] | None = set() if rerun else None
        self.store, self._settings, self._on_passes = store, settings, on_passes
        self._mode = jax_settings(settings)
        self.threads = Threads(graphs, partial(_SavedWorker, self))
        self.pause: Pause | None = None
        self.cancel = threading.Event()
        self._cancels: set[threading.Event] = set()

    def run_saved(self, jobs: Iterator[Job]) -> Finished:
        return self.threads.run(jobs, self._stop)

    def run_effects(self, work: Iterable[Work]) -> Finished:
        """Each trial by itself, with its id as the run's in the journal."""
        tasks = (
            partial(self._run, group.built.compiled, member)
            for group, members in work
            for member in members
        )
        cores = BUDGET.cores
        return overlap(tasks, min(cores, self._settings.sweep.lanes or cores), self._stop)

    def pauses_after(self, loop: str, passes: int) -> bool:
        self._on_passes(loop, passes)
        return bool(self.pause and self.pause.loop == loop and passes >= self.pause.passes)

    def _stop(self) -> None:
        for event in (self.cancel, *self._cancels.copy()):
            event.set()

    def _run(self, compiled: Any, member: BoundTrial) -> list[Lane]:
        trial, cancel = member.trial, threading.Event()

        def watch(event: Event) -> None:
            passes = event.data.get("passes") if event.kind == "progress" else None
            is_last = passes == event.data.get("total")
            if passes and self.pauses_after(event.node, passes) and not is_last:
                cancel.set()

        self._cancels.add(cancel)
        files = watched_files.set(tuple(d for p in trial.params.values() for _, d in p.paths))
        fresh = recomputed.set(self._recomputed)
        try:
            with self._mode.entered():
                # Any change of code is allowed, because the trial's id covers the code.
                options = shell.Options(self.store, trial.id, None, watch, None, True)
                run = shell.run(compiled, compiled.bind(member.bindings), options, cancel)
        except (Exception, SystemExit) as error:
            if isinstance(error, StoreError) and not isinstance(error, Unstorable):
                raise
            return [Lane.failed(trial.id, explain(error))]
        finally:
            watched_files.reset(files)
            recomputed.reset(fresh)
            self._cancels.discard(cancel)
        if run.status == "completed":
            return [Lane.completed(trial.id, to_host(run.outputs), run.capped)]
        if run.status == "suspended":
            return [Lane(trial.id, "suspended", {}, {"pending": list(map(list, run.pending))})]
        # After an interrupt, nobody is listening.
        return [Lane(trial.id, "pruned", {}, unfinished_notes(run.capped))]


class _WatchedKeeper(StoreKeeper):
    def __init__(self, durable: Durable) -> None:
        super().__init__(durable.store)
        self._durable = durable

    def save(self, states: Sequence[State]) -> None:
        super().save(states)
        self._durable.pauses_after(unquote(states[0].key), max(state.done for state in states))


class _SavedWorker(Worker):
    def __init__(self, durable: Durable, spec: BatchSpec, compiled: CompiledGraph) -> None:
        super().__init__(spec, compiled)
        self._durable = durable

    def _compile(self, job: Job, width: int, before: float = math.inf) -> Batch:
        if width > _ALWAYS_FITS:  # Segments need about as much memory as the whole program.
            width = super()._compile(job, width).lanes.size
        stoppable = self._durable.pause is not None
        return Batch(self._lanes(job, width), checkpointed=True, stoppable=stoppable)

    def _call(self, batch: Batch, rows: dict[str, Any], trials: list[str]) -> list[Lane]:
        durable = self._durable

        keeper = _WatchedKeeper(durable)
        checkpoints = LaneCheckpoints(
            keeper, trials, f"batch of {trials[0]}", pause=durable.pause, cancel=durable.cancel
        )
        return [
            lane._replace(status="pruned") if row in checkpoints.stopped else lane
            for row, lane in enumerate(unstack(batch(rows, checkpoints), trials))
        ]
