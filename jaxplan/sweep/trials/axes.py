"""The parts of a sweep, which multiply. Each knows its size before it has any values."""

import glob
import itertools
import math
import random
import re
from collections.abc import Callable, Iterator
from decimal import Decimal, DecimalException
from os.path import expanduser
from typing import Any, NamedTuple

from jaxplan.core.values import describe
from jaxplan.sweep.config.document import Text
from jaxplan.sweep.config.layers import param_key, replaced
from jaxplan.sweep.config.origin import Origin
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.config.schema import Distribution, Random

MAX_TRIALS = 1_000_000
SEED = ("",)
"""The key of the axis `seed`, which is no parameter."""

ParamKey = tuple[str, ...]


class Axis(NamedTuple):
    key: ParamKey
    place: Origin
    size: int
    values: Callable[[], list[Any]]


Part = list[Axis]
"""Axes of one size that move together."""


def parts(config: Config) -> list[Part]:
    """A part for each `*` in `params` and each axis of the grid; the zip; the random samples."""
    sweep = config.settings.sweep
    found = [[_listed(config, "grid", name, values)] for name, values in sweep.grid.items()]
    if zipped := [_listed(config, "zip", name, values) for name, values in sweep.zip.items()]:
        for axis in zipped:
            if axis.size != zipped[0].size:
                raise axis.place.error(
                    f"in zip, {'.'.join(axis.key)!r} has {axis.size} values, but "
                    f"{'.'.join(zipped[0].key)!r} has {zipped[0].size}.",
                    "Give them the same length, or move one to grid.",
                )
        found.append(zipped)
    if sweep.random:
        found.append([_drawn(config, sweep.random, name) for name in sweep.random.space])

    swept: dict[ParamKey, Origin] = {}
    for key, place, _, _ in itertools.chain(*found, (axis for axis, _ in searched(config))):
        if key in swept:
            raise place.error(
                f"{'.'.join(key)!r} is swept twice.", f"It is also at {swept[key].label}."
            )
        swept[key] = place
    stars = [
        [_fixed(key, pattern.place, _matches(pattern, key))]
        for key, pattern in _patterns(config.settings.params, ())
        if not any(key[:end] in swept for end in range(len(key) + 1))
    ]
    return stars + found


def searched(config: Config) -> list[tuple[Axis, Distribution]]:
    """The search's space. An axis has the choices as its values, or else one typical number."""
    found = []
    search = config.settings.sweep.search
    for name, distribution in search.space.items() if search else ():
        key, place = param_key(name), config.place("sweep", "search", "space", name)
        values = _choices(distribution.choice or [], key, place)
        axis = _fixed(key, place, values or [_quantile(distribution, key, place)(0.5)])
        found.append((axis, distribution))
    return found


def check_size(count: int, place: Origin) -> None:
    if count > MAX_TRIALS:
        size = f"{count:,}" if count < 10**18 else "over 10^18"
        raise place.error(
            f"the sweep has {size} trials, but the limit is {MAX_TRIALS:,}.",
            "Split it into several runs, which may share one folder.",
        )


def _choices(values: list[Any], key: ParamKey, place: Origin) -> list[Any]:
    """`values`, with one that holds a `*` path repeated for each file that it matches."""
    found: list[Any] = []
    for value in values:
        stars = dict(_patterns(value, key)) if isinstance(value, Text | dict | list) else {}
        matches = [_matches(pattern, where) for where, pattern in stars.items()]
        check_size(len(found) + math.prod(map(len, matches)), place)
        for files in itertools.product(*matches):
            for where, file in zip(stars, files, strict=True):
                value = replaced(value, where[len(key) :], file, place)
            found.append(value)
    return found


def _fixed(key: ParamKey, place: Origin, values: list[Any]) -> Axis:
    return Axis(key, place, len(values), lambda: values)


def _listed(config: Config, section: str, name: str, values: Any) -> Axis:
    place = config.place("sweep", section, name)
    key = SEED if (section, name) == ("grid", "seed") else param_key(name)
    only = values[0] if isinstance(values, list) and len(values) == 1 else values
    if isinstance(only, Text) and only.startswith("range("):
        return _ranged(key, place, only)
    if isinstance(values, Text) and any(_patterns(values, key)):
        values = [values]
    if not isinstance(values, list) or not values:
        raise place.error(
            f"'sweep.{section}.{name}' is {describe(values)}, but it should be a list of values.",
            f"Write {name}: [1, 2, 3], or {name}: range(1, 4).",
        )
    return _fixed(key, place, _choices(values, key, place))


def _ranged(key: ParamKey, place: Origin, text: str) -> Axis:
    """As Python's `range`, with fractions too. In decimal, the third step of 0.1 is 0.3."""
    words = text.removeprefix("range(").removesuffix(")").split(",")
    try:
        start, stop, step = map(
            Decimal, ["0"] * (len(words) < 2) + words + ["1"] * (len(words) < 3)
        )
        size = math.ceil(min((stop - start) / step, Decimal("1e30")))
    except (DecimalException, ValueError, OverflowError):
        size = 0
    if size < 1 or not text.endswith(")"):
        raise place.error(
            f"{text!r} gives no values.",
            "Write range(stop) or range(start, stop, step). In YAML's [ ] or { }, quote it.",
        )
    kind = int if all(word.strip(" +-").isdecimal() for word in words) else float
    return Axis(key, place, size, lambda: [kind(start + i * step) for i in range(size)])


def _drawn(config: Config, section: Random, name: str) -> Axis:
    """Each parameter has its own stream, so more samples or parameters keep the earlier draws."""
    key, place = param_key(name), config.place("sweep", "random", "space", name)
    seed = config.settings.seed if section.seed is None else section.seed
    quantile = _quantile(section.space[name], key, place)

    def values() -> list[Any]:
        stream = random.Random(f"{seed} {'.'.join(key)}")
        return [quantile(stream.random()) for _ in range(section.samples)]

    return Axis(key, place, section.samples, values)


def _quantile(distribution: Distribution, key: ParamKey, place: Origin) -> Callable[[float], Any]:
    if distribution.choice:
        options = _choices(distribution.choice, key, place)
        return lambda share: options[int(share * len(options))]
    (low, high), is_log = distribution.bounds, distribution.is_log
    kind = math.floor if distribution.is_integer else float
    ends = low, high + distribution.is_integer
    start, stop = map(math.log, ends) if is_log else ends

    def quantile(share: float) -> Any:
        position = start + share * (stop - start)
        return kind(min(max(math.exp(position) if is_log else position, low), high))

    return quantile


def _patterns(value: Any, key: ParamKey) -> Iterator[tuple[ParamKey, Text]]:
    if isinstance(value, Text):
        if len(key) > 1 and key[-1] in ("file", "path") and "*" in value:
            yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if name != "path" or len(value) == 1:
                yield from _patterns(item, (*key, str(name)))


def _matches(pattern: Text, key: ParamKey) -> list[Text]:
    """As they would have been written, with `run2` before `run10`. Only `*` and `**` are wild."""
    place = pattern.place
    escaped = "*".join(map(glob.escape, expanduser(pattern).split("*")))
    names = glob.iglob(escaped, root_dir=place.folder, recursive=True)
    found = list(itertools.islice(names, MAX_TRIALS + 1))
    files = [name for name in found if (place.folder / name).is_file()]
    if not (found := files if files or key[-1] == "file" else found):
        raise place.error(
            f"no file matches {str(place.folder / pattern)!r}.",
            "Paths are relative to the config; in an override, to the working folder.",
        )
    found.sort(key=lambda name: (re.sub(r"[0-9]+", lambda run: run[0].zfill(20), name), name))
    return [Text.at(name, place) for name in found]
