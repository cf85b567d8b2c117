"""What the effects of one run gave, by their place in the plan."""

import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from jaxplan.core.errors import StoreError
from jaxplan.core.identity.hashes import short_name
from jaxplan.store.database import Store
from jaxplan.store.files.failures import damaged
from jaxplan.store.files.log import Count, Log

LOG_BYTES = 1 << 20
"""New entries go to a log, and from there to the table when it is this large or the run ends."""
_TABLES = (
    "runs (run TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID",
    "journal (run TEXT, key TEXT, request TEXT NOT NULL, value BLOB NOT NULL,"
    " PRIMARY KEY (run, key))",
)
_open: set[tuple[Path, str]] = set()
_opening = threading.Lock()


class Entry(NamedTuple):
    key: str
    request: str
    """What was asked, which a replay has to ask again. Like the key, it is one line with no tab."""
    value: bytes

    def line(self) -> bytes:
        return b"%b\t%b\t%b" % (self.key.encode(), self.request.encode(), self.value)


class Journal:
    """The entries of one run. Threads may share it.

    `identity` is what the run was started with, or None for a new run.
    """

    def __init__(self, store: Store, run: str, log: Log, count: Count) -> None:
        self.store, self.run, self._log, self._count = store, run, log, count
        self._lock = threading.Lock()
        self._is_closed, self._can_move = False, True
        self.identity: dict[str, str] | None
        store.create(*_TABLES)
        rows = store.query("SELECT key, request, value FROM journal WHERE run = ?", (run,))
        head = store.query("SELECT value FROM runs WHERE run = ?", (run,))
        owner, self.identity, total = store.codec.decode(head[0][0]) if head else (run, None, 0)
        # The head has a sum over the entries, so that a lost row shows as well as a changed one.
        is_typed = all(tuple(map(type, row)) == (str, str, bytes) for row in rows)
        self._entries = {row[0]: Entry(*row) for row in rows}
        if owner != run or not is_typed or total != _total(list(self._entries.values())):
            raise damaged(store.folder, f"the journal of run {run!r} does not match its checksum")
        self._total = total
        entries = (entry for line in log.read() for entry in _entries_in(line))
        self._logged = [entry for entry in entries if entry.key not in self._entries]
        self._entries |= {entry.key: entry for entry in self._logged}
        self._recorded = len(self._entries)
        if (lost := count.read() - self._recorded) > 0:
            raise damaged(store.folder, f"the log of run {run!r} has lost {lost} entries or more")
        self._move_to_table()

    def identify(self, identity: dict[str, str]) -> None:
        if identity != self.identity:
            self.identity = identity
            self._commit([])

    def get(self, key: str) -> Entry | None:
        """What an earlier call of this run recorded."""
        return self._entries.get(key)

    def entries(self) -> list[Entry]:
        """All that earlier calls of this run recorded."""
        return list(self._entries.values())

    def record(self, entries: Sequence[Entry]) -> None:
        """The entries are on disk when this returns, unless the run has ended without them."""
        with self._lock:
            if entries and not self._is_closed:
                self.store.check_lock()
                if self._logged:  # A line that another follows was not torn by a crash.
                    self._count.write(self._recorded)
                self._log.append(b"\t".join(entry.line() for entry in entries))
                self._recorded += len(entries)
                self._logged += entries
                if self._log.size >= LOG_BYTES:
                    self._move_to_table()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._move_to_table()

    def _move_to_table(self) -> None:
        """Move the log into the table. After one failure or interruption, the next opening does."""
        if self._can_move:
            self._can_move = False
            if self._logged:
                self._commit(self._logged)
            self._log.delete()
            self._count.delete()
            self._logged, self._can_move = [], True

    def _commit(self, entries: list[Entry]) -> None:
        self._total += _total(entries)
        head = self.store.codec.encode([self.run, self.identity, self._total])
        with self.store.transaction() as connection:
            connection.execute("INSERT OR REPLACE INTO runs VALUES (?, ?)", (self.run, head))
            rows = ((self.run, *entry) for entry in entries)
            connection.executemany("INSERT INTO journal VALUES (?, ?, ?, ?)", rows)


def _entries_in(line: bytes) -> Iterator[Entry]:
    fields = line.split(b"\t")
    for key, request, value in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        yield Entry(key.decode(), request.decode(), value)


def _total(entries: list[Entry]) -> int:
    return sum(1 + zlib.crc32(entry.line()) for entry in entries)


@contextmanager
def open_journal(store: Store, run: str) -> Iterator[Journal]:
    key = store.folder.resolve(), run
    with _opening:
        if key in _open:
            raise StoreError(
                f"run {run!r} in the store {store.folder} is already running in this process.",
                "Wait for it to end, or use another run_id.",
            )
        _open.add(key)
    try:
        with (
            closing(Log(store.folder, f"logs/{short_name(run)}.log")) as log,
            closing(Count(store.folder, f"counts/{short_name(run)}")) as count,
            closing(Journal(store, run, log, count)) as journal,
        ):
            yield journal
    finally:
        _open.remove(key)
