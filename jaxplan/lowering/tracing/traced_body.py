"""A body traced apart from its surroundings, to be replayed as a flat function."""

from typing import Any, NamedTuple

import jax

from jaxplan.control.tracing.capture import Captured, capture
from jaxplan.control.tracing.staging import Arrays, scatter
from jaxplan.core.values import is_array
from jaxplan.graph.nodes import Body
from jaxplan.lowering.report import Report
from jaxplan.lowering.tracing import unify
from jaxplan.lowering.tracing.frame import Frame


class TracedBody(NamedTuple):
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


def trace_body(body: Body, frame: Frame, operand: Any) -> TracedBody:
    found: list[Any] = []

    def run() -> Arrays:
        (result,), report = frame.run(body, operand)
        leaves, treedef = jax.tree.flatten(result)
        found[:] = treedef, [unify.leaf_type(leaf) for leaf in leaves], report.cleared()
        return (*filter(is_array, leaves), *jax.tree.leaves(report))

    return TracedBody(body.label, capture(run, ()), *found)
