"""Spreading a sweep's jobs over the workers of a Ray cluster, which build each graph again."""

import importlib
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent import futures
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal, cast

import jax

from jaxplan.cluster import pool
from jaxplan.cluster.actor import Host
from jaxplan.cluster.files import FileCopy, Upload
from jaxplan.cluster.fleet import CENSUS_SECONDS, Fleet
from jaxplan.cluster.machines import joined
from jaxplan.cluster.pool import ATTEMPTS, Lost, WorkerCall
from jaxplan.core.errors import StoreError
from jaxplan.core.threads.cancelling import Cancelled
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.store.checkpoints import State
from jaxplan.sweep.run.jobs import BatchSpec, DriverLink, Ended, Job, Runner
from jaxplan.sweep.run.lanes import Worker
from jaxplan.sweep.trials.experiment import explain, imported
from jaxplan.sweep.trials.groups import build_graph
from jaxplan.sweep.trials.identity import Likeness

_building = threading.Lock()
"""A worker imports and builds for one job at a time."""


@contextmanager
def connect(address: str) -> Iterator[Runner]:
    with joined(address), closing(Fleet()) as fleet:
        yield Cluster(fleet)


class _Relay:
    """The driver's link as one job is served it. It notes what another worker would go on from."""

    def __init__(self, job: Job, link: DriverLink) -> None:
        self.job, self._link = job, link
        self.load, self.started = link.load, link.started
        self.has_advanced = False
        """Whether its present worker has taken the job further than any before."""
        self._passes: dict[tuple[str, str], int] = {}
        self._is_compiling = False

    def save(self, states: Sequence[State]) -> float | None:
        listening = self._link.save(states)
        for state in states:
            if state.done > self._passes.get((state.run, state.key), 0):
                self._passes[state.run, state.key], self.has_advanced = state.done, True
        return listening

    def deliver(self, ended: list[Ended]) -> None:
        self._link.deliver(ended)
        stored = self.job.stored.union(*(item.trials for item in ended))
        self.has_advanced |= stored != self.job.stored
        self.job = self.job._replace(stored=stored)

    def compiling(self, is_compiling: bool) -> None:
        if is_compiling != self._is_compiling:
            self._is_compiling = is_compiling
            self._link.compiling(is_compiling)

    def fail(self, error: str) -> None:
        if trials := [trial for trial in self.job.trials if trial not in self.job.stored]:
            self.deliver([Ended.failed(trials, error)])


class Cluster:
    """The runner for a Ray cluster. A job whose worker is lost goes on from its checkpoints."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, machines = fleet, fleet.usable()
        # Whether they are free or not: jobs are cut to suit these, and rounding follows the cut.
        self.slots = sum(machine.slots for machine in machines)
        self.accelerators = min(machine.gpus for machine in machines)
        self._groups: dict[str, tuple[RemoteGroup, Upload]] = {}
        self._waiting: deque[tuple[WorkerCall, _Relay]] = deque()
        self._running: dict[WorkerCall, _Relay] = {}

    def run(self, jobs: Iterator[Job], link: DriverLink) -> Generator[None, None, None]:
        try:
            while True:
                self._assign(jobs, link)
                if not self._waiting and not self._running:
                    return
                self._collect()
                yield
        finally:
            self._waiting.clear()
            running, self._running = self._running, {}
            pool.cancel(list(running))

    def _enqueue(self, relay: _Relay, losses: int = 0) -> None:
        spec, files = relay.job.spec, self._fleet.files
        if spec.key not in self._groups:
            upload, given = files.upload(spec.source.folders, [spec.arguments, spec.shared])
            source = spec.source._replace(folders=upload.folders)
            sent = replace(spec, source=source, arguments=given[0], shared=given[1])
            self._groups[spec.key] = RemoteGroup(sent), upload
        (group, upload), key = self._groups[spec.key], (files.name, spec.key)
        call = WorkerCall("a batch", group, relay.job[1:], key, upload, spec.mode, served=relay)
        call.losses, relay.has_advanced = losses, False
        self._waiting.append((call, relay))

    def _assign(self, jobs: Iterator[Job], link: DriverLink) -> None:
        """Until there is no room, or no job, or one has ended: making a job may be slow."""
        while True:
            if not self._waiting:
                if (job := next(jobs, None)) is None:
                    return
                self._enqueue(_Relay(job, link))
            call, relay = self._waiting[0]
            if not self._fleet.assign(call):
                return
            self._running[self._waiting.popleft()[0]] = relay
            call.send()
            if any(other.future.done() for other in call.worker.calls):
                return

    def _collect(self) -> None:
        pending: list[futures.Future[Any]] = [call.future for call in self._running]
        pending += self._fleet.starting()
        # With no futures at all, `wait` would return at once.
        futures.wait(pending or [futures.Future()], CENSUS_SECONDS, futures.FIRST_COMPLETED)
        for call in [call for call in self._running if call.future.done()]:
            try:
                answer = call.collect()
            except Lost as loss:
                self._retry(call, loss)
                continue
            if isinstance(answer, StoreError | Cancelled):
                raise answer
            if answer is not None:
                relay = self._running.pop(call)
                if answer is not True:
                    relay.fail(answer if isinstance(answer, str) else explain(answer))

    def _retry(self, call: WorkerCall, loss: Lost) -> None:
        """A long job may outlive any number of workers, as long as it gets further."""
        self._fleet.lose(call.worker, f"died: {loss}")
        relay = self._running.pop(call)
        relay.compiling(False)
        if (losses := 1 if relay.has_advanced else call.losses) < ATTEMPTS:
            self._enqueue(relay, losses)
        else:
            fix = "To find the trial that kills it, run again with sweep.lanes=1."
            relay.fail(f"{ATTEMPTS} workers died under this trial's batch. {fix}\n  {loss}")


class RemoteGroup:
    """What a worker keeps for one spec. Its first job builds the graph from the driver's files."""

    def __init__(self, spec: BatchSpec) -> None:
        self._spec = spec
        self._worker: Worker | str | None = None
        """Once it is built: what runs the jobs, or the error that their trials fail with."""

    def __call__(self, fields: Sequence[Any], host: Host) -> Literal[True] | str | Cancelled:
        """Run the job that has these `fields` after its spec.

        The result is True, or why its trials fail, or the `Cancelled` with which it stopped.
        """
        try:
            return host.cores.submit(lambda: self._run(Job(self._spec, *fields), host)).result()
        except Cancelled as stop:
            return stop

    def _run(self, job: Job, host: Host) -> Literal[True] | str:
        assert host.files is not None
        if host.cancel.is_set():  # It was waiting for a core.
            raise Cancelled
        link = _Driver(host.caller, host.files)
        with _building, job.spec.mode.entered():
            try:
                self._worker = self._worker or _rebuilt(job, host.files)
            except (Exception, SystemExit) as error:
                self._worker = explain(error)
        if isinstance(self._worker, str):
            return link.with_own_paths(self._worker)
        self._worker.run(job, cast(DriverLink, link), host.cancel)
        return True


class _Driver:
    """The driver's link, on a worker. Errors that it is given name the driver's files."""

    def __init__(self, link: DriverLink, files: FileCopy) -> None:
        self._link, self._root = link, str(files.root)

    def __getattr__(self, method: str) -> Any:
        return getattr(self._link, method)

    def deliver(self, ended: list[Ended]) -> None:
        for item in ended:
            if "error" in item.notes:
                item.notes["error"] = self.with_own_paths(item.notes["error"])
        self._link.deliver(ended)

    def with_own_paths(self, error: str) -> str:
        return error.replace(self._root, "")


def _rebuilt(job: Job, files: FileCopy) -> Worker:
    """Results are stored under the driver's ids, so the graph has to be the driver's."""
    spec, expected = job.spec, job.spec.likeness
    assert expected is not None
    module, *folders = files.moved([spec.source.module, *spec.source.folders])
    source = spec.source._replace(module=module, folders=tuple(folders))
    importlib.invalidate_caches()
    # Arrays that the experiment computes as it builds would be rounded otherwise on a GPU.
    with jax.default_device("cpu") if expected.platform == "cpu" else nullcontext():
        target = files.load_once(imported(source))
        with spec.mode.entered():  # The import may have changed a setting.
            graph = build_graph(source, target, files.moved(spec.arguments))
    with spec.mode.entered():
        compiled, shared = CompiledGraph(graph), files.moved(spec.shared)
        expected.check(Likeness.of(compiled, shared, job.lanes))
    return Worker(replace(spec, shared=shared), compiled)
