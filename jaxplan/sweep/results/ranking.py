"""Which of two results is the better, and which results are too old to compare."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jaxplan.core.errors import ConfigError
from jaxplan.core.values import describe
from jaxplan.graph.semantics.bindings import kind_of
from jaxplan.store import Codec
from jaxplan.store.sweeps import Outcome, Sweep
from jaxplan.store.sweeps.blocks import OutcomeBlock, row_of
from jaxplan.store.sweeps.listing import Listing
from jaxplan.store.sweeps.outcomes import notes_of
from jaxplan.sweep.results.cells import param_codes, points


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
    _check_objective(name, value)
    return float(np.asarray(value).item())


def block_objective(block: OutcomeBlock, name: str) -> np.ndarray:
    """As `objective_value`, for each trial of a block."""
    if name not in block.scalars:
        return np.full(len(block.ids), math.nan)
    values: Any = block.outputs[name] if block.scalars[name] is None else block.scalars[name]
    _check_objective(name, row_of(values, 0))
    return values.reshape(-1).astype(float)


def _check_objective(name: str, value: Any) -> None:
    if not is_scalar(value):
        raise ConfigError(
            f"the objective {name!r} is {describe(value)}, but it must be one real number.",
            "Name a scalar output. The trials are stored, and will not run again.",
        )


def badness(value: float, sign: int) -> float:
    """Lower is better. `sign` is -1 for a value to maximize. What is not finite is the worst."""
    return sign * value if math.isfinite(value) else math.inf


def over_seeds(values: Sequence[float], how: str) -> float:
    """One badness for those of a point's seeds."""
    if how == "best":
        return min(values)
    return math.inf if math.inf in values else sum(values) / len(values)


class Scores(NamedTuple):
    """What trials are ranked by. Each array but `rows` has an item for every trial."""

    rows: np.ndarray
    """The trials that are ranked: the completed ones of the latest code."""
    is_sound: np.ndarray
    """Whether it is one of those, its loops finished, and its objective is finite."""
    values: np.ndarray | None
    """Its objective, if there is one."""


def is_capped(listing: Listing) -> np.ndarray:
    """For each trial, whether a loop ended unfinished. No such trial is in a block."""
    rows = listing.outcomes.rows
    of_rows = [bool(notes_of(row.codec, row.notes).get("capped")) for row in rows]
    return listing.outcomes.column([False] * len(listing.outcomes.blocks), of_rows, False, bool)


def scores(listing: Listing, goal: str | None, is_outdated: np.ndarray) -> Scores:
    """Raises ConfigError if the objective of a trial that is ranked is not a number."""
    is_ranked = listing.has_status("completed") & ~is_outdated
    rows, is_sound = np.flatnonzero(is_ranked), is_ranked & ~is_capped(listing)
    if goal is None:
        return Scores(rows, is_sound, None)
    outcomes = listing.outcomes
    errors: list[ConfigError | None] = []

    def attempt(read: Callable[..., Any], *source: Any) -> Any:
        try:
            errors.append(None)
            return read(*source, goal)
        except ConfigError as error:
            errors[-1] = error
            return math.nan

    of_blocks = [attempt(block_objective, block) for block in outcomes.blocks]
    of_rows = [attempt(objective_value, row.codec, row) for row in outcomes.rows]
    if any(errors):
        split = len(of_blocks)
        for error in filter(
            None, outcomes.column(errors[:split], errors[split:], None, object)[rows]
        ):
            raise error
    values = outcomes.column(of_blocks, of_rows, math.nan, float)
    return Scores(rows, is_sound & np.isfinite(values), values)


class Ranking(NamedTuple):
    rows: np.ndarray
    """The trials that are ranked, best first."""
    points: np.ndarray | None
    """If means decide, for every trial the first that has its parameters."""
    means: np.ndarray | None
    """Then, at that first trial, the mean of the objective over the point's seeds."""


def order(
    listing: Listing, scored: Scores, sign: int, how: str, is_outdated: np.ndarray
) -> Ranking:
    """`sign` is -1 to maximize, and `how` says how the seeds of a point count."""
    rows, is_sound, values = scored
    labels = means = None
    if values is not None:
        own = np.where(np.isfinite(values), sign * values, math.inf)
        rows = rows[np.argsort(own[rows], kind="stable")]
        counted = ~is_outdated & ~listing.has_status("running")
        if how == "mean" and (labels := _shared_points(listing, counted)) is not None:
            # A seed that is not sound counts as NaN, and so puts its point last.
            totals = np.bincount(labels[counted], np.where(is_sound, values, math.nan)[counted])
            means = totals / np.maximum(np.bincount(labels[counted]), 1)
            worth = np.where(np.isnan(means), math.inf, sign * means)
            rows = rows[np.argsort(worth[labels[rows]], kind="stable")]
    return Ranking(np.concatenate([rows[is_sound[rows]], rows[~is_sound[rows]]]), labels, means)


def _shared_points(listing: Listing, counted: np.ndarray) -> np.ndarray | None:
    """Each trial's point, if the counted trials are of several points and some share one."""
    labels = points(list(param_codes(listing).values()), len(listing))
    count = np.count_nonzero(np.bincount(labels[counted]))
    return labels if 1 < count < counted.sum() else None


def outdated(listing: Listing) -> np.ndarray:
    """The trials of other code or data, and those that a later run has made again as new trials."""
    if len(listing.sweeps) == 1:
        return np.zeros(len(listing), bool)
    is_current = np.array(_current_runs(listing.sweeps))[listing.runs]
    is_current &= np.char.find(listing.ids, b"~") < 0  # It has been set aside.
    seeds = np.unique(listing.seeds(), return_inverse=True)[1].astype(np.int64)
    labels = points([*param_codes(listing).values(), seeds], len(listing))
    newest = np.full(len(listing), -1)
    has_ended = is_current & ~listing.has_status("running")
    np.maximum.at(newest, labels[has_ended], listing.runs[has_ended])
    return ~is_current | (newest[labels] > listing.runs)


def _current_runs(sweeps: Sequence[Sweep]) -> list[bool]:
    """A run records a hash of its experiment, and of each graph and file by how it was asked for.

    An earlier run is current if the same requests gave it the same graphs and files, and if the
    experiment that built its other graphs is unchanged. One that recorded nothing is not.
    """
    current = [False] * (len(sweeps) - 1) + [True]
    if not (code := sweeps[-1].settings.get("code")):
        return current
    known = {part: dict(code[part]) for part in ("graphs", "files")}
    for place in reversed(range(len(sweeps) - 1)):
        if not (own := sweeps[place].settings.get("code")):
            continue
        agrees = all(known[part].get(k, v) == v for part in known for k, v in own[part].items())
        has_other_graphs = bool(own["graphs"].keys() - known["graphs"].keys())
        if agrees and (own["experiment"] == code["experiment"] or not has_other_graphs):
            current[place] = True
            for part in known:
                known[part] |= own[part]
    return current
