"""Running jobs in this process: one batch for each spec, and a thread for each core."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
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
from jaxplan.sweep.run import machine
from jaxplan.sweep.run.jobs import BatchSpec, Finished, Job, Lane
from jaxplan.sweep.trials.experiment import explain

_WORKERS_KEPT = 32
_WORTH_NARROWING = 0.75
"""If fewer lanes left more than this share of the memory in use, it is not theirs to give up."""


class Worker:
    """Runs the jobs of one spec. The first thread that needs its batch compiles it."""

    def __init__(self, spec: BatchSpec, graph: CompiledGraph) -> None:
        self._spec, self._graph, self._width = spec, graph, spec.width
        self._batches: dict[int, Batch | str] = {}
        """By the width that was asked for: the batch, or why it cannot be compiled."""
        self._compiling = threading.Lock()

    def run(self, job: Job) -> list[Lane]:
        """A lane for each of the job's trials. A trial that fails is a lane too."""
        with self._spec.mode.entered():
            return self._run(job, list(range(len(job.trials))))

    def _run(self, job: Job, rows: list[int]) -> list[Lane]:
        trials = [job.trials[row] for row in rows]
        batch = self._batch(job, self._width)
        if isinstance(batch, Batch) and batch.has_callbacks and len(rows) < batch.lanes.size:
            batch = self._batch(job, len(rows))  # Padding would repeat a trial's callbacks.
        if isinstance(batch, str):
            return [Lane.failed(trial, batch) for trial in trials]
        size = batch.lanes.size
        if len(rows) <= size:
            try:
                return self._call(batch, take(job, rows, size), trials)
            except StoreError:
                raise
            except Exception as error:
                if "RESOURCE_EXHAUSTED" in str(error) and size > 1:  # XLA has no class for it.
                    self._width = size = min(self._width, size // 2)
                # Not a lane's own fault but, say, a callback's exception. Halve to find whose.
                elif not (size := len(rows) // 2):
                    return [Lane.failed(trials[0], explain(error))]
        starts = range(0, len(rows), size)
        return [lane for start in starts for lane in self._run(job, rows[start : start + size])]

    def _batch(self, job: Job, width: int) -> Batch | str:
        with self._compiling:
            if width not in self._batches:
                try:
                    self._batches[width] = self._compile(job, width)
                except Exception as error:
                    self._batches[width] = explain(error)
            return self._batches[width]

    def _lanes(self, job: Job, width: int) -> Lanes:
        return Lanes.stacked(self._graph, self._spec.shared, take(job, [0], width))

    def _compile(self, job: Job, width: int, before: float = math.inf) -> Batch:
        """Only XLA knows what the lanes need. If it is too much, compile again for fewer."""
        batch = Batch(self._lanes(job, width))
        needed, room = batch.nbytes, machine.batch_bytes()
        if width > 1 and room < needed < _WORTH_NARROWING * before:
            return Worker._compile(self, job, max(1, width * room // needed), needed)
        return batch

    def _call(self, batch: Batch, rows: dict[str, Any], trials: list[str]) -> list[Lane]:
        return unstack(batch(rows), trials)


def take(job: Job, rows: list[int], width: int) -> dict[str, Any]:
    """These lanes, padded with copies of the last."""
    padded = np.array(rows + rows[-1:] * (width - len(rows)))
    return jax.tree.map(lambda leaf: leaf[padded] if is_array(leaf) else leaf, job.lanes)


def unstack(result: BatchResult, trials: list[str]) -> list[Lane]:
    return [
        Lane.failed(trial, explain(result.errors[lane]))
        if lane in result.errors
        else Lane.completed(trial, result.outputs(lane), result.capped.get(lane))
        for lane, trial in enumerate(trials)
    ]


class Threads:
    """The runner for this machine. `programs` has the graph for each spec's key."""

    def __init__(
        self,
        graphs: Mapping[str, CompiledGraph],
        worker: Callable[[BatchSpec, CompiledGraph], Worker] = Worker,
    ) -> None:
        self.accelerators = 0 if jax.default_backend() == "cpu" else jax.local_device_count()
        self.slots = 1 if self.accelerators else BUDGET.cores
        self._graphs, self._new_worker = graphs, worker
        self._workers: LRU[str, Worker] = LRU(_WORKERS_KEPT + self.slots)

    def run(self, jobs: Iterator[Job], stop: Callable[[], None] | None = None) -> Finished:
        tasks = (partial(self._worker(job.spec).run, job) for job in jobs)
        return overlap(tasks, self.slots, stop)

    def _worker(self, spec: BatchSpec) -> Worker:
        make = partial(self._new_worker, spec, self._graphs[spec.key])
        return self._workers.get_or_make(spec.key, make)
