"""Reading JSON so that every error names its place."""

import json
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from jaxplan.core.errors import GraphError, JaxplanError, suggest

T = TypeVar("T")

VERSION = 1
_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "a list"}


class Malformed(GraphError):
    """A fault in JSON. Its problem starts with the place."""


@dataclass(frozen=True, slots=True)
class Part:
    """A JSON value, and where it is."""

    data: Any
    place: str

    def error(self, problem: str, fix: str = "Pass the text that to_json() gives.") -> Malformed:
        place = self.place if len(self.place) < 200 else f"{self.place[:90]}...{self.place[-90:]}"
        return Malformed(f"at {place}: {problem}.", fix)

    def blamed_for(self, error: JaxplanError) -> Malformed:
        """The problem that making this value met, at this place. The remedy lies in the text."""
        return self.error(error.problem.removesuffix("."))

    def expected(self, what: str) -> Malformed:
        return self.error(f"expected {what}, but got {reprlib.repr(self.data)}")

    def of(self, kind: type[T]) -> T:
        if type(self.data) is not kind:
            raise self.expected(_KINDS.get(kind, "an object"))
        return self.data

    def name(self) -> str:
        if not self.of(str):
            raise self.expected("a name")
        return self.data

    def count(self, least: int = 0, most: int = 2**63) -> int:
        if not least <= self.of(int) <= most:
            raise self.expected(f"an integer from {least} to {most}")
        return self.data

    def optional(self, read: Callable[["Part"], T]) -> T | None:
        return None if self.data is None else read(self)

    def choice(self, *options: str) -> Any:
        if self.of(str) not in options:
            problem = f"{reprlib.repr(self.data)} is not known"
            raise self.error(problem, suggest(self.data, options, "choices"))
        return self.data

    def items(self, length: int | None = None) -> list["Part"]:
        if length not in (None, len(self.of(list))):
            raise self.expected(f"a list of {length}")
        return [Part(item, f"{self.place}[{i}]") for i, item in enumerate(self.data)]

    def field(self, name: str) -> "Part":
        if name not in self.of(dict):
            raise self.error(f"the field {name!r} is missing")
        return Part(self.data[name], f"{self.place}.{name}")

    def fields(self, *names: str) -> list["Part"]:
        """The fields of an object that has these and no others."""
        for name in self.of(dict).keys() - names:
            Part(name, self.place).choice(*names)
        return [self.field(name) for name in names]


def dump(kind: str, content: Mapping[str, Any]) -> str:
    return json.dumps({"format": f"jaxplan.{kind}", "version": VERSION, **content}, allow_nan=False)


def load(text: str | bytes, kind: str, *names: str) -> list[Part]:
    """The fields `names` of a document that `dump` wrote."""
    whole = Part(text, kind)
    if not isinstance(text, str | bytes | bytearray):
        raise whole.expected("JSON text")
    try:
        whole = Part(json.loads(text), kind)
    except RecursionError:
        raise whole.error("the text nests too deeply") from None
    except ValueError as error:
        raise whole.error(f"the text is not JSON: {error}") from error
    whole.field("format").choice(f"jaxplan.{kind}")
    if (version := whole.field("version").count(1)) > VERSION:
        raise whole.error(f"its version is {version}, but {VERSION} is known", "Upgrade jaxplan.")
    return whole.fields("format", "version", *names)[2:]
