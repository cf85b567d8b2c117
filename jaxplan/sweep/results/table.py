"""The table of results, and its statistics over seeds or draws."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxplan.core.errors import ConfigError
from jaxplan.core.status import Status
from jaxplan.store.sweeps import Sweep
from jaxplan.store.sweeps.ids import as_text, joined
from jaxplan.store.sweeps.listing import STATUS_NAMES, Listing
from jaxplan.sweep.results import cells
from jaxplan.sweep.results.cells import Columns, as_objects, objects
from jaxplan.sweep.results.ranking import block_objective
from jaxplan.sweep.results.trial import OUTDATED, TrialResult, short_code

if TYPE_CHECKING:
    import pandas as pd

_QUANTILES = {"min": 0.0, "5%": 0.05, "25%": 0.25, "50%": 0.5, "75%": 0.75, "95%": 0.95, "max": 1.0}
_STATUS_NAMES = {status.value: status.name for status in Status}


def table_columns(listing: Listing, goal: str | None, is_outdated: np.ndarray) -> Columns:
    errors = np.full(len(listing), None)
    for row in np.flatnonzero(listing.has_status("failed")).tolist():
        errors[row] = TrialResult(listing, row, goal, False).error
    first = {"id": objects(as_text(listing.ids))}
    middle = {
        "seed": listing.seeds(),
        "status": objects(STATUS_NAMES)[listing.statuses],
        "error": errors,
        "unranked": unranked_column(listing, goal, is_outdated),
    }
    last = {
        "run": np.array([sweep.number for sweep in listing.sweeps])[listing.runs],
        "code": _codes(listing),
    }
    own = first | middle | last
    params = _prefixed(cells.param_columns(listing), own, "params.")
    return first | params | middle | _prefixed(_outputs(listing), own | params, "outputs.") | last


def _codes(listing: Listing) -> np.ndarray:
    codes = [objects([*map(short_code, x.codes.values)])[x.codes.index] for x in listing.asked]
    return joined(codes, object)[listing.last_asked]


def _prefixed(columns: Columns, taken: Columns, prefix: str) -> Columns:
    return {prefix * (name in taken) + name: column for name, column in columns.items()}


def unranked_column(listing: Listing, goal: str | None, is_outdated: np.ndarray) -> np.ndarray:
    """Each trial's `unranked`."""
    outcomes = listing.outcomes

    def of_block(block: Any) -> Any:
        if goal not in block.scalars:
            return goal and f"objective {goal!r} is missing"
        try:
            values = block_objective(block, str(goal))
        except ConfigError:
            return None
        reasons = np.full(len(values), None)
        for text, test in (("nan", np.isnan), ("inf", np.isposinf), ("-inf", np.isneginf)):
            reasons[test(values)] = f"objective {goal!r} is {text}"
        return reasons

    column = outcomes.column(list(map(of_block, outcomes.blocks)), None, None, object)
    for row, _ in outcomes.in_rows():
        column[row] = TrialResult(listing, row, goal, bool(is_outdated[row])).unranked
    column[is_outdated] = OUTDATED
    return column


def _outputs(listing: Listing) -> Columns:
    """The columns of the outputs, with each loop's status by its name."""
    columns = cells.output_columns(listing)
    by_code = statuses_by_code(listing.sweeps)
    statuses = dict.fromkeys(status for own in by_code.values() for status in own)
    codes = _codes(listing) if statuses else ()
    for status in statuses:
        rows = np.array([status in by_code.get(code, ()) for code in codes], bool)
        for name in columns:
            if f"{status}.".startswith(f"{name}."):
                path, column = status[len(name) :].split(".")[1:], as_objects(columns[name])
                column[rows] = objects([with_status_name(cell, path) for cell in column[rows]])
                columns[name] = column
    return columns


def statuses_by_code(sweeps: Sequence[Sweep]) -> dict[str | None, list[str]]:
    """For each trial's `code`, the dotted names of its outputs that are a loop's status."""
    return {code: own for x in sweeps for code, own in x.settings.get("statuses", {}).items()}


def with_status_name(value: Any, path: Sequence[str]) -> Any:
    """A plain value, with the status at `path` in it, or each of a mapped loop's, by its name."""
    if isinstance(value, dict | list) and path:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        named = {k: with_status_name(x, path[1:]) if str(k) == path[0] else x for k, x in items}
        return named if isinstance(value, dict) else list(named.values())
    if isinstance(value, list):
        return [with_status_name(item, ()) for item in value]
    return _STATUS_NAMES.get(value, value) if type(value) is int and not path else value


def as_frame(columns: Columns) -> "pd.DataFrame":
    import pandas as pd

    # From a list, pandas finds the type of mixed numbers, and of text.
    series = {
        name: pd.Series(x.tolist() if x.dtype == object else x) for name, x in columns.items()
    }
    return pd.DataFrame(series, copy=False)


def statistics(listing: Listing, goal: str | None, is_outdated: np.ndarray) -> "pd.DataFrame":
    """The frame that `Results.summary` gives."""
    import pandas as pd

    is_completed = listing.has_status("completed")
    is_ranked = ~unranked_column(listing, goal, is_outdated).astype(bool)[is_completed]
    swept, draws = {}, {}
    for name, codes in cells.param_codes(listing).items():
        runs = _drawing_runs(listing, name, codes)
        codes = np.where(runs > 0, cells.LAST_CODE - runs, codes)
        if (codes != codes[0]).any():
            swept[name], draws[name] = codes[is_completed], runs[is_completed]
    listing = listing.take(is_completed)
    firsts, groups = np.unique(
        cells.points(list(swept.values()), len(listing)), return_inverse=True
    )
    frames = {}
    for name, column in _outputs(listing).items():
        if (numbers := _real_numbers(column)) is None:
            continue
        values, is_present = np.ma.filled(numbers, np.nan), ~np.ma.getmaskarray(numbers)
        is_finite = np.isfinite(values)
        by_point = pd.Series(np.where(is_finite & is_ranked, values, np.nan)).groupby(groups)
        quantiles = by_point.quantile(np.array(list(_QUANTILES.values()))).to_numpy()
        frames[name] = by_point.agg(["count", "mean", "std"]).assign(
            **dict(zip(_QUANTILES, quantiles.reshape(len(firsts), -1).T, strict=True)),
            not_finite=np.bincount(groups[is_present & ~is_finite], minlength=len(firsts)),
            unranked=np.bincount(groups[is_finite & ~is_ranked], minlength=len(firsts)),
        )
    if not frames:
        names = ["count", "mean", "std", *_QUANTILES, "not_finite", "unranked"]
        return pd.DataFrame(columns=names, index=pd.Index([], name="output"))
    frame = pd.concat(frames.values()).sort_index(kind="stable")
    outputs = pd.Index(list(frames) * len(firsts), name="output")
    if not swept:
        return frame.set_axis(outputs)
    params, rows = cells.param_columns(listing), firsts[frame.index]
    nothing = np.full(len(listing), None)
    levels = [_labels(params.get(name, nothing)[rows], draws[name][rows]) for name in swept]
    return frame.set_axis(pd.MultiIndex.from_arrays([*levels, outputs], names=[*swept, "output"]))


def _real_numbers(column: np.ndarray) -> np.ndarray | None:
    """The column as floats, if it has real numbers and nothing else."""
    if column.dtype.kind != "O":
        return None if column.dtype.kind == "c" else column.astype(float)
    kinds = set(map(type, column)) - {type(None)}
    if not kinds or not kinds <= {bool, int, float}:
        return None
    return cells.as_column([None if cell is None else float(cell) for cell in column])


def _drawing_runs(listing: Listing, name: str, codes: np.ndarray) -> np.ndarray:
    """For each trial whose parameter `name` follows random draws, a run's number, and otherwise 0.

    Runs that draw from the same distributions have the number of the last.
    """

    def is_among(names: Iterable[str]) -> bool:
        return any(f"{name}.".startswith(f"{x}.") or x.startswith(f"{name}.") for x in names)

    numbers = np.zeros(len(listing.sweeps), np.int64)
    for place, sweep in enumerate(listing.sweeps):
        if not (drawn := sweep.settings.get("drawn")):
            continue
        own = codes[listing.runs == place]
        # One that refers to a drawn parameter varies, though it is on no axis.
        follows = (own != own[:1]).any() and not is_among(sweep.settings.get("swept", ()))
        if follows or is_among(drawn):
            numbers[place] = max(
                x.number for x in listing.sweeps if x.settings.get("drawn") == drawn
            )
    return numbers[listing.runs]


def _labels(column: np.ndarray, draws: np.ndarray) -> list[Any]:
    """An index cannot hold a list or a dict, so it gets their text."""
    texts = (str(cell) if isinstance(cell, list | dict) else cell for cell in column.tolist())
    return [f"drawn in run {run}" if run else x for x, run in zip(texts, draws, strict=True)]
