"""The best trials as a table of short texts, for a terminal or a page."""

from pathlib import Path
from typing import Any

from jaxplan.sweep.results import Results, TrialResult, flatten, leaders, objective, outline

_ITEMS_SHOWN = 6


def point(trial: TrialResult) -> dict[str, Any]:
    return dict(flatten(trial.params)) | {"seed": trial.seed}


def label(trial: TrialResult) -> str:
    return ", ".join(f"{name}={brief(value)}" for name, value in point(trial).items())


def best_table(results: Results, count: int) -> tuple[list[str], list[list[str]]]:
    """A header and rows: each trial's id, the parameters that are swept, and its outputs."""
    goal, best = (objective(results) or [None])[0], leaders(results, count)
    points = [point(entry.trial) for entry in best]
    others = [*points, *map(point, results[:1] + results[-1:])]
    rows = []
    for own, (trial, _, mean) in zip(points, best, strict=True):
        swept = [(k, v) for k, v in own.items() if any(other.get(k) != v for other in others)]
        outputs = sorted(outline(trial).items(), key=lambda item: item[0] != goal)
        means = [] if mean is None else [(f"mean {goal}", mean)]
        row = {("trial", "id"): trial.id[:8]}
        for part, pairs in (("params", swept), ("outputs", means + outputs)):
            row |= {(part, name): brief(value) for name, value in pairs}
        rows.append(row)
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
