"""Values that have to come back as the same objects, because a resumed run goes on with them."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxplan.core.codec import tags
from jaxplan.core.errors import JaxplanError
from jaxplan.core.identity.libraries import loaded
from jaxplan.core.settings import UnknownBackend
from jaxplan.store.values.codec import Codec, Unstorable, undefined, unstorable
from jaxplan.store.values.masked import MaskedCodec

_MOVED = {
    "jaxplan.store.codec:Unstorable": Unstorable,
    "jaxplan.control.setting:UnknownBackend": UnknownBackend,
}
"""Errors that journals may hold under the names that they had in earlier releases."""


class ExactCodec(MaskedCodec):
    """Rebuilds dataclasses, modules and exceptions, and refuses what it could not rebuild.

    A class or function is stored as its place in `given`, which has to be alike when decoding, or
    else by its name in a module that is imported by then.
    """

    _tags = tags.Tags(
        **Codec._tags,
        text=tags.PRINTABLE,
        range=tags.RANGE,
        items=tags.DICT_SUBCLASS,
        member=tags.ENUM,
        # Without `_make`'s count, a record still loads once its class has gained a field.
        fields=dataclasses.replace(tags.NAMEDTUPLE, join=lambda parts: tuple.__new__(*parts)),
        object=tags.DATACLASS,
    )

    def __init__(self, folder: Path, given: Any = None) -> None:
        super().__init__(folder)
        self._given = given

    @cached_property
    def _known(self) -> list[Any]:
        return list(_code_in(self._given, set()))

    def _object_form(self, value: Any, statics: bool, form: Callable[..., Any]) -> Any:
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
            case ["error", type() as kind, args, state] if issubclass(kind, Exception):
                return tags.with_attributes(kind.__new__(kind, *args), {"args": args} | state)
        raise undefined(form[1])


def _error_form(error: Exception, form: Callable[..., Any]) -> Any:
    """The nearest class that has a name, with all of the error's state or else just its message."""
    kind = next(filter(_origin, type(error).__mro__))
    cause = {"__cause__": error.__cause__} if isinstance(error.__cause__, Exception) else {}
    args = error.__reduce__()[1] if isinstance(error, OSError) else error.args  # With its file.
    try:
        return ["error", form(kind), form(args), form(vars(error) | cause | {"args": error.args})]
    except Unstorable:
        kind = Exception if isinstance(error, ExceptionGroup) else kind
        names = ("problem", "remedy", "node") if isinstance(error, JaxplanError) else ()
        fields = {name: getattr(error, name) for name in names}
        return ["error", form(kind), form((str(error),)), form(fields)]


def _code_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """The classes of the records in `value`, and the functions that they hold."""
    if dataclasses.is_dataclass(type(value)):
        yield type(value)
        items = list(tags.fields_of(value).values())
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
    return next(names, _local_name(value) if tags.is_namedtuple(value) else None)


def _local_name(kind: Any) -> str:
    """`collections.namedtuple` does not say that it was called inside a function."""
    name = kind.__qualname__
    if "<locals>" not in name and tags.is_namedtuple(kind):
        name = f"<locals>.{name}{kind._fields}"
    return f"{kind.__module__}:{name}"


def _find(origin: str) -> Any:
    if "<locals>" not in origin:
        return _MOVED.get(origin) or loaded(origin)
    # A class made inside a function is found from its bases. Of several, the latest counts.
    found, pending = None, [object]
    for kind in pending:
        pending += (sub for sub in type.__subclasses__(kind) if sub.__base__ is kind)
        found = kind if _local_name(kind) == origin else found
    return found
