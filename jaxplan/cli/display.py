"""What a run shows: progress and warnings on stderr, and the best trials on stdout."""

import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any, Self

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxplan.sweep.results import Results, TrialResult, flatten, outline, ranking, settings

_TRIALS_SHOWN = 5
_ITEMS_SHOWN = 6
_SECONDS_BETWEEN_LINES = 10


class ProgressBar:
    """A bar on a terminal. In a log, such as a cluster job's, a line now and then."""

    def __init__(self) -> None:
        self.total = 0
        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.TextColumn("trials"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("trials")
        self._next_line = 0.0

    def update(self, done: int, total: int) -> None:
        self.total = total
        if not total:
            return
        self._bar.update(self._task, completed=done, total=total)
        if not self._bar.disable:
            self._bar.start()
        elif done == total or time.monotonic() >= self._next_line:
            print(f"trials {done}/{total}", file=sys.stderr, flush=True)
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def show_summary(results: Results, ran: int) -> None:
    failed = [trial for trial in results if trial.status == "failed"]
    for trial in failed[:_TRIALS_SHOWN]:
        point = ", ".join(f"{k}={_brief(v)}" for k, v in _point(trial).items())
        print(f"Trial {trial.id} ({point}) failed: {trial.error}", file=sys.stderr)
    for loop, count in Counter(loop for trial in results for loop in trial.capped).items():
        print(
            f"Warning: loop {loop!r} reached its cap in {count} of {len(results)} trials.",
            file=sys.stderr,
        )
    if ranked := ranking(results):
        _show_best(results, ranked)
    print(
        f"{len(results) - len(failed)} completed, {len(failed)} failed; {ran} run now, "
        f"{len(results) - ran} already stored. Results are in {results.folder}"
    )


def _point(trial: TrialResult) -> dict[str, Any]:
    return dict(flatten(trial.params)) | {"seed": trial.seed}


def _show_best(results: Results, ranked: list[tuple[TrialResult, float | None]]) -> None:
    objective = settings(results)["objective"] or {}
    goal = objective.get("minimize") or objective.get("maximize")
    shown: dict[str, tuple[TrialResult, float | None]] = {}
    for trial, mean in ranked:
        # Where means decide, a point of the grid is shown once, by its best seed.
        shown.setdefault(trial.id if mean is None else repr(trial.params), (trial, mean))
        if len(shown) == _TRIALS_SHOWN:
            break
    points = [_point(trial) for trial, _ in shown.values()]
    others = [*points, _point(results[0]), _point(results[-1])]
    rows = []
    for point, (trial, mean) in zip(points, shown.values(), strict=True):
        swept = [(k, v) for k, v in point.items() if any(other.get(k) != v for other in others)]
        outputs = sorted(outline(trial).items(), key=lambda item: item[0] != goal)
        means = [] if mean is None else [(f"mean {goal}", mean)]
        row = {("trial", "id"): trial.id[:8]}
        for part, pairs in (("params", swept), ("outputs", means + outputs)):
            row |= {(part, name): _brief(value) for name, value in pairs}
        rows.append(row)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    table = Table(box=None, pad_edge=False)
    for _, name in columns:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(row.get(column, "")) for column in columns))
    if goal:
        print(f"Best trials, by {'lowest' if 'minimize' in objective else 'highest'} {goal}:")
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def _brief(value: Any, digits: int = 7) -> str:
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
        return "{" + ", ".join(f"{name}: {_brief(item, 4)}" for name, item in value.items()) + "}"
    return "[" + ", ".join(_brief(item, 4) for item in items) + "]"
