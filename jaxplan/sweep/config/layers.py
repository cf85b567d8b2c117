"""Changing a config's data: by a file that extends it, or by an override."""

import difflib
import re
import string
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxplan.core.errors import suggest
from jaxplan.sweep.config.document import MAX_DEPTH, Key, Text, parse, scalar
from jaxplan.sweep.config.origin import Origin
from jaxplan.sweep.config.schema import TARGETS, Settings

Data = dict[str, Any]

AXES = (
    ("sweep", "grid"),
    ("sweep", "zip"),
    ("sweep", "random", "space"),
    ("sweep", "search", "space"),
)
"""The sections whose keys name parameters, with dots."""
_RIVALS = ({"minimize", "maximize"}, {"file", "path"})
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*+"|'[^']*+'|[][{}:,]""")
"""Quoted text, or a mark outside it."""
_MISSPELT = 0.75
"""How like a known key a new one has to be, to be taken for a mistake."""


def param_key(dotted: str) -> tuple[str, ...]:
    """The place under `params` that an axis names."""
    return tuple(dotted.removeprefix("params.").split("."))


def replaced(tree: Any, key: Sequence[str], value: Any, place: Origin) -> Any:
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


def extended(base: Data, top: Data, place: Origin) -> Data:
    """`top` over `base`. What `top` sets or sweeps is no longer swept by `base`."""
    keys = [*_leaves(mapping_at(top, ("params",)), ()), *map(param_key, _axis_names(top))]
    for key in keys + [("seed",)] * ("seed" in top):
        base = _unswept(base, key, place)
    if any(top.get(name) is not None for name in TARGETS):
        base = _without_target(base)
    return merged(base, top, ())


def _without_target(data: Data) -> Data:
    return {name: value for name, value in data.items() if name not in TARGETS}


def merged(base: Any, top: Any, key: tuple[str, ...]) -> Any:
    """`top` over `base`, which are both at `key` in their configs."""
    if top is None and key in (("params",), ("sweep",)):  # All its lines are commented out.
        return base
    if not isinstance(top, dict) or key[:-1] in AXES:
        return top
    base = base if isinstance(base, dict) else {}
    for rivals in _RIVALS:
        if rivals & top.keys() and rivals & base.keys() - top.keys():
            base = {name: value for name, value in base.items() if name == "over_seeds"}
    both = base | {name: merged(base.get(name), top[name], (*key, name)) for name in top}
    return {name: value for name, value in both.items() if value is not None or key not in AXES}


def mapping_at(data: Any, key: Sequence[str]) -> Data:
    for name in key:
        data = data.get(name) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def _axis_names(data: Data) -> list[str]:
    return [name for section in AXES for name in mapping_at(data, section)]


def _leaves(tree: Data, key: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for name, value in tree.items():
        yield from _leaves(value, (*key, name)) if isinstance(value, dict) else [(*key, name)]


def _unswept(data: Data, key: tuple[str, ...], place: Origin) -> Data:
    """`data` without the axes that would hide a value at the parameter `key`."""
    return _without_axes(data, lambda name: param_key(name)[: len(key)] == key, place)


def without_axis(data: Data, name: str) -> Data:
    """`data` without the axis `name`. Those of the keys within it stay."""
    return _without_axes(data, lambda axis: axis == name, Origin(name, Path()))


def _without_axes(data: Data, is_dropped: Callable[[str], bool], place: Origin) -> Data:
    for section in AXES:
        axes = mapping_at(data, section)
        kept = {name: axis for name, axis in axes.items() if not is_dropped(name)}
        if len(kept) < len(axes):  # With nothing left to draw, there are no samples either.
            data = replaced(data, section if kept else section[:2], kept or None, place)
    return data


class Override(NamedTuple):
    """One `name=text`, `+name=text` or `~name`."""

    name: str
    text: str
    adds: bool
    removes: bool
    place: Origin

    @classmethod
    def read(cls, written: str) -> "Override":
        place = Origin(f"override {written!r}", Path())
        name, _, text = (part.strip() for part in written.lstrip("+").partition("="))
        removes, name = name.startswith("~"), name.removeprefix("~")
        if not name or not (text or removes):
            fix = "Write key=value, or key=1,2,3."
            raise place.error("an override needs a key and a value.", fix)
        return cls(name, text, written.startswith("+"), removes, place)


def overridden(data: Data, places: dict[Key, Origin], override: Override) -> Data:
    """`data` after an override. `places` learns where the new value came from."""
    name, text, adds, removes, place = override
    key = tuple(name.split("."))
    if key[0] not in Settings.model_fields:
        key = ("params", *key)
    section = next((s for s in AXES if key[: len(s)] == s and len(key) > len(s)), None)
    axis = ".".join(key[len(section) :] if section else key[1:] if key[0] == "params" else key)
    if removes:
        return _removed(data, (*section, axis) if section else key, axis, place)

    if key[0] == "params" and not adds:
        _check_spelling(data, key[1:], place)
    values = read_values(text, place)
    value = values if len(values) > 1 else values[0]
    is_axis = len(values) > 1 or (isinstance(value, Text) and value.startswith("range("))
    if section in AXES[:2]:
        key, value = (*section, axis), value if isinstance(value, list) else values
    elif section:  # Its last name may be the kind of distribution.
        axis, kind = (axis, "") if isinstance(value, dict) else axis.rpartition(".")[::2]
        key, value = (*section, axis or kind), {kind: value} if axis and kind else value
    elif key[0] == "params" or key == ("seed",):
        own = param_key(axis)
        is_hidden = any(
            own[:end] in map(param_key, _axis_names(data)) for end in range(1, len(own))
        )
        if key[-1] == "columns":
            values, is_axis = [value], False
        if is_axis or is_hidden:
            key, value = ("sweep", "grid", axis), values
    elif is_axis and key[0] != "sweep":
        raise place.error(f"{name!r} cannot be swept.", "Run once for each value.")
    elif name in TARGETS and value is not None:
        data = _without_target(data)
    elif key[:2] == ("sweep", "objective") and key[2:] in (("minimize",), ("maximize",)):
        for direction in ("minimize", "maximize"):
            data = replaced(data, (*key[:2], direction), None, place)

    if key[-1] not in mapping_at(data, section or ()) or not section:
        data = _unswept(data, param_key(axis), place)
    for stale in [known for known in places if known[: len(key)] == key]:
        del places[stale]
    places[key] = place
    for end in range(2, len(key)):
        places.setdefault(key[:end], place)
    return replaced(data, key, value, place)


def _check_spelling(data: Data, key: tuple[str, ...], place: Origin) -> None:
    """Nothing else would notice a misspelt key within a parameter."""
    swept = [param_key(name) for name in _axis_names(data)]
    for depth, name in enumerate(key[1:], 1):
        known = {*mapping_at(data, ("params", *key[:depth]))}
        known |= {axis[depth] for axis in swept if axis[:depth] == key[:depth] and axis[depth:]}
        stems = {each.rstrip(string.digits) for each in known}  # As beta2 goes beside beta1.
        is_new = name.rstrip(string.digits) not in stems
        if is_new and difflib.get_close_matches(name, known, cutoff=_MISSPELT):
            raise place.error(
                f"{'.'.join(key[:depth])!r} has no key {name!r}.",
                f"{suggest(name, known, 'keys')} To add a key, start the override with +.",
            )


def _removed(data: Data, key: tuple[str, ...], axis: str, place: Origin) -> Data:
    after = _unswept(data, param_key(axis), place)
    if key[-1] in (around := mapping_at(after, key[:-1])):
        return replaced(after, key[:-1], {k: v for k, v in around.items() if k != key[-1]}, place)
    if after is data:
        raise place.error(f"there is no {axis!r} to remove.", suggest(key[-1], around, "keys here"))
    return after


def read_values(text: str, place: Origin) -> list[Any]:
    """The values between an override's commas. Only brackets and quotes need YAML."""
    if text.startswith("range("):
        return [Text.at(text, place)]
    if not text.startswith(("[", "{", '"', "'")):
        items = _split(text)
        if any(item.count("(") != item.count(")") for item in items) and len(items) > 1:
            fix = "For an axis, write key=1,2,3 or key=range(...). For text, add quotes."
            raise place.error("it has a comma within parentheses.", fix)
        if all(items):
            return [scalar(item, place) for item in items]
        raise place.error("a value is missing beside a comma.", "Write key=1,2,3.")
    values, _ = parse(f"[{_spaced(text)}]", lambda line: place)
    if not isinstance(values, list):
        raise place.error("its brackets do not match.")
    return values


def _split(text: str) -> list[str]:
    """The parts between commas. Those within a `${...}` do not count."""
    items: list[str] = []
    for part in text.split(","):
        if items and "${" in items[-1] and items[-1].count("{") > items[-1].count("}"):
            items[-1] += f",{part}"
        else:
            items.append(part)
    return [item.strip() for item in items]


def _spaced(text: str) -> str:
    """Hydra takes `{rate:0.5}`, but YAML needs a space after a key's colon."""
    inside = ["["]  # For each open bracket, the mark. In a mapping's value, its colon.

    def space(token: re.Match[str]) -> str:
        mark = token[0]
        if mark in ("[", "{"):
            inside.append(mark)
        elif mark in ("]", "}") and len(inside) > 1:
            inside.pop()
        elif (inside[-1], mark) == (":", ","):
            inside[-1] = "{"
        elif (inside[-1], mark) == ("{", ":"):
            inside[-1] = ":"
            return ": "
        return mark

    return _TOKEN.sub(space, text)
