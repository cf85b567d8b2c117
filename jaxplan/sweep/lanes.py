"""Running jobs in this process: one executable for each recipe, and a thread for each core."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxplan.core.errors import StoreError
from jaxplan.core.values import is_array
from jaxplan.program import Batch, BatchResult, Program
from jaxplan.sweep import machine
from jaxplan.sweep.experiment import explain
from jaxplan.sweep.jobs import Finished, Job, Lane, Recipe

_GRACE = 2.0
"""Seconds that running jobs get to save their state, when a sweep is interrupted."""
_WORKERS_KEPT = 32


class Worker:
    """One recipe's executable, compiled by the first thread that needs it."""

    def __init__(self, recipe: Recipe, program: Program) -> None:
        self._recipe, self._program, self._width = recipe, program, recipe.width
        self._batch: Any = None
        self._error: str | None = None
        self._compiling = threading.Lock()

    def run(self, job: Job) -> list[Lane]:
        """A lane for each of the job's trials. A trial that fails is a lane too."""
        rows = list(range(len(job.trials)))
        with jax.enable_x64(self._recipe.precision == "float64"):  # Each thread has its own.
            with self._compiling:
                if self._batch is None and self._error is None:
                    try:
                        self._batch = self._compile(job)
                    except Exception as error:
                        self._error = explain(error)
            if self._error is not None:
                return [Lane.failed(trial, self._error) for trial in job.trials]
            starts = range(0, len(rows), self._width)
            return [lane for at in starts for lane in self._run(job, rows[at : at + self._width])]

    def _compile(self, job: Job) -> Any:
        """Only XLA knows what a lane needs. If it is too much, compile again for fewer."""
        room, before = machine.batch_bytes(), float("inf")
        while True:
            batch = Batch(self._program, self._recipe.shared, self._take(job, [0]))
            memory = batch._compiled.memory_analysis()
            needed = memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else 0
            if needed <= room or self._width == 1 or needed > 0.75 * before:
                return batch
            self._width, before = (
                max(1, min(self._width * room // needed, self._width // 2)),
                needed,
            )

    def _call(self, lanes: dict[str, Any], trials: list[str]) -> list[Lane]:
        return unstack(self._batch(lanes), trials)

    def _take(self, job: Job, rows: list[int]) -> dict[str, Any]:
        """These lanes, padded with copies of the last."""
        padded = np.array(rows + rows[-1:] * (self._width - len(rows)))
        return jax.tree.map(lambda leaf: leaf[padded] if is_array(leaf) else leaf, job.lanes)

    def _run(self, job: Job, rows: list[int]) -> list[Lane]:
        try:
            return self._call(self._take(job, rows), [job.trials[row] for row in rows])
        except StoreError:
            raise
        except Exception as error:
            # Not a lane's own fault but, say, a callback's exception. Halve to find whose it is.
            if half := len(rows) // 2:
                return self._run(job, rows[:half]) + self._run(job, rows[half:])
            return [Lane.failed(job.trials[rows[0]], explain(error))]


def unstack(result: BatchResult, trials: list[str]) -> list[Lane]:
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
        self, programs: Mapping[str, Program], worker: Callable[[Recipe, Program], Worker] = Worker
    ) -> None:
        self.accelerators = 0 if jax.default_backend() == "cpu" else jax.local_device_count()
        self.slots = 1 if self.accelerators else machine.cores()
        self._programs, self._new_worker = programs, worker
        self._workers: dict[str, Worker] = {}

    def run(self, jobs: Iterator[Job], stop: Callable[[], None] | None = None) -> Finished:
        tasks = (partial(self._worker(job.recipe).run, job) for job in jobs)
        return overlap(tasks, self.slots, stop)

    def _worker(self, recipe: Recipe) -> Worker:
        key, workers = recipe.key, self._workers
        workers[key] = workers.pop(key, None) or self._new_worker(recipe, self._programs[key])
        if len(workers) > _WORKERS_KEPT + self.slots:
            del workers[next(iter(workers))]
        return workers[key]


def overlap(
    tasks: Iterator[Callable[[], list[Lane]]], threads: int, stop: Callable[[], None] | None
) -> Finished:
    """The tasks' results as they finish. `stop` tells those that are running to end."""
    pool = ThreadPoolExecutor(threads, "jaxplan-sweep")
    running: set[Future[list[Lane]]] = set()
    try:
        while True:
            # Making a task may take a trace, so what has finished is handed over first.
            while len(running) < 2 * threads and not any(map(Future.done, running)):
                if (task := next(tasks, None)) is None:
                    break
                running.add(pool.submit(task))
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in sorted(done, key=lambda future: future.exception() is not None):
                yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        if stop and (running := {future for future in running if not future.done()}):
            stop()
            wait(running, _GRACE)
