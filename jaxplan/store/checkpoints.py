"""How far each long loop has got, and what it has recorded on the way."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import jax.numpy as jnp
import numpy as np

from jaxplan.core.errors import StoreError
from jaxplan.core.host import is_key
from jaxplan.core.identity.hashes import short_name
from jaxplan.store.database import Store
from jaxplan.store.files.failures import damaged, reporting
from jaxplan.store.values.codec import Codec

_TABLES = (
    "checkpoints (run TEXT, key TEXT, count INTEGER, value BLOB NOT NULL,"
    " PRIMARY KEY (run, key, count))",
    "records (run TEXT, key TEXT, number INTEGER, value BLOB NOT NULL,"
    " PRIMARY KEY (run, key, number))",
)
Records = dict[str, Any]


class Saved(NamedTuple):
    done: int
    """How many passes or chunks the state has behind it."""
    state: Any
    records: list[Records]


class Checkpoints:
    """The last two states of the loop at `key`, and all of its records.

    Their large arrays have a folder of their own, so that old ones can be deleted.
    """

    def __init__(self, store: Store, run: str, key: str) -> None:
        store.create(*_TABLES)
        self._store, self._owner = store, (run, key)
        self._codec = Codec(_folder(store, run) / short_name(key))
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
        save_all([(self, done, state, records)])


def save_all(items: Sequence[tuple[Checkpoints, int, Any, Records | None]]) -> None:
    """`save` for many lanes of one store, in one commit."""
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
        cited = place._latest[1] + blob
        place._latest, place._chunks = (done, blob), place._chunks + bool(records)
        with reporting(store.folder):
            for file in (place._codec.folder / "arrays").glob("*"):
                if file.stem.encode() not in cited:
                    file.unlink()


def curves(store: Store, run: str) -> dict[str, Records]:
    """What the run's loops have recorded: for each, columns by name, and their `pass`."""
    if not store.has_table("records"):
        return {}
    keys = [key for (key,) in store.query("SELECT DISTINCT key FROM records WHERE run = ?", (run,))]
    found = {unquote(key): _records(store, run, key) for key in keys}
    return {key: joined(chunks) for key, chunks in found.items() if chunks and "pass" in chunks[0]}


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
