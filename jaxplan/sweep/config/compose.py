"""A config's groups and overrides, as ordinary parameters and axes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxplan.core.values import describe
from jaxplan.sweep.config import defaults
from jaxplan.sweep.config.defaults import Choice
from jaxplan.sweep.config.document import OPTION, Key, nearest, scalar
from jaxplan.sweep.config.layers import (
    AXES,
    Data,
    Override,
    mapping_at,
    merged,
    overridden,
    read_values,
    replaced,
    without_axis,
)
from jaxplan.sweep.config.origin import Origin

Places = dict[Key, Origin]


class Composer:
    """Puts the chosen files into `params`, and then applies the overrides.

    A swept group is composed once for each option, so every override treats them all alike.
    """

    def __init__(
        self,
        data: Data,
        places: Places,
        choices: dict[str, Choice],
        overrides: Sequence[str],
        root: Path,
    ) -> None:
        self._data, self._places, self._choices, self._root = data, places, dict(choices), root
        self._overrides = [
            (override, self._choose(override)) for override in map(Override.read, overrides)
        ]

    def compose(self) -> tuple[Data, Places]:
        choices = {g: c for g, c in self._choices.items() if c.option != defaults.REQUIRED}
        # Overrides are tried on the first option that the file sweeps, as it may have no default.
        picked = {override.name for override, names in self._overrides if names}
        firsts = {
            choice.group: choice.picking(names[0], nearest(self._places, (*section, choice.group)))
            for section, choice, names in self._swept_groups(self._data, self._places)
            if names and choice.group not in picked
        }
        data, places = self._with(choices | firsts)
        swept = list(self._swept_groups(data, places))
        groups = {choice.group for _, choice, _ in swept}
        choices |= {group: choice for group, choice in firsts.items() if group in groups}
        if not groups.issuperset(firsts):  # An override has removed an axis.
            data, places = self._with(choices)
        for group in self._choices.keys() - choices.keys() - groups:
            defaults.read_option(self._choices[group])  # This refuses it, and lists the options.
        for section, choice, names in swept:
            place = nearest(places, (*section, choice.group))
            values = [self._option(choices, choice.picking(name, place)) for name in names]
            dotted, axes = ".".join(choice.key), mapping_at(data, section)
            axis = values if section in AXES[:2] else axes[choice.group] | {"choice": values}
            if dotted != choice.group and dotted in axes:
                raise place.error(f"{dotted!r} is swept twice.", "Keep one of its axes.")
            axes = {dotted if name == choice.group else name: old for name, old in axes.items()}
            axes[dotted] = axis
            data, places[(*section, dotted)] = replaced(data, section, axes, place), place
        return data, places

    def _choose(self, override: Override) -> list[Any] | None:
        """Take the options that `override` picks, and give them. None if it names no group."""
        name, text, place = override.name, override.text, override.place
        if name == "defaults":
            raise place.error("'defaults' cannot be replaced.", "Write group=option, or ~group.")
        if override.removes:
            names: list[Any] = [None]
        elif text.startswith(("{", "[", '"', "'")):
            names = read_values(text, place)
        else:  # As they are written, since the file 1e-3.yaml is not 0.001.yaml.
            words = [word.strip() for word in text.split(",")]
            names = [None if word and scalar(word, place) is None else word for word in words]
        if any(isinstance(option, dict) for option in names):
            return None
        if name not in self._choices:
            is_meant = "/" in name or ("@" in name and name.partition("@")[0] in self._choices)
            if not (is_meant or self._is_unlisted_group(name, names, override.adds)):
                return None
            self._choices[name] = defaults.find_group(name, self._root, place)
        self._choices[name] = self._choices[name].picking(names[0], place)
        return names

    def _is_unlisted_group(self, name: str, names: list[Any], is_added: bool = False) -> bool:
        """Whether a name that is not in `defaults` means a folder of options, and not text."""
        own = mapping_at(self._data, ("params",)).get(name)
        if not defaults.is_group(self._root, name) or not isinstance(own, dict | None):
            return False
        folder = self._root / name
        return (is_added and bool(defaults.options(folder))) or any(
            isinstance(option, str) and defaults.option_file(folder, option) for option in names
        )

    def _with(self, choices: dict[str, Choice]) -> tuple[Data, Places]:
        """The config with these options. Its groups' axes still hold the options' names."""
        data, places = self._data, dict(self._places)
        files: Data = {}
        last: Data = {}
        for choice in sorted(choices.values(), key=lambda choice: len(choice.key)):
            if choice.option is None:
                continue
            key = ("params", *choice.key)
            own = mapping_at(data, key[:-1]).get(key[-1])
            if not isinstance(own, dict | None):
                raise nearest(places, key).error(
                    f"{choice.group!r} is a group, but {'.'.join(key)} is {describe(own)}.",
                    f"Pick its file under defaults, or with {choice.group}=OPTION.",
                )
            data = replaced(data, key, own or {}, choice.place)
            content, file_places = defaults.read_option(choice)
            layer = replaced({}, choice.key, content, choice.place)
            files = merged(files, layer, ("params",))
            last = merged(last, layer, ("params",)) if choice.is_after_self else last
            places = {(*key, *inner): place for inner, place in file_places.items()} | places
        if files and isinstance(self._data.get("params"), dict | None):
            params = merged(merged(files, data["params"], ("params",)), last, ("params",))
            data = data | {"params": params}
        else:
            data = self._data  # If `params` is no mapping, the schema says so.
        for override, names in self._overrides:
            if names is None:
                data = overridden(data, places, override)
                continue
            axis, data = ("sweep", "grid", override.name), without_axis(data, override.name)
            if len(names) > 1:
                data, places[axis] = replaced(data, axis, names, override.place), override.place
        return data, places

    def _swept_groups(
        self, data: Data, places: Places
    ) -> Iterator[tuple[tuple[str, ...], Choice, list[Any]]]:
        """The section of each axis that lists a group's options, the group, and those options."""
        for section in AXES:
            for name, axis in mapping_at(data, section).items():
                names = mapping_at(axis, ()).get("choice") if section in AXES[2:] else axis
                place = nearest(places, (*section, name))
                if not isinstance(names, list):
                    if name in self._choices:
                        problem = f"{name!r} is a group, so its axis lists options."
                        raise place.error(problem, "Write [a, b], or in a space {choice: [a, b]}.")
                elif name in self._choices:
                    yield section, self._choices[name], names
                elif "/" in name or self._is_unlisted_group(name, names):
                    yield section, defaults.find_group(name, self._root, place), names

    def _option(self, choices: dict[str, Choice], choice: Choice) -> Any:
        """The parameter's value with one option, and that option's name for tables to show."""
        data, _ = self._with(choices | {choice.group: choice})
        value = mapping_at(data, ("params", *choice.key[:-1])).get(choice.key[-1])
        return {OPTION: choice.option} | value if isinstance(value, dict) else value
