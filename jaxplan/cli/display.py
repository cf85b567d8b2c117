"""What a run shows: progress and warnings on stderr, and the best trials on stdout."""

import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from jaxplan.sweep.api import Forecast
from jaxplan.sweep.results.load import (
    Results,
    counts,
    objective,
    unranked_count,
    with_problems,
)
from jaxplan.sweep.results.summary import best_table, label, varying
from jaxplan.sweep.results.trial import TrialResult
from jaxplan.sweep.run.recorder import SweepListener

_TRIALS_SHOWN = 5
_SECONDS_BETWEEN_LINES = 10


class ProgressBar(SweepListener):
    """A bar on a terminal. In a log, such as a cluster job's, a line now and then."""

    def __init__(self, stream_is_terminal: bool) -> None:
        self.done = self.total = 0
        self._notes = {"compiling": "", "passes": "", "best": ""}
        self._next_line = self._next_news = 0.0
        self._has_said_compiling = False
        self._bar: Any = None
        if stream_is_terminal:
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn("trials"),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
                progress.TimeRemainingColumn(),
                progress.TextColumn("{task.description}", markup=False),
                console=console.Console(stderr=True),
            )
            self._task = self._bar.add_task("")

    def trials(self, done: int, total: int) -> None:
        self.done, self.total = done, total
        if total:
            self._show()

    def compiling(self, is_compiling: bool) -> None:
        self._notes["compiling"] = "compiling" * is_compiling
        if is_compiling and self.total and time.monotonic() >= self._next_news:
            # A log gets this line even if it has just had one, since a long silence may follow.
            self._next_line, self._next_news = 0.0, time.monotonic() + _SECONDS_BETWEEN_LINES
        elif not is_compiling and self._has_said_compiling:
            self._next_line = 0.0
        if self.total or self._bar:
            self._show()

    def passes(self, loop: str, count: int) -> None:
        if not self._notes["passes"]:
            self._next_line = 0.0
        self._notes["passes"] = f"{loop} at pass {count}"
        self._show()

    def best(self, name: str, value: float) -> None:
        self._notes["best"] = f"best {name} {value:.4g}"

    def _show(self) -> None:
        is_over = 0 < self.done == self.total
        note = "" if is_over else ", ".join(filter(None, self._notes.values()))
        if self._bar:
            self._bar.update(self._task, completed=self.done, total=self.total, description=note)
            self._bar.start()
        elif is_over or time.monotonic() >= self._next_line:
            print(f"trials {self.done}/{self.total} {note}".strip(), file=sys.stderr, flush=True)
            self._has_said_compiling = bool(self._notes["compiling"])
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar and self._bar.live.is_started:
            self._bar.stop()


def show_forecast(config: str, expected: Forecast) -> None:
    """The counts are comments, so that the whole is still YAML."""
    print(config.rstrip())
    print(f"# trials: {expected.trials}")
    print(f"# already stored: {expected.stored}")
    print(f"# compiles: {expected.compiles}")


def show_summary(results: Results, ran: int, has_no_best: bool) -> None:
    show_problems(with_problems(results), results, results.folder)
    header, rows = best_table(results, _TRIALS_SHOWN)
    if rows:
        if goal := objective(results):
            print(f"Best trials, by {'lowest' if goal[1] > 0 else 'highest'} {goal[0]}:")
        _show_table(header, rows)
    if has_no_best:
        print(
            "No trial can be ranked: none completed with a finite objective and finished loops.",
            file=sys.stderr,
        )
    elif last := unranked_count(results):
        print(f"Warning: {last} of {len(results)} trials are unranked.", file=sys.stderr)
    by_status = counts(results)
    statuses = ["completed", "failed", *filter(by_status.get, ("pruned", "suspended"))]
    print(
        f"{', '.join(f'{by_status[status]} {status}' for status in statuses)}; {ran} run now, "
        f"{len(results) - ran} already stored. Results are in {results.folder}"
    )


def show_problems(trials: list[TrialResult], among: Collection[TrialResult], folder: Path) -> None:
    """`trials` has at least those of `among` that have a problem."""
    for trial, name in _named(trials, among, "failed", _TRIALS_SHOWN):
        print(f"{name} failed: {trial.error}", file=sys.stderr)
    rows: dict[str, list[tuple[int, int] | None]] = defaultdict(list)
    for loop in (loop for trial in trials for loop in trial.capped):
        rows[loop].append(loop.rows)
    for id, shares in rows.items():
        where = f"in {len(shares)} of {len(among)} trials"
        if mapped := [pair for pair in shares if pair]:
            where += ", in {} of {} rows".format(*map(sum, zip(*mapped, strict=True)))
        print(f"Warning: loop {id!r} reached its cap {where}, or failed there.", file=sys.stderr)
    show_questions(trials, among, folder)


def show_questions(trials: list[TrialResult], among: Collection[TrialResult], folder: Path) -> None:
    for trial, name in _named(trials, among, "suspended"):
        for question in trial.pending:
            print(
                f"{name} asks: {question.prompt}\n"
                f"  jaxplan answer {shlex.quote(str(folder))} {question.id} VALUE",
                file=sys.stderr,
            )


def _named(
    trials: list[TrialResult], among: Collection[TrialResult], status: str, most: int | None = None
) -> list[tuple[TrialResult, str]]:
    """Those of this status, each with its id and what sets it apart from the others."""
    chosen = [trial for trial in trials if trial.status == status][:most]
    names = varying(among) if chosen else set()
    return [(t, f"Trial {t.id}" + f" ({label(t, names)})" * bool(names)) for t in chosen]


def _show_table(header: list[str], rows: list[list[str]]) -> None:
    """On a terminal, cells are folded to fit. Elsewhere, each row stays on one line."""
    if not sys.stdout.isatty():
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        for row in (header, *rows):
            print("  ".join(map(str.ljust, row, widths)).rstrip())
        return
    from rich import console, table, text

    shown = table.Table(box=None, pad_edge=False)
    for name in header:
        shown.add_column(text.Text(name), overflow="fold")
    for row in rows:
        shown.add_row(*map(text.Text, row))
    console.Console().print(shown)
