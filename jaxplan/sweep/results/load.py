"""The stored results of a run, read back."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from jaxplan.core.errors import ConfigError, StoreError, suggest
from jaxplan.core.status import Unfinished
from jaxplan.store import Codec, Store, checkpoints
from jaxplan.store.questions import Question
from jaxplan.store.results import Row, find_sweep, finished_rows
from jaxplan.sweep.results.ranking import badness, notes_of, objective_value, outdated, over_seeds

if TYPE_CHECKING:
    import pandas as pd


class TrialResult:
    """One trial of a sweep, as it is stored: what it was given, how it ended, and its outputs."""

    __slots__ = ("_codec", "_goal", "_is_outdated", "_row", "_value")

    def __init__(self, codec: Codec, row: Row, goal: str | None, is_outdated: bool) -> None:
        self._codec, self._row, self._goal, self._is_outdated = codec, row, goal, is_outdated
        self._value: float | None = None

    @property
    def id(self) -> str:
        """A hash of its code, parameters, seed and settings."""
        return self._row.outcome.trial

    @property
    def params(self) -> dict[str, Any]:
        """Its parameters, nested and written as in the config."""
        return self._codec.decode(self._row.params)

    @property
    def seed(self) -> int:
        """The seed that its PRNG keys came from."""
        return self._row.seed

    @property
    def status(self) -> str:
        """`"completed"`, `"failed"`, `"suspended"` or `"pruned"`."""
        return self._row.outcome.status

    @property
    def error(self) -> str | None:
        """Why it failed, or None if it did not."""
        return notes(self).get("error") if self.status == "failed" else None

    @property
    def capped(self) -> tuple[Unfinished, ...]:
        """The ids of the loops that ended unfinished. In a map, an id's `rows` counts the rows."""
        found = notes(self)
        rows = {loop: tuple(counts) for loop, counts in found.get("rows", {}).items()}
        return tuple(Unfinished(loop, rows.get(loop)) for loop in found.get("capped", ()))

    @property
    def unranked(self) -> str | None:
        """Why the trial's outputs cannot be the best, if its `status` does not say. Else None."""
        if self._is_outdated:
            return "made by older code or data"
        reasons = [
            f"loop {loop!r} is unfinished (capped or failed)"
            + (" in {} of {} rows".format(*loop.rows) if loop.rows else "")
            for loop in self.capped
        ]
        with suppress(ConfigError):  # An objective that is no number is for `best()` to refuse.
            if self.status == "completed" and self._goal and not math.isfinite(self._objective()):
                value = self._objective() if self._goal in outline(self) else "missing"
                reasons.append(f"objective {self._goal!r} is {value}")
        return "; ".join(reasons) or None

    def _objective(self) -> float:
        if self._value is None:
            assert self._goal is not None
            self._value = objective_value(self._codec, self._row.outcome, self._goal)
        return self._value

    @property
    def pending(self) -> list[Question]:
        """What a suspended trial has asked: each question has an `id` and a `prompt`."""
        return [Question(*question) for question in notes(self).get("pending", ())]

    @property
    def outputs(self) -> dict[str, Any]:
        """All its outputs by name, with NumPy arrays. A module is a dict of its fields."""
        return self._codec.decode(self._row.outcome.outputs)

    def output(self, name: str, like: Any = None) -> Any:
        """One output. A module is a dict of its fields, unless `like` is a skeleton for it.

        Raises:
            StoreError: if `like` differs from what was stored in a shape or in a static part, such
                as an activation function.
        """
        try:
            return self._codec.decode_item(self._row.outcome.outputs, name, like)
        except KeyError:
            fix = suggest(name, outline(self), "outputs")
            if self.status != "completed":
                fix = f"It failed: {self.error}" if self.error else f"It is {self.status}."
            raise StoreError(f"trial {self.id} has no output {name!r}.", fix) from None

    def curves(self) -> dict[str, dict[str, Any]]:
        """What each loop that was saved has recorded: columns by name, and their `pass`."""
        with Store(self._codec.folder) as store:
            return checkpoints.curves(store, self.id)

    def __repr__(self) -> str:
        status = f"{self.status} ({why})" if (why := self.unranked) else self.status
        return f"<trial {self.id}: {status}, params={self.params}, seed={self.seed}>"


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

    def __init__(self, store: Store, all_runs: bool = False) -> None:
        if (latest := find_sweep(store)) is None:
            raise StoreError(f"the store {store.folder} holds no run.", "Run a config into it.")
        self._sweep = latest
        self.folder: Path = store.folder
        rows = finished_rows(store, None if all_runs else latest.number)
        old = outdated(store, latest, rows) if all_runs else set()
        goal = found[0] if (found := objective(self)) else None
        self._trials = [TrialResult(store.codec, r, goal, r.outcome.trial in old) for r in rows]

    def __len__(self) -> int:
        return len(self._trials)

    def __iter__(self) -> Iterator[TrialResult]:
        return iter(self._trials)

    @overload
    def __getitem__(self, index: int) -> TrialResult: ...
    @overload
    def __getitem__(self, index: slice) -> list[TrialResult]: ...
    def __getitem__(self, index: Any) -> Any:
        return self._trials[index]

    def __repr__(self) -> str:
        return f"<results of {len(self)} trials in {self.folder}>"

    @property
    def provenance(self) -> dict[str, Any]:
        """When the latest run started, and its versions, device, precision and git commit."""
        return {"started": self._sweep.started} | settings(self)["provenance"]

    def table(self) -> "pd.DataFrame":
        """A row for each trial, with a column for each parameter and output. Names are dotted.

        An output whose name is taken is `outputs.name`, and such a parameter is `params.name`.
        """
        import pandas as pd

        return pd.DataFrame(columns(self))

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
        if not self._ranking:
            raise StoreError("no trial has completed.", "The column 'error' of table() says why.")
        trial, _, _, is_sound = self._ranking[0]
        if objective(self) and not is_sound:
            raise StoreError(
                f"no trial can be ranked. In trial {trial.id}, {trial.unranked}.",
                "The column 'unranked' of table() says why for each.",
            )
        return trial

    @cached_property
    def _ranking(self) -> list[Ranked]:
        trials = [trial for trial in self if not trial._is_outdated]
        completed = [trial for trial in trials if trial.status == "completed"]
        if not (goal := objective(self)):
            entries = (Ranked(trial, None, None, not trial.capped) for trial in completed)
            return sorted(entries, key=lambda entry: not entry.is_sound)
        _, sign, how = goal
        scores = {t: math.nan if notes(t).get("capped") else t._objective() for t in trials}
        points: dict[bytes, list[float]] = defaultdict(list)
        for trial, value in scores.items():
            points[trial._row.params].append(value)
        if how != "mean" or not 1 < len(points) < len(trials):
            points.clear()
        means = {point: sum(found) / len(found) for point, found in points.items()}
        worth = {p: over_seeds([badness(x, sign) for x in xs], how) for p, xs in points.items()}

        def order(trial: TrialResult) -> tuple[bool, float, float]:
            is_sound, own = math.isfinite(scores[trial]), badness(trial._objective(), sign)
            return not is_sound, worth.get(trial._row.params, 0.0), own

        return [
            Ranked(t, t._objective(), means.get(t._row.params), math.isfinite(scores[t]))
            for t in sorted(completed, key=order)
        ]


def load(folder: str | os.PathLike[str], all_runs: bool = False) -> Results:
    """Read the results of a sweep, even while it is running.

    Args:
        folder: the store that `jaxplan run` or `jp.run_config` wrote.
        all_runs: give the trials of every run into it, and not only of the latest.

    Raises:
        StoreError: if the folder holds no run, or what it holds is damaged.
    """
    with Store(folder) as store:
        return Results(store, all_runs)


def settings(results: Results) -> dict[str, Any]:
    return results._sweep.settings


def objective(results: Results) -> tuple[str, int, str] | None:
    """The output's name; 1 to minimize it or -1 to maximize it; and how seeds count."""
    if not (found := settings(results)["objective"]):
        return None
    direction, sign = ("minimize", 1) if "minimize" in found else ("maximize", -1)
    return found[direction], sign, found["over_seeds"]


def ranking(results: Results) -> list[Ranked]:
    """The completed trials of the latest code, best first."""
    return results._ranking


def has_no_best(results: Results) -> bool:
    """Whether a run with an objective has ended without a trial that can be ranked by it."""
    if not objective(results) or any(trial.status == "suspended" for trial in results):
        return False
    return not any(entry.is_sound for entry in ranking(results))


def leaders(results: Results, count: int) -> list[Ranked]:
    """The best trials. Where means decide, a point of the sweep appears once, by its best seed."""
    shown: dict[Any, Ranked] = {}
    for entry in ranking(results):
        shown.setdefault(entry.trial if entry.mean is None else entry.trial._row.params, entry)
        if len(shown) == count:
            break
    return list(shown.values())


def notes(trial: TrialResult) -> dict[str, Any]:
    """Not to be changed: most trials of a run share theirs."""
    return notes_of(trial._codec, trial._row.outcome.notes)


def outline(trial: TrialResult) -> dict[str, Any]:
    """The outputs in plain values, with large arrays as the paths of their files."""
    return trial._codec.outline(trial._row.outcome.outputs)


def flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def columns(results: Results) -> dict[str, list[Any]]:
    """The table of results. A cell that a trial lacks is None."""

    def gathered(rows: list[dict[str, Any]], taken: Any, prefix: str) -> dict[str, list[Any]]:
        names = dict.fromkeys(name for row in rows for name in row)
        return {prefix * (n in taken) + n: [row.get(n) for row in rows] for n in names}

    fields = "id", "seed", "status", "error", "unranked"
    own = {name: [getattr(trial, name) for trial in results] for name in fields}
    params = gathered([dict(flatten(trial.params)) for trial in results], own, "params.")
    table = {"id": own["id"]} | params | own
    return table | gathered([dict(flatten(outline(trial))) for trial in results], table, "outputs.")
