"""The one walk over a plan."""

from functools import partial
from typing import Any

from jaxplan.core.threads.cancelling import CancelScope, Suspended
from jaxplan.core.threads.waiting import gather
from jaxplan.core.values import normalise
from jaxplan.graph import nodes
from jaxplan.shell.context import RunContext
from jaxplan.shell.control import run_branch, run_map
from jaxplan.shell.loop import run_loop
from jaxplan.shell.remote import run_remote
from jaxplan.shell.schedule import Schedule, Together
from jaxplan.shell.steps.effects import run_kernel
from jaxplan.shell.steps.generator import run_step
from jaxplan.shell.streams.run import run_stream
from jaxplan.shell.stretch import Stretch
from jaxplan.shell.wide import read_held


def walk(place: RunContext, body: nodes.Body) -> list[Any]:
    """The results of `body`, whose parameters `place` has."""
    place.check()
    schedule = place.script.schedule(body, place.session.journal is not None)
    if isinstance(schedule, Stretch):
        return schedule.run(place)
    _follow(place, schedule)
    if body is place.script.definition.body:
        outputs = zip(place.script.definition.outputs, body.results, strict=True)
        return [normalise(place.read(out), f"output {name!r}", name) for name, out in outputs]
    return [read_held(place, result) for result in body.results]


def _follow(place: RunContext, schedule: Schedule) -> None:
    for item in schedule:
        place.check()
        if isinstance(item, Stretch):
            place.values.update(zip(item.gives, item.run(place), strict=True))
        elif isinstance(item, Together):
            inner = place._replace(scope=CancelScope(place.scope))
            gather(inner.scope, [partial(_branch, inner, branch) for branch in item.branches])
        else:
            place.values[item.id] = _evaluate(item, place)


def _branch(place: RunContext, schedule: Schedule) -> None:
    """A failure stops the other branches. A question does not."""
    try:
        _follow(place, schedule)
    except BaseException as error:
        if not isinstance(error, Suspended):
            place.scope.cancel()
        raise


def _evaluate(node: nodes.Node, place: RunContext) -> Any:
    match node:
        case nodes.Call():
            return run_kernel(node, place)
        case nodes.Step():
            return run_step(node, place)
        case nodes.Loop():
            return run_loop(node, place)
        case nodes.Branch():
            return run_branch(node, place)
        case nodes.Map():
            return run_map(node, place)
        case nodes.Stream():
            return run_stream(node, place)
        case nodes.Remote():
            return run_remote(node, place)
    raise AssertionError(f"the shell cannot run node {node.id!r}")
