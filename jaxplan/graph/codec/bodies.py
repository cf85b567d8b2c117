"""Nodes as JSON. What is read is held to the rules that the builder keeps."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxplan.core.errors import GraphError
from jaxplan.graph import checks, nodes
from jaxplan.graph.codec.document import Part
from jaxplan.graph.codec.values import Writer, read_template, read_value
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.nodes import MAX_COUNT, MAX_DEPTH, Body, Input, Marker, Node
from jaxplan.graph.template import Template, Use

_FORMS: dict[type[Node], tuple[int | None, int | None, int, int]] = {
    # The numbers of args and bodies (None: any), and of each body's parameters and results.
    nodes.Call: (2, 0, 0, 0),
    nodes.Index: (2, 0, 0, 0),
    nodes.Bind: (1, 0, 0, 0),
    nodes.Key: (1, 0, 0, 0),
    nodes.Loop: (2, 1, 2, 3),
    nodes.Branch: (2, None, 1, 1),
    nodes.Map: (1, 1, 1, 1),
    nodes.Grad: (1, 1, 1, 1),
    nodes.Stream: (None, None, 2, 1),
    nodes.Step: (1, None, 1, 1),
    nodes.Remote: (1, 1, 1, 1),
}
_KINDS = {kind.__name__: kind for kind in _FORMS}


def _settings(kind: type[Node]) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)[len(dataclasses.fields(Node)) :]]


def write_input(declared: Input) -> dict[str, Any]:
    writer = Writer(declared.id, "input")
    default = [] if declared.default is Marker.REQUIRED else [declared.default]
    fields = vars(declared) | {"default": default}
    return {name: writer.value(value) for name, value in fields.items()}


def read_input(part: Part) -> Input:
    id, name, shape, dtype, default, host = part.fields(*vars(Input("", "")))
    try:
        dims = checks.dims(read_value(shape), name.name())
    except GraphError:
        raise shape.expected("a tuple of sizes and names") from None
    value = read_value(default.items(1)[0]) if default.of(list) else Marker.REQUIRED
    return Input(id.name(), name.name(), dims, _value(dtype, np.dtype | None), value, host.of(bool))


def write_body(body: Body, writer: Writer) -> dict[str, Any]:
    return {
        "label": body.label,
        "params": list(map(writer.template, body.params)),
        "nodes": list(map(write_node, body.nodes)),
        "results": list(map(writer.template, body.results)),
    }


def write_node(node: Node) -> dict[str, Any]:
    writer = Writer(node.id)

    def setting(name: str, value: Any) -> Any:
        if name == "inputs":
            return list(map(write_input, value))
        if name == "index":
            value = ["array" if item is Marker.OPERAND else item for item in value]
        return writer.value(list(value) if isinstance(value, tuple) else value)

    return {
        "kind": type(node).__name__,
        "id": node.id,
        **{name: setting(name, getattr(node, name)) for name in _settings(type(node))},
        "args": list(map(writer.template, node.args)),
        "bodies": [write_body(body, writer) for body in node.bodies],
    }


def _value(part: Part, kinds: Any) -> Any:
    if not isinstance(value := read_value(part), kinds):
        raise part.expected(f"a value of type {getattr(kinds, '__name__', kinds)}")
    return value


def _index_item(part: Part) -> Any:
    item = Marker.OPERAND if part.data == "array" else read_value(part)
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    if item not in (Marker.OPERAND, ...) and not all(isinstance(x, int | None) for x in parts):
        raise part.expected("an integer, a slice, an ellipsis, null or 'array'")
    return item


def _positive(part: Part) -> int:
    return part.count(1, MAX_COUNT)


_ON_CAP = "raise", "warn", "ignore", "nan", "report"
_SETTINGS: dict[str, Callable[[Part], Any]] = {
    "kernel": lambda part: _value(part, Kernel | str),
    "fn": lambda part: _value(part, Callable),
    "index": lambda part: tuple(map(_index_item, part.items())),
    "inputs": lambda part: tuple(map(read_input, part.items())),
    "kinds": lambda part: tuple(p.choice("fixed", "evolving", "barrier") for p in part.items()),
    "gradient": lambda part: part.choice("passes", "implicit"),
    "on_cap": lambda part: part.optional(lambda p: p.choice(*_ON_CAP)),
    "mode": lambda part: part.choice("value_and_grad", "forward", "reverse"),
    "max_iterations": lambda part: part.optional(lambda part: part.count(0, MAX_COUNT)),
    **dict.fromkeys(["record_every", "chunk_size"], _positive),
    **dict.fromkeys(["save_every", "max_turns"], lambda part: part.optional(_positive)),
    **dict.fromkeys(["worker", "tag"], lambda part: part.optional(Part.name)),
    **dict.fromkeys(["has_aux", "host", "has_output"], lambda part: part.of(bool)),
}


class Reader:
    """Reads the nodes of one graph, in order, so that it knows what each may use."""

    def __init__(self) -> None:
        self.ids: dict[str, None] = {}
        self._visible: dict[str, None] = {}
        self._depth = 0

    def declare(self, id: str, part: Part) -> None:
        if id in self.ids:
            raise part.error(f"the id {id!r} is already taken")
        self.ids[id] = self._visible[id] = None

    def template(self, part: Part) -> Template:
        template = read_template(part)
        for use in template.uses():
            if use.node not in self._visible:
                raise part.error(f"{use.node!r} is not made earlier, in this scope or around it")
        return template

    def node(self, part: Part) -> Node:
        kind = _KINDS[part.field("kind").choice(*_KINDS)]
        names = _settings(kind)
        _, id, args, bodies, *settings = part.fields("kind", "id", "args", "bodies", *names)
        n_args, n_bodies, *form = _FORMS[kind]
        node = kind(
            id=id.name(),
            args=tuple(map(self.template, args.items(n_args))),
            bodies=tuple(self._body(body, *form) for body in bodies.items(n_bodies)),
            **{name: _SETTINGS[name](p) for name, p in zip(names, settings, strict=True)},
        )
        if (problem := _problem(node)) is not None:
            raise part.error(problem)
        self.declare(node.id, id)
        return node

    def _body(self, part: Part, n_params: int, n_results: int) -> Body:
        label, params, inner, results = part.fields("label", "params", "nodes", "results")
        if self._depth == MAX_DEPTH:
            raise part.error(f"bodies nest more than {MAX_DEPTH} deep", "Flatten the nesting.")
        self._depth, visible = self._depth + 1, len(self._visible)
        patterns = tuple(map(read_template, params.items(n_params)))
        for pattern in patterns:
            for use in pattern.uses():
                self.declare(Part(use.node, params.place).name(), params)
        made = tuple(map(self.node, inner.items()))
        has_verdict = n_results == 3 and len(results.items()) == 4  # Only a loop has three.
        given = tuple(map(self.template, results.items(n_results + has_verdict)))
        while len(self._visible) > visible:
            self._visible.popitem()
        self._depth -= 1
        return Body(patterns, made, given, label.optional(lambda part: part.of(str)))


def _problem(node: Node) -> str | None:
    """What is wrong between the parts of a node, each of which is well formed."""
    labels = [body.label for body in node.bodies]
    trees = [arg.tree() for arg in node.args]
    patterns = [body.params for body in node.bodies]
    match node:
        case nodes.Call() if not _are(trees, tuple, dict):
            return "a call takes a tuple and a dict"
        case nodes.Step() | nodes.Bind() if not _are(trees, tuple):
            return "this node takes a tuple"
        case nodes.Bind() if len(trees[0]) != len(node.inputs):
            return "there must be a value for each input"
        case nodes.Index() if not _are(trees[1:], tuple) or len(trees[1]) != node.index.count(
            Marker.OPERAND
        ):
            return "there must be a value for each 'array' in the index"
        case nodes.Branch() | nodes.Step() if None in labels or len(set(labels)) < len(labels):
            return "each body needs a label of its own"
        case nodes.Branch() if not labels:
            return "a branch needs an arm"
        case nodes.Remote() if (node.worker is None) == (node.tag is None):
            return "a remote node needs either a worker or a tag"
        case nodes.Stream() if not len(node.args) - 1 == len(node.bodies) == len(node.kinds):
            return "a stream needs a kind, an init and a body for each stage"
        case nodes.Stream() if not all(map(_is_one_call, node.bodies)):
            return "a stage is one call"
        case nodes.Stream() | nodes.Step():
            whole = (isinstance(params[-1].tree(), Use) for params in patterns)
            return None if all(whole) else "a body's last parameter is one ref"
    for params in patterns:
        for pattern, arg in zip(params, node.args[-len(params) :], strict=True):
            if pattern.treedef != arg.treedef:
                return "a body's parameters must have the structure of the node's args"
    if isinstance(node, nodes.Loop):
        try:
            checks.loop(node)
        except GraphError as error:
            return str(error).partition(".\n")[0]
    return None


def _is_one_call(body: Body) -> bool:
    return _are(body.nodes, nodes.Call) and body.results[0].tree() == Use(body.nodes[0].id)


def _are(values: Iterable[Any], *kinds: type) -> bool:
    return tuple(map(type, values)) == kinds
