"""Where each group's trials run: on a runner's lanes, or beside the store."""

import logging
from collections.abc import Callable

from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.lowering.region import saved_loops
from jaxplan.store import Store
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.run.batches import Batcher
from jaxplan.sweep.run.durable import Durable, Pause
from jaxplan.sweep.run.jobs import Finished, Lane, Runner
from jaxplan.sweep.run.lanes import Threads
from jaxplan.sweep.trials.experiment import Source
from jaxplan.sweep.trials.groups import Work


class Dispatcher:
    """`cluster` runs the plain batches, if there is one. Only this process writes the store."""

    def __init__(
        self,
        config: Config,
        source: Source,
        store: Store,
        cluster: Runner | None,
        on_passes: Callable[[str, int], None],
        rerun: bool = False,
    ) -> None:
        self._batcher = Batcher(config, source, is_remote=cluster is not None)
        self._cluster = cluster
        self._runner = cluster or Threads(self._batcher.graphs)
        self._durable = Durable(store, config.settings, self._batcher.graphs, on_passes, rerun)
        self._said: set[str] = set()

    def run(self, work: list[Work], pause: Pause | None = None) -> Finished:
        plain, saved, effectful = [], [], []
        for item in work:
            built = item.group.built
            if built.compiled is None:
                yield [Lane.failed(member.trial.id, built.error or "") for member in item.members]
            elif not built.compiled.is_pure:
                effectful.append(item)
            elif pause or self._saves(built.compiled):
                saved.append(item)
            else:
                plain.append(item)
        if plain:
            yield from self._runner.run(self._batcher.jobs(plain, self._runner))
        self._durable.pause = pause
        yield from self._durable.run_saved(self._batcher.jobs(saved, self._durable.threads))
        yield from self._durable.run_effects(effectful)

    def _saves(self, compiled: CompiledGraph) -> bool:
        """Whether some loop will be saved. Each that asks for it and will not be is reported."""
        honoured, refused = saved_loops(compiled.definition.body.nodes)
        if self._cluster:
            why = "save_every of loop {!r} is not honoured: a cluster's workers have no store."
            refused |= {loop: why.format(loop) for loop in honoured}
        for loop in refused.keys() - self._said:
            logging.getLogger("jaxplan").warning(refused[loop])
        self._said.update(refused)
        return bool(honoured) and not self._cluster
