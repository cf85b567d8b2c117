"""One writing process.

The operating system's lock dies with its holder, but under NFS's `nolock` or Lustre's `localflock`
each machine has its own. So the writer also holds a lease: a file that it touches every second.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from jaxplan.core.errors import StoreError

LEASE_SECONDS = 10.0
"""How long another machine's lease has to lie untouched before its holder counts as dead."""
_TOUCHES_IN_A_LEASE = 10
_LEASES_TO_WAIT = 1.2
"""A contender waits a little longer than a lease, so that it sees a dead holder's lapse."""
_CLOCK_SECONDS = 120.0
"""How far apart two machines' clocks, or their views of a file's time, may be."""
_MARKER = "writer.lease"


class WriterLock:
    """The operating system's lock and the lease, both of which making it takes."""

    def __init__(self, folder: Path) -> None:
        import filelock  # Readers, and programs with no store, do not pay for the import.

        self._folder, self._marker = folder, folder / _MARKER
        self.users = 0
        # filelock closes both in a forked child, which would otherwise hold them while it lives.
        lock = filelock.FileLock(folder / "writer.lock", thread_local=False, fallback_to_soft=False)
        self._lease = filelock.SoftFileLease(
            self._marker,
            lease_duration=LEASE_SECONDS,
            heartbeat_interval=LEASE_SECONDS / _TOUCHES_IN_A_LEASE,
            thread_local=False,
        )
        with ExitStack() as stack:
            try:
                stack.enter_context(lock.acquire(blocking=False))
                self._take_lease()
            except filelock.Timeout:
                owner = self._lease.owner
                who = f" ({owner.pid} on {_host(owner)})" if owner else ""
                raise StoreError(
                    f"the store {folder} is being written by another process{who}.",
                    "A store has one writer. Wait for that process to end, or use another folder.",
                ) from None
            except OSError as error:
                if error.filename or lock.is_locked:  # A fault of the disk, not of its locks.
                    raise
                raise StoreError(
                    f"cannot lock the store {folder}: {error.strerror}.",
                    "Use a file system with locks (on Lustre, one mounted with -o flock).",
                ) from error
            stack.callback(self._lease.release)
            self.close = stack.pop_all().close

    def _take_lease(self) -> None:
        lease, touched = self._lease, self._touched()
        owner = lease.owner
        if owner and _host(owner) == socket.gethostname():
            lease.force_break()  # On one machine, the operating system's lock has decided.
        try:
            lease.acquire(
                timeout=_LEASES_TO_WAIT * LEASE_SECONDS,
                cancel_check=lambda: self._touched() not in (touched, None),
            )
        except TimeoutError:
            if lease.owner or self._touched() != touched:
                raise
            lease.force_break()  # A crash has left it empty, and filelock never expires that.
            lease.acquire(blocking=False)

    def _touched(self) -> int | None:
        try:
            with self._marker.open("rb") as file:  # Opening it makes NFS ask the server.
                return os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            return None

    def check(self) -> None:
        """Raise if the lease has been lost, as it is by a process that was paused for too long."""
        if (loss := self._lease.compromise) and loss.reason != "refresh-failed":
            raise StoreError(
                f"this process is no longer the writer of the store {self._folder}: its lease was "
                "taken over or deleted.",
                "Wait for any other writer to end, and run again to resume.",
            )


def is_written_elsewhere(folder: Path) -> bool:
    """Whether another machine has touched the lease lately."""
    try:
        age = time.time() - (folder / _MARKER).stat().st_mtime
    except FileNotFoundError:
        return False
    import filelock

    owner = filelock.SoftFileLease(folder / _MARKER).owner
    return age < _CLOCK_SECONDS and owner is not None and _host(owner) != socket.gethostname()


def is_leased(folder: Path) -> bool:
    """Whether the folder has a writer, or had one that was killed."""
    return (folder / _MARKER).exists()


def _host(owner: Any) -> str:
    """filelock follows the name with "?" and a container's process namespace."""
    return owner.hostname.partition("?")[0]


_locks: dict[tuple[int, Path], WriterLock] = {}
_guard = threading.Lock()


@contextmanager
def writer_lock(folder: Path) -> Iterator[WriterLock]:
    """Hold the folder's lock. All who ask for it in one process share it."""
    key = os.getpid(), folder.resolve()
    with _guard:
        if key not in _locks:
            _locks[key] = WriterLock(folder)
        lock = _locks[key]
        lock.users += 1
    try:
        yield lock
    finally:
        with _guard:
            lock.users -= 1
            if not lock.users:
                _locks.pop(key).close()
