"""What a trial's graph shows before it is compiled: its types, and the hashes that identify it."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.control.rewriting import equinox
from jaxplan.control.tracing.staging import inner_jaxprs, key_words
from jaxplan.core.errors import ExecutionError
from jaxplan.core.identity import CODE, EXACT, Hasher, fingerprint
from jaxplan.core.settings import backend, current_numerics
from jaxplan.core.values import is_array, is_number
from jaxplan.graph import nodes
from jaxplan.graph.walk import all_nodes
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.lowering.function import Arguments, Prepared
from jaxplan.sweep.trials.function import named_outputs

_CALLBACKS = ("pure_callback", "io_callback")
_MOST_TRACES = 8


def code_digest(compiled: CompiledGraph) -> str:
    """Of the graph, its kernels and what they capture, and of JAX's version and settings."""
    # Effects may hold locks and connections, and their trials must still be found again.
    hasher = Hasher(EXACT if compiled.is_pure else EXACT.portable)
    return hasher(compiled.definition, jax, current_numerics())


def trace_digest(compiled: CompiledGraph, bindings: dict[str, Any]) -> str:
    """Of what the pure nodes trace to. A pure program's batches then run this very trace."""
    if not compiled.is_pure:
        return compiled.early_trace(compiled.bind(bindings))
    with backend("auto"):  # The backend changes no meaning, so it is no part of an id.
        traced = _traced(compiled, bindings)
    return traced[0].executable.digest + traced[0].executable.form if traced else ""


def calls_back(compiled: CompiledGraph, bindings: dict[str, Any]) -> bool:
    """Whether a pure program takes values from Python as it runs."""
    if not (traced := _traced(compiled, bindings)):
        return False
    return _calls_back(traced[0].executable.jaxpr)


def _calls_back(jaxpr: Any) -> bool:
    """Equinox's checks, which every Diffrax solve has, call back only to raise."""
    return any(
        eqn.primitive.name in _CALLBACKS or any(map(_calls_back, inner_jaxprs(eqn)))
        for eqn in jaxpr.eqns
        if not equinox.is_error_check(eqn)
    )


def draws_from_seed(compiled: CompiledGraph) -> bool:
    """A step may spawn children that do."""
    return any(
        isinstance(node, nodes.Step) or (isinstance(node, nodes.Key) and node.args[0].is_none)
        for node in all_nodes(compiled.definition.body.nodes)
    )


class Likeness(NamedTuple):
    """What a pure program has to have in common on two machines, where its paths differ."""

    platform: str
    parts: dict[str, str]

    @classmethod
    def of(
        cls, compiled: CompiledGraph, shared: dict[str, Any], lanes: dict[str, Any]
    ) -> "Likeness":
        first = jax.tree.map(lambda leaf: leaf[0] if is_array(leaf) else leaf, lanes)
        traced, definition = _traced(compiled, shared | first), compiled.definition
        prepared = traced[0] if traced else None
        calls = (node for node in all_nodes(definition.body.nodes) if isinstance(node, nodes.Call))
        held = [prepared.data if prepared else (), [each.default for each in definition.inputs]]
        numbers = (x for x in jax.tree.leaves(held) if is_array(x) or is_number(x))
        parts = {
            "JAX settings": repr((jax.enable_x64.value, current_numerics())),
            "code or libraries": Hasher(CODE.portable)([n.kernel for n in calls]),
            "traces": prepared.executable.digest if prepared else "",
            "constants": fingerprint([np.asarray(key_words(x)) for x in numbers]),
        }
        return cls(jax.default_backend(), parts)

    def check(self, own: "Likeness") -> None:
        if others := [name for name, digest in self.parts.items() if own.parts[name] != digest]:
            raise ExecutionError(
                f"the graph that the worker built has other {' and '.join(others)} than the "
                "driver's.",
                "Give every machine the same libraries, files and environment variables, name "
                "files with path:, and seed what the experiment draws.",
            )


def output_types(compiled: CompiledGraph, inputs: dict[str, Any]) -> dict[str, Any] | None:
    """A pure program's outputs, as shapes and dtypes. A batch then reuses the trace."""
    if (traced := _traced(compiled, inputs)) is None:
        return None
    prepared, arguments = traced
    outs, _ = jax.eval_shape(prepared.run, arguments)
    results = prepared.executable.results.fill(outs)
    return named_outputs(dict(zip(compiled.definition.outputs, results, strict=True)))


def integer_types(
    compiled: CompiledGraph, inputs: dict[str, Any], names: list[str]
) -> dict[str, Any]:
    """How to pass those of the Python integers `names` that must not become integer arrays.

    One that starts a loop takes the type that the body gives it. Lanes are strongly typed, so
    there it is made a float if only that traces.
    """
    bound = compiled.bind(inputs | {name: int(inputs[name]) for name in names}).values
    weak = [d.name for d in compiled.definition.inputs if getattr(bound[d.id], "weak_type", False)]
    if not (weak := [name for name in weak if name in names]) or not compiled.is_pure:
        return dict.fromkeys(weak, int)
    as_float = jax.dtypes.canonicalize_dtype(float).type
    subsets = (s for size in range(len(weak) + 1) for s in itertools.combinations(weak, size))
    for subset in itertools.islice(subsets, _MOST_TRACES):
        if output_types(compiled, inputs | {name: as_float(inputs[name]) for name in subset}):
            return dict.fromkeys(subset, as_float)
    return {}


def _traced(compiled: CompiledGraph, inputs: dict[str, Any]) -> tuple[Prepared, Arguments] | None:
    try:
        return compiled.prepare(compiled.bind(inputs), reports_caps=True, named=True)
    except Exception:  # The trials will fail with it, when they are run.
        return None
