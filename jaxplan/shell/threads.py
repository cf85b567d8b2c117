"""Doing several things at once, and stopping them."""

import asyncio
import contextvars
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent import futures
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import jax

from jaxplan.control.setting import SETTING as BACKEND
from jaxplan.core.numerics import current_numerics, using_numerics

T = TypeVar("T")

DRAIN_SECONDS = 3.0
"""How long work that has been told to stop is waited for. A thread cannot be killed."""
MAX_THREADS = 256
_POLL_SECONDS = 0.02
_SETTINGS: tuple[Any, ...] = (jax.enable_x64, jax.default_device, BACKEND)


class Cancelled(BaseException):
    """The run, or this part of it, has been told to stop."""


class Suspended(BaseException):
    """This part of the run waits for answers to the questions in `args`."""


class Scope:
    """A part of a run that can be told to stop, with all the parts inside it."""

    def __init__(
        self, parent: "Scope | None" = None, trigger: threading.Event | None = None
    ) -> None:
        self._parent, self._trigger = parent, trigger
        self._deadline = math.inf

    def cancel(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + DRAIN_SECONDS)

    @property
    def deadline(self) -> float:
        """When waiting for this scope's work ends. Never, until it is cancelled."""
        if self._trigger is not None and self._trigger.is_set():
            self.cancel()
        return min(self._deadline, self._parent.deadline) if self._parent else self._deadline

    @property
    def cancelled(self) -> bool:
        return self.deadline < math.inf

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    def wait(self, future: futures.Future[Any], seconds: float | None = None) -> bool:
        """Whether `future` is done within `seconds`. Raises `Cancelled` as soon as that is so."""
        end = time.monotonic() + (math.inf if seconds is None else seconds)
        while not future.done() and (left := end - time.monotonic()) > 0:
            self.check()
            futures.wait([future], min(left, _POLL_SECONDS))
        return future.done()

    def drain(self, work: Iterable[futures.Future[Any]]) -> None:
        """Wait for `work` to end, or for the deadline."""
        for future in work:
            while not future.done() and time.monotonic() < self.deadline:
                futures.wait([future], _POLL_SECONDS)


def inheriting() -> Callable[[Callable[[], T]], T]:
    """A way to call a function on any thread as if on this one. JAX's settings are per thread."""
    wanted = [setting.value for setting in _SETTINGS]
    numerics, context = current_numerics(), contextvars.copy_context()

    def call(fn: Callable[[], T]) -> T:
        with using_numerics(numerics), ExitStack() as stack:
            for setting, value in zip(_SETTINGS, wanted, strict=True):
                if setting.value != value:
                    stack.enter_context(setting(value))
            return context.copy().run(fn)

    return call


def _settle(future: futures.Future[T], fn: Callable[[], T]) -> None:
    try:
        future.set_result(fn())
    except BaseException as error:
        future.set_exception(error)


def start(fn: Callable[[], T]) -> futures.Future[T]:
    """`fn()` on a new thread, which does not keep the process alive."""
    future: futures.Future[T] = futures.Future()
    call = inheriting()
    args = future, lambda: call(fn)
    threading.Thread(target=_settle, args=args, name="jaxplan", daemon=True).start()
    return future


def gather(scope: Scope, calls: Sequence[Callable[[], T]], threads: int = MAX_THREADS) -> list[T]:
    """The results of `calls`, which overlap. They all end before anything is raised."""
    results: list[futures.Future[T]] = [futures.Future() for _ in calls]
    waiting = iter(range(len(calls)))

    def work() -> None:
        for i in waiting:
            _settle(results[i], calls[i])

    workers: list[futures.Future[None]] = []
    try:
        workers += (start(work) for _ in range(min(threads, len(calls))))
        scope.drain(workers)
    except BaseException:
        scope.cancel()
        scope.drain(workers)
        raise
    raise_gravest([result.exception() if result.done() else Cancelled() for result in results])
    return [result.result() for result in results]


def raise_gravest(errors: Iterable[BaseException | None]) -> None:
    """Raise the first real error, or else a cancellation, or else all the questions."""
    found = [error for error in errors if error is not None]
    found.sort(key=lambda error: (isinstance(error, Suspended), isinstance(error, Cancelled)))
    if found and isinstance(found[0], Suspended):
        raise Suspended(*(question for error in found for question in error.args))
    if found:
        raise found[0]


class EventLoop:
    """A run's own event loop, on a thread, because the caller's may be running already."""

    def __init__(self) -> None:
        self._starting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def submit(self, awaitable: Awaitable[T]) -> tuple[futures.Future[T], Callable[[], object]]:
        """The result, which is set only once the awaitable has ended, and a way to cancel it."""
        future: futures.Future[T] = futures.Future()

        async def settle() -> None:
            try:
                future.set_result(await awaitable)
            except BaseException as error:  # A task would stop the loop on KeyboardInterrupt.
                future.set_exception(error)

        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._served = start(self._serve)
        loop, tasks = self._loop, []
        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(settle())))
        # A turn later, so that the task has begun: one cancelled sooner would settle nothing.
        return future, lambda: loop.call_soon_threadsafe(loop.call_soon, lambda: tasks[0].cancel())

    def _serve(self) -> None:
        # On closing, a runner cancels the tasks that are left, and waits for them.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # type: ignore[arg-type, return-value]
            runner.get_loop().run_forever()

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            with suppress(TimeoutError):
                self._served.result(DRAIN_SECONDS)
