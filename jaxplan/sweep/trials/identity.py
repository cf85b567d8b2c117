"""Hashes of a sweep's graphs: for trials' ids, and for a worker to compare with its driver's."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.cluster.setup import Setup
from jaxplan.control.tracing.staging import equations, key_words
from jaxplan.core.errors import ExecutionError
from jaxplan.core.identity import Hasher, fingerprint
from jaxplan.core.numerics import current_numerics
from jaxplan.core.settings import backend
from jaxplan.core.values import is_array, is_number
from jaxplan.graph import nodes
from jaxplan.graph.walk import all_nodes
from jaxplan.lowering.region import Prepared
from jaxplan.program import Program
from jaxplan.shell.dependencies import early_trace

_CALLBACKS = ("pure_callback", "io_callback")


def code_digest(program: Program) -> str:
    """Of the graph, its kernels and what they capture, and of JAX's version and settings."""
    # Effects may hold locks and connections, and their trials must still be found again.
    hasher = Hasher(opaque_by_type=not program.is_pure)
    return hasher(program.definition, jax, current_numerics())


def trace_digest(program: Program, bindings: dict[str, Any]) -> str:
    """Of what the pure nodes trace to. A pure program's batches then run this very trace."""
    if not program.is_pure:
        return early_trace(program._script, program.check(bindings))
    with backend("auto"):  # The backend changes no meaning, so it is no part of an id.
        prepared = _traced(program, bindings)
    return prepared.executable.digest if prepared else ""


def calls_back(program: Program, bindings: dict[str, Any]) -> bool:
    """Whether a pure program takes values from Python as it runs."""
    if not (prepared := _traced(program, bindings)):
        return False
    return any(eqn.primitive.name in _CALLBACKS for eqn in equations(prepared.executable.jaxpr))


def draws_from_seed(program: Program) -> bool:
    """A step may spawn children that do."""
    return any(
        isinstance(node, nodes.Step) or (isinstance(node, nodes.Key) and node.args[0].is_none)
        for node in all_nodes(program.definition.body.nodes)
    )


class Likeness(NamedTuple):
    """What a pure program has to have in common on two machines, where its paths differ."""

    setup: Setup
    platform: str
    parts: dict[str, str]

    @classmethod
    def of(cls, program: Program, shared: dict[str, Any], lanes: dict[str, Any]) -> "Likeness":
        first = jax.tree.map(lambda leaf: leaf[0] if is_array(leaf) else leaf, lanes)
        prepared, definition = _traced(program, shared | first), program.definition
        calls = (node for node in all_nodes(definition.body.nodes) if isinstance(node, nodes.Call))
        held = [prepared.data if prepared else (), [each.default for each in definition.inputs]]
        numbers = (x for x in jax.tree.leaves(held) if is_array(x) or is_number(x))
        parts = {
            "JAX settings": repr((jax.enable_x64.value, current_numerics())),
            "code or libraries": Hasher("code", opaque_by_type=True)([n.kernel for n in calls]),
            "traces": prepared.executable.digest if prepared else "",
            "constants": fingerprint([np.asarray(key_words(x)) for x in numbers]),
        }
        return cls(Setup.here(), jax.default_backend(), parts)

    def check(self, own: "Likeness") -> None:
        if others := [name for name, digest in self.parts.items() if own.parts[name] != digest]:
            raise ExecutionError(
                f"the graph that the worker built has other {' and '.join(others)} than the "
                "driver's.",
                "Give every machine the same libraries, files and environment variables, name "
                "files with path:, and seed what the experiment draws.",
            )


def _traced(program: Program, bindings: dict[str, Any]) -> Prepared | None:
    try:
        return program._prepare(bindings, named=True, reports_caps=True)[0]
    except Exception:  # The trials will fail with it, when they are run.
        return None
