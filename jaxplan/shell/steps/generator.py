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
from jaxplan.core.values import function_name
from jaxplan.graph.nodes import Step
from jaxplan.graph.semantics.operations import blame
from jaxplan.shell.children.spawn import run_spawn
from jaxplan.shell.context import JournalEntry, RunContext
from jaxplan.shell.steps.attempts import Attempts
from jaxplan.shell.steps.effects import Failure, run_effect
from jaxplan.shell.wide import hold, read_wide
from jaxplan.store import questions


def run_step(node: Step, place: RunContext) -> Any:
    args = to_host(read_wide(place, node.args[0]))
    with blame(node.id, "its step"):
        result = node.fn(*args)
    requests.check_started(node.id, result)
    if inspect.isgenerator(generator := result):
        try:
            result = _drive(node, place, generator)
        finally:
            with suppress(Exception):  # Why it is closed early matters more than how it takes it.
                generator.close()
    with blame(node.id, "what its step returned"):
        value = hold(place, result.value if isinstance(result, Goto) else result)
    if not isinstance(result, Goto):
        return value
    number = requests.handoff_number(node.id, [str(body.label) for body in node.bodies], result)
    place.emit("handoff", node.id, f"hands off to {result.target!r}", target=result.target)
    return place.run(node.bodies[number], value)[0]


def _drive(node: Step, place: RunContext, generator: Generator[Any, Any, Any]) -> Any:
    """A failure is recorded only if the step goes on from it. Otherwise a resume tries again."""
    reply: Any = None
    failure: Failure | None = None
    unrecorded: JournalEntry | None = None
    turn, attempts = 0, Attempts(place, node.id)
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
        place.check()
        failure = unrecorded = None
        journal = place.session.journal
        label, key = attempts.begin(turn, asked), attempts.failure_key
        if journal is not None and journal.get(place.key(node.id) + key):
            failure = Failure(*_failure_slot(place, node.id, asked, key).load())
        else:
            try:
                replies = _serve_all(place, node.id, asked, turn, label)
                reply = replies if isinstance(item, list | tuple) else replies[0]
            except Failure as caught:
                failure, unrecorded = caught, _failure_slot(place, node.id, asked, key)
            if failure is not None:
                place.check()  # It may only have failed because of the signal.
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


def _failure_slot(place: RunContext, node: str, asked: list[Request], key: str) -> JournalEntry:
    """The arguments do not count, because an effect that failed may have changed them."""
    names = [function_name(r.fn) if isinstance(r, Effect) else type(r).__name__ for r in asked]
    return place.slot(node, " and ".join(dict.fromkeys(names)), len(asked), key)


def _serve_all(
    place: RunContext, node: str, asked: list[Request], turn: int, label: str
) -> list[Any]:
    if len(asked) == 1:
        return [_serve(place, node, asked[0], turn, label, 0)]
    inner = place._replace(scope=CancelScope(place.scope))
    calls = [partial(_serve, inner, node, each, turn, label, i) for i, each in enumerate(asked)]
    return gather(inner.scope, calls)


def _serve(
    place: RunContext, node: str, request: Request, turn: int, label: str, index: int
) -> Any:
    within = f"{label}.{index}"
    match request:
        case Effect():
            return run_effect(place, node, request, within)
        case Spawn():
            return run_spawn(place, node, request, within, (turn, index))
    return _ask(place, node, request, within)


def _ask(place: RunContext, node: str, request: Suspend, within: str) -> Any:
    if (journal := place.session.journal) is None:
        raise requests.needs_store(node, request)
    slot = place.slot(node, "Suspend", request.prompt, within)
    if not slot.is_filled:
        slot.save(None)
    question = questions.Question(short_name(journal.run, slot.key, size=6), request.prompt)
    if (answered := questions.ask(journal.store, journal.run, question)) is None:
        place.emit("question", node, f"asks {request.prompt!r}", question=question)
        raise Suspended(question)
    return to_host(answered[0])
