"""Many runs of one pure graph as the lanes of one call, spread over the devices that there are.

Sweeps and batched children both run this way. Their loops may be checkpointed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding

from jaxplan.control.iteration import COUNT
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
from jaxplan.lowering.saved.loop import BY_LANE, LANE_AXIS, WHOLE, on_each_device
from jaxplan.lowering.saved.marking import LOOPS_OF_A_BATCH, LOOPS_OF_A_LANE, LoopMarker, has_loop
from jaxplan.lowering.saved.pieces import Finish, ForEachThread, Pieces, bytes_needed, is_cut
from jaxplan.lowering.saved.segments import Segments
from jaxplan.lowering.tracing.unify import leaf_type

Inputs = Mapping[str, PyTree]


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

    def outputs(self, lane: int | slice | np.ndarray = slice(None)) -> dict[str, PyTree]:
        values = self.skeleton.fill([x[lane, ...] for x in self.leaves])
        return dict(zip(self.names, values, strict=True))


class BatchLoop(NamedTuple):
    """A saved loop that a call of a batch has come to."""

    name: str
    segments: Segments
    lanes: int
    """Those of the batch, with any that it has added to fill its devices."""
    code: str
    """A hash of what the batch computes."""
    finish: Callable[[Arrays], BatchResult] | None
    """From the loop's results to the batch's, if lanes that have finished need not wait."""


DriveLanes = Callable[[BatchLoop], Arrays]
"""Takes a loop through its passes, and gives `(*carry, *history, passes, done)`."""


class _Compiled(NamedTuple):
    run: Any
    nbytes: int


class Batch:
    """Compiled now for lanes like these. A lane's fault is its own, and threads may share it.

    Args:
        checkpointed: cut it at its `save_every` loops, and at the top-level loops that may be long.
            The caller then drives those in segments.
        stoppable: the caller may stop some lanes of a `save_every` loop early.
        named: as in `RegionFunction.prepare`.
        keeps_records: also cut it at every top-level loop that has a history, however short.

    Attributes:
        is_cut: whether it has any loop for the caller to drive.
        nbytes: what a call needs of each device's memory, besides its arguments.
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
        saved = tuple(saved_loops(compiled.definition.body.nodes)[0]) if checkpointed else ()
        if saved:
            self._prepared, arguments = compiled.prepare(lanes.first, True, named, saved)

        values = [*arguments.leaves, arguments.seed]
        self._is_own = both(present(values), present(lanes.columns))
        self._is_shared = both(present(values), tuple(not own for own in self._is_own))
        fixed = self._prepared.data, select(values, self._is_shared)
        self._fixed = jax.device_put(fixed, self.mesh and NamedSharding(self.mesh, WHOLE))
        self._own = [type_of(x) for x in select(values, self._is_own)]
        self._width, self._has_saves = self._padded // count, bool(saved)
        key = self._is_shared, self._is_own, self._padded, count, jax.default_device.value
        variants, cut = self._prepared.executable.variants, None
        if checkpointed:
            options = stoppable and bool(saved), keeps_records
            cut = variants.get_or_make((*key, *options), lambda: self._cut(*options))
        self.is_cut = bool(cut)
        self._run, self.nbytes = cut or variants.get_or_make(key, self._compile)

    def _one_lane(self, fixed: tuple[Any, Arrays], own: Arrays, lane: Any = None) -> Any:
        data, shared = fixed
        *leaves, seed = scatter(own, self._is_own, scatter(shared, self._is_shared))
        arguments = Arguments(leaves, seed, (), lane if self._has_saves else None)
        return self._prepared.executable.function(data, *arguments)

    def _compile(self) -> _Compiled:
        batched = jax.vmap(self._one_lane, (None, 0), axis_size=self._width)
        spread = on_each_device(batched, self.mesh, (WHOLE, BY_LANE))
        run = spread.lower(self._fixed, _rows(self._own, self._padded)).compile()
        return _Compiled(ForEachThread(run), sum(bytes_needed(run)))

    def _cut(self, stoppable: bool, keeps_records: bool) -> _Compiled | Literal[False]:
        # JAX would record the arrays' mesh in the trace, and refuse it under `shard_map`.
        fixed = jax.tree.map(leaf_type, self._fixed)
        closed, shapes = jax.make_jaxpr(self._one_lane, return_shape=True)(fixed, self._own, COUNT)
        marker = LoopMarker(self._width, keeps_records)
        one_lane = marker.marked(closed, LOOPS_OF_A_LANE, has_lane=True)
        if not (is_cut(one_lane) or has_loop(one_lane.jaxpr, LOOPS_OF_A_BATCH)):
            return False
        shared, own = jax.tree.leaves(fixed), [*self._own, COUNT]
        batched = jax.vmap(jaxpr_as_fun(one_lane), (*[None] * len(shared), *[0] * len(own)))
        closed = jax.make_jaxpr(batched)(*shared, *_rows(own, self._width))
        if not is_cut(closed := marker.marked(closed, LOOPS_OF_A_BATCH)):
            return False
        pieces = Pieces(closed, jax.tree.structure(shapes), self.mesh, len(shared), stoppable)
        return _Compiled(pieces, pieces.compile(shared, _rows(own, self._padded)))

    def __call__(self, own: Inputs | None = None, drive: DriveLanes | None = None) -> BatchResult:
        """Run its lanes, or as many others whose rows are `own`. If it is cut, it needs `drive`."""
        size = self.lanes.size
        with jax.enable_x64(self._x64):
            lanes = self.lanes if own is None else self.lanes.refilled(own)
            columns = list(select(lanes.columns, self._is_own))
            if self._padded > size:  # Copies of a real lane cannot hang or fault by themselves.
                columns = [x[np.minimum(np.arange(self._padded), size - 1)] for x in columns]
            if not self.is_cut:
                return self._result(self._run(self._fixed, columns))
            assert drive is not None
            columns.append(np.arange(self._padded, dtype=np.int32))
            return self._result(self._run(partial(self._drive, drive), self._fixed, columns))

    def _drive(self, drive: DriveLanes, segments: Segments, finish: Finish | None) -> Arrays:
        def early(results: Arrays) -> BatchResult:
            assert finish is not None
            return self._result(finish(results))

        name, code = self._prepared.name_of(segments.loop), self._prepared.executable.digest
        can_finish = finish is not None and segments.loop.spans_batch
        return drive(BatchLoop(name, segments, self._padded, code, early if can_finish else None))

    def _result(self, results: Any) -> BatchResult:
        prepared, size = self._prepared, self.lanes.size
        outs, report = jax.tree.map(lambda x: (x if is_key(x) else np.asarray(x))[:size], results)
        names = self.lanes.compiled.definition.outputs
        return BatchResult(names, prepared.executable.results, outs, *prepared.by_lane(report))


def _rows(types: Arrays, count: int) -> Arrays:
    return [type_of(x, (count, *x.shape)) for x in types]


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
