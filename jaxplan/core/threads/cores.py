"""The cores of this process: one budget for a sweep's threads and for native kernels."""

import ctypes
import os
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")
_TICK_SECONDS = 1.0
GRACE_SECONDS = 2.0
"""How long running tasks get to save their state, once they have been told to stop."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Budget(ctypes.Structure):
    """Kernels read and write this without the GIL: see `control/native/runtime.ll`.

    A kernel takes helper threads while `helpers + max(held, callers)` is less than `cores`.
    """

    _fields_ = (
        ("cores", ctypes.c_int64),
        ("held", ctypes.c_int64),  # Python's threads that are busy with a batch.
        ("callers", ctypes.c_int64),  # Threads in a kernel. Those of a sweep count in both.
        ("helpers", ctypes.c_int64),
    )


BUDGET = Budget(cores())
_lock = threading.Lock()


def limit_cores(count: int) -> None:
    """Keep kernels to `count` cores, on a machine of which this process has only a share."""
    BUDGET.cores = max(1, min(count, cores()))


class CorePool:
    """Threads for tasks that compute. Each holds a core as it runs, which kernels leave to it."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "jaxplan-batch")

    def submit(self, task: Callable[[], T]) -> Future[T]:
        return self._threads.submit(_holding_a_core, task)

    def abandon(self) -> None:
        """Drop the tasks that have not started, and wait for none."""
        self._threads.shutdown(wait=False, cancel_futures=True)


def _holding_a_core(task: Callable[[], T]) -> T:
    with _lock:
        BUDGET.held += 1
    try:
        return task()
    finally:
        with _lock:
            BUDGET.held -= 1


def overlap(
    tasks: Iterator[Callable[[], object]], threads: int, stop: Callable[[], None]
) -> Generator[None, None, None]:
    """Run `tasks` on a `CorePool`, and yield as they finish, or at least once a second.

    If one raises, or the generator is closed early, `stop` tells the running tasks to end.
    """
    pool = CorePool(threads)
    running: set[Future[object]] = set()
    try:
        while True:
            # Making a task may take a trace, so a failure is looked for first.
            while len(running) < 2 * threads and not any(map(Future.done, running)):
                if (task := next(tasks, None)) is None:
                    break
                running.add(pool.submit(task))
            if not running:
                return
            done, running = wait(running, _TICK_SECONDS, FIRST_COMPLETED)
            for future in done:
                future.result()
            yield
    finally:
        pool.abandon()
        if running := {future for future in running if not future.done()}:
            stop()
            wait(running, GRACE_SECONDS)
