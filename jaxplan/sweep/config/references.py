"""`${name}` in a parameter: the value that another has in the same trial."""

import re
from collections.abc import Callable, Collection
from typing import Any

from jaxplan.core.errors import suggest
from jaxplan.sweep.config.document import MAX_DEPTH, MAX_VALUES, Text
from jaxplan.sweep.config.layers import param_key

_REFERENCE = re.compile(r"(\\?)\$\{([^{}]*)\}")


class Resolver:
    """For one trial. `written` gives each of the parameters `names`, with its references."""

    def __init__(self, names: Collection[str], written: Callable[[str], Any]) -> None:
        self._names, self._written = names, written
        self._size = 0
        self.used: set[str] = set()

    def resolve(self, value: Any, chain: tuple[str, ...] = ()) -> Any:
        self._size += len(value) if isinstance(value, str | list | dict) else 0
        if isinstance(value, dict):
            return {key: self.resolve(item, chain) for key, item in value.items()}
        if isinstance(value, list):
            return [self.resolve(item, chain) for item in value]
        if not isinstance(value, Text) or "${" not in value:
            return value
        if (whole := _REFERENCE.fullmatch(value)) and not whole[1]:
            return self._find(whole[2].strip(), value, chain)

        def as_text(match: re.Match[str]) -> str:
            return match[0][1:] if match[1] else str(self._find(match[2].strip(), value, chain))

        return Text.at(_REFERENCE.sub(as_text, value), value.place)

    def _find(self, dotted: str, holder: Text, chain: tuple[str, ...]) -> Any:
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
