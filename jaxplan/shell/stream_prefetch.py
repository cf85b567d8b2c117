"""Reading the next chunks while the device works on this one."""

import queue
import threading
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

from jaxplan.shell.threads import Scope, inheriting

DEPTH = 2
"""How many chunks are read ahead."""
_POLL_SECONDS = 0.02
_JOIN_SECONDS = 1.0


def prefetched(chunks: Generator[Any, None, None], scope: Scope) -> Generator[Any, None, None]:
    """`chunks`, read on a thread that ends when this is closed.

    A reader that is blocked cannot be interrupted. Its thread then ends when it returns.
    """
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, closed = threading.Semaphore(DEPTH), threading.Event()

    def read() -> None:
        with closing(chunks):
            try:
                while room.acquire() and not closed.is_set():
                    ready.put((next(chunks), None))
            except BaseException as error:
                ready.put((None, error))

    thread = threading.Thread(target=inheriting(), args=(read,), name="jaxplan-read", daemon=True)
    thread.start()
    try:
        while True:
            scope.check()
            with suppress(queue.Empty):
                chunk, error = ready.get(timeout=_POLL_SECONDS)
                if error is not None:
                    break
                room.release()
                yield chunk
        if not isinstance(error, StopIteration):
            raise error
    finally:
        closed.set()
        room.release()
        thread.join(_JOIN_SECONDS)
