"""The one kind of bounded cache."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import cachetools

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LRU(Generic[K, V]):
    """At most `size` values, of which the least recently used goes first. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._entries: cachetools.LRUCache[K, V] = cachetools.LRUCache(size)
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: K, value: V) -> V:
        with self._lock:
            self._entries[key] = value
        return value

    def get_or_make(self, key: K, make: Callable[[], V]) -> V:
        """Making holds no lock. If two threads make a value at once, both get the first one."""
        if (value := self.get(key)) is not None:
            return value
        made = make()
        with self._lock:
            return self._entries.setdefault(key, made)

    def discard(self, key: K) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def items(self) -> list[tuple[K, V]]:
        """A snapshot, which does not count as a use."""
        with self._lock:
            return [
                (key, cachetools.Cache.__getitem__(self._entries, key)) for key in self._entries
            ]
