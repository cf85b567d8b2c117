"""A batch of children, and what an executor may do with it."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from jaxplan.core.errors import (
    ChildFailure,
    ExecutorCrash,
    JaxplanError,
    ReplayError,
    StoreError,
)
from jaxplan.core.requests import child_failed
from jaxplan.core.threads.cancelling import Cancelled, CancelScope, Suspended, raise_gravest
from jaxplan.core.threads.waiting import inheriting, start
from jaxplan.core.values import describe
from jaxplan.shell.context import Failure, RunContext

MAX_CHILDREN = 1_000_000
"""In one batch."""
_OF_THE_RUN = StoreError, ReplayError


@dataclass(frozen=True, eq=False, slots=True)
class ChildCompletion:
    """How a child ended. Only its task can make one that the shell accepts.

    Attributes:
        ordinal: the child's place in the `Spawn`, or the row of the map.
        outputs: its outputs, if it succeeded.
        error: what it raised, if it failed.
    """

    ordinal: int
    outputs: Any = None
    error: BaseException | None = None


class ChildTask:
    """Call it, once and on any thread, to run a child. A child's failure is not raised."""

    __slots__ = ("_batch", "ordinal")

    def __init__(self, batch: "ChildBatch", ordinal: int) -> None:
        self._batch, self.ordinal = batch, ordinal

    def __call__(self) -> ChildCompletion:
        return self._batch._run_alone(self.ordinal)


class ChildExecutor(Protocol):
    """Chooses the order and the concurrency of a batch's children, and nothing else.

    Pass one to `program.run` as `child_executor`. It runs the children of each `Spawn`, and the
    rows of each map that has an effect.
    """

    def execute(
        self, batch: "ChildBatch"
    ) -> Sequence[ChildCompletion] | Awaitable[Sequence[ChildCompletion]]:
        """Call each task of `batch` once, and return what the calls gave, in any order.

        It may be `async`. Anything else that it returns raises `ChildFailure`.
        """


class Batchable(Protocol):
    """Children of which some may run as the lanes of one call."""

    def groups(self, among: list[int]) -> list[list[int]]: ...
    def compute(self, ordinals: list[int]) -> dict[int, Any]: ...
    def keep(self, outputs: dict[int, Any]) -> list[Any]: ...


def check_size(node: str, count: int) -> None:
    if count > MAX_CHILDREN:
        raise ChildFailure(
            f"node {node!r} started no child: it has {count:,}, and a batch may have "
            f"{MAX_CHILDREN:,}.",
            "Start them in several batches, or give each child more of the work.",
            node,
        )


class ChildBatch:
    """The children that have not finished yet, as a `ChildExecutor` is given them.

    Iterating gives a task for each: a function of no arguments, with an `ordinal`, that runs the
    child on any thread and returns its `ChildCompletion`. `mode` is that of the `Spawn`.
    """

    def __init__(
        self,
        context: RunContext,
        node: str,
        mode: str,
        ordinals: Iterable[int],
        run_child: Callable[[RunContext, int], Any],
        spawned: Batchable | None = None,
    ) -> None:
        self.mode, self._spawned = mode, spawned
        self._context, self._node, self._run_child = context, node, run_child
        self._inner = context._replace(scope=CancelScope(context.scope))
        self._ordinals = list(ordinals)
        self._call = inheriting()
        self._lock = threading.Lock()
        self._started: set[int] = set()
        self._running: set[Future[None]] = set()
        self._issued: dict[int, ChildCompletion] = {}
        self._misuse: ChildFailure | None = None

    def __len__(self) -> int:
        return len(self._ordinals)

    def __iter__(self) -> Iterator[ChildTask]:
        return (ChildTask(self, ordinal) for ordinal in self._ordinals)

    def _run_alone(self, ordinal: int) -> ChildCompletion:
        return self._run([ordinal], lambda: [self._run_child(self._inner, ordinal)])[0]

    def _run_lanes(self) -> list[ChildCompletion]:
        """Complete those children that can be run together."""
        completions: list[ChildCompletion] = []
        if (spawned := self._spawned) is not None:
            for ordinals in spawned.groups(self._ordinals):
                if outputs := self._call(partial(spawned.compute, ordinals)):
                    completions += self._run(list(outputs), partial(spawned.keep, outputs))
        return completions

    def _run(self, ordinals: list[int], run: Callable[[], list[Any]]) -> list[ChildCompletion]:
        running: Future[None] = Future()
        with self._lock:
            if repeated := self._started.intersection(ordinals):
                self._misuse = self._breach(f"ran child {min(repeated)} twice")
                raise self._misuse
            self._started.update(ordinals)
            self._running.add(running)
        try:
            self._inner.check()
            completions = list(map(ChildCompletion, ordinals, self._call(run)))
        except BaseException as error:
            if not isinstance(error, Suspended):
                self._inner.scope.cancel()
            completions = [ChildCompletion(ordinal, None, error) for ordinal in ordinals]
        with self._lock:
            self._issued.update(zip(ordinals, completions, strict=True))
            self._running.remove(running)
        running.set_result(None)
        return completions

    def _execute(self) -> list[Any]:
        """The children's outputs in order, once none of them is running."""
        if not self._ordinals:
            return []
        returned: Any = None
        crash: BaseException | None = None
        try:
            executor = self._context.session.executor
            returned = [task() for task in self] if executor is None else executor.execute(self)
            if inspect.isawaitable(returned):
                returned = self._awaited(returned)
            returned = list(returned) if isinstance(returned, Iterable) else returned
        except BaseException as error:
            crash = error
        self._inner.scope.cancel()
        with self._lock:
            running = list(self._running)
        self._inner.scope.drain(running)
        with self._lock:
            issued = [self._issued[n] for n in self._ordinals if n in self._issued]
        self._raise_failure(issued, crash)
        if not isinstance(crash, Cancelled) and (breach := self._misuse or self._audit(returned)):
            raise Failure(breach)
        raise_gravest([crash, *(completion.error for completion in issued)])
        return [completion.outputs for completion in issued]

    def _awaited(self, awaitable: Awaitable[Any]) -> Any:
        """On a loop of its own: a task blocks the loop that calls it, and may await effects."""

        async def result() -> Any:
            return await awaitable

        awaited = start(lambda: asyncio.run(result()))
        self._inner.scope.drain([awaited])
        if not awaited.done():
            raise Cancelled
        return awaited.result()

    def _raise_failure(self, issued: list[ChildCompletion], crash: BaseException | None) -> None:
        node = self._node
        failed = [c for c in issued if c.error and not isinstance(c.error, Cancelled | Suspended)]
        for error in (crash, *(completion.error for completion in failed)):
            # These concern the whole run. No step may catch them, and record a failure.
            is_exit = not isinstance(error, Exception | Cancelled | None)
            if error and (is_exit or (error is not crash and isinstance(error, _OF_THE_RUN))):
                raise error
        if not failed:
            self._context.check()
        failure: JaxplanError
        if isinstance(crash, JaxplanError):
            failure = ChildFailure(
                f"the child executor of node {node!r} failed: {crash.problem}", crash.remedy, node
            )
        elif isinstance(crash, Exception):
            failure = ExecutorCrash(
                f"the child executor of node {node!r} raised {type(crash).__name__}: {crash}",
                "Mend the executor. With a store, the children that finished are kept.",
                node,
            )
        elif failed:
            raise Failure(child_failed(node, failed[0].ordinal, failed[0].error))
        else:
            return
        failure.__cause__ = crash
        raise Failure(failure)

    def _audit(self, returned: Any) -> ChildFailure | None:
        if not isinstance(returned, list):
            return self._breach(f"returned {describe(returned)}, not a list of completions")
        seen: set[int] = set()
        for item in returned:
            if not isinstance(item, ChildCompletion) or self._issued.get(item.ordinal) is not item:
                return self._breach(f"returned {describe(item)}, which no task of this batch gave")
            if item.ordinal in seen:
                return self._breach(f"returned the completion of child {item.ordinal} twice")
            seen.add(item.ordinal)
        if missing := set(self._ordinals) - seen:
            return self._breach(f"returned no completion for child {min(missing)}")
        return None

    def _breach(self, problem: str) -> ChildFailure:
        return ChildFailure(
            f"the child executor of node {self._node!r} {problem}.",
            "Call each task of the batch once, and return what the calls gave, in any order.",
            self._node,
        )
