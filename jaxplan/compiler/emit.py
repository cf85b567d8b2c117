"""The plan for each kind of node."""

from collections.abc import Iterable, Mapping, Sequence

from jaxplan import plan
from jaxplan.compiler.dag import Dag
from jaxplan.compiler.order import order
from jaxplan.graph.nodes import (
    Body,
    Branch,
    Grad,
    Loop,
    Map,
    Node,
    Remote,
    Step,
    Stream,
)


def emit_plan(top: Body, dags: Mapping[Body, Dag]) -> plan.ExecutionPlan:
    def of_body(body: Body, depth: int) -> plan.ExecutionPlan:
        def of_unit(unit: int, depth: int) -> plan.ExecutionPlan:
            nodes = [body.nodes[place] for place in dags[body].units[unit].places]
            if len(nodes) > 1:
                return plan.Composite([node.id for node in nodes])
            return plan_of_node(nodes[0], [of_body(inner, depth + 1) for inner in nodes[0].bodies])

        return order(dags[body], of_unit, depth)

    return of_body(top, 0).simplify()


def in_order_made(nodes: Iterable[Node]) -> plan.ExecutionPlan:
    """The plainest plan of `nodes`: one after another, with nothing fused."""
    items = [plan_of_node(n, [in_order_made(body.nodes) for body in n.bodies]) for n in nodes]
    return items[0] if len(items) == 1 else plan.Sequence(items)


def plan_of_node(node: Node, bodies: Sequence[plan.ExecutionPlan]) -> plan.ExecutionPlan:
    """The item that runs `node`, given a plan for each of its bodies."""
    match node:
        case Loop():
            return plan.Loop(node.id, bodies[0], node.max_iterations, _until(node), _carry(node))
        case Branch():
            return plan.Branch(node.id, list(zip(node.labels, bodies, strict=True)))
        case Map():
            return plan.Map(node.id, bodies[0])
        case Grad():
            return plan.Grad(node.id, bodies[0])
        case Stream():
            stages = [node.stage(i).id for i in range(len(node.kinds))]
            return plan.Stream([node.id, *stages], node.chunk_size)
        case Step():
            labels = [str(body.label) for body in node.bodies]
            return plan.Step(node.id, list(zip(labels, bodies, strict=True)))
        case Remote():
            target = plan.WorkerId(node.worker) if node.worker else plan.Tag(str(node.tag))
            return plan.Remote(node.id, target, bodies[0])
    return plan.Execute(node.id)


def body_plans(item: plan.ExecutionPlan, node: Node) -> list[plan.ExecutionPlan]:
    """The plan that `item` has for each body of `node`. Arms may be listed in any order."""
    if not node.bodies:
        return []
    if isinstance(item, plan.Stream):
        return [plan.Execute(stage) for stage in item.node_ids[1:]]
    children = dict(item.children())
    is_labelled = isinstance(node, Branch | Step)
    return [children[body.label if is_labelled else None] for body in node.bodies]


def _until(node: Loop) -> plan.WhenSignaled | plan.Exhaust:
    """A literal flag has no node, so the loop itself gives the signal."""
    if not node.has_until:
        return plan.Exhaust()
    return plan.WhenSignaled(next((use.node for use in node.body.results[1].uses()), node.id))


def _carry(node: Loop) -> str | None:
    sources = {use.node for use in node.body.results[0].uses()}
    producers = [inner.id for inner in node.body.nodes if inner.id in sources]
    return producers[0] if len(producers) == 1 else None
