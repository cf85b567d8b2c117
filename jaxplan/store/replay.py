"""A request's entry in a run's journal: what it gave before, if a resumed run asks the same."""

import functools
from typing import Any, TypeVar
from urllib.parse import quote

from jaxplan.core.errors import ReplayError
from jaxplan.core.identity.data import digest
from jaxplan.store.journal import Entry, Journal
from jaxplan.store.values.codec import Codec, Unstorable
from jaxplan.store.values.exact import ExactCodec

T = TypeVar("T")


@functools.lru_cache(4096)
def escaped(text: str) -> str:
    """A name as a part of a key, whose other parts are marked by punctuation."""
    return quote(text, safe="/ ", errors="surrogatepass")


class JournalEntry:
    """The journal's place for one request: a call of `name` on `args`. It may have no journal."""

    def __init__(self, journal: Journal | None, node: str, key: str, name: str, args: Any) -> None:
        self.key, self._journal, self._node, self._name = key, journal, node, name
        self._entry = journal.get(key) if journal else None
        self.is_filled = self._entry is not None
        if journal is not None:
            self.request = f"{escaped(name)} {digest(args)}"
            self.codec: Codec = ExactCodec(journal.store.folder, args)
            if self._entry is not None and self._entry.request != self.request:
                raise self._diverged(journal.run, self._entry.request.rpartition(" ")[0])

    def load(self) -> Any:
        assert self._entry is not None
        return self.codec.decode(self._entry.value)

    def save(self, value: T) -> T:
        if self._journal is not None:
            self._journal.record([self.entry(value)])
        return value

    def entry(self, value: Any) -> Entry:
        try:
            return Entry(self.key, self.request, self.codec.encode(value))
        except Unstorable as error:
            message = f"node {self._node!r} cannot record what {self._name} gave: {error.problem}"
            raise Unstorable(message, error.remedy, self._node) from None

    def _diverged(self, run: str, recorded: str) -> ReplayError:
        found = "it with other arguments" if recorded == escaped(self._name) else recorded
        return ReplayError(
            f"at {self.key}, node {self._node!r} asks for {self._name}, but run {run!r} recorded "
            f"{found}.",
            "A step has to ask for the same things each time: get clocks, random numbers and "
            "files through jp.Effect. To start afresh, use a new run_id.",
            self._node,
        )
