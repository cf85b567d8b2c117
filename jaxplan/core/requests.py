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
    """Yielded by a step: a call whose result is recorded, so that a resumed run does not repeat it.

    The step gets what the function returns, with its arrays copied to NumPy. What the function
    raises is raised at the `yield`. The effects in a yielded list run at the same time.

    Args:
        fn: a plain or async function.
        *args: its arguments.
        **kwargs: its keyword arguments.

    Attributes:
        retries: how many more times a failed call is tried. `options` sets it.
        timeout: the seconds that each try has, or None. `options` sets it.

    Example:
        >>> def total(x):
        ...     a, b = yield [jp.Effect(abs, x), jp.Effect(pow, x, 2).options(retries=1)]
        ...     return a + b
        >>> g = jp.Graph()
        >>> g.output(y=g.step(total, g.input("x")))
        >>> float(jp.compile(g)(x=-3.0)["y"])
        12.0
    """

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
        """A copy of this effect with limits. None leaves a limit as it is.

        Args:
            retries: how many more times to try, at once, after a failure.
            timeout: the seconds after which a try raises `TimeoutError`. An async function is
                cancelled. A plain one cannot be, so its thread is left to finish.
        """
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
    """One run in a `Spawn`.

    Args:
        graph: a `Graph` or a `Program`.
        **inputs: its inputs. Without `seed=`, it gets a seed of its own.
    """

    def __init__(self, graph: Any, /, **inputs: Any) -> None:
        self.graph, self.inputs = graph, inputs

    def __repr__(self) -> str:
        return f"Child({self.graph!r})"


@dataclass(frozen=True)
class Reduction:
    """How a `Spawn` combines one output of its children, in their order, into its state.

    Attributes:
        source: the name of the output. Children that lack it are skipped.
        target: the key in the state.
        reducer: a function `(so_far, value) -> new value`, or one of these names. `"sum"` adds
            numbers, arrays or pytrees to the old value, and `"sum_integer"` adds as Python
            integers. `"append_array"` appends rows, and `"merge_object"` updates a dict.
            `"collect"` gives the list of values, and drops the old one. `"reject_concurrent"`
            gives the value of the only child that writes to `target`.
    """

    source: str
    target: str
    reducer: str | Callable[[Any, Any], Any]


class Spawn:
    """Yielded by a step: a batch of children to run. If one fails, that is a `ChildFailure`.

    The step gets the list of their outputs, or with `reductions`, a new state.

    Args:
        children: up to 1,000,000 of `Child`. Children may spawn their own, up to 32 generations.
        state: the dict that the reductions start from. It is not changed.
        reductions: a `Reduction` for each output to combine.
        mode: a hint for the child executor to read. The step waits for the batch in either mode.

    Example:
        >>> child = jp.Graph("square")
        >>> child.output(y=child.input("x") ** 2)
        >>> def total():
        ...     children = [jp.Child(child, x=x) for x in (1.0, 2.0)]
        ...     state = yield jp.Spawn(children, reductions=[jp.Reduction("y", "sum", "sum")])
        ...     return state["sum"]
        >>> g = jp.Graph()
        >>> g.output(total=g.step(total))
        >>> float(jp.compile(g)()["total"])
        5.0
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
    """Yielded by a step: a question, for which the step gets the answer.

    The run needs a store. It stops as `"suspended"`, with the question in `run.pending`, and goes
    on when `program.run` is called again with `answers={id: value}`.

    Attributes:
        prompt: what to show to whoever answers.
    """

    prompt: Any = None


@dataclass(frozen=True, eq=False)
class Goto:
    """Returned by a step, to hand a value on to one of the bodies in `g.step(handoffs=...)`.

    Attributes:
        target: the handoff's label. One that the step did not declare raises `HandoffError`.
        value: the handoff's argument. The handoff's result is the step's value.
    """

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
    """Refuse an async step. `started` is what calling the step's function gave."""
    if inspect.iscoroutine(started):
        started.close()
    if inspect.iscoroutine(started) or inspect.isasyncgen(started):
        raise ExecutionError(
            f"step {node!r} is async, but a step is a plain generator.",
            "Write it with def, and await through yield jp.Effect(async_function).",
            node,
        )


def check_depth(node: str, depth: int) -> None:
    """Refuse to spawn from a step that is already inside `MAX_DEPTH` generations of children."""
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
    """The id of the effect or host kernel that is running, for use as an idempotency key.

    It is the same after a retry or a crash, and differs for each effect, run and store.

    Raises:
        ExecutionError: if it is called outside an effect or a host kernel.
    """
    if (id := running_effect.get()) is None:
        raise ExecutionError(
            "jp.effect_id() is called outside an effect.",
            "Call it in a host kernel, or in the function that a jp.Effect is given.",
        )
    return id
