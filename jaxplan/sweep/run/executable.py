"""A pure program on many lanes at once, for sweeps."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.core.errors import JaxplanError
from jaxplan.core.values import is_array, split
from jaxplan.graph import nodes
from jaxplan.graph.semantics.bindings import conform
from jaxplan.lowering.batch import Lanes
from jaxplan.program import Program


class BatchResult(NamedTuple):
    outputs: dict[str, Any]
    """NumPy arrays, with a row for each lane."""
    errors: dict[int, JaxplanError]
    capped: dict[int, tuple[str, ...]]
    """For the lanes that have any, the loops that ended unfinished and did not raise."""


class Batch:
    """A pure program on a fixed number of lanes, compiled now. A lane's fault is its own."""

    def __init__(
        self, program: Program, shared: Mapping[str, Any], lanes: Mapping[str, Any]
    ) -> None:
        bindings = _first_lane(shared, lanes)
        self._prepared, arguments = program._prepare(bindings, named=True, reports_caps=True)
        self._definition = program.definition
        values = program.check(bindings).values.values()
        self._counts = [len(split(value)[0]) for value in values]
        size = next((len(x) for x in split(dict(lanes))[0]), 1)
        self._lanes = Lanes(self._prepared, arguments, self._columns(lanes), size)
        self._x64 = jax.enable_x64.value

    @property
    def nbytes(self) -> int:
        """The memory that a call needs on each device, besides its arguments."""
        return self._lanes.nbytes

    def __call__(self, lanes: Mapping[str, Any]) -> BatchResult:
        with jax.enable_x64(self._x64):
            outs, report = self._lanes(self._columns(lanes))
        results = self._prepared.executable.results.fill(outs)
        outputs = dict(zip(self._definition.outputs, results, strict=True))
        return BatchResult(outputs, *self._prepared.by_lane(report))

    def _columns(self, lanes: Mapping[str, Any]) -> list[Any]:
        columns: list[Any] = []
        for declared, count in zip(self._definition.inputs, self._counts, strict=True):
            is_own = declared.name in lanes
            columns += (
                split(_conform_lanes(declared, lanes[declared.name]))[0]
                if is_own
                else [None] * count
            )
        return [*columns, lanes.get("seed")]


def has_callbacks(program: Program, shared: Mapping[str, Any], lanes: Mapping[str, Any]) -> bool:
    """Whether a lane does more than compute, as with `jax.debug.print` or `io_callback`."""
    prepared, _ = program._prepare(_first_lane(shared, lanes), named=True, reports_caps=True)
    return bool(prepared.executable.jaxpr.effects)


def _first_lane(shared: Mapping[str, Any], lanes: Mapping[str, Any]) -> list[tuple[str, Any]]:
    first = jax.tree.map(lambda x: x[0] if is_array(x) else x, dict(lanes))
    return [*shared.items(), *first.items()]


def _conform_lanes(declared: nodes.Input, stacked: Any) -> Any:
    """`conform` for values with a leading axis of lanes, whose shapes have been checked."""

    def joined(value: Any) -> Any:
        return (
            np.stack(list(map(joined, value)), axis=1) if isinstance(value, list | tuple) else value
        )

    value = stacked if declared.shape is None else joined(stacked)
    return conform(replace(declared, shape=None), value, {})
