"""Running groups of trials as batches of lanes, on a thread for each core."""

import math
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxplan.core.values import is_array
from jaxplan.program import Batch
from jaxplan.store import Codec
from jaxplan.store.results import Outcome
from jaxplan.sweep.experiment import explain
from jaxplan.sweep.groups import Group, Member
from jaxplan.sweep.schema import Settings

Job = Callable[[], list[Outcome]]

_BATCHES_PER_THREAD = 4
"""So that ragged batches even out, the progress bar moves, and a kill loses little."""
_LANES_ON_CPU = 8, 1024
_LANES_ON_ACCELERATOR = 4096, 16384
_INPUT_BYTES = 1 << 27
"""The most that one batch's stacked inputs may take."""


def run_groups(
    groups: Iterable[Group], settings: Settings, codec: Codec
) -> Generator[list[Outcome], None, None]:
    """The outcomes of all trials, some at a time, as they finish."""
    on_cpu = jax.default_backend() == "cpu"
    threads = _cores() if on_cpu else 1

    def work(job: Job) -> list[Outcome]:
        with jax.enable_x64(settings.precision == "float64"):  # It is a setting of each thread.
            return job()

    def jobs() -> Iterator[Job]:
        least, most = _LANES_ON_CPU if on_cpu else _LANES_ON_ACCELERATOR
        for group in groups:
            count = len(group.members)
            width = max(count / threads / _BATCHES_PER_THREAD, min(least, count / threads))
            runner = _Runner(group, min(math.ceil(width), settings.sweep.lanes or most), codec)
            for start in range(0, count, runner.width):
                yield partial(runner.run, group.members[start : start + runner.width])

    pool = ThreadPoolExecutor(threads, "jaxplan-sweep")
    running: set[Future[list[Outcome]]] = set()
    waiting = jobs()
    try:
        while True:
            while len(running) < 2 * threads and (job := next(waiting, None)):
                running.add(pool.submit(work, job))
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in sorted(done, key=lambda future: future.exception() is not None):
                yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Runner:
    """One group's executable, compiled by the first thread that needs it."""

    def __init__(self, group: Group, width: int, codec: Codec) -> None:
        first = group.members[0]
        self._varying = [
            name
            for name, value in first.inputs.items()
            if any(member.inputs[name] is not value for member in group.members)
        ]
        self._shared = {k: v for k, v in first.inputs.items() if k not in self._varying}
        if all(member.trial.seed == first.trial.seed for member in group.members):
            self._shared["seed"] = first.trial.seed
        leaves = jax.tree.leaves([first.inputs[name] for name in self._varying])
        lane_bytes = sum(leaf.nbytes for leaf in leaves if is_array(leaf))
        width = max(1, min(width, _INPUT_BYTES // max(lane_bytes, 1)))
        # The same number of batches, with as little padding as they allow.
        self.width = math.ceil(len(group.members) / math.ceil(len(group.members) / width))
        self._program, self._error, self._codec = group.program, group.error, codec
        self._batch: Batch | None = None
        self._compiling = threading.Lock()
        self._no_notes = codec.encode({})

    def run(self, members: list[Member]) -> list[Outcome]:
        lanes = self._stack(members + members[-1:] * (self.width - len(members)))
        with self._compiling:
            if self._batch is None and self._program and not self._error:
                try:
                    self._batch = Batch(self._program, self._shared, lanes)
                except Exception as error:
                    self._error = explain(error)
        if self._batch is None:
            return [self._failed(member, self._error) for member in members]
        try:
            result = self._batch(lanes)
        except Exception as error:
            # Not a lane's own fault but, say, a callback's exception. Halve to find whose it is.
            if half := len(members) // 2:
                return self.run(members[:half]) + self.run(members[half:])
            return [self._failed(members[0], explain(error))]
        leaves, treedef = jax.tree.flatten(list(result.outputs.values()))
        stacked = [is_array(leaf) for leaf in leaves]
        outcomes = []
        for lane, member in enumerate(members):
            if lane in result.errors:
                outcomes.append(self._failed(member, explain(result.errors[lane])))
                continue
            row = [
                x[lane, ...] if is_data else x for x, is_data in zip(leaves, stacked, strict=True)
            ]
            outputs = dict(zip(result.outputs, jax.tree.unflatten(treedef, row), strict=True))
            capped = result.capped.get(lane)
            notes = self._codec.encode({"capped": list(capped)}) if capped else self._no_notes
            blob = self._codec.encode(outputs, statics=True)
            outcomes.append(Outcome(member.trial.id, "completed", blob, notes))
        return outcomes

    def _stack(self, members: list[Member]) -> dict[str, Any]:
        def stack(*leaves: Any) -> Any:
            return np.stack(leaves) if is_array(leaves[0]) else leaves[0]

        lanes = {
            name: jax.tree.map(stack, *(member.inputs[name] for member in members))
            for name in self._varying
        }
        if "seed" not in self._shared:
            lanes["seed"] = np.array([member.trial.seed for member in members], np.int32)
        return lanes

    def _failed(self, member: Member, error: str | None) -> Outcome:
        encode = self._codec.encode
        return Outcome(member.trial.id, "failed", encode({}), encode({"error": error}))
