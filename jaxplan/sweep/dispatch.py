"""Where each group's trials run: on a runner's lanes, or beside the store."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from jaxplan.graph.walk import all_nodes
from jaxplan.program import Program
from jaxplan.store import Store
from jaxplan.sweep.batches import Batcher
from jaxplan.sweep.config import Config
from jaxplan.sweep.experiment import Source
from jaxplan.sweep.groups import Work
from jaxplan.sweep.jobs import Finished, Lane, Runner
from jaxplan.sweep.lanes import Threads

if TYPE_CHECKING:
    from jaxplan.sweep.durable import Durable, Pause


class Dispatcher:
    """`cluster` runs the plain batches, if there is one. Only this process writes the store."""

    def __init__(
        self,
        config: Config,
        source: Source,
        store: Store,
        cluster: Runner | None,
        on_passes: Callable[[str, int], None],
    ) -> None:
        self._config, self._store, self._on_passes = config, store, on_passes
        self._batcher = Batcher(config, source)
        self._cluster = cluster
        self._runner = cluster or Threads(self._batcher.programs)
        self._said: set[str] = set()

    @cached_property
    def _durable(self) -> "Durable":
        from jaxplan.sweep.durable import Durable  # Most sweeps never need the shell.

        return Durable(self._store, self._config.settings, self._batcher.programs, self._on_passes)

    def run(self, work: list[Work], pause: "Pause | None" = None) -> Finished:
        plain, saved, effectful = [], [], []
        for item in work:
            built = item.group.built
            if built.program is None:
                yield [Lane.failed(member.trial.id, built.error or "") for member in item.members]
            elif not built.program.is_pure:
                effectful.append(item)
            elif pause or self._saves(built.program):
                saved.append(item)
            else:
                plain.append(item)
        if plain:
            yield from self._runner.run(self._batcher.jobs(plain, self._runner))
        if saved or effectful:
            durable = self._durable
            durable.pause = pause
            yield from durable.run_saved(self._batcher.jobs(saved, durable.threads))
            yield from durable.run_effects(effectful)

    def _saves(self, program: Program) -> bool:
        """Whether some loop will be saved. Each that asks for it and will not be is reported."""
        nodes = all_nodes(program.definition.body.nodes)
        if not any(getattr(node, "save_every", None) for node in nodes):
            return False
        from jaxplan.shell.lanes import saved_loops

        honoured, refused = saved_loops(program.definition)
        if self._cluster:
            refused |= dict.fromkeys(honoured, "a cluster's workers do not write the store.")
        for loop in refused.keys() - self._said:
            logging.getLogger("jaxplan").warning("Loop %r is not saved: %s", loop, refused[loop])
        self._said.update(refused)
        return bool(honoured) and not self._cluster
