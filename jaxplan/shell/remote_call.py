"""The caller's side of `g.remote`: choosing a machine, and keeping track of what its worker has."""

import hashlib
import itertools
import re
import threading
import time
import types
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from jaxplan.cluster.machines import Machine, gist, is_lost, machines, spawn
from jaxplan.cluster.pickling import pack, unpack
from jaxplan.cluster.setup import Setup
from jaxplan.core.errors import ExecutionError, JaxplanError
from jaxplan.core.settings import JaxSettings
from jaxplan.core.status import Unfinished
from jaxplan.core.threads.cancelling import Cancelled
from jaxplan.core.values import split
from jaxplan.graph.nodes import Body, Remote
from jaxplan.graph.walk import all_nodes
from jaxplan.lowering.relative import relativize_body
from jaxplan.plan import ExecutionPlan
from jaxplan.shell.context import RunContext
from jaxplan.shell.remote_worker import GRAPHS_KEPT, Call, Effectful, Pure, Reply, Worker

ATTEMPTS = 3
"""How many workers may die under one call."""
GPU_SECONDS = 120.0
"""How long a new worker waits for a GPU. Ray itself would wait for ever."""


class _Sent(NamedTuple):
    """A graph that a worker was sent."""

    number: int
    arrival: Any
    """A call that takes this as an argument waits until the graph is there."""
    code: list[Any]
    ids: list[str]


class _Link:
    def __init__(self, machine: Machine) -> None:
        # A body runs on JAX's default device, so it has no use for a second GPU.
        self.machine, self.gpus = machine, min(machine.gpus, 1)
        self.actor = spawn(Worker, machine, machine.cpus, gpus=self.gpus)
        self.is_ready = not self.gpus
        self.sent: dict[Hashable, _Sent] = {}
        self.calls = 0
        self.lock = threading.Lock()


_links: dict[tuple[str, str], _Link] = {}
"""By Ray job and machine."""
_linking = threading.Lock()
_numbers = itertools.count()


def call_worker(
    node: Remote, plan: ExecutionPlan, context: RunContext, scope: dict[str, Any]
) -> Any:
    """The value of the node's body, which takes `scope`."""
    call = _RemoteCall(node, plan, context, scope)
    for attempt in range(1, ATTEMPTS + 1):
        with _link_for(node) as link:
            try:
                return call.run(link)
            except RayError as error:
                _drop(link)
                problem = f"node {node.id!r} lost its worker on Ray node {link.machine}"
                if attempt == ATTEMPTS or not is_lost(error):
                    raise ExecutionError(
                        f"{problem}: {gist(error)}.",
                        "Check that it has jaxplan and enough memory. Ray's logs there say more.",
                        node.id,
                    ) from error
        context.emit("retry", node.id, f"{problem}, and is tried again", attempt=attempt)


@contextmanager
def _link_for(node: Remote) -> Iterator[_Link]:
    """To the least busy of the machines that have the node's label."""
    label, value = ("worker", node.worker) if node.tag is None else (node.tag, "true")
    job, alive = ray.get_runtime_context().get_job_id(), machines()
    if not (fitting := [machine for machine in alive if machine.labels.get(label) == value]):
        raise ExecutionError(
            f"node {node.id!r} needs a Ray node labelled {label}={value}, but the cluster has:"
            + "".join(f"\n    {machine}: {_labels(machine)}" for machine in alive),
            f"Start one with `ray start --labels {label}={value} ...`, or name another target.",
            node.id,
        )

    def load(machine: Machine) -> tuple[int, bool]:
        link = _links.get((job, machine.id))
        return (link.calls, False) if link else (0, True)

    with _linking:
        for gone in _links.keys() - {(job, machine.id) for machine in alive}:
            del _links[gone]
        machine = min(fitting, key=load)
        link = _links[job, machine.id] = _links.get((job, machine.id)) or _Link(machine)
        link.calls += 1
    try:
        yield link
    finally:
        with _linking:
            link.calls -= 1


def _labels(machine: Machine) -> str:
    return ", ".join(map("=".join, sorted(machine.labels.items()))) or "no labels"


def free_gpus() -> None:
    """End the idle workers that hold a GPU, which a sweep of this process would wait for."""
    with _linking:
        idle = [key for key, link in _links.items() if link.gpus and not link.calls]
        ended = [_links.pop(key) for key in idle]
    job = ray.get_runtime_context().get_job_id()
    for (own_job, _), link in zip(idle, ended, strict=True):
        if own_job == job:
            ray.kill(link.actor)


def _module_of(code: Any) -> str:
    is_module = isinstance(code, types.ModuleType)
    return code.__name__ if is_module else str(getattr(code, "__module__", ""))


def _drop(link: _Link) -> None:
    with _linking:
        for key in [key for key, other in _links.items() if other is link]:
            del _links[key]
    ray.kill(link.actor)


class _RemoteCall:
    def __init__(
        self, node: Remote, plan: ExecutionPlan, context: RunContext, scope: dict[str, Any]
    ) -> None:
        self._node, self._context = node, context
        body = Body((), node.body.nodes, node.body.results)
        self._ids = [inner.id for inner in all_nodes(body.nodes)]
        self._graph: Pure | Effectful
        self._key: Hashable
        if context.compiled.effectful.intersection(self._ids):
            # What effects capture may change between calls, so only their pickle identifies them.
            bindings, (data, skeleton) = None, split(scope)
            self._graph = Effectful(
                body, plan.simplify(), skeleton, context.compiled.registry, context.session.walk
            )
            self._key = hashlib.sha256(self._pack(self._graph)[0]).digest()
        else:
            relative, bindings, values = relativize_body(body, [], scope)
            data, self._graph = split(values)[0], Pure(relative)
            self._key = relative.key, relative.skeleton
        where = (
            context.position,
            context.pass_number,
            context.row,
            context.ancestry,
            context.session.name,
        )
        self._call = self._pack(Call(bindings, data, context.seed, *where))[0]

    def run(self, link: _Link) -> Any:
        settings = JaxSettings.portable()
        if not link.is_ready:
            self._await_gpu(link)
        while True:
            sent = self._send(link)
            answer = self._wait(
                link.actor.run.remote(sent.number, self._call, settings, sent.arrival)
            )
            if answer is not None:
                return self._read(unpack(answer, sent.code)[0], sent, link.machine)
            with link.lock:
                if link.sent.get(self._key) is sent:
                    del link.sent[self._key]

    def _await_gpu(self, link: _Link) -> None:
        started, deadline = link.actor.ready.remote(), time.monotonic() + GPU_SECONDS
        while not ray.wait([started], timeout=0.1)[0]:
            self._context.scope.check()
            if time.monotonic() > deadline:
                _drop(link)
                raise ExecutionError(
                    f"node {self._node.id!r} has waited {GPU_SECONDS:g} s for a GPU on Ray node "
                    f"{link.machine}.",
                    "Other work has reserved them all: see `ray status`. End it, or run later.",
                    self._node.id,
                )
        link.is_ready = True

    def _send(self, link: _Link) -> _Sent:
        with link.lock:
            if sent := link.sent.pop(self._key, None):
                return link.sent.setdefault(self._key, sent)  # Last, as the most recently used.
            (graph, code), number = self._pack(self._graph), next(_numbers)
            setup = Setup.here(map(_module_of, code))
            sent = _Sent(number, link.actor.keep.remote(number, graph, setup), code, self._ids)
            link.sent[self._key] = sent
            if len(link.sent) > GRAPHS_KEPT:
                del link.sent[next(iter(link.sent))]
        message = f"its graph was sent to Ray node {link.machine}"
        self._context.emit("sent", self._node.id, message, machine=link.machine.id, size=len(graph))
        return sent

    def _pack(self, value: Any) -> tuple[bytes, list[Any]]:
        try:
            return pack(value)
        except Exception as error:
            raise ExecutionError(
                f"node {self._node.id!r} cannot be sent to a worker: {error}.",
                "What its kernels use must pickle. Open files and make locks inside them.",
                self._node.id,
            ) from error

    def _wait(self, ref: Any) -> bytes | None:
        future = ref.future()
        try:
            return self._context.wait(future)
        except (Cancelled, KeyboardInterrupt) as stop:
            ray.cancel(ref)
            if isinstance(stop, Cancelled) and isinstance(self._graph, Effectful):
                self._context.scope.drain([future])
            raise

    def _read(self, reply: Reply | Exception, sent: _Sent, machine: Machine) -> Any:
        """The worker speaks of the graph that it was sent, which may have had other ids."""
        ours, context, id = (
            dict(zip(sent.ids, self._ids, strict=True)),
            self._context,
            self._node.id,
        )
        if isinstance(reply, JaxplanError):
            quoted = {repr(theirs): repr(mine) for theirs, mine in ours.items() if theirs != mine}
            if quoted:
                pattern = "|".join(map(re.escape, quoted))
                reply.args = (re.sub(pattern, lambda found: quoted[found[0]], str(reply)),)
            reply.node = ours.get(reply.node or "", reply.node or id)
            reply.add_note(f"Node {id!r} ran it on Ray node {machine}, where there is no store.")
            raise reply
        if isinstance(reply, Exception):
            raise ExecutionError(
                f"node {id!r} failed on Ray node {machine}: {type(reply).__name__}: {reply}",
                "A worker needs the same libraries as its caller, and results that pickle.",
                id,
            ) from reply
        for event in reply.events:
            if event.kind == "warning":
                context.warn(event.node, event.message)
            elif event.kind != "capped":
                context.session.emit(event)
        for loop in reply.capped:
            rows, warns = getattr(loop, "rows", None), getattr(loop, "warns", False)
            context.report_cap(Unfinished(ours.get(loop, loop), rows, warns))
        context.emit("remote", id, f"it has run on Ray node {machine}", machine=machine.id)
        return reply.value
