"""`program.stream`: a stream's output, a chunk at a time."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from jaxplan.compiler import compile_graph
from jaxplan.core.errors import GraphError
from jaxplan.core.values import split
from jaxplan.graph.nodes import Body, Call, Definition, Node, Stream
from jaxplan.graph.semantics.bindings import Bound
from jaxplan.graph.template import Access, Template, Use
from jaxplan.graph.walk import all_nodes, needs, uses_of
from jaxplan.shell.run import entered
from jaxplan.shell.script import CompiledGraph
from jaxplan.shell.streams.run import flow, on_device
from jaxplan.shell.streams.stages import Stages

_OUTPUT = Access("field", "output")


class _Part(NamedTuple):
    """A stream, and a body that gives the values of the nodes that it takes."""

    node: Stream
    earlier: Body


_parts: WeakKeyDictionary[CompiledGraph, _Part] = WeakKeyDictionary()


def stream(script: CompiledGraph, bound: Bound) -> Generator[Any, None, None]:
    if script not in _parts:
        _parts[script] = _part(script)
    return _chunks(script, bound, *_parts[script])


def _chunks(
    script: CompiledGraph, bound: Bound, node: Stream, earlier: Body
) -> Generator[Any, None, None]:
    with entered(script, bound) as place:
        ids = [use.node for use in uses_of(earlier.results)]
        place.values.update(zip(ids, place.run(earlier), strict=True))
        with closing(flow(node, place, Stages(node, place))) as outs:
            for out in outs:
                if any(x.shape[:1] != (0,) for x in split(out)[0]):
                    yield on_device(out, node.id)


def _part(script: CompiledGraph) -> _Part:
    source = script.compiled.source
    id = _chosen(source)
    body = replace(source.body, results=(Template.of(Use(id, (_OUTPUT,))),))
    live = compile_graph(replace(source, body=body, outputs=("output",)), script.registry)
    wanted = {id}
    kept: list[Node] = []
    for node in reversed(live.definition.body.nodes):
        if node.id in wanted:
            kept.append(node)
            wanted.update(use.node for use in needs(node))
    for node in all_nodes(kept):
        if isinstance(node, Call):
            script.registry.resolve(node.kernel, node.id)
    last, *earlier = kept
    assert isinstance(last, Stream)
    taken = {use.node for use in needs(last)}
    results = tuple(Template.of(Use(node.id)) for node in earlier if node.id in taken)
    return _Part(last, Body((), tuple(reversed(earlier)), results))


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
