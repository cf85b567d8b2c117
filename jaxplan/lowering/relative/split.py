"""Splitting a graph, or a body, into a relative graph and its bindings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxplan.compiler import plan_graph
from jaxplan.compiler.effects import is_effect
from jaxplan.core.errors import GraphError
from jaxplan.core.values import split
from jaxplan.graph.builder import Graph, definition
from jaxplan.graph.kernels import KernelRegistry
from jaxplan.graph.nodes import Body, Call, Input
from jaxplan.graph.ref import Ref
from jaxplan.graph.semantics.bindings import Bindings, bind, pairs_of
from jaxplan.graph.walk import all_nodes, free_uses
from jaxplan.lowering.cache import relative_dims
from jaxplan.lowering.lifted import Lifted, is_scalar, scalar_dtype
from jaxplan.lowering.relative.form import GraphBindings, RelativeGraph, Tensor, filled, key_of


def relativize(
    graph: Graph, inputs: Bindings = (), registry: KernelRegistry | None = None
) -> tuple[RelativeGraph, GraphBindings]:
    """Split a pure graph into its relative form, and the names and numbers that it leaves out.

    Graphs whose forms have the same `key` share executables.

    Args:
        graph: a graph with no effect.
        inputs: values for its inputs, of which only the types count.
        registry: the kernels that nodes call by name.

    Raises:
        GraphError: if the graph has an effect.

    Example:
        >>> def scaled(name, factor):
        ...     g = jp.Graph()
        ...     g.output(y=g.input(name) * factor)
        ...     return jp.relativize(g, {name: 1.0})
        >>> (form, _), (other, bindings) = scaled("a", 2.0), scaled("b", 5.0)
        >>> form.key == other.key
        True
        >>> float(jp.run_relative(form, bindings, {"b": 3.0})["y"])
        15.0
    """
    registry = KernelRegistry.default() if registry is None else registry
    source, pairs = definition(graph), pairs_of(inputs)
    values = bind(graph, source, pairs).values
    live = plan_graph(source, registry).definition
    for node in all_nodes(live.body.nodes):
        if is_effect(node):
            raise GraphError(
                f"only a pure graph has a relative form, but node {node.id!r} is an effect.",
                "Run it with jp.compile(graph), whose regions share the same cache.",
                node.id,
            )
        if isinstance(node, Call):
            registry.resolve(node.kernel, node.id)
    relative, bindings = _split(live.body, live.inputs, list(values.values()), live.outputs)
    names = {key for key, _ in pairs if isinstance(key, str)}
    ids = {key._use.node for key, _ in pairs if isinstance(key, Ref)}
    left = (d for d in live.inputs if d.name not in names and d.id not in ids)
    return relative, replace(bindings, defaults={d.name: values[d.id] for d in left})


def relativize_body(
    body: Body, operands: Sequence[Any], scope: Mapping[str, Any]
) -> tuple[RelativeGraph, GraphBindings, list[Any]]:
    """A compiled graph's pure body on `operands`, split; and the values that `prepare` takes.

    `scope` holds, by id, the values of the scopes around the body.
    """
    values: dict[str, Any] = {}
    for pattern, operand in zip(body.params, operands, strict=True):
        values |= pattern.match(operand)
    values |= {use.node: scope[use.node] for use in free_uses(body)}
    inputs = [Input(id, id) for id in values]
    outputs = [str(number) for number in range(len(body.results))]
    given = list(values.values())
    return *_split(Body((), body.nodes, body.results), inputs, given, outputs), given


def _split(
    body: Body, inputs: Sequence[Input], values: list[Any], outputs: Sequence[str]
) -> tuple[RelativeGraph, GraphBindings]:
    lifted = Lifted(body, [declared.id for declared in inputs])
    arrays = [value for value in lifted.literals if not is_scalar(value)]
    leaves, skeleton = split(values)
    types = [jax.typeof(x) for x in (*arrays, *leaves)]
    dims, sizes = relative_dims([t.shape for t in types])
    tensors = tuple(Tensor(str(t.dtype), t.weak_type, d) for t, d in zip(types, dims, strict=True))
    relative = RelativeGraph(
        key=key_of(lifted, skeleton, tensors),
        precision=jax.enable_x64.value,
        body=filled(lifted.body, None),
        inputs=tuple(Input(d.id, d.id, dtype=d.dtype) for d in inputs),
        skeleton=skeleton,
        tensors=tensors,
        literals=tuple(scalar_dtype(x) if is_scalar(x) else None for x in lifted.literals),
    )
    return relative, GraphBindings(
        tensors=list(enumerate([*(declared.name for declared in inputs), *outputs])),
        shapes=sizes,
        scalars=list(filter(is_scalar, lifted.literals)),
        ranges=[(r.start, r.stop, r.step) for r in lifted.ranges],
        arrays=arrays,
        keys=list(lifted.keys),
    )
