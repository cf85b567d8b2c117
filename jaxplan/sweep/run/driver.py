"""Running those of a config's trials that are missing from the store, and only those."""

import logging
import os
import re
from contextlib import AbstractContextManager, ExitStack, nullcontext
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxplan.core.errors import ConfigError
from jaxplan.core.identity import SETTINGS, Hasher
from jaxplan.core.identity.hashes import hash_text
from jaxplan.core.values import describe
from jaxplan.store.resuming.layouts import Layouts
from jaxplan.store.resuming.states import gather_state
from jaxplan.store.sweeps import SweepFolder
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.results.ranking import score
from jaxplan.sweep.results.tensorboard import TensorBoard
from jaxplan.sweep.run.batches import Batcher, check_objective
from jaxplan.sweep.run.dispatch import Dispatcher
from jaxplan.sweep.run.freshness import Witness
from jaxplan.sweep.run.jobs import Runner, jax_settings
from jaxplan.sweep.run.longer import go_on_from_shorter
from jaxplan.sweep.run.prune import Pruner
from jaxplan.sweep.run.record import asked_trials, describe_run
from jaxplan.sweep.run.recorder import OnRecord, Recorder, SweepListener
from jaxplan.sweep.trials.adoption import Adoption
from jaxplan.sweep.trials.experiment import imported, locate
from jaxplan.sweep.trials.groups import Group, Grouper, Work, check_objective_name
from jaxplan.sweep.trials.identity import output_types
from jaxplan.sweep.trials.space import SearchPoint, TrialSpace
from jaxplan.sweep.trials.table import Trials

Folder = str | os.PathLike[str]


class RunOptions(NamedTuple):
    """The arguments of `run_config` that say how to run."""

    ray: str | None = None
    rerun: bool = False
    shard: str | tuple[int, int] | None = None
    on_record: OnRecord | None = None
    tensorboard: bool = False
    only: tuple[int, str] | None = None
    """A run's number and a trial's id. Just that trial runs, as part of that run."""


def read_shard(shard: str | tuple[int, int] | None) -> tuple[int, int] | None:
    if shard is None:
        return None
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    if not (match := re.fullmatch(r" *(-?[0-9]{1,9}) */ *([0-9]{1,9}) *", text)):
        raise ConfigError(
            f"the shard {text!r} is not two whole numbers.", "Write I/N, such as 0/4."
        )
    index, count = map(int, match.groups())
    if not 0 <= index < count:
        fix = f"Count from 0: the last is {count - 1}/{count}." if count else "N must be 1 or more."
        raise ConfigError(f"the shard {index}/{count} is out of range.", fix)
    return index, count


def _cluster(address: str | None) -> AbstractContextManager[Runner | None]:
    if address is None:
        return nullcontext()
    try:
        import_module("ray")
    except ImportError as error:
        raise ConfigError("running on a cluster needs Ray.", "Install jaxplan[ray].") from error
    return import_module("jaxplan.sweep.run.cluster").connect(address)


class Driver:
    """Runs rounds of trials. Nothing is written until the first has passed its checks."""

    def __init__(
        self,
        config: Config,
        out: Folder | None,
        listener: SweepListener,
        options: RunOptions,
        resources: ExitStack,
    ) -> None:
        self._config, self._listener, self._options = config, listener, options
        self._resources, self._shard = resources, read_shard(options.shard)
        resources.enter_context(config.secrets.hiding())
        for key in ("search", "prune"):
            if self._shard and getattr(config.settings.sweep, key):
                raise config.place("sweep", key).error(
                    f"sweep.{key} compares all the trials, so it cannot run in shards.",
                    f"Run without --shard, perhaps with --ray; or remove it with '~sweep.{key}'.",
                )
        if not (options.on_record is None or callable(options.on_record)):
            raise ConfigError(f"on_record is {describe(options.on_record)}.", "Pass a function.")
        self.path = Path("runs", config.path.stem) if out is None else Path(out)
        self.folder: SweepFolder | None = None
        self._on_records: list[OnRecord] = [options.on_record] if options.on_record else []
        self.space = TrialSpace(config)
        self._board = TensorBoard(self.path, self.space.varying) if options.tensorboard else None
        self._met: set[str] = set()
        self._recorded = 0
        self._number, self._only = options.only or (0, "")
        self._total, self._done = len(self.share(self.space.count)), 0
        listener.compiling(True)
        resources.enter_context(jax_settings(config.settings).entered())
        self._source = locate(config)
        target = resources.enter_context(imported(self._source))
        self._experiment = Hasher(SETTINGS.portable)(target)
        self.grouper = Grouper(config, self.space, self._source, target)
        self._adoption = Adoption(self.path, config.settings)
        if jax.enable_x64.get_global() and "precision" not in config.settings.model_fields_set:
            logging.getLogger("jaxplan").warning(
                "JAX is set to 64 bits, but trials take their precision from the config, where "
                "the default is float32. Add precision: float64."
            )
        self._pruner = Pruner(config) if config.settings.sweep.prune else None
        self._opened: tuple[Dispatcher, Layouts] | None = None

    def share(self, count: int) -> np.ndarray:
        """The rows that are this process's to run."""
        index, shards = self._shard or (0, 1)
        return np.arange(index, count, shards)

    def identify(self, trials: Trials) -> tuple[list[Group], list[str]]:
        """The trials' groups, and their ids in order."""
        self._adoption.keep_seeds(trials)
        groups = self.grouper.groups(trials)
        if self._pruner:
            self._pruner.admit(groups)
        return groups, _in_order(groups)

    def run(self, trials: Trials) -> list[str]:
        """Run those that are not stored, and give the ids of all."""
        groups, ids = self.identify(trials)
        dispatcher, layouts = self._opened = self._opened or self._open(groups)
        folder, rows = self.folder, self.share(len(trials))
        assert folder is not None
        if self._adoption.rename(folder, groups):
            ids = _in_order(groups)
            if self._pruner:
                self._pruner.admit(groups)
        work, afresh = self.missing(groups, ids, rows)
        self.check_outputs([item.group for item in work])
        if afresh:  # What they read may be gone, so their old results are kept.
            layouts.drop_those_with(afresh)
            folder.erase(list(afresh), set_aside=not self._options.rerun)
        if not self._only:
            self._record(trials, groups, ids, rows)
        self._total -= len(rows) - sum(len(item.members) for item in work)
        self._listener.compiling(False)
        self._count(0)
        if not work:
            return ids
        if folder.others:
            wanted = set(ids) if self._pruner else {id for item in work for id in item.ids}
            gather_state(folder, wanted.__contains__)
        if self._shard:
            is_done = folder.completed(ids)
            is_done[rows] = True
            layouts.elsewhere = {ids[row] for row in np.flatnonzero(~is_done).tolist()}
        for item in work:
            go_on_from_shorter(folder, item, afresh)
        witness = Witness(folder.store, self.space, work, self.path)
        listeners = self._listener, self._on_records, self._count
        recorder = Recorder(self._config, folder, self._number, work, witness, *listeners)
        with witness.watching(is_here=self._options.ray is None):
            if self._pruner:
                self._pruner.run(folder, work, dispatcher.run, recorder)
            else:
                dispatcher.run(work, recorder)
        recorder.close()
        layouts.finish()
        return ids

    def _count(self, ended: int) -> None:
        self._done += ended
        self._listener.trials(self._done, self._total)

    def run_and_score(self, asked: list[SearchPoint]) -> list[float] | None:
        return self.scores(self.run(self.space.table(asked)))

    def scores(self, ids: list[str]) -> list[float] | None:
        """Each trial's objective, or None if a search cannot go on from these."""
        objective = self._config.settings.sweep.objective
        assert objective is not None
        if not ids or self.folder is None:
            return None
        outcomes = {outcome.trial: outcome for outcome in self.folder.find_outcomes(ids)}
        is_open = any(id not in outcomes or outcomes[id].status == "suspended" for id in ids)
        if is_open or self._only in outcomes:
            return None
        return [score(outcomes[id].codec, outcomes[id], objective.output) for id in ids]

    def _open(self, groups: list[Group]) -> tuple[Dispatcher, Layouts]:
        if not self.path.exists():
            self.check_outputs(groups)
        enter, config = self._resources.enter_context, self._config
        cluster = enter(_cluster(self._options.ray))
        folder = self.folder = enter(SweepFolder(self.path, write=True, shard=self._shard))
        if self._board:
            self._on_records.append(enter(self._board))
        layouts = Layouts(folder)
        batcher = Batcher(
            config, self._source, layouts, cluster is not None, bool(self._on_records)
        )
        rerun = self._options.rerun
        return Dispatcher(config.settings, folder.store, batcher, cluster, rerun), layouts

    def check_outputs(self, groups: list[Group]) -> None:
        """Trace one group now. The others are checked in turn, while earlier ones compile."""
        for group in groups:
            if (compiled := group.built.compiled) and compiled.is_pure:
                check_objective(self._config, output_types(compiled, group.bindings()))
                return

    def _record(
        self, trials: Trials, groups: list[Group], ids: list[str], rows: np.ndarray
    ) -> None:
        assert self.folder is not None
        own = [ids[row] for row in rows.tolist()] if self._shard else ids
        asked = asked_trials(trials, groups, own, rows)
        if self._number:
            self.folder.add_trials(self._number, asked._replace(positions=rows + self._recorded))
        else:
            record = describe_run(self._config, self._source, self.space, self._experiment, groups)
            signature = hash_text(f"{record['objective']} {''.join(ids)}")
            record["code"]["files"] |= self.grouper.files_read()
            self._number = self.folder.start_run(
                record | {"ray": self._options.ray}, asked, signature
            )
        self._recorded += len(trials)

    def missing(
        self, groups: list[Group], ids: list[str], rows: np.ndarray
    ) -> tuple[list[Work], set[str]]:
        """Each trial of `rows` once, without those whose results are stored, intact and right.

        Also the trials that have to start afresh, and not from what they have stored.
        """
        folder, afresh, is_due = self.folder, set[str](), np.zeros(len(ids), bool)
        own = [ids[row] for row in rows.tolist()] if self._shard else ids
        if self._only:
            is_due[[row for row, id in enumerate(ids) if id == self._only]] = True
        elif folder is None:
            is_due[rows] = True
        else:
            afresh = (set(own) if self._options.rerun else folder.stale(own)) - self._met
            if self._config.settings.sweep.search:  # It may ask for a trial twice.
                self._met.update(own)
            is_done = folder.completed(own)
            if afresh:
                is_done &= [id not in afresh for id in own]
            self._check_stored([own[row] for row in np.flatnonzero(is_done)[:1]])
            if self._pruner:
                upheld = self._pruner.upheld(folder, [id for id in own if id not in afresh])
                is_done |= [id in upheld for id in own]
            is_due[rows] = ~is_done
        if is_due.any() and len(set(ids)) < len(ids):  # A trial is its first row's to run.
            firsts: dict[str, int] = {}
            is_due &= [firsts.setdefault(id, row) == row for row, id in enumerate(ids)]
        work = [Work(group, np.flatnonzero(is_due[group.rows])) for group in groups]
        return [item for item in work if len(item.members)], afresh

    def _check_stored(self, ids: list[str]) -> None:
        """The objective may have been added since these trials ran."""
        if self.folder and self._config.settings.sweep.objective:
            for outcome in self.folder.find_outcomes(ids):
                name = self._config.settings.sweep.objective.output
                check_objective_name(self._config, outcome.codec.outline(outcome.outputs))
                check_objective(
                    self._config, {name: outcome.codec.decode_item(outcome.outputs, name)}
                )


def _in_order(groups: list[Group]) -> list[str]:
    if len(groups) == 1:
        return groups[0].ids
    ids = np.empty(sum(len(group.ids) for group in groups), object)
    for group in groups:
        ids[group.rows] = group.ids
    return ids.tolist()
