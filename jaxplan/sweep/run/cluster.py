"""Spreading a sweep's jobs over a Ray cluster, with one worker process on each machine."""

import logging
import pickle
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from jaxplan.cluster.address import joined
from jaxplan.cluster.machines import Machine, gist, is_lost, machines, spawn
from jaxplan.cluster.pickling import unpack
from jaxplan.core.errors import ConfigError, ExecutionError
from jaxplan.shell.remote_call import free_gpus
from jaxplan.sweep.run.cluster_files import Files, Upload
from jaxplan.sweep.run.cluster_worker import SweepActor
from jaxplan.sweep.run.jobs import Finished, Job, Lane, Runner

ATTEMPTS = 3
"""How many workers may die under one job, which runs alone the last time; or fail to start."""
_SPECS_KEPT = 32
_START_SECONDS = 30.0
"""How long the first job waits for every worker, so that the work is spread from the start."""
_POLL_SECONDS = 1.0
_CLOSE_SECONDS = 2.0
_log = logging.getLogger("jaxplan")


@contextmanager
def connect(address: str) -> Iterator[Runner]:
    with joined(address), closing(Cluster()) as cluster:
        yield cluster


class _Task(NamedTuple):
    job: Job
    losses: int = 0

    @property
    def is_suspect(self) -> bool:
        return self.losses == ATTEMPTS - 1


class _WorkerHandle:
    """A machine's worker, what it has been sent, and what it is doing."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.slots = machine, _slots(machine)
        self.actor = spawn(SweepActor, machine, self.slots, machine.cpus)
        self.starting: Any = self.actor.ready.remote()
        self.tasks: dict[Any, _Task] = {}
        self._paths: dict[Path, list[Any]] = {}
        self._specs: dict[str, Any] = {}

    def has_room(self, task: _Task) -> bool:
        if self.starting or any(other.is_suspect for other in self.tasks.values()):
            return False
        return len(self.tasks) < (1 if task.is_suspect else 2 * self.slots)

    def submit(self, task: _Task, upload: Upload, files: Files) -> None:
        """A call waits for the calls whose results it takes, so nothing here has to."""
        key, actor, specs = upload.spec.key, self.actor, self._specs
        if (arrival := specs.pop(key, None)) is None:
            for path in upload.paths:
                if path not in self._paths:
                    self._paths[path] = [actor.write.remote(path, *b) for b in files.blocks(path)]
            busy = {other.job.spec.key for other in self.tasks.values()}
            idle = [old for old in specs if old not in busy][:-_SPECS_KEPT]
            # Were a recipe sent again at once, it might overtake the order to forget it.
            after = [ref for path in upload.paths for ref in self._paths[path]]
            after += [*specs.values()]
            for old in idle:
                del specs[old]
            arrival = actor.keep.remote(pickle.dumps(upload.spec), idle, *after)
        specs[key] = arrival
        lanes = pickle.dumps(task.job.lanes)
        self.tasks[actor.run.remote(key, task.job.trials, lanes, arrival)] = task


class Cluster:
    """Machines may come and go. A job's lanes count only if its call returns, and then once."""

    def __init__(self) -> None:
        self._handles: dict[str, _WorkerHandle] = {}
        self._false_starts: Counter[str] = Counter()
        self._last_loss = "none of its nodes has a CPU or a GPU"
        self._next_census = 0.0
        self._files = Files()
        self._uploads: dict[str, Upload] = {}
        if not (usable := self._usable()):
            raise ConfigError(f"the Ray cluster cannot run trials: {self._last_loss}.", "Add one.")
        self.slots = sum(map(_slots, usable))
        self.accelerators = min(machine.gpus for machine in usable)

    def run(self, jobs: Iterator[Job]) -> Finished:
        waiting: deque[_Task] = deque()
        try:
            while True:
                self._assign(waiting, jobs)
                if not waiting and not any(handle.tasks for handle in self._handles.values()):
                    return
                yield from self._collect(waiting)
        finally:
            for handle in self._handles.values():
                handle.tasks.clear()

    def close(self) -> None:
        handles = list(self._handles.values())
        try:
            closed = [handle.actor.close.remote() for handle in handles]
            ray.wait(closed, num_returns=len(closed), timeout=_CLOSE_SECONDS)
        finally:
            for handle in handles:
                ray.kill(handle.actor)

    def _usable(self) -> list[Machine]:
        """Those with GPUs, if there are any: a job's width suits one kind of machine."""
        alive = [machine for machine in machines() if self._false_starts[machine.id] < ATTEMPTS]
        return [m for m in alive if m.gpus] or [m for m in alive if m.cpus]

    def _assign(self, waiting: deque[_Task], jobs: Iterator[Job]) -> None:
        """Until there is no room, or no job, or a result to hand over: making a job may be slow."""
        while True:
            if not waiting:
                if (job := next(jobs, None)) is None:
                    return
                if job.spec.key not in self._uploads:
                    self._uploads[job.spec.key] = self._files.upload(job.spec)
                waiting.append(_Task(job))
            if not self._handles:
                starting = self._recruit()
                if not ray.wait(starting, num_returns=len(starting), timeout=_START_SECONDS)[0]:
                    _log.warning(
                        "No worker has started yet. Each waits for its node's GPUs, if any."
                    )
            if not (
                free := [handle for handle in self._handles.values() if handle.has_room(waiting[0])]
            ):
                return
            handle, task = min(free, key=lambda s: len(s.tasks) / s.slots), waiting.popleft()
            handle.submit(task, self._uploads[task.job.spec.key], self._files)
            if ray.wait(list(handle.tasks), timeout=0)[0]:
                return

    def _recruit(self) -> list[Any]:
        """Start a worker on each machine that has none."""
        free_gpus()  # Or an idle worker of `g.remote` would keep a sweep's from starting.
        new = {m.id: _WorkerHandle(m) for m in self._usable() if m.id not in self._handles}
        self._handles |= new
        if not self._handles:
            raise ExecutionError(
                f"no node of the Ray cluster is left to run trials: {self._last_loss}.",
                "Each needs jaxplan. Finished trials are stored; run the command again to resume.",
            )
        return [handle.starting for handle in new.values()]

    def _collect(self, waiting: deque[_Task]) -> Iterator[list[Lane]]:
        if waiting and time.monotonic() > self._next_census:
            self._next_census = time.monotonic() + _POLL_SECONDS
            self._recruit()
        calls = {ref: s for s in self._handles.values() for ref in s.tasks or [s.starting] if ref}
        ray.wait(list(calls), timeout=_POLL_SECONDS)
        lost: dict[_WorkerHandle, RayError] = {}
        for ref in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
            handle = calls[ref]
            try:
                answer = ray.get(ref)
            except RayError as error:
                lost[handle] = error
                continue
            handle.starting = None
            if handle.tasks.pop(ref, None):
                yield unpack(answer)[0]
        for handle, cause in lost.items():
            yield from self._lose(handle, cause, waiting)

    def _lose(
        self, handle: _WorkerHandle, error: RayError, waiting: deque[_Task]
    ) -> Iterator[list[Lane]]:
        problem = f"the worker on Ray node {handle.machine}"
        if not (handle.starting or is_lost(error)):
            fix = "Check that node's temporary folder, and its versions of Python and jaxplan."
            raise ExecutionError(f"{problem} failed: {gist(error)}.", fix) from error
        del self._handles[handle.machine.id]
        ray.kill(handle.actor)
        self._last_loss = (
            f"{problem} {'cannot start' if handle.starting else 'died'}: {gist(error)}"
        )
        self._false_starts[handle.machine.id] += bool(handle.starting)
        if not handle.starting or self._false_starts[handle.machine.id] == ATTEMPTS:
            _log.warning("%s. The sweep goes on without it.", self._last_loss)
        for task in handle.tasks.values():
            if task.is_suspect:
                fix = "To find the trial that kills it, run again with sweep.lanes=1."
                text = f"{ATTEMPTS} workers died under this trial's batch. {fix}\n  {gist(error)}"
                yield [Lane.failed(trial, text) for trial in task.job.trials]
            else:
                waiting.append(_Task(task.job, task.losses + 1))


def _slots(machine: Machine) -> int:
    """One job takes all of a machine's GPUs."""
    return 1 if machine.gpus else machine.cpus
