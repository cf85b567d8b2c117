"""What a step yields and returns. Requests are inert data: whoever drives the step serves them."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal

from jaxplan.core.errors import (
    ChildFailure,
    ExecutionError,
    GraphError,
    HandoffError,
    problem_of,
    remedy_of,
    suggest,
)
from jaxplan.core.values import describe

MAX_DEPTH = 32
"""How deeply children may nest."""


class Effect:
    """A call of a plain or async function, whose result is recorded and never asked for again."""

    retries: int = 0
    timeout: float | None = None

    def __init__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not callable(fn):
            raise GraphError(
                f"an Effect takes a function first, but got {describe(fn)}.",
                "Write jp.Effect(fn, x), not jp.Effect(fn(x)).",
            )
        self.fn, self.args, self.kwargs = fn, args, kwargs

    def options(self, retries: int | None = None, timeout: float | None = None) -> "Effect":
        """A copy that is tried up to `retries` more times, for `timeout` seconds each."""
        changed = copy(self)
        if retries is not None:
            if not isinstance(retries, numbers.Integral) or retries < 0:
                raise GraphError(f"an Effect has retries={retries!r}.", "Pass a count, from 0.")
            changed.retries = int(retries)
        if timeout is not None:
            if not isinstance(timeout, numbers.Real) or not 0 < timeout <= math.inf:
                raise GraphError(f"an Effect has timeout={timeout!r}.", "Pass seconds, above 0.")
            changed.timeout = float(timeout)
        return changed

    def __repr__(self) -> str:
        return f"Effect({getattr(self.fn, '__name__', self.fn)})"


class Child:
    """A `Graph` or `Program` to run, and its inputs. Without `seed=`, it gets its own seed."""

    def __init__(self, graph: Any, /, **inputs: Any) -> None:
        self.graph, self.inputs = graph, inputs

    def __repr__(self) -> str:
        return f"Child({self.graph!r})"


@dataclass(frozen=True)
class Reduction:
    """Combine the children's output `source` into `state[target]`.

    `reducer` is a built-in one's name, or a function `(so far, one child's value) -> new value`.
    """

    source: str
    target: str
    reducer: str | Callable[[Any, Any], Any]


class Spawn:
    """A batch of children. Gives the new state, or with no reductions, the list of outputs.

    `mode` is for the child executor to read. The step waits for the batch in either mode.
    """

    def __init__(
        self,
        children: Iterable[Child],
        state: dict[str, Any] | None = None,
        reductions: Iterable[Reduction] = (),
        mode: Literal["sync", "async"] = "sync",
    ) -> None:
        self.children = _all_of(Child, children, "children")
        self.reductions = _all_of(Reduction, reductions, "reductions")
        self.state, self.mode = {} if state is None else state, mode
        if not isinstance(self.state, dict):
            raise GraphError(f"a Spawn has state={describe(state)}.", "Pass a dict.")
        if mode not in ("sync", "async"):
            raise GraphError(f"a Spawn has mode={mode!r}.", 'Pass "sync" or "async".')

    def __repr__(self) -> str:
        return f"Spawn({len(self.children)} children)"


@dataclass(frozen=True, eq=False)
class Suspend:
    """A question. The run stops as "suspended" until it is resumed with the answer."""

    prompt: Any = None


@dataclass(frozen=True, eq=False)
class Goto:
    """Returned by a step: its value is the result of the handoff `target` on `value`."""

    target: str
    value: Any = None


Request = Effect | Spawn | Suspend


def _all_of(kind: type, items: Any, name: str) -> tuple[Any, ...]:
    found = tuple(items) if isinstance(items, Iterable) else None
    if found is None or not all(isinstance(item, kind) for item in found):
        raise GraphError(
            f"a Spawn has {name}={describe(items)}.", f"Pass a list of jp.{kind.__name__}."
        )
    return found


def check_started(node: str, started: Any) -> None:
    """`started` is what calling a step gave: a generator, or from a plain function, its value."""
    if inspect.iscoroutine(started):
        started.close()
    if inspect.iscoroutine(started) or inspect.isasyncgen(started):
        raise ExecutionError(
            f"step {node!r} is async, but a step is a plain generator.",
            "Write it with def, and await through yield jp.Effect(async_function).",
            node,
        )


def check_depth(node: str, depth: int) -> None:
    """`depth` is the number of children that the step is in."""
    if depth >= MAX_DEPTH:
        raise ChildFailure(
            f"step {node!r} started no child: children may nest {MAX_DEPTH} deep, and it is at "
            "that depth.",
            "End the recursion, or spawn the later generations from one step, in a loop.",
            node,
        )


def child_failed(node: str, ordinal: int, error: BaseException | None) -> ChildFailure:
    problem = f"child {ordinal} of node {node!r} failed: {problem_of(error)}"
    failure = ChildFailure(problem, remedy_of(error), node)
    failure.__cause__ = error
    return failure


def requests_in(node: str, yielded: Any, turn: int, max_turns: int | None) -> list[Request]:
    """What a step asks for in one turn, counted from 0."""
    if turn == max_turns:
        raise ExecutionError(
            f"step {node!r} has yielded {max_turns} times, which is its max_turns, and yields "
            "again.",
            "Raise max_turns, or make the step return sooner.",
            node,
        )
    requests = list(yielded) if isinstance(yielded, list | tuple) else [yielded]
    for request in requests:
        if not isinstance(request, Request):
            raise ExecutionError(
                f"step {node!r} yielded {describe(request)}, which is not a request.",
                "Yield a jp.Effect, jp.Spawn or jp.Suspend, or a list of them. Return a jp.Goto.",
                node,
            )
    return requests


def handoff_number(node: str, labels: list[str], goto: Goto) -> int:
    if not isinstance(goto.target, str) or goto.target not in labels:
        raise HandoffError(
            f"step {node!r} hands off to {goto.target!r}, which it does not declare.",
            f"{suggest(goto.target, labels, 'handoffs')} Declare it in g.step(handoffs=...).",
            node,
        )
    return labels.index(goto.target)


def needs_store(node: str, request: Suspend) -> ExecutionError:
    return ExecutionError(
        f"step {node!r} yields Suspend({describe(request.prompt)}), but there is no store to "
        "resume from.",
        "Call program.run(inputs, store=folder), and then again with answers={id: value}.",
        node,
    )


running_effect: ContextVar[str | None] = ContextVar("running_effect", default=None)


def effect_id() -> str:
    """Inside an effect or host kernel: its id, the same when it is retried or run after a crash."""
    if (id := running_effect.get()) is None:
        raise ExecutionError(
            "jp.effect_id() is called outside an effect.",
            "Call it in a host kernel, or in the function that a jp.Effect is given.",
        )
    return id
