"""A run from start to end: its store, its identity, its signals and its result."""

import os
import threading
import uuid
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax

from jaxplan.core.errors import GraphError, ReplayError, StoreError
from jaxplan.core.identity.data import by_content, digest
from jaxplan.core.identity.hashes import short_name
from jaxplan.core.numerics import current_numerics
from jaxplan.core.threads.cancelling import Cancelled, CancelScope, Suspended
from jaxplan.core.threads.signals import Interrupts
from jaxplan.core.values import describe
from jaxplan.graph.semantics.bindings import Bound
from jaxplan.graph.semantics.host import is_chunks
from jaxplan.shell.children.batch import ChildExecutor
from jaxplan.shell.children.executors import InlineExecutor
from jaxplan.shell.context import Event, RunContext, Session
from jaxplan.shell.dependencies import Dependencies, early_trace
from jaxplan.shell.script import CompiledGraph
from jaxplan.shell.steps.effects import enclosing_scope
from jaxplan.shell.unnamed import UnnamedRun
from jaxplan.shell.walk import walk
from jaxplan.shell.wide import KEEPS_WIDE
from jaxplan.store import Store, questions
from jaxplan.store.journal import Journal, open_journal
from jaxplan.store.questions import Question


@dataclass(frozen=True)
class Run:
    """How one call of `Program.run` ended."""

    status: Literal["completed", "suspended", "cancelled"]
    outputs: dict[str, Any] | None
    """None unless the run is completed."""
    events: list[Event] = field(repr=False)
    pending: list[Question]
    """The questions that a suspended run waits for, each with an `id` and a `prompt`."""
    capped: tuple[str, ...]
    """The loops that ended unfinished, and did not raise for it."""
    run_id: str | None


class Options(NamedTuple):
    """The arguments of `Program.run`."""

    store: str | os.PathLike[str] | Store | None
    run_id: str | None
    answers: Mapping[str, Any] | None
    on_event: Callable[[Event], object] | None
    child_executor: ChildExecutor | None
    allow_code_change: bool

    def check(self) -> None:
        store, run_id, answers, on_event, executor, _ = self
        rules = (
            (isinstance(store, str | os.PathLike | Store), "a folder"),
            (isinstance(run_id, str) and run_id and run_id.isprintable(), "a name, as a string"),
            (isinstance(answers, Mapping), "a dict, {question.id: value}"),
            (callable(on_event), "a function of one event"),
            (hasattr(executor, "execute") and not isinstance(executor, type), "an executor object"),
        )
        for name, value, (is_valid, expected) in zip(self._fields, self, rules, strict=False):
            if value is not None and not is_valid:
                raise GraphError(f"program.run got {name}={describe(value)}.", f"Pass {expected}.")
        if answers and store is None:
            raise StoreError("program.run got answers, but no store.", "Pass the run's store= too.")


def not_transformable(script: CompiledGraph) -> GraphError:
    effect = script.first_effect()
    return GraphError(
        f"program {script.definition.name!r} has the effect {effect!r}, so JAX cannot transform "
        "or lower it.",
        "Call it outside jit, grad and vmap. Inside the graph, g.map and g.value_and_grad do their "
        "work.",
        effect,
    )


def _check_untransformed(script: CompiledGraph, bound: Bound) -> None:
    probe = jax.device_put(0)  # A tracer under `jit`, even if no input is one.
    if any(isinstance(x, jax.core.Tracer) for x in (probe, *jax.tree.leaves(list(bound)))):
        if not script.compiled.is_pure:
            raise not_transformable(script)
        raise GraphError("JAX cannot transform program.run.", "Transform program(...) instead.")


@contextmanager
def entered(
    script: CompiledGraph, bound: Bound, cancel: threading.Event | None = None
) -> Iterator[RunContext]:
    """The top of a run that has no store yet."""
    _check_untransformed(script, bound)
    script.check_kernels()
    scope = CancelScope(enclosing_scope.get(), cancel)
    session = Session(walk, scope, Interrupts(scope), InlineExecutor(), uuid.uuid4().hex)
    try:
        yield RunContext(
            session, script, scope, ChainMap(script.on_device(bound.values)), bound.seed
        )
    finally:
        session.is_over = True
        scope.cancel()
        session.event_loop.close()


def call(script: CompiledGraph, bound: Bound) -> dict[str, Any]:
    with entered(script, bound) as place:
        return _outputs(place)


def _outputs(place: RunContext) -> dict[str, Any]:
    definition = place.script.definition
    return dict(zip(definition.outputs, place.run(definition.body), strict=True))


def run(
    script: CompiledGraph, bound: Bound, options: Options, cancel: threading.Event | None
) -> Run:
    options.check()
    is_nested = enclosing_scope.get() is not None
    outputs, pending = None, []
    status: Any = "completed"
    with entered(script, bound, cancel) as place, ExitStack() as stack:
        session = place.session
        session.on_event, session.allow_code_change = options.on_event, options.allow_code_change
        if options.child_executor is not None:
            session.executor = options.child_executor
        if not is_nested:
            stack.enter_context(session.interrupts.handled())
        try:
            finish = None
            if options.store is not None:
                finish = _open(place, bound, options, stack)
            elif script.saves:
                place.warn(script.saves[0], "save_every is not honoured: the run has no store.")
            found = jax.block_until_ready(_outputs(place))
            place.check()  # Or a signal during the last node would go unheard.
            if finish:
                finish()
            outputs = found
        except Suspended as suspension:
            status, pending = "suspended", list(suspension.args)
        except (Cancelled, KeyboardInterrupt):
            if is_nested and not session.observer_error:
                raise
            status = "cancelled"
        finally:
            session.interrupts.is_over = True
            session.scope.cancel()
        if session.observer_error is not None:
            raise session.observer_error
        if session.journal is not None and status != "cancelled":
            questions.withdraw(session.journal.store, session.journal.run, {q.id for q in pending})
    run_id = session.journal.run if session.journal else options.run_id
    return Run(status, outputs, session.events, pending, tuple(session.capped), run_id)


def inputs_digest(script: CompiledGraph, bound: Bound) -> str:
    # A series of chunks may be readable only once, so its stream checks it.
    hosts = (declared.id for declared in script.definition.inputs if declared.host)
    series = {id: digest(bound.values[id]) for id in hosts if is_chunks(bound.values[id])}
    return digest((bound.values | series, bound.seed, jax.enable_x64.value), by_content)


def _open(
    place: RunContext, bound: Bound, options: Options, stack: ExitStack
) -> Callable[[], None]:
    """Give the run its journal, and the journal its answers. Call the result if it completes."""
    session, script = place.session, place.script
    # A checkpoint stands for pure nodes, which would otherwise be computed again.
    trace = early_trace(script, bound) if script.saves else ""
    code = short_name(script.code, trace, repr(current_numerics()))
    inputs = inputs_digest(script, bound)
    store: Any = options.store
    store = store if isinstance(store, Store) else stack.enter_context(Store(store, write=True))
    run_id, unnamed = options.run_id, None
    if run_id is None:
        unnamed = UnnamedRun(store, script, short_name(inputs, code, script.constants, size=8))
        run_id = unnamed.id
    journal = session.journal = stack.enter_context(open_journal(store, run_id))
    # The first release hashed code in another way, so there is nothing to compare with.
    session.allow_code_change |= bool(journal.identity and "hashes" not in journal.identity)
    session.name = _identify(journal, inputs, code, session.allow_code_change)
    if unnamed:
        stack.enter_context(unnamed.running())
    stack.enter_context(script.caching())
    for id, value in (options.answers or {}).items():
        questions.answer(store, id, value, run_id)
    dependencies = Dependencies(store, run_id, script, bound)
    stack.enter_context(dependencies.watched())

    def finish() -> None:
        dependencies.finish()
        if unnamed:
            unnamed.is_finished = True

    return finish


def _identify(journal: Journal, inputs: str, code: str, allow_code_change: bool) -> str:
    """The run's random name, which no run in another store has."""
    before = journal.identity
    if before is not None and before["inputs"] != inputs:
        raise ReplayError(
            f"run {journal.run!r} was started with other inputs, seed or precision.",
            "Pass the same as then to resume it, or use a new run_id.",
        )
    if before is not None and before["code"] != code and not allow_code_change:
        raise ReplayError(
            f"run {journal.run!r} was started with other code.",
            "Use a new run_id, or pass allow_code_change=True to go on from what it recorded.",
        )
    name = uuid.uuid4().hex if before is None else before["name"]
    journal.identify(
        (KEEPS_WIDE if before is None else before)
        | {"inputs": inputs, "code": code, "name": name, "hashes": "2"}
    )
    return name
