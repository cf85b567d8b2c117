"""How far each long loop has got, and what it has recorded on the way."""

import json
import logging
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

import jax.numpy as jnp
import numpy as np

from jaxplan.core.errors import StoreError
from jaxplan.core.host import is_key
from jaxplan.core.identity.hashes import short_name
from jaxplan.store.database import Store
from jaxplan.store.files.failures import damaged, reporting
from jaxplan.store.values.masked import MaskedCodec

_TABLES = (
    "checkpoints (run TEXT, key TEXT, count INTEGER, value BLOB NOT NULL,"
    " PRIMARY KEY (run, key, count))",
    "records (run TEXT, key TEXT, number INTEGER, value BLOB NOT NULL,"
    " PRIMARY KEY (run, key, number))",
)
Records = dict[str, Any]
ROWS_BY_LANE = ""
"""In a batch's own records: how many of the rows each lane has. No column has this name."""


class Saved(NamedTuple):
    done: int
    """How many passes or chunks the state has behind it."""
    state: Any
    records: list[Records]


class State(NamedTuple):
    """What to keep of the loop at `key` of a run. With no passes `done`, it starts afresh."""

    run: str
    key: str
    done: int
    state: Any
    records: Records | None
    """Those that have been added since the state before."""


class Keeper(Protocol):
    """Where the loops of a batch keep their states. Arguments and results can be pickled."""

    def load(self, runs: Sequence[str], key: str) -> dict[str, Saved]:
        """The latest state of those runs that have one. Saving goes on from it."""

    def save(self, states: Sequence[State]) -> float | None:
        """Keep all of `states`, or none. It may give the seconds that it spent on other work."""


class StoreKeeper:
    """A `Keeper` that threads may share, as long as each run is in one thread's hands."""

    def __init__(self, store: Store, warn: Callable[[str], None] | None = None) -> None:
        self._store, self._warn = store, warn or logging.getLogger("jaxplan").warning
        self._places: dict[tuple[str, str], Checkpoints] = {}

    def load(self, runs: Sequence[str], key: str) -> dict[str, Saved]:
        self._store.create(*_TABLES)
        for run in runs:
            self._places.pop((run, key), None)
        select = (
            "SELECT DISTINCT run FROM checkpoints"
            " WHERE run IN (SELECT value FROM json_each(?)) AND key = ?"
        )
        found = {}
        for (run,) in self._store.query(select, (json.dumps(list(runs)), key)):
            place = self._places[run, key] = Checkpoints(self._store, run, key)
            if saved := place.load():
                found[run] = saved
            if place.damage:
                self._warn(f"loop {unquote(key)!r} goes back: {place.damage}")
        return found

    def save(self, states: Sequence[State]) -> None:
        for run, key, done, *_ in states:
            if not done or (run, key) not in self._places:
                self._places[run, key] = Checkpoints(self._store, run, key)
        if states:
            _save_all([(self._places[run, key], *rest) for run, key, *rest in states])


class Checkpoints:
    """The last two states of the loop at `key`, and all of its records.

    Their large arrays have a folder of their own, so that old ones can be deleted.
    """

    def __init__(self, store: Store, run: str, key: str) -> None:
        store.create(*_TABLES)
        self._store, self._owner = store, (run, key)
        self._codec = MaskedCodec(_folder(store, run) / short_name(key))
        self._latest: tuple[int, bytes] = -1, b""
        self._chunks = 0
        self.damage: StoreError | None = None
        """Why `load` passed over a checkpoint, if it did."""

    def load(self) -> Saved | None:
        """The latest that is sound. Saving goes on from it."""
        select = "SELECT value FROM checkpoints WHERE run = ? AND key = ? ORDER BY count DESC"
        for (blob,) in self._store.query(select, self._owner):
            try:
                owner, done, chunks, state = self._codec.decode(blob)
                records = _records(self._store, *self._owner)[:chunks] if chunks else []
                if owner != self._owner or len(records) != chunks:
                    raise damaged(self._store.folder, "a checkpoint's records are lost")
            except StoreError as error:
                self.damage = error
                continue
            self._latest, self._chunks = (done, blob), chunks
            return Saved(done, state, records)
        return None

    def save(self, done: int, state: Any, records: Records | None = None) -> None:
        """Keep `state`. `records` are those that have been added since the last time."""
        _save_all([(self, done, state, records)])


def _save_all(items: Sequence[tuple[Any, ...]]) -> None:
    """`Checkpoints.save` for many of one store, each with its arguments, in one commit."""
    store = items[0][0]._store
    states, chunks, stale_states, stale_chunks = [], [], [], []
    for place, done, state, records in items:
        owner, number = place._owner, place._chunks
        if records:
            chunks.append((*owner, number, store.codec.encode([owner, number, records])))
        blob = place._codec.encode([owner, done, number + bool(records), state])
        states.append((*owner, done, blob))
        stale_states.append((*owner, place._latest[0]))
        stale_chunks.append((*owner, number))
    with store.transaction() as connection:
        delete = "DELETE FROM {} WHERE run = ? AND key = ? AND {} ?"
        connection.executemany(delete.format("checkpoints", "count !="), stale_states)
        connection.executemany(delete.format("records", "number >="), stale_chunks)
        connection.executemany("INSERT OR REPLACE INTO checkpoints VALUES (?, ?, ?, ?)", states)
        connection.executemany("INSERT INTO records VALUES (?, ?, ?, ?)", chunks)
    for (place, done, _, records), (*_, blob) in zip(items, states, strict=True):
        before = place._latest[1]
        place._latest, place._chunks = (done, blob), place._chunks + bool(records)
        _delete_arrays(place._codec.folder, unless_in=before + blob)


def _delete_arrays(folder: Path, unless_in: bytes) -> None:
    with reporting(folder):
        for file in (folder / "arrays").glob("*"):
            if file.stem.encode() not in unless_in:
                file.unlink()


def curves(store: Store, run: str) -> dict[str, Records]:
    """What the run's loops have recorded: for each, columns by name, and their `pass`."""
    return {key: joined(chunks) for key, chunks in _chunks_by_loop(store, run).items()}


def lane_curves(store: Store, batch: str, lane: int) -> dict[str, Records]:
    """As `curves`, for one lane of a batch that keeps its own checkpoints."""
    found = {
        key: [_of_lane(chunk, lane) for chunk in chunks if chunk[ROWS_BY_LANE][lane]]
        for key, chunks in _chunks_by_loop(store, batch).items()
        if ROWS_BY_LANE in chunks[0]
    }
    return {key: joined(chunks) for key, chunks in found.items() if chunks}


def by_lane(state: State) -> dict[int, Records]:
    """The new records in a batch's own state, for each lane that has some."""
    if not (records := state.records):
        return {}
    lanes = np.flatnonzero(records[ROWS_BY_LANE]).tolist()
    return {lane: _of_lane(records, lane) for lane in lanes}


def _of_lane(records: Records, lane: int) -> Records:
    """A batch's columns have rows first, and then lanes."""
    count = records[ROWS_BY_LANE][lane]
    return {
        name: column[:count] if name == "pass" else column[:count, lane]
        for name, column in records.items()
        if name != ROWS_BY_LANE
    }


def _chunks_by_loop(store: Store, run: str) -> dict[str, list[Records]]:
    if not store.has_table("records"):
        return {}
    keys = [key for (key,) in store.query("SELECT DISTINCT key FROM records WHERE run = ?", (run,))]
    found = {unquote(key): _records(store, run, key) for key in keys}
    return {key: chunks for key, chunks in found.items() if chunks and "pass" in chunks[0]}


def joined(chunks: Sequence[Records]) -> Records:
    def join(parts: list[Any]) -> Any:
        return (jnp if is_key(parts[0]) else np).concatenate(parts)

    return {name: join([chunk[name] for chunk in chunks]) for name in chunks[0]} if chunks else {}


def forget(store: Store, runs: Iterable[str]) -> None:
    """Delete the states of finished runs. Their records stay."""
    runs = list(runs)
    store.create(*_TABLES)
    with store.transaction() as connection:
        connection.executemany("DELETE FROM checkpoints WHERE run = ?", ((run,) for run in runs))
    for run in runs:
        shutil.rmtree(_folder(store, run), ignore_errors=True)


def delete(store: Store, runs: Iterable[str]) -> None:
    """Delete the states and the records of these runs."""
    runs = list(runs)
    store.create(*_TABLES)
    with store.transaction() as connection:
        connection.executemany("DELETE FROM records WHERE run = ?", zip(runs))
        forget(store, runs)


def keep_latest(store: Store, runs: Iterable[str]) -> None:
    """Delete all but the last state of each loop of these runs, from which it can go on."""
    store.create(*_TABLES)
    owners = (json.dumps(list(runs)),)
    are_theirs = "run IN (SELECT value FROM json_each(?))"
    with store.transaction() as connection:
        connection.execute(
            f"DELETE FROM checkpoints AS old WHERE {are_theirs} AND count <"
            " (SELECT max(count) FROM checkpoints WHERE run = old.run AND key = old.key)",
            owners,
        )
        kept = store.query(f"SELECT run, key, value FROM checkpoints WHERE {are_theirs}", owners)
    for run, key, blob in kept:
        _delete_arrays(_folder(store, run) / short_name(key), unless_in=blob)


def _folder(store: Store, run: str) -> Path:
    return store.folder / "checkpoints" / short_name(run)


def _records(store: Store, run: str, key: str) -> list[Records]:
    """The chunks in order, up to the first that is lost or damaged."""
    chunks: list[Records] = []
    select = "SELECT value FROM records WHERE run = ? AND key = ? ORDER BY number"
    rows = store.query(select, (run, key))
    with suppress(StoreError):
        for (blob,) in rows:
            owner, number, records = store.codec.decode(blob)
            if (owner, number) != ((run, key), len(chunks)):
                break
            chunks.append(records)
    return chunks
