"""Traversals that follow data flow, whatever the kind of node."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from jaxplan.graph.nodes import Body, Node
from jaxplan.graph.template import Leaf, Template, Use


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """`nodes` and everything nested in them, each before its bodies."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from all_nodes(body.nodes)


def uses_of(templates: Iterable[Template]) -> Iterator[Use]:
    return (use for template in templates for use in template.uses())


def free_uses(body: Body) -> Iterator[Use]:
    """What `body` takes from the scopes around it."""
    local = {use.node for use in uses_of(body.params)} | {node.id for node in body.nodes}
    for node in body.nodes:
        yield from (use for use in needs(node) if use.node not in local)
    yield from (use for use in uses_of(body.results) if use.node not in local)


def needs(node: Node) -> Iterator[Use]:
    """Every value from outside `node` that it, or anything nested in it, uses."""
    yield from uses_of(node.args)
    for body in node.bodies:
        yield from free_uses(body)


def depth(nodes: Iterable[Node]) -> int:
    """How deeply bodies nest in `nodes`."""
    return max((1 + depth(body.nodes) for node in nodes for body in node.bodies), default=0)


def rewrite(
    body: Body,
    on_node: Callable[[Node], Node] = lambda node: node,
    on_leaf: Callable[[Leaf], Leaf] | None = None,
) -> Body:
    """A copy of `body` with every leaf and node changed, at every depth, in the order made."""

    def templates(old: tuple[Template, ...]) -> tuple[Template, ...]:
        return old if on_leaf is None else tuple(t.replace(on_leaf) for t in old)

    def visit(node: Node) -> Node:
        args = templates(node.args)
        bodies = tuple(rewrite(inner, on_node, on_leaf) for inner in node.bodies)
        return on_node(replace(node, args=args, bodies=bodies))

    params = templates(body.params)
    return Body(params, tuple(map(visit, body.nodes)), templates(body.results), body.label)


def ancestors(body: Body, result: Template, is_included: Callable[[Node], bool]) -> list[Node]:
    """The nodes of `body` that `result` comes from, as far back as they are included."""
    wanted, found = {use.node for use in result.uses()}, []
    for node in reversed(body.nodes):
        if node.id in wanted and is_included(node):
            wanted.update(use.node for use in needs(node))
            found.append(node)
    return found[::-1]
