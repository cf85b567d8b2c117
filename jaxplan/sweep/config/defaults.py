"""Hydra's config groups: folders of files, each of which is an option for one parameter."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from jaxplan.core.errors import suggest
from jaxplan.core.values import describe
from jaxplan.sweep.config.document import MAX_DEPTH, Key, Text, read_document
from jaxplan.sweep.config.layers import Data, merged
from jaxplan.sweep.config.origin import Origin
from jaxplan.sweep.config.schema import Settings
from jaxplan.tables.text import read_text

SELF = "_self_"
REQUIRED = "???"
_SUFFIXES = (".yaml", ".yml")
_HEADER = re.compile(r"(?:\s*#.*\n)*?\s*#\s*@package[ \t]+(\S+)")
_GROUP_NAME = re.compile(r"[^\s./\\@]+(/[^\s./\\@]+)*")


class Choice(NamedTuple):
    """The option that a group has."""

    group: str
    """As in `db/engine`, which is the parameter `db.engine`."""
    root: Path
    """The folder that `group` is relative to."""
    option: str | None
    place: Origin
    is_after_self: bool = False
    """Whether the option goes over the config's own `params`."""

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(self.group.split("/"))

    def picking(self, option: Any, place: Origin) -> "Choice":
        if isinstance(option, list | dict):
            raise place.error(
                f"the group {self.group!r} takes one option's name, but got {describe(option)}.",
                f"To sweep several, write {self.group}=a,b or list them under sweep.grid.",
            )
        name = str(option).lower() if isinstance(option, bool) else str(option)
        return self._replace(option=None if option is None else name, place=place)


def options(folder: Path) -> dict[str, Path]:
    """The files in a group's folder, by their names without the suffix."""
    files = [file for suffix in reversed(_SUFFIXES) for file in folder.glob(f"*{suffix}")]
    return dict(sorted({file.stem: file for file in files if file.is_file()}.items()))


def option_file(folder: Path, option: str) -> Path | None:
    for suffix in ("",) * option.endswith(_SUFFIXES) + _SUFFIXES:
        with suppress(OSError):  # The name may be too long for a file's.
            if (file := folder / f"{option}{suffix}").is_file():
                return file
    return None


def is_group(root: Path, name: str) -> bool:
    """Whether `name` could be a group of a config in the folder `root`."""
    if not _GROUP_NAME.fullmatch(name) or name.partition("/")[0] in Settings.model_fields:
        return False
    with suppress(OSError):
        return (root / name).is_dir()
    return False


def find_group(name: str, root: Path, place: Origin) -> Choice:
    """The group `name`, with no option yet."""
    if is_group(root, name):
        return Choice(name, root, None, place)
    if "@" in name or name.startswith("optional "):
        raise place.error(
            f"{name!r} is not supported: a group's file must exist, and has the group's name.",
            "Write group: option, or group: null. Another parameter can refer to ${group}.",
        )
    if (top := name.partition("/")[0]) in Settings.model_fields:
        raise place.error(
            f"a group cannot be called {top!r}, which is a key of the config.",
            "Groups hold parameters. To take other keys from a file, write extends: file.yaml.",
        )
    files = [*root.glob("*/*.y*ml"), *root.glob("*/*/*.y*ml")]
    known = sorted({file.parent.relative_to(root).as_posix() for file in files})
    raise place.error(
        f"unknown group {name!r}: there is no such folder in {str(root.absolute())!r}.",
        suggest(name, known, "groups"),
    )


def take_defaults(data: Data, places: dict[Key, Origin]) -> dict[str, Choice]:
    """Remove a config's `defaults`, and give the choices that it makes, by group."""
    choices: dict[str, Choice] = {}
    is_after_self = False
    for entry, place in _take_entries(data, places):
        if entry == SELF:
            is_after_self = True
            continue
        if not isinstance(entry, dict):
            raise place.error(
                f"{describe(entry)} in 'defaults' names no group.",
                "Write group: option. To start from another config, write extends: file.yaml.",
            )
        for written, option in entry.items():
            name = written.removeprefix("override ").strip().removeprefix("/")
            if name in choices and not written.startswith("override "):
                raise place.error(f"the group {name!r} is repeated.", "Keep one of its entries.")
            choice = find_group(name, place.folder, place).picking(option, place)
            choices[name] = choice._replace(is_after_self=is_after_self)
    return choices


def _take_entries(data: Data, places: dict[Key, Origin]) -> Iterator[tuple[Any, Origin]]:
    if (entries := data.pop("defaults", None)) is None:
        return
    place = places.get(("defaults",), places[()])
    if not isinstance(entries, list):
        raise place.error(
            f"'defaults' is {describe(entries)}, but it should be a list.",
            "Write defaults: [{group: option}], or put a dash before each entry.",
        )
    for index, entry in enumerate(entries):
        first = next(iter(entry), "") if isinstance(entry, dict) else ""
        own = entry.place if isinstance(entry, Text) else places.get(("defaults", index, first))
        yield entry, own or place


def read_option(choice: Choice, chain: tuple[Path, ...] = ()) -> tuple[Data, dict[Key, Origin]]:
    """The chosen file, merged with the other options that its own `defaults` names."""
    file = _chosen_file(choice)
    if any(map(file.samefile, chain)) or len(chain) > MAX_DEPTH:
        circle = " → ".join(link.name for link in (*chain, file))
        raise choice.place.error(f"'defaults' makes a cycle: {circle}.", "Remove one of the links.")
    own, own_places = read_document(file)
    own, package = {} if own is None else own, ".".join(choice.key)
    if not isinstance(own, dict):
        raise own_places[()].error(
            f"a group's file holds keys and values, but this is {describe(own)}.",
            "Write a name: value on each line.",
        )
    if (header := _HEADER.match(read_text(file))) and header[1] not in ("_group_", package):
        raise own_places[()].error(
            f"'@package {header[1]}' is not supported: this file becomes params.{package}.",
            "Remove the line. For a file that sets other keys, write extends: file.yaml.",
        )
    entries = list(_take_entries(own, own_places))
    if all(entry != SELF for entry, _ in entries):
        entries.append((SELF, choice.place))
    data: Data = {}
    places: dict[Key, Origin] = {}
    for entry, place in entries:
        if isinstance(entry, dict | list) or entry is None:
            raise place.error(
                "in a group's file, 'defaults' can only name other options of that group.",
                f"List a nested group in the config itself, as {choice.group}/name: option.",
            )
        if entry == SELF:
            layer, layer_places = own, own_places
        else:
            layer, layer_places = read_option(choice.picking(entry, place), (*chain, file))
        data, places = merged(data, layer, ("params", *choice.key)), places | layer_places
    return data, places


def _chosen_file(choice: Choice) -> Path:
    folder, option = choice.root / choice.group, str(choice.option)
    if file := option_file(folder, option):
        return file
    fix = suggest(option, options(folder), "options")
    if option == REQUIRED:
        problem = f"the group {choice.group!r} needs an option."
        raise choice.place.error(problem, f"Pass {choice.group}=OPTION. {fix}")
    raise choice.place.error(
        f"the group {choice.group!r} has no option {option!r}: "
        f"there is no file {str(folder / f'{option}.yaml')!r}.",
        fix,
    )
