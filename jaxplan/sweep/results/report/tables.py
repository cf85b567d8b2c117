"""The report's sections that list trials."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from jaxplan.core.errors import StoreError
from jaxplan.sweep.results.load import leaders, objective
from jaxplan.sweep.results.report.columns import Columns, split_names
from jaxplan.sweep.results.report.markup import Html, section, table, tag
from jaxplan.sweep.results.report.privacy import Censor
from jaxplan.sweep.results.summary import brief

LISTED = 20
_BEST = 10
_EXAMPLES = 3
_MESSAGE_LENGTH = 2000
_DIGITS = 6
_SUMMARY_ROWS = 200
_UNFOLDED_ROWS = 12
_MOST_POINTS = 10_000
_MOST_WORDS = 8

Cells = list[tuple[str, list[str]]]
"""The columns of a table, each with its heading."""


def best(columns: Columns, censor: Censor, all_runs: bool) -> str:
    if not (entries := leaders(columns.results, _BEST)):
        return ""
    rows, goal = columns.rows_of([entry.trial.id for entry in entries]), objective(columns.results)
    if not goal:
        listing = _listing(columns, rows, censor, all_runs)
        return section("First trials", "There is no objective.", listing)
    note = f"By {'lowest' if goal[1] > 0 else 'highest'} {goal[0]}."
    spread: Cells = []
    if entries[0].mean is not None:
        means = [brief(entry.mean, _DIGITS) for entry in entries]
        spread = [(f"mean {goal[0]}", means), ("deviation", [_deviation(columns, r) for r in rows])]
        note += " A row is a point of the sweep, with its best seed."
    note += " Only the latest code is ranked." * bool(columns.is_older.any())
    listing = _listing(columns, rows, censor, all_runs, spread)
    if columns.best is None:
        return section("No trial can be ranked", note, listing)
    return section("Best trials", note, tag("div.ranked", listing))


def _deviation(columns: Columns, row: int) -> str:
    """Of the objective, over the seeds of this trial's point."""
    if columns.goal is None:
        return ""
    rows = columns.drawn(columns.goal, np.flatnonzero(columns.points == columns.points[row]))
    return brief(columns.outputs[columns.goal][rows].std(ddof=1), 3) if len(rows) > 1 else ""


def older(columns: Columns, censor: Censor) -> str:
    if not len(rows := np.flatnonzero(columns.is_older)):
        return ""
    note = "Made by older code or data, so not ranked with the others."
    if len(rows) > _BEST:
        note += f" The {'best' if columns.goal else 'first'} {_BEST} of {len(rows):,}."
    listing = _listing(columns, columns.best_first(rows)[:_BEST], censor, all_runs=True)
    return section("Trials of older code", note, tag("div.older", listing))


def _listing(
    columns: Columns, rows: np.ndarray, censor: Censor, all_runs: bool, spread: Cells | None = None
) -> Html:
    """Each trial's id, the parameters that vary, and those outputs that fit in a cell."""
    part = columns.table.iloc[rows]
    own = ["id", "run", "code"] if all_runs else ["id"]
    cells: Cells = [(name, [str(value)[:8] for value in part[name].fillna("")]) for name in own]
    cells += [(by.name, [by.label(at, _DIGITS) for at in by.index[rows]]) for by in columns.swept()]
    cells += spread or []
    is_completed = columns.has_status("completed")[rows]
    if not is_completed.all():
        cells.append(("ended", part["status"].tolist()))
    for name in sorted(split_names(part)[1], key=lambda name: name != columns.goal):
        has_one = is_completed if name in columns.outputs else part[name].notna()
        pairs = zip(part[name], has_one, strict=True)
        cells.append(
            (name.removeprefix("outputs."), [censor(_cell(x)) * bool(on) for x, on in pairs])
        )
    reasons = zip(part["unranked"], columns.is_unranked[rows], strict=True)
    cells.append(("unranked", [censor(why) if is_unranked else "" for why, is_unranked in reasons]))
    header, texts = zip(*((name, texts) for name, texts in cells if any(texts)), strict=True)
    return table(header, zip(*texts, strict=True))


def _cell(value: Any) -> str:
    """Empty for an array that is too long to write out, such as a history or weights."""
    text = brief(value, _DIGITS)
    is_many = isinstance(value, list | dict) or text.endswith(" array>")
    return "" if is_many and text.startswith("<") else text


def summary(columns: Columns, censor: Censor) -> str:
    """Statistics over seeds or draws. They are folded if there are many."""
    has_seeds = columns.most_seeds() > 1 and columns.points.max() < _MOST_POINTS
    if not (has_seeds or columns.has_draws()):
        return ""
    frame = columns.results.summary()
    if (frame := frame[frame["count"] + frame["not_finite"] > 0]).empty:
        return ""
    hidden = ["unranked", *([] if frame["not_finite"].any() else ["not_finite"])]
    hidden += [] if columns.is_ensemble() else ["5%", "25%", "75%", "95%"]
    shown = frame.head(_SUMMARY_ROWS).drop(columns=hidden)
    keys = shown.index.to_frame().itertuples(index=False, name=None)
    rows = [
        [*(censor(brief(x, _DIGITS)) for x in key), *map(_statistic, values)]
        for key, values in zip(keys, shown.itertuples(index=False, name=None), strict=True)
    ]
    header = [*shown.index.names, *(name.replace("_", " ") for name in shown.columns)]
    listing = tag("div.summary", table(header, rows))
    if len(rows) > _UNFOLDED_ROWS:
        listing = tag("details", tag("summary", f"{len(rows)} rows"), listing)
    note = f"Over {'draws' if columns.has_draws() else 'seeds'}."
    note += " Older code is left out." * bool(columns.is_older.any())
    note += " Unranked trials are left out." * bool(columns.is_unranked.any())
    note += f" The first {len(rows)} of {len(frame):,} rows." * (len(frame) > len(rows))
    return section("Summary", note, listing, _tallies(columns, censor))


def _tallies(columns: Columns, censor: Censor) -> str:
    """How often each output that is one of a few words, such as a loop's status, is each."""
    rows = []
    for name in split_names(columns.table)[1]:
        if pd.api.types.infer_dtype(column := columns.table[name]) == "string":
            counts = column[~columns.is_older].value_counts()
            if 0 < len(counts) <= _MOST_WORDS:
                words = (f"{censor(word)} in {count:,}" for word, count in counts.items())
                rows.append((name, ", ".join(words)))
    return table((), rows) if rows else ""


def _statistic(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else "" if np.isnan(value) else brief(value, 4)


def running(columns: Columns) -> str:
    if not len(rows := np.flatnonzero(columns.has_status("running"))):
        return ""
    cells = []
    for row in rows[:LISTED]:
        trial, latest = columns.results[row], []
        with suppress(StoreError):
            latest = [_latest(loop, records) for loop, records in trial.curves().items()]
        cells.append((trial.id[:8], columns.label(row), "; ".join(latest) or "none yet"))
    note = f"The first {LISTED} of {len(rows):,}." * (len(rows) > LISTED)
    return section("Running trials", note, table(("id", "trial", "latest record"), cells))


def _latest(loop: str, records: dict[str, Any]) -> str:
    last = (
        f"{name} {brief(values[-1].item(), 4)}"
        for name, values in sorted(records.items(), key=lambda item: item[0] != "pass")
        if isinstance(values, np.ndarray) and values.ndim == 1 and len(values)
    )
    return f"{loop}: {', '.join(last)}"


def grouped(title: str, columns: Columns, name: str, which: np.ndarray, censor: Censor) -> str:
    """A panel for each message in the column `name`, with some of its trials."""
    rows = np.flatnonzero(which)
    index, messages = pd.factorize(columns.table[name].iloc[rows], use_na_sentinel=False)
    panels = []
    for place in np.argsort(-np.bincount(index), kind="stable")[:LISTED]:
        alike = rows[index == place]
        names = (f"{columns.results[row].id[:8]} {columns.label(row)}" for row in alike[:_EXAMPLES])
        more = f"and {len(alike) - _EXAMPLES:,} more" * (len(alike) > _EXAMPLES)
        who = tag("div.who", *(tag("div", name) for name in names), more)
        message = tag("pre", censor(str(messages[place]))[:_MESSAGE_LENGTH])
        panels.append(tag("div.panel failure", message, who))
    note = f"The {LISTED} commonest of {len(messages):,} messages." * (len(messages) > LISTED)
    return section(title, note, *panels) if panels else ""


def waiting(columns: Columns, censor: Censor) -> str:
    rows = [
        (question.id, columns.label(row), censor(str(question.prompt)))
        for row in np.flatnonzero(columns.has_status("suspended"))[:LISTED]
        for question in columns.results[row].pending
    ]
    note = "Reply with jaxplan answer DIR ID VALUE."
    return section("Questions", note, table(("id", "trial", "question"), rows)) if rows else ""
