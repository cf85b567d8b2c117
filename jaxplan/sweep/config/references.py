"""`${name}` in a parameter: another's value in the same trial, or an environment variable's."""

import os
import re
from collections.abc import Callable, Collection
from typing import Any

from jaxplan.core.errors import ConfigError, suggest
from jaxplan.sweep.config.document import (
    MAX_DEPTH,
    MAX_VALUES,
    Masked,
    Text,
    plain,
    scalar,
    unmasked,
)
from jaxplan.sweep.config.layers import param_key, read_values

_REFERENCE = re.compile(r"(?P<escape>\\?)\$\{(?:\s*(?P<call>[\w.]+)\s*:|(?P<name>[^{}]*)\})")
"""A whole reference to a parameter, or the start of a call such as `${oc.env:`."""
_QUOTED = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
_TOKEN = re.compile(rf"{_QUOTED}|\\.|[][{{}},]")
_ESCAPE = re.compile(r"\\([][(){}:=, \t\\])")
"""What OmegaConf lets a backslash stand before, outside quotes."""
_CALLS = ("oc.env", "oc.decode")

Chain = tuple[str, ...]
"""The references that are being followed, outermost first."""


class Resolver:
    """For one trial. `written` gives each of the parameters `names`, with its references."""

    def __init__(self, names: Collection[str], written: Callable[[str], Any]) -> None:
        self._names, self._written = names, written
        self._size = 0
        self.used: set[str] = set()

    def resolve(self, value: Any, chain: Chain = ()) -> Any:
        """`value` with no references. What comes from the environment is `Masked`."""
        self._size += len(value) if isinstance(value, str | list | dict) else 0
        if isinstance(value, dict):
            return {key: self.resolve(item, chain) for key, item in value.items()}
        if isinstance(value, list):
            return [self.resolve(item, chain) for item in value]
        if isinstance(value, Text) and not isinstance(value, Masked) and value == "???":
            raise value.place.error(
                "a parameter is ???, so it must be given.", "Set it, as in name=value."
            )
        if not isinstance(value, Text) or isinstance(value, Masked) or "${" not in value:
            return value
        pieces, end = [], 0
        while match := _REFERENCE.search(value, end):
            before, end = value[end : match.start()], match.end()
            if match["escape"]:
                piece = match[0][1:]
            elif match["call"]:
                arguments, end = _arguments(value, end)
                result = self._call(match["call"], arguments, value, chain)
                piece = Masked.over(result, value[match.start() : end], value.place)
            else:
                piece = self._find(match["name"].strip(), value, chain)
            if not match["escape"] and (match.start(), end) == (0, len(value)):
                return piece
            pieces += [before, piece]
        pieces.append(value[end:])
        shown, text = ("".join(map(str, form(pieces))) for form in (plain, unmasked))
        return (
            Text.at(text, value.place) if shown == text else Masked.over(text, shown, value.place)
        )

    def _find(self, dotted: str, holder: Text, chain: Chain) -> Any:
        if dotted in chain or len(chain) > MAX_DEPTH or self._size > MAX_VALUES:
            raise holder.place.error(
                f"references go in a circle, or too far: {' → '.join((*chain, dotted))}.",
                "Give one of them a value.",
            )
        name, *rest = param_key(dotted)
        self.used.add(name)
        value: Any = {
            known: self._written(name) if known == name else None for known in self._names
        }
        for part in (name, *rest):
            if isinstance(value, Text):
                value = self.resolve(value, (*chain, dotted))
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            if not isinstance(value, dict) or part not in value:
                fix = suggest(part, value if isinstance(value, dict) else (), "names there")
                problem = f"${{{dotted}}} names no parameter."
                raise holder.place.error(problem, f"{fix} For the text itself, write \\${{...}}.")
            value = value[part]
        return self.resolve(value, (*chain, dotted))

    def _call(self, name: str, arguments: list[str], holder: Text, chain: Chain) -> Any:
        """The result of one of OmegaConf's resolvers, as plain values."""
        place = holder.place
        if name not in _CALLS:
            fix = f"{suggest(name, _CALLS, 'resolvers')} For the text itself, write \\${{...}}."
            raise place.error(f"the resolver {name!r} is not supported.", fix)
        if len(arguments) > (2 if name == "oc.env" else 1):
            raise place.error(f"{name} has too many arguments.", "Quote text that holds a comma.")
        if len(chain) > MAX_DEPTH:
            raise place.error("references go too far.", "Give one of them a value.")
        values = [self._argument(text, holder, (*chain, f"{name}:")) for text in arguments]
        if name == "oc.decode":
            return _decoded(values[0], holder)
        variable = arguments[0].strip("'\"")
        if not re.fullmatch(r"[^\s,{}'\"]+", variable):
            raise place.error(f"{variable!r} is no variable's name.", "Write ${oc.env:NAME}.")
        if variable in os.environ:
            return os.environ[variable]
        if len(values) == 1:
            raise place.error(
                f"the environment variable {variable!r} is not set.",
                f"Set it, or give a default: ${{oc.env:{variable},default}}.",
            )
        return None if values[1] is None else str(values[1])

    def _argument(self, text: str, holder: Text, chain: Chain) -> Any:
        value: Any = text
        if re.fullmatch(_QUOTED, text):
            value = Text.at(text[1:-1].replace(f"\\{text[0]}", text[0]), holder.place)
        elif text not in ("", "~"):  # These are null to YAML, but text to OmegaConf.
            value = scalar(_ESCAPE.sub(r"\1", text), holder.place)
        return unmasked(self.resolve(value, chain))


def _arguments(text: Text, start: int) -> tuple[list[str], int]:
    """The arguments of the call whose colon is before `start`, and where that call ends."""
    arguments, depth = [], 0
    for token in _TOKEN.finditer(text, start):
        if depth == 0 and token[0] in (",", "}"):
            arguments.append(text[start : token.start()].strip())
            start = token.end()
            if token[0] == "}":
                return arguments, start
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
    raise text.place.error(
        f"a reference in {str(text)!r} is not closed.",
        "End it with }. In YAML's [ ] or { }, quote it.",
    )


def _decoded(value: Any, holder: Text) -> Any:
    """Text is read as an override's value is."""
    if not isinstance(value, str):
        return value
    try:
        [decoded] = read_values(value.strip(), holder.place)
    except (ConfigError, ValueError):  # Its message may quote the value.
        raise holder.place.error(
            f"in {str(holder)!r}, the text to decode is not one value.",
            "It may be a number, true, false, null, a word, [a, list] or {a: mapping}.",
        ) from None
    return plain(decoded)
