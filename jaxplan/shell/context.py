"""What one call of a run shares, and where in the plan a part of it stands."""

import logging
import threading
import uuid
from collections import ChainMap
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax

from jaxplan.core.errors import GraphError
from jaxplan.core.host import keep_wide, to_jax_unless_wide
from jaxplan.core.threads.cancelling import Cancelled, CancelScope
from jaxplan.core.threads.signals import Interrupts
from jaxplan.core.threads.waiting import EventLoop
from jaxplan.core.values import PyTree, normalise, to_jax
from jaxplan.graph.nodes import Body, Loop, Stream
from jaxplan.graph.semantics import rules
from jaxplan.graph.semantics.bindings import Bound
from jaxplan.graph.template import Template
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.plan import ExecutionPlan
from jaxplan.store.autosave import Autosave
from jaxplan.store.checkpoints import Checkpoints, Records
from jaxplan.store.journal import Journal
from jaxplan.store.replay import JournalEntry, escaped

T = TypeVar("T")

enclosing_scope: ContextVar[CancelScope | None] = ContextVar("enclosing_scope", default=None)
"""That of the running effect, so that a program which it calls stops with it."""


class Failure(Exception):
    """A request failed with `error`, which its step may catch. `effect` names an effect's."""

    def __init__(self, error: Exception, effect: str | None = None) -> None:
        self.error, self.effect = error, effect


class Event(NamedTuple):
    """Something that happened in a run.

    Attributes:
        kind: such as `"effect"`, `"progress"` or `"warning"`.
        node: the id of the node that it happened at.
        path: that node with its passes and rows, after the children that it is in.
        message: a line for people.
        data: the details, which depend on the kind.
    """

    kind: str
    node: str
    path: str
    message: str
    data: dict[str, Any]


@dataclass(eq=False)
class Session:
    """One call of a run."""

    walk: "Walk"
    scope: CancelScope
    interrupts: Interrupts
    name: str
    """What makes its effect ids its own."""
    executor: Any = None
    """A `ChildExecutor`, or None to run children inline."""
    journal: Journal | None = None
    keeps_wide: bool = True
    """Whether 64-bit values pass unchanged from one piece of host code to the next."""
    on_event: Callable[[Event], object] | None = None
    allow_code_change: bool = False
    autosave: Autosave | None = None
    """If top-level loops with no `save_every` have checkpoints too."""
    events: list[Event] = field(default_factory=list)
    capped: dict[str, None] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
    event_loop: EventLoop = field(default_factory=EventLoop)
    observer_error: Exception | None = None
    is_over: bool = False
    _emitting: threading.RLock = field(default_factory=threading.RLock)

    def emit(self, event: Event) -> None:
        with self._emitting:
            if self.is_over or self.observer_error:
                return
            self.events.append(event)
            try:
                if self.on_event is not None:
                    self.on_event(event)
            except Exception as error:  # It ends the run, and no step may catch it on the way.
                self.observer_error = error
                self.scope.cancel()
                raise Cancelled from None


class RunContext(NamedTuple):
    """The values that a body can see, and its place in the run."""

    session: Session
    compiled: CompiledGraph
    scope: CancelScope
    values: ChainMap[str, Any]
    seed: Any
    position: tuple[int, ...] = ()
    """The enclosing passes and rows, outermost first."""
    pass_number: int = 0
    """The innermost pass, from 1, as in a `Fault`."""
    row: int = 0
    ancestry: tuple[str, ...] = ()
    """The key of each child that this is in, within its parent."""

    def read(self, template: Template) -> PyTree:
        return template.fill(self.values, to_jax)

    def read_wide(self, template: Template) -> PyTree:
        """As `read`, for host code."""
        return template.fill_wide(self.values) if self.session.keeps_wide else self.read(template)

    def read_held(self, template: Template) -> PyTree:
        """As `read`, on the way into or out of a body that has host code."""
        literal = to_jax_unless_wide if self.session.keeps_wide else to_jax
        return self.hold(template.fill(self.values, literal))

    def hold(self, tree: PyTree, what: str = "a value") -> PyTree:
        """`tree` as the shell holds it between nodes."""
        return keep_wide(tree, what) if self.session.keeps_wide else normalise(tree, what)

    def run(self, body: Body, plan: ExecutionPlan) -> list[PyTree]:
        """The results of `body`, whose parameters this context has, by its partitioned `plan`."""
        results = self.session.walk(self, body, plan)
        return list(map(self.read_held, body.results)) if results is None else results

    def run_graph(self) -> dict[str, PyTree]:
        """The outputs of the whole graph, whose inputs this context has."""
        names, body = self.compiled.definition.outputs, self.compiled.definition.body
        plan = self.compiled.partitioned(saving=self.session.journal is not None)
        if (results := self.session.walk(self, body, plan)) is None:
            outputs = zip(names, body.results, strict=True)
            results = [normalise(self.read(out), f"output {name!r}", name) for name, out in outputs]
        return dict(zip(names, results, strict=True))

    def inside(self, body: Body, *operands: Any) -> "RunContext":
        values: dict[str, Any] = {}
        for pattern, operand in zip(body.params, operands, strict=True):
            values |= pattern.match(operand)
        return self._replace(values=self.values.new_child(values))

    def at_pass(self, index: int) -> "RunContext":
        return self._replace(position=(*self.position, index), pass_number=index + 1)

    def at_row(self, index: int) -> "RunContext":
        return self._replace(position=(*self.position, index), row=index + 1)

    def local_key(self, node: str) -> str:
        return escaped(node) + "".join(f"[{index}]" for index in self.position)

    def key(self, node: str) -> str:
        """The node's place in the run. It does not depend on the order in which things happen."""
        return ">".join((*self.ancestry, self.local_key(node)))

    def check(self) -> None:
        self.scope.check()

    def wait(self, future: Future[T]) -> T:
        self.scope.wait(future)
        return future.result()

    def emit(self, kind: str, node: str, message: str, **data: Any) -> None:
        self.session.emit(Event(kind, node, self.key(node), message, data))

    def warn(self, node: str, message: str) -> None:
        if message not in self.session.warned:
            self.session.warned.add(message)
            logging.getLogger("jaxplan").warning(message)
            self.emit("warning", node, message)

    def report_cap(self, loop: str) -> None:
        """Note a loop that has ended unfinished."""
        if loop not in self.session.capped:
            self.session.capped[loop] = None
            self.emit("capped", str(loop), rules.describe_unfinished(loop))
            rules.warn_of([loop])

    @property
    def autosave(self) -> Autosave | None:
        """What saves the loops here that have no `save_every`, if anything does."""
        return None if self.position or self.ancestry else self.session.autosave

    def checkpoints(self, node: Loop | Stream) -> Checkpoints | None:
        journal = self.session.journal
        if journal is None or not (node.save_every or (self.autosave and isinstance(node, Loop))):
            return None
        return Checkpoints(journal.store, journal.run, self.key(node.id))

    def warn_if_damaged(self, node: Loop | Stream, saved: Checkpoints | None) -> None:
        if saved and saved.damage:
            kind = type(node).__name__.lower()
            self.warn(node.id, f"{kind} {node.id!r} goes back: {saved.damage}")

    def emit_passes(self, loop: str, passes: int, total: int | None, records: Records) -> None:
        message = f"loop {loop!r} has taken {passes} passes"
        self.emit("progress", loop, message, passes=passes, total=total, records=records)

    def entry(self, node: str, name: str, args: Any, within: str = "") -> JournalEntry:
        return JournalEntry(self.session.journal, node, self.key(node) + within, name, args)


Walk = Callable[[RunContext, Body, ExecutionPlan], list[PyTree] | None]
"""`walk.walk`. Constructs reach it through their context, since it is built on them."""


@contextmanager
def entered(
    walk: Walk, compiled: CompiledGraph, bound: Bound, cancel: threading.Event | None = None
) -> Iterator[RunContext]:
    """The context at the top of a run that has no store yet."""
    probe = jax.device_put(0)  # A tracer under `jit`, even if no input is one.
    if any(isinstance(x, jax.core.Tracer) for x in (probe, *jax.tree.leaves(list(bound)))):
        compiled.check_pure()
        raise GraphError("JAX cannot transform program.run.", "Transform program(...) instead.")
    compiled.check_kernels()
    scope = CancelScope(enclosing_scope.get(), cancel)
    session = Session(walk, scope, Interrupts(scope), uuid.uuid4().hex)
    try:
        values = ChainMap(compiled.on_device(bound.values))
        yield RunContext(session, compiled, scope, values, bound.seed)
    finally:
        session.is_over = True
        scope.cancel()
        session.event_loop.close()
