"""An append-only file of checksummed lines.

A commit to SQLite without a write-ahead log syncs the disk three times or more. A line here
syncs it once, and needs nothing that a network file system lacks.
"""

import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from jaxplan.store.arrays import make_folder, sync_folder
from jaxplan.store.failures import damaged, reporting

_sync = getattr(os, "fdatasync", os.fsync)


class Log:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._path = folder, folder / name
        self._file: FileIO | None = None
        self.size = 0

    def read(self) -> list[bytes]:
        """The lines that an earlier process left, up to one that it did not finish writing."""
        with reporting(self._folder):
            data = self._path.read_bytes() if self._path.exists() else b""
        # After a power cut, what was never synced may read as zeros.
        lines = data.partition(b"\0\0")[0].split(b"\n")[:-1]
        if any(line[:8] != b"%08x" % zlib.crc32(line[8:]) for line in lines):
            raise damaged(self._folder, f"a line of {self._path.name} does not match its checksum")
        return [line[8:] for line in lines]

    def append(self, lines: Iterable[bytes]) -> None:
        """Put `lines` on disk. Whatever was read has to be deleted first."""
        data = b"".join(b"%08x%b\n" % (zlib.crc32(line), line) for line in lines)
        with reporting(self._folder):
            if self._file is None:
                make_folder(self._path.parent)
                self._file = FileIO(self._path, "a")
                sync_folder(self._path.parent)
            try:
                written = 0
                while written < len(data):
                    written += self._file.write(data[written:])
                _sync(self._file.fileno())
            except BaseException:
                with suppress(OSError):  # Another line must not follow half of this one.
                    self._file.truncate(self.size)
                raise
        self.size += len(data)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self.size = None, 0

    def delete(self) -> None:
        self.close()
        with reporting(self._folder):
            self._path.unlink(missing_ok=True)
