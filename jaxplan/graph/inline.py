"""Copying one graph into another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxplan.core.errors import InvalidBindingNode, MissingInput, suggest
from jaxplan.graph.draft import Draft
from jaxplan.graph.nodes import Bind, Definition, Input, Key, Marker, Node, Stream
from jaxplan.graph.ref import Outputs, Ref
from jaxplan.graph.template import Leaf, Template, Use
from jaxplan.graph.walk import depth, rewrite


def inline(draft: Draft, inner: Definition, given: Mapping[str, Any], id: str | None) -> Outputs:
    """Add the nodes of `inner` under the ids `<id>/<their id>`, so each call has its own keys."""
    with draft.node(id, inner.name) as call:
        draft.check_depth(depth(inner.body.nodes), call)
        inputs = _bind(draft, inner, given, call)
        seed = draft.template(given.get("seed"), call)
        ids: dict[str, str] = {}

        def rename(old: str) -> str:
            if old not in ids:
                ids[old] = draft.claim(None, f"{call}/{old}")
            return ids[old]

        def on_leaf(leaf: Leaf) -> Leaf:
            if not isinstance(leaf, Use):
                return leaf
            source = inputs.get(leaf.node) or Use(rename(leaf.node))
            return Use(source.node, source.path + leaf.path)

        def on_node(node: Node) -> Node:
            if isinstance(node, Key) and node.args[0].is_none:
                node = replace(node, args=(seed,))
            if isinstance(node, Stream):
                node = replace(node, host=draft.holds_host_input(node.args[0]))
            return replace(node, id=rename(node.id))

        body = rewrite(inner.body, on_node, on_leaf)
        draft.scopes[-1].nodes.extend(body.nodes)

        def to_ref(name: str, result: Template) -> Ref:
            if isinstance(whole := result.tree(), Use):
                return Ref(draft.scopes[-1], whole)
            leaves = [
                Ref(draft.scopes[-1], leaf) if isinstance(leaf, Use) else leaf.value
                for leaf in result.leaves
            ]
            return draft.constant(result.treedef.unflatten(leaves), f"{call}/{name}")

        return Outputs(zip(inner.outputs, map(to_ref, inner.outputs, body.results), strict=True))


def _bind(draft: Draft, inner: Definition, given: Mapping[str, Any], call: str) -> dict[str, Use]:
    """Where each input of `inner` comes from. Those that need a check go through a `Bind`."""
    names = [declared.name for declared in inner.inputs]
    for name in given:
        if name not in names and name != "seed":
            raise InvalidBindingNode(
                f"graph {inner.name!r} has no input {name!r}.", suggest(name, names, "inputs"), name
            )
    sources: dict[str, Use] = {}
    checked: dict[Input, Any] = {}
    for declared in inner.inputs:
        value = given.get(declared.name, declared.default)
        if value is Marker.REQUIRED:
            raise MissingInput(
                f"call {call!r} gives no value for input {declared.name!r} of {inner.name!r}.",
                f"Pass {declared.name}=... to g.call.",
                declared.name,
            )
        unconstrained = declared.shape is None and declared.dtype is None
        if isinstance(value, Ref) and (unconstrained or declared.host):
            sources[declared.id] = draft.use(value)
        else:
            checked[declared] = value
    if checked:
        values = draft.template(tuple(checked.values()), call)
        inputs = tuple(replace(d, id=call, default=Marker.REQUIRED, host=False) for d in checked)
        bound = draft.add(Bind(id=call, args=(values,), inputs=inputs))
        sources |= {declared.id: bound[i]._use for i, declared in enumerate(checked)}
    return sources
