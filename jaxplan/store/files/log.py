"""An append-only file of checksummed lines, and a count that shows when some have been lost.

A commit to SQLite without a write-ahead log syncs the disk three times or more. A line here
syncs it once, and needs nothing that a network file system lacks.
"""

import re
from contextlib import suppress
from io import FileIO
from pathlib import Path

from jaxplan.store.files.disk import (
    make_folder,
    sync_file,
    sync_folder,
    with_checksum,
    without_checksum,
)
from jaxplan.store.files.failures import damaged, reporting


class _File:
    """A file in the store `folder`, which is made by the first write and then stays open."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._path = folder, folder / name
        self._file: FileIO | None = None
        self.size = 0

    def _content(self) -> bytes:
        with reporting(self._folder):
            return self._path.read_bytes() if self._path.exists() else b""

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self.size = None, 0

    def delete(self) -> None:
        self.close()
        with reporting(self._folder):
            self._path.unlink(missing_ok=True)


class Log(_File):
    """Lines that are each on disk once they are appended. `size` is their bytes since opening."""

    def read(self) -> list[bytes]:
        """The lines that an earlier process left, without a last one that it did not finish."""
        # After a power cut, what was never synced may read as zeros. That can only be the last
        # line, so an intact one after the zeros means that they have replaced synced lines.
        written, _, rest = self._content().partition(b"\0\0")
        lines = [without_checksum(line) or b"" for line in written.split(b"\n")[:-1]]
        if not all(lines) or any(map(without_checksum, re.split(b"[\0\n]+", rest))):
            raise damaged(self._folder, f"a line of {self._path.name} does not match its checksum")
        return lines

    def append(self, line: bytes) -> None:
        """Put `line` on disk. Whatever was read has to be deleted first."""
        data = with_checksum(line) + b"\n"
        with reporting(self._folder):
            if self._file is None:
                make_folder(self._path.parent)
                self._file = FileIO(self._path, "a")
                sync_folder(self._path.parent)
            try:
                written = 0
                while written < len(data):
                    written += self._file.write(data[written:])
                sync_file(self._file.fileno())
            except BaseException:
                with suppress(OSError):  # Another line must not follow half of this one.
                    self._file.truncate(self.size)
                raise
        self.size += len(data)


class Count(_File):
    """A number that only grows, in a file of its own.

    It is never synced, so it costs little, and what is read back may be an earlier value or 0.
    """

    def read(self) -> int:
        return int(without_checksum(self._content()) or 0)

    def write(self, count: int) -> None:
        with reporting(self._folder):
            if self._file is None:
                self._path.parent.mkdir(exist_ok=True)
                self._file = FileIO(self._path, "w")
            self._file.seek(0)
            self._file.write(with_checksum(b"%020d" % count))
