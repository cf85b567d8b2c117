"""A chart of how much faster or slower jaxplan is than each rival."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from experiments.benchmarks.timing import ON_XLA, Race

_NOT_RIVALS = ("one arm", "cap of 2,000", ON_XLA)


def draw(results: Mapping[str, Sequence[Race]], title: str, path: Path) -> None:
    labels, ratios = [], []
    for case, races in results.items():
        for workload, timings, _ in races:
            rivals = {n: t.warm for n, t in timings.items() if n not in ("jaxplan", *_NOT_RIVALS)}
            if rivals:
                best = min(rivals, key=rivals.__getitem__)
                labels.append(f"{case.replace('_', ' ')}: {workload} (against {best})")
                ratios.append(rivals[best] / timings["jaxplan"].warm)
    figure = Figure(figsize=(9, 1 + 0.26 * len(labels)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7ab0" if ratio >= 1 else "#c8552d" for ratio in ratios]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios], padding=3, fontsize=8)
    ticks = [2.0**power for power in range(-1, 1 + int(math.log2(max(16, *ratios))))]
    axes.set(xscale="log", xlim=(min(0.5, *ratios) / 1.5, max(16, *ratios) * 1.5), title=title)
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_xlabel("jaxplan's speed, relative to the fastest rival")
    axes.tick_params(labelsize=8, which="both", length=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.margins(y=0.01)
    axes.invert_yaxis()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxplan"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
