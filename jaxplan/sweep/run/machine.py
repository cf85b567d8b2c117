"""What this process may use of its machine."""

import os
from contextlib import suppress
from pathlib import Path

import jax

from jaxplan.core.threads.cores import BUDGET

_BATCH_BYTES_ON_CPU = 1 << 30
"""A batch that needs more is no faster for it."""


def batch_bytes() -> int:
    """The memory for one batch of lanes. Half is left for the rest of the program."""
    if jax.default_backend() != "cpu":
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 1 << 33) // 2
    return min([_BATCH_BYTES_ON_CPU, *(limit // (2 * BUDGET.cores) for limit in _memory_limits())])


def _memory_limits() -> list[int]:
    """The machine's, and those of a container or a cluster job."""
    limits, files = [], [Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        files += [Path("/sys/fs/cgroup", part, "memory.max") for part in (group, *group.parents)]
    for file in files:
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return limits
