"""The trials that a config asks for."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxplan.core.identity.files import Stamp, stamp
from jaxplan.sweep.config.layers import replaced
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.config.references import Resolver
from jaxplan.sweep.trials.axes import SEED, Axis, check_size, parts, searched
from jaxplan.sweep.trials.params import Loader, Param

Point = tuple[int, ...]
"""A position in each part of the sweep."""


@dataclass(slots=True)
class Trial:
    params: dict[str, Param]
    seed: int
    id: str = ""
    """Set once the trial's graph is built, because its code is part of it."""
    code: str = ""
    """The part of `id` that stands for the graph, and for what it traces to."""
    own_seed: int | None = None
    """That of its random draw. It takes the place of `seed` if the graph draws from the seed."""


class TrialSpace:
    """The points of a sweep, and the trials at each. A search adds its own values to a point."""

    def __init__(self, config: Config) -> None:
        sweep, found = config.settings.sweep, parts(config)
        samples = sweep.search.samples if sweep.search else 1
        repeats = sweep.seeds if isinstance(sweep.seeds, int) else len(sweep.seeds)
        check_size(math.prod(p[0].size for p in found) * samples * repeats, config.place("sweep"))

        firsts = next((part[0].values() for part in found if part[0].key == SEED), None)
        self.seeds = _seeds(config, firsts)
        found = [part for part in found if part[0].key != SEED]
        self.points: list[Point] = list(itertools.product(*(range(p[0].size) for p in found)))
        self._first_own_seed = None if firsts else _first_own_seed(config)
        self.mapped: dict[Path, Stamp | None] = {}
        """The files whose arrays are mapped and not copied, each as it was when it was hashed."""
        self.count = len(self.points) * len(self.seeds) * samples

        self._base, self._loader = config.settings.params, Loader()
        self._axes: dict[str, list[tuple[int, Axis, list[Any]]]] = {n: [] for n in self._base}
        for number, part in enumerate(found):
            for axis in part:
                self._axes.setdefault(axis.key[0], []).append((number, axis, axis.values()))
        self._places = {name: config.place_of_param(name) for name in self._axes}
        self._loaded: dict[tuple[Any, ...], Param] = {}
        self.referenced: set[str] = set()
        """Parameters that others refer to. They need no other use."""
        self.searched = searched(config)
        self._typical = [(axis, axis.values()[0]) for axis, _ in self.searched]
        axes = [(axis, values) for own in self._axes.values() for _, axis, values in own]
        axes += [(axis, axis.values()) for axis, _ in self.searched]
        self.floats = {axis.key for axis, values in axes if {int, float} <= set(map(type, values))}
        """The keys of the axes that mix integers with floats, as in `[1, 0.5]`."""
        for number, (axis, _) in enumerate(self.searched):
            for value in axis.values():  # A bad file is found now, and not in a late round.
                others = self._typical[:number] + self._typical[number + 1 :]
                self.trials(self.points[0], [(axis, value), *others])

    def all_trials(self) -> list[Trial]:
        """The last axis, and then the seed, vary fastest. Searched parameters are typical."""
        return [trial for point in self.points for trial in self.trials(point, self._typical)]

    def trials(self, point: Point, chosen: Sequence[tuple[Axis, Any]]) -> list[Trial]:
        """One for each seed. A value is loaded once, and shared by the points that have it."""
        places = self._places | {axis.key[0]: axis.place for axis, _ in chosen}

        def written(name: str) -> Any:
            changes = [(axis, values[point[n]]) for n, axis, values in self._axes.get(name, ())]
            changes += [change for change in chosen if change[0].key[0] == name]
            value = self._base.get(name)
            for axis, part in sorted(changes, key=lambda change: len(change[0].key)):
                value = replaced(value, axis.key[1:], part, axis.place)
            return value

        params = {}
        for name, place in places.items():
            choice = (name, *[point[number] for number, _, _ in self._axes.get(name, ())])
            if (param := self._loaded.get(choice)) is None:
                resolver = Resolver(places, written)
                param = self._loader.param(resolver.resolve(written(name)), place)
                self.referenced |= resolver.used
                for table in param.tables:
                    if isinstance(table.value, np.memmap):
                        self.mapped.setdefault(table.path, stamp(table.path))
                if not resolver.used and all(axis.key[0] != name for axis, _ in chosen):
                    self._loaded[choice] = param
            params[name] = param
        first = self._first_own_seed  # The draws are the last part of a point.
        own_seed = None if first is None else (first + point[-1]) % 2**31
        return [Trial(params, seed, own_seed=own_seed) for seed in self.seeds]


def _first_own_seed(config: Config) -> int | None:
    """The seed of the first random draw, if each is to have its own. Later draws count on."""
    settings, sweep = config.settings, config.settings.sweep
    is_set = "seed" in {*settings.model_fields_set, *settings.params}
    if not sweep.random or is_set or "seeds" in sweep.model_fields_set:
        return None
    return random.Random(str(sweep.random.seed)).getrandbits(31) if sweep.random.seed else 0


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
