"""Which of two results is the better, and which results are too old to compare."""

import math
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from jaxplan.core.errors import ConfigError
from jaxplan.core.values import describe
from jaxplan.graph.semantics.bindings import kind_of
from jaxplan.store import Codec, Store
from jaxplan.store.results import Outcome, Row, Sweep, find_sweep, is_set_aside


def is_scalar(value: Any) -> bool:
    """Whether `value`, or a value of this type, is one real number."""
    if not hasattr(value, "dtype"):
        return isinstance(value, int | float)
    return value.size == 1 and _is_real(value.dtype)


@cache
def _is_real(dtype: Any) -> bool:
    return kind_of(dtype) < kind_of(np.complex64)


def unfinished_notes(loops: Iterable[str]) -> dict[str, Any]:
    """What an outcome's notes say of its unfinished loops, and of their rows if they are mapped."""
    rows = {str(loop): getattr(loop, "rows", None) for loop in loops}
    notes: dict[str, Any] = {"capped": list(rows)} if rows else {}
    mapped = {loop: list(map(int, counts)) for loop, counts in rows.items() if counts}
    return notes | {"rows": mapped} if mapped else notes


@lru_cache(maxsize=64)
def notes_of(codec: Codec, blob: bytes) -> dict[str, Any]:
    """An outcome's notes. Not to be changed: most trials of a run share theirs."""
    return codec.decode(blob)


def score(codec: Codec, outcome: Outcome, name: str) -> float:
    """What the trial is ranked by: its output `name`, or NaN if that cannot be trusted."""
    value = objective_value(codec, outcome, name)
    is_sound = math.isfinite(value) and not notes_of(codec, outcome.notes).get("capped")
    return value if is_sound else math.nan


def objective_value(codec: Codec, outcome: Outcome, name: str) -> float:
    """The output `name`, or NaN if the trial did not complete with it."""
    if outcome.status != "completed":
        return math.nan
    try:
        value = codec.decode_item(outcome.outputs, name)
    except KeyError:  # It is of an earlier run.
        return math.nan
    if not is_scalar(value):
        raise ConfigError(
            f"the objective {name!r} is {describe(value)}, but it must be one real number.",
            "Name a scalar output. The trials are stored, and will not run again.",
        )
    return float(np.asarray(value).item())


def badness(value: float, sign: int) -> float:
    """Lower is better. `sign` is -1 for a value to maximize. What is not finite is the worst."""
    return sign * value if math.isfinite(value) else math.inf


def over_seeds(values: Sequence[float], how: str) -> float:
    """One badness for those of a point's seeds."""
    if how == "best":
        return min(values)
    return math.inf if math.inf in values else sum(values) / len(values)


def outdated(store: Store, latest: Sweep, rows: Sequence[Row]) -> set[str]:
    """The trials of other code or data, and those that a later run has made again as new trials."""
    current = _current_runs(store, latest)
    newest: dict[tuple[bytes, int], int] = {}
    for row in rows:
        if row.sweep in current and not is_set_aside(row.outcome.trial):
            newest[row.params, row.seed] = max(row.sweep, newest.get((row.params, row.seed), 0))
    return {row.outcome.trial for row in rows if newest.get((row.params, row.seed)) != row.sweep}


def _current_runs(store: Store, latest: Sweep) -> set[int]:
    """A run records a hash of its experiment, and of each graph and file by how it was asked for.

    An earlier run is current if the same requests gave it the same graphs and files, and if the
    experiment that built its other graphs is unchanged. One that recorded nothing is not.
    """
    current = {latest.number}
    if not (code := latest.settings.get("code")):
        return current
    known = {part: dict(code[part]) for part in ("graphs", "files")}
    for number in range(latest.number - 1, 0, -1):
        if not (run := find_sweep(store, number)) or not (own := run.settings.get("code")):
            continue
        agrees = all(known[part].get(k, v) == v for part in known for k, v in own[part].items())
        has_other_graphs = bool(own["graphs"].keys() - known["graphs"].keys())
        if agrees and (own["experiment"] == code["experiment"] or not has_other_graphs):
            current.add(number)
            for part in known:
                known[part] |= own[part]
    return current
