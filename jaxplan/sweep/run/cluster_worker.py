"""A machine's side of a sweep: a copy of the driver's files, and an executable for each recipe."""

import asyncio
import importlib
import pickle
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from jaxplan.cluster.pickling import pack
from jaxplan.core.threads.cores import CorePool, limit_cores
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.sweep.run.jobs import BatchSpec, Job, Lane
from jaxplan.sweep.run.lanes import Worker
from jaxplan.sweep.trials.experiment import Source, explain, imported
from jaxplan.sweep.trials.groups import build_graph
from jaxplan.sweep.trials.identity import Likeness


class SweepActor:
    """The actor. It has the driver's files at their own paths, under a temporary root."""

    def __init__(self, slots: int, cpus: int) -> None:
        limit_cores(cpus)
        self._resources = ExitStack()
        folder = tempfile.TemporaryDirectory(prefix="jaxplan-", ignore_cleanup_errors=True)
        self._root = Path(self._resources.enter_context(folder)).resolve()
        self._pool = CorePool(slots)
        self._specs: dict[str, BatchSpec] = {}
        self._workers: dict[str, Worker | str] = {}
        self._build: Callable[..., Any] | None = None
        self._building = threading.Lock()

    async def ready(self) -> None:
        """Returns once the process has started."""

    async def write(self, path: Path, offset: int, block: bytes | None) -> None:
        """A part of a file, in any order. With no block, an empty folder."""
        file = self._here(path)
        (file if block is None else file.parent).mkdir(parents=True, exist_ok=True)
        if block is not None:
            file.touch()
            with file.open("r+b") as stream:
                stream.seek(offset)
                stream.write(block)

    async def keep(self, spec: bytes, forget: list[str], *after: None) -> None:
        for key in forget:
            self._specs.pop(key, None)
            self._workers.pop(key, None)
        kept = pickle.loads(spec)
        self._specs[kept.key] = kept

    async def run(self, key: str, trials: list[str], lanes: bytes, after: None) -> bytes:
        job = Job(self._specs[key], trials, pickle.loads(lanes))
        return await asyncio.wrap_future(self._pool.submit(lambda: self._run(job)))

    async def close(self) -> None:
        self._resources.close()

    def _run(self, job: Job) -> bytes:
        with job.spec.mode.entered():
            worker = self._worker(job)
            try:
                if not isinstance(worker, str):
                    return self._packed(worker.run(job))
            except Exception as error:
                worker = explain(error)
            return self._packed([Lane.failed(trial, worker) for trial in job.trials])

    def _worker(self, job: Job) -> Worker | str:
        """The worker for the job's recipe, or the error that its trials fail with."""
        with self._building:
            if (worker := self._workers.get(job.spec.key)) is None:
                try:
                    worker = self._checked_worker(job)
                except (Exception, SystemExit) as error:
                    worker = explain(error)
                self._workers[job.spec.key] = worker
            return worker

    def _checked_worker(self, job: Job) -> Worker:
        """Results are stored under the driver's ids, so the graph has to be the driver's."""
        spec, expected = job.spec, job.spec.likeness
        assert expected is not None
        expected.setup.check()
        # Arrays that the experiment computes as it builds would be rounded otherwise on a GPU.
        with jax.default_device("cpu") if expected.platform == "cpu" else nullcontext():
            build = self._imported(spec.source)
            with spec.mode.entered():  # The import may have changed a setting.
                graph = build_graph(build, self._moved(spec.arguments))
        with spec.mode.entered():
            compiled, shared = CompiledGraph(graph), self._moved(spec.shared)
            expected.check(Likeness.of(compiled, shared, job.lanes))
        return Worker(replace(spec, shared=shared), compiled)

    def _imported(self, source: Source) -> Callable[..., Any]:
        importlib.invalidate_caches()
        if self._build is None:
            module, folders = self._moved([source.module, list(source.folders)])
            source = source._replace(module=module, folders=tuple(folders))
            self._build = self._resources.enter_context(imported(source))
        return self._build

    def _packed(self, lanes: list[Lane]) -> bytes:
        """Errors name the driver's files, and the driver has the experiment's classes."""
        for lane in lanes:
            if "error" in lane.notes:
                lane.notes["error"] = lane.notes["error"].replace(str(self._root), "")
        return pack(lanes, by_value=False)[0]

    def _here(self, path: Path) -> Path:
        return self._root / path.relative_to(path.anchor)

    def _moved(self, value: Any) -> Any:
        return map_paths(self._here, value)


def map_paths(fn: Callable[[Path], Path], value: Any) -> Any:
    """`value` with each path changed. Unlike a pytree's, its dicts keep their order."""
    if isinstance(value, dict):
        return {key: map_paths(fn, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_paths(fn, item) for item in value]
    return fn(value) if isinstance(value, Path) else value
