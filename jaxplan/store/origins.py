"""What stored results were made from, and erasing those that have to be made again.

Only hashes are kept: of files, of environment variables, and of what host code captured.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxplan.core.identity.hashes import short_name
from jaxplan.store import checkpoints
from jaxplan.store.database import Store
from jaxplan.store.files.failures import damaged, reporting
from jaxplan.store.values.masked import MaskedCodec

_READS = "reads (owner TEXT, number INTEGER, value BLOB NOT NULL, PRIMARY KEY (owner, number))"
_UNNAMED = "unnamed (base TEXT, number INTEGER, value BLOB NOT NULL, PRIMARY KEY (base, number))"
_ADOPTED = "adopted (trial TEXT PRIMARY KEY, old TEXT NOT NULL)"
STATE_OF_A_RUN = {
    "runs": "run",
    "journal": "run",
    "questions": "run",
    "checkpoints": "run",
    "records": "run",
    "reads": "owner",
}
"""Each table that holds part of an unfinished run, and its column for the run's id."""
_OF_A_RUN = {"outcomes": "trial", "outcome_checksums": "trial"} | STATE_OF_A_RUN
_FEW_RUNS = 1000
"""Of more runs than this, it is quicker to ask first which have stored anything."""


def load_reads(store: Store, owner: str) -> dict[str, str]:
    """What a run, or a cached result, has read. Of two states of one thing, the earlier counts."""
    found: dict[str, str] = {}
    if store.has_table("reads"):
        select = "SELECT value FROM reads WHERE owner = ? ORDER BY number DESC"
        for (blob,) in store.query(select, (owner,)):
            found |= _decode(store, owner, blob)
    return found


def owners_of_reads(store: Store) -> set[str]:
    rows = store.query("SELECT owner FROM reads") if store.has_table("reads") else []
    return {owner for (owner,) in rows}


def add_reads(store: Store, owner: str, states: Mapping[str, str]) -> None:
    store.create(_READS)
    number = "(SELECT count(*) FROM reads WHERE owner = ?1)"
    with store.transaction() as connection:
        blob = MaskedCodec(store.folder).encode([owner, dict(states)])
        connection.execute(f"REPLACE INTO reads VALUES (?1, {number}, ?2)", (owner, blob))


def replace_reads(store: Store, owners: Iterable[str], states: Mapping[str, str]) -> None:
    store.create(_READS)
    with store.transaction() as connection:
        for owner in owners:
            connection.execute("DELETE FROM reads WHERE owner = ?", (owner,))
            if states:
                add_reads(store, owner, states)


def load_unnamed(store: Store, base: str) -> dict[int, Any]:
    """The records of the runs that had no id, and whose inputs and code hash to `base`."""
    if not store.has_table("unnamed"):
        return {}
    rows = store.query("SELECT number, value FROM unnamed WHERE base = ?", (base,))
    return {number: _decode(store, f"{base} {number}", blob) for number, blob in rows}


def save_unnamed(store: Store, base: str, number: int, record: Any) -> None:
    store.create(_UNNAMED)
    row = base, number, store.codec.encode([f"{base} {number}", record])
    with store.transaction() as connection:
        connection.execute("REPLACE INTO unnamed VALUES (?, ?, ?)", row)


def load_adopted(store: Store) -> dict[str, str]:
    """For some trials' ids, the earlier id under which each is stored."""
    return dict(store.query("SELECT * FROM adopted")) if store.has_table("adopted") else {}


def save_adopted(store: Store, ids: Mapping[str, str]) -> None:
    store.create(_ADOPTED)
    with store.transaction() as connection:
        connection.executemany("REPLACE INTO adopted VALUES (?, ?)", ids.items())


def journaled_trials(store: Store, sweep: int) -> list[tuple[str, Any, int]]:
    """The id, parameters and seed of each trial of a sweep that has begun a journal."""
    select = "SELECT trial, params, seed FROM sweep_trials JOIN runs ON run = trial WHERE sweep = ?"
    rows = store.query(select, (sweep,)) if store.has_table("runs") else []
    return [(trial, store.codec.decode(params), int(seed)) for trial, params, seed in rows]


def erase_runs(store: Store, runs: Iterable[str]) -> None:
    """Delete all that these runs have stored, so that they start afresh."""
    runs = list(runs)
    tables = [(table, column) for table, column in _OF_A_RUN.items() if store.has_table(table)]
    if len(runs) > _FEW_RUNS:
        selects = (f"SELECT DISTINCT {column} FROM {table}" for table, column in tables)
        stored = {run for select in selects for (run,) in store.query(select)}
        runs = [run for run in runs if run in stored]
    if store.has_table("runs"):
        with reporting(store.folder):
            for name in map(short_name, runs):
                (store.folder / "counts" / name).unlink(missing_ok=True)
                (store.folder / "logs" / f"{name}.log").unlink(missing_ok=True)
    with store.transaction() as connection:
        for table, column in tables:
            connection.executemany(f"DELETE FROM {table} WHERE {column} = ?", zip(runs))
    if store.has_table("checkpoints"):
        checkpoints.forget(store, runs)


def _decode(store: Store, owner: str, blob: bytes) -> Any:
    found, value = MaskedCodec(store.folder, is_strict=False).decode(blob)
    if found != owner:
        raise damaged(store.folder, f"the record of what {owner!r} was made from is another's")
    return value
