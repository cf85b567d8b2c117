"""Which kernel each call means, and so which nodes the shell has to run."""

from dataclasses import replace

from jaxplan.core.errors import GraphError
from jaxplan.graph.kernels import Kernel, KernelRegistry
from jaxplan.graph.nodes import Body, Call, Definition, Grad, Node, Remote, Step, Stream
from jaxplan.graph.walk import all_nodes, rewrite


def resolve_kernels(definition: Definition, registry: KernelRegistry | None) -> Definition:
    """Replace registered names by their kernels. An unknown name stays, and fails when run."""
    known = KernelRegistry.default() if registry is None else registry

    def resolve(node: Node) -> Node:
        if isinstance(node, Call) and isinstance(node.kernel, str) and node.kernel in known:
            return replace(node, kernel=known.resolve(node.kernel, node.id))
        return node

    return replace(definition, body=rewrite(definition.body, resolve))


def is_effect(node: Node) -> bool:
    if isinstance(node, Call):
        return isinstance(node.kernel, Kernel) and node.kernel.is_effect
    return node.host if isinstance(node, Stream) else isinstance(node, Step | Remote)


def find_effects(definition: Definition) -> frozenset[str]:
    """The ids of the nodes that are an effect, or contain one."""
    found: set[str] = set()

    def visit(body: Body) -> bool:
        before = len(found)
        for node in body.nodes:
            inside = [visit(inner) for inner in node.bodies]
            if any(inside) and isinstance(node, Grad):
                raise _not_differentiable(node)
            if any(inside) or is_effect(node):
                found.add(node.id)
        return len(found) > before

    visit(definition.body)
    return frozenset(found)


def _not_differentiable(node: Grad) -> GraphError:
    effect = next(filter(is_effect, all_nodes(node.body.nodes)))
    return GraphError(
        f"node {node.id!r} differentiates a pure subgraph, but {effect.id!r} in it is an effect.",
        "Make that node outside the function, and use its ref inside.",
        node.id,
    )
