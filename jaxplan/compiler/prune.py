"""Dropping the nodes, and the loop records, that no output or effect needs."""

from collections.abc import Iterable
from dataclasses import replace

from jaxplan.graph.nodes import Body, Definition, Loop, Node
from jaxplan.graph.results import LoopResult
from jaxplan.graph.template import Access, Template, Use
from jaxplan.graph.walk import uses_of

_NOT_HISTORY = frozenset(
    access
    for place, name in enumerate(LoopResult._fields)
    if not name.startswith("history")
    for access in (
        Access("field", name),
        Access("item", place),
        Access("item", place - len(LoopResult._fields)),
    )
)


def drop_dead_nodes(definition: Definition, effectful: frozenset[str]) -> Definition:
    """One sweep from last to first: a node is made before its uses, so all are seen by then."""
    needed = set(effectful)
    needs_history: set[str] = set()

    def mark(templates: Iterable[Template]) -> None:
        for use in uses_of(templates):
            needed.add(use.node)
            if _may_read_history(use):
                needs_history.add(use.node)

    def prune(body: Body) -> Body:
        mark(body.results)
        kept: list[Node] = []
        for node in reversed(body.nodes):
            if node.id not in needed:
                continue
            if isinstance(node, Loop) and node.id not in needs_history and not node.save_every:
                node = _without_record(node)
            mark(node.args)
            kept.append(
                replace(node, bodies=tuple(map(prune, node.bodies))) if node.bodies else node
            )
        return replace(body, nodes=tuple(reversed(kept)))

    return replace(definition, body=prune(definition.body))


def _may_read_history(use: Use) -> bool:
    return next((step for step in use.path if step.kind != "unpack"), None) not in _NOT_HISTORY


def _without_record(node: Loop) -> Loop:
    carry, until, _ = node.body.results
    return replace(node, bodies=(replace(node.body, results=(carry, until, Template.of(None))),))
