"""The tables of sweeps. An outcome is kept once, by content; each run lists the trials it asked."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from jaxplan.store.database import Store

_TABLES = (
    "sweeps (number INTEGER PRIMARY KEY, started TEXT NOT NULL, settings BLOB NOT NULL)",
    "sweep_trials (sweep INTEGER, position INTEGER, trial TEXT NOT NULL, params BLOB NOT NULL,"
    " seed TEXT NOT NULL, PRIMARY KEY (sweep, position)) WITHOUT ROWID",
    "outcomes (trial TEXT PRIMARY KEY, status TEXT NOT NULL, outputs BLOB NOT NULL,"
    " notes BLOB NOT NULL)",
)


class Outcome(NamedTuple):
    trial: str
    status: str
    outputs: bytes
    notes: bytes
    """An encoded dict: `error`, `capped`, and whatever later versions add."""


class Row(NamedTuple):
    params: bytes
    seed: int
    outcome: Outcome


def start_sweep(store: Store, settings: Any, trials: Iterable[tuple[str, Any, int]]) -> int:
    """Record a run's settings and each trial's id, parameters and seed. Gives the run's number."""
    encode = store.codec.encode
    rows = [(trial, encode(params), str(seed)) for trial, params, seed in trials]
    with store.transaction() as connection:
        for table in _TABLES:
            connection.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        [(number,)] = store.query("SELECT coalesce(max(number), 0) + 1 FROM sweeps")
        started = datetime.now(UTC).isoformat(timespec="seconds")
        connection.execute(
            "INSERT INTO sweeps VALUES (?, ?, ?)", (number, started, encode(settings))
        )
        connection.executemany(
            "INSERT INTO sweep_trials VALUES (?, ?, ?, ?, ?)",
            ((number, position, *row) for position, row in enumerate(rows)),
        )
    return number


def save_outcomes(store: Store, outcomes: Iterable[Outcome]) -> None:
    with store.transaction() as connection:
        connection.executemany("INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?, ?)", outcomes)


def latest_sweep(store: Store) -> tuple[int, Any] | None:
    """The number and settings of the latest run, if there was one."""
    if not store.has_table("sweeps"):
        return None
    [(number, settings)] = store.query("SELECT max(number), settings FROM sweeps")
    return number, store.codec.decode(settings)


def finished_rows(store: Store, sweep: int) -> list[Row]:
    """The run's trials that have an outcome, in the order asked."""
    rows = store.query(
        "SELECT params, seed, trial, status, outputs, notes FROM sweep_trials"
        " JOIN outcomes USING (trial) WHERE sweep = ? ORDER BY position",
        (sweep,),
    )
    return [Row(params, int(seed), Outcome(*outcome)) for params, seed, *outcome in rows]
