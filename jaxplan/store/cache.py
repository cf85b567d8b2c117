"""The results of `cache=True` kernels, by content, shared by all the runs in a store."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from typing import Any

import jax

from jaxplan.core.errors import StoreError
from jaxplan.core.identity import fingerprint
from jaxplan.core.identity.reads import States, changed
from jaxplan.core.settings import current_numerics
from jaxplan.store.database import Store
from jaxplan.store.dependencies import depend_on
from jaxplan.store.origins import load_reads, replace_reads
from jaxplan.store.values.codec import Codec

watched_files: ContextVar[tuple[str, ...]] = ContextVar("watched_files", default=())
"""Digests of the files that a cached kernel may open, though it is given only their names."""

recomputed: ContextVar[set[str] | None] = ContextVar("recomputed", default=None)
"""If earlier cached results are not to be trusted: the keys of those that have been made since."""


def cache_key(code: str, content: object) -> str:
    """The key of a call of the kernel whose hash is `code`, under this thread's settings."""
    settings = jax.enable_x64.value, current_numerics(), *watched_files.get()
    return fingerprint(code, content, *settings)


def cached(
    store: Store,
    codec: Codec,
    key: str,
    compute: Callable[[], Any],
    watched: AbstractContextManager[States],
) -> Any:
    """The value kept under `key`, or else `compute()`, which is run inside `watched` and kept.

    A value does not count if it is damaged, or if what was read for it has changed.
    """
    store.create("cache (key TEXT PRIMARY KEY, value BLOB NOT NULL)")
    fresh = recomputed.get()
    with suppress(StoreError):
        states = load_reads(store, key)
        is_trusted = not changed(states) and (fresh is None or key in fresh)
        for (blob,) in store.query("SELECT value FROM cache WHERE key = ?", (key,)):
            if is_trusted and (entry := codec.decode(blob))[0] == key:
                depend_on(states)
                return entry[1]
    with watched as states:
        value = compute()
    blob = codec.encode([key, value])
    with store.transaction() as connection:
        replace_reads(store, [key], states)
        connection.execute("INSERT OR REPLACE INTO cache VALUES (?, ?)", (key, blob))
    if fresh is not None:
        fresh.add(key)
    return value
