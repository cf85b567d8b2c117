"""Putting files and their names on disk, so that they survive a power cut, and checksums."""

import errno
import os
import sys
import zlib
from contextlib import suppress
from pathlib import Path

CHECKSUM_DIGITS = 8
_UNSUPPORTED = errno.EINVAL, errno.ENOTSUP, errno.ENOTTY, errno.ENOSYS, errno.EBADF


def sync_file(descriptor: int) -> None:
    """Put a file's data on disk, with as much of its metadata as it takes to read them."""
    if not _flushed_drive(descriptor):
        getattr(os, "fdatasync", os.fsync)(descriptor)


def sync_folder(folder: Path) -> None:
    """Put the folder's names on disk, where the file system can.

    Some, such as CIFS and many FUSE mounts, cannot sync a folder. SQLite goes on there too.
    """
    if os.name != "posix":
        return
    # A folder above the store may be one that can be written to but not listed.
    with suppress(PermissionError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            if not _flushed_drive(descriptor):
                os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def _flushed_drive(descriptor: int) -> bool:
    """On macOS, `fsync` leaves the data in the drive's cache, and `F_FULLFSYNC` does not."""
    if sys.platform == "win32":
        return False
    import fcntl

    if (command := getattr(fcntl, "F_FULLFSYNC", None)) is None:
        return False
    try:
        fcntl.fcntl(descriptor, command)
    except OSError as error:
        if error.errno in _UNSUPPORTED:  # As on a network share, where `fsync` is all there is.
            return False
        raise
    return True


def with_checksum(data: bytes) -> bytes:
    """`data` after its CRC-32, in `CHECKSUM_DIGITS` hex digits: the form of every blob and line."""
    return b"%08x%b" % (zlib.crc32(data), data)


def without_checksum(checked: bytes) -> bytes | None:
    """What `with_checksum` was given, or None if that is empty or does not match."""
    checksum, data = checked[:CHECKSUM_DIGITS], checked[CHECKSUM_DIGITS:]
    return data if data and checksum == b"%08x" % zlib.crc32(data) else None
