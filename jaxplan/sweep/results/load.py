"""The stored results of a run, read back."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

import numpy as np

from jaxplan.core.errors import ConfigError, StoreError
from jaxplan.store.sweeps import SweepFolder
from jaxplan.store.sweeps.listing import STATUS_NAMES, Listing, list_trials
from jaxplan.sweep.results.cells import Columns, param_codes
from jaxplan.sweep.results.ranking import Ranking, Scores, is_capped, order, outdated, scores
from jaxplan.sweep.results.table import as_frame, statistics, table_columns, unranked_column
from jaxplan.sweep.results.trial import TrialResult

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")


class _Lazy(Sequence[T]):
    """A sequence that makes an item when it is asked for."""

    def __init__(self, count: int, make: Callable[[int], T]) -> None:
        self._places, self._make = range(count), make

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        places = self._places[index]
        return list(map(self._make, places)) if isinstance(places, range) else self._make(places)


class Ranked(NamedTuple):
    trial: TrialResult
    value: float | None
    """Its objective, if there is one."""
    mean: float | None
    """The mean over its point's seeds, if that decides."""
    is_sound: bool
    """Whether its loops finished and its objective is finite. The others come last."""


class Results(Sequence[TrialResult]):
    """A sequence of the trials that have ended, in the config's order.

    `jp.run_config` and `jp.load` give one. `folder` is the store that it was read from.
    """

    def __init__(self, folder: SweepFolder, all_runs: bool = False, running: bool = False) -> None:
        self.folder: Path = folder.folder
        self._listing: Listing = list_trials(folder, all_runs, running)
        self._is_outdated = outdated(self._listing)
        self._goal = goal[0] if (goal := objective(self)) else None

    def __len__(self) -> int:
        return len(self._listing)

    def __iter__(self) -> Iterator[TrialResult]:
        return map(self._trial, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> TrialResult: ...
    @overload
    def __getitem__(self, index: slice) -> list[TrialResult]: ...
    def __getitem__(self, index: Any) -> Any:
        return _Lazy(len(self), self._trial)[index]

    def _trial(self, row: int) -> TrialResult:
        return TrialResult(self._listing, row, self._goal, bool(self._is_outdated[row]))

    def __repr__(self) -> str:
        return f"<results of {len(self)} trials in {self.folder}>"

    @property
    def provenance(self) -> dict[str, Any]:
        """When the latest run started, and its versions, device, precision and git commit."""
        return {"started": self._listing.sweeps[-1].started} | settings(self)["provenance"]

    def table(self) -> "pd.DataFrame":
        """A row for each trial, with a column for each parameter and output. Names are dotted.

        An output whose name is taken is `outputs.name`, and such a parameter is `params.name`.
        Models' weights are left out, and a loop's status is its name, such as `"DONE"`.
        """
        return as_frame(columns(self))

    def summary(self) -> "pd.DataFrame":
        """Statistics of each scalar output of the completed trials, over seeds and random draws.

        Returns:
            A row for each output, so that `summary.loc["loss", "mean"]` is a number. If other
            parameters are swept, there is one for each point and output, and the index has a level
            for each such parameter before `output`. The columns are `count`, `mean`, `std` (with
            n - 1), `min`, `5%`, `25%`, `50%`, `75%`, `95%` and `max`. These leave out values that
            are not finite, and those of unranked trials, which `not_finite` and `unranked` count.
        """
        return statistics(self._listing, self._goal, self._is_outdated)

    def share(self, index: int, count: int) -> "Results":
        """Only the trials that are the share of `--shard index/count`."""
        is_own = self._listing.positions() % count == index
        share = copy.copy(self)
        share._listing, share._is_outdated = self._listing.take(is_own), self._is_outdated[is_own]
        for cached in ("_scores", "_order"):
            vars(share).pop(cached, None)
        return share

    def best(self) -> TrialResult:
        """The best trial by the objective. With `over_seeds: mean`, the best of the best mean.

        It is of the latest code, its objective is finite, and its loops have finished.

        Raises:
            StoreError: if no trial is all that.
        """
        if not settings(self)["objective"] and len(self) > 1:
            raise ConfigError(
                "the run has no objective, so no trial is the best.",
                "Add sweep: {objective: {minimize: OUTPUT}} to the config, and run it again.",
            )
        if not (ranked := ranking(self)):
            raise StoreError("no trial has completed.", "The column 'error' of table() says why.")
        trial, _, _, is_sound = ranked[0]
        if objective(self) and not is_sound:
            raise StoreError(
                f"no trial can be ranked. In trial {trial.id}, {trial.unranked}.",
                "The column 'unranked' of table() says why for each.",
            )
        return trial

    @cached_property
    def _scores(self) -> Scores:
        return scores(self._listing, self._goal, self._is_outdated)

    @cached_property
    def _order(self) -> Ranking:
        _, sign, how = objective(self) or (None, 1, "best")
        return order(self._listing, self._scores, sign, how, self._is_outdated)

    def _ranked(self, place: int) -> Ranked:
        (rows, points, means), (_, is_sound, values) = self._order, self._scores
        row = int(rows[place])
        value = None if values is None else float(values[row])
        mean = None if points is None or means is None else float(means[points[row]])
        return Ranked(self._trial(row), value, mean, bool(is_sound[row]))


def load(folder: str | os.PathLike[str], all_runs: bool = False, running: bool = False) -> Results:
    """Read the results of a sweep, even while it is running.

    Args:
        folder: the store that `jaxplan run` or `jp.run_config` wrote.
        all_runs: give the trials of every run into it, and not only of the latest.
        running: also give the trials that are running, or were when their process was killed.
            They have the status `"running"`, no outputs, and their `curves()` so far.

    Raises:
        StoreError: if the folder holds no run, or what it holds is damaged.
    """
    with SweepFolder(folder) as opened:
        return Results(opened, all_runs, running)


def settings(results: Results) -> dict[str, Any]:
    return results._listing.sweeps[-1].settings


def objective(results: Results) -> tuple[str, int, str] | None:
    """The output's name; 1 to minimize it or -1 to maximize it; and how seeds count."""
    if not (found := settings(results)["objective"]):
        return None
    direction, sign = ("minimize", 1) if "minimize" in found else ("maximize", -1)
    return found[direction], sign, found["over_seeds"]


def ranking(results: Results) -> Sequence[Ranked]:
    """The completed trials of the latest code, best first."""
    return _Lazy(len(results._scores.rows), results._ranked)


def counts(results: Results) -> Counter[str]:
    """How many trials have each status."""
    numbers = np.bincount(results._listing.statuses, minlength=len(STATUS_NAMES)).tolist()
    return +Counter(dict(zip(STATUS_NAMES, numbers, strict=True)))


def with_problems(results: Results) -> list[TrialResult]:
    """The trials that failed, are suspended, or have unfinished loops."""
    listing = results._listing
    has_one = listing.has_status("failed") | listing.has_status("suspended") | is_capped(listing)
    return list(map(results._trial, np.flatnonzero(has_one).tolist()))


def unranked_count(results: Results) -> int:
    """How many of the trials in `ranking` are not sound."""
    return len(results._scores.rows) - int(results._scores.is_sound.sum())


def has_no_best(results: Results) -> bool:
    """Whether a run with an objective has ended without a trial that can be ranked by it."""
    if not objective(results) or counts(results).keys() & {"suspended", "running"}:
        return False
    return not results._scores.is_sound.any()


def leaders(results: Results, count: int) -> list[Ranked]:
    """The best trials. Where means decide, a point of the sweep appears once, by its best seed."""
    rows, points, _ = results._order
    places = np.arange(len(rows))
    if points is not None:
        places = np.sort(np.unique(points[rows], return_index=True)[1])
    return list(map(results._ranked, places[:count].tolist()))


def swept_names(results: Results) -> set[str]:
    """The dotted names of the parameters that differ between trials, and `seed` if that does."""
    seeds = results._listing.seeds()
    return set(param_codes(results._listing)) | ({"seed"} if (seeds != seeds[:1]).any() else set())


def unranked(results: Results) -> np.ndarray:
    """Each trial's `unranked`."""
    return unranked_column(results._listing, results._goal, results._is_outdated)


def columns(results: Results) -> Columns:
    """The table of results. A cell that a trial lacks is masked, or None."""
    return table_columns(results._listing, results._goal, results._is_outdated)
