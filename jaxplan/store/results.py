"""The tables of sweeps. An outcome is kept once, by content; each run lists the trials it asked.

SQLite has no checksums. A blob has its own, and two tables hold those of the columns beside the
blobs. Stores that were written before those tables are read without them.
"""

import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from jaxplan.store.database import Store
from jaxplan.store.files.disk import CHECKSUM_DIGITS
from jaxplan.store.files.failures import damaged

_TABLES = (
    "sweeps (number INTEGER PRIMARY KEY, started TEXT NOT NULL, settings BLOB NOT NULL)",
    "sweep_trials (sweep INTEGER, position INTEGER, trial TEXT NOT NULL, params BLOB NOT NULL,"
    " seed TEXT NOT NULL, PRIMARY KEY (sweep, position)) WITHOUT ROWID",
    "outcomes (trial TEXT PRIMARY KEY, status TEXT NOT NULL, outputs BLOB NOT NULL,"
    " notes BLOB NOT NULL)",
    "sweep_checksums (sweep INTEGER PRIMARY KEY, checksum INTEGER NOT NULL)",
    "outcome_checksums (trial TEXT PRIMARY KEY, checksum INTEGER NOT NULL) WITHOUT ROWID",
)
_STATUSES = "completed", "failed", "pruned", "suspended"
_IDS_IN_A_QUERY = 900
"""Before version 3.32, SQLite takes at most 999 parameters."""
_ADD_TO_CHECKSUM = "UPDATE sweep_checksums SET checksum = checksum + ? WHERE sweep = ?"


class Outcome(NamedTuple):
    """How one trial ended, as it is stored."""

    trial: str
    status: str
    outputs: bytes
    notes: bytes
    """An encoded dict: `run`, `error`, `capped`, `rows`, `pending`, `pruned`, and others."""


class Row(NamedTuple):
    """A finished trial, with its parameters still encoded."""

    params: bytes
    seed: int
    outcome: Outcome
    sweep: int
    """The number of the latest run that asked for the trial."""


class Sweep(NamedTuple):
    """One run of a config on this store."""

    number: int
    started: str
    settings: dict[str, Any]


def start_sweep(store: Store, settings: Any, trials: Iterable[tuple[str, Any, int]]) -> int:
    """Record a run's settings and its first trials. Gives the run's number."""
    store.create(*_TABLES)
    with store.transaction() as connection:
        [(number,)] = store.query("SELECT coalesce(max(number), 0) + 1 FROM sweeps")
        started = datetime.now(UTC).isoformat(timespec="seconds")
        row = number, started, store.codec.encode(settings)
        connection.execute("INSERT INTO sweeps VALUES (?, ?, ?)", row)
        add_trials(store, number, trials)
    return number


def add_trials(store: Store, sweep: int, trials: Iterable[tuple[str, Any, int]]) -> None:
    """Add to a run each trial's id, parameters and seed."""
    store.create(*_TABLES)
    with store.transaction() as connection:
        [(first,)] = store.query("SELECT count(*) FROM sweep_trials WHERE sweep = ?", (sweep,))
        rows = [
            (sweep, position, trial, store.codec.encode(params), str(seed))
            for position, (trial, params, seed) in enumerate(trials, first)
        ]
        connection.executemany("INSERT INTO sweep_trials VALUES (?, ?, ?, ?, ?)", rows)
        total = sum(_checksum(trial, seed, params) for _, _, trial, params, seed in rows)
        if first:
            connection.execute(_ADD_TO_CHECKSUM, (total, sweep))
        else:
            connection.execute("REPLACE INTO sweep_checksums VALUES (?, ?)", (sweep, total))


def save_outcomes(store: Store, outcomes: Iterable[Outcome]) -> None:
    outcomes = list(outcomes)
    checksums = [(outcome.trial, _checksum(*outcome)) for outcome in outcomes]
    store.create(*_TABLES)
    with store.transaction() as connection:
        connection.executemany("REPLACE INTO outcomes VALUES (?, ?, ?, ?)", outcomes)
        connection.executemany("REPLACE INTO outcome_checksums VALUES (?, ?)", checksums)


def set_aside(store: Store, trials: Sequence[str]) -> None:
    """Keep the outcomes of trials that are about to run again, for the runs that have had them.

    Each goes under its id, `~`, and the number of the latest run.
    """
    with store.transaction() as connection:
        [(latest,)] = store.query("SELECT max(number) FROM sweeps")
        renamed = {
            x.trial: x._replace(trial=f"{x.trial}~{latest}") for x in find_outcomes(store, trials)
        }
        save_outcomes(store, renamed.values())
        for sweep, position, trial, params, seed in store.query("SELECT * FROM sweep_trials"):
            if kept := renamed.get(trial):
                change = _checksum(kept.trial, seed, params) - _checksum(trial, seed, params)
                rename = "UPDATE sweep_trials SET trial = ? WHERE sweep = ? AND position = ?"
                connection.execute(rename, (kept.trial, sweep, position))
                connection.execute(_ADD_TO_CHECKSUM, (change, sweep))


def is_set_aside(trial: str) -> bool:
    return "~" in trial


def find_outcomes(store: Store, trials: Sequence[str]) -> Iterator[Outcome]:
    """The outcomes of those of `trials` that have one. A damaged one counts as none."""
    if not store.has_table("outcomes"):
        return
    tables = f"outcomes LEFT JOIN {_outcome_checksums(store)} USING (trial)"
    for start in range(0, len(trials), _IDS_IN_A_QUERY):
        ids = trials[start : start + _IDS_IN_A_QUERY]
        select = f"SELECT * FROM {tables} WHERE trial IN ({','.join('?' * len(ids))})"
        for *columns, checksum in store.query(select, ids):
            if _is_intact(outcome := Outcome(*columns), checksum):
                yield outcome


def find_sweep(store: Store, number: int | None = None) -> Sweep | None:
    """The run of this number, or else the latest."""
    if not store.has_table("sweeps"):
        return None
    select = "SELECT * FROM sweeps WHERE number = coalesce(?, (SELECT max(number) FROM sweeps))"
    for found, started, settings in store.query(select, (number,)):
        return Sweep(found, started, store.codec.decode(settings))
    return None


def finished_rows(store: Store, sweep: int | None) -> list[Row]:
    """The trials that have an outcome, in the order asked: by one run, or first by any.

    Raises:
        StoreError: if a row has changed or vanished since it was written.
    """
    span = (0, sys.maxsize) if sweep is None else (sweep, sweep)
    with store.transaction(write=False):
        rows = store.query(
            "SELECT sweep, params, seed, trial, status, outputs, notes, checksum FROM sweep_trials"
            f" LEFT JOIN outcomes USING (trial) LEFT JOIN {_outcome_checksums(store)} USING (trial)"
            " WHERE sweep BETWEEN ? AND ? ORDER BY sweep, position",
            span,
        )
        has_totals = store.has_table("sweep_checksums")
        totals = dict(store.query("SELECT * FROM sweep_checksums")) if has_totals else {}
        numbers = {number for (number,) in store.query("SELECT number FROM sweeps")}
    sums: Counter[int] = Counter()
    for number, params, seed, trial, *_ in rows:
        sums[number] += _checksum(trial, seed, params)
    for number, total in totals.items():
        if sweep in (None, number) and sums[number] != total:
            raise damaged(store.folder, f"the trials of run {number} do not match their checksum")
    if not rows or (totals and max(totals) not in numbers):
        raise damaged(store.folder, "its latest run is lost")

    first: dict[str, int] = {}
    latest = {row[3]: row[0] for row in rows}
    finished = []
    for number, params, seed, trial, status, outputs, notes, checksum in rows:
        if status is checksum is None or first.setdefault(trial, number) != number:
            continue
        if not _is_intact(outcome := Outcome(trial, status, outputs, notes), checksum):
            raise damaged(store.folder, f"the outcome of trial {trial} does not match its checksum")
        finished.append(Row(params, int(seed), outcome, latest[trial]))
    return finished


def _outcome_checksums(store: Store) -> str:
    """The table's name, or an empty one in its place."""
    empty = "(SELECT NULL AS trial, NULL AS checksum WHERE 0)"
    return "outcome_checksums" if store.has_table("outcome_checksums") else empty


def _is_intact(outcome: Outcome, checksum: int | None) -> bool:
    return outcome.status in _STATUSES and checksum in (None, _checksum(*outcome))


def _checksum(*columns: Any) -> int:
    """A blob counts by its own checksum, which is how it starts. Damage may change any type."""
    parts = [x[:CHECKSUM_DIGITS] if type(x) is bytes else ascii(x).encode() for x in columns]
    return zlib.crc32(b" ".join(parts))
