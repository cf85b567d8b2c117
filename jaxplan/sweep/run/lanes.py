"""Running jobs in this process: one executable for each recipe, and a thread for each core."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.core.errors import StoreError
from jaxplan.core.threads.cores import BUDGET, overlap
from jaxplan.core.values import is_array
from jaxplan.program import Program
from jaxplan.shell.lanes import SavedResult
from jaxplan.sweep.run import machine
from jaxplan.sweep.run.executable import Batch, BatchResult, has_callbacks
from jaxplan.sweep.run.jobs import BatchSpec, Finished, Job, Lane
from jaxplan.sweep.trials.experiment import explain

_WORKERS_KEPT = 32


class Executable(NamedTuple):
    width: int
    run: Callable[[dict[str, Any], list[str]], list[Lane]]
    """Takes `width` lanes, and the ids of those that are not padding."""


class Worker:
    """One recipe's executable, compiled by the first thread that needs it."""

    def __init__(self, spec: BatchSpec, program: Program) -> None:
        self._spec, self._program, self._width = spec, program, spec.width
        self._compiled: Executable | str | None = None
        self._unpadded: dict[int, Executable] = {}
        self._compiling = threading.Lock()

    def run(self, job: Job) -> list[Lane]:
        """A lane for each of the job's trials. A trial that fails is a lane too."""
        with self._spec.mode.entered():
            return self._run(job, list(range(len(job.trials))))

    def _run(self, job: Job, rows: list[int]) -> list[Lane]:
        trials = [job.trials[row] for row in rows]
        if isinstance(compiled := self._executable(job), str):
            return [Lane.failed(trial, compiled) for trial in trials]
        size = compiled.width
        if len(rows) <= size:
            try:
                if len(rows) < size and has_callbacks(self._program, self._spec.shared, job.lanes):
                    compiled = self._without_padding(job, len(rows))
                return compiled.run(take(job, rows, compiled.width), trials)
            except StoreError:
                raise
            except Exception as error:
                if "RESOURCE_EXHAUSTED" in str(error) and size > 1:
                    self._width = size = min(self._width, size // 2)
                # Not a lane's own fault but, say, a callback's exception. Halve to find whose.
                elif not (size := len(rows) // 2):
                    return [Lane.failed(trials[0], explain(error))]
        starts = range(0, len(rows), size)
        return [lane for start in starts for lane in self._run(job, rows[start : start + size])]

    def _executable(self, job: Job) -> Executable | str:
        """Or why there is none."""
        with self._compiling:
            if self._compiled is None or getattr(self._compiled, "width", 0) > self._width:
                try:
                    self._compiled = self._compile(job, self._width)
                except Exception as error:
                    self._compiled = explain(error)
            return self._compiled

    def _without_padding(self, job: Job, width: int) -> Executable:
        """Padding is a copy of a trial, and would repeat its callbacks."""
        with self._compiling:
            if width not in self._unpadded:
                self._unpadded[width] = self._compile(job, width)
            return self._unpadded[width]

    def _compile(self, job: Job, width: int) -> Executable:
        return self._fitted(job, width)

    def _fitted(self, job: Job, width: int, before: float = math.inf) -> Executable:
        """Only XLA knows what the lanes need. If it is too much, compile again for fewer."""
        batch = Batch(self._program, self._spec.shared, take(job, [0], width))
        needed, room = batch.nbytes, machine.batch_bytes()
        if width > 1 and room < needed < 0.75 * before:
            return self._fitted(job, max(1, width * room // needed), needed)
        return Executable(width, lambda lanes, trials: unstack(batch(lanes), trials))


def take(job: Job, rows: list[int], width: int) -> dict[str, Any]:
    """These lanes, padded with copies of the last."""
    padded = np.array(rows + rows[-1:] * (width - len(rows)))
    return jax.tree.map(lambda leaf: leaf[padded] if is_array(leaf) else leaf, job.lanes)


def unstack(result: BatchResult | SavedResult, trials: list[str]) -> list[Lane]:
    leaves, treedef = jax.tree.flatten(list(result.outputs.values()))
    stacked = [is_array(leaf) for leaf in leaves]
    lanes = []
    for lane, trial in enumerate(trials):
        if lane in result.errors:
            lanes.append(Lane.failed(trial, explain(result.errors[lane])))
            continue
        row = [x[lane, ...] if is_data else x for x, is_data in zip(leaves, stacked, strict=True)]
        outputs = dict(zip(result.outputs, jax.tree.unflatten(treedef, row), strict=True))
        lanes.append(Lane.completed(trial, outputs, result.capped.get(lane)))
    return lanes


class Threads:
    """The runner for this machine. `programs` has the program for each recipe's key."""

    def __init__(
        self,
        programs: Mapping[str, Program],
        worker: Callable[[BatchSpec, Program], Worker] = Worker,
    ) -> None:
        self.accelerators = 0 if jax.default_backend() == "cpu" else jax.local_device_count()
        self.slots = 1 if self.accelerators else BUDGET.cores
        self._programs, self._new_worker = programs, worker
        self._workers: dict[str, Worker] = {}

    def run(self, jobs: Iterator[Job], stop: Callable[[], None] | None = None) -> Finished:
        tasks = (partial(self._worker(job.spec).run, job) for job in jobs)
        return overlap(tasks, self.slots, stop)

    def _worker(self, spec: BatchSpec) -> Worker:
        key, workers = spec.key, self._workers
        is_new = key not in workers
        workers[key] = self._new_worker(spec, self._programs[key]) if is_new else workers.pop(key)
        if len(workers) > _WORKERS_KEPT + self.slots:
            del workers[next(iter(workers))]
        return workers[key]
