"""What a run's result depends on, besides its inputs and its code."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

import jax

from jaxplan.core.identity.reads import Reads, States, watching
from jaxplan.core.identity.survey import Survey
from jaxplan.graph.semantics.bindings import Bound
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.store.database import Store
from jaxplan.store.origins import add_reads, load_reads, replace_reads

_current: ContextVar["Dependencies | None"] = ContextVar("dependencies", default=None)


class Dependencies:
    """The files and environment variables that one stored run has read, in any of its calls."""

    def __init__(self, store: Store, run: str, compiled: CompiledGraph, bound: Bound) -> None:
        self._store, self._run = store, run
        self._stored = load_reads(store, run)
        self._saving = threading.Lock()
        self._surveys: dict[Any, tuple[Any, Survey]] = {}
        self.reads = Reads([store.folder])
        self.reads.add(self._stored)
        self._whole, self._given = Survey(*compiled.code.everything()), texts_in(bound.values)
        self._whole.name_files(self.reads, self._given)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """A run inside an effect passes what it reads on to the run around it."""
        outer, token = _current.get(), _current.set(self)
        try:
            with watching(self.reads, passes_on=outer is not None):
                yield
        finally:
            _current.reset(token)

    def finish(self) -> None:
        self._whole.name_others(self.reads, self._given)
        if (states_read := self.reads.found() | self.reads.writes()) != self._stored:
            replace_reads(self._store, [self._run], states_read)

    def keep(self, states: States) -> None:
        """Store what has been read for a result, before the journal takes that result."""
        self.reads.add(states)
        states = states | self.reads.writes()
        with self._saving:
            if news := {key: state for key, state in states.items() if key not in self._stored}:
                add_reads(self._store, self._run, news)
                self._stored |= news

    def survey(self, fn: Any) -> Survey:
        """A step may make a new closure for each of its effects. The first stands for all."""
        key = id(getattr(fn, "__code__", fn))
        if key not in self._surveys:
            self._surveys[key] = fn, Survey(fn)
        return self._surveys[key][1]


@contextmanager
def host_call(fn: Any, args: Any) -> Iterator[States]:
    """Watch one call in a stored run. Once it has returned, this holds what it read."""
    states_read: States = {}
    if (run := _current.get()) is None:
        yield states_read
        return
    reads, survey, given = run.reads.part(), run.survey(fn), texts_in(args)
    survey.name_files(reads, given)
    try:
        with watching(reads):
            yield states_read
    finally:  # A step may catch a failure, so its result depends on that too.
        survey.name_others(reads, given)
        states_read |= reads.found()
        run.reads.add(states_read)
    run.keep(states_read)


def depend_on(states: States) -> None:
    """The running run uses a result that was made from these."""
    if run := _current.get():
        run.keep(states)


def texts_in(value: Any) -> list[str]:
    try:
        leaves = jax.tree.leaves(value)
    except (TypeError, ValueError):  # A dict whose keys cannot be sorted.
        return []
    return [str(leaf) for leaf in leaves if isinstance(leaf, str | PurePath)]
