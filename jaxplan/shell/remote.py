"""A subgraph that is placed on another machine. Ray is imported only if the caller has."""

import sys
from typing import Any
from weakref import WeakSet

import jax

from jaxplan.core.status import Unfinished
from jaxplan.core.values import normalise, split, weaken
from jaxplan.graph.nodes import Remote
from jaxplan.graph.walk import all_nodes, free_uses
from jaxplan.plan import ExecutionPlan
from jaxplan.shell.context import RunContext
from jaxplan.store.values.codec import Unstorable

_LOCAL = "remote nodes run locally: no Ray cluster is connected. Call ray.init(address) first."
_told: WeakSet[Any] = WeakSet()
"""The programs that have logged it."""


def run_remote(node: Remote, plan: ExecutionPlan, context: RunContext) -> Any:
    operand = normalise(context.read(node.args[0]))
    scope = node.body.params[0].match(operand)
    scope |= {use.node: context.values[use.node] for use in free_uses(node.body)}
    entry = context.entry(node.id, "a remote body", list(scope.values()))
    if entry.is_filled:
        return _replay(context, *entry.load())
    if _is_connected():
        value = _on_cluster(node, plan, context, scope)
    else:
        _say_local(node, context)
        value = context.inside(node.body, operand).run(node.body, plan)[0]
    value = normalise(value)
    if context.session.journal is not None:
        weak = [jax.typeof(leaf).weak_type for leaf in split(value)[0]]
        inside = {each.id for each in all_nodes(node.body.nodes)}
        capped = [
            (str(loop), getattr(loop, "rows", None), getattr(loop, "warns", False))
            for loop in list(context.session.capped)
            if loop in inside
        ]
        try:
            entry.save((value, weak, capped))
        except Unstorable as error:
            context.warn(node.id, f"a resumed run will repeat a remote body: {error.problem}")
    return value


def _is_connected() -> bool:
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return is_initialized is not None and is_initialized()


def _on_cluster(
    node: Remote, plan: ExecutionPlan, context: RunContext, scope: dict[str, Any]
) -> Any:
    from jaxplan.shell.remote_call import call_worker

    for inner in all_nodes(node.body.nodes) if context.session.journal else ():
        if getattr(inner, "save_every", None) is not None:
            context.warn(
                inner.id, f"save_every of {inner.id!r} is not honoured: a worker has no store."
            )
    return call_worker(node, plan, context, scope)


def _say_local(node: Remote, context: RunContext) -> None:
    """Each run has the event, but a program that is called in a loop logs it once."""
    if context.compiled not in _told:
        _told.add(context.compiled)
        context.warn(node.id, _LOCAL)
    elif _LOCAL not in context.session.warned:
        context.session.warned.add(_LOCAL)
        context.emit("warning", node.id, _LOCAL)


def _replay(context: RunContext, value: Any, weak: list[bool], capped: list[Any]) -> Any:
    """The store does not keep weak types, and they decide the precision of what comes next."""
    for loop in capped:
        context.report_cap(Unfinished(loop) if isinstance(loop, str) else Unfinished(*loop))
    data, skeleton = split(normalise(value))
    return skeleton.fill(
        [weaken(x) if is_weak else x for x, is_weak in zip(data, weak, strict=True)]
    )
