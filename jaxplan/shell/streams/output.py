"""`program.stream`: a stream's output, a chunk at a time."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

from jaxplan.compiler import plan_graph
from jaxplan.core.errors import GraphError
from jaxplan.core.values import PyTree, split
from jaxplan.graph.nodes import Body, Call, Definition, Stream
from jaxplan.graph.semantics.bindings import Bound
from jaxplan.graph.template import Access, Template, Use
from jaxplan.graph.walk import all_nodes, ancestors, needs, uses_of
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.shell.context import Walk, entered
from jaxplan.shell.streams.run import flow, on_device
from jaxplan.shell.streams.stages import Stages

_OUTPUT = Access("field", "output")


def stream(walk: Walk, compiled: CompiledGraph, bound: Bound) -> Generator[PyTree, None, None]:
    node, earlier = compiled.part(stream, lambda: _split(compiled))  # This raises at the call.

    def chunks() -> Generator[PyTree, None, None]:
        with entered(walk, compiled, bound) as top:
            context, taken = top._replace(compiled=earlier), earlier.definition
            values = context.run(taken.body, earlier.partitioned())
            context.values.update(zip(taken.outputs, values, strict=True))
            with closing(flow(node, context, Stages(node, context))) as outs:
                for out in outs:
                    if any(x.shape[:1] != (0,) for x in split(out)[0]):
                        yield on_device(out, node.id)

    return chunks()


def _split(compiled: CompiledGraph) -> tuple[Stream, CompiledGraph]:
    """The stream to follow, and a graph whose outputs are the values that it takes."""
    source, registry = compiled.source, compiled.registry
    output = Template.of(Use(_chosen(source), (_OUTPUT,)))
    streamed = replace(source, body=replace(source.body, results=(output,)), outputs=("output",))
    *earlier, last = ancestors(plan_graph(streamed, registry).definition.body, output, bool)
    for node in all_nodes([*earlier, last]):
        if isinstance(node, Call):
            registry.resolve(node.kernel, node.id)
    assert isinstance(last, Stream)
    needed = {use.node for use in needs(last)}
    ids = tuple(node.id for node in earlier if node.id in needed)
    body = Body((), tuple(earlier), tuple(Template.of(Use(id)) for id in ids))
    return last, CompiledGraph(
        compiled.graph, registry, source=replace(source, body=body, outputs=ids)
    )


def _chosen(source: Definition) -> str:
    """The graph's only stream, or the only one whose output is an output of the graph."""
    ids = [node.id for node in source.body.nodes if isinstance(node, Stream)]
    shown = {u.node for u in uses_of(source.body.results) if u.path[:1] in ((), (_OUTPUT,))}
    for candidates in (ids, [id for id in ids if id in shown]):
        if len(candidates) == 1:
            return candidates[0]
    raise GraphError(
        f"program.stream needs one stream to follow, but graph {source.name!r} has {ids or 'none'} "
        "outside its bodies.",
        "Name the output of exactly one stream in g.output.",
    )
