"""The trials that writers have said they are running."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxplan.store.database import Store

_TABLE = "running (batch TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID"


class RunningBatch(NamedTuple):
    batch: str
    run: int
    ids: list[str]
    """Its trials, in the order of its lanes."""


def save_running(store: Store, run: int, batches: dict[str, list[str]]) -> None:
    """Replace the store's list. Only what has changed is written."""
    rows = {
        batch: store.codec.encode([run, " ".join(id or "" for id in ids)])
        for batch, ids in batches.items()
    }
    if (stored := dict(store.rows("running"))) == rows:
        return
    store.create(_TABLE)
    with store.transaction() as connection:
        connection.executemany("DELETE FROM running WHERE batch = ?", zip(stored.keys() - rows))
        connection.executemany("REPLACE INTO running VALUES (?, ?)", rows.items() - stored.items())


def load_running(parts: Iterable[Store]) -> list[RunningBatch]:
    def read(part: Store) -> list[RunningBatch]:
        notes = ((batch, part.codec.decode(blob)) for batch, blob in part.rows("running"))
        return [RunningBatch(batch, run, ids.split(" ")) for batch, (run, ids) in notes]

    return [batch for part in parts for batch in part.read(read)]
