"""A run from start to end: its store, its identity, its signals and its result."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax

from jaxplan.core.errors import GraphError, StoreError
from jaxplan.core.threads.cancelling import Cancelled, Suspended
from jaxplan.core.values import PyTree, describe
from jaxplan.graph.semantics.bindings import Bound
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.shell.children.batch import ChildExecutor
from jaxplan.shell.context import Event, enclosing_scope, entered
from jaxplan.shell.walk import walk
from jaxplan.store import Store, questions
from jaxplan.store.autosave import Autosave
from jaxplan.store.checkpoints import StoreKeeper
from jaxplan.store.questions import Question
from jaxplan.store.runs import open_run


@dataclass(frozen=True)
class Run:
    """How one call of `Program.run` ended.

    Attributes:
        status: `"completed"`; `"suspended"`, to wait for answers; or `"cancelled"`.
        outputs: the graph's outputs by name, or None unless the run is completed.
        events: all that happened, in order.
        pending: the questions that a suspended run waits for, each with an `id` and a `prompt`.
        capped: the ids of the loops that ended unfinished, and did not raise for it.
        run_id: the run's name in its store.
    """

    status: Literal["completed", "suspended", "cancelled"]
    outputs: dict[str, Any] | None
    events: list[Event] = field(repr=False)
    pending: list[Question]
    capped: tuple[str, ...]
    run_id: str | None


class Options(NamedTuple):
    """The arguments of `Program.run`."""

    store: str | os.PathLike[str] | Store | None
    run_id: str | None
    answers: Mapping[str, Any] | None
    on_event: Callable[[Event], object] | None
    child_executor: ChildExecutor | None
    allow_code_change: bool
    saves_itself: bool = False
    """Whether top-level loops with no `save_every` have checkpoints too, every few seconds."""

    def check(self) -> None:
        store, run_id, answers, on_event, executor, *_ = self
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


def call(compiled: CompiledGraph, bound: Bound) -> dict[str, PyTree]:
    """The outputs of a run with no store, which leaves signals as they are."""
    with entered(walk, compiled, bound) as context:
        return context.run_graph()


def run(
    compiled: CompiledGraph, bound: Bound, options: Options, cancel: threading.Event | None
) -> Run:
    options.check()
    is_nested = enclosing_scope.get() is not None
    outputs, pending = None, []
    status: Any = "completed"
    with entered(walk, compiled, bound, cancel) as context, ExitStack() as stack:
        session, stored = context.session, None
        session.on_event, session.executor = options.on_event, options.child_executor
        if not is_nested:
            stack.enter_context(session.interrupts.handled())
        try:
            if options.store is not None:
                answers, allowed = options.answers or {}, options.allow_code_change
                opening = open_run(options.store, options.run_id, compiled, bound, answers, allowed)
                stored = stack.enter_context(opening)
                session.journal, session.name = stored.journal, stored.name
                session.allow_code_change = stored.allows_code_change
                session.keeps_wide = stored.keeps_wide
                if options.saves_itself:
                    session.autosave = Autosave(StoreKeeper(stored.journal.store))
            elif compiled.saves:
                context.warn(compiled.saves[0], "save_every is not honoured: the run has no store.")
            results = jax.block_until_ready(context.run_graph())
            context.check()  # Or a signal during the last node would go unheard.
            if stored:
                stored.finish()
            outputs = results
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
