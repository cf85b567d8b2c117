"""The results of `cache=True` kernels, by content, shared by all the runs in a store."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jaxplan.core.errors import StoreError
from jaxplan.store.database import Store
from jaxplan.store.values.codec import Codec


def cached(store: Store, codec: Codec, key: str, compute: Callable[[], Any]) -> Any:
    """The value kept under `key`. One that is missing or damaged is computed, and kept."""
    store.create("cache (key TEXT PRIMARY KEY, value BLOB NOT NULL)")
    for (blob,) in store.query("SELECT value FROM cache WHERE key = ?", (key,)):
        with suppress(StoreError):
            owner, value = codec.decode(blob)
            if owner == key:
                return value
    value = compute()
    blob = codec.encode([key, value])
    with store.transaction() as connection:
        connection.execute("INSERT OR REPLACE INTO cache VALUES (?, ?)", (key, blob))
    return value
