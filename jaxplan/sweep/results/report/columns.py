"""The table of results as arrays, so that a report makes objects only of the trials it names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxplan.sweep.results.load import Results, leaders, objective, settings
from jaxplan.sweep.results.summary import brief
from jaxplan.sweep.results.trial import OUTDATED

ENSEMBLE = 10
"""So many seeds of one point make an ensemble."""
_OWN = ("id", "seed", "status", "error", "unranked", "run", "code")
_LARGEST = 1e150
"""Past this, an axis's own arithmetic overflows."""


@dataclass(frozen=True, eq=False)
class Parameter:
    """A column that differs between trials."""

    name: str
    index: np.ndarray
    """For each trial, the place of its value among the distinct values."""
    numbers: np.ndarray | None
    """The distinct values in rising order, if all are numbers that can be drawn."""
    texts: list[str]
    """The distinct values, if they are not."""

    @property
    def count(self) -> int:
        return len(self.texts if self.numbers is None else self.numbers)

    def differs(self, rows: np.ndarray) -> bool:
        return bool((self.index[rows] != self.index[rows[:1]]).any())

    def label(self, place: int, digits: int = 4) -> str:
        if self.numbers is None:
            return self.texts[place]
        return brief(self.numbers[place].item(), digits)


class Columns:
    """What the report asks of each trial. A row is a trial's place in `results`.

    Attributes:
        outputs: those that are one real number, the objective first. NaN where a trial lacks one.
        age: whether a trial's code is the latest or older, as a parameter to colour by.
        points: a number that the seeds of one point of the sweep share, if their code is the same.
        is_sound: whether it completed, and nothing but the age of its code is against it.
        best: the best trial's row, if there is one.
    """

    def __init__(self, results: Results, table: pd.DataFrame, censor: Callable[[str], str]) -> None:
        self.results, self.table = results, table
        self._status, self._statuses = pd.factorize(table["status"])
        self.is_older = (table["unranked"] == OUTDATED).to_numpy(bool, na_value=False)
        self.is_unranked = table["unranked"].notna().to_numpy() & ~self.is_older
        self.is_sound = self.has_status("completed") & ~self.is_unranked

        params, outputs = split_names(table)
        goal, self.sign, _ = objective(results) or (None, 1, None)
        numbers = {name: x for name in outputs if (x := _numbers(table[name])) is not None}
        self.goal = next((name for name in (f"outputs.{goal}", goal) if name in numbers), None)
        self.outputs = dict(sorted(numbers.items(), key=lambda item: item[0] != self.goal))

        swept = (_parameter(name, table[name], censor) for name in params)
        self.parameters = [parameter for parameter in swept if parameter.count > 1]
        self.age = Parameter("code", self.is_older.astype(int), None, ["latest", "older"])
        self.points = self.age.index
        codes = [_parameter("code", table["code"], str)] if self.is_older.any() else []
        for parameter in self.parameters + codes:
            self.points, _ = pd.factorize(self.points * parameter.count + parameter.index)
        self.seeds = _parameter("seed", table["seed"], censor)

        best = [entry.trial.id for entry in leaders(results, 1) if goal and entry.is_sound]
        self.best = int(self.rows_of(best)[0]) if best else None

    def rows_of(self, ids: list[str]) -> np.ndarray:
        rows = np.flatnonzero(self.table["id"].isin(ids))
        places = dict(zip(self.table["id"].iloc[rows], rows, strict=True))
        return np.array([places[id] for id in ids])

    def swept(self) -> list[Parameter]:
        """What tells the trials apart. The other parameters are not shown: one may be a secret."""
        return self.parameters + [self.seeds] * (self.seeds.count > 1)

    def label(self, row: int) -> str:
        return ", ".join(f"{by.name}={by.label(by.index[row])}" for by in self.swept())

    def has_status(self, status: str) -> np.ndarray:
        return np.asarray(self._statuses == status)[self._status]

    def drawn(self, output: str, rows: np.ndarray | None = None) -> np.ndarray:
        """Those of the rows, or of all, whose output belongs in a plot."""
        rows = np.arange(len(self.table)) if rows is None else rows
        return rows[self.is_sound[rows] & is_drawn(self.outputs[output][rows])]

    def best_first(self, rows: np.ndarray) -> np.ndarray:
        if self.goal is None:
            return rows
        return rows[np.argsort(self.sign * self.outputs[self.goal][rows], kind="stable")]

    def has_draws(self) -> bool:
        return bool(settings(self.results).get("drawn"))

    def is_ensemble(self) -> bool:
        return self.has_draws() or self.most_seeds() >= ENSEMBLE

    def most_seeds(self) -> int:
        return int(np.bincount(self.points[self.is_sound], minlength=1).max())


def is_drawn(values: Any) -> Any:
    return np.abs(values) < _LARGEST


def split_names(table: pd.DataFrame) -> tuple[list[str], list[str]]:
    """The names of the parameters' columns, which come before `seed`, and of the outputs'."""
    names, seed = list(table.columns), table.columns.get_loc("seed")
    return [n for n in names[:seed] if n not in _OWN], [n for n in names[seed:] if n not in _OWN]


def _numbers(column: pd.Series) -> np.ndarray | None:
    kinds = ("floating", "integer", "mixed-integer-float", "boolean")
    if pd.api.types.infer_dtype(column) not in kinds:
        return None
    return column.to_numpy(float, na_value=np.nan)


def _parameter(name: str, column: pd.Series, censor: Callable[[str], str]) -> Parameter:
    if column.dtype.kind == "O":  # Cells may be lists, which have no hash, and are often shared.
        index, values = distinct(column)
        places, _ = pd.factorize(np.array([repr(value) for value in values], object))
        firsts = np.unique(places, return_index=True)[1]
        return Parameter(name, places[index], None, [censor(brief(values[i])) for i in firsts])
    numbers, index = np.unique(column.to_numpy(), return_inverse=True)
    if column.dtype.kind in "iuf" and is_drawn(numbers.astype(float)).all():
        return Parameter(name, index, numbers, [])
    return Parameter(name, index, None, [brief(number) for number in numbers.tolist()])


def distinct(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """For each cell a place, and the values. Equal values may have several places."""
    if column.dtype != object:
        index, values = pd.factorize(column, use_na_sentinel=False)
        return index, [None if pd.isna(value) else value for value in values]
    cells = column.tolist()
    index, _ = pd.factorize(np.fromiter(map(id, cells), np.uint64, len(cells)))
    return index, [cells[row] for row in np.unique(index, return_index=True)[1]]
