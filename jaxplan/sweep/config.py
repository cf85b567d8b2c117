"""A config file and its overrides, as checked settings."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxplan.sweep.document import MAX_DEPTH, Key, parse, scalar
from jaxplan.sweep.schema import Settings, validate
from jaxplan.sweep.text import Place, read_text

_SYNTAX_SPACES = re.compile(r"(?:^|(?<=[:,-]))[ \u00a0]+", re.MULTILINE)


@dataclass(frozen=True)
class Config:
    path: Path
    settings: Settings
    places: dict[Key, Place]

    def place(self, *key: str | int) -> Place:
        """Where `key` was written, or else the nearest key around it."""
        return _nearest(self.places, key)

    def place_of_param(self, name: str) -> Place:
        axes = [axis for axis in self.settings.sweep.grid if param_key(axis)[0] == name]
        return self.place("sweep", "grid", axes[0]) if axes else self.place("params", name)


def read_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    file = Place("config", Path()).find(os.fspath(path))
    # A space copied from a web page looks like any other, but YAML takes it for a letter.
    text = _SYNTAX_SPACES.sub(lambda run: " " * len(run[0]), read_text(file))
    data, places = parse(text, lambda line: Place(f"{file}:{line}", file.parent))
    places[()] = Place(f"{file}:1", file.parent)
    if not isinstance(data, dict):
        problem = "the config is empty." if data is None else "a config holds keys and values."
        raise places[()].error(problem, "Start it with experiment: file.py:build.")
    for override in [overrides] if isinstance(overrides, str) else overrides:
        data = _override(data, places, override)
    return Config(file, validate(data, lambda key: _nearest(places, key)), places)


def param_key(dotted: str) -> tuple[str, ...]:
    """The place under `params` that a grid's key names."""
    return tuple(dotted.removeprefix("params.").split("."))


def replaced(tree: Any, key: Sequence[str], value: Any, place: Place) -> Any:
    """A copy of `tree` with `value` at `key`. What it shares with `tree` is not changed."""
    if not key:
        return value
    name, *rest = key
    if len(key) > MAX_DEPTH or not name:
        raise place.error(f"a key is 1 to {MAX_DEPTH} names, joined by dots.", "Write a.b=value.")
    if isinstance(tree, list) and name.isdecimal():
        if (index := int(name[:9])) >= len(tree):
            raise place.error(f"there is no item {name} in a list of {len(tree)}.", "Count from 0.")
        return [*tree[:index], replaced(tree[index], rest, value, place), *tree[index + 1 :]]
    tree = tree if isinstance(tree, dict) else {}
    return tree | {name: replaced(tree.get(name), rest, value, place)}


def _nearest(places: dict[Key, Place], key: Key) -> Place:
    return next(places[key[:end]] for end in range(len(key), -1, -1) if key[:end] in places)


def _override(data: dict[str, Any], places: dict[Key, Place], override: str) -> dict[str, Any]:
    place = Place(f"override {override!r}", Path())
    name, _, text = (part.strip() for part in override.partition("="))
    if not name or not text:
        raise place.error("an override needs a key and a value.", "Write key=value, or key=1,2,3.")
    key, values = tuple(name.split(".")), _values(text, place)
    if key[0] not in Settings.model_fields:
        key = ("params", *key)
    axis = ".".join(key[1:]) if key[0] == "params" else name
    value = values if len(values) > 1 else values[0]
    if key[:2] == ("sweep", "grid") and len(key) > 2:
        axis = ".".join(key[2:])
        key, value = ("sweep", "grid", axis), value if isinstance(value, list) else values
    elif len(values) > 1 and key[0] != "sweep" and key[-1] != "columns":
        if key[0] != "params" and key != ("seed",):
            raise place.error(f"{name!r} cannot be swept.", "Run once for each value.")
        key = ("sweep", "grid", axis)
    sweep = data.get("sweep")
    if isinstance(sweep, dict) and isinstance(grid := sweep.get("grid"), dict):
        # The override takes the place of any axis that would hide it.
        own = param_key(axis)
        kept = {k: v for k, v in grid.items() if param_key(k)[: len(own)] != own}
        data = data | {"sweep": sweep | {"grid": kept}}
    if key in (("sweep", "objective", "minimize"), ("sweep", "objective", "maximize")):
        for direction in ("minimize", "maximize"):
            data = replaced(data, (*key[:2], direction), None, place)
    for stale in [known for known in places if known[: len(key)] == key]:
        del places[stale]
    places[key] = place
    for end in range(2, len(key)):
        places.setdefault(key[:end], place)
    return replaced(data, key, value, place)


def _values(text: str, place: Place) -> list[Any]:
    """The values between an override's commas. Only brackets and quotes need YAML."""
    if not text.startswith(("[", "{", '"', "'")):
        items = [item.strip() for item in text.split(",")]
        if all(items):
            return [scalar(item, place) for item in items]
        raise place.error("a value is missing beside a comma.", "Write key=1,2,3.")
    values, _ = parse(f"[{text}]", lambda line: place)
    if not isinstance(values, list):
        raise place.error("its brackets do not match.")
    return values
