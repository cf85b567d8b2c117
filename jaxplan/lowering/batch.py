"""An executable on a fixed number of lanes, spread over the devices that there are."""

import threading
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxplan.control.tracing.staging import Arrays, Mask, both, present, scatter, select, type_of
from jaxplan.core.host import is_key
from jaxplan.lowering.cache import Executable
from jaxplan.lowering.region import MAX_REMEMBERED, Arguments, Prepared
from jaxplan.lowering.report import Report

_LANES = "lanes"
_compiled: WeakKeyDictionary[Executable, dict[Hashable, Any]] = WeakKeyDictionary()
_lock = threading.Lock()


class Lanes:
    """`prepared`, compiled now for `size` lanes. Graphs that share an executable share this too.

    `arguments` are those of one lane. `columns` has an entry for each of their leaves and then for
    the seed: the lanes' values stacked, or None if they share that one. Call it in the precision
    that it was made in.
    """

    def __init__(
        self, prepared: Prepared, arguments: Arguments, columns: Arrays, size: int
    ) -> None:
        given = [*arguments.leaves, arguments.seed]
        self._own = both(present(given), present(columns))
        is_shared = tuple(
            x is not None and not own for x, own in zip(given, self._own, strict=True)
        )
        devices = jax.local_devices()[:size] if jax.default_device.value is None else []
        if prepared.executable.function.jaxpr.effects:  # Those of a padding lane would be seen.
            devices = []
        count = max(len(devices), 1)
        self._size, self._padded = size, -(-size // count) * count
        mesh = Mesh(np.array(devices), (_LANES,)) if count > 1 else None
        fixed = prepared.data, select(given, is_shared)
        self._fixed = jax.device_put(fixed, mesh and NamedSharding(mesh, PartitionSpec()))
        key = is_shared, self._own, self._padded, count, jax.default_device.value
        with _lock:
            known = _compiled.setdefault(prepared.executable, {})
        if (compiled := known.get(key)) is None:
            function = _over_lanes(
                prepared.executable, is_shared, self._own, self._padded // count, mesh
            )
            types = [type_of(x, (self._padded, *x.shape)) for x in select(given, self._own)]
            compiled = function.lower(self._fixed, types).compile()
            if len(known) >= MAX_REMEMBERED:
                known.clear()
            known[key] = compiled
        self._compiled = compiled

    @property
    def nbytes(self) -> int:
        """The memory that a call needs on each device, besides its arguments."""
        memory = self._compiled.memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else 0

    def __call__(self, columns: Arrays) -> tuple[Arrays, Report]:
        """The results' data leaves and the report, on the host, with a row for each lane."""
        columns = select(columns, self._own)
        if self._padded > self._size:
            # Copies of a real lane can neither hang nor fault on their own.
            rows = np.minimum(np.arange(self._padded), self._size - 1)
            columns = [x[rows] for x in columns]
        results = self._compiled(self._fixed, list(columns))
        return jax.tree.map(lambda x: (x if is_key(x) else np.asarray(x))[: self._size], results)


def _over_lanes(
    executable: Executable, is_shared: Mask, is_own: Mask, size: int, mesh: Mesh | None
) -> Any:
    function = executable.function

    def one_lane(fixed: tuple[Any, Arrays], own: Arrays) -> Any:
        data, shared = fixed
        return function(data, scatter(own, is_own, scatter(shared, is_shared)))

    batched = jax.vmap(one_lane, (None, 0), axis_size=size)
    if mesh is not None:
        # Each device runs its own loops. Under plain `jit` they would meet at every pass.
        split = PartitionSpec(_LANES)
        specs = PartitionSpec(), split
        batched = jax.shard_map(
            batched, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False
        )
    return jax.jit(batched)
