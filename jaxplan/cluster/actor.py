"""A worker's process: it keeps the functions and files that it is sent, and calls the functions."""

import asyncio
import os
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jaxplan.cluster.files import FileCopy
from jaxplan.cluster.messages import Mailbox, Message, Proxy, Reply
from jaxplan.cluster.pickling import pack, unpack
from jaxplan.cluster.setup import Setup
from jaxplan.core.errors import ExecutionError
from jaxplan.core.lru import LRU
from jaxplan.core.settings import JaxSettings
from jaxplan.core.threads.cancelling import DRAIN_SECONDS
from jaxplan.core.threads.cores import GRACE_SECONDS, CorePool, limit_cores
from jaxplan.core.threads.waiting import start


class Host(NamedTuple):
    """What a worker offers to one call of a function."""

    cancel: threading.Event
    """It is set when the caller gives the call up."""
    cores: CorePool
    """For work that computes, of which only as much runs at once as the machine has slots."""
    files: FileCopy | None
    caller: Any
    """A `Proxy` for the object that the caller serves to this call, or None."""


class Terms(NamedTuple):
    """How one call is to be run."""

    settings: JaxSettings
    cpus: int
    """How many of the machine's CPUs the worker may use."""
    mailbox: int | None = None
    """A number for its `Mailbox`, if the caller serves it an object."""


Function = Callable[[Any, Host], Any]
"""What a worker keeps and calls. It may hold state between calls, which may overlap."""


class Kept:
    """A function, unpickled by the first call that needs it, in that call's precision."""

    def __init__(self, data: bytes, setup: Setup, files: FileCopy | None) -> None:
        self._data, self._setup, self.files = data, setup, files
        self._loading = threading.Lock()
        self._function: Function | None = None
        self._code: list[Any] = []

    def answer(self, argument: bytes, settings: JaxSettings, host: Host) -> bytes:
        """The pickle of what the function returns or raises."""
        try:
            with settings.entered():
                with self._loading:
                    if self._function is None:
                        self._setup.check()
                        (self._function, self._code), self._data = unpack(self._data), b""
                return self._pack(self._function(unpack(argument)[0], host))
        except BaseException as error:
            return self._pack_error(error)

    def ask(self, mailbox: Mailbox, message: Message) -> Reply:
        return unpack(mailbox.ask(self._pack(message)), self._code)[0]

    def _pack(self, value: Any) -> bytes:
        return pack(value, self._code, by_value=self.files is None)[0]

    def _pack_error(self, error: BaseException) -> bytes:
        """A traceback cannot travel, so it becomes a note. Nor can every cause."""
        origin = error.__cause__ or error
        note = "On the worker:\n" + "".join(traceback.format_exception(origin)).rstrip()
        origin.add_note(note)
        if isinstance(error, Exception):
            with suppress(Exception):
                return self._pack(error)
            with suppress(Exception):
                error.__cause__ = RuntimeError(note)
                return self._pack(error)
        return pack(ExecutionError(note))[0]


class Actor:
    """Its methods share one event loop, and each call has a thread.

    An argument named `after` is the result of an earlier method, which Ray therefore waits for.
    `files` is the name of one of the caller's `Files`.
    """

    def __init__(self, slots: int, capacity: int) -> None:
        self._cores = CorePool(slots)
        self._kept: LRU[int, Kept] = LRU(capacity)
        self._copies: dict[str, FileCopy] = defaultdict(FileCopy)
        self._mailboxes: dict[int, Mailbox] = defaultdict(Mailbox)
        self._wanted = 0

    async def ready(self) -> None:
        """Returns once the process has started."""

    async def write(self, files: str, path: Path, offset: int, block: bytes | None) -> None:
        self._copies[files].write(path, offset, block)

    async def remove(self, files: str) -> None:
        """Remove a copy of files, and the functions that came with it."""
        copy = self._copies[files]
        for number, kept in self._kept.items():
            if kept.files is copy:
                self._kept.discard(number)
        copy.close()

    async def keep(
        self, number: int, function: bytes, setup: Setup, files: str | None, *after: None
    ) -> None:
        self._kept.put(number, Kept(function, setup, self._copies[files] if files else None))

    async def exchange(self, mailbox: int, reply: bytes | None) -> bytes | None:
        """See `Mailbox.exchange`. It may come before its call, or after that has ended."""
        message = None
        try:
            message = await self._mailboxes[mailbox].exchange(reply)
            return message
        finally:
            if message is None:
                self._hang_up(mailbox)

    def _hang_up(self, mailbox: int | None) -> None:
        if mailbox in self._mailboxes:
            self._mailboxes.pop(mailbox).close()

    async def call(self, number: int, argument: bytes, terms: Terms, after: None) -> bytes | None:
        """The answer of the function with this number, or None if it is no longer kept."""
        mailbox = None if terms.mailbox is None else self._mailboxes[terms.mailbox]
        try:
            kept = self._kept.get(number)
            return await self._run(kept, argument, terms, mailbox) if kept else None
        finally:
            if mailbox:
                mailbox.close()

    async def _run(
        self, kept: Kept, argument: bytes, terms: Terms, mailbox: Mailbox | None
    ) -> bytes:
        limit_cores(terms.cpus)
        caller = Proxy(partial(kept.ask, mailbox)) if mailbox else None
        host = Host(threading.Event(), self._cores, kept.files, caller)
        running = asyncio.wrap_future(start(lambda: kept.answer(argument, terms.settings, host)))
        self._wanted += 1
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            host.cancel.set()
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self._hang_up, terms.mailbox)
            await asyncio.wait([running], timeout=DRAIN_SECONDS)
            self._exit_unless_done(running)
            raise
        finally:
            self._wanted -= 1

    def _exit_unless_done(self, abandoned: asyncio.Future[Any]) -> None:
        """Only ending the process stops XLA. That waits until no other call would be lost."""
        if not abandoned.done():
            if not self._wanted:
                os._exit(0)
            asyncio.get_running_loop().call_later(0.1, self._exit_unless_done, abandoned)
