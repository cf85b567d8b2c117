"""The report's plots, as SVG images. Many points become a bitmap inside, so size stays flat."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.transforms import offset_copy

from jaxplan.sweep.results.report import axes as style
from jaxplan.sweep.results.report.axes import ColourScale, huddles, image, is_wide, new_axes, scale
from jaxplan.sweep.results.report.columns import Columns, Parameter, is_drawn
from jaxplan.sweep.results.report.curves import Curve, spaced

MOST_BARS = 100
"""With more points of the sweep than this, bars for their seeds would hide each other."""
_MOST_VECTORS = 400
_MOST_LABELS = 8
_BINS = 60
_SMALL = 1000
_BESIDE = 7
"""How far a bar is to the right of its dots, in points."""
_STAR: Any = {"marker": "*", "markersize": 13, "color": style.ORANGE, "markeredgecolor": "white"}


def scatter(
    columns: Columns, rows: np.ndarray, x: Parameter, y: str, colours: ColourScale, has_bars: bool
) -> str:
    """The output `y` of some trials. A bar is a point's mean and deviation over its seeds."""
    ys, points, is_older = columns.outputs[y][rows], columns.points[rows], columns.is_older[rows]
    with new_axes(x.name, y) as axes:
        if x.numbers is not None and x.count > _MOST_LABELS:
            xs = x.numbers[x.index[rows]]
            scale(axes, "x", xs, huddles(np.unique(xs)))
        else:
            _label_categories(axes, x)
            xs = x.index[rows] + _offsets(x.index[rows], points, colours, rows, has_bars)
        scale(axes, "y", ys, is_wide(ys))
        size = np.interp(np.log10(len(ys)), [1, 4], [36, 4]) * (0.5 if has_bars else 1)
        faces = colours(rows)
        faces[:, 3] = min(0.45 if has_bars else 0.85, 12 / len(ys) ** 0.4)
        edges = faces * is_older[:, None]
        faces[is_older, 3] = 0
        axes.scatter(xs, ys, size, faces, edgecolors=edges, rasterized=len(ys) > _MOST_VECTORS)
        for point in np.unique(points) if has_bars else ():
            _bar(axes, columns, y, point, xs[points == point].mean(), colours)
        axes.plot(xs[rows == columns.best], ys[rows == columns.best], zorder=4, **_STAR)
        colours.explain(axes)
        return image(axes)


def _bar(axes: Any, columns: Columns, y: str, point: int, x: float, colours: ColourScale) -> None:
    """Of all the point's seeds, even if the dots are a sample."""
    rows = columns.drawn(y, np.flatnonzero(columns.points == point))
    seeds, [colour] = columns.outputs[y][rows], colours(rows[:1])
    mean, deviation = seeds.mean(), seeds.std(ddof=1) if len(seeds) > 1 else 0
    low = mean - deviation
    if low <= 0 and axes.get_yscale() == "log":
        low = seeds.min()
    face = "white" if columns.is_older[rows[0]] else colour
    axes.update_datalim([(x, low), (x, mean + deviation)])
    beside = offset_copy(axes.transData, axes.get_figure(), x=_BESIDE, units="points")
    look: Any = {"color": colour, "transform": beside}
    axes.plot([x, x], [low, mean + deviation], marker="_", markersize=4, linewidth=1.2, **look)
    axes.plot(x, mean, "D", markerfacecolor=face, markersize=4.5, **look)


def _label_categories(axes: Axes, x: Parameter) -> None:
    shown = range(0, x.count, -(-x.count // _MOST_LABELS))
    labels = style.labels(x, shown, 20)
    is_crowded = len(labels) * max(map(len, labels)) > 40
    slant: Any = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks(shown, labels, **slant)
    axes.set_xlim(-0.5, x.count - 0.5)


def _offsets(
    places: np.ndarray, points: np.ndarray, colours: ColourScale, rows: np.ndarray, has_bars: bool
) -> np.ndarray:
    """Moves dots of one category apart: a point's seeds together, or else at random."""
    if not has_bars:
        spread = 0.25 * (len(rows) > 10 * len(np.unique(places)))
        return np.random.default_rng(0).uniform(-spread, spread, len(rows))
    hues = colours.parameter.index[rows] if colours.parameter else 0
    order = pd.Series(hues * (points.max() + 1) + points).groupby(places).rank(method="dense")
    count = order.groupby(places).transform("max")
    return ((order - (count + 1) / 2) * np.minimum(0.3, 0.8 / count)).to_numpy()


def lines(columns: Columns, curves: Sequence[Curve], colours: ColourScale) -> str:
    """The completed seeds of a point become their mean, in a band from least to greatest."""
    seeds: dict[tuple[str, int], list[Curve]] = defaultdict(list)
    for curve in curves:
        is_sound = columns.is_sound[curve.row]
        seeds[("point", columns.points[curve.row]) if is_sound else ("row", curve.row)] += [curve]
    with new_axes(curves[0].x) as axes:
        sound = [curve for curve in curves if not columns.is_unranked[curve.row]] or curves
        values = np.concatenate([curve.values for curve in sound])
        values = values[is_drawn(values)]
        scale(axes, "y", values, is_wide(values))
        axes.xaxis.set_major_locator(style.ticks(whole=True))
        is_many = sum(len(own[0].passes) for own in seeds.values()) > 10 * _MOST_VECTORS
        alpha = min(0.9, 3.5 / len(seeds) ** 0.5)
        least = np.inf
        for own in seeds.values():
            row, (passes, low, mean, high) = own[0].row, _over_seeds(own)
            least = np.min(mean, where=mean > 0, initial=least)
            colour, dashes = _stroke(columns, row, colours)
            look: Any = {"color": colour, "rasterized": is_many}
            if len(own) > 1:
                axes.fill_between(passes, low, high, alpha=0.2 * alpha, linewidth=0, **look)
            look |= {"linestyle": dashes, "linewidth": 1.4, "alpha": alpha}
            if columns.is_unranked[row] and len(sound) < len(curves):
                _add_outlier(axes, np.column_stack([passes, mean]), values, look)
            else:
                axes.plot(passes, mean, marker="o" * (len(passes) == 1), **look)
            if any(curve.row == columns.best for curve in own):
                axes.plot(passes[-1:], mean[-1:], zorder=4, **_STAR)
        if axes.get_yscale() == "log":  # One seed's dip towards zero would flatten every line.
            axes.set_ylim(bottom=max(axes.get_ylim()[0], least / 10))
        colours.explain(axes)
        return image(axes)


def _add_outlier(axes: Axes, line: np.ndarray, others: np.ndarray, look: dict[str, Any]) -> None:
    """A curve that may have diverged widens the axis by at most the others' range, either way."""
    axes.add_collection(LineCollection([line], **look), autolim=False)
    if len(others):
        place = axes.yaxis.get_transform().transform
        (low, high), own = place(np.array([others.min(), others.max()])), place(line[:, 1])
        line = line[(own >= 2 * low - high) & (own <= 2 * high - low)]
    axes.update_datalim(line)
    axes.autoscale_view()


def _over_seeds(curves: Sequence[Curve]) -> tuple[np.ndarray, ...]:
    """The passes, and at each the least, mean and greatest of the seeds that have reached it."""
    passes = np.unique(np.concatenate([curve.passes for curve in curves]))
    passes = spaced(passes, max(len(curve.passes) for curve in curves))
    values = np.array([np.interp(passes, c.passes, c.values, np.nan, np.nan) for c in curves])
    values[~is_drawn(values)] = np.nan
    return passes, np.nanmin(values, 0), np.nanmean(values, 0), np.nanmax(values, 0)


def _stroke(columns: Columns, row: int, colours: ColourScale) -> tuple[Any, str]:
    status = columns.results[row].status
    if columns.is_unranked[row] or status == "failed":
        return style.RED, "-"
    if status == "pruned":
        return style.GREY, "-"
    is_going = status in ("running", "suspended")
    return colours([row])[0], ":" if columns.is_older[row] else "--" if is_going else "-"


def histogram(values: np.ndarray, rows: np.ndarray, name: str, colours: ColourScale) -> str:
    """Of all the `rows`: an outline for each colour. Far outliers are counted, and not drawn."""
    values = values[rows]
    # Small whole numbers would fall unevenly into logarithmic bins.
    is_log = huddles(values) and not ((values % 1 == 0).all() and np.median(values) < _SMALL)
    positions = np.log10(values) if is_log else values
    low, high = np.quantile(positions, [0.005, 0.995])
    margin = high - low or np.inf
    is_near = (positions >= low - margin) & (positions <= high + margin)
    hues = colours.parameter.index[rows] if colours.parameter else np.zeros(len(rows), int)
    count = int(np.clip(3 * len(rows) ** 0.4, 6, _BINS))
    edges = _edges(positions[is_near], count)
    with new_axes(name, "trials") as axes:
        scale(axes, "x", values[is_near], is_log)
        axes.yaxis.set_major_locator(style.ticks(whole=True))
        for hue, colour in enumerate(colours.palette):
            counts, _ = np.histogram(positions[is_near & (hues == hue)], edges)
            face = (*colour[:3], 0.25 if colours.parameter else 0.6)
            at = 10**edges if is_log else edges
            axes.stairs(counts, at, fill=True, facecolor=face, edgecolor=colour, linewidth=1.2)
        if len(edges) == 2:  # One bin would fill the plot.
            axes.margins(x=2)
        if far := np.count_nonzero(~is_near):
            note = f"{far:,} not drawn; all span {values.min():.3g} to {values.max():.3g}"
            axes.set_title(note, loc="right", fontsize=9, color=style.INK)
        colours.explain(axes)
        return image(axes)


def _edges(values: np.ndarray, count: int) -> np.ndarray:
    """Whole numbers get bins of a whole width, since uneven bins would show as a comb."""
    low, high = values.min(), values.max()
    if (values % 1 == 0).all() and max(-low, high) < 2**50:
        width = np.ceil((high - low + 1) / count)
        return low - 0.5 + width * np.arange((high - low) // width + 2)
    return (
        np.linspace(low, high, count + 1)
        if low < high
        else low + np.array([-0.01, 0.01]) * abs(low)
    )
