"""A config file, the files that it extends and its overrides, as checked settings."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jaxplan.core.secrets import Secrets
from jaxplan.core.values import describe
from jaxplan.sweep.config.compose import Composer
from jaxplan.sweep.config.defaults import Choice, take_defaults
from jaxplan.sweep.config.document import Key, Text, nearest, read_document, to_yaml
from jaxplan.sweep.config.layers import (
    AXES,
    Data,
    Override,
    extended,
    overridden,
    param_key,
    without_axis,
)
from jaxplan.sweep.config.origin import Origin
from jaxplan.sweep.config.schema import Settings, validate

MAX_FILES = 100
"""How many files a config may extend, directly or not."""


@dataclass(frozen=True)
class Config:
    path: Path
    overrides: tuple[str, ...]
    settings: Settings
    places: dict[Key, Origin]
    written: Data
    """What `settings` was made from."""
    secrets: Secrets

    def place(self, *key: str | int) -> Origin:
        """Where `key` was written, or else the nearest key around it. Its errors are redacted."""
        return nearest(self.places, key)._replace(secrets=self.secrets)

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

    def redact(self, text: str) -> str:
        """`text` with `${oc.env:NAME}` in place of the value of each variable that is named."""
        return self.secrets.redact(text)

    def composed(self) -> str:
        """The config as YAML, with its bases, groups and overrides in it, and references kept."""
        return to_yaml(self.written)


class _Layer(NamedTuple):
    """What a file says, alone or with its bases."""

    data: Data
    places: dict[Key, Origin]
    choices: dict[str, Choice]

    def over(self, base: "_Layer", place: Origin) -> "_Layer":
        below = base.data
        for group in self.choices:  # As with a parameter, one that is set is no longer swept.
            below = without_axis(below, group)
        data = extended(below, self.data, place)
        return _Layer(data, base.places | self.places, base.choices | self.choices)


def read_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    file = Origin("config", Path()).find(os.fspath(path))
    overrides = (overrides,) if isinstance(overrides, str) else tuple(overrides)
    top = _read(file)
    for override in filter(_names_bases, overrides):
        top = top._replace(data=overridden(top.data, top.places, Override.read(override)))
    others = [override for override in overrides if not _names_bases(override)]
    data, places = Composer(*_with_bases(top, [file], []), others, file.parent).compose()
    settings = validate(data, lambda key: nearest(places, key))
    return Config(file, overrides, settings, places, data, Secrets.of(data))


def _names_bases(override: str) -> bool:
    return override.partition("=")[0].strip(" +~") == "extends"


def _read(file: Path) -> _Layer:
    data, places = read_document(file)
    if not isinstance(data, dict):
        problem = "the config is empty." if data is None else "a config holds keys and values."
        raise places[()].error(problem, "Start it with function: file.py:simulate.")
    return _Layer(data, places, take_defaults(data, places))


def _with_bases(top: _Layer, chain: list[Path], opened: list[Path]) -> _Layer:
    """`top` over the files that it extends, the later over the earlier."""
    place, names = nearest(top.places, ("extends",)), top.data.pop("extends", None)
    if names is None:
        return top
    below = _Layer({}, {}, {})
    for name in names if isinstance(names, list) else [names]:
        if not isinstance(name, Text) or not name:
            raise place.error(f"'extends' is {describe(name)}.", "Name a file, or a list of files.")
        opened.append(file := place.find(name))
        if any(map(file.samefile, chain)):
            circle = " extends ".join(link.name for link in (*chain, file))
            raise place.error(f"'extends' makes a cycle: {circle}.", "Remove one of the links.")
        if len(opened) > MAX_FILES:
            raise place.error(f"a config may extend {MAX_FILES} files in all.", "Join some.")
        below = _with_bases(_read(file), [*chain, file], opened).over(below, place)
    return top.over(below, place)
