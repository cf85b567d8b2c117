"""Where the walk stands, and what one run shares."""

import functools
import logging
import threading
from collections import ChainMap
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import quote

from jaxplan.core.errors import ReplayError
from jaxplan.core.identity.data import digest
from jaxplan.core.threads.cancelling import Cancelled, CancelScope
from jaxplan.core.threads.signals import Interrupts
from jaxplan.core.threads.waiting import EventLoop
from jaxplan.core.values import to_jax
from jaxplan.graph.nodes import Body, Node
from jaxplan.graph.semantics import rules
from jaxplan.graph.template import Template
from jaxplan.store.checkpoints import Checkpoints
from jaxplan.store.journal import Entry, Journal
from jaxplan.store.values.codec import Codec, Unstorable
from jaxplan.store.values.exact import ExactCodec

if TYPE_CHECKING:
    from jaxplan.shell.children.batch import ChildExecutor
    from jaxplan.shell.script import CompiledGraph

T = TypeVar("T")


class Event(NamedTuple):
    """Something that happened in a run."""

    kind: str
    node: str
    path: str
    """The node with its passes and rows, after the children that it is in."""
    message: str
    data: dict[str, Any]


@dataclass(eq=False)
class Session:
    """One call of a run."""

    walk: Callable[["RunContext", Body], list[Any]]
    scope: CancelScope
    interrupts: Interrupts
    executor: "ChildExecutor"
    name: str
    """What makes its effect ids its own."""
    journal: Journal | None = None
    on_event: Callable[[Event], object] | None = None
    allow_code_change: bool = False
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


@functools.lru_cache(4096)
def escaped(text: str) -> str:
    return quote(text, safe="/ ", errors="surrogatepass")


class RunContext(NamedTuple):
    session: Session
    script: "CompiledGraph"
    scope: CancelScope
    values: ChainMap[str, Any]
    seed: Any
    position: tuple[int, ...] = ()
    """The enclosing passes and rows, outermost first."""
    turn: int = 0
    """The innermost pass, from 1, as in a `Fault`."""
    row: int = 0
    ancestry: tuple[str, ...] = ()
    """The key of each child that this is in, within its parent."""

    def read(self, template: Template) -> Any:
        return template.fill(self.values, to_jax)

    def run(self, body: Body, *operands: Any) -> list[Any]:
        return self.session.walk(self.inside(body, *operands), body)

    def inside(self, body: Body, *operands: Any) -> "RunContext":
        values: dict[str, Any] = {}
        for pattern, operand in zip(body.params, operands, strict=True):
            values |= pattern.match(operand)
        return self._replace(values=self.values.new_child(values))

    def at_pass(self, index: int) -> "RunContext":
        return self._replace(position=(*self.position, index), turn=index + 1)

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

    def checkpoints(self, node: Node) -> Checkpoints | None:
        journal = self.session.journal
        return Checkpoints(journal.store, journal.run, self.key(node.id)) if journal else None

    def slot(self, node: str, name: str, args: Any, within: str = "") -> "JournalEntry":
        return JournalEntry(self.session.journal, node, self.key(node) + within, name, args)

    def recorded(self, node: Node, name: str, args: Any, compute: Callable[[], T]) -> T:
        """What the journal has for `node` here, or else `compute()`, recorded."""
        slot = self.slot(node.id, name, args)
        return slot.load() if slot.is_filled else slot.save(compute())


class JournalEntry:
    """The journal's place for one request: a call of `name` on `args`. It may have no journal."""

    def __init__(self, journal: Journal | None, node: str, key: str, name: str, args: Any) -> None:
        self.key, self._journal, self._node, self._name = key, journal, node, name
        self._entry = journal.get(key) if journal else None
        self.is_filled = self._entry is not None
        if journal is not None:
            self.request = f"{escaped(name)} {digest(args)}"
            self.codec: Codec = ExactCodec(journal.store.folder, args)
            if self._entry is not None and self._entry.request != self.request:
                raise self._diverged(journal.run, self._entry.request.rpartition(" ")[0])

    def load(self) -> Any:
        assert self._entry is not None
        return self.codec.decode(self._entry.value)

    def save(self, value: T) -> T:
        if self._journal is not None:
            self._journal.record([self.entry(value)])
        return value

    def entry(self, value: Any) -> Entry:
        try:
            return Entry(self.key, self.request, self.codec.encode(value))
        except Unstorable as error:
            message = f"node {self._node!r} cannot record what {self._name} gave: {error}"
            raise Unstorable(message, node=self._node) from None

    def _diverged(self, run: str, recorded: str) -> ReplayError:
        found = "it with other arguments" if recorded == escaped(self._name) else recorded
        return ReplayError(
            f"at {self.key}, node {self._node!r} asks for {self._name}, but run {run!r} recorded "
            f"{found}.",
            "A step has to ask for the same things each time: get clocks, random numbers and "
            "files through jp.Effect. To start afresh, use a new run_id.",
            self._node,
        )
