"""The report's sections of plots: which trials each shows, and what colours them."""

import numpy as np
import pandas as pd

from jaxplan.sweep.results.load import settings
from jaxplan.sweep.results.report import plots
from jaxplan.sweep.results.report.axes import ColourScale
from jaxplan.sweep.results.report.columns import ENSEMBLE, Columns, Parameter
from jaxplan.sweep.results.report.curves import find_curves, spaced
from jaxplan.sweep.results.report.markup import Html, section, tag

_PLOTS = 12
_HISTOGRAMS = 24
_DOTS = 4000
_CURVES = 150
_COLOURINGS = 2
"""The most plots of one record, each coloured by another parameter."""
_GROUPS = 8
"""A parameter's range is cut into so many parts, to measure its influence."""


def against_parameters(columns: Columns) -> str:
    """Without an objective, the first output that is a number stands in for it."""
    name = next(iter(columns.outputs), None)
    if name is None or len(drawn := columns.drawn(name)) < 2:
        return ""
    rows = _sample(drawn)
    if columns.best in drawn:
        rows = np.union1d(rows, [columns.best])
    swept = [x for x in columns.parameters if x.differs(rows)]
    points = len(np.unique(columns.points[rows]))
    has_bars = bool(swept) and columns.most_seeds() > 1 and points <= plots.MOST_BARS
    choices = _colourings(columns, rows)
    images = []
    for x in swept[:_HISTOGRAMS] or [columns.seeds]:
        colours = ColourScale(next((by for by in choices if by is not x), None))
        plot = plots.scatter(columns, rows, x, name, colours, has_bars)
        images.append((f"{name} against {x.name}", plot))

    note = "A dot for each " + (
        "completed trial."
        if len(rows) == len(drawn)
        else f"of {_DOTS:,} trials, chosen at random from {len(drawn):,}."
    )
    note += " A diamond and its bar are the mean and deviation over seeds." * has_bars
    note += " The star is the best." * (columns.best in rows)
    note += " Hollow marks are of older code." * bool(columns.is_older[rows].any())
    if hidden := columns.has_status("completed").sum() - len(drawn):
        note += f" Not drawn: {hidden:,} whose {name} is not finite or whose loops are unfinished."
    note += _more(len(swept) - _HISTOGRAMS, "parameters")
    return section(f"{name} against each {'parameter' if swept else 'seed'}", note, _grid(images))


def distributions(columns: Columns) -> str:
    """A histogram of each scalar output of an ensemble."""
    if not columns.is_ensemble():
        return ""
    sound = np.flatnonzero(columns.is_sound)
    few = [columns.age] * columns.age.differs(sound)
    few += [by for by in _colourings(columns, sound) if by.count <= _GROUPS]
    colours, images = ColourScale(few[0] if few else None), []
    completed = columns.has_status("completed")
    for name, values in list(columns.outputs.items())[:_HISTOGRAMS]:
        rows = columns.drawn(name)
        if len(rows):
            left_out = completed.sum() - len(rows)
            caption = name + f" ({left_out:,} left out)" * bool(left_out)
            images.append((caption, plots.histogram(values, rows, name, colours)))
    note = "Of the completed trials. Unranked ones, and values that are not finite, are left out."
    note += _more(len(columns.outputs) - _HISTOGRAMS, "outputs")
    return section("Distributions", note, _grid(images)) if images else ""


def curves(columns: Columns) -> str:
    results, rows = columns.results, _with_curves(columns)
    found = find_curves({row: results[row] for row in rows}, settings(results)["histories"])
    if not found:
        return ""
    names = list(found)[:_PLOTS]
    shown = np.unique([curve.row for name in names for curve in found[name]])
    choices: list[Parameter | None] = [*_colourings(columns, shown)] or [None]
    images = [
        (
            f"{name}, by {by.name}" if by else name,
            plots.lines(columns, found[name], ColourScale(by)),
        )
        for name in names
        for by in choices[: min(_COLOURINGS, _PLOTS // len(names))]
    ]

    sound = columns.points[shown[columns.is_sound[shown]]]
    note = "Of every trial that has some."
    if len(rows) < len(results):
        note = f"Of {len(shown)} of the {len(results):,} trials."
    if len(np.unique(sound)) < len(sound):
        note += " A line is the mean over seeds, and its band spans them."
    note += " A star ends the best trial's line." * (columns.best in shown)
    for marked, look in (
        (columns.has_status("running"), "Running trials are dashed."),
        (columns.has_status("suspended"), "Suspended trials are dashed."),
        (columns.is_older, "Older code is dotted."),
        (columns.has_status("pruned"), "Pruned trials are grey."),
        (columns.is_unranked | columns.has_status("failed"), "Unranked and failed ones are red."),
    ):
        note += f" {look}" * bool(marked[shown].any())
    return section("Recorded curves", note + _more(len(found) - _PLOTS, "records"), _grid(images))


def _with_curves(columns: Columns) -> list[int]:
    """The rows to draw: points from best to worst with their seeds, and some other trials."""
    if len(columns.table) <= _CURVES:
        return list(range(len(columns.table)))
    is_running = columns.has_status("running")
    running = spaced(np.flatnonzero(is_running), _CURVES // 3)
    others = spaced(np.flatnonzero(~columns.is_sound & ~is_running), _CURVES // 5)
    sound = columns.best_first(np.flatnonzero(columns.is_sound))
    room, points = _CURVES - len(running) - len(others), pd.unique(columns.points[sound])
    seeds = max(1, min(columns.most_seeds(), max(ENSEMBLE, room // max(1, len(points)))))
    sound = sound[np.isin(columns.points[sound], spaced(points, room // seeds))]
    chosen = [
        spaced(sound[columns.points[sound] == point], seeds)
        for point in pd.unique(columns.points[sound])
    ]
    best = np.array([] if columns.best is None else [columns.best])
    return sorted({int(row) for rows in (*chosen, running, others, best) for row in rows})


def _colourings(columns: Columns, shown: np.ndarray) -> list[Parameter]:
    """The parameters that can tell these rows apart, by how much they explain the first output."""
    usable = [by for by in columns.parameters if ColourScale.can_show(by) and by.differs(shown)]
    name = next(iter(columns.outputs), None)
    if name is None or len(rows := _sample(columns.drawn(name))) < 2:
        return usable
    ranks = pd.Series(columns.outputs[name][rows]).rank()

    def influence(parameter: Parameter) -> float:
        groups = parameter.index[rows] * _GROUPS // max(parameter.count, _GROUPS)
        return ranks.groupby(groups).transform("mean").var()

    return sorted(usable, key=influence, reverse=True)


def _sample(rows: np.ndarray) -> np.ndarray:
    if len(rows) <= _DOTS:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, _DOTS, replace=False))


def _more(count: int, what: str) -> str:
    return f" {count} more {what} are not drawn." * (count > 0)


def _grid(images: list[tuple[str, str]]) -> Html:
    figures = (
        tag("figure", tag("figcaption", name), tag("img", src=image, alt=f"Plot of {name}"))
        for name, image in images
    )
    return tag("div.grid", *figures)
