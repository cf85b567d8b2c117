"""Telling a run, or a part of it, to stop."""

import math
import threading
import time
from collections.abc import Iterable
from concurrent import futures
from typing import Any

DRAIN_SECONDS = 3.0
"""How long work that has been told to stop is waited for. A thread cannot be killed."""


POLL_SECONDS = 0.02


class Cancelled(BaseException):
    """The run, or this part of it, has been told to stop."""


class Suspended(BaseException):
    """This part of the run waits for answers to the questions in `args`."""


class CancelScope:
    """A part of a run that can be told to stop, with all the parts inside it."""

    def __init__(
        self, parent: "CancelScope | None" = None, trigger: threading.Event | None = None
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
            futures.wait([future], min(left, POLL_SECONDS))
        return future.done()

    def drain(self, work: Iterable[futures.Future[Any]]) -> None:
        """Wait for `work` to end, or for the deadline."""
        for future in work:
            while not future.done() and time.monotonic() < self.deadline:
                futures.wait([future], POLL_SECONDS)


def raise_gravest(errors: Iterable[BaseException | None]) -> None:
    """Raise the first real error, or else a cancellation, or else all the questions."""
    found = [error for error in errors if error is not None]
    found.sort(key=lambda error: (isinstance(error, Suspended), isinstance(error, Cancelled)))
    if found and isinstance(found[0], Suspended):
        raise Suspended(*(question for error in found for question in error.args))
    if found:
        raise found[0]
