"""The executables of the whole process, keyed by relative form and not by graph."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxplan.core.identity import fingerprint
from jaxplan.core.values import Skeleton
from jaxplan.lowering.structure import Code
from jaxplan.lowering.tracing.frame import Findings
from jaxplan.lowering.tracing.slices import fit
from jaxplan.lowering.tracing.unify import dtypes_in, gives_way

MAX_EXECUTABLES = 256
MAX_REASONS = 1000


class Signature(NamedTuple):
    """What a call fixes. Each field's name is the reason for a miss that differs in it."""

    structure: Code
    precision: bool
    settings: Hashable
    static_values: Skeleton
    dtypes: tuple[tuple[Any, bool], ...]
    """With weakness, of the literal arrays, the inputs' arrays, and then the seed and position."""
    shapes: tuple[tuple[int, ...], ...]
    backend: str = "auto"
    """The setting that its loops record. It changes no meaning, so `key` leaves it out."""

    def key(self) -> str:
        """The key of the relative form: of the shapes, it keeps only which dims are equal."""
        skeleton = self.static_values
        count = self.structure.arrays + sum(leaf is None for leaf in skeleton.statics)
        dtypes = [(str(dtype), is_weak) for dtype, is_weak in self.dtypes[:count]]
        types = repr((dtypes, relative_dims(self.shapes[:count])[0]))
        return fingerprint(
            self.structure.digest, self.precision, types, skeleton.treedef, skeleton.statics
        )


def relative_dims(shapes: Sequence[Sequence[int]]) -> tuple[list[tuple[int, ...]], list[int]]:
    """Each shape as places in a table, and that table, which has each size once."""
    table: dict[int, int] = {}
    return [tuple(table.setdefault(n, len(table)) for n in shape) for shape in shapes], list(table)


@dataclass(frozen=True, eq=False)
class Executable:
    """`function(data, leaves, seed, position) -> (leaves of the results, report)`."""

    function: Any
    results: Skeleton
    findings: Findings
    unchanged: Callable[[], bool]
    """Whether its kernels still capture what they did. Its jaxpr may alias their NumPy arrays."""
    jaxpr: Any = None
    digest: str = ""
    """Of what it traced to."""

    def fits(self, ranges: Sequence[slice]) -> bool:
        return all(fit(ranges[i], size) == fixed for i, size, fixed in self.findings.slices)

    def ignores_weakness(self, dtypes: set[str]) -> bool:
        """Whether a Python number would act here as a NumPy scalar of one of `dtypes` does."""
        if not dtypes or self.jaxpr is None:
            return not dtypes
        return not gives_way(map(np.dtype, dtypes), self._dtypes)

    @cached_property
    def _dtypes(self) -> set[Any]:
        return dtypes_in(self.jaxpr)


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    size: int
    max_size: int
    reasons: tuple[str, ...]
    """Why each of the latest misses was one, oldest first."""
    keys: tuple[str, ...]
    """The relative keys that have an executable."""


class Cache:
    def __init__(self) -> None:
        self.hits = self.misses = 0
        self._reasons: deque[str] = deque(maxlen=MAX_REASONS)
        self._by_key: dict[str, dict[Executable, Signature]] = {}
        self._recent: OrderedDict[Executable, str] = OrderedDict()
        # Held while tracing, so that threads that want one executable make it once.
        self._lock = threading.RLock()

    def get(
        self, signature: Signature, ranges: Sequence[slice], trace: Callable[[], Executable]
    ) -> Executable:
        """An executable that computes what `trace()` does, and may be compiled already.

        Only a trace shows what a kernel takes from files, modules and libraries' state.
        """
        key = signature.key()
        with self._lock:
            executable = trace()
            for old, known in self._by_key.get(key, {}).items():
                if old.digest != executable.digest or _differences(old, known, signature, ranges):
                    continue
                if old.unchanged():
                    self.hits += 1
                    self._recent.move_to_end(old)
                    return old
            self.misses += 1
            self._reasons.append(self._reason(signature, ranges, executable.digest))
            self._by_key.setdefault(key, {})[executable] = signature
            self._recent[executable] = key
            if len(self._recent) > MAX_EXECUTABLES:
                oldest, key = self._recent.popitem(last=False)
                del self._by_key[key][oldest]
                if not self._by_key[key]:
                    del self._by_key[key]
            return executable

    def _reason(self, signature: Signature, ranges: Sequence[slice], digest: str) -> str:
        # With no difference left, a static value is the same object, but holds something else.
        differences = [
            _differences(executable, known, signature, ranges)
            or ["static_values" if executable.digest == digest else "trace"]
            for entries in self._by_key.values()
            for executable, known in entries.items()
            if known.structure.digest == signature.structure.digest
        ]
        nearest = min(differences, key=len, default=["structure"])
        return "new " + " and ".join(nearest).replace("_", " ")

    def info(self) -> CacheInfo:
        with self._lock:
            counts = self.hits, self.misses, len(self._recent), MAX_EXECUTABLES
            return CacheInfo(*counts, tuple(self._reasons), tuple(self._by_key))


def _differences(
    executable: Executable, known: Signature, wanted: Signature, ranges: Sequence[slice]
) -> list[str]:
    """Why an executable of the right structure cannot serve a call."""
    fields = zip(Signature._fields[1:], known[1:], wanted[1:], strict=True)
    if found := [name for name, a, b in fields if a != b]:
        return found
    if not executable.ignores_weakness(
        {d for _, d in known.structure.weak ^ wanted.structure.weak}
    ):
        return ["dtypes"]
    return [] if executable.fits(ranges) else ["slice_lengths"]


CACHE = Cache()


def cache_info() -> CacheInfo:
    """The executable cache's hits, misses and size, and the reason for each miss."""
    return CACHE.info()
