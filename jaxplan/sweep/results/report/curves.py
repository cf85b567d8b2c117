"""Finding what trials have recorded: histories among their outputs, and saved loops' records."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.core.errors import StoreError
from jaxplan.sweep.results.trial import TrialResult, outline

_LONG = 16
"""A vector of this length is drawn even if it is not known to be a history."""
_COLUMNS = 4
_POINTS = 300


class Curve(NamedTuple):
    row: int
    """The place of its trial in the results."""
    x: str
    """What `passes` counts: `pass`, or `index` in a vector that may be something else."""
    passes: np.ndarray
    values: np.ndarray


def find_curves(
    trials: Mapping[int, TrialResult], histories: dict[str, int]
) -> dict[str, list[Curve]]:
    """By name. A history that is both saved and an output is given once."""
    saved: dict[str, list[Curve]] = defaultdict(list)
    output: dict[str, list[Curve]] = defaultdict(list)
    for row, trial in trials.items():
        with suppress(StoreError):  # A damaged trial does not spoil the others' report.
            loops = trial.curves()
            for loop, records in loops.items():
                passes = np.asarray(records["pass"])
                for field in (field for field in records if field != "pass"):
                    name = loop if field == "record" else f"{loop}: {field}"
                    for label, column in _columns(name, records[field]):
                        saved[label].append(_thinned(row, "pass", passes, column))
            outputs = {
                name: trial.output(name)
                for name, value in outline(trial).items()
                if (not loops if name in histories else isinstance(value, list | Path))
            }
            for name, every, values in _histories(outputs, histories):
                x, passes = "pass" if every else "index", np.arange(len(values)) * (every or 1)
                for label, column in _columns(name, values):
                    output[label].append(_thinned(row, x, passes, column))
    return saved | output


def _histories(
    outputs: dict[str, Any], known: dict[str, int]
) -> Iterator[tuple[str, int | None, np.ndarray]]:
    """Each with the passes between its records, if known, and without the zeros that pad it.

    A vector inside an output that is no history is left out, since it may be a model's weights.
    """
    leaves = [(p, x) for p, x in jax.tree.leaves_with_path(outputs) if np.ndim(x) in (1, 2)]
    masks = [x for _, x in leaves if x.dtype == bool and x.ndim == 1 and (x[:-1] >= x[1:]).all()]
    for path, values in leaves:
        every = known.get(path[0].key)
        is_long = len(path) == 1 and values.ndim == 1 and len(values) >= _LONG
        if isinstance(values, np.ndarray) and values.dtype != bool and (every or is_long):
            written = np.flatnonzero(values if values.ndim == 1 else values.any(1))
            counts = [mask.sum() for mask in masks if len(mask) == len(values)]
            count = max([*counts[:1], *(row + 1 for row in written[-1:])], default=len(values))
            yield jax.tree_util.keystr(path, simple=True, separator="."), every, values[:count]


def _columns(name: str, values: Any) -> Iterator[tuple[str, np.ndarray]]:
    is_real = jax.dtypes.issubdtype(values.dtype, np.number) and not np.iscomplexobj(values)
    if is_real and len(values):
        if values.ndim == 1:
            yield name, values
        elif values.ndim == 2:
            for column in range(min(values.shape[1], _COLUMNS)):
                yield f"{name}[{column}]", values[:, column]


def _thinned(row: int, x: str, passes: np.ndarray, values: Any) -> Curve:
    return Curve(row, x, spaced(passes, _POINTS), spaced(np.asarray(values, float), _POINTS))


def spaced(values: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of them, evenly from the first to the last."""
    return values[np.linspace(0, len(values) - 1, min(len(values), count)).round().astype(int)]
