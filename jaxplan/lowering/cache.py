"""The executables of the whole process, keyed by relative form and not by graph."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxplan.core.identity import EXACT, Hasher, fingerprint
from jaxplan.core.lru import LRU
from jaxplan.core.values import Skeleton, flatten
from jaxplan.lowering.structure import Code
from jaxplan.lowering.tracing.frame import Findings
from jaxplan.lowering.tracing.slices import fit
from jaxplan.lowering.tracing.unify import dtypes_in, gives_way

MAX_EXECUTABLES = 256
MAX_VARIANTS = 32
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


class FlatJit:
    """`jax.jit(fn)`, traced now for `args`, with a second way in for flat arguments.

    That way is the call's fast path: pytrees add half to a small call's time.

    JAX traces again when its settings change. If by then `fn` is no longer `unchanged()`, because
    a value that it captures was edited, the first trace is replayed instead.
    """

    def __init__(self, fn: Callable[..., Any], unchanged: Callable[[], bool], *args: Any) -> None:
        leaves, in_tree = flatten(args)
        out_trees: list[Any] = []
        traces: list[Any] = []

        def region(*leaves: Any) -> list[Any]:
            if traces and not unchanged():
                return jaxpr_as_fun(traces[0])(*leaves)
            outs, out_tree = flatten(fn(*in_tree.unflatten(leaves)))
            out_trees.append(out_tree)
            return outs

        self.flat = jax.jit(region)
        traces.append(self.flat.trace(*leaves).jaxpr)
        self.jaxpr = traces[0].jaxpr
        self.out_tree = out_trees[0]

    def __call__(self, *args: Any) -> Any:
        return self.out_tree.unflatten(self.flat(*jax.tree.leaves(args)))

    def lower(self, *args: Any) -> jax.stages.Lowered:
        return self.flat.lower(*jax.tree.leaves(args))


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
    variants: LRU[Hashable, Any] = field(default_factory=lambda: LRU(MAX_VARIANTS))
    """What has been compiled from it, such as batches. They leave the cache when it does."""

    @cached_property
    def form(self) -> str:
        """A hash of the names and text in its results, which are no part of a jaxpr."""
        return Hasher(EXACT.portable)(self.results.treedef, self.results.statics)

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
    """The state of the process's cache of executables.

    Attributes:
        hits: the calls that found an executable.
        misses: the calls that had to compile one.
        size: the executables that it holds.
        max_size: how many it may hold. The least recently used goes first.
        reasons: why each of the latest 1,000 misses was one, oldest first.
        keys: the relative keys that have an executable.
    """

    hits: int
    misses: int
    size: int
    max_size: int
    reasons: tuple[str, ...]
    keys: tuple[str, ...]


class Cache:
    def __init__(self) -> None:
        self.hits = self.misses = 0
        self._reasons: deque[str] = deque(maxlen=MAX_REASONS)
        self._executables: LRU[Executable, tuple[str, Signature]] = LRU(MAX_EXECUTABLES)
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
            new = trace()
            for old, (old_key, known) in self._executables.items():
                is_alike = (old_key, old.digest) == (key, new.digest)
                is_alike = is_alike and (old.results == new.results or old.form == new.form)
                if is_alike and not _differences(old, known, signature, ranges) and old.unchanged():
                    self.hits += 1
                    self._executables.get(old)  # This counts as a use.
                    return old
            self.misses += 1
            self._reasons.append(self._reason(signature, ranges, new.digest))
            self._executables.put(new, (key, signature))
            return new

    def _reason(self, signature: Signature, ranges: Sequence[slice], digest: str) -> str:
        # With no difference left, a static value is the same object, but holds something else.
        differences = [
            _differences(executable, known, signature, ranges)
            or ["static_values" if executable.digest == digest else "trace"]
            for executable, (_, known) in self._executables.items()
            if known.structure.digest == signature.structure.digest
        ]
        nearest = min(differences, key=len, default=["structure"])
        return "new " + " and ".join(nearest).replace("_", " ")

    def info(self) -> CacheInfo:
        with self._lock:
            keys = [key for _, (key, _) in self._executables.items()]
            counts = self.hits, self.misses, len(keys), MAX_EXECUTABLES
            return CacheInfo(*counts, tuple(self._reasons), tuple(dict.fromkeys(keys)))


def _differences(
    executable: Executable, known: Signature, wanted: Signature, ranges: Sequence[slice]
) -> list[str]:
    """Why an executable of the right structure cannot serve a call."""
    fields = zip(Signature._fields[1:], known[1:], wanted[1:], strict=True)
    if names := [name for name, a, b in fields if a != b]:
        return names
    if not executable.ignores_weakness(
        {d for _, d in known.structure.weak ^ wanted.structure.weak}
    ):
        return ["dtypes"]
    return [] if executable.fits(ranges) else ["slice_lengths"]


CACHE = Cache()


def cache_info() -> CacheInfo:
    """The hits, misses and size of the cache of executables, and the reason for each miss.

    Graphs that differ only in their names and numbers share an executable, so this shows what
    makes a program compile again.

    Example:
        >>> g = jp.Graph()
        >>> g.output(y=g.input("x") * 2.0)
        >>> program = jp.compile(g)
        >>> _ = program(x=jnp.ones(41)), program(x=jnp.ones(43))
        >>> jp.cache_info().reasons[-1]
        'new shapes'
    """
    return CACHE.info()
