"""YAML 1.2 as plain data that remembers where each part was written.

It is built from the parser's events: ruamel.yaml's own constructors either lose line numbers, or
accept unknown tags and read `.5e3` as text and `2024-01-01` as a date.
"""

import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.representer import SafeRepresenter

from jaxplan.sweep.config.origin import Origin
from jaxplan.tables.text import read_text

MAX_DEPTH = 32
MAX_VALUES = 2_000_000
"""With aliases expanded."""
OPTION = "_option_"
"""The key that names a swept group's file. Tables show it, but it is no part of the value."""

Key = tuple[str | int, ...]
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9](_?[0-9]){0,400}")
_RADIX = re.compile(r"0x[0-9a-fA-F]{1,400}|0o[0-7]{1,400}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(_[0-9]+)*(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_SPECIAL = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)
_SYNTAX_SPACES = re.compile(r"(?:^|(?<=[:,-]))[ \u00a0]+", re.MULTILINE)


class Text(str):
    """A string with its place, which gives a path its folder wherever the string is moved to."""

    place: Origin

    @classmethod
    def at(cls, text: str, place: Origin) -> "Text":
        made = cls(text)
        made.place = place
        return made


class Masked(Text):
    """Text with `${oc.env:...}` in it, which is shown in place of the value that it has."""

    value: Any

    @classmethod
    def over(cls, value: Any, text: str, place: Origin) -> "Masked":
        made = cls(text)
        made.value, made.place = value, place
        return made


def unmasked(written: Any) -> Any:
    """The ordinary values that `written` stands for."""
    if isinstance(written, dict):
        return {key: unmasked(item) for key, item in written.items() if key != OPTION}
    if isinstance(written, list):
        return [unmasked(item) for item in written]
    return written.value if isinstance(written, Masked) else plain(written)


def plain(written: Any) -> Any:
    """`written` with ordinary strings, as it may be stored and shown."""
    if isinstance(written, dict):
        return {key: plain(item) for key, item in written.items()}
    if isinstance(written, list):
        return [plain(item) for item in written]
    return str(written) if isinstance(written, Text) else written


def scalar(text: str, place: Origin) -> Any:
    """The value of an unquoted scalar."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    number = text.replace("−", "-")
    if _INTEGER.fullmatch(number):
        return int(number)
    if _RADIX.fullmatch(number):
        return int(number, 0)
    if _FLOAT.fullmatch(number):
        return float(number)
    return float(number.replace(".", "")) if _SPECIAL.fullmatch(number) else Text.at(text, place)


def nearest(places: dict[Key, Origin], key: Key) -> Origin:
    """Where `key` was written, or else the nearest key around it."""
    return next(places[key[:end]] for end in range(len(key), -1, -1) if key[:end] in places)


def to_yaml(written: Any) -> str:
    """Text that `parse` reads as `written`."""

    class Representer(SafeRepresenter):
        def text(self, text: str) -> Any:
            is_bare = isinstance(scalar(text, Origin("", Path())), str) and text.isprintable()
            return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_bare else '"')

    Representer.add_representer(str, Representer.text)
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.width = Representer, 100
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(plain(written), stream)
    return stream.getvalue()


def read_document(file: Path) -> tuple[Any, dict[Key, Origin]]:
    """`parse` for a file, whose own place has the empty key."""
    # A space copied from a web page looks like any other, but YAML takes it for a letter.
    text = _SYNTAX_SPACES.sub(lambda run: " " * len(run[0]), read_text(file))
    data, places = parse(text, lambda line: Origin(f"{file}:{line}", file.parent))
    return data, places | {(): Origin(f"{file}:1", file.parent)}


def parse(text: str, place_of: Callable[[int], Origin]) -> tuple[Any, dict[Key, Origin]]:
    """The one document in `text`, and the place of each key. `place_of` takes a line number."""
    builder = _Builder(YAML(typ="safe", pure=True).parse(text), place_of)
    try:
        return builder.document(), builder.places
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        if (start := getattr(error, "context_mark", None)) and start.line != line:
            problem = f"{problem}, in what starts on line {start.line + 1}"
        raise place_of(line + 1).error(
            f"this is not valid YAML: {problem}.",
            "Indent with spaces, close every bracket, and quote text that holds : # * or ${.",
        ) from error


class _Builder:
    def __init__(self, stream: Iterator[Any], place_of: Callable[[int], Origin]) -> None:
        self.places: dict[Key, Origin] = {}
        self._stream = stream
        self._place_of = place_of
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = 0

    def _place(self, event: Any) -> Origin:
        return self._place_of(event.start_mark.line + 1)

    def document(self) -> Any:
        found = None
        for event in self._stream:
            if isinstance(event, events.NodeEvent) and (value := self._node(event, ())) is not None:
                if found is not None:
                    raise self._place(event).error("a second document starts here.", "Remove ---.")
                found = value
        return found

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._stream), end):
            yield event

    def _node(self, event: Any, key: Key) -> Any:
        place, before = self._place(event), self._count
        is_alias = isinstance(event, events.AliasEvent)
        if is_alias and event.anchor not in self._anchors:
            raise place.error(f"*{event.anchor} names no anchor.", "Quote text that starts with *.")
        self._count += self._anchors[event.anchor][1] if is_alias else 1
        if len(key) > MAX_DEPTH or self._count > MAX_VALUES:
            raise place.error(
                f"a config may nest {MAX_DEPTH} deep and hold {MAX_VALUES:,} values.",
                "Put large data in a file, and name it with {file: ...}.",
            )
        if is_alias:
            return self._anchors[event.anchor][0]
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise place.error(f"the tag {event.tag} is not supported.", "Write a plain value.")
        value: Any
        if isinstance(event, events.ScalarEvent):
            value = (Text.at if event.style or event.tag else scalar)(event.value, place)
        elif isinstance(event, events.SequenceStartEvent):
            items = enumerate(self._until(events.SequenceEndEvent))
            value = [self._node(item, (*key, index)) for index, item in items]
        else:
            value = self._mapping(key)
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _mapping(self, key: Key) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for event in self._until(events.MappingEndEvent):
            place = self._place(event)
            if not isinstance(event, events.ScalarEvent):
                raise place.error("a key must be a name.", "Write name: value.")
            name = event.value.strip()
            if name in own:
                first = self.places[(*key, name)].label
                raise place.error(f"the key {name!r} is repeated.", f"It is also at {first}.")
            self.places[(*key, name)] = place
            own[name] = self._node(next(self._stream), (*key, name))
            if own[name] is None and ":" in name and not event.style:
                raise place.error(
                    f"{name!r} is a key with no value.", "Put a space after the colon."
                )
        merged = own.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise self.places[(*key, "<<")].error("<< takes mappings.", "Write <<: *anchor.")
            own = other | own
        return own
