"""Graphs and their nodes as JSON. What is read is held to the rules that the builder keeps."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxplan.core.errors import GraphError
from jaxplan.graph import checks, nodes
from jaxplan.graph.codec.document import Part, dump, load
from jaxplan.graph.codec.values import Writer, read_template, read_value
from jaxplan.graph.draft import Draft
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.nodes import MAX_COUNT, MAX_DEPTH, Body, Input, Marker, Node
from jaxplan.graph.template import Template, Use
from jaxplan.graph.walk import all_nodes


class _Form(NamedTuple):
    """How many args and bodies a node has (None: any), and each body's parameters and results."""

    args: int | None
    bodies: int | None = 0
    params: int = 1
    results: int = 1


_FORMS: dict[type[Node], _Form] = {
    nodes.Call: _Form(args=2),
    nodes.Index: _Form(args=2),
    nodes.Bind: _Form(args=1),
    nodes.Key: _Form(args=1),
    nodes.Loop: _Form(args=2, bodies=1, params=2, results=3),
    nodes.Branch: _Form(args=2, bodies=None),
    nodes.Map: _Form(args=1, bodies=1),
    nodes.Grad: _Form(args=1, bodies=1),
    nodes.Stream: _Form(args=None, bodies=None, params=2),
    nodes.Step: _Form(args=1, bodies=None),
    nodes.Remote: _Form(args=1, bodies=1),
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
        form = _FORMS[kind]
        node = kind(
            id=id.name(),
            args=tuple(map(self.template, args.items(form.args))),
            bodies=tuple(self._body(body, form) for body in bodies.items(form.bodies)),
            **{name: _SETTINGS[name](p) for name, p in zip(names, settings, strict=True)},
        )
        if (problem := _problem(node)) is not None:
            raise part.error(problem)
        if isinstance(node, nodes.Loop):
            try:
                checks.loop(node)
            except GraphError as error:
                raise part.blamed_for(error) from None
        self.declare(node.id, id)
        return node

    def _body(self, part: Part, form: _Form) -> Body:
        label, params, inner, results = part.fields("label", "params", "nodes", "results")
        if self._depth == MAX_DEPTH:
            raise part.error(f"bodies nest more than {MAX_DEPTH} deep", "Flatten the nesting.")
        self._depth, visible = self._depth + 1, len(self._visible)
        patterns = tuple(map(read_template, params.items(form.params)))
        for pattern in patterns:
            for use in pattern.uses():
                self.declare(Part(use.node, params.place).name(), params)
        made = tuple(map(self.node, inner.items()))
        has_status = form is _FORMS[nodes.Loop] and len(results.items()) == form.results + 1
        given = tuple(map(self.template, results.items(form.results + has_status)))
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
    return None


def _is_one_call(body: Body) -> bool:
    return _are(body.nodes, nodes.Call) and body.results[0].tree() == Use(body.nodes[0].id)


def _are(values: Iterable[Any], *kinds: type) -> bool:
    return tuple(map(type, values)) == kinds


def to_json(graph: nodes.Definition) -> str:
    outputs = zip(graph.outputs, graph.body.results, strict=True)
    content = {
        "name": graph.name,
        "inputs": list(map(write_input, graph.inputs)),
        "nodes": list(map(write_node, graph.body.nodes)),
        "outputs": {name: Writer(name, "output").template(result) for name, result in outputs},
    }
    return dump("graph", content)


def from_json(text: str | bytes) -> Draft:
    name, inputs, top, outputs = load(text, "graph", "name", "inputs", "nodes", "outputs")
    draft, reader = Draft(name.name()), Reader()
    for part in inputs.items():
        declared = read_input(part)
        if declared.name in draft.inputs or declared.name == "seed":
            raise part.error(f"the input name {declared.name!r} is already taken")
        reader.declare(declared.id, part)
        draft.inputs[declared.name] = declared
    for part in top.items():
        draft.scopes[0].nodes.append(made := reader.node(part))
        for node in all_nodes([made]):
            if isinstance(node, nodes.Stream) and node.host != draft.holds_host_input(node.args[0]):
                raise part.error(f"'host' of stream {node.id!r} does not match its source")
    draft.outputs = {name: reader.template(outputs.field(name)) for name in outputs.of(dict)}
    draft.ids = reader.ids
    return draft
