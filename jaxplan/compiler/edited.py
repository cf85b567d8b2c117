"""Taking a plan that the compiler did not make: one that was edited, or read from JSON.

The plan's caps, stop signals, chunk sizes and placements are copied onto the graph's nodes. So
they count in every hash of the graph, and decide which nodes are needed, as if written there.
"""

from collections.abc import Iterator, Set
from dataclasses import replace

from jaxplan import plan
from jaxplan.compiler.emit import body_plans, plan_of_node
from jaxplan.core.errors import GraphError, PlanError, suggest
from jaxplan.core.values import describe
from jaxplan.graph import checks, nodes
from jaxplan.graph.template import Template, Use
from jaxplan.graph.walk import all_nodes, needs, rewrite
from jaxplan.plan import ExecutionPlan
from jaxplan.plan.variants import own_ids

_FROM_PROGRAM = "Start from jp.compile(graph).plan."


def adopt_settings(
    source: nodes.Definition, given: ExecutionPlan
) -> tuple[nodes.Definition, frozenset[str]]:
    """`source` with the settings of the plan `given`, and the ids that the plan names."""
    if not isinstance(given, ExecutionPlan):
        fix = "Pass a program's plan, or read one with jp.plan.ExecutionPlan.from_json(text)."
        raise PlanError(f"expected a plan, but got {describe(given)}.", fix)
    known = {node.id: node for node in all_nodes(source.body.nodes)}
    items: dict[str, ExecutionPlan] = {}
    for id, item in _named(given):
        if id not in known:
            problem = f"the plan names {id!r}, which is no node of graph {source.name!r}."
            raise PlanError(problem, suggest(id, known, "nodes"), id)
        if id in items:
            raise PlanError(f"the plan runs node {id!r} twice.", "Keep one of them.", id)
        items[id] = item

    def adopted(node: nodes.Node) -> nodes.Node:
        try:
            return _with_settings(node, items.get(node.id))
        except GraphError as error:
            fix = "Change the plan's max_iterations, until or chunk_size."
            raise PlanError(f"under this plan, {error.problem}", fix, node.id) from error

    return replace(source, body=rewrite(source.body, adopted)), frozenset(items)


def _named(item: ExecutionPlan) -> Iterator[tuple[str, ExecutionPlan]]:
    """Each id in the plan, with the item that holds it."""
    if isinstance(item, plan.Composite | plan.Stream):
        yield from ((id, item) for id in item.node_ids)
    elif not isinstance(item, plan.Sequence | plan.Parallel):
        yield from ((id, item) for id in own_ids(item))
    for _, child in item.children():
        yield from _named(child)


def _with_settings(node: nodes.Node, item: ExecutionPlan | None) -> nodes.Node:
    match node, item:
        case nodes.Loop(), plan.Loop(max_iterations=cap):
            carry, _, *rest = node.body.results
            body = replace(node.body, results=(carry, _stop_signal(node, item), *rest))
            cap = checks.optional_count(cap, 0, "max_iterations", node.id)
            checks.loop(loop := replace(node, max_iterations=cap, bodies=(body,)))
            return loop
        case nodes.Stream(), plan.Stream(chunk_size=size):
            return replace(node, chunk_size=checks.count(size, 1, "chunk_size", node.id))
        case nodes.Remote(), plan.Remote(target=plan.Tag(tag)):
            return replace(node, worker=None, tag=tag)
        case nodes.Remote(), plan.Remote(target=plan.WorkerId(worker)):
            return replace(node, worker=worker, tag=None)
    return node


def _stop_signal(node: nodes.Loop, item: plan.Loop) -> Template:
    """The flag that ends the loop under `item`."""
    if isinstance(item.until, plan.Exhaust):
        return Template.of(None)
    in_body = list(own_ids(item.body))
    if isinstance(item.until, plan.WhenSignaled):
        signal = item.until.node
    else:
        signal = in_body[-1] if in_body else node.id
    written = plan_of_node(node, [item.body])
    if isinstance(written, plan.Loop) and written.until == plan.WhenSignaled(signal):
        return node.body.results[1]  # The graph knows which part of the node's value it is.
    if signal not in (inner := [each.id for each in node.body.nodes]):
        problem = f"loop {node.id!r} is to stop on {signal!r}, which is no node of its body."
        raise PlanError(problem, suggest(signal, inner, "nodes of its body"), node.id)
    return Template.of(Use(signal))


def check_plan(body: nodes.Body, given: ExecutionPlan, effectful: Set[str]) -> None:
    """Raise `PlanError` unless `given` runs every node of `body`, each after those it uses."""
    members = {node.id: node for node in body.nodes}
    planned = dict.fromkeys(own_ids(given))
    if (id := next((id for id in members if id not in planned), None)) is not None:
        problem = f"the plan omits node {id!r}, or has it in another body than the graph does."
        raise PlanError(
            problem, f"An output, an effect or a planned node needs it. {_FROM_PROGRAM}", id
        )
    if (id := next((id for id in planned if id not in members), None)) is not None:
        problem = f"the plan has node {id!r} in another body than the graph does."
        raise PlanError(problem, _FROM_PROGRAM, id)
    done: set[str] = set()

    def follow(item: ExecutionPlan) -> None:
        if isinstance(item, plan.Sequence | plan.Parallel):
            for inner in item.plans:
                follow(inner)
                if isinstance(item, plan.Parallel):  # No branch may count on another.
                    done.difference_update(own_ids(inner))
            done.update(own_ids(item))
            return
        for node in map(members.__getitem__, own_ids(item)):
            for use in needs(node):
                if use.node in members and use.node not in done:
                    raise PlanError(
                        f"the plan runs node {node.id!r} before its input {use.node!r} is ready.",
                        f"Put {use.node!r} earlier, in a Sequence.",
                        node.id,
                    )
            _check_item(node, item, effectful)
            done.add(node.id)

    follow(given)


def _check_item(node: nodes.Node, item: ExecutionPlan, effectful: Set[str]) -> None:
    """Raise unless `item` is a way to run `node`, and its plans fit the node's bodies."""
    expected = plan_of_node(node, [plan.Empty()] * len(node.bodies))
    can_fuse = isinstance(expected, plan.Execute) and node.id not in effectful

    def misfit(has: object, needs: object) -> PlanError:
        problem = f"the plan gives node {node.id!r} {has}, but the graph needs {needs}."
        return PlanError(problem, _FROM_PROGRAM, node.id)

    if type(item) is not type(expected) and not (isinstance(item, plan.Composite) and can_fuse):
        raise misfit(f"the variant {type(item).__name__}", type(expected).__name__)
    if isinstance(item, plan.Stream):
        if item != expected:
            raise misfit(f"the stages {item.node_ids()[1:]}", expected.node_ids()[1:])
        return
    has, wanted = ([str(label) for label, _ in each.children()] for each in (item, expected))
    if sorted(has) != sorted(wanted):
        raise misfit(f"the labels {has}", wanted)
    source, true_source = (getattr(each, "carry_from", None) for each in (item, expected))
    if source not in (None, true_source):
        raise misfit(f"carry_from={source!r}", repr(true_source))
    for body, inner in zip(node.bodies, body_plans(item, node), strict=True):
        check_plan(body, inner, effectful)
