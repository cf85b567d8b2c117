"""Opening a stored run: choosing it, and checking that it was started with this call's values."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import jax

from jaxplan.core.errors import ReplayError
from jaxplan.core.identity.data import by_content, digest
from jaxplan.core.identity.hashes import short_name
from jaxplan.core.settings import current_numerics
from jaxplan.graph.semantics.bindings import Bound
from jaxplan.graph.semantics.host import is_chunks
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.store import questions
from jaxplan.store.database import Store
from jaxplan.store.dependencies import Dependencies
from jaxplan.store.journal import Journal, open_journal
from jaxplan.store.unnamed import UnnamedRun

KEEPS_WIDE = {"wide values": "kept"}
"""In a run's identity. Without it, its journal holds requests that were made of values narrowed
to 32 bits, and a replay has to make the same."""


@dataclass(frozen=True)
class StoredRun:
    journal: Journal
    name: str
    """Random, so that no run in another store has it."""
    allows_code_change: bool
    _dependencies: Dependencies
    _unnamed: UnnamedRun | None

    @property
    def keeps_wide(self) -> bool:
        """Whether 64-bit values pass unchanged from one piece of host code to the next."""
        return KEEPS_WIDE.items() <= (self.journal.identity or {}).items()

    def finish(self) -> None:
        """Note that the run has completed."""
        self._dependencies.finish()
        if self._unnamed:
            self._unnamed.is_finished = True


@contextmanager
def open_run(
    store: str | os.PathLike[str] | Store,
    run_id: str | None,
    compiled: CompiledGraph,
    bound: Bound,
    answers: Mapping[str, Any],
    allow_code_change: bool,
) -> Iterator[StoredRun]:
    """The run's journal, with `answers` in it. What the block reads is noted with the run."""
    # A checkpoint stands for pure nodes, which would otherwise be computed again.
    trace = compiled.early_trace(bound) if compiled.saves else ""
    code = short_name(compiled.code.digest, trace, repr(current_numerics()))
    inputs, unnamed = inputs_digest(compiled, bound), None
    with ExitStack() as stack:
        if not isinstance(store, Store):
            store = stack.enter_context(Store(store, write=True))
        if run_id is None:
            base = short_name(inputs, code, compiled.code.constants, size=8)
            unnamed = UnnamedRun(store, compiled, base)
            run_id = unnamed.id
        journal = stack.enter_context(open_journal(store, run_id))
        # The first release hashed code in another way, so there is nothing to compare with.
        allow_code_change |= bool(journal.identity and "hashes" not in journal.identity)
        name = _identify(journal, inputs, code, allow_code_change)
        if unnamed:
            stack.enter_context(unnamed.running())
        stack.enter_context(compiled.caching())
        for id, value in answers.items():
            questions.answer(store, id, value, run_id)
        dependencies = Dependencies(store, run_id, compiled, bound)
        with dependencies.watched():
            yield StoredRun(journal, name, allow_code_change, dependencies, unnamed)


def inputs_digest(compiled: CompiledGraph, bound: Bound) -> str:
    # A series of chunks may be readable only once, so its stream checks it.
    hosts = (declared.id for declared in compiled.definition.inputs if declared.host)
    series = {id: digest(bound.values[id]) for id in hosts if is_chunks(bound.values[id])}
    return digest((bound.values | series, bound.seed, jax.enable_x64.value), by_content)


def _identify(journal: Journal, inputs: str, code: str, allow_code_change: bool) -> str:
    """The run's random name, which no run in another store has."""
    before = journal.identity
    if before is not None and before["inputs"] != inputs:
        raise ReplayError(
            f"run {journal.run!r} was started with other inputs, seed or precision.",
            "Pass the same as then to resume it, or use a new run_id.",
        )
    if before is not None and before["code"] != code and not allow_code_change:
        raise ReplayError(
            f"run {journal.run!r} was started with other code.",
            "Use a new run_id, or pass allow_code_change=True to go on from what it recorded.",
        )
    name = uuid.uuid4().hex if before is None else before["name"]
    journal.identify(
        (KEEPS_WIDE if before is None else before)
        | {"inputs": inputs, "code": code, "name": name, "hashes": "2"}
    )
    return name
