"""A worker's side of `g.remote`: it keeps the graphs that it is sent, and runs them."""

import asyncio
import os
import threading
import traceback
from collections import ChainMap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxplan.cluster.pickling import pack, unpack
from jaxplan.cluster.setup import Setup
from jaxplan.core.errors import ExecutionError
from jaxplan.core.settings import JaxSettings
from jaxplan.core.threads.cancelling import DRAIN_SECONDS
from jaxplan.core.threads.cores import limit_cores
from jaxplan.core.threads.waiting import start
from jaxplan.core.values import Skeleton
from jaxplan.graph.builder import Graph
from jaxplan.graph.kernels import KernelRegistry
from jaxplan.graph.nodes import Body, Definition
from jaxplan.graph.semantics.bindings import Bound
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.lowering.relative import GraphBindings, RelativeGraph, prepare
from jaxplan.plan import ExecutionPlan
from jaxplan.shell.context import Event, Walk, entered

GRAPHS_KEPT = 64


class Call(NamedTuple):
    """All that differs between two runs of a graph. The last five are as in the caller's run."""

    bindings: GraphBindings | None
    data: list[Any]
    seed: Any
    position: tuple[int, ...]
    pass_number: int
    row: int
    ancestry: tuple[str, ...]
    session: str


class Reply(NamedTuple):
    value: Any
    capped: Sequence[str]
    events: list[Event]


@dataclass(frozen=True)
class Pure:
    relative: RelativeGraph

    def run(self, call: Call, cancel: threading.Event) -> Reply:
        relative, bindings = self.relative, call.bindings
        assert bindings is not None
        values, position = relative.skeleton.fill(call.data), list(map(np.int32, call.position))
        prepared, arguments = prepare(relative, bindings, values, call.seed, position, True)
        results, capped = prepared.on_host(*prepared.run(arguments), call.pass_number, call.row)
        return Reply(results[0], capped, [])


@dataclass(frozen=True)
class Effectful:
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

    def run(self, call: Call, cancel: threading.Event) -> Reply:
        with entered(self.walk, self.compiled, Bound({}, call.seed), cancel) as top:
            top.session.name = call.session
            context = top._replace(
                values=ChainMap(self.skeleton.fill(call.data)),
                position=call.position,
                pass_number=call.pass_number,
                row=call.row,
                ancestry=call.ancestry,
            )
            (value,) = context.run(self.compiled.definition.body, self.compiled.partitioned())
            return Reply(value, list(top.session.capped), top.session.events)


class _Kept:
    """A graph, unpickled by the first call that needs it, in that call's precision."""

    def __init__(self, data: bytes, setup: Setup) -> None:
        self._data, self._setup, self._loading = data, setup, threading.Lock()
        self._loaded: tuple[Pure | Effectful, list[Any]] | None = None

    def load(self) -> tuple[Pure | Effectful, list[Any]]:
        with self._loading:
            if self._loaded is None:
                self._setup.check()
                self._loaded, self._data = unpack(self._data), b""
            return self._loaded


class Worker:
    """The actor. Its methods share one event loop, and each run has a thread."""

    def __init__(self, cpus: int) -> None:
        limit_cores(cpus)
        self._graphs: dict[int, _Kept] = {}
        self._wanted = 0

    async def ready(self) -> None:
        """Returns once the process has started."""

    async def keep(self, number: int, graph: bytes, setup: Setup) -> None:
        self._graphs[number] = _Kept(graph, setup)
        if len(self._graphs) > GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]

    async def run(
        self, number: int, call: bytes, settings: JaxSettings, after: None
    ) -> bytes | None:
        """A pickled `Reply` or exception, or None if the graph is not here."""
        if (kept := self._graphs.pop(number, None)) is None:
            return None
        self._graphs[number] = kept
        cancel = threading.Event()
        running = asyncio.wrap_future(start(lambda: _answer(kept, call, settings, cancel)))
        self._wanted += 1
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            cancel.set()
            await asyncio.wait([running], timeout=DRAIN_SECONDS)
            self._exit_unless_done(running)
            raise
        finally:
            self._wanted -= 1

    def _exit_unless_done(self, abandoned: asyncio.Future[Any]) -> None:
        """Only ending the process stops XLA. That waits until no other run would be lost."""
        if not abandoned.done():
            if not self._wanted:
                os._exit(0)
            asyncio.get_running_loop().call_later(0.1, self._exit_unless_done, abandoned)


def _answer(kept: _Kept, call: bytes, settings: JaxSettings, cancel: threading.Event) -> bytes:
    code: list[Any] = []
    try:
        with settings.entered():
            graph, code = kept.load()
            return pack(graph.run(unpack(call, code)[0], cancel), code)[0]
    except BaseException as error:
        return _pack_error(error, code)


def _pack_error(error: BaseException, code: list[Any]) -> bytes:
    """A traceback cannot travel, so it becomes a note. Nor can every cause."""
    origin = error.__cause__ or error
    note = "On the worker:\n" + "".join(traceback.format_exception(origin)).rstrip()
    origin.add_note(note)
    if isinstance(error, Exception):
        with suppress(Exception):
            return pack(error, code)[0]
        with suppress(Exception):
            error.__cause__ = RuntimeError(note)
            return pack(error, code)[0]
    return pack(ExecutionError(note))[0]
