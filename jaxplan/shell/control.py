"""A branch or a map with an effect inside."""

from typing import Any

from jaxplan.core.errors import BranchError, LoopError
from jaxplan.core.values import normalise
from jaxplan.graph.nodes import Branch, Map
from jaxplan.graph.semantics import rules
from jaxplan.lowering.region import describe_place
from jaxplan.shell.children.batch import ChildBatch, check_size
from jaxplan.shell.context import RunContext
from jaxplan.shell.rows import rows_of, stack
from jaxplan.shell.steps.effects import Failure
from jaxplan.shell.wide import read_held


def run_branch(node: Branch, place: RunContext) -> Any:
    selector, operand = normalise(place.read(node.args[0])), read_held(place, node.args[1])
    rules.check_selector(node, selector)
    label = selector = selector if isinstance(selector, str) else selector.item()
    if isinstance(selector, bool):
        label = str(selector).lower()
    elif isinstance(selector, int):
        label = dict(enumerate(name for name in node.labels if name != "default")).get(selector)
    arms = dict(zip(node.labels, node.bodies, strict=True))
    if (arm := arms.get(label) or arms.get("default")) is None:
        raise rules.no_arm(node.id, node.labels, selector, describe_place(place.turn, place.row))
    return place.run(arm, operand)[0]


def run_map(node: Map, place: RunContext) -> Any:
    xs = read_held(place, node.args[0])
    count = rules.row_count(node.id, xs, "xs")
    check_size(node.id, count)
    row = rows_of(xs)

    def run_row(place: RunContext, index: int) -> Any:
        return place.at_row(index).run(node.body, row(index))[0]

    try:
        rows = ChildBatch(place, node.id, "sync", range(count), run_row)._execute()
    except Failure as failure:
        # A fault has the class that it would have on the device.
        cause = failure.error.__cause__
        error = cause if isinstance(cause, BranchError | LoopError) else failure.error
    else:
        return stack(node.id, rows, node.body.results[0], count)
    raise error
