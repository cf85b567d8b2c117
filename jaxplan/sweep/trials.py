"""The trials that a config asks for."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxplan.sweep.config import Config, param_key, replaced
from jaxplan.sweep.params import Loader, Param

MAX_TRIALS = 1_000_000


@dataclass(slots=True)
class Trial:
    params: dict[str, Param]
    seed: int
    id: str = ""
    """Set once the trial's graph is built, because its code is part of it."""


def expand(config: Config) -> list[Trial]:
    """Every point of the grid with every seed. The last axis, and then the seed, vary fastest."""
    grid = dict(config.settings.sweep.grid)
    firsts, seeds = grid.pop("seed", None), config.settings.sweep.seeds
    count = math.prod(map(len, config.settings.sweep.grid.values()))
    count *= seeds if isinstance(seeds, int) else len(seeds)
    if count > MAX_TRIALS:
        raise config.place("sweep").error(
            f"the sweep has {count:,} trials, but the limit is {MAX_TRIALS:,}.",
            "Split it into several runs, which may share one folder.",
        )
    chosen = _seeds(config, firsts)
    return [Trial(params, seed) for params in _points(config, grid) for seed in chosen]


def _seeds(config: Config, firsts: list[Any] | None) -> Sequence[int]:
    seeds, place = config.settings.sweep.seeds, config.place("sweep", "grid", "seed")
    if isinstance(seeds, list):
        if firsts:
            raise place.error("seeds are listed twice.", "Keep sweep.seeds or the axis, not both.")
        return seeds
    starts = firsts or [config.settings.seed]
    if not all(type(seed) is int and -(2**63) <= seed <= 2**64 - seeds for seed in starts):
        raise place.error(f"seeds are 64-bit integers, but got {starts}.", "Write seed=0,1,2.")
    return list(dict.fromkeys(start + offset for start in starts for offset in range(seeds)))


def _points(config: Config, grid: dict[str, list[Any]]) -> Iterator[dict[str, Param]]:
    """Each distinct value of a parameter is loaded once, and shared by the points that have it."""
    base, loader, names = config.settings.params, Loader(), list(grid)
    keys = [param_key(name) for name in names]
    axes: dict[str, list[int]] = {name: [] for name in base}
    for axis in sorted(range(len(keys)), key=lambda axis: len(keys[axis])):
        axes.setdefault(keys[axis][0], []).append(axis)
    loaded: dict[tuple[Any, ...], Param] = {}

    def param(name: str, point: tuple[int, ...]) -> Param:
        choice = (name, *[point[axis] for axis in axes[name]])
        if choice not in loaded:
            written = base.get(name)
            for axis in axes[name]:
                value, place = grid[names[axis]][point[axis]], config.place_of_param(name)
                written = replaced(written, keys[axis][1:], value, place)
            loaded[choice] = loader.param(written, config.place_of_param(name))
        return loaded[choice]

    for point in itertools.product(*(range(len(values)) for values in grid.values())):
        yield {name: param(name, point) for name in axes}
