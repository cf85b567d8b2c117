"""Outcomes as rows. An outcome is kept once in a store, whichever runs ask for its trial.

SQLite has no checksums. A blob has its own, and two tables hold those of the columns beside the
blobs. Stores that were written before those tables are read without them.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxplan.store.database import Store
from jaxplan.store.files.disk import CHECKSUM_DIGITS
from jaxplan.store.sweeps.ids import as_text

TABLES = (
    "sweeps (number INTEGER PRIMARY KEY, started TEXT NOT NULL, settings BLOB NOT NULL)",
    "sweep_trials (sweep INTEGER, position INTEGER, trial TEXT NOT NULL, params BLOB NOT NULL,"
    " seed TEXT NOT NULL, PRIMARY KEY (sweep, position)) WITHOUT ROWID",
    "outcomes (trial TEXT PRIMARY KEY, status TEXT NOT NULL, outputs BLOB NOT NULL,"
    " notes BLOB NOT NULL)",
    "sweep_checksums (sweep INTEGER PRIMARY KEY, checksum INTEGER NOT NULL)",
    "outcome_checksums (trial TEXT PRIMARY KEY, checksum INTEGER NOT NULL) WITHOUT ROWID",
)
STATUSES = "completed", "failed", "pruned", "suspended"
ADD_TO_CHECKSUM = "UPDATE sweep_checksums SET checksum = checksum + ? WHERE sweep = ?"
_IDS_IN_A_QUERY = 900
"""Before version 3.32, SQLite takes at most 999 parameters."""


class Outcome(NamedTuple):
    """How one trial ended, as it is stored."""

    trial: str
    status: str
    outputs: bytes
    notes: bytes
    """An encoded dict: `run`, `error`, `capped`, `rows`, `pending`, `pruned`, and others."""
    codec: Any = None
    """Once it has been read, the `Codec` of its store, which holds its large arrays."""


def save_rows(store: Store, outcomes: Iterable[Outcome]) -> None:
    rows = [outcome[:4] for outcome in outcomes]
    checksums = [(row[0], checksum(*row)) for row in rows]
    store.create(*TABLES)
    with store.transaction() as connection:
        connection.executemany("REPLACE INTO outcomes VALUES (?, ?, ?, ?)", rows)
        connection.executemany("REPLACE INTO outcome_checksums VALUES (?, ?)", checksums)


def load_rows(store: Store, ids: np.ndarray | None) -> tuple[list[Outcome], list[str]]:
    """The outcomes of `ids`, perhaps among others, and the ids whose rows are damaged or lost."""
    if not store.has_table("outcomes"):
        return [], []
    [(count,)] = store.query("SELECT coalesce(max(rowid), 0) FROM outcomes")
    wanted = None if ids is None or len(ids) >= count else as_text(ids)
    checksums = dict(_select(store, "outcome_checksums", wanted))
    outcomes, damaged = [], []
    for trial, status, outputs, notes in _select(store, "outcomes", wanted):
        own = checksum(trial, status, outputs, notes)
        if status in STATUSES and checksums.pop(trial, own) == own and type(trial) is str:
            outcomes.append(Outcome(trial, status, outputs, notes, store.codec))
        else:
            damaged.append(trial)
    return outcomes, list(map(str, [*damaged, *checksums]))


def _select(store: Store, table: str, ids: Sequence[str] | None) -> list[Any]:
    if ids is None or not store.has_table(table):
        return store.rows(table)
    ids, rows = list(dict.fromkeys(ids)), []
    for start in range(0, len(ids), _IDS_IN_A_QUERY):
        some = ids[start : start + _IDS_IN_A_QUERY]
        places = ",".join("?" * len(some))
        rows += store.query(f"SELECT * FROM {table} WHERE trial IN ({places})", some)
    return rows


def set_rows_aside(store: Store, ids: np.ndarray, run: int) -> None:
    """Keep the outcomes of trials that are about to run again, for the runs that have had them.

    Each goes under its id, `~`, and `run`, the number of the latest run.
    """
    wanted = set(as_text(ids))
    with store.transaction() as connection:
        outcomes = (outcome for outcome in load_rows(store, ids)[0] if outcome.trial in wanted)
        if not (renamed := {x.trial: x._replace(trial=f"{x.trial}~{run}") for x in outcomes}):
            return
        save_rows(store, renamed.values())
        for sweep, position, trial, params, seed in store.rows("sweep_trials"):
            if kept := renamed.get(trial):
                change = checksum(kept.trial, seed, params) - checksum(trial, seed, params)
                rename = "UPDATE sweep_trials SET trial = ? WHERE sweep = ? AND position = ?"
                connection.execute(rename, (kept.trial, sweep, position))
                connection.execute(ADD_TO_CHECKSUM, (change, sweep))


def checksum(*columns: Any) -> int:
    """A blob counts by its own checksum, which is how it starts. Damage may change any type."""
    parts = [x[:CHECKSUM_DIGITS] if type(x) is bytes else ascii(x).encode() for x in columns]
    return zlib.crc32(b" ".join(parts))
