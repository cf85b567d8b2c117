"""Trials that write to the store as they go: those with effects, and those with saved loops."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from jaxplan.core.errors import StoreError
from jaxplan.core.host import to_host
from jaxplan.core.threads.cores import BUDGET, overlap
from jaxplan.program import Program
from jaxplan.shell.context import Event
from jaxplan.shell.lanes import SavedBatch, Segment
from jaxplan.shell.steps.effects import recomputed, watched_files
from jaxplan.store import Store
from jaxplan.store.values.codec import Unstorable
from jaxplan.sweep.config.schema import Settings
from jaxplan.sweep.results.ranking import unfinished_notes
from jaxplan.sweep.run.jobs import BatchSpec, Finished, Job, Lane, jax_settings
from jaxplan.sweep.run.lanes import Executable, Threads, Worker, take, unstack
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
        programs: Mapping[str, Program],
        on_passes: Callable[[str, int], None],
        rerun: bool = False,
    ) -> None:
        self._recomputed: set[str] | None = set() if rerun else None
        self.store, self._settings, self._on_passes = store, settings, on_passes
        self._mode = jax_settings(settings)
        self.threads = Threads(programs, partial(_SavedWorker, self))
        self.pause: Pause | None = None
        self.cancel = threading.Event()
        self._cancels: set[threading.Event] = set()

    def run_saved(self, jobs: Iterator[Job]) -> Finished:
        return self.threads.run(jobs, self._stop)

    def run_effects(self, work: Iterable[Work]) -> Finished:
        """Each trial by itself, with its id as the run's in the journal."""
        tasks = (
            partial(self._run, group.built.program, member)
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

    def _run(self, program: Any, member: BoundTrial) -> list[Lane]:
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
                run = program.run(
                    member.bindings,
                    store=self.store,
                    run_id=trial.id,
                    allow_code_change=True,  # The id covers the code.
                    cancel=cancel,
                    on_event=watch,
                )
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


class _SavedWorker(Worker):
    def __init__(self, durable: Durable, spec: BatchSpec, program: Program) -> None:
        super().__init__(spec, program)
        self._durable = durable

    def _compile(self, job: Job, width: int) -> Executable:
        durable = self._durable
        if width > _ALWAYS_FITS:  # Segments need about as much memory as the whole program.
            width = self._fitted(job, width).width
        example, stoppable = take(job, [0], width), durable.pause is not None
        batch = SavedBatch(self._program._script, self._spec.shared, example, stoppable)

        def on_segment(segment: Segment) -> list[int]:
            return segment.running if durable.pauses_after(segment.loop, segment.passes) else []

        def run(lanes: dict[str, Any], trials: list[str]) -> list[Lane]:
            ids = [*trials, *[None] * (width - len(trials))]
            result = batch(lanes, durable.store, ids, on_segment, durable.cancel)
            return [
                lane._replace(status="pruned") if row in result.stopped else lane
                for row, lane in enumerate(unstack(result, trials))
            ]

        return Executable(width, run)
