"""Time jaxplan beside hand-written JAX, on the default device, and print Markdown tables."""

import argparse
import platform
import statistics
from collections.abc import Sequence
from pathlib import Path

import jax

from experiments.benchmarks import chart
from experiments.benchmarks.device import CASES, Race
from experiments.benchmarks.timing import Timing


def _cell(timing: Timing) -> str:
    warm = f"{timing.warm * 1e6:.3g} µs" if timing.warm < 1e-4 else f"{timing.warm * 1e3:.4g} ms"
    return (
        f"{warm}, {timing.compile:.2f} s, {timing.memory / 1e6:.2g} MB" if timing.compile else warm
    )


def table(races: Sequence[Race]) -> str:
    rivals = list(races[0].timings)[1:]
    speedups = [
        [timings[rival].warm / timings["jaxplan"].warm for rival in rivals] for _, timings in races
    ]
    means = [statistics.geometric_mean(column) for column in zip(*speedups, strict=True)]
    rows = [
        ["", "jaxplan", *rivals, *(f"speed against {rival}" for rival in rivals)],
        ["---"] * (2 + 2 * len(rivals)),
        *(
            [workload, *map(_cell, timings.values()), *(f"{ratio:.2f}×" for ratio in ratios)]
            for (workload, timings), ratios in zip(races, speedups, strict=True)
        ),
        ["geometric mean", *[""] * (1 + len(rivals)), *(f"{mean:.2f}×" for mean in means)],
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--chart", type=Path, help="an image file to draw the results in")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    jax.config.update("jax_enable_x64", True)
    title = f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {platform.machine()}"
    print(f"{title}. Each cell: warm time, compile time, temporary memory.")
    results = {}
    for name in options.cases or CASES:
        results[name] = list(CASES[name]())
        print(f"\n{name}\n\n{table(results[name])}", flush=True)
    if options.chart:
        chart.draw(results, title, options.chart)


if __name__ == "__main__":
    main()
