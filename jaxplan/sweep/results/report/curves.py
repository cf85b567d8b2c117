"""Finding what trials have recorded: histories among their outputs, and saved loops' records."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.core.errors import StoreError
from jaxplan.store import Store, checkpoints
from jaxplan.sweep.results.load import TrialResult

_LONG = 16
"""A vector of this length is drawn even if it is not known to be a history."""
_COLUMNS = 4
_POINTS = 300


class Curve(NamedTuple):
    trial: TrialResult
    passes: np.ndarray
    values: np.ndarray


def find_curves(
    store: Store, trials: Sequence[TrialResult], histories: dict[str, int]
) -> dict[str, list[Curve]]:
    """By name. A history that is both saved and an output is given once."""
    saved: dict[str, list[Curve]] = defaultdict(list)
    output: dict[str, list[Curve]] = defaultdict(list)
    for trial in trials:
        with suppress(StoreError):  # A damaged trial does not spoil the others' report.
            loops = checkpoints.curves(store, trial.id)
            for loop, records in loops.items():
                passes = np.asarray(records.pop("pass"))
                for field, values in records.items():
                    name = loop if field == "record" else f"{loop}: {field}"
                    for label, column in _columns(name, values):
                        saved[label].append(_thinned(trial, passes, column))
            outputs = {k: v for k, v in trial.outputs.items() if not (loops and k in histories)}
            for name, passes, values in _histories(outputs, histories):
                for label, column in _columns(name, values):
                    output[label].append(_thinned(trial, passes, column))
    return saved | output


def _histories(outputs: dict[str, Any], known: dict[str, int]) -> Iterator[tuple[str, Any, Any]]:
    """Without the zeros that pad the history of a loop that stopped early."""
    leaves = [(p, x) for p, x in jax.tree.leaves_with_path(outputs) if np.ndim(x) in (1, 2)]
    masks = [x for _, x in leaves if x.dtype == bool and x.ndim == 1 and (x[:-1] >= x[1:]).all()]
    for path, values in leaves:
        is_known = path[0].key in known
        is_long = len(path) <= 2 and values.ndim == 1 and len(values) >= _LONG
        if isinstance(values, np.ndarray) and values.dtype != bool and (is_known or is_long):
            written = np.flatnonzero(values if values.ndim == 1 else values.any(1))
            counts = [mask.sum() for mask in masks if len(mask) == len(values)]
            count = max([*counts[:1], *(row + 1 for row in written[-1:])], default=len(values))
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            yield name, np.arange(count) * known.get(path[0].key, 1), values[:count]


def _columns(name: str, values: Any) -> Iterator[tuple[str, np.ndarray]]:
    if jax.dtypes.issubdtype(values.dtype, np.number) and not np.iscomplexobj(values):
        if values.ndim == 1:
            yield name, values
        elif values.ndim == 2:
            for column in range(min(values.shape[1], _COLUMNS)):
                yield f"{name}[{column}]", values[:, column]


def _thinned(trial: TrialResult, passes: np.ndarray, values: Any) -> Curve:
    rows = np.linspace(0, len(passes) - 1, min(len(passes), _POINTS)).round().astype(int)
    return Curve(trial, passes[rows], np.asarray(values, float)[rows])
