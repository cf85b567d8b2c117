"""A subgraph that is placed on another machine. Ray is imported only if the caller has."""

import re
import sys
from collections import ChainMap
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

import jax
import numpy as np

from jaxplan.core.errors import JaxplanError
from jaxplan.core.status import Unfinished
from jaxplan.core.threads.cancelling import Cancelled
from jaxplan.core.values import PyTree, Skeleton, normalise, split, weaken
from jaxplan.graph.builder import Graph
from jaxplan.graph.kernels import KernelRegistry
from jaxplan.graph.nodes import Body, Definition, Remote
from jaxplan.graph.semantics.bindings import Bound
from jaxplan.graph.walk import all_nodes, free_uses
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.lowering.relative import GraphBindings, RelativeGraph, prepare, relativize_body
from jaxplan.plan import ExecutionPlan
from jaxplan.shell.context import Event, RunContext, Walk, entered
from jaxplan.store.values.codec import Unstorable

if TYPE_CHECKING:
    from jaxplan.cluster.actor import Host

_LOCAL = "remote nodes run locally: no Ray cluster is connected. Call ray.init(address) first."
_told: WeakSet[Any] = WeakSet()
"""The programs that have logged it."""
_PLACE = "position", "pass_number", "row", "ancestry"
"""The fields of a `RunContext` that a worker takes on."""


def run_remote(node: Remote, plan: ExecutionPlan, context: RunContext) -> PyTree:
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


def _say_local(node: Remote, context: RunContext) -> None:
    """Each run has the event, but a program that is called in a loop logs it once."""
    if context.compiled not in _told:
        _told.add(context.compiled)
        context.warn(node.id, _LOCAL)
    elif _LOCAL not in context.session.warned:
        context.session.warned.add(_LOCAL)
        context.emit("warning", node.id, _LOCAL)


def _replay(context: RunContext, value: PyTree, weak: list[bool], capped: list[Any]) -> PyTree:
    """The store does not keep weak types, and they decide the precision of what comes next."""
    for loop in capped:
        context.report_cap(Unfinished(loop) if isinstance(loop, str) else Unfinished(*loop))
    data, skeleton = split(normalise(value))
    return skeleton.fill(
        [weaken(x) if is_weak else x for x, is_weak in zip(data, weak, strict=True)]
    )


def _on_cluster(
    node: Remote, plan: ExecutionPlan, context: RunContext, scope: dict[str, PyTree]
) -> PyTree:
    from jaxplan.cluster.placement import run_labelled
    from jaxplan.cluster.pool import WorkerCall

    id, body = node.id, Body((), node.body.nodes, node.body.results)
    ids = [inner.id for inner in all_nodes(body.nodes)]
    for inner in all_nodes(body.nodes) if context.session.journal else ():
        if getattr(inner, "save_every", None) is not None:
            why = f"save_every of {inner.id!r} is not honoured: a worker has no store."
            context.warn(inner.id, why)
    function: _Pure | _Effectful
    if has_effects := bool(context.compiled.effectful.intersection(ids)):
        # What effects capture may change between calls, so only their pickle identifies them.
        key, bindings, (data, skeleton) = None, None, split(scope)
        registry, walk = context.compiled.registry, context.session.walk
        function = _Effectful(body, plan.simplify(), skeleton, registry, walk)
    else:
        relative, bindings, values = relativize_body(body, [], scope)
        key, data = (relative.key, relative.skeleton), split(values)[0]
        function = _Pure(relative, ids)
    place = {name: getattr(context, name) for name in _PLACE}
    request = _Request(bindings, ids, data, context.seed, place, context.session.name)
    label, value = ("worker", node.worker or "") if node.tag is None else (node.tag, "true")

    def report(kind: str, what: str, **data: Any) -> None:
        machine = call.worker.machine
        context.emit(kind, id, f"{what} Ray node {machine}", machine=machine.id, **data)

    def on_retry(message: str) -> None:
        context.emit("retry", id, message, attempt=call.losses)

    try:
        call = WorkerCall(f"node {id!r}", function, request, key)
        call.on_sent = lambda size: report("sent", "its graph was sent to", size=size)
        reply = run_labelled(call, label, value, context.scope, on_retry)
        if isinstance(reply, JaxplanError):
            machine = call.worker.machine
            reply.add_note(f"Node {id!r} ran it on Ray node {machine}, where there is no store.")
            raise reply
    except JaxplanError as error:
        error.node = error.node or id
        raise
    except Cancelled:
        context.scope.drain([call.future] if has_effects else [])
        raise
    for event in reply.events:
        if event.kind == "warning":
            context.warn(event.node, event.message)
        elif event.kind != "capped":
            context.session.emit(event)
    for loop in reply.capped:
        context.report_cap(loop)
    report("remote", "it has run on")
    return reply.value


class _Request(NamedTuple):
    """All that differs between two runs of a body that a worker keeps."""

    bindings: GraphBindings | None
    ids: list[str]
    data: list[Any]
    seed: Any
    place: dict[str, Any]
    session: str


class _Reply(NamedTuple):
    value: PyTree
    capped: list[str]
    events: list[Event]


@dataclass(frozen=True)
class _Pure:
    """A body that serves all those of its form. It has the `ids` of the one that was sent."""

    relative: RelativeGraph
    ids: list[str]

    def __call__(self, request: _Request, host: "Host") -> _Reply:
        relative, bindings, place = self.relative, request.bindings, request.place
        assert bindings is not None
        values, position = relative.skeleton.fill(request.data), map(np.int32, place["position"])
        ids = dict(zip(self.ids, request.ids, strict=True))
        try:
            prepared, args = prepare(relative, bindings, values, request.seed, [*position], True)
            [value], loops = prepared.on_host(
                *prepared.run(args), place["pass_number"], place["row"]
            )
        except JaxplanError as error:
            _rename(error, ids)
            raise
        return _Reply(value, [Unfinished(ids[loop], loop.rows, loop.warns) for loop in loops], [])


def _rename(error: JaxplanError, ids: dict[str, str]) -> None:
    """Make `error` speak of the caller's nodes. Errors write an id as its `repr`."""
    if quoted := {repr(old): repr(new) for old, new in ids.items() if old != new}:
        rename = partial(re.compile("|".join(map(re.escape, quoted))).sub, lambda m: quoted[m[0]])
        problem, remedy = rename(error.problem), error.remedy and rename(error.remedy)
        JaxplanError.__init__(error, problem, remedy, ids.get(error.node or "", error.node))


@dataclass(frozen=True)
class _Effectful:
    """A body that the worker's own shell walks, with no store. `skeleton` is of its scope."""

    body: Body
    plan: ExecutionPlan
    skeleton: Skeleton
    registry: KernelRegistry
    walk: Walk

    @cached_property
    def compiled(self) -> CompiledGraph:
        source = Definition("remote", (), self.body, ("value",))
        return CompiledGraph(Graph("remote"), self.registry, self.plan, source)

    def __call__(self, request: _Request, host: "Host") -> _Reply:
        with entered(self.walk, self.compiled, Bound({}, request.seed), host.cancel) as top:
            top.session.name = request.session
            values = ChainMap(self.skeleton.fill(request.data))
            context = top._replace(values=values, **request.place)
            [value] = context.run(self.compiled.definition.body, self.compiled.partitioned())
            return _Reply(value, list(top.session.capped), top.session.events)
