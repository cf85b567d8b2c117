"""Spreading a sweep's jobs over the workers of a Ray cluster, which build each graph again."""

import importlib
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent import futures
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import jax

from jaxplan.cluster import pool
from jaxplan.cluster.actor import Host
from jaxplan.cluster.files import FileCopy, Files, Upload
from jaxplan.cluster.machines import Machine, gist, joined
from jaxplan.cluster.pool import ATTEMPTS, Call, Lost, WorkerHandle
from jaxplan.core.errors import ConfigError, ExecutionError
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.sweep.run.jobs import BatchSpec, Finished, Job, Lane, Runner
from jaxplan.sweep.run.lanes import Worker
from jaxplan.sweep.trials.experiment import explain, imported
from jaxplan.sweep.trials.groups import build_graph
from jaxplan.sweep.trials.identity import Likeness

_START_SECONDS = 30.0
"""How long the first job waits for every worker, so that the work is spread from the start."""
_POLL_SECONDS = 1.0
_log = logging.getLogger("jaxplan")
_building = threading.Lock()
"""A worker imports and builds for one job at a time."""


@contextmanager
def connect(address: str) -> Iterator[Runner]:
    with joined(address), closing(Cluster()) as cluster:
        yield cluster


class Cluster:
    """Machines may come and go. A job's lanes count only if its call returns, and then once."""

    def __init__(self) -> None:
        self._workers: dict[str, WorkerHandle] = {}
        self._false_starts: Counter[str] = Counter()
        self._last_loss = "none of its nodes has a CPU or a GPU"
        self._next_census = 0.0
        self._files = Files()
        self._groups: dict[str, tuple[RemoteGroup, Upload]] = {}
        self._waiting: deque[tuple[Call, list[str]]] = deque()
        self._running: dict[Call, list[str]] = {}
        """Like `_waiting`, it has each call with its trials."""
        if not (usable := self._usable()):
            raise ConfigError(f"the Ray cluster cannot run trials: {self._last_loss}.", "Add one.")
        self.slots = sum(machine.slots for machine in usable)
        self.accelerators = min(machine.gpus for machine in usable)

    def run(self, jobs: Iterator[Job]) -> Finished:
        try:
            while True:
                self._assign(jobs)
                if not self._waiting and not self._running:
                    return
                yield from self._collect()
        finally:
            self._waiting.clear()
            running, self._running = self._running, {}
            pool.cancel(list(running))

    def close(self) -> None:
        pool.leave(list(self._workers.values()), self._files)

    def _usable(self) -> list[Machine]:
        """Those with GPUs, if there are any: a job's width suits one kind of machine."""
        alive = [machine for machine in pool.alive() if self._false_starts[machine.id] < ATTEMPTS]
        return [m for m in alive if m.gpus] or [m for m in alive if m.cpus]

    def _recruit(self) -> None:
        """Take the worker of each machine, with all of its GPUs."""
        self._workers |= {m.id: pool.worker_on(m, m.gpus) for m in self._usable()}
        if not self._running and all(worker.is_retired for worker in self._workers.values()):
            raise ExecutionError(
                f"no node of the Ray cluster is left to run trials: {self._last_loss}.",
                "Each needs jaxplan. Finished trials are stored; run the command again to resume.",
            )

    def _call(self, job: Job) -> Call:
        if (spec := job.spec).key not in self._groups:
            upload, given = self._files.upload(spec.source.folders, [spec.arguments, spec.shared])
            source = spec.source._replace(folders=upload.folders)
            sent = replace(spec, source=source, arguments=given[0], shared=given[1])
            self._groups[spec.key] = RemoteGroup(sent), upload
        (group, upload), key = self._groups[spec.key], (self._files.name, spec.key)
        return Call("a batch", group, (job.trials, job.lanes), key, upload, spec.mode)

    def _assign(self, jobs: Iterator[Job]) -> None:
        """Until there is no room, or no job, or a result to hand over: making a job may be slow."""
        while True:
            if not self._waiting:
                if (job := next(jobs, None)) is None:
                    return
                self._waiting.append((self._call(job), job.trials))
            if not self._workers:
                self._recruit()
                starting = [worker.started for worker in self._workers.values()]
                if starting and not futures.wait(starting, _START_SECONDS).done:
                    _log.warning("No worker has started yet. Each waits for any GPUs it needs.")
            call, trials = self._waiting[0]
            if not (free := [w for w in self._workers.values() if _has_room(w, call)]):
                return
            call.assign(min(free, key=lambda worker: len(worker.calls) / worker.machine.slots))
            self._running[self._waiting.popleft()[0]] = trials
            call.send()
            if any(other.future.done() for other in call.worker.calls):
                return

    def _collect(self) -> Iterator[list[Lane]]:
        if self._waiting and time.monotonic() > self._next_census:
            self._next_census = time.monotonic() + _POLL_SECONDS
            self._recruit()
        starting = [w for w in self._workers.values() if not (w.is_ready or w.is_retired)]
        pending: list[futures.Future[Any]] = [call.future for call in self._running]
        pending += [worker.started for worker in starting]
        # With no futures at all, `wait` would return at once.
        futures.wait(pending or [futures.Future()], _POLL_SECONDS, futures.FIRST_COMPLETED)
        for worker in starting:
            if worker.started.done() and (error := worker.started.exception()):
                worker.retire()
                self._false_starts[worker.machine.id] += 1
                is_final = self._false_starts[worker.machine.id] == ATTEMPTS
                self._lose(worker, f"cannot start: {gist(error)}", warns=is_final)
        for call in [call for call in self._running if call.future.done()]:
            try:
                if (answer := call.collect()) is None:
                    continue
            except Lost as loss:
                self._lose(call.worker, f"died: {loss}", warns=True)
                if call.losses < ATTEMPTS:
                    self._waiting.append((call, self._running.pop(call)))
                    continue
                fix = "To find the trial that kills it, run again with sweep.lanes=1."
                answer = f"{ATTEMPTS} workers died under this trial's batch. {fix}\n  {loss}"
            trials = self._running.pop(call)
            if isinstance(answer, Exception):
                answer = explain(answer)
            yield [Lane.failed(t, answer) for t in trials] if isinstance(answer, str) else answer

    def _lose(self, worker: WorkerHandle, how: str, warns: bool) -> None:
        if self._workers.get(worker.machine.id) is worker:
            del self._workers[worker.machine.id]
            self._last_loss = f"the worker on Ray node {worker.machine} {how}"
            if warns:
                _log.warning("%s. The sweep goes on without it.", self._last_loss)


def _has_room(worker: WorkerHandle, call: Call) -> bool:
    """A call's last try runs alone, so that it is known to be the one that kills its worker."""
    if any(each.losses == ATTEMPTS - 1 for each in (call, *worker.calls)):
        return worker.is_ready and not worker.calls
    return worker.is_ready and len(worker.calls) < 2 * worker.machine.slots


class RemoteGroup:
    """What a worker keeps for one spec. Its first job builds the graph from the driver's files."""

    def __init__(self, spec: BatchSpec) -> None:
        self._spec = spec
        self._worker: Worker | str | None = None
        """Once it is built: what runs the jobs, or the error that their trials fail with."""

    def __call__(self, batch: tuple[list[str], dict[str, Any]], host: Host) -> list[Lane]:
        job, files = Job(self._spec, *batch), host.files
        assert files is not None
        lanes = host.cores.submit(lambda: self._run(job, files)).result()
        for lane in lanes:
            if "error" in lane.notes:  # It should name the driver's files.
                lane.notes["error"] = lane.notes["error"].replace(str(files.root), "")
        return lanes

    def _run(self, job: Job, files: FileCopy) -> list[Lane]:
        with _building, job.spec.mode.entered():
            try:
                self._worker = self._worker or _rebuilt(job, files)
            except (Exception, SystemExit) as error:
                self._worker = explain(error)
        try:
            if isinstance(self._worker, Worker):
                return self._worker.run(job)
            failure = self._worker
        except Exception as error:
            failure = explain(error)
        return [Lane.failed(trial, failure) for trial in job.trials]


def _rebuilt(job: Job, files: FileCopy) -> Worker:
    """Results are stored under the driver's ids, so the graph has to be the driver's."""
    spec, expected = job.spec, job.spec.likeness
    assert expected is not None
    module, *folders = files.moved([spec.source.module, *spec.source.folders])
    source = spec.source._replace(module=module, folders=tuple(folders))
    importlib.invalidate_caches()
    # Arrays that the experiment computes as it builds would be rounded otherwise on a GPU.
    with jax.default_device("cpu") if expected.platform == "cpu" else nullcontext():
        build = files.load_once(imported(source))
        with spec.mode.entered():  # The import may have changed a setting.
            graph = build_graph(build, files.moved(spec.arguments))
    with spec.mode.entered():
        compiled, shared = CompiledGraph(graph), files.moved(spec.shared)
        expected.check(Likeness.of(compiled, shared, job.lanes))
    return Worker(replace(spec, shared=shared), compiled)
