"""The cores of this process: one budget for a sweep's threads and for native kernels."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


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


@contextmanager
def holding_a_core() -> Iterator[None]:
    """Count this thread as busy, so that kernels leave it a core."""
    with _lock:
        BUDGET.held += 1
    try:
        yield
    finally:
        with _lock:
            BUDGET.held -= 1
