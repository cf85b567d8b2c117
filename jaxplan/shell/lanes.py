"""A pure program with `save_every` loops, on lanes that each keep their own checkpoints."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.core.errors import JaxplanError
from jaxplan.core.host import is_key
from jaxplan.core.threads.cancelling import CancelScope
from jaxplan.core.values import split
from jaxplan.graph.nodes import Definition
from jaxplan.lowering.region import Region
from jaxplan.lowering.saved.loop import SavedLoop
from jaxplan.lowering.saved.pieces import Pieces
from jaxplan.shell.context import escaped
from jaxplan.shell.script import CompiledGraph
from jaxplan.shell.segments import Segments, saved_loops_in
from jaxplan.store import Store
from jaxplan.store.checkpoints import Checkpoints, Records


def saved_loops(definition: Definition) -> tuple[list[str], dict[str, str]]:
    """The loops whose `save_every` a `SavedBatch` honours, and for each other one, why not."""
    return saved_loops_in(definition.body.nodes)


class Segment(NamedTuple):
    """A segment that has been run and saved."""

    loop: str
    passes: int
    lanes: list[int]
    running: list[int]
    """Those of `lanes` that have not finished."""
    records: Callable[[int], Records]
    """All of a lane's records so far."""


class SavedResult(NamedTuple):
    outputs: dict[str, Any]
    errors: dict[int, JaxplanError]
    capped: dict[int, tuple[str, ...]]
    stopped: dict[int, int]
    """The passes taken by each lane that `on_segment` stopped."""


class SavedBatch:
    """Traced now, for this number of lanes. Threads may share it."""

    def __init__(
        self,
        script: CompiledGraph,
        shared: Mapping[str, Any],
        lanes: Mapping[str, Any],
        stoppable: bool = False,
    ) -> None:
        shared_data, shared_skeleton = split(dict(shared))
        lane_data, lane_skeleton = split(dict(lanes))
        saved, _ = saved_loops(script.definition)

        def one_lane(shared_data: Any, lane_data: Any, lane: Any) -> Any:
            values, seed = script.bind(
                [*shared_skeleton.fill(shared_data).items(), *lane_skeleton.fill(lane_data).items()]
            )
            region = Region(script.definition.body, list(values), True, saved)
            self._prepared, arguments = region.prepare(list(values.values()), seed)
            return self._prepared.run(arguments._replace(lane=lane))

        script.check_kernels()
        self._outputs = script.definition.outputs
        self._shared = jax.device_put(shared_data)
        self._numbers = np.arange(len(lane_data[0]) if lane_data else 1, dtype=np.int32)
        self._x64 = jax.enable_x64.value
        batched = jax.vmap(one_lane, (None, 0, 0))
        self._pieces = Pieces(batched, self._shared, lane_data, self._numbers, stoppable=stoppable)

    def __call__(
        self,
        lanes: Mapping[str, Any],
        store: Store,
        run_ids: Sequence[str | None],
        on_segment: Callable[[Segment], Iterable[int] | None] | None = None,
        cancel: threading.Event | None = None,
    ) -> SavedResult:
        """Run each lane on from its run's checkpoints. Padding comes last, with None as its id."""
        prepared, scope = self._prepared, CancelScope(trigger=cancel)
        stopped: dict[int, int] = {}

        def drive(loop: SavedLoop, operands: Any, carry: Any) -> Any:
            node = prepared.region.node_at(loop.site).id
            key = escaped(node)
            owners = [None if run is None else Checkpoints(store, run, key) for run in run_ids]
            segments = Segments(node, loop, operands, carry, owners, outer_axes=1)
            for damage in (owner.damage for owner in owners if owner and owner.damage):
                logging.getLogger("jaxplan").warning(f"loop {node!r} goes back: {damage}")
            for lane in stopped:
                segments.stop(lane)
            while not segments.is_finished:
                scope.check()
                passes, added = segments.advance()
                running = [lane for lane in segments.running_owners() if lane in added]
                segment = Segment(node, passes, list(added), running, segments.records)
                for lane in (on_segment(segment) if on_segment else None) or ():
                    stopped[lane] = segments.passes(lane)
                    segments.stop(lane)
            return segments.results()

        with jax.enable_x64(self._x64):
            outs, report = self._pieces(drive, self._shared, split(dict(lanes))[0], self._numbers)
        results = prepared.executable.results.fill(
            [x if is_key(x) else np.asarray(x) for x in outs]
        )
        outputs = dict(zip(self._outputs, results, strict=True))
        return SavedResult(outputs, *prepared.by_lane(report), stopped)
