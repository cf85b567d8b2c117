"""The executables of the whole process, keyed by structure and not by graph."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxplan.core.values import Skeleton
from jaxplan.xla.frame import Findings
from jaxplan.xla.slices import fit

MAX_EXECUTABLES = 256
MAX_REASONS = 1000


class Signature(NamedTuple):
    """What a call fixes. Each field's name is the reason for a miss that differs in it."""

    structure: str
    precision: bool
    settings: Hashable
    static_values: Hashable
    dtypes: Hashable
    shapes: Hashable


@dataclass(frozen=True, eq=False)
class Executable:
    """`function(data, leaves, seed, position) -> (leaves of the results, report)`."""

    function: Any
    results: Skeleton
    findings: Findings

    def fits(self, ranges: Sequence[slice]) -> bool:
        return all(fit(ranges[i], size) == fixed for i, size, fixed in self.findings.slices)


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    size: int
    max_size: int
    reasons: tuple[str, ...]
    """Why each of the latest misses was one, oldest first."""


class Cache:
    def __init__(self) -> None:
        self.hits = self.misses = 0
        self._reasons: deque[str] = deque(maxlen=MAX_REASONS)
        self._recent: OrderedDict[Executable, Signature] = OrderedDict()
        # Held while tracing, so that threads that want one executable make it once.
        self._lock = threading.RLock()

    def get(
        self, signature: Signature, ranges: Sequence[slice], trace: Callable[[], Executable]
    ) -> Executable:
        with self._lock:
            for executable, known in reversed(self._recent.items()):
                if known == signature and executable.fits(ranges):
                    self.hits += 1
                    self._recent.move_to_end(executable)
                    return executable
            executable = trace()
            self.misses += 1
            self._reasons.append(self._reason(signature))
            self._recent[executable] = signature
            if len(self._recent) > MAX_EXECUTABLES:
                self._recent.popitem(last=False)
            return executable

    def _reason(self, signature: Signature) -> str:
        differences = [
            [name for name, a, b in zip(Signature._fields, known, signature, strict=True) if a != b]
            for known in self._recent.values()
            if known.structure == signature.structure
        ]
        nearest = min(differences, key=len, default=["structure"]) or ["slice_lengths"]
        return "new " + " and ".join(nearest).replace("_", " ")

    def info(self) -> CacheInfo:
        with self._lock:
            size = len(self._recent)
            return CacheInfo(self.hits, self.misses, size, MAX_EXECUTABLES, tuple(self._reasons))


CACHE = Cache()


def cache_info() -> CacheInfo:
    """The executable cache's hits, misses and size, and the reason for each miss."""
    return CACHE.info()
