"""The store's SQLite file: opening it, its format version, and transactions."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

from jaxplan.core.errors import StoreError
from jaxplan.store.files.disk import make_folder
from jaxplan.store.files.failures import reporting
from jaxplan.store.files.lock import WriterLock, is_written_elsewhere, writer_lock
from jaxplan.store.values.codec import Codec

T = TypeVar("T")
FORMAT = 2
"""The newest format. A store has format 1 until it gets something that a reader of that format
would miss: trials as columns or blocks, or a place among the shards of a sweep."""
FILE = "store.sqlite"
_APPLICATION = int.from_bytes(b"jxpl")
BUSY_SECONDS = 120
"""Seconds that a reader waits for a commit, or a commit for readers."""


def no_store(folder: Path) -> StoreError:
    return StoreError(
        f"there is no store in {folder}: it has no {FILE}.", "Give the folder that a run wrote to."
    )


class Store:
    """An open store, which threads may share. Only `write=True` creates and locks one."""

    def __init__(self, folder: str | os.PathLike[str], write: bool = False) -> None:
        self.folder = Path(folder).absolute()
        self.codec = Codec(self.folder)
        self._mutex = threading.RLock()
        self._tables: set[str] = set()
        self._lock: WriterLock | None = None
        with reporting(self.folder), ExitStack() as stack:
            if write:
                make_folder(self.folder)
                self._lock = stack.enter_context(writer_lock(self.folder))
            elif not (self.folder / FILE).is_file():
                raise no_store(self.folder)
            # A reader opens it for writing too if it may, to roll back a killed writer's commit.
            # Where locks are local, it would take another machine's commit in progress for one.
            file, only_reads = self.folder / FILE, not write and is_written_elsewhere(self.folder)
            self._connection = sqlite3.connect(
                f"{file.as_uri()}?mode=ro" if only_reads else file,
                timeout=BUSY_SECONDS,
                isolation_level=None,
                check_same_thread=False,
                uri=only_reads,
            )
            stack.callback(self._connection.close)
            # The journal stays SQLite's default. A write-ahead log needs shared memory, which a
            # network file system does not give.
            self._connection.execute("PRAGMA synchronous = EXTRA")
            self._connection.execute("PRAGMA fullfsync = ON")  # Only macOS heeds it.
            self._connection.execute(f"PRAGMA query_only = {not write}")
            self._check_format(write)
            self._resources = stack.pop_all()

    def _check_format(self, write: bool) -> None:
        [(application, version, tables)] = self.query(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        if not (application or version or tables):
            if write:
                with self.transaction() as connection:
                    connection.execute(f"PRAGMA application_id = {_APPLICATION}")
                    connection.execute("PRAGMA user_version = 1")
        elif application != _APPLICATION:
            raise StoreError(f"{self.folder / FILE} is not a jaxplan store.", "Use another folder.")
        elif version > FORMAT:
            raise StoreError(
                f"the store {self.folder} has format version {version}, but this jaxplan reads "
                f"format version {FORMAT}.",
                "Upgrade jaxplan, or use another folder.",
            )

    def raise_format(self) -> None:
        """Make a reader of format 1 refuse the store."""
        if self.query("PRAGMA user_version") != [(FORMAT,)]:
            with self.transaction() as connection:
                connection.execute(f"PRAGMA user_version = {FORMAT}")

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[sqlite3.Connection]:
        """All of the block's writes, durably, or none. One inside another joins it.

        The block's queries see the store as it is at one moment. Without `write`, that is all.
        """
        with self._mutex, reporting(self.folder):
            connection = self._connection
            if connection.in_transaction:
                yield connection
                return
            if write:
                self.check_lock()
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with connection:
                yield connection

    def check_lock(self) -> None:
        """Raise if another machine has taken over as the writer."""
        if self._lock:
            self._lock.check()

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Every row at once, because an open cursor would keep the writer waiting."""
        with self._mutex, reporting(self.folder):
            return self._connection.execute(sql, parameters).fetchall()

    def create(self, *tables: str) -> None:
        """Make those of `tables`, each a name and its columns, that are not there yet."""
        if not self._tables.issuperset(tables):
            with self.transaction() as connection:
                for table in tables:
                    connection.execute(f"CREATE TABLE IF NOT EXISTS {table}")
            self._tables.update(tables)

    def has_table(self, name: str) -> bool:
        return bool(self.query("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)))

    def rows(self, table: str) -> list[Any]:
        """All the rows of a table, or none if it has not been made."""
        return self.query(f"SELECT * FROM {table}") if self.has_table(table) else []

    def read(self, reader: Callable[["Store"], T]) -> T:
        """Call `reader` with the store as it is at one moment."""
        with self.transaction(write=False):
            return reader(self)

    def close(self) -> None:
        with self._mutex:
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
