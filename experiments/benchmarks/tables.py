"""Races as Markdown tables, in which each mean stands beside its worst case."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from experiments.benchmarks.timing import ON_XLA, Race, Timing
from experiments.benchmarks.workloads import SMALL

_BETTER = "the better of vmap and lax.map"


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _cell(timing: Timing) -> str:
    warm = f"{timing.warm * 1e6:.3g} µs" if timing.warm < 1e-4 else f"{timing.warm * 1e3:.4g} ms"
    memory = np.format_float_positional(timing.memory / 1e6, 2, fractional=False, trim="-")
    return f"{warm}, {timing.compile:.2f} s, {memory} MB" if timing.compile else warm


def _speedups(race: Race) -> dict[str, float]:
    """How many times as fast as each rival jaxplan is."""
    (_, ours), *rivals = race.timings.items()
    ratios = {name: timing.warm / ours.warm for name, timing in rivals}
    if {"vmap", "lax.map"} <= ratios.keys():
        ratios[_BETTER] = min(ratios["vmap"], ratios["lax.map"])
    return ratios


def _against(races: Sequence[Race], rival: str) -> dict[str, float]:
    """By workload, for those that have this rival."""
    return {race.workload: found[rival] for race in races if rival in (found := _speedups(race))}


def table(races: Sequence[Race]) -> str:
    names = list(dict.fromkeys(name for race in races for name in race.timings))
    rivals = list(dict.fromkeys(rival for race in races for rival in _speedups(race)))
    columns = [_against(races, rival) for rival in rivals]
    rows = [
        [
            workload,
            backend or "no loop",
            *(_cell(timings[name]) if name in timings else "" for name in names),
            *(f"{column[workload]:.2f}×" if workload in column else "" for column in columns),
        ]
        for workload, timings, backend in races
    ]
    for label, combine in (("geometric mean", statistics.geometric_mean), ("worst case", min)):
        ratios = [f"{combine(column.values()):.2f}×" for column in columns]
        rows.append([label, *[""] * (1 + len(names)), *ratios])
    return markdown(["", "backend", *names, *(f"speed against {rival}" for rival in rivals)], rows)


def summary(results: Mapping[str, Sequence[Race]]) -> str:
    return markdown(["", "geometric mean", "worst case"], list(_headlines(results)))


def _headlines(results: Mapping[str, Sequence[Race]]) -> Iterator[list[str]]:
    if ensembles := results.get("small_ensembles"):
        small = [race for race in ensembles if race.workload in [make.__name__ for make in SMALL]]
        for label, races in (("SMALL", small), (f"All {len(ensembles)} ensembles", ensembles)):
            for rival in ("vmap", _BETTER, "Numba"):
                yield _headline(f"{label}: speed against {rival}", _against(races, rival))
            compiles = {name: t["jaxplan"].compile / t["vmap"].compile for name, t, _ in races}
            yield _headline(f"{label}: compile time against vmap's", compiles, less_is_better=True)
    if gradients := results.get("small_gradients"):
        label = f"Their gradients: speed against {_BETTER} of Equinox's loop"
        yield _headline(label, _against(gradients, _BETTER))
    if singles := results.get("loop_gradients"):
        yield _headline("One loop's gradient: speed against Equinox", _against(singles, "Equinox"))
    if libraries := results.get("libraries"):
        for rival in ("vmap", _BETTER):
            yield _headline(f"Libraries: speed against {rival}", _against(libraries, rival))
        compiles = {name: t["jaxplan"].compile / t["vmap"].compile for name, t, _ in libraries}
        yield _headline("Libraries: compile time against vmap's", compiles, less_is_better=True)
    for case, races in results.items():
        if ratios := _against(races, ON_XLA):
            yield _headline(f"{case}: speed against {ON_XLA}", ratios)


def _headline(label: str, ratios: Mapping[str, float], less_is_better: bool = False) -> list[str]:
    worst = (max if less_is_better else min)(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values())
    return [label, f"{mean:.2f}×", f"{ratios[worst]:.2f}×, {worst}"]
