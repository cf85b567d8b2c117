"""Choosing the stored run that a call with no `run_id` goes on with, if any.

Calls with the same inputs and code may still differ in the settings that their host code captures.
A finished run also depends on what it read. Each such variant is a run of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxplan.core.identity import SETTINGS, Hasher
from jaxplan.core.identity.hashes import short_name
from jaxplan.core.identity.reads import changed
from jaxplan.core.identity.survey import Survey
from jaxplan.graph import nodes
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.store.database import Store
from jaxplan.store.journal import open_journal
from jaxplan.store.origins import load_reads, load_unnamed, save_unnamed
from jaxplan.store.replay import escaped

Settings = dict[str, dict[str, str]]
"""For each node, a hash of each value that it captures."""

_MOST_REMEMBERED = 10_000
_began_as: dict[tuple[str, str], frozenset[str]] = {}
"""For a value that runs in this process have changed, such as a count of calls: what it was before
the first of them."""


class UnnamedRun:
    """Its record has, for each captured value, the hashes that it had at the start and, if the
    run changed it, at the end of each call."""

    def __init__(self, store: Store, compiled: CompiledGraph, base: str) -> None:
        self._store, self._compiled, self._base = store, compiled, base
        self._start, self.is_finished = _settings(compiled), False
        records = load_unnamed(store, base)
        order = sorted(records, key=lambda number: (records[number]["finished"], -number))
        fitting = (number for number in order if self._fits(number, records[number]))
        self._number = next(fitting, max(records, default=-1) + 1)
        self._record = records.get(self._number, {"finished": False, "settings": {}})
        self.id = self._id(self._number)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._save(self._start)
        try:
            yield
        finally:
            end = _settings(self._compiled)
            for node, values in end.items():
                for way, after in values.items():
                    if (before := self._start[node].get(way, after)) != after:
                        _began_as[way, after] = _origins(way, after) | _origins(way, before)
            while len(_began_as) > _MOST_REMEMBERED:
                _began_as.pop(next(iter(_began_as)), None)
            self._save(end)

    def _id(self, number: int) -> str:
        return short_name(self._base, str(number), size=8) if number else self._base

    def _fits(self, number: int, record: Any) -> bool:
        edited = {
            node
            for node, values in record["settings"].items()
            for way, known in values.items()
            # To resume, what the run itself changes may differ, and so may objects such as clients.
            if record["finished"] or (way[0] == "=" and len(known) == 1)
            if not _is_among(way, self._start.get(node, {}).get(way, ""), known)
        }
        if record["finished"]:
            return not edited and not changed(load_reads(self._store, self._id(number)))
        kernels = {n.id for n in self._compiled.definition.body.nodes if isinstance(n, nodes.Call)}
        if not edited or not edited <= kernels:
            return not edited
        with open_journal(self._store, self._id(number)) as journal:  # They may have made nothing.
            return not any(journal.get(escaped(node)) for node in edited)

    def _save(self, now: Settings) -> None:
        def hashes(node: str, way: str, start: str) -> list[str]:
            known = self._record["settings"].get(node, {}).get(way, [])
            return list(dict.fromkeys([*known * (len(known) > 1), start, now[node].get(way, "")]))

        settings = {
            node: {way: hashes(node, way, start) for way, start in values.items()}
            for node, values in self._start.items()
        }
        record = {"finished": self.is_finished or self._record["finished"], "settings": settings}
        if record != self._record:
            save_unnamed(self._store, self._base, self._number, record)
            self._record = record


def _settings(compiled: CompiledGraph) -> Settings:
    hasher = Hasher(SETTINGS.portable)
    surveyed: dict[tuple[int, ...], dict[str, str]] = {}
    found = {}
    for node, roots in compiled.code.on_host().items():
        if (key := tuple(map(id, roots))) not in surveyed:
            values = Survey(*roots, hasher=hasher).settings.items()
            surveyed[key] = {way[0] + short_name(way, size=8): value for way, value in values}
        found[node] = surveyed[key]
    return found


def _origins(way: str, value: str) -> frozenset[str]:
    return _began_as.get((way, value), frozenset({value}))


def _is_among(way: str, value: str, known: list[str]) -> bool:
    if value in known or len(known) == 1:
        return value in known
    return not _origins(way, value).isdisjoint(_origins(way, known[0]))
