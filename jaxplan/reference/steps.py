"""Driving a step with no journal: each request in turn, on the calling thread."""

import asyncio
import inspect
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from jaxplan.core import requests
from jaxplan.core.errors import JaxplanError
from jaxplan.core.host import to_host
from jaxplan.core.reducers import check_reductions, reduce
from jaxplan.core.requests import Child, Effect, Request, Spawn, Suspend
from jaxplan.core.threads.waiting import start
from jaxplan.core.values import PyTree
from jaxplan.graph.nodes import Step
from jaxplan.graph.semantics.operations import blame


class Admitted(NamedTuple):
    """A child whose inputs have been checked."""

    outputs: tuple[str, ...]
    run: Callable[[], dict[str, PyTree]]


Admit = Callable[[Child, int, int, int], Admitted]
"""Checks a child, given the step's turn, the request's index in it, and the child's ordinal."""


def run_step(node: Step, args: Any, admit: Admit) -> PyTree:
    """What the step returns. Timeouts do not apply, so that a breakpoint cannot set one off."""
    with blame(node.id, "its step"):
        started = node.fn(*to_host(args))
    requests.check_started(node.id, started)
    if not inspect.isgenerator(started):
        return started
    with closing(started):
        return _drive(node, started, admit)


def _drive(node: Step, generator: Generator[Any, Any, Any], admit: Admit) -> Any:
    reply: Any = None
    errors: list[tuple[Request, Exception]] = []
    turn = 0
    while True:
        try:
            yielded = generator.throw(errors[0][1]) if errors else generator.send(reply)
        except StopIteration as stop:
            return stop.value
        except Exception as error:
            if errors and errors[0][1] is error and isinstance(errors[0][0], Spawn):
                raise
            with blame(node.id, "its step"):
                raise
        replies, errors = [], []
        for index, request in enumerate(
            requests.requests_in(node.id, yielded, turn, node.max_turns)
        ):
            if isinstance(request, Suspend):
                raise requests.needs_store(node.id, request)
            try:
                if isinstance(request, Effect):
                    replies.append(_perform(request))
                else:
                    replies.append(_spawn(node.id, request, admit, turn, index))
            except Exception as error:
                errors.append((request, error))
        reply = replies if errors or isinstance(yielded, list | tuple) else replies[0]
        turn += 1


@contextmanager
def as_effect() -> Iterator[None]:
    """Give the effect inside an id."""
    token = requests.running_effect.set(uuid.uuid4().hex)
    try:
        yield
    finally:
        requests.running_effect.reset(token)


def completed(result: Any) -> Any:
    """`result`, awaited if need be. That takes a thread, in case this one runs an event loop."""
    if not inspect.isawaitable(result):
        return result

    async def wait() -> Any:
        return await result

    return start(lambda: asyncio.run(wait())).result()


def _perform(effect: Effect) -> Any:
    failures = 0
    with as_effect():
        while True:
            try:
                return to_host(completed(effect.fn(*effect.args, **effect.kwargs)))
            except Exception:
                if (failures := failures + 1) > effect.retries:
                    raise


def _spawn(node: str, spawn: Spawn, admit: Admit, turn: int, index: int) -> Any:
    admitted = [admit(child, turn, index, ordinal) for ordinal, child in enumerate(spawn.children)]
    check_reductions(node, spawn, [child.outputs for child in admitted])
    outputs = []
    for ordinal, child in enumerate(admitted):
        try:
            outputs.append(to_host(child.run()))
        except JaxplanError as error:
            raise requests.child_failed(node, ordinal, error) from error
    return reduce(node, spawn, outputs)
