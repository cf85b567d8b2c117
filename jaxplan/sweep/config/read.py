"""A config file, the files that it extends and its overrides, as checked settings."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from jaxplan.core.values import describe
from jaxplan.sweep.config.document import Key, Text, parse
from jaxplan.sweep.config.layers import AXES, Data, extended, overridden, param_key
from jaxplan.sweep.config.origin import Origin
from jaxplan.sweep.config.schema import Settings, validate
from jaxplan.tables.text import read_text

MAX_FILES = 100
"""How many files a config may extend, directly or not."""
_SYNTAX_SPACES = re.compile(r"(?:^|(?<=[:,-]))[ \u00a0]+", re.MULTILINE)


@dataclass(frozen=True)
class Config:
    path: Path
    overrides: tuple[str, ...]
    settings: Settings
    places: dict[Key, Origin]

    def place(self, *key: str | int) -> Origin:
        """Where `key` was written, or else the nearest key around it."""
        return _nearest(self.places, key)

    def place_of_param(self, name: str) -> Origin:
        """Where the parameter is swept, or else set."""
        for section in AXES:
            axes = self.settings
            for field in section:
                axes = getattr(axes, field, None) or {}  # type: ignore[assignment]
            for axis in map(str, axes):
                if param_key(axis)[0] == name:
                    return self.place(*section, axis)
        return self.place("params", name)


def read_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    file = Origin("config", Path()).find(os.fspath(path))
    overrides = (overrides,) if isinstance(overrides, str) else tuple(overrides)
    data, places = _read(file)
    for override in filter(_names_bases, overrides):
        data = overridden(data, places, override)
    data, places = _with_bases(data, places, [file], [])
    for override in overrides:
        data = data if _names_bases(override) else overridden(data, places, override)
    return Config(file, overrides, validate(data, lambda key: _nearest(places, key)), places)


def _names_bases(override: str) -> bool:
    return override.partition("=")[0].strip(" +~") == "extends"


def _read(file: Path) -> tuple[Data, dict[Key, Origin]]:
    # A space copied from a web page looks like any other, but YAML takes it for a letter.
    text = _SYNTAX_SPACES.sub(lambda run: " " * len(run[0]), read_text(file))
    data, places = parse(text, lambda line: Origin(f"{file}:{line}", file.parent))
    places[()] = Origin(f"{file}:1", file.parent)
    if not isinstance(data, dict):
        problem = "the config is empty." if data is None else "a config holds keys and values."
        raise places[()].error(problem, "Start it with function: file.py:simulate.")
    return data, places


def _with_bases(
    top: Data, places: dict[Key, Origin], chain: list[Path], opened: list[Path]
) -> tuple[Data, dict[Key, Origin]]:
    """`top` over the files that it extends, the later over the earlier."""
    place, names = _nearest(places, ("extends",)), top.pop("extends", None)
    if names is None:
        return top, places
    data: Data = {}
    below: dict[Key, Origin] = {}
    for name in names if isinstance(names, list) else [names]:
        if not isinstance(name, Text) or not name:
            raise place.error(f"'extends' is {describe(name)}.", "Name a file, or a list of files.")
        opened.append(file := place.find(name))
        if any(map(file.samefile, chain)):
            circle = " extends ".join(link.name for link in (*chain, file))
            raise place.error(f"'extends' makes a cycle: {circle}.", "Remove one of the links.")
        if len(opened) > MAX_FILES:
            raise place.error(f"a config may extend {MAX_FILES} files in all.", "Join some.")
        base, base_places = _with_bases(*_read(file), [*chain, file], opened)
        data, below = extended(data, base, place), below | base_places
    return extended(data, top, place), below | places


def _nearest(places: dict[Key, Origin], key: Key) -> Origin:
    return next(places[key[:end]] for end in range(len(key), -1, -1) if key[:end] in places)
