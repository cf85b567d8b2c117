"""The state of tracing one body."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.control.tracing.capture import Captured, capture
from jaxplan.control.tracing.staging import Arrays, scatter
from jaxplan.core.values import PyTree, is_array, to_jax
from jaxplan.graph.nodes import Body, Node
from jaxplan.graph.template import Template
from jaxplan.lowering.report import NO_FAULT, NOTHING, Report
from jaxplan.lowering.tracing import unify
from jaxplan.plan import ExecutionPlan


@dataclass(frozen=True)
class Findings:
    """What tracing a region learns about it."""

    selectors: dict[int, str | type] = field(default_factory=dict)
    """For each branch that can fault, its selector's label, or else `bool` or `int`."""
    rows: dict[int, int] = field(default_factory=dict)
    """For each node in a map that can fault or be reported, the rows of all the maps around it."""
    slices: set[tuple[int, int | None, Any]] = field(default_factory=set)
    """`(range, size, fit)`: the executable holds while that range has that `fit` to that size."""


@dataclass(frozen=True)
class RegionScope:
    """What all the bodies of a region share."""

    walk: Callable[[ExecutionPlan, "Frame"], None]
    nodes: Mapping[str, Node]
    sites: Mapping[str, int]
    """Each node's number, by which a fault names it."""
    first_range: Mapping[str, int]
    """For each `Index` node, the place of its first slice in `starts`."""
    starts: jax.Array
    salts: Mapping[str, jax.Array]
    seed: jax.Array
    reports_caps: bool
    findings: Findings
    code: str
    """A hash of the kernels and of the values that they capture."""
    saved: Collection[str] = ()
    """The loops that the host runs in segments."""
    lane: Any = None
    """A value that differs between the caller's lanes, if there are saved loops."""


@dataclass
class Frame:
    """The values and the faults so far of one body that is being traced."""

    region: RegionScope
    values: ChainMap[str, Any]
    position: tuple[Any, ...]
    """The enclosing passes and rows, outermost first."""
    index: Any = -1
    row: Any = -1
    halted: Any = None
    """Whether a scope around this one has a fault already, if it can."""
    report: Report = NOTHING
    rows: int | None = None
    """Those of all the maps around it."""

    def read(self, template: Template) -> Any:
        return template.fill(self.values, to_jax)

    def evaluate(self, body: Body, plan: ExecutionPlan) -> list[PyTree]:
        """The results of `body`, whose nodes are traced as `plan` orders them."""
        self.region.walk(plan, self)
        return [self.read(result) for result in body.results]

    def run(
        self, body: Body, plan: ExecutionPlan, *args: PyTree, rows: int | None = None, **place: Any
    ) -> tuple[list[Any], Report]:
        """Trace a body within this one. `place` is its `index`, or its `row` among `rows`."""
        values: dict[str, Any] = {}
        for pattern, arg in zip(body.params, args, strict=True):
            values |= pattern.match(arg)
        inner = replace(
            self,
            values=self.values.new_child(values),
            position=(*self.position, *place.values()),
            halted=self.is_halted(),
            report=NOTHING,
            rows=self.rows if rows is None else rows * (self.rows or 1),
            **place,
        )
        return inner.evaluate(body, plan), inner.report

    def is_halted(self) -> Any:
        """Whether there has been a fault, or None if there cannot have been."""
        if self.report.fault is None:
            return self.halted
        return self.report.has_fault if self.halted is None else self.halted | self.report.has_fault

    def add(self, report: Report) -> None:
        self.report = self.report.then(report)

    def fail_if(self, condition: Any, node: Node, detail: Any, cause: Any = 0) -> None:
        fields = (self._site(node), self.index + 1, self.row + 1, detail, cause, 1)
        # Unlike `jnp.stack`, this fuses into what reads it, and so takes no memory for each lane.
        fault: Any = NO_FAULT
        places = np.arange(len(fields), dtype=np.int32)
        for place, x in enumerate(fields):
            fault = jnp.where(places == place, jnp.asarray(x).astype(np.int32), fault)
        self.add(Report(jnp.where(condition, fault, NO_FAULT), {}))

    def report_if(self, is_unfinished: Any, node: Node) -> None:
        self.add(Report(None, {self._site(node): jnp.asarray(is_unfinished, np.int32)}))

    def _site(self, node: Node) -> int:
        site = self.region.sites[node.id]
        if self.rows is not None:
            self.region.findings.rows[site] = self.rows
        return site


class TracedBody(NamedTuple):
    """A body traced apart from its surroundings, to be replayed as a flat function."""

    label: str | None
    body: Captured
    """`(*consts) -> (*arrays of the result, *report)`."""
    treedef: Any
    types: Arrays
    """For every leaf of the result, static ones too."""
    report: Report
    """An empty report, of the structure that the body gives."""

    def unpack(self, outs: Arrays) -> tuple[Arrays, Report]:
        """The leaves of the result, and the report."""
        rest = iter(outs)
        leaves = scatter(rest, tuple(map(unify.is_type, self.types)), self.types)
        return leaves, jax.tree.unflatten(jax.tree.structure(self.report), rest)


def trace_body(body: Body, plan: ExecutionPlan, frame: Frame, operand: PyTree) -> TracedBody:
    found: list[Any] = []

    def run() -> Arrays:
        (result,), report = frame.run(body, plan, operand)
        leaves, treedef = jax.tree.flatten(result)
        found[:] = treedef, [unify.leaf_type(leaf) for leaf in leaves], report.cleared()
        return (*filter(is_array, leaves), *jax.tree.leaves(report))

    return TracedBody(body.label, capture(run, ()), *found)
