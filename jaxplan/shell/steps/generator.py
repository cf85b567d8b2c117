"""Driving a step's generator."""

import inspect
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import Any

from jaxplan.core import requests
from jaxplan.core.host import to_host
from jaxplan.core.identity.hashes import short_name
from jaxplan.core.requests import Effect, Goto, Request, Spawn, Suspend
from jaxplan.core.threads.cancelling import CancelScope, Suspended
from jaxplan.core.threads.waiting import gather
from jaxplan.core.values import PyTree, function_name
from jaxplan.graph.nodes import Step
from jaxplan.graph.semantics.operations import blame
from jaxplan.plan import ExecutionPlan
from jaxplan.shell.children.spawn import run_spawn
from jaxplan.shell.context import Failure, RunContext
from jaxplan.shell.steps.attempts import Attempts
from jaxplan.shell.steps.effects import run_effect
from jaxplan.store import questions
from jaxplan.store.replay import JournalEntry


def run_step(node: Step, handoffs: list[ExecutionPlan], context: RunContext) -> PyTree:
    args = to_host(context.read_wide(node.args[0]))
    with blame(node.id, "its step"):
        result = node.fn(*args)
    requests.check_started(node.id, result)
    if inspect.isgenerator(generator := result):
        try:
            result = _drive(node, context, generator)
        finally:
            with suppress(Exception):  # Why it is closed early matters more than how it takes it.
                generator.close()
    with blame(node.id, "what its step returned"):
        value = context.hold(result.value if isinstance(result, Goto) else result)
    if not isinstance(result, Goto):
        return value
    number = requests.handoff_number(node.id, [str(body.label) for body in node.bodies], result)
    context.emit("handoff", node.id, f"hands off to {result.target!r}", target=result.target)
    return context.inside(node.bodies[number], value).run(node.bodies[number], handoffs[number])[0]


def _drive(node: Step, context: RunContext, generator: Generator[Any, Any, Any]) -> Any:
    """A failure is recorded only if the step goes on from it. Otherwise a resume tries again."""
    reply: Any = None
    failure: Failure | None = None
    unrecorded: JournalEntry | None = None
    turn, attempts = 0, Attempts(context, node.id)
    while True:
        try:
            is_finished, item = _resume(node.id, generator, reply, failure)
        except Exception as error:
            if unrecorded is None:
                attempts.give_up(error)
            raise
        if failure is not None and unrecorded is not None:
            unrecorded.save((failure.error, failure.effect))
        if is_finished:
            return item
        asked = requests.requests_in(node.id, item, turn, node.max_turns)
        context.check()
        failure = unrecorded = None
        journal = context.session.journal
        label, key = attempts.begin(turn, asked), attempts.failure_key
        if journal is not None and journal.get(context.key(node.id) + key):
            failure = Failure(*_failure_entry(context, node.id, asked, key).load())
        else:
            try:
                replies = _serve_all(context, node.id, asked, turn, label)
                reply = replies if isinstance(item, list | tuple) else replies[0]
            except Failure as caught:
                failure, unrecorded = caught, _failure_entry(context, node.id, asked, key)
            if failure is not None:
                context.check()  # It may only have failed because of the signal.
        if failure is not None:
            attempts.failed(failure.error)
        turn += 1


def _resume(
    node: str, generator: Generator[Any, Any, Any], reply: Any, failure: Failure | None
) -> tuple[bool, Any]:
    """Whether the generator has finished, and what it returned or yielded."""
    try:
        return False, generator.send(reply) if failure is None else generator.throw(failure.error)
    except StopIteration as stop:
        return True, stop.value
    except Exception as error:
        if failure is None or error is not failure.error:
            what = "its step"
        elif failure.effect is None:
            raise
        else:
            what = f"effect {failure.effect!r}"
        with blame(node, what):
            raise


def _failure_entry(context: RunContext, node: str, asked: list[Request], key: str) -> JournalEntry:
    """The arguments do not count, because an effect that failed may have changed them."""
    names = [function_name(r.fn) if isinstance(r, Effect) else type(r).__name__ for r in asked]
    return context.entry(node, " and ".join(dict.fromkeys(names)), len(asked), key)


def _serve_all(
    context: RunContext, node: str, asked: list[Request], turn: int, label: str
) -> list[Any]:
    if len(asked) == 1:
        return [_serve(context, node, asked[0], turn, label, 0)]
    inner = context._replace(scope=CancelScope(context.scope))
    calls = [partial(_serve, inner, node, each, turn, label, i) for i, each in enumerate(asked)]
    return gather(inner.scope, calls)


def _serve(
    context: RunContext, node: str, request: Request, turn: int, label: str, index: int
) -> Any:
    within = f"{label}.{index}"
    match request:
        case Effect():
            return run_effect(context, node, request, within)
        case Spawn():
            return run_spawn(context, node, request, within, (turn, index))
    return _ask(context, node, request, within)


def _ask(context: RunContext, node: str, request: Suspend, within: str) -> Any:
    if (journal := context.session.journal) is None:
        raise requests.needs_store(node, request)
    entry = context.entry(node, "Suspend", request.prompt, within)
    if not entry.is_filled:
        entry.save(None)
    question = questions.Question(short_name(journal.run, entry.key, size=6), request.prompt)
    if (answered := questions.ask(journal.store, journal.run, question)) is None:
        context.emit("question", node, f"asks {request.prompt!r}", question=question)
        raise Suspended(question)
    return to_host(answered[0])
