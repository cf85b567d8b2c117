"""What all plots share: their style, scales and colours, and how they become SVG images."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, Normalize, to_rgba, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from jaxplan.sweep.results.report.columns import Parameter

INK, BLUE, ORANGE, GREY, RED = "#57606a", "#3b6fd4", "#e8590c", "#9aa4af", "#cf222e"
# Orange, grey and red mark the best, pruned and unranked trials, so no value has one of those.
_CATEGORIES = BLUE, "#1a9e77", "#a64fc9", "#c9a400", "#22b8cf", "#8c564b", "#f06fb0", "#24292f"
_RAMP = ListedColormap(mpl.colormaps["viridis"](np.linspace(0, 0.88, 256)))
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
    "axes.labelcolor": INK,
    "grid.color": "#eef1f4",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 1.4,
    "xtick.color": INK,
    "ytick.color": INK,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_LEGEND_WIDTH = 16
"""In characters."""
_WIDE = 20
"""Positive values whose greatest is this many times their least may get a logarithmic axis."""
_PLAIN = FuncFormatter(lambda value, _: f"{value:.4g}")


class ColourScale:
    """A colour for each trial by a parameter: of a legend for few values, or of a colour bar."""

    def __init__(self, parameter: Parameter | None) -> None:
        self.parameter = parameter
        self.bar: ScalarMappable | None = None
        self.palette = to_rgba_array([BLUE])
        if parameter is None:
            return
        count, numbers = parameter.count, parameter.numbers
        if numbers is None:
            self.palette = to_rgba_array(_CATEGORIES[:count])
        elif count <= len(_CATEGORIES):
            self.palette = _RAMP(np.linspace(0, 1, count))
        else:
            norm = LogNorm if huddles(numbers) else Normalize
            self.bar = ScalarMappable(norm(numbers[0], numbers[-1]), _RAMP)

    @staticmethod
    def can_show(parameter: Parameter) -> bool:
        return parameter.numbers is not None or parameter.count <= len(_CATEGORIES)

    def __call__(self, rows: Any) -> np.ndarray:
        if self.parameter is None:
            return np.tile(to_rgba(BLUE), (len(rows), 1))
        index = self.parameter.index[rows]
        if self.bar and self.parameter.numbers is not None:
            return self.bar.to_rgba(self.parameter.numbers[index])
        return self.palette[index]

    def explain(self, axes: Any) -> None:
        """Add the legend or the colour bar."""
        if self.parameter is None:
            return
        title = shortened(self.parameter.name, _LEGEND_WIDTH)
        if self.bar:
            bar = axes.figure.colorbar(self.bar, ax=axes, label=title, format=_PLAIN, aspect=25)
            if isinstance(norm := self.bar.norm, LogNorm):
                bar.set_ticks(_log_ticks(np.array([norm.vmin, norm.vmax])))
            bar.minorticks_off()
            bar.outline.set_visible(False)
        else:
            handles = [Line2D([], [], color=colour, linewidth=3) for colour in self.palette]
            texts = labels(self.parameter, range(len(handles)), _LEGEND_WIDTH)
            axes.figure.legend(handles, texts, title=title, loc="outside right upper")


@contextmanager
def new_axes(x: str, y: str = "") -> Iterator[Axes]:
    # Matplotlib warns of glyphs that its own font lacks, but the browser draws the text.
    with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        axes = Figure((5.2, 3.2), layout="constrained").add_subplot()
        axes.set(xlabel=shortened(x, 50), ylabel=shortened(y, 34))
        yield axes


def is_wide(values: np.ndarray) -> bool:
    return len(values) > 1 and values.max() >= _WIDE * values.min() > 0


def huddles(values: np.ndarray) -> bool:
    """Whether most of the values would be at one end of a linear axis."""
    return is_wide(values) and np.median(values) < 0.25 * values.max()


def scale(axes: Axes, name: str, values: np.ndarray, is_log: bool) -> None:
    axis = getattr(axes, f"{name}axis")
    if is_log:
        getattr(axes, f"set_{name}scale")("log")
        axis.set_major_locator(_log_ticks(values))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(_PLAIN)
    else:
        axis.set_major_locator(ticks(whole=bool((values % 1 == 0).all())))


def ticks(whole: bool) -> MaxNLocator:
    return MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=2 if whole else 3)


def _log_ticks(values: np.ndarray) -> LogLocator:
    is_narrow = values.max() < 200 * values.min()
    return LogLocator(subs=(1, 3) if is_narrow else (1,), numticks=7)


def labels(parameter: Parameter, places: range, room: int) -> list[str]:
    """Values that are too long first lose the words that they all start or end with."""
    texts = [parameter.label(place) for place in places]
    if len(set(texts)) > 1 and max(map(len, texts)) > room:
        start = _shared_start(texts)
        texts = [text.removeprefix(start) for text in texts]
        end = _shared_start([text[::-1] for text in texts])[::-1]
        texts = ["…" * bool(start) + text.removesuffix(end) + "…" * bool(end) for text in texts]
    return [shortened(text, room) for text in texts]


def _shared_start(texts: list[str]) -> str:
    """In whole words."""
    words = zip(*(re.split(r"([\W_])", text) for text in texts), strict=False)
    return "".join(each[0] for each in takewhile(lambda each: len(set(each)) == 1, words))


def shortened(text: str, room: int) -> str:
    """Without its middle, since paths differ at the end and other texts often at the start."""
    text = "".join(c if c.isprintable() else " " for c in text)
    head = room // 3
    return text if len(text) <= room else f"{text[:head]}…{text[head + 1 - room :]}"


def image(axes: Any) -> str:
    stream = io.BytesIO()
    bare = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(stream, format="svg", dpi=150, metadata=bare, transparent=True)
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()
