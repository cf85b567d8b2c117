"""Going on with the unfinished trials of an earlier release, whose ids were hashed in another way.

Such a trial has effects in its journal that must not happen again. It is recognised by its
experiment, parameters, seed and inputs, and keeps its old id for as long as its new one holds.
"""

from itertools import count, takewhile
from pathlib import Path

from jaxplan.store.database import FILE
from jaxplan.store.journal import open_journal
from jaxplan.store.origins import journaled_trials, load_adopted, save_adopted
from jaxplan.store.resuming.states import gather_state
from jaxplan.store.runs import inputs_digest
from jaxplan.store.sweeps import SweepFolder
from jaxplan.sweep.config.schema import Settings
from jaxplan.sweep.trials.groups import Group
from jaxplan.sweep.trials.table import Trial, Trials


class Adoption:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._old: dict[str, str] = {}
        """The ids of the trials that are waiting or adopted, by their parameters and seed."""
        if (folder / FILE).is_file():
            with SweepFolder(folder) as parts:
                self._find(parts, settings)

    def _find(self, parts: SweepFolder, settings: Settings) -> None:
        store, sweeps = parts.store, map(parts.find_run, count(1))
        for sweep in takewhile(lambda found: found and "statuses" not in found.settings, sweeps):
            if sweep and sweep.settings.get("experiment") == settings.experiment:
                for id, params, seed in journaled_trials(store, sweep.number):
                    self._old[_key(params, seed)] = id
        if not self._old:
            return
        outcomes = parts.find_outcomes(list(self._old.values()))
        done = {outcome.trial for outcome in outcomes if outcome.status == "completed"}
        done.difference_update(load_adopted(store).values())
        self._old = {key: id for key, id in self._old.items() if id not in done}

    def keep_seeds(self, trials: Trials) -> None:
        """In the first release, random draws shared one seed."""
        if self._old and trials.own_seeds is not None:
            for row, trial in enumerate(trials):
                if self._old_id(trial):
                    trials.own_seeds[row] = trial.seed

    def rename(self, folder: SweepFolder, groups: list[Group]) -> bool:
        """Give the adopted trials their old ids. False if there can be none."""
        if not self._old:
            return False
        gather_state(folder, set(self._old.values()).__contains__)
        store, parts = folder.store, (folder.store, *folder.others)
        adopted = {new: old for part in parts for new, old in load_adopted(part).items()}
        taken = set(adopted.values())
        for group in groups:
            compiled = group.built.compiled
            for member, id in enumerate(group.ids):
                old = self._old_id(group.trial(member))
                if old and old not in taken and compiled and not compiled.is_pure:
                    inputs = inputs_digest(compiled, compiled.bind(group.bindings(member)))
                    with open_journal(store, old) as journal:
                        is_same = journal.identity and journal.identity["inputs"] == inputs
                    if is_same:
                        save_adopted(store, {id: old})
                        adopted[id] = old
                        taken.add(old)
                group.ids[member] = adopted.get(id, id)
        return True

    def _old_id(self, trial: Trial) -> str | None:
        written = {name: param.written for name, param in trial.params.items()}
        return self._old.get(_key(written, trial.seed))


def _key(params: dict[str, object], seed: int) -> str:
    return repr((sorted(params.items()), seed))
