"""Threads for work that mostly waits, such as effects. Unlike batches, they hold no core."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent import futures
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, TypeVar

import jax

from jaxplan.core.settings import BACKEND as BACKEND
from jaxplan.core.settings import JaxSettings
from jaxplan.core.threads import cancelling
from jaxplan.core.threads.cancelling import POLL_SECONDS, Cancelled, CancelScope, raise_gravest

T = TypeVar("T")

MAX_THREADS = 256
PREFETCHED = 2
"""How many items `prefetched` reads ahead."""
_JOIN_SECONDS = 1.0


def inheriting() -> Callable[[Callable[[], T]], T]:
    """A way to call a function on any thread as if on this one. JAX's settings are per thread."""
    settings, device, context = (
        JaxSettings.now(),
        jax.default_device.value,
        contextvars.copy_context(),
    )

    def call(fn: Callable[[], T]) -> T:
        with ExitStack() as stack:  # What is right already stays open to `jax.config.update`.
            if JaxSettings.now() != settings:
                stack.enter_context(settings.entered())
            if jax.default_device.value != device:
                stack.enter_context(jax.default_device(device))
            return context.copy().run(fn)

    return call


def start(fn: Callable[[], T], inherits: bool = True, name: str = "jaxplan") -> futures.Future[T]:
    """Call `fn` on a new thread, which does not keep the process alive.

    With `inherits`, it has this thread's JAX settings and context variables.
    """
    future: futures.Future[T] = futures.Future()
    args = future, partial(inheriting(), fn) if inherits else fn
    threading.Thread(target=_settle, args=args, name=name, daemon=True).start()
    return future


def _settle(future: futures.Future[T], fn: Callable[[], T]) -> None:
    try:
        future.set_result(fn())
    except BaseException as error:
        future.set_exception(error)


def gather(
    scope: CancelScope, calls: Sequence[Callable[[], T]], threads: int = MAX_THREADS
) -> list[T]:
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


def prefetched(items: Generator[T, None, None], scope: CancelScope) -> Generator[T, None, None]:
    """`items`, read ahead on a thread that ends when this generator is closed.

    A reader that is blocked cannot be interrupted. Its thread then ends when it returns.
    """
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, closed = threading.Semaphore(PREFETCHED), threading.Event()

    def read() -> None:
        with closing(items):
            try:
                while room.acquire() and not closed.is_set():
                    ready.put((next(items), None))
            except BaseException as error:
                ready.put((None, error))

    reading = start(read, name="jaxplan-read")
    try:
        while True:
            scope.check()
            with suppress(queue.Empty):
                item, error = ready.get(timeout=POLL_SECONDS)
                if error is not None:
                    break
                room.release()
                yield item
        if not isinstance(error, StopIteration):
            raise error
    finally:
        closed.set()
        room.release()
        futures.wait([reading], _JOIN_SECONDS)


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
                self._served.result(cancelling.DRAIN_SECONDS)
