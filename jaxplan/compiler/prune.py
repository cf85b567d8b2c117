"""Dropping the nodes, loop records and stream outputs that no output or effect needs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from jaxplan.graph.nodes import Body, Definition, Loop, Node, Stream
from jaxplan.graph.results import LoopResult, StreamResult
from jaxplan.graph.template import Access, Template
from jaxplan.graph.walk import uses_of


def _accesses(fields: tuple[str, ...], *names: str) -> frozenset[Access]:
    """Every way to take one of `names` from a named tuple."""
    places = [fields.index(name) - back for name in names for back in (0, len(fields))]
    return frozenset([*(Access("field", n) for n in names), *(Access("item", p) for p in places)])


_NOT_HISTORY = _accesses(LoopResult._fields, "carry", "iterations", "status")
_NOT_OUTPUT = _accesses(StreamResult._fields, "states")


def drop_dead_nodes(definition: Definition, kept_anyway: frozenset[str]) -> Definition:
    """One sweep from last to first: a node is made before its uses, so all are seen by then.

    The nodes `kept_anyway` stay even if nothing uses them.
    """
    taken: defaultdict[str, set[Access | None]] = defaultdict(set)

    def mark(templates: Iterable[Template]) -> None:
        for use in uses_of(templates):
            taken[use.node].add(next((step for step in use.path if step.kind != "unpack"), None))

    def prune(body: Body) -> Body:
        mark(body.results)
        kept: list[Node] = []
        for node in reversed(body.nodes):
            if node.id not in taken and node.id not in kept_anyway:
                continue
            if isinstance(node, Loop) and taken[node.id] <= _NOT_HISTORY and not node.save_every:
                node = _without_record(node)
            if isinstance(node, Stream) and taken[node.id] <= _NOT_OUTPUT:
                node = _without_output(node, kept_anyway)
            mark(node.args)
            kept.append(
                replace(node, bodies=tuple(map(prune, node.bodies))) if node.bodies else node
            )
        return replace(body, nodes=tuple(reversed(kept)))

    return replace(definition, body=prune(definition.body))


def _without_record(node: Loop) -> Loop:
    carry, until, _, *verdict = node.body.results
    results = carry, until, Template.of(None), *verdict
    return replace(node, bodies=(replace(node.body, results=results),))


def _without_output(node: Stream, kept_anyway: frozenset[str]) -> Stream:
    stages = enumerate(node.kinds)
    n = 1 + max(
        (i for i, k in stages if k == "evolving" or node.stage(i).id in kept_anyway), default=-1
    )
    args, bodies, kinds = node.args[: n + 1], node.bodies[:n], node.kinds[:n]
    return replace(node, has_output=False, args=args, bodies=bodies, kinds=kinds)
