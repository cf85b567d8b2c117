"""The data flow of a compiled graph, for its pictures."""

from collections.abc import Iterator

from jaxplan.compiler.pipeline import PlannedGraph
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.nodes import Branch, Call, Grad, Loop, Node, Stream
from jaxplan.graph.template import Template
from jaxplan.graph.walk import all_nodes, uses_of
from jaxplan.plan.base import outline
from jaxplan.plan.diagram.flow import Flow, Port, Wire


def find_flow(planned: PlannedGraph) -> Flow:
    definition = planned.definition
    nodes = list(all_nodes(definition.body.nodes))
    params = {
        # A stream is drawn as one node, so what its stages are given comes from itself.
        use.node: Port("gives", node.id)
        if isinstance(node, Stream)
        else Port("params", node.id, number)
        for node in nodes
        for number, body in enumerate(node.bodies)
        for use in uses_of(body.params)
    }

    def into(target: Port, value: Template, is_control: bool = False) -> Iterator[Wire]:
        for use in value.uses():
            yield Wire(params.get(use.node, Port("gives", use.node)), target, is_control)

    wires: list[Wire] = []
    for node in nodes:
        for place, arg in enumerate(node.args):
            wires += into(Port("takes", node.id), arg, isinstance(node, Branch) and place == 0)
        for body in node.bodies:
            for place, result in enumerate(body.results):
                wires += into(Port("gives", node.id), result, isinstance(node, Loop) and place == 1)
    for name, result in zip(definition.outputs, definition.body.results, strict=True):
        wires += into(Port("output", name), result)

    inputs = {declared.id: declared.name for declared in definition.inputs}
    details = {node.id: detail for node in nodes if (detail := _detail(node))}
    return Flow(outline(planned.partitioned), inputs, definition.outputs, wires, details)


def _detail(node: Node) -> str | None:
    match node:
        case Call(kernel=Kernel(host=True)):
            return "host kernel"
        case Call(kernel=Kernel(cache=True)):
            return "cached kernel"
        case Call(kernel=Kernel(differentiable=False)):
            return "no gradient"
        case Loop(gradient="implicit"):
            return "implicit gradient"
        case Loop(has_over=True):
            return "over rows"
        case Stream(host=True):
            return "from the host"
        case Grad(mode="forward" | "reverse"):
            return f"{node.mode} Jacobian"
    return None
