"""Warnings about a graph that runs, but perhaps not as its author meant."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np

from jaxplan.core.identity.content import captured_arrays
from jaxplan.core.values import describe
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.nodes import Body, Call, Definition, Grad, Key, Loop
from jaxplan.graph.walk import all_nodes, needs, uses_of

LARGE_BYTES = 1_000_000
"""A captured array of this size or more is worth a warning."""


@dataclass(frozen=True)
class Diagnostic:
    """A warning in `program.diagnostics`: its `kind`, the id of its `node`, and a `message`."""

    kind: Literal["dead_node", "blocked_gradient", "large_constant"]
    node: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind.replace('_', ' ')}: {self.message}"


def diagnose(source: Definition, live: Definition) -> tuple[Diagnostic, ...]:
    """The warnings about the graph `source`, of which the compiler has kept `live`."""
    kept = {node.id for node in all_nodes(live.body.nodes)}
    return (*_dead_nodes(source.body, kept), *_blocked_gradients(live), *_large_constants(live))


def _dead_nodes(body: Body, kept: set[str]) -> Iterator[Diagnostic]:
    for node in body.nodes:
        if node.id in kept:
            for inner in node.bodies:
                yield from _dead_nodes(inner, kept)
        else:
            message = f"no output or effect needs node {node.id!r}, so it does not run."
            yield Diagnostic("dead_node", node.id, message)


def _blocked_gradients(live: Definition) -> Iterator[Diagnostic]:
    """Kernels that stop a gradient which could otherwise pass from an input to an output."""
    varying = {
        declared.id
        for declared in live.inputs
        if declared.dtype is None or jax.dtypes.issubdtype(declared.dtype, np.inexact)
    }
    used = {use.node for use in uses_of(live.body.results)}
    for node in all_nodes(live.body.nodes):
        used.update(use.node for use in uses_of(node.args))
        used.update(use.node for body in node.bodies for use in uses_of(body.results))
    for node in all_nodes(live.body.nodes):
        if isinstance(node, Key):
            continue
        if isinstance(node, Grad) or any(use.node in varying for use in needs(node)):
            varying.add(node.id)
            varying.update(use.node for body in node.bodies for use in uses_of(body.params))
            if isinstance(node, Loop) and node.gradient == "implicit" and node.has_record:
                message = (
                    f"the history of loop {node.id!r} has no gradient: only its fixed point has."
                )
                yield Diagnostic("blocked_gradient", node.id, message)
            kernel = node.kernel if isinstance(node, Call) else None
            if isinstance(kernel, Kernel) and not kernel.differentiable and node.id in used:
                mark = "host=True" if kernel.host else "differentiable=False"
                message = f"gradients stop at node {node.id!r}, whose kernel has {mark}."
                yield Diagnostic("blocked_gradient", node.id, message)


def _large_constants(live: Definition) -> Iterator[Diagnostic]:
    functions = {
        node.id: node.kernel.fn
        for node in all_nodes(live.body.nodes)
        if isinstance(node, Call) and isinstance(node.kernel, Kernel) and not node.kernel.host
    }
    seen: dict[int, object] = {}
    for node_id, fn in functions.items():
        for array in captured_arrays(fn, seen):
            if array.nbytes >= LARGE_BYTES:
                message = (
                    f"the kernel of node {node_id!r} captures a {describe(array)} array of "
                    f"{array.nbytes / 1e6:.1f} MB, which slows compiling. Pass it as an argument."
                )
                yield Diagnostic("large_constant", node_id, message)
