"""Where loops' statuses go: which outputs they are, and whether anything uses them.

Where its `on_cap` is None, that use settles what an unfinished loop does. A status is used if an
output or an effect depends on it. The search follows each part of a value through carries, records,
arms and maps. A kernel is taken to need all of what it is given.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxplan.compiler.effects import is_effect
from jaxplan.graph.draft import identity
from jaxplan.graph.nodes import Bind, Body, Branch, Call, Definition, Index, Loop, Map, Node, Remote
from jaxplan.graph.results import LoopResult
from jaxplan.graph.template import Template, Use
from jaxplan.graph.walk import all_nodes, rewrite

Path = tuple[Hashable, ...]
"""Keys, field names and positions, from a value to a part of it."""

_DEEPEST = 12
"""Steps of a path. A longer one stands for all that is below its first steps."""


def settle_caps(definition: Definition, effectful: frozenset[str]) -> Definition:
    loops = [node for node in all_nodes(definition.body.nodes) if isinstance(node, Loop)]
    if all(loop.on_cap is not None for loop in loops):
        return definition
    needed = _Needs(definition.body, effectful).found

    def settled(node: Node) -> Node:
        if not isinstance(node, Loop) or node.on_cap is not None:
            return node
        if not (node.may_not_finish and needed[node.id]):
            return replace(node, on_cap="ignore")
        is_used = any(_field(path) in (None, "status") for path in needed[node.id] - {_RUNS})
        return replace(node, on_cap="report" if is_used else "raise")

    return replace(definition, body=rewrite(definition.body, settled))


def status_outputs(definition: Definition) -> list[str]:
    """The dotted names of the outputs that are a loop's status, or those of a mapped loop."""
    nodes = {node.id: node for node in all_nodes(definition.body.nodes)}
    return [
        ".".join(map(str, (name, *path)))
        for name, result in zip(definition.outputs, definition.body.results, strict=True)
        for path in _statuses(nodes, result.tree(), ())
    ]


def _statuses(nodes: Mapping[str, Node], tree: Any, path: Path) -> list[Path]:
    """The paths of the statuses in the part at `path` of a pytree of uses, from that part."""
    while path and not isinstance(tree, Use):
        if not _has(tree, path[0]):
            return []
        tree, path = _item(tree, path[0]), path[1:]
    return [
        (*map(_key, keys), *rest)
        for keys, use in jax.tree.leaves_with_path(tree)
        if isinstance(use, Use) and use.node in nodes
        for rest in _statuses_of(nodes, nodes[use.node], (*_path(use), *path))
    ]


def _statuses_of(nodes: Mapping[str, Node], node: Node, path: Path) -> list[Path]:
    """The same for a node's value. What a kernel has computed from a status is not one."""
    match node:
        case Loop():
            paths: list[Path] = [()] if _field(path) == "status" else []
            if not path:
                paths.append(("status",))
            for field, result in zip(("carry", "", "history"), node.body.results, strict=False):
                if field and _field(path) in (None, field):
                    inner = _statuses(nodes, result.tree(), path[1:])
                    paths += [rest if path else (field, *rest) for rest in inner]
            return paths
        case Map() | Branch() | Remote():
            first, *others = (_statuses(nodes, x.results[0].tree(), path) for x in node.bodies)
            return [rest for rest in first if all(rest in other for other in others)]
        case Bind() | Index():
            return _statuses(nodes, node.args[0].tree(), path)
        case Call() if getattr(node.kernel, "fn", None) is identity:
            return _statuses(nodes, node.args[0].tree()[0], path)
    return []


_RUNS: Path = ("iterations",)
"""What is needed of a node that has to run, though nothing reads its value."""


def _field(path: Path) -> str | None:
    """The field of a loop's result that a path starts with. None stands for all of them."""
    if not path:
        return None
    fields = LoopResult._fields
    return fields[path[0]] if path[0] in range(-len(fields), len(fields)) else str(path[0])  # type: ignore[call-overload]


class _Needs:
    """For each node and parameter, the paths of its value that an output or an effect needs."""

    def __init__(self, body: Body, effectful: frozenset[str]) -> None:
        self.found: defaultdict[str, set[Path]] = defaultdict(set)
        self._waiting: list[tuple[str, Path]] = []
        self._nodes = {node.id: node for node in all_nodes(body.nodes)}
        self._sources: defaultdict[str, list[Callable[[Path], None]]] = defaultdict(list)
        self._all(body.results)
        for node in self._nodes.values():
            self._link_parameters(node)
            if node.id in effectful:
                self._add(node.id, () if is_effect(node) else _RUNS)
        while self._waiting:
            id, path = self._waiting.pop()
            for source in self._sources[id]:
                source(path)
            if id in self._nodes:
                self._through(self._nodes[id], path)

    def _add(self, id: str, path: Path) -> None:
        if (path := path[:_DEEPEST]) not in self.found[id]:
            self.found[id].add(path)
            self._waiting.append((id, path))

    def _all(self, templates: Sequence[Template]) -> None:
        for template in templates:
            self._need(template.tree(), ())

    def _need(self, tree: Any, path: Path) -> None:
        """Need a part of a pytree of uses."""
        while path and not isinstance(tree, Use):
            if path == _RUNS and not _has(tree, path[0]):
                return
            if not _has(tree, path[0]):
                path = ()
                break
            tree, path = _item(tree, path[0]), path[1:]
        for use in jax.tree.leaves(tree):
            if isinstance(use, Use):
                self._add(use.node, (*_path(use), *path))

    def _link_parameters(self, node: Node) -> None:
        if not isinstance(node, Loop | Map | Branch | Remote):
            return
        for body in node.bodies:
            for pattern, arg in zip(body.params, node.args[-len(body.params) :], strict=True):
                is_carry = isinstance(node, Loop) and pattern is body.params[0]
                leaves = jax.tree.leaves_with_path(pattern.tree())
                for (keys, leaf), given in zip(leaves, arg.leaves, strict=True):
                    if not isinstance(leaf, Use):
                        continue
                    sources, where = self._sources[leaf.node], tuple(map(_key, keys))
                    sources.append(lambda path, given=given: self._need(given, path))  # type: ignore[misc]
                    if is_carry:
                        after = body.results[0].tree()
                        sources.append(lambda path, x=after, at=where: self._need(x, at + path))  # type: ignore[misc]

    def _through(self, node: Node, path: Path) -> None:
        match node:
            case Loop():
                carry, until, record, *verdict = node.body.results
                self._all([until, *verdict])
                if (field := _field(path)) in (None, "carry"):
                    self._need(carry.tree(), path[1:])
                if field in (None, "history"):
                    self._need(record.tree(), path[1:])
            case Map() | Branch() | Remote():
                self._all(node.args[:1] if isinstance(node, Branch) else ())
                for body in node.bodies:
                    self._need(body.results[0].tree(), path)
            case Bind():
                self._need(node.args[0].tree(), path)
            case Call() if getattr(node.kernel, "fn", None) is identity:
                self._need(node.args[0].tree()[0], path)
            case _:
                self._all(
                    [*node.args, *(result for body in node.bodies for result in body.results)]
                )


def _path(use: Use) -> Path:
    return tuple(step.key for step in use.path if step.kind != "unpack")


def _item(tree: Any, key: Hashable) -> Any:
    is_item = isinstance(tree, Mapping) or isinstance(key, int)
    return tree[key] if is_item else getattr(tree, str(key))


def _has(tree: Any, key: Hashable) -> bool:
    if isinstance(tree, Mapping):
        return key in tree
    if isinstance(key, int):
        return isinstance(tree, tuple | list) and -len(tree) <= key < len(tree)
    fields = getattr(tree, "_fields", None) or getattr(tree, "__dataclass_fields__", ())
    return key in fields


def _key(entry: Any) -> Hashable:
    """That of an entry in one of JAX's key paths."""
    return next(getattr(entry, name) for name in ("name", "idx", "key") if hasattr(entry, name))
