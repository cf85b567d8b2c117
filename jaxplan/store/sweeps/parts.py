"""Reading a store that another process may be writing, even from a machine with its own locks."""

import os
import shutil
import sqlite3
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from jaxplan.core.errors import StoreError
from jaxplan.store.database import BUSY_SECONDS, FILE, Store
from jaxplan.store.files.failures import reporting
from jaxplan.store.files.lock import is_leased
from jaxplan.store.values.codec import Codec

T = TypeVar("T")
SHARDS = "shards"
_PAUSES = 0, 0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0
"""Seconds between attempts to read a store whose writer may be in the middle of a commit."""
_JOURNAL = f"{FILE}-journal"


def shard_folders(folder: Path) -> list[Path]:
    """Those that are still being made count too. One that is being removed has a hidden name."""
    with reporting(folder):
        try:
            names = os.listdir(folder / SHARDS)
        except (FileNotFoundError, NotADirectoryError):
            return []
    return [folder / SHARDS / name for name in sorted(names) if "-of-" in name and name[0] != "."]


def remove_part(folder: Path) -> None:
    """Readers see all of the part or none of it."""
    with suppress(OSError):
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}")))


class ReadOnlyStore(Store):
    """Another writer's store. It is never written to, and is open only during a transaction.

    One that is not there yet, or not any more, is empty.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.codec = folder, Codec(folder)
        self._mutex, self._tables, self._lock = threading.RLock(), set(), None
        self._resources = ExitStack()
        self._is_open = False
        self._copy: tuple[object, Path] | None = None
        """The state of an unfinished commit's journal, and a copy that was made in that state."""

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[sqlite3.Connection]:
        with self._mutex, reporting(self.folder):
            if self._is_open:
                yield self._connection
                return
            with closing(self._connect()) as self._connection:
                self._is_open = True
                try:
                    self._check_format(write=False)
                    yield self._connection
                finally:
                    self._is_open = False

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self._mutex:
            if self._is_open:
                return super().query(sql, parameters)
            try:
                return self.read(lambda store: store.query(sql, parameters))
            except StoreError:
                if self.folder.exists():
                    raise
                return []

    def create(self, *tables: str) -> None:
        """Do nothing: a reader has to ask `has_table`."""

    def read(self, reader: Callable[[Store], T]) -> T:
        """Where locks are local, a commit can tear what is read. Then `reader` is called again."""
        for pause in _PAUSES:
            before = _state(self.folder / FILE)
            try:
                result = super().read(reader)
            except StoreError:
                if _state(self.folder / FILE) == before and not is_leased(self.folder):
                    raise
            else:
                # A busy writer may commit during every attempt. Checksums then have to do.
                if _state(self.folder / FILE) == before or pause:
                    return result
            time.sleep(pause)
        return super().read(reader)

    def _connect(self) -> sqlite3.Connection:
        if not (file := self.folder / FILE).is_file():
            return _begin(":memory:")
        try:
            return _begin(f"{file.as_uri()}?mode=ro")
        except sqlite3.Error as error:
            if error.sqlite_errorname != "SQLITE_READONLY_ROLLBACK" or not self._copy_commit():
                raise
        assert self._copy is not None
        return _begin(self._copy[1].as_uri())

    def _copy_commit(self) -> bool:
        """Copy the file and its journal, so that SQLite can roll the commit back in the copy.

        The writer was killed, or else it is on a machine whose locks this one cannot see. Only a
        clock could tell which. False if the commit went on meanwhile.
        """
        if (state := _state(self.folder / _JOURNAL)) is None:
            return False
        if self._copy and self._copy[0] == state and self._copy[1].exists():
            return True
        copy = Path(tempfile.mkdtemp(prefix="jaxplan-"))
        self._resources.callback(weakref.finalize(self, shutil.rmtree, copy, ignore_errors=True))
        journal = (self.folder / _JOURNAL).read_bytes()
        shutil.copyfile(self.folder / FILE, copy / FILE)
        if (self.folder / _JOURNAL).read_bytes() != journal:
            return False
        (copy / _JOURNAL).write_bytes(journal)
        self._copy = state, copy / FILE
        return True


def _begin(uri: str) -> sqlite3.Connection:
    """A connection that holds SQLite's lock for reading."""
    connection = sqlite3.connect(
        uri, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )
    try:
        connection.execute("PRAGMA query_only = ON")
        connection.execute("BEGIN")
        connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
    except BaseException:
        connection.close()
        raise
    return connection


def version_of(part: Store) -> object:
    """Something that changes when the part does, and is quicker to get than any query."""
    return _state(part.folder / FILE), is_leased(part.folder)


def _state(file: Path) -> object:
    """Without opening it: closing a descriptor would drop this process's locks on the file."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
