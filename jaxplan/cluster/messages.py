"""How a running call reaches an object of its caller's.

Ray lets only the caller call the worker. So the caller keeps one request open, which returns with
the call's next message, and the request after it carries the reply.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import ray

from jaxplan.core.threads.cancelling import Cancelled


class Message(NamedTuple):
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Reply(NamedTuple):
    value: Any
    error: BaseException | None = None


class Proxy:
    """Stands for the caller's object. Its methods return or raise as that object's do.

    They raise `Cancelled` once the caller no longer answers.
    """

    def __init__(self, ask: Callable[[Message], Reply]) -> None:
        self._ask = ask

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._call, method)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        value, error = self._ask(Message(method, args, kwargs))
        if error is not None:
            raise error
        return value


class Mailbox:
    """The worker's end, for one call. All but `ask` belongs to the actor's event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._messages: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._replies: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._turn = asyncio.Lock()
        self._is_closed = False

    def ask(self, message: bytes) -> bytes:
        """Wait for the reply. The call's threads take turns."""
        reply = asyncio.run_coroutine_threadsafe(self._ask(message), self._loop).result()
        if reply is None:
            raise Cancelled
        return reply

    async def _ask(self, message: bytes) -> bytes | None:
        async with self._turn:
            if self._is_closed:
                return None
            self._messages.put_nowait(message)
            return await self._replies.get()

    async def exchange(self, reply: bytes | None) -> bytes | None:
        """Take the reply to the last message, and give the next, or None if there are no more."""
        if reply is not None:
            self._replies.put_nowait(reply)
        return await self._messages.get()

    def close(self) -> None:
        self._is_closed = True
        self._messages.put_nowait(None)
        self._replies.put_nowait(None)


class Server:
    """The caller's end, for one call. `exchange` starts `Mailbox.exchange` on the worker."""

    def __init__(self, exchange: Callable[[bytes | None], Any]) -> None:
        self._exchange = exchange
        self._lock = threading.Lock()
        self._request: Any = None
        self._is_closed = False

    def serve(self, answer: Callable[[bytes], bytes], result: Future[bytes | None]) -> bytes | None:
        """Answer every message, and then give the call's `result`."""
        reply = None
        while True:
            with self._lock:  # Used after its connection has closed, Ray would start a cluster.
                if self._is_closed:
                    return None
                self._request = self._exchange(reply)
                arriving = self._request.future()
            message = arriving.result()
            if self._is_closed:
                return None
            if message is None:
                return result.result()
            reply = answer(message)

    def close(self) -> None:
        """Answer no more messages. One that is being answered is not interrupted."""
        with self._lock:
            self._is_closed = True
            if self._request is not None:
                ray.cancel(self._request)
