"""The table of tags: how each kind of value that JSON lacks is taken apart and put together.

A format picks its tags, names them, and lays their parts out: a graph's JSON as `{name: parts}`,
and a store as `[name, *parts]`. Files hold the parts, so they must not change.
"""

import dataclasses
import enum
import functools
import struct
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from pathlib import Path, PurePath
from typing import Any, Literal
from uuid import UUID


@dataclasses.dataclass(frozen=True, slots=True)
class Tag:
    """One kind of value. `join(split(value))` gives the value again."""

    layout: Literal["text", "items", "pairs", "instance"]
    """What `split` gives: a string, values, pairs of values, or a class and one value."""
    kind: type | Callable[[type], bool]
    """The value's exact class, or a test of its class."""
    split: Callable[[Any], Any]
    join: Callable[[Any], Any]
    length: int | None = None
    """The number of items, if it is fixed."""
    keeps: Callable[[Any], bool] = lambda value: True
    """Whether the parts hold all of this value. If not, the tag is not for it."""

    def fits(self, kind: object) -> bool:
        """Whether a class that a file names may be rebuilt by this tag."""
        return isinstance(kind, type) and bool(self.kind(kind))


class Tags(dict[str, Tag]):
    """The tags of one format, by the names that it writes. Of two that fit, the first counts."""

    def __init__(self, **tags: Tag) -> None:
        super().__init__(tags)
        self.by_class = {tag.kind: name for name, tag in tags.items() if isinstance(tag.kind, type)}
        self._tested = [(name, tag) for name, tag in tags.items() if tag.kind not in self.by_class]

    def name_for(self, value: Any) -> str | None:
        if (name := self.by_class.get(kind := type(value))) is not None:
            return name
        return next((n for n, tag in self._tested if tag.kind(kind) and tag.keeps(value)), None)


def _fixed(kind: type, *fields: str) -> Tag:
    """For a class that is made from these attributes, in order."""
    return Tag("items", kind, attrgetter(*fields), lambda parts: kind(*parts), len(fields))


def _instance(
    test: Callable[[type], bool],
    state: Callable[[Any], Any],
    make: Callable[[Any, Any], Any],
    keeps: Callable[[Any], bool] = lambda value: True,
) -> Tag:
    """For the classes that pass `test`. `make(cls, state(value))` gives the value again."""
    return Tag(
        "instance", test, lambda x: (type(x), state(x)), lambda parts: make(*parts), 2, keeps
    )


def is_namedtuple(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")


def fields_of(record: Any) -> dict[str, Any]:
    """The fields of a dataclass that are set."""
    names = (field.name for field in dataclasses.fields(record))
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def with_attributes(obj: Any, attributes: dict[str, Any]) -> Any:
    """`obj` with these attributes set, even if it is frozen."""
    for name, value in attributes.items():
        object.__setattr__(obj, name, value)
    return obj


def _partial(parts: Any) -> Any:
    fn, args, keywords = parts
    return functools.partial(fn, *args, **keywords)


def _from_text(kind: Any, text: str) -> Any:
    return kind.fromisoformat(text) if issubclass(kind, date) else kind(text)


def _from_items(kind: type[dict[Any, Any]], items: dict[Any, Any]) -> Any:
    dict.update(mapping := dict.__new__(kind), items)
    return mapping


BIG_INT = Tag("text", int, hex, lambda text: int(text, 16))
FLOAT = Tag(
    "text",
    float,
    lambda value: struct.pack(">d", value).hex(),
    lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
)
"""All 64 bits, for infinities and for NaN with its sign and payload."""
PATH = Tag("text", lambda kind: issubclass(kind, PurePath), str, Path)
LIST = Tag("items", list, iter, list)
SLICE = _fixed(slice, "start", "stop", "step")
RANGE = _fixed(range, "start", "stop", "step")
PARTIAL = Tag("items", functools.partial, attrgetter("func", "args", "keywords"), _partial, 3)
ENUM = _instance(lambda kind: issubclass(kind, enum.Enum), attrgetter("value"), lambda k, x: k(x))
NAMEDTUPLE = _instance(is_namedtuple, list, lambda kind, items: kind._make(items))
DATACLASS = _instance(
    lambda kind: dataclasses.is_dataclass(kind) and not issubclass(kind, Exception),
    fields_of,
    lambda kind, fields: with_attributes(object.__new__(kind), fields),
)
PRINTABLE = _instance(
    lambda kind: kind in (datetime, date, Decimal, Fraction, UUID),
    str,
    _from_text,
    keeps=lambda value: repr(_from_text(type(value), str(value))) == repr(value),
)
"""The standard library's values that can be read back from what they print as."""
DICT_SUBCLASS = _instance(
    lambda kind: issubclass(kind, dict) and not issubclass(kind, OrderedDict | defaultdict),
    dict,
    _from_items,
    keeps=lambda value: not getattr(value, "__dict__", None),
)
"""One that holds only its items, as a `Counter` does, or the result of one of SciPy's solvers."""

COMMON = {
    "tuple": Tag("items", tuple, iter, tuple),
    "set": Tag("items", set, iter, set),
    "frozenset": Tag("items", frozenset, iter, frozenset),
    "dict": Tag("pairs", dict, dict.items, dict),
    "OrderedDict": Tag("pairs", OrderedDict, OrderedDict.items, OrderedDict),
    "float": FLOAT,
    "complex": _fixed(complex, "real", "imag"),
    "bytes": Tag("text", bytes, bytes.hex, bytes.fromhex),
}
"""The tags that every format has, under the same names."""
