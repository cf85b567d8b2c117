"""The parts of a sweep, which multiply. Each knows its size before it has any values."""

import glob
import itertools
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal, DecimalException
from os.path import expanduser
from typing import Any, NamedTuple

import numpy as np

from jaxplan.core.values import describe
from jaxplan.sweep.config.document import OPTION, Text, unmasked
from jaxplan.sweep.config.layers import param_key, replaced
from jaxplan.sweep.config.origin import Origin
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.config.references import Resolver
from jaxplan.sweep.config.schema import Distribution, Random
from jaxplan.sweep.trials.draws import draw, quantile, stream

MAX_TRIALS = 1_000_000
SEED = ("",)
"""The key of the axis `seed`, which is no parameter."""
_EXACT_DIGITS = 22
"""The largest power of ten that a float64 holds exactly."""

ParamKey = tuple[str, ...]


class Axis(NamedTuple):
    key: ParamKey
    place: Origin
    size: int
    values: Callable[[], list[Any]]
    floats: Callable[[], np.ndarray | None] = lambda: None
    """The same values as a float64 array, for draws and ranges of floats."""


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
    for key, place, *_ in itertools.chain(*found, (axis for axis, _ in searched(config))):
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
        axis = _fixed(key, place, values or [quantile(distribution, 0.5)])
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
    if all(word.strip(" +-").isdecimal() for word in words):
        return Axis(key, place, size, lambda: list(range(int(start), int(stop), int(step))))
    return _of_floats(key, place, size, lambda: _steps(start, step, size))


def _steps(start: Decimal, step: Decimal, size: int) -> np.ndarray:
    """The float nearest to each step, which one division of exact integers gives."""
    digits = max(0, *(-int(number.as_tuple().exponent) for number in (start, step)))
    if digits > _EXACT_DIGITS or (abs(start) + size * abs(step)).scaleb(digits) > 2**53:
        return np.array([float(start + i * step) for i in range(size)])
    first, stride = int(start.scaleb(digits)), int(step.scaleb(digits))
    return (first + stride * np.arange(size, dtype=np.int64)) / float(10**digits)


def _of_floats(key: ParamKey, place: Origin, size: int, floats: Callable[[], np.ndarray]) -> Axis:
    return Axis(key, place, size, lambda: floats().tolist(), floats)


def _drawn(config: Config, section: Random, name: str) -> Axis:
    """Each parameter has its own stream, so more samples or parameters keep the earlier draws."""
    key, place = param_key(name), config.place("sweep", "random", "space", name)
    seed = f"{config.settings.seed if section.seed is None else section.seed} {'.'.join(key)}"
    distribution, size = section.space[name], section.samples
    options = _choices(distribution.choice or [], key, place)

    def numbers() -> np.ndarray:
        return draw(distribution, stream(seed), size)

    def chosen() -> list[Any]:
        picks = (stream(seed).random_sample(size) * len(options)).astype(np.int64)
        return [options[pick] for pick in picks.tolist()]

    if options:
        return Axis(key, place, size, chosen)
    if distribution.is_integer:
        return Axis(key, place, size, lambda: numbers().tolist())
    return _of_floats(key, place, size, numbers)


def _patterns(value: Any, key: ParamKey) -> Iterator[tuple[ParamKey, Text]]:
    if isinstance(value, Text):
        if len(key) > 1 and key[-1] in ("file", "path") and "*" in value:
            yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if name != "path" or set(value) <= {"path", OPTION}:
                yield from _patterns(item, (*key, str(name)))


def _matches(pattern: Text, key: ParamKey) -> list[Text]:
    """As they would have been written, with `run2` before `run10`. Only `*` and `**` are wild."""
    place = pattern.place
    start = pattern.rfind("/", 0, pattern.index("*")) + 1 if "${oc.env:" in pattern else 0
    folder, wild = pattern[:start], pattern[start:]  # The folder keeps its reference in each match.
    if "${oc.env:" in wild:
        problem = f"in {str(pattern)!r}, a variable is in or after the name that holds *."
        raise place.error(problem, "Use it for the folder alone, as in ${oc.env:DATA}/*.csv.")
    resolved = Resolver((), lambda name: None).resolve(Text.at(folder, place))
    root = place.folder / expanduser(unmasked(resolved))
    escaped = "*".join(map(glob.escape, expanduser(wild).split("*")))
    names = glob.iglob(escaped, root_dir=root, recursive=True)
    found = list(itertools.islice(names, MAX_TRIALS + 1))
    files = [name for name in found if (root / name).is_file()]
    if not (found := files if files or key[-1] == "file" else found):
        raise place.error(
            f"no file matches {str(place.folder / pattern)!r}.",
            "Paths are relative to the config; in an override, to the working folder.",
        )
    found.sort(key=lambda name: (re.sub(r"[0-9]+", lambda run: run[0].zfill(20), name), name))
    return [Text.at(folder + name, place) for name in found]
