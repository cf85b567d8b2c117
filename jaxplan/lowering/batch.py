"""Many runs of one pure graph as the lanes of one call, spread over the devices that there are.

Sweeps and batched children both run this way. Loops with `save_every` may be checkpointed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxplan.control.tracing.staging import Arrays, both, present, scatter, select, type_of
from jaxplan.core.errors import JaxplanError
from jaxplan.core.host import is_key
from jaxplan.core.keys import root_key
from jaxplan.core.values import PyTree, Skeleton, is_array, is_number, split
from jaxplan.graph import nodes
from jaxplan.graph.semantics.bindings import Bound, conform
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.lowering.function import Arguments
from jaxplan.lowering.region import saved_loops
from jaxplan.lowering.saved.loop import BY_LANE, LANE_AXIS, WHOLE, SavedLoop, on_each_device
from jaxplan.lowering.saved.pieces import Pieces
from jaxplan.lowering.tracing.unify import leaf_type

Inputs = Mapping[str, PyTree]
DriveLanes = Callable[[str, SavedLoop, Arrays, Arrays], Arrays]
"""A `pieces.Drive` that is first given the loop's id."""


class Lanes(NamedTuple):
    """The inputs of many runs of one graph."""

    compiled: CompiledGraph
    first: Bound
    """Those of the first lane, checked. The others have the same types."""
    columns: Arrays
    """For each array of the inputs, and then the seed: all lanes' values, or None if shared."""
    size: int

    @classmethod
    def stacked(cls, compiled: CompiledGraph, shared: Inputs, own: Inputs) -> "Lanes":
        """From the inputs that all lanes share, and those that have a row for each lane."""
        row = jax.tree.map(lambda x: x[0] if is_array(x) else x, dict(own))
        return cls(compiled, compiled.bind([*shared.items(), *row.items()]), [], 1).refilled(own)

    def refilled(self, own: Inputs) -> "Lanes":
        """These lanes with other rows for the inputs that are their own."""
        columns: list[Any] = []
        for declared in self.compiled.definition.inputs:
            if declared.name in own:
                columns += split(_conform_rows(declared, own[declared.name]))[0]
            else:
                columns += [None] * len(split(self.first.values[declared.id])[0])
        size = next((len(x) for x in split(dict(own))[0]), 1)
        return self._replace(columns=[*columns, own.get("seed")], size=size)

    @classmethod
    def gathered(
        cls, compiled: CompiledGraph, runs: Sequence[Inputs], seeds: list[int] | None
    ) -> "Lanes":
        """From each lane's inputs. `seeds` are for lanes whose inputs have none."""
        first, keys = compiled.bind(runs[0]), _keys(compiled, runs, seeds)
        columns = [*_columns(compiled, runs, first), keys]
        first = first if keys is None else first._replace(seed=keys[0])
        return cls(compiled, first, columns, len(runs))


class BatchResult(NamedTuple):
    names: Sequence[str]
    skeleton: Skeleton
    leaves: Arrays
    """The outputs' arrays, on the host, with a row for each lane."""
    errors: dict[int, JaxplanError]
    capped: dict[int, tuple[str, ...]]
    """For the lanes that have any, the loops that ended unfinished and did not raise."""

    def outputs(self, lane: int | slice = slice(None)) -> dict[str, PyTree]:
        values = self.skeleton.fill([x[lane, ...] for x in self.leaves])
        return dict(zip(self.names, values, strict=True))


class Batch:
    """Compiled now for lanes like these. A lane's fault is its own, and threads may share it.

    Args:
        checkpointed: cut it at its `save_every` loops, which the caller then drives in segments.
        stoppable: the caller may stop some lanes of such a loop early.
        named: as in `RegionFunction.prepare`.
        keeps_records: cut it at every top-level loop that has a history, however short.
    """

    def __init__(
        self,
        lanes: Lanes,
        checkpointed: bool = False,
        stoppable: bool = False,
        named: bool = True,
        keeps_records: bool = False,
    ) -> None:
        compiled, self.lanes, self._x64 = lanes.compiled, lanes, jax.enable_x64.value
        self._prepared, arguments = compiled.prepare(lanes.first, True, named)
        self.has_callbacks = bool(self._prepared.executable.jaxpr.effects)
        """If so, a padding lane would be seen."""
        is_free = jax.default_device.value is None and not self.has_callbacks
        devices = jax.local_devices()[: lanes.size] if is_free else []
        count = max(len(devices), 1)
        self.mesh = Mesh(np.array(devices), (LANE_AXIS,)) if count > 1 else None
        self._padded = -(-lanes.size // count) * count
        saved = tuple(saved_loops(compiled.definition.body.nodes)[0])
        self.is_cut = checkpointed = checkpointed and bool(saved)
        if checkpointed:
            self._prepared, arguments = compiled.prepare(lanes.first, True, named, saved)

        values = [*arguments.leaves, arguments.seed]
        self._is_own = both(present(values), present(lanes.columns))
        self._is_shared = both(present(values), tuple(not own for own in self._is_own))
        fixed = self._prepared.data, select(values, self._is_shared)
        self._fixed = jax.device_put(fixed, self.mesh and NamedSharding(self.mesh, WHOLE))
        own = [type_of(x) for x in select(values, self._is_own)]
        own += [type_of(np.int32(0))] * checkpointed  # See `Arguments.lane`.
        key = self._is_shared, self._is_own, self._padded, count, jax.default_device.value
        self._run = self._prepared.executable.variants.get_or_make(
            (*key, checkpointed, stoppable),
            lambda: self._compile(own, self._padded // count, checkpointed, stoppable),
        )

    def _compile(self, own: Arrays, width: int, checkpointed: bool, stoppable: bool) -> Any:
        """`own` has the types of one lane's own arguments, and each device takes `width` lanes."""
        function, is_own, is_shared = (
            self._prepared.executable.function,
            self._is_own,
            self._is_shared,
        )

        def one_lane(fixed: tuple[Any, Arrays], own: Arrays) -> Any:
            data, shared = fixed
            *leaves, seed = scatter(own, is_own, scatter(shared, is_shared))
            return function(data, *Arguments(leaves, seed, (), own[-1] if checkpointed else None))

        def rows(count: int) -> Arrays:
            return [type_of(x, (count, *x.shape)) for x in own]

        batched = jax.vmap(one_lane, (None, 0), axis_size=width)
        if checkpointed:
            # JAX would record the arrays' mesh in the trace, and refuse it under `shard_map`.
            fixed = jax.tree.map(leaf_type, self._fixed)
            return Pieces(batched, (fixed, rows(width)), self.mesh, stoppable)
        spread = on_each_device(batched, self.mesh, (WHOLE, BY_LANE))
        return spread.lower(self._fixed, rows(self._padded)).compile()

    @property
    def nbytes(self) -> int:
        """What a call needs of each device's memory, besides its arguments."""
        if self.is_cut:
            return self._run.nbytes
        memory = self._run.memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else 0

    def __call__(self, own: Inputs | None = None, drive: DriveLanes | None = None) -> BatchResult:
        """Run its lanes, or as many others whose rows are `own`. Checkpoints need `drive`."""
        prepared, size = self._prepared, self.lanes.size
        with jax.enable_x64(self._x64):
            lanes = self.lanes if own is None else self.lanes.refilled(own)
            columns = list(select(lanes.columns, self._is_own))
            if (
                self._padded > size
            ):  # Copies of a real lane can neither hang nor fault by themselves.
                columns = [x[np.minimum(np.arange(self._padded), size - 1)] for x in columns]
            if not self.is_cut:
                results = self._run(self._fixed, columns)
            else:
                assert drive is not None
                results = self._run(
                    lambda loop, *state: drive(prepared.region.node_at(loop.site).id, loop, *state),
                    self._fixed,
                    [*columns, np.arange(self._padded, dtype=np.int32)],
                )
        outs, report = jax.tree.map(lambda x: (x if is_key(x) else np.asarray(x))[:size], results)
        names = lanes.compiled.definition.outputs
        return BatchResult(names, prepared.executable.results, outs, *prepared.by_lane(report))


def _conform_rows(declared: nodes.Input, stacked: PyTree) -> PyTree:
    """`conform` for values with a leading axis of lanes, whose shapes have been checked."""

    def joined(value: PyTree) -> PyTree:
        is_listed = isinstance(value, list | tuple)
        return np.stack(list(map(joined, value)), axis=1) if is_listed else value

    value = stacked if declared.shape is None else joined(stacked)
    return conform(replace(declared, shape=None), value, {})


def _keys(compiled: CompiledGraph, runs: Sequence[Inputs], seeds: list[int] | None) -> Any:
    """The lanes' seeds as keys, or None if they have one between them."""
    if seeds is not None:
        words = jnp.asarray(np.array([divmod(seed, 2**32) for seed in seeds], np.uint32))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(root_key(0)))
    written = [run.get("seed") for run in runs]
    if not compiled.uses_seed or _are_one(written):
        return None
    if all(type(seed) is int for seed in written):
        return _keys(compiled, runs, [run["seed"] % 2**64 for run in runs])
    return jnp.stack([root_key(compiled.bind(run).seed) for run in runs])


def _columns(compiled: CompiledGraph, runs: Sequence[Inputs], first: Bound) -> Iterator[Any]:
    for declared in compiled.definition.inputs:
        values = [run.get(declared.name) for run in runs]
        likes = split(first.values[declared.id])[0]
        if _are_one(values):
            yield from [None] * len(likes)
        elif declared.shape is not None or is_array(values[0]) or is_number(values[0]):
            yield _stack(values, likes[0])
        else:
            yield from map(_stack, zip(*(split(value)[0] for value in values), strict=True), likes)


def _are_one(items: Sequence[object]) -> bool:
    return all(item is items[0] for item in items)


def _stack(items: Sequence[Any], like: Any) -> Any:
    if _are_one(items):
        return None
    with np.errstate(over="ignore"):
        return jnp.stack(items) if is_key(like) else np.array(items, like.dtype)
