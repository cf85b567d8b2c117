"""One writing process. The operating system holds the lock, so it dies with its holder."""

import errno
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from jaxplan.core.errors import StoreError


@dataclass
class _Hold:
    descriptor: int
    users: int = 0


_holds: dict[tuple[int, Path], _Hold] = {}
_guard = threading.Lock()


@contextmanager
def writer_lock(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. All who ask for it in one process share it."""
    key = os.getpid(), folder.resolve()
    with _guard:
        if key not in _holds:
            _holds[key] = _Hold(_acquire(folder / "writer.lock"))
        hold = _holds[key]
        hold.users += 1
    try:
        yield
    finally:
        with _guard:
            hold.users -= 1
            if not hold.users:
                os.close(_holds.pop(key).descriptor)


def _acquire(path: Path) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            raise StoreError(
                f"cannot lock the store {path.parent}: {error.strerror}.",
                "Use a file system with locks (on Lustre, one mounted with -o flock).",
            ) from error
        holder = ""
        with suppress(OSError):
            holder = path.read_text(errors="replace")[:200]
        raise StoreError(
            f"the store {path.parent} is being written by {holder or 'another process'}.",
            "A store has one writer. Wait for that process to end, or use another folder.",
        ) from None
    with suppress(OSError):  # Only a courtesy to whoever is refused.
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"another process ({os.getpid()} on {socket.gethostname()})".encode())
    return descriptor
