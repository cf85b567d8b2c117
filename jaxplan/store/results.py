"""The tables of sweeps. An outcome is kept once, by content; each run lists the trials it asked."""

import sys
from collections.abc import Iterable, Iterator, Sequence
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
_IDS_IN_A_QUERY = 900


class Outcome(NamedTuple):
    trial: str
    status: str
    outputs: bytes
    notes: bytes
    """An encoded dict: `run`, `error`, `capped`, `pending`, `pruned`, and what is added later."""


class Row(NamedTuple):
    params: bytes
    seed: int
    outcome: Outcome


class Sweep(NamedTuple):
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
    encode = store.codec.encode
    with store.transaction() as connection:
        [(first,)] = store.query("SELECT count(*) FROM sweep_trials WHERE sweep = ?", (sweep,))
        connection.executemany(
            "INSERT INTO sweep_trials VALUES (?, ?, ?, ?, ?)",
            (
                (sweep, position, trial, encode(params), str(seed))
                for position, (trial, params, seed) in enumerate(trials, first)
            ),
        )


def save_outcomes(store: Store, outcomes: Iterable[Outcome]) -> None:
    with store.transaction() as connection:
        connection.executemany("INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?, ?)", outcomes)


def find_outcomes(store: Store, trials: Sequence[str]) -> Iterator[Outcome]:
    """The outcomes of those of `trials` that have one."""
    if not store.has_table("outcomes"):
        return
    for start in range(0, len(trials), _IDS_IN_A_QUERY):
        ids = trials[start : start + _IDS_IN_A_QUERY]
        select = f"SELECT * FROM outcomes WHERE trial IN ({','.join('?' * len(ids))})"
        yield from map(Outcome._make, store.query(select, ids))


def find_sweep(store: Store, number: int | None = None) -> Sweep | None:
    """The run of this number, or else the latest."""
    if not store.has_table("sweeps"):
        return None
    select = "SELECT * FROM sweeps WHERE number = coalesce(?, (SELECT max(number) FROM sweeps))"
    for found, started, settings in store.query(select, (number,)):
        return Sweep(found, started, store.codec.decode(settings))
    return None


def finished_rows(store: Store, sweep: int | None) -> list[Row]:
    """The trials that have an outcome, in the order asked: by one run, or first by any."""
    rows = store.query(
        "SELECT sweep, params, seed, trial, status, outputs, notes FROM sweep_trials"
        " JOIN outcomes USING (trial) WHERE sweep BETWEEN ? AND ? ORDER BY sweep, position",
        (0, sys.maxsize) if sweep is None else (sweep, sweep),
    )
    first: dict[str, int] = {}
    return [
        Row(params, int(seed), Outcome(trial, *outcome))
        for number, params, seed, trial, *outcome in rows
        if first.setdefault(trial, number) == number
    ]
