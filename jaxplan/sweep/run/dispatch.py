"""Where each group's trials run: on a runner's lanes, or one by one beside the store."""

import logging
import threading
from collections.abc import Generator
from contextlib import closing
from functools import partial
from urllib.parse import unquote

from jaxplan.core.errors import StoreError
from jaxplan.core.host import to_host
from jaxplan.core.threads.cancelling import Cancelled
from jaxplan.core.threads.cores import BUDGET, overlap
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.lowering.region import saved_loops
from jaxplan.shell import run as shell
from jaxplan.shell.context import Event
from jaxplan.store import Store
from jaxplan.store.cache import recomputed, watched_files
from jaxplan.store.values.codec import Unstorable
from jaxplan.store.values.masked import VariableChanged
from jaxplan.sweep.config.schema import Settings
from jaxplan.sweep.results.ranking import unfinished_notes
from jaxplan.sweep.run.batches import Batcher
from jaxplan.sweep.run.jobs import Ended, Pause, Runner, jax_settings
from jaxplan.sweep.run.lanes import Threads
from jaxplan.sweep.run.recorder import Recorder
from jaxplan.sweep.trials.experiment import explain
from jaxplan.sweep.trials.groups import Group, Work


class Dispatcher:
    """`cluster` runs the batches, if there is one. Only this process writes the store."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        batcher: Batcher,
        cluster: Runner | None,
        rerun: bool,
    ) -> None:
        self._settings, self._store, self._batcher = settings, store, batcher
        self._mode, self._runner = jax_settings(settings), cluster or Threads(batcher.graphs)
        self._recomputed: set[str] | None = set() if rerun else None
        self._said: set[str] = set()
        self._is_stopping = False
        self._cancels: set[threading.Event] = set()

    def run(self, work: list[Work], recorder: Recorder, pause: Pause | None = None) -> None:
        pure, effectful = [], []
        for item in work:
            built = item.group.built
            if built.compiled is None:
                recorder.deliver([Ended.failed(item.ids, built.error or "")])
            elif built.compiled.is_pure:
                self._warn_of_unsaved(built.compiled)
                pure.append(item)
            else:
                effectful.append(item)
        if pure:
            _follow(
                self._runner.run(self._batcher.jobs(pure, self._runner, pause), recorder), recorder
            )
        tasks = (
            partial(self._run_alone, group, member, recorder, pause)
            for group, members in effectful
            for member in members.tolist()
        )
        threads = min(BUDGET.cores, self._settings.sweep.lanes or BUDGET.cores)
        _follow(overlap(tasks, threads, self._stop), recorder)

    def _warn_of_unsaved(self, compiled: CompiledGraph) -> None:
        for loop, why in saved_loops(compiled.definition.body.nodes)[1].items():
            if loop not in self._said:
                self._said.add(loop)
                logging.getLogger("jaxplan").warning(why)

    def _stop(self) -> None:
        self._is_stopping = True
        for event in self._cancels.copy():
            event.set()

    def _run_alone(
        self, group: Group, member: int, recorder: Recorder, pause: Pause | None
    ) -> None:
        """A trial with effects. Its id is the run's in the journal."""
        id, compiled, cancel = group.ids[member], group.built.compiled, threading.Event()
        assert compiled is not None

        def watch(event: Event) -> None:
            if event.kind == "progress" and (passes := event.data["passes"]):
                records = event.data.get("records")
                recorder.has_saved(unquote(event.path), passes, {id: records} if records else {})
                is_due = pause and pause.loop == event.node and passes >= pause.passes
                if is_due and passes != event.data["total"]:
                    cancel.set()

        self._cancels.add(cancel)
        paths = (param.paths for param in group.trial(member).params.values())
        files = watched_files.set(tuple(digest for own in paths for _, digest in own))
        fresh = recomputed.set(self._recomputed)
        recorder.started(id, [id])
        recorder.has_checkpoints(id)
        try:
            with self._mode.entered():
                # Any change of code is allowed, because the trial's id covers the code.
                options = shell.Options(self._store, id, None, watch, None, True, saves_itself=True)
                run = shell.run(compiled, compiled.bind(group.bindings(member)), options, cancel)
        except (Exception, SystemExit) as error:
            if isinstance(error, StoreError) and not isinstance(
                error, Unstorable | VariableChanged
            ):
                raise
            return recorder.deliver([Ended.failed([id], explain(error))])
        finally:
            watched_files.reset(files)
            recomputed.reset(fresh)
            self._cancels.discard(cancel)
        notes = unfinished_notes(run.capped)
        if run.status == "completed":
            outputs = {name: to_host(value) for name, value in (run.outputs or {}).items()}
            recorder.deliver([Ended([id], "completed", outputs, notes)])
        elif run.status == "suspended":
            recorder.deliver(
                [Ended([id], "suspended", {}, {"pending": list(map(list, run.pending))})]
            )
        elif cancel.is_set() and not self._is_stopping:
            recorder.deliver([Ended([id], "pruned", {}, notes)])
        else:
            raise Cancelled


def _follow(ticks: Generator[None, None, None], recorder: Recorder) -> None:
    """Wait for running jobs. If a listener has cancelled one, raise what the listener raised."""
    try:
        with closing(ticks):
            for _ in ticks:
                recorder.tick()
    except Cancelled:
        recorder.tick()
        raise KeyboardInterrupt from None
    recorder.tick()
