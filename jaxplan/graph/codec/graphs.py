"""A whole graph as JSON."""

from jaxplan.graph.codec.bodies import Reader, read_input, write_input, write_node
from jaxplan.graph.codec.document import dump, load
from jaxplan.graph.codec.values import Writer
from jaxplan.graph.draft import Draft
from jaxplan.graph.nodes import Definition, Stream
from jaxplan.graph.walk import all_nodes


def to_json(graph: Definition) -> str:
    outputs = zip(graph.outputs, graph.body.results, strict=True)
    content = {
        "name": graph.name,
        "inputs": list(map(write_input, graph.inputs)),
        "nodes": list(map(write_node, graph.body.nodes)),
        "outputs": {name: Writer(name, "output").template(result) for name, result in outputs},
    }
    return dump("graph", content)


def from_json(text: str | bytes) -> Draft:
    name, inputs, nodes, outputs = load(text, "graph", "name", "inputs", "nodes", "outputs")
    draft, reader = Draft(name.name()), Reader()
    for part in inputs.items():
        declared = read_input(part)
        if declared.name in draft.inputs or declared.name == "seed":
            raise part.error(f"the input name {declared.name!r} is already taken")
        reader.declare(declared.id, part)
        draft.inputs[declared.name] = declared
    for part in nodes.items():
        draft.scopes[0].nodes.append(made := reader.node(part))
        for node in all_nodes([made]):
            if isinstance(node, Stream) and node.host != draft.holds_host_input(node.args[0]):
                raise part.error(f"'host' of stream {node.id!r} does not match its source")
    draft.outputs = {name: reader.template(outputs.field(name)) for name in outputs.of(dict)}
    draft.ids = reader.ids
    return draft
