"""A search by Optuna, a batch of lanes at a time.

Optuna keeps no state on disk. Its sampler is seeded, so a rerun asks the same questions, and the
store has the answers to those that it asked before.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jaxplan.sweep.config.read import Config
from jaxplan.sweep.config.schema import Distribution
from jaxplan.sweep.results.ranking import badness, over_seeds
from jaxplan.sweep.trials.axes import Axis
from jaxplan.sweep.trials.draws import quantile
from jaxplan.sweep.trials.space import SearchPoint, TrialSpace

Scores = Callable[[list[SearchPoint]], list[float] | None]
"""Runs trials, and gives each one's objective; or None, if some have yet to finish."""
_TAIL = 1e-9
"""The share at each end of a normal distribution that is not searched: beyond six deviations."""


def search(config: Config, trial_space: TrialSpace, scores: Scores) -> None:
    """Each point of the rest of the sweep has its own study, and their batches run together."""
    sweep = config.settings.sweep
    assert sweep.search is not None
    assert sweep.objective is not None
    seed = config.settings.seed if sweep.search.seed is None else sweep.search.seed
    batch = min(sweep.search.batch, sweep.lanes or sweep.search.batch)
    sign = 1 if sweep.objective.minimize else -1
    with _optuna(config) as optuna:
        space = {
            ".".join(axis.key): _distribution(optuna.distributions, distribution, axis.size)
            for axis, distribution in trial_space.searched
        }
        with warnings.catch_warnings(action="ignore"):  # Some versions call the liar experimental.
            samplers = [
                optuna.samplers.TPESampler(seed=seed % 2**32, constant_liar=True)
                for _ in trial_space.points
            ]
        studies = [optuna.create_study(sampler=sampler) for sampler in samplers]

        for start in range(0, sweep.search.samples, batch):
            asked, trials = [], []
            for point, study in zip(trial_space.points, studies, strict=True):
                for _ in range(min(batch, sweep.search.samples - start)):
                    asked.append((study, question := study.ask(space)))
                    values = [
                        (axis, _value(axis, distribution, question.params[".".join(axis.key)]))
                        for axis, distribution in trial_space.searched
                    ]
                    trials.append(SearchPoint(point, values))
            if (found := scores(trials)) is None:
                return
            seeds = len(trial_space.seeds)
            for number, (study, question) in enumerate(asked):
                own = [badness(x, sign) for x in found[number * seeds : (number + 1) * seeds]]
                study.tell(question, over_seeds(own, sweep.objective.over_seeds))


@contextmanager
def _optuna(config: Config) -> Iterator[Any]:
    try:
        import optuna
    except ImportError as error:
        fix = "Install jaxplan[optuna], or write random in place of search."
        raise config.place("sweep", "search").error("a search needs Optuna.", fix) from error
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield optuna
    finally:
        optuna.logging.set_verbosity(verbosity)


def _distribution(kinds: Any, distribution: Distribution, options: int) -> Any:
    if distribution.choice:  # By number, because Optuna's choices cannot be lists or files.
        return kinds.CategoricalDistribution(range(options))
    if distribution.is_normal:  # Optuna needs bounds, so it searches the quantiles.
        return kinds.FloatDistribution(_TAIL, 1 - _TAIL)
    kind = kinds.IntDistribution if distribution.is_integer else kinds.FloatDistribution
    return kind(*distribution.numbers, log=distribution.is_log)


def _value(axis: Axis, distribution: Distribution, suggested: Any) -> Any:
    """The parameter's value, from what Optuna suggested for `_distribution`."""
    if distribution.choice:
        return axis.values()[suggested]
    return quantile(distribution, suggested) if distribution.is_normal else suggested
