"""Running a config: what is missing from the store, and only that."""

import logging
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from importlib import import_module
from pathlib import Path

import jax

from jaxplan.core.errors import ConfigError
from jaxplan.core.identity import SETTINGS, Hasher
from jaxplan.store import Store, checkpoints
from jaxplan.store.origins import erase_runs
from jaxplan.store.results import (
    Outcome,
    add_trials,
    find_outcomes,
    save_outcomes,
    set_aside,
    start_sweep,
)
from jaxplan.store.values.codec import Unstorable
from jaxplan.sweep.config.document import plain
from jaxplan.sweep.config.read import Config, read_config
from jaxplan.sweep.results.load import Results
from jaxplan.sweep.results.ranking import score
from jaxplan.sweep.run.batches import check_objective
from jaxplan.sweep.run.dispatch import Dispatcher
from jaxplan.sweep.run.freshness import Witness, stale_trials
from jaxplan.sweep.run.jobs import Lane, Runner, jax_settings
from jaxplan.sweep.run.prune import Pruner
from jaxplan.sweep.run.record import describe_run
from jaxplan.sweep.run.search import search
from jaxplan.sweep.trials.adoption import Adoption
from jaxplan.sweep.trials.experiment import explain, imported, locate
from jaxplan.sweep.trials.groups import Group, Grouper, Work
from jaxplan.sweep.trials.identity import output_types
from jaxplan.sweep.trials.space import Trial, TrialSpace

Folder = str | os.PathLike[str]


class SweepListener:
    """Hears how a sweep goes, from any thread."""

    def trials(self, done: int, total: int) -> None:
        """Of the trials that were not stored already."""

    def passes(self, loop: str, count: int) -> None:
        """A loop has been saved."""


def run_config(
    path: Folder,
    overrides: Iterable[str] = (),
    out: Folder | None = None,
    ray: str | None = None,
    *,
    rerun: bool = False,
) -> Results:
    """Run a config's trials that the store `out` lacks, and give the results of them all.

    Args:
        path: the config, a YAML file.
        overrides: as on the command line, such as `["rate=0.1,0.2", "sweep.seeds=3"]`.
        out: the store's folder. The default is `runs/` and the config's name.
        ray: the address of a running Ray cluster, to spread the batches over.
        rerun: run every trial afresh, effects and cached kernels too, in place of what is stored.

    Raises:
        ConfigError: before any work, if the config is wrong. A trial that fails does not raise.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("square.py").write_text(
        ...     "import jaxplan as jp\\n"
        ...     "def build():\\n"
        ...     "    g = jp.Graph()\\n"
        ...     "    g.output(y=g.input('x') ** 2)\\n"
        ...     "    return g\\n"
        ... )
        >>> _ = Path("square.yaml").write_text("experiment: square.py:build")
        >>> jp.run_config("square.yaml", ["x=2.0,3.0"], out="squares").table()["y"].tolist()
        [4.0, 9.0]
    """
    return run_sweep(read_config(path, overrides), out, SweepListener(), ray, rerun=rerun)


def run_sweep(
    config: Config,
    out: Folder | None,
    progress: SweepListener,
    ray: str | None = None,
    only: tuple[int, str] | None = None,
    rerun: bool = False,
) -> Results:
    """With `only`, a run's number and a trial's id, just that trial runs, as part of that run."""
    space = TrialSpace(config)
    folder = Path("runs", config.path.stem) if out is None else Path(out)
    with ExitStack() as resources:
        resources.enter_context(jax_settings(config.settings).entered())
        driver = _Driver(config, space, folder, progress, ray, only, rerun, resources)
        if config.settings.sweep.search:
            search(config, space, driver.scores)
            driver.grouper.check_built()
        else:
            driver.run(space.all_trials())
        return Results(driver.store)


def _cluster(address: str | None) -> AbstractContextManager[Runner | None]:
    if address is None:
        return nullcontext()
    try:
        import_module("ray")
    except ImportError as error:
        raise ConfigError("running on a cluster needs Ray.", "Install jaxplan[ray].") from error
    return import_module("jaxplan.sweep.run.cluster").connect(address)


class _Driver:
    """Runs rounds of trials. Nothing is written until the first has passed its checks."""

    store: Store

    def __init__(
        self,
        config: Config,
        space: TrialSpace,
        folder: Path,
        progress: SweepListener,
        ray: str | None,
        only: tuple[int, str] | None,
        rerun: bool,
        resources: ExitStack,
    ) -> None:
        self._config, self._folder, self._progress = config, folder, progress
        self._ray, self._rerun, self._resources = ray, rerun, resources
        self._met: set[str] = set()
        self._number, self._only = only or (0, "")
        self._space, self._total, self._done = space, space.count, 0
        self._source = locate(config)
        build = resources.enter_context(imported(self._source))
        self._experiment = Hasher(SETTINGS.portable)(build)
        self.grouper = Grouper(config, space, build)
        self._adoption = Adoption(folder, config.settings)
        if jax.enable_x64.get_global() and "precision" not in config.settings.model_fields_set:
            logging.getLogger("jaxplan").warning(
                "JAX is set to 64 bits, but trials take their precision from the config, where "
                "the default is float32. Add precision: float64."
            )
        self._dispatcher: Dispatcher | None = None
        self._pruner = Pruner(config) if config.settings.sweep.prune else None

    def run(self, trials: list[Trial]) -> None:
        self._adoption.keep_seeds(trials)
        groups = self.grouper.groups(trials)
        if self._pruner:
            self._pruner.admit(groups)
        dispatcher = self._dispatcher = self._dispatcher or self._open(groups)
        if self._adoption.rename(self.store, groups) and self._pruner:
            self._pruner.admit(groups)
        work, stale = self._missing(groups)
        self._check_outputs([item.group for item in work])
        if stale and not self._rerun:  # What they read may be gone, and they could not be remade.
            set_aside(self.store, list(stale))
        if stale:
            erase_runs(self.store, stale)
        if not self._only:
            self._record(groups, trials)
        self._total -= len(trials) - sum(len(item.members) for item in work)
        self._progress.trials(self._done, self._total)
        run = dispatcher.run
        batches = self._pruner.run(self.store, work, run) if self._pruner else run(work)
        witness = Witness(self.store, self._space, work)
        with witness.watching(is_here=self._ray is None), closing(batches):
            for lanes in filter(None, batches):
                self._save(witness.vouched(lanes))

    def scores(self, trials: list[Trial]) -> list[float] | None:
        self.run(trials)
        objective, ids = self._config.settings.sweep.objective, [trial.id for trial in trials]
        assert objective is not None
        found = {outcome.trial: outcome for outcome in find_outcomes(self.store, ids)}
        is_open = any(id not in found or found[id].status == "suspended" for id in ids)
        if is_open or self._only in found:
            return None
        return [score(self.store.codec, found[id], objective.output) for id in ids]

    def _open(self, groups: list[Group]) -> Dispatcher:
        if not self._folder.exists():
            self._check_outputs(groups)
        cluster = self._resources.enter_context(_cluster(self._ray))
        self.store = self._resources.enter_context(Store(self._folder, write=True))
        passes = self._progress.passes
        return Dispatcher(self._config, self._source, self.store, cluster, passes, self._rerun)

    def _check_outputs(self, groups: list[Group]) -> None:
        """Trace one group now. The others are checked in turn, while earlier ones compile."""
        for built, members in groups:
            if built.compiled and built.compiled.is_pure:
                check_objective(self._config, output_types(built.compiled, members[0].bindings))
                return

    def _record(self, groups: list[Group], trials: list[Trial]) -> None:
        rows = ((t.id, {n: param.written for n, param in t.params.items()}, t.seed) for t in trials)
        if self._number:
            add_trials(self.store, self._number, rows)
        else:
            count = self._space.count
            record = describe_run(self._config, self._source, self._experiment, groups, count)
            self._number = start_sweep(self.store, record | {"ray": self._ray}, rows)

    def _missing(self, groups: list[Group]) -> tuple[list[Work], set[str]]:
        """Each trial once, without those whose results are stored, intact and still right.

        Also the trials that have to start afresh, and not from what they have stored.
        """
        ids = [member.trial.id for group in groups for member in group.members]
        stale: set[str] = set()
        if self._only:
            seen = set(ids) - {self._only}
        else:
            outcomes = list(find_outcomes(self.store, ids))
            stale = set(ids) if self._rerun else stale_trials(self.store, outcomes)
            stale -= self._met  # A search may ask for a trial twice.
            self._met.update(ids)
            outcomes = [x for x in outcomes if x.trial not in stale and self._is_intact(x)]
            seen = {x.trial for x in outcomes if x.status == "completed"}
            objective = self._config.settings.sweep.objective
            if objective and (stored := next((x for x in outcomes if x.trial in seen), None)):
                value = self.store.codec.decode_item(stored.outputs, objective.output)
                check_objective(self._config, {objective.output: value})
            if self._pruner:
                seen |= self._pruner.upheld(self.store, outcomes)
        work = []
        for group in groups:
            if members := {m.trial.id: m for m in group.members if m.trial.id not in seen}:
                seen.update(members)
                work.append(Work(group, list(members.values())))
        return work, stale

    def _is_intact(self, outcome: Outcome) -> bool:
        return all(map(self.store.codec.is_intact, (outcome.outputs, outcome.notes)))

    def _save(self, lanes: list[Lane]) -> None:
        store, run = self.store, {"run": self._number}
        no_notes = store.codec.encode(run)

        def outcome(lane: Lane) -> Outcome:
            try:
                notes = (
                    store.codec.encode(plain(run | lane.notes), True) if lane.notes else no_notes
                )
                return Outcome(
                    lane.trial, lane.status, store.codec.encode(lane.outputs, True), notes
                )
            except Unstorable as error:
                return outcome(Lane.failed(lane.trial, explain(error)))

        save_outcomes(store, list(map(outcome, lanes)))
        completed = [lane for lane in lanes if lane.status == "completed"]
        if completed and store.has_table("checkpoints"):
            checkpoints.forget(store, [lane.trial for lane in completed])
        self._done += len(lanes)
        self._progress.trials(self._done, self._total)
        if completed:  # With effects, an output's shape is not known any sooner.
            check_objective(self._config, completed[0].outputs)
