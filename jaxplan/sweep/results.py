"""The stored results of a run, read back."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from jaxplan.core.errors import ConfigError, StoreError, suggest
from jaxplan.core.values import describe
from jaxplan.store import Codec, Store
from jaxplan.store.results import Row, finished_rows, latest_sweep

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
        return self._codec.decode(self._row.outcome.notes).get("error")

    @property
    def capped(self) -> tuple[str, ...]:
        """The ids of the loops with `on_cap="warn"` that reached their cap."""
        return tuple(self._codec.decode(self._row.outcome.notes).get("capped", ()))

    @property
    def outputs(self) -> dict[str, Any]:
        return self._codec.decode(self._row.outcome.outputs)

    def output(self, name: str, like: Any = None) -> Any:
        """One output. A module is a dict of its fields, unless `like` is a skeleton for it."""
        try:
            return self._codec.decode_item(self._row.outcome.outputs, name, like)
        except KeyError:
            error = self.error
            fix = f"It failed: {error}" if error else suggest(name, outline(self), "outputs")
            raise StoreError(f"trial {self.id} has no output {name!r}.", fix) from None

    def __repr__(self) -> str:
        return f"<trial {self.id}: {self.status}, params={self.params}, seed={self.seed}>"


class Results(Sequence[TrialResult]):
    """The finished trials of a store's latest run, in the config's order."""

    def __init__(self, store: Store) -> None:
        if (latest := latest_sweep(store)) is None:
            raise StoreError(f"the store {store.folder} holds no run.", "Run a config into it.")
        number, self._settings = latest
        self.folder: Path = store.folder
        self._trials = [TrialResult(store.codec, row) for row in finished_rows(store, number)]

    def __len__(self) -> int:
        return len(self._trials)

    @overload
    def __getitem__(self, index: int) -> TrialResult: ...
    @overload
    def __getitem__(self, index: slice) -> list[TrialResult]: ...
    def __getitem__(self, index: Any) -> Any:
        return self._trials[index]

    def __repr__(self) -> str:
        return f"<results of {len(self)} trials in {self.folder}>"

    def table(self) -> "pd.DataFrame":
        """A row for each trial, with a column for each parameter and output. Names are dotted.

        An output whose name is taken is `outputs.name`, and such a parameter is `params.name`.
        """
        import pandas as pd

        own = ("id", "seed", "status", "error")
        rows = []
        for trial in self:
            row: dict[str, Any] = {"id": trial.id}
            for name, value in flatten(trial.params):
                row[f"params.{name}" if name in own else name] = value
            row |= {"seed": trial.seed, "status": trial.status, "error": trial.error}
            for name, value in flatten(outline(trial)):
                row[f"outputs.{name}" if name in row else name] = value
            rows.append(row)
        return pd.DataFrame(rows, columns=None if rows else own)

    def best(self) -> TrialResult:
        """The best trial by the objective. With `over_seeds: mean`, the best of the best mean."""
        if not self._settings["objective"] and len(self) > 1:
            raise ConfigError(
                "the run has no objective, so no trial is the best.",
                "Add sweep: {objective: {minimize: OUTPUT}} to the config, and run it again.",
            )
        if not (ranked := ranking(self)):
            raise StoreError("no trial has completed.", "The column 'error' of table() says why.")
        return ranked[0][0]


def load(folder: str | os.PathLike[str]) -> Results:
    """The results of the latest run into `folder`, even while it is running."""
    with Store(folder) as store:
        return Results(store)


def settings(results: Results) -> dict[str, Any]:
    return results._settings


def outline(trial: TrialResult) -> dict[str, Any]:
    """The outputs in plain values, with large arrays as the paths of their files."""
    return trial._codec.outline(trial._row.outcome.outputs)


def flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def ranking(results: Results) -> list[tuple[TrialResult, float | None]]:
    """The completed trials, best first, each with the mean over its seeds if that decides."""
    objective = settings(results)["objective"]
    if not objective:
        return [(trial, None) for trial in results if trial.status == "completed"]
    sign = 1 if "minimize" in objective else -1
    name = objective["minimize" if sign == 1 else "maximize"]
    scores = [_score(trial, name) for trial in results]
    points: dict[bytes, list[float]] = defaultdict(list)
    for trial, score in zip(results, scores, strict=True):
        points[trial._row.params].append(score)
    means = {}
    if objective["over_seeds"] == "mean" and 1 < len(points) < len(results):
        means = {point: sum(found) / len(found) for point, found in points.items()}

    def order(score: float) -> tuple[bool, float]:
        return (True, 0.0) if math.isnan(score) else (False, sign * score)

    entries = [
        (trial, means.get(trial._row.params), score)
        for trial, score in zip(results, scores, strict=True)
        if trial.status == "completed"
    ]
    entries.sort(key=lambda entry: (order(entry[1] or 0.0), order(entry[2])))
    return [(trial, mean) for trial, mean, _ in entries]


def _score(trial: TrialResult, name: str) -> float:
    if trial.status != "completed":
        return math.nan
    value = trial.output(name)
    if not isinstance(value, np.ndarray) or value.size != 1 or value.dtype.kind == "c":
        raise ConfigError(
            f"the objective {name!r} is {describe(value)}, but it must be one real number.",
            "Name a scalar output. The trials are stored, and will not run again.",
        )
    return float(value.item())
