"""The stored results of a run, read back."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from jaxplan.core.errors import ConfigError, StoreError, suggest
from jaxplan.store import Codec, Store, checkpoints
from jaxplan.store.questions import Question
from jaxplan.store.results import Row, find_sweep, finished_rows
from jaxplan.sweep.ranking import badness, over_seeds, score

if TYPE_CHECKING:
    import pandas as pd


class TrialResult:
    """One trial: its `id`, `params`, `seed`, `status`, `error`, and outputs."""

    __slots__ = ("_codec", "_row")

    def __init__(self, codec: Codec, row: Row) -> None:
        self._codec, self._row = codec, row

    @property
    def id(self) -> str:
        return self._row.outcome.trial

    @property
    def params(self) -> dict[str, Any]:
        """Nested as in the config."""
        return self._codec.decode(self._row.params)

    @property
    def seed(self) -> int:
        return self._row.seed

    @property
    def status(self) -> str:
        return self._row.outcome.status

    @property
    def error(self) -> str | None:
        return notes(self).get("error") if self.status == "failed" else None

    @property
    def capped(self) -> tuple[str, ...]:
        """The ids of the loops with `on_cap="warn"` that reached their cap."""
        return tuple(notes(self).get("capped", ()))

    @property
    def pending(self) -> list[Question]:
        """What a suspended trial has asked: each question has an `id` and a `prompt`."""
        return [Question(*question) for question in notes(self).get("pending", ())]

    @property
    def outputs(self) -> dict[str, Any]:
        return self._codec.decode(self._row.outcome.outputs)

    def output(self, name: str, like: Any = None) -> Any:
        """One output. A module is a dict of its fields, unless `like` is a skeleton for it."""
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
        return f"<trial {self.id}: {self.status}, params={self.params}, seed={self.seed}>"


class Ranked(NamedTuple):
    trial: TrialResult
    value: float | None
    """Its objective, if there is one."""
    mean: float | None
    """The mean over its point's seeds, if that decides."""


class Results(Sequence[TrialResult]):
    """The trials that have ended, in the config's order: of a store's latest run, or of all."""

    def __init__(self, store: Store, all_runs: bool = False) -> None:
        if (latest := find_sweep(store)) is None:
            raise StoreError(f"the store {store.folder} holds no run.", "Run a config into it.")
        self._sweep = latest
        self.folder: Path = store.folder
        rows = finished_rows(store, None if all_runs else latest.number)
        self._trials = [TrialResult(store.codec, row) for row in rows]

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
        """The best trial by the objective. With `over_seeds: mean`, the best of the best mean."""
        if not settings(self)["objective"] and len(self) > 1:
            raise ConfigError(
                "the run has no objective, so no trial is the best.",
                "Add sweep: {objective: {minimize: OUTPUT}} to the config, and run it again.",
            )
        if not self._ranking:
            raise StoreError("no trial has completed.", "The column 'error' of table() says why.")
        return self._ranking[0].trial

    @cached_property
    def _ranking(self) -> list[Ranked]:
        if not (goal := objective(self)):
            return [Ranked(trial, None, None) for trial in self if trial.status == "completed"]
        name, sign, how = goal
        values = [score(trial._codec, trial._row.outcome, name) for trial in self]
        points: dict[bytes, list[float]] = defaultdict(list)
        for trial, value in zip(self, values, strict=True):
            points[trial._row.params].append(value)
        if how != "mean" or not 1 < len(points) < len(self):
            points.clear()
        means = {point: sum(found) / len(found) for point, found in points.items()}
        worth = {p: over_seeds([badness(x, sign) for x in xs], how) for p, xs in points.items()}
        ranked = [
            Ranked(trial, value, means.get(trial._row.params))
            for trial, value in zip(self, values, strict=True)
            if trial.status == "completed"
        ]

        def order(entry: Any) -> tuple[float, float, bool]:
            point, value = entry.trial._row.params, entry.value
            return worth.get(point, 0.0), badness(value, sign), value != value

        return sorted(ranked, key=order)


def load(folder: str | os.PathLike[str], all_runs: bool = False) -> Results:
    """The results of the latest run into `folder`, or of every run, even while one is running."""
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
    """The completed trials, best first."""
    return results._ranking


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
    return _decoded(trial._codec, trial._row.outcome.notes)


_decoded = lru_cache(maxsize=64)(Codec.decode)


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

    own = {name: [getattr(t, name) for t in results] for name in ("id", "seed", "status", "error")}
    params = gathered([dict(flatten(trial.params)) for trial in results], own, "params.")
    table = {"id": own["id"]} | params | own
    return table | gathered([dict(flatten(outline(trial))) for trial in results], table, "outputs.")
