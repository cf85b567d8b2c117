"""Values that have to come back as the same objects, because a resumed run goes on with them."""

import dataclasses
import enum
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import UUID

from jaxplan.core.errors import StoreError
from jaxplan.store.values.codec import Codec, Unstorable, loaded, unstorable

_FROM_TEXT: dict[type, Callable[[str], Any]] = {
    datetime: datetime.fromisoformat,
    date: date.fromisoformat,
    Decimal: Decimal,
    Fraction: Fraction,
    UUID: UUID,
}


class ExactCodec(Codec):
    """Rebuilds dataclasses, modules and exceptions, and refuses what it could not rebuild.

    A class or function is stored as its place in `given`, which has to be alike when decoding, or
    else by its name in a module that is imported by then.
    """

    def __init__(self, folder: Path, given: Any = None) -> None:
        super().__init__(folder)
        self._given = given

    @cached_property
    def _known(self) -> list[Any]:
        return list(_code_in(self._given, set()))

    def _object_form(self, value: Any, statics: bool, form: Callable[..., Any]) -> Any:
        kind = type(value)
        if kind in _FROM_TEXT and repr(_FROM_TEXT[kind](str(value))) == repr(value):
            return ["text", form(kind), str(value)]
        if kind is range:
            return ["range", *map(form, (value.start, value.stop, value.step))]
        if isinstance(value, dict) and _holds_only_items(value):
            return ["items", form(kind), form(dict(value))]
        if isinstance(value, enum.Enum):
            return ["member", form(kind), form(value.value)]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ["fields", form(kind), form(list(value))]
        if dataclasses.is_dataclass(kind) and not isinstance(value, Exception):
            return ["object", form(kind), form(_state(value))]
        if isinstance(value, Exception):
            return _error_form(value, form)
        for place, known in enumerate(self._known):
            if known is value:
                return ["given", place]
        if origin := _origin(value):
            return ["named", origin]
        raise unstorable(value)

    def _object(self, form: list[Any], like: Any) -> Any:
        match [form[0], *(self._value(item, None) for item in form[1:])]:
            case ["given", place] if place < len(self._known):
                return self._known[place]
            case ["named", origin] if (found := _find(origin)) is not None:
                return found
            case ["text", type() as kind, text] if kind in _FROM_TEXT:
                return _FROM_TEXT[kind](text)
            case ["range", start, stop, step]:
                return range(start, stop, step)
            case ["items", type() as kind, items] if issubclass(kind, dict):
                dict.update(rebuilt := dict.__new__(kind), items)
                return rebuilt
            case ["member", enum.EnumType() as kind, value]:
                return kind(value)
            case ["fields", type() as kind, items] if issubclass(kind, tuple):
                return tuple.__new__(kind, items)
            case ["object", type() as kind, state] if dataclasses.is_dataclass(kind):
                return _with_state(object.__new__(kind), state)
            case ["error", type() as kind, args, state] if issubclass(kind, Exception):
                return _with_state(kind.__new__(kind, *args), {"args": args} | state)
        raise StoreError(
            f"cannot rebuild a recorded value: {form[1]!r} is not defined in this process.",
            "Import or define it as it was, before resuming.",
        )


def _error_form(error: Exception, form: Callable[..., Any]) -> Any:
    """The nearest class that has a name, with all of the error's state or else just its message."""
    kind = next(filter(_origin, type(error).__mro__))
    cause = {"__cause__": error.__cause__} if isinstance(error.__cause__, Exception) else {}
    args = error.__reduce__()[1] if isinstance(error, OSError) else error.args  # With its file.
    try:
        return ["error", form(kind), form(args), form(vars(error) | cause | {"args": error.args})]
    except Unstorable:
        kind = Exception if isinstance(error, ExceptionGroup) else kind
        return ["error", form(kind), form((str(error),)), form({})]


def _holds_only_items(mapping: dict[Any, Any]) -> bool:
    """As a `Counter` does, or the result of one of SciPy's solvers."""
    is_special = isinstance(mapping, OrderedDict | defaultdict)
    return not is_special and not getattr(mapping, "__dict__", None)


def _state(value: Any) -> dict[str, Any]:
    fields = (field.name for field in dataclasses.fields(value))
    return {name: getattr(value, name) for name in fields if hasattr(value, name)}


def _with_state(value: Any, state: dict[str, Any]) -> Any:
    for name, item in state.items():
        object.__setattr__(value, name, item)
    return value


def _code_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """The classes of the records in `value`, and the functions that they hold."""
    if dataclasses.is_dataclass(type(value)):
        yield type(value)
        items = list(_state(value).values())
    elif isinstance(value, dict | list | tuple):
        yield type(value)
        items = list(value.values() if isinstance(value, dict) else value)
    else:
        yield from [value] if callable(value) else ()
        return
    if id(value) not in seen:
        for item in items:
            yield from _code_in(item, seen | {id(value)})


def _origin(value: Any) -> str | None:
    """A name that `_find` knows `value` by. A lambda's is the variable that holds it."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    if loaded(f"{module}:{name}") is value or (isinstance(value, type) and "<locals>" in name):
        return f"{module}:{name}"
    variables = list(getattr(sys.modules.get(str(module)), "__dict__", {}).items())
    names = (f"{module}:{name}" for name, item in variables if item is value)
    return next(names, _local_name(value) if _is_namedtuple(value) else None)


def _is_namedtuple(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")


def _local_name(kind: Any) -> str:
    """`collections.namedtuple` does not say that it was called inside a function."""
    name = kind.__qualname__
    if "<locals>" not in name and _is_namedtuple(kind):
        name = f"<locals>.{name}{kind._fields}"
    return f"{kind.__module__}:{name}"


def _find(origin: str) -> Any:
    if "<locals>" not in origin:
        return loaded(origin)
    # A class made inside a function is found from its bases. Of several, the latest counts.
    found, pending = None, [object]
    for kind in pending:
        pending += (sub for sub in type.__subclasses__(kind) if sub.__base__ is kind)
        found = kind if _local_name(kind) == origin else found
    return found
