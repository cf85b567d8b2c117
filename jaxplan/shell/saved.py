"""Driving the saved loops of a pure region, in a run that has a store."""

from dataclasses import dataclass
from functools import partial

import jax

from jaxplan.control.tracing.staging import Arrays
from jaxplan.core.identity import fingerprint
from jaxplan.lowering.function import Arguments, Prepared
from jaxplan.lowering.saved.segments import Segments
from jaxplan.shell.context import RunContext
from jaxplan.store.autosave import WholeLoop
from jaxplan.store.checkpoints import Records, StoreKeeper
from jaxplan.store.journal import Journal
from jaxplan.store.segments import SharedLoop


@dataclass(frozen=True)
class SavedRegion:
    """The `Drive` for one call of a region. `id` is that of its first node."""

    context: RunContext
    id: str
    prepared: Prepared
    arguments: Arguments

    def __call__(self, segments: Segments, _: object) -> Arrays:
        journal = self.context.session.journal
        assert journal is not None
        run = self._run_shared if segments.loop.save_every else self._run_whole
        run(self.prepared.name_of(segments.loop), segments, journal)
        return segments.results()

    def _run_shared(self, node: str, segments: Segments, journal: Journal) -> None:
        context = self.context
        # While the code is the same, the loop has to be reached with the same values.
        code = context.compiled.code.digest
        entry = context.entry(node, "a saved loop", self.arguments.leaves, f"@{code}")
        if not entry.is_filled:
            entry.save(None)
        keeper = StoreKeeper(journal.store, partial(context.warn, node))
        shared = SharedLoop(node, segments, keeper, context.key(node), [journal.run])
        while not segments.is_finished:
            if context.autosave:
                context.autosave.save(now=context.scope.cancelled)
            context.check()
            with context.session.interrupts.sheltered():
                (state,) = shared.advance()
            context.emit_passes(
                node, state.done, segments.loop.iteration.limit, state.records or {}
            )

    def _run_whole(self, name: str, segments: Segments, journal: Journal) -> None:
        context, autosave = self.context, self.context.autosave
        assert autosave is not None
        # Two regions may each have a loop of the same function.
        name = name if name in context.compiled.by_id else f"{self.id}/{name}"

        def on_saved(passes: int, records: Records) -> None:
            context.emit_passes(name, passes, segments.loop.iteration.limit, records)

        whole = WholeLoop(segments, journal.run, context.key(name), self._origin, None, on_saved)
        autosave.resume(whole)
        while not segments.is_finished:
            if context.scope.cancelled:
                autosave.save(whole, now=True)
                context.check()
            with context.session.interrupts.sheltered():
                segments.advance()
                # Once some of its records are stored, all of them should be.
                has_some = bool(segments.history and whole.saved_passes)
                autosave.save(whole, now=has_some and segments.is_finished)

    def _origin(self) -> str:
        code = self.context.compiled.code.digest, self.prepared.executable.digest
        return fingerprint(code, jax.tree.leaves((self.prepared.data, self.arguments)))
