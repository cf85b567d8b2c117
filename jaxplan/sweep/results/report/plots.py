"""The report's plots, as SVG images. Many points become a bitmap inside, so size stays flat."""

import base64
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from jaxplan.sweep.results.report.curves import Curve
from jaxplan.sweep.results.summary import brief

_INK, _TRIAL, _BEST, _PRUNED, _UNRANKED = "#57606a", "#3b6fd4", "#e8590c", "#9aa4af", "#cf222e"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxplan",
    "font.size": 10,
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#d0d7de",
    "axes.formatter.limits": (-3, 6),
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eef1f4",
    "xtick.color": _INK,
    "ytick.color": _INK,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_LARGEST = 1e150
"""Past this, an axis's own arithmetic overflows."""
_MOST_VECTORS = 400
_MOST_LABELS = 6


def is_drawn(values: Any) -> Any:
    return np.abs(values) < _LARGEST


def scatter(xs: Sequence[Any], ys: np.ndarray, best: int | None) -> str:
    """`xs` are numbers or anything else. `best` is the position of the point to mark."""
    with _axes() as axes:
        is_numeric = all(type(x) in (int, float) and abs(x) < _LARGEST for x in xs)
        if is_numeric and len(set(xs)) > _MOST_LABELS:
            _scale(axes, "x", at := np.array(xs, float))
        else:
            labels = [brief(x) for x in xs]
            at = _categories(axes, labels, map(brief, sorted(set(xs))) if is_numeric else labels)
        _scale(axes, "y", ys)
        size, alpha = np.interp(np.log10(len(ys)), [1, 4], [6, 2]), min(0.8, 9 / len(ys) ** 0.4)
        dots: Any = {"marker": "o", "linestyle": "", "markeredgewidth": 0}
        many = len(ys) > _MOST_VECTORS
        axes.plot(at, ys, color=_TRIAL, markersize=size, alpha=alpha, rasterized=many, **dots)
        if best is not None:
            axes.plot(at[best], ys[best], color=_BEST, markersize=8, **dots)
        return _image(axes)


def lines(curves: Sequence[Curve], best: str | None) -> str:
    """`best` is the id of the trial to mark."""
    points = [
        np.column_stack([c.passes, np.where(is_drawn(c.values), c.values, np.nan)]) for c in curves
    ]
    with _axes() as axes:
        values = np.concatenate([line[:, 1] for line in points])
        _scale(axes, "y", values[~np.isnan(values)])
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        bundle = LineCollection(
            points,
            colors=list(map(_colour, curves)),
            linewidths=1.1,
            alpha=min(0.7, 2 / len(curves) ** 0.5),
            rasterized=len(values) > 10 * _MOST_VECTORS,
        )
        axes.add_collection(bundle)
        for curve, line in zip(curves, points, strict=True):
            if curve.trial.id == best:
                axes.plot(*line.T, color=_BEST, linewidth=2, marker="o" * (len(line) == 1))
        axes.autoscale_view()
        return _image(axes)


def _colour(curve: Curve) -> str:
    if curve.trial.unranked:
        return _UNRANKED
    return _PRUNED if curve.trial.status == "pruned" else _TRIAL


@contextmanager
def _axes() -> Iterator[Axes]:
    # Matplotlib warns of glyphs that its own font lacks, but the browser draws the text.
    with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield Figure((4.6, 3.0), layout="constrained").add_subplot()


def _scale(axes: Axes, name: str, values: np.ndarray) -> None:
    """Logarithmic, if the values would otherwise huddle at one end."""
    axis, distinct = getattr(axes, f"{name}axis"), np.unique(values)
    if len(distinct) > 1 and distinct[-1] >= 20 * distinct[0] > 0:
        if name == "y" or np.median(distinct) < 0.25 * distinct[-1]:
            getattr(axes, f"set_{name}scale")("log")
            axis.set_minor_locator(NullLocator())
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
    else:
        axis.set_major_locator(MaxNLocator(5, integer=bool((distinct % 1 == 0).all())))


def _categories(axes: Axes, labels: list[str], order: Iterable[str]) -> np.ndarray:
    positions = {label: position for position, label in enumerate(dict.fromkeys(order))}
    shown = list(positions)[:: -(-len(positions) // _MOST_LABELS)]
    room = 54 // len(shown)
    texts = ["".join(c if c.isprintable() else " " for c in label) for label in shown]
    texts = [text if len(text) <= room else "…" + text[1 - room :] for text in texts]
    axes.set_xticks([positions[label] for label in shown], texts)
    axes.set_xlim(-0.5, len(positions) - 0.5)
    spread = 0.25 * (len(labels) > 10 * len(positions))
    jitter = np.random.default_rng(0).uniform(-spread, spread, len(labels))
    return np.array([positions[label] for label in labels]) + jitter


def _image(axes: Any) -> str:
    stream = io.BytesIO()
    bare = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(stream, format="svg", dpi=170, metadata=bare, transparent=True)
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()
