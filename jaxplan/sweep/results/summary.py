"""The best trials as a table of short texts, for a terminal or a page."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from jaxplan.sweep.results.cells import flatten
from jaxplan.sweep.results.load import Results, leaders, objective, settings, swept_names
from jaxplan.sweep.results.table import with_status_name
from jaxplan.sweep.results.trial import TrialResult, outline

_ITEMS_SHOWN = 6


def point(trial: TrialResult) -> dict[str, Any]:
    return dict(flatten(trial.params)) | {"seed": trial.seed}


def distinct_points(trials: Iterable[TrialResult]) -> list[dict[str, Any]]:
    """The parameters of the trials, once for all the seeds that share them."""
    return list({repr(own := dict(flatten(trial.params))): own for trial in trials}.values())


def varying(trials: Collection[TrialResult]) -> set[str]:
    """The names that tell the trials apart. The others are not shown, as one may be a secret."""
    if isinstance(trials, Results):
        return swept_names(trials)
    points = distinct_points(trials)
    names = {name for own in points for name in own}
    found = {name for name in names if _differ([own.get(name) for own in points])}
    return found | {"seed"} if _differ([trial.seed for trial in trials]) else found


def _differ(values: list[Any]) -> bool:
    """By their text, in which a NaN equals itself."""
    texts = map(repr, values)
    first = next(texts, None)
    return any(text != first for text in texts)


def label(trial: TrialResult, names: Collection[str]) -> str:
    return ", ".join(f"{k}={brief(value)}" for k, value in point(trial).items() if k in names)


def best_table(results: Results, count: int) -> tuple[list[str], list[list[str]]]:
    """A header and rows: each trial's id, the parameters that are swept, and its outputs.

    A last column says why a trial is ranked last, if one is.
    """
    goal, best = (objective(results) or [None])[0], leaders(results, count)
    points = [point(entry.trial) for entry in best]
    others = [*points, *map(point, results[:1] + results[-1:])]
    rows = []
    for own, (trial, _, mean, _) in zip(points, best, strict=True):
        swept = [(k, v) for k, v in own.items() if _differ([other.get(k) for other in others])]
        shown = outline(trial, weights=False)
        for name in settings(results).get("statuses", {}).get(trial.code, ()):
            shown = with_status_name(shown, name.split("."))
        outputs = sorted(shown.items(), key=lambda item: item[0] != goal)
        means = [] if mean is None else [(f"mean {goal}", mean)]
        row = {("trial", "id"): trial.id[:8]}
        for part, pairs in (("params", swept), ("outputs", means + outputs)):
            row |= {(part, name): brief(value) for name, value in pairs}
        rows.append(row | {("trial", "unranked"): why} if (why := trial.unranked) else row)
    keys = list(dict.fromkeys(key for row in rows for key in row))
    return [name for _, name in keys], [[row.get(key, "") for key in keys] for row in rows]


def brief(value: Any, digits: int = 7) -> str:
    if isinstance(value, float | complex):
        return f"{value:.{digits}g}"
    if isinstance(value, Path):
        return "<large array>"
    if not isinstance(value, list | dict):
        return str(value)
    items = list(value.values()) if isinstance(value, dict) else value
    if len(items) > _ITEMS_SHOWN or any(isinstance(item, list | dict) for item in items):
        return f"<{len(items)} {'fields' if isinstance(value, dict) else 'items'}>"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {brief(item, 4)}" for name, item in value.items()) + "}"
    return "[" + ", ".join(brief(item, 4) for item in items) + "]"
