"""The shell's walk over a partitioned plan: it calls the regions, and runs what is between them."""

from functools import partial

from jaxplan.compiler.emit import body_plans
from jaxplan.core.threads.cancelling import CancelScope, Suspended
from jaxplan.core.threads.waiting import gather
from jaxplan.core.values import PyTree
from jaxplan.graph import nodes
from jaxplan.plan import ExecutionPlan, Parallel, Sequence
from jaxplan.plan.variants import Region, own_ids
from jaxplan.shell.context import RunContext
from jaxplan.shell.control import run_branch, run_map
from jaxplan.shell.loop import run_loop
from jaxplan.shell.remote import run_remote
from jaxplan.shell.saved import SavedRegion
from jaxplan.shell.steps.effects import run_kernel
from jaxplan.shell.steps.generator import run_step
from jaxplan.shell.streams.run import run_stream


def walk(context: RunContext, body: nodes.Body, plan: ExecutionPlan) -> list[PyTree] | None:
    """Run `plan`, which is all or part of that of `body`, and put its values in `context`.

    If one region is the whole body, it gives the body's results, and they are returned instead.
    """
    context.check()
    match plan:
        case Region(gives=None):
            return _call_region(context, body, plan)
        case Region(gives=tuple(ids)):
            context.values.update(zip(ids, _call_region(context, body, plan), strict=True))
        case Sequence(items):
            for item in items:
                walk(context, body, item)
        case Parallel(items):
            inner = context._replace(scope=CancelScope(context.scope))
            gather(inner.scope, [partial(_beside_others, inner, body, item) for item in items])
        case _:
            for node in map(context.compiled.by_id.__getitem__, own_ids(plan)):
                context.values[node.id] = _evaluate(node, body_plans(plan, node), context)
    return None


def _beside_others(context: RunContext, body: nodes.Body, plan: ExecutionPlan) -> None:
    """A failure stops the other items of a `Parallel`. A question does not."""
    try:
        walk(context, body, plan)
    except BaseException as error:
        if not isinstance(error, Suspended):
            context.scope.cancel()
        raise


def _evaluate(node: nodes.Node, plans: list[ExecutionPlan], context: RunContext) -> PyTree:
    """The value of `node`. `plans` has one for each of its bodies."""
    match node:
        case nodes.Call():
            return run_kernel(node, context)
        case nodes.Step():
            return run_step(node, plans, context)
        case nodes.Loop():
            return run_loop(node, plans[0], context)
        case nodes.Branch():
            return run_branch(node, plans, context)
        case nodes.Map():
            return run_map(node, plans[0], context)
        case nodes.Stream():
            return run_stream(node, context)
        case nodes.Remote():
            return run_remote(node, plans[0], context)
    raise AssertionError(f"the shell cannot run node {node.id!r}")


def _call_region(context: RunContext, body: nodes.Body, region: Region) -> list[PyTree]:
    lowered = context.compiled.lowered(region, body, saving=context.session.journal is not None)
    saves_itself = context.autosave is not None
    prepared, arguments = lowered.prepare(
        context.values, context.seed, context.position, named=saves_itself
    )
    for id, message in lowered.unsaved.items():
        context.warn(id, message)
    if lowered.saved or saves_itself:
        drive = SavedRegion(context, next(iter(own_ids(region)), ""), prepared, arguments)
        ran = prepared.run_saved(arguments, drive, saves_itself)
    else:
        ran = prepared.run(arguments)
    results, unfinished = prepared.on_host(*ran, context.pass_number, context.row)
    for loop in unfinished:
        context.report_cap(loop)
    return results
