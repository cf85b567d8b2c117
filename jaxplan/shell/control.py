"""A branch or a map with an effect inside."""

from typing import Any

from jaxplan.core.errors import BranchError, LoopError
from jaxplan.core.values import PyTree, normalise
from jaxplan.graph.nodes import Branch, Map
from jaxplan.graph.semantics import rules
from jaxplan.lowering.function import describe_place
from jaxplan.lowering.host.values import rows_of, stack
from jaxplan.plan import ExecutionPlan
from jaxplan.shell.children.batch import ChildBatch, check_size
from jaxplan.shell.context import Failure, RunContext


def run_branch(node: Branch, plans: list[ExecutionPlan], context: RunContext) -> PyTree:
    selector, operand = normalise(context.read(node.args[0])), context.read_held(node.args[1])
    rules.check_selector(node, selector)
    label = selector = selector if isinstance(selector, str) else selector.item()
    if isinstance(selector, bool):
        label = str(selector).lower()
    elif isinstance(selector, int):
        label = dict(enumerate(name for name in node.labels if name != "default")).get(selector)
    arms = {name: number for number, name in enumerate(node.labels)}
    if (arm := arms.get(label, arms.get("default"))) is None:
        raise rules.no_arm(
            node.id, node.labels, selector, describe_place(context.pass_number, context.row)
        )
    return context.inside(node.bodies[arm], operand).run(node.bodies[arm], plans[arm])[0]


def run_map(node: Map, plan: ExecutionPlan, context: RunContext) -> PyTree:
    xs = context.read_held(node.args[0])
    count = rules.row_count(node.id, xs, "xs")
    check_size(node.id, count)
    row = rows_of(xs)

    def run_row(context: RunContext, index: int) -> Any:
        return context.at_row(index).inside(node.body, row(index)).run(node.body, plan)[0]

    try:
        rows = ChildBatch(context, node.id, "sync", range(count), run_row)._execute()
    except Failure as failure:
        # A fault has the class that it would have on the device.
        cause = failure.error.__cause__
        error = cause if isinstance(cause, BranchError | LoopError) else failure.error
    else:
        return stack(node.id, rows, node.body.results[0], count)
    raise error
