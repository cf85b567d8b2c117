"""Turning Ctrl-C and SIGTERM into an orderly stop."""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxplan.core.threads import cancelling


@contextmanager
def handlers_restored() -> Iterator[dict[signal.Signals, Any]]:
    """Give the handlers of Ctrl-C and SIGTERM that this thread may change, and put them back."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    before = {number: old for number, old in before.items() if is_main and old is not None}
    try:
        yield before
    finally:
        for number, old in before.items():
            signal.signal(number, old)


class Interrupts:
    """The first signal cancels `scope`, and leaves work in flight time to be recorded.

    When that time is up, or on a second signal, the main thread gets a `KeyboardInterrupt`.
    With no scope, it gets one at the first signal.
    """

    def __init__(self, scope: cancelling.CancelScope | None = None) -> None:
        self.received: int = signal.SIGINT
        """The latest signal."""
        self._scope = scope
        self._timer: threading.Timer | None = None
        self._is_overdue = False
        self.is_over = False
        """Set it to have signals ignored, while the run puts its store in order."""
        self._sheltered: set[int] = set()

    @contextmanager
    def handled(self) -> Iterator[None]:
        with handlers_restored() as before:
            try:
                for number, handler in before.items():
                    if handler != signal.SIG_IGN:
                        signal.signal(number, self._handle)
                yield
            finally:
                self.is_over = True
                if self._timer is not None:
                    self._timer.cancel()
                    self._timer.join()

    @contextmanager
    def sheltered(self) -> Iterator[None]:
        """For a segment: it cannot be cut short, so interrupting would only lose its result."""
        self._sheltered.add(threading.get_ident())
        try:
            yield
        finally:
            self._sheltered.discard(threading.get_ident())

    def _handle(self, number: int, frame: Any) -> None:
        is_timer, self._is_overdue = self._is_overdue, False
        if self.is_over or (is_timer and threading.get_ident() in self._sheltered):
            return
        self.received = number
        if self._scope is None or self._timer is not None:
            raise KeyboardInterrupt
        self._scope.cancel()
        # A little after the deadline, at which a main thread that only waits stops by itself.
        self._timer = threading.Timer(1.1 * cancelling.DRAIN_SECONDS, self._insist, (number,))
        self._timer.start()

    def _insist(self, number: signal.Signals) -> None:
        self._is_overdue = True
        if hasattr(signal, "pthread_kill"):  # Only a real signal ends a blocking call.
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        else:
            _thread.interrupt_main(number)
