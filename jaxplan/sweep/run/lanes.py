"""Running jobs in this process: one batch for each spec, and a thread for each core."""

import math
import threading
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxplan.core.errors import StoreError
from jaxplan.core.lru import LRU
from jaxplan.core.threads.cores import BUDGET, overlap
from jaxplan.core.values import is_array
from jaxplan.lowering.batch import Batch, BatchResult, Lanes
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.store.segments import LaneCheckpoints
from jaxplan.sweep.results.ranking import unfinished_notes
from jaxplan.sweep.run import machine
from jaxplan.sweep.run.jobs import BatchSpec, DriverLink, Ended, Job
from jaxplan.sweep.trials.experiment import explain
from jaxplan.sweep.trials.function import named_outputs

_WORKERS_KEPT = 32
_WORTH_NARROWING = 0.75
"""If fewer lanes left more than this share of the memory in use, it is not theirs to give up."""


class Worker:
    """Runs the jobs of one spec. The first thread that needs a batch compiles it."""

    def __init__(self, spec: BatchSpec, graph: CompiledGraph) -> None:
        self._spec, self._graph = spec, graph
        self._widest = math.inf
        """It falls when the device runs out of memory."""
        self._batches: dict[tuple[int, bool], Batch | str] = {}
        """By its width, and whether it may pause: the batch, or why it cannot be compiled."""
        self._compiling = threading.Lock()

    def run(self, job: Job, link: DriverLink, cancel: threading.Event) -> None:
        """Deliver each of the job's trials to `link`, even if it fails."""
        with self._spec.mode.entered():
            self._run(job, range(len(job.trials)), link, cancel, set(job.stored))

    def _run(
        self, job: Job, rows: range, link: DriverLink, cancel: threading.Event, ended: set[str]
    ) -> None:
        trials = job.trials[rows.start : rows.stop]
        if ended and ended.issuperset(trials):
            return
        batch = self._batch(job, int(min(job.width, self._widest)), link)
        if isinstance(batch, Batch) and batch.has_callbacks and len(rows) < batch.lanes.size:
            batch = self._batch(job, len(rows), link)  # Padding would repeat a trial's callbacks.
        if isinstance(batch, str):
            return link.deliver([Ended.failed([t for t in trials if t not in ended], batch)])
        size = batch.lanes.size
        if len(rows) <= size:
            try:
                return _call(batch, job, rows, link, cancel, ended)
            except StoreError:
                raise
            except Exception as error:
                if "RESOURCE_EXHAUSTED" in str(error) and size > 1:  # XLA has no class for it.
                    self._widest = size = int(min(self._widest, size // 2))
                # Not a lane's own fault but, say, a callback's exception. Halve to find whose.
                elif not (size := len(rows) // 2):
                    return link.deliver([Ended.failed(trials, explain(error))])
        for start in range(0, len(rows), size):
            self._run(job, rows[start : start + size], link, cancel, ended)

    def _batch(self, job: Job, width: int, link: DriverLink) -> Batch | str:
        with self._compiling:
            if (key := (width, job.pause is not None)) not in self._batches:
                link.compiling(True)
                try:
                    self._batches[key] = self._compile(job, width)
                except Exception as error:
                    self._batches[key] = explain(error)
                link.compiling(False)
            return self._batches[key]

    def _compile(self, job: Job, width: int, before: float = math.inf) -> Batch:
        """Only XLA knows what the lanes need. If it is too much, compile again for fewer."""
        lanes = Lanes.stacked(self._graph, self._spec.shared, take(job, range(1), width))
        batch = Batch(lanes, True, job.pause is not None, keeps_records=self._spec.keeps_records)
        needed, room = batch.nbytes, machine.batch_bytes()
        if width > 1 and room < needed < _WORTH_NARROWING * before:
            return self._compile(job, max(1, width * room // needed), needed)
        return batch


def _call(
    batch: Batch, job: Job, rows: range, link: DriverLink, cancel: threading.Event, ended: set[str]
) -> None:
    """Run these rows of a job as one batch. Trials are added to `ended` as they are delivered."""
    trials, width = job.trials[rows.start : rows.stop], batch.lanes.size
    name = f"{job.name} {job.spec.key} {rows.start}:{rows.stop}/{width}"

    def deliver(result: BatchResult, lanes: Sequence[int], paused: Collection[int] = ()) -> None:
        new = [lane for lane in lanes if trials[lane] not in ended] if ended else lanes
        link.deliver(_ended(result, new, trials, paused))
        ended.update(map(trials.__getitem__, new))

    runs = [None if trial in ended else trial for trial in trials]
    checkpoints = LaneCheckpoints(
        link, runs, name, pause=job.pause, on_finished=deliver, cancel=cancel
    )
    link.started(name, trials)
    deliver(batch(take(job, rows, width), checkpoints), range(len(trials)), checkpoints.stopped)


def take(job: Job, rows: range, width: int) -> dict[str, Any]:
    """These lanes, padded with copies of the last."""
    padded = np.minimum(np.arange(rows.start, rows.start + width), rows[-1])
    return jax.tree.map(lambda leaf: leaf[padded] if is_array(leaf) else leaf, job.lanes)


def _ended(
    result: BatchResult, lanes: Sequence[int], trials: list[str], paused: Collection[int]
) -> list[Ended]:
    odd = {*result.errors, *result.capped, *paused}.intersection(lanes)
    ended = []
    for lane in sorted(odd):
        if lane in result.errors:
            ended.append(Ended.failed([trials[lane]], explain(result.errors[lane])))
        else:
            status = "pruned" if lane in paused else "completed"
            notes = unfinished_notes(result.capped.get(lane, ()))
            ended.append(Ended([trials[lane]], status, named_outputs(result.outputs(lane)), notes))
    if usual := [lane for lane in lanes if lane not in odd]:
        outputs = named_outputs(result.outputs(np.array(usual)))
        ended.append(Ended(list(map(trials.__getitem__, usual)), "completed", outputs, {}, True))
    return ended


class Threads:
    """The runner for this machine. `graphs` has the graph for each spec's key."""

    def __init__(self, graphs: Mapping[str, CompiledGraph]) -> None:
        self.accelerators = 0 if jax.default_backend() == "cpu" else jax.local_device_count()
        self.slots = 1 if self.accelerators else BUDGET.cores
        self._graphs = graphs
        self._workers: LRU[str, Worker] = LRU(_WORKERS_KEPT + self.slots)

    def run(self, jobs: Iterator[Job], link: DriverLink) -> Generator[None, None, None]:
        cancel = threading.Event()
        tasks = (partial(self._worker(job.spec).run, job, link, cancel) for job in jobs)
        return overlap(tasks, self.slots, cancel.set)

    def _worker(self, spec: BatchSpec) -> Worker:
        return self._workers.get_or_make(spec.key, partial(Worker, spec, self._graphs[spec.key]))
