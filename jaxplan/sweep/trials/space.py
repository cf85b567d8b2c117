"""The trials that a config asks for."""

import math
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.core.identity.files import Stamp, stamp
from jaxplan.sweep.config.layers import replaced
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.config.references import Resolver
from jaxplan.sweep.trials.axes import SEED, Axis, check_size, parts, searched
from jaxplan.sweep.trials.params import Loader, Param
from jaxplan.sweep.trials.table import Column, Trials, grouped, is_plain, taken

_LONG_AXIS = 256
"""An axis with more floats than this is kept as an array, and not as a parameter for each."""


class SearchPoint(NamedTuple):
    """A point of the sweep, with the values that a search has chosen there."""

    point: int
    chosen: Sequence[tuple[Axis, Any]]


class _Swept(NamedTuple):
    axis: Axis
    values: Any
    """A list, or an array of floats."""
    part: int

    def value(self, choice: int) -> Any:
        value = self.values[choice]
        return float(value) if isinstance(self.values, np.ndarray) else value


class TrialSpace:
    """The points of a sweep, and the trials at each. A search adds its own values to a point."""

    def __init__(self, config: Config) -> None:
        sweep, all_parts = config.settings.sweep, parts(config)
        samples = sweep.search.samples if sweep.search else 1
        repeats = sweep.seeds if isinstance(sweep.seeds, int) else len(sweep.seeds)
        size = math.prod(part[0].size for part in all_parts)
        check_size(size * samples * repeats, config.place("sweep"))
        firsts = next((part[0].values() for part in all_parts if part[0].key == SEED), None)
        self.seeds = _seeds(config, firsts)
        others = [part for part in all_parts if part[0].key != SEED]
        self._sizes = [part[0].size for part in others]
        self.points = range(math.prod(self._sizes))
        self.count = len(self.points) * len(self.seeds) * samples
        self._first_own_seed = None if firsts else _first_own_seed(config)
        self._config, self._loader = config, Loader()
        self._swept = [_Swept(x, _values(x), n) for n, part in enumerate(others) for x in part]
        self.mapped: dict[Path, Stamp | None] = {}
        """The files whose arrays are mapped and not copied, each as it was when it was hashed."""
        self.referenced: set[str] = set()
        """Parameters that others refer to. They need no other use."""
        self.searched = searched(config)
        keys = [*(each.axis.key for each in self._swept), *(axis.key for axis, _ in self.searched)]
        self.varying = [".".join(key) for key in keys]
        """The dotted names that are swept."""
        self._typical = [(axis, axis.values()[0]) for axis, _ in self.searched]
        axes = [(axis, values) for axis, values, _ in self._swept if isinstance(values, list)]
        axes += [(axis, axis.values()) for axis, _ in self.searched]
        self.floats = {axis.key for axis, values in axes if _mixes_numbers(values)}
        """The keys of the axes that mix integers with floats, as in `[1, 0.5]`."""
        for number, (axis, _) in enumerate(self.searched):
            before, after = self._typical[:number], self._typical[number + 1 :]
            # A bad file is found now, and not in a late round.
            self.table(
                [SearchPoint(0, [*before, (axis, value), *after]) for value in axis.values()]
            )

    def all_trials(self) -> Trials:
        """The last axis, and then the seed, vary fastest. Searched parameters are typical."""
        points = np.arange(len(self.points))
        return self._table(points, [self._typical], np.zeros_like(points))

    def table(self, asked: Sequence[SearchPoint]) -> Trials:
        """A trial for each seed at each of the points `asked`."""
        points = np.array([point for point, _ in asked])
        return self._table(points, [chosen for _, chosen in asked], np.arange(len(asked)))

    def _table(
        self, points: np.ndarray, chosen: Sequence[Sequence[tuple[Axis, Any]]], which: np.ndarray
    ) -> Trials:
        """`which` gives each point its place in `chosen`."""
        choices = [*(np.unravel_index(points, self._sizes) if self._sizes else ()), which]
        swept = self._swept + [
            _Swept(axis, [values[number][1] for values in chosen], len(self._sizes))
            for number, (axis, _) in enumerate(chosen[0])
        ]
        names = list(
            dict.fromkeys([*self._config.settings.params, *(x.axis.key[0] for x in swept)])
        )
        each_seed = np.repeat(np.arange(len(points)), len(self.seeds))
        columns = {
            name: self._column(name, names, swept, choices).take(each_seed) for name in names
        }
        is_wide = max(self.seeds) >= 2**63
        seeds = np.tile(np.array(self.seeds, object if is_wide else np.int64), len(points))
        if (first := self._first_own_seed) is None:
            return Trials(columns, seeds, None)
        draws = choices[-2][each_seed]  # They are the last part of a point.
        return Trials(columns, seeds, (first + draws) % 2**31)

    def _column(
        self, name: str, names: list[str], swept: list[_Swept], choices: list[np.ndarray]
    ) -> Column[Param]:
        """One parameter at each point. A value is loaded once for all the points that have it."""
        own = [each for each in swept if each.axis.key[0] == name]
        long = [each for each in own if _can_stay_array(each, own)]
        sources, place = {name}, self._config.place_of_param(name)

        def written(point: int, name: str) -> Any:
            value = self._config.settings.params.get(name)
            changes = (each for each in swept if each.axis.key[0] == name)
            for each in sorted(changes, key=lambda each: len(each.axis.key)):
                part = each.value(choices[each.part][point])
                value = replaced(value, each.axis.key[1:], part, each.axis.place)
            return value

        while True:  # Loading shows which other parameters it refers to, and so varies with.
            arrays = {each.axis.key for each in long}
            varying = (x for x in swept if x.axis.key[0] in sources and x.axis.key not in arrays)
            labels = [choices[part] for part in {each.part for each in varying}]
            index, params, used = np.empty(len(choices[0]), np.intp), [], set[str]()
            for number, points in enumerate(grouped(labels, len(index))):
                resolver = Resolver(names, partial(written, points[0]))
                params.append(self._loader.param(resolver.resolve(written(points[0], name)), place))
                index[points] = number
                used |= resolver.used
                self.referenced |= resolver.used
            can_stay = not long or (not used and all(_has_leaves(p, long) for p in params))
            if used <= sources and can_stay:
                break
            sources, long = sources | used, []
        for table in (table for param in params for table in param.tables):
            if isinstance(table.value, np.memmap):
                self.mapped.setdefault(table.path, stamp(table.path))
        return Column(
            params, index, {x.axis.key[1:]: taken(x.values, choices[x.part]) for x in long}
        )


def _values(axis: Axis) -> Any:
    if axis.size <= _LONG_AXIS:
        return axis.values()
    if (floats := axis.floats()) is not None:
        return floats
    values = axis.values()
    return np.array(values) if set(map(type, values)) == {float} else values


def _mixes_numbers(values: list[Any]) -> bool:
    """Whether it has integers and floats, or is lists that have both and nothing else."""
    if {int, float} <= (kinds := set(map(type, values))):
        return True
    return kinds == {list} and set(map(type, jax.tree.leaves(values))) == {int, float}


def _can_stay_array(swept: _Swept, among: list[_Swept]) -> bool:
    key = swept.axis.key
    is_covered = any(x is not swept and x.axis.key[: len(key)] == key for x in among)
    return isinstance(swept.values, np.ndarray) and not is_covered


def _has_leaves(param: Param, long: list[_Swept]) -> bool:
    """Whether putting other floats at these axes' keys is all that it takes to change them."""
    for each in long:
        value = param.written
        for name in each.axis.key[1:]:
            if not isinstance(value, dict):
                return False
            value = value[name]
    return is_plain(param)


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
