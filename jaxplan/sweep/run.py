"""Running a config: what is missing from the store, and only that."""

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import jax

from jaxplan.store import Store
from jaxplan.store.results import finished_rows, save_outcomes, start_sweep
from jaxplan.sweep.config import Config, read_config
from jaxplan.sweep.experiment import imported
from jaxplan.sweep.groups import Group, group_trials
from jaxplan.sweep.lanes import run_groups
from jaxplan.sweep.results import Results
from jaxplan.sweep.trials import Design, Trial

Progress = Callable[[int, int], None]
"""Takes how many trials have finished, and how many had to run."""


def run_config(
    path: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
) -> Results:
    """Run a config's trials that the store `out` lacks, and give the results of them all.

    Args:
        overrides: as on the command line, such as `["rate=0.1,0.2", "sweep.seeds=3"]`.
        out: the store's folder. The default is `runs/` and the config's name.

    Raises:
        ConfigError: before any work, if the config is wrong. A trial that fails does not raise.
    """
    return run_sweep(read_config(path, overrides), out, lambda done, total: None)


def run_sweep(config: Config, out: str | os.PathLike[str] | None, progress: Progress) -> Results:
    settings = config.settings
    trials = Design(config).all_trials()
    with jax.enable_x64(settings.precision == "float64"), imported(config) as build:
        groups = group_trials(config, build, trials)
        with Store(Path("runs", config.path.stem) if out is None else out, write=True) as store:
            number = _start(store, config, trials)
            missing = _missing(store, number, groups)
            done, total = 0, sum(len(group.members) for group in missing)
            progress(done, total)
            with closing(run_groups(missing, settings, store.codec)) as batches:
                for outcomes in batches:
                    save_outcomes(store, outcomes)
                    done += len(outcomes)
                    progress(done, total)
            return Results(store)


def _start(store: Store, config: Config, trials: list[Trial]) -> int:
    settings, objective = config.settings, config.settings.sweep.objective
    record = {
        "config": str(config.path.absolute()),
        "experiment": str(settings.experiment),
        "precision": str(settings.precision),
        "objective": objective and {k: str(v) for k, v in objective if v is not None},
        "trials": len(trials),
    }
    rows = (
        (trial.id, {name: param.written for name, param in trial.params.items()}, trial.seed)
        for trial in trials
    )
    return start_sweep(store, record, rows)


def _missing(store: Store, sweep: int, groups: list[Group]) -> list[Group]:
    """`groups` with each trial once, and without those whose results are stored and intact."""
    seen = {
        outcome.trial
        for _, _, outcome in finished_rows(store, sweep)
        if outcome.status == "completed"
        and store.codec.is_intact(outcome.outputs)
        and store.codec.is_intact(outcome.notes)
    }
    missing = []
    for group in groups:
        members = {m.trial.id: m for m in group.members if m.trial.id not in seen}
        seen.update(members)
        if members:
            missing.append(replace(group, members=list(members.values())))
    return missing
