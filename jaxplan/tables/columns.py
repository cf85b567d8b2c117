"""Finding columns by name or by position."""

import re
import unicodedata
from collections.abc import Sequence

from jaxplan.core.errors import ConfigError, suggest

_UNIT = re.compile(r"(?<=\S)\s*(\([^()]*\)|\[[^][]*\])$")
_BRACKETS = str.maketrans("（）［］", "()[]")


def fold(name: str) -> str:
    """A column's name without its case and spacing."""
    return re.sub(r"[\s_\u200b]", "", unicodedata.normalize("NFKC", name).casefold())


def matches(names: Sequence[str], column: str) -> list[int]:
    """Where `column` is among `names`: as written, or else folded, or else without its unit."""
    folded = fold(column)
    return (
        [i for i, name in enumerate(names) if name == column]
        or [i for i, name in enumerate(names) if fold(name) == folded]
        or [
            i
            for i, name in enumerate(names)
            if fold(_UNIT.sub("", name.translate(_BRACKETS))) == folded
        ]
    )


def find_columns(names: Sequence[str], columns: Sequence[str | int], where: object) -> list[int]:
    """The index in `names` of each of `columns`, which are names, or positions from 1."""
    positions = []
    for column in columns:
        if isinstance(column, int):
            if column > len(names):
                raise ConfigError(
                    f"{where}: columns has the position {column}, but there are {len(names)}.",
                    f"If {column} is a column's name, write it in quotes: columns: ['{column}'].",
                )
            positions.append(column - 1)
            continue
        found = matches(names, column)
        if len(found) > 1:
            listed = " and ".join(f"{names[i]!r} at {i + 1}" for i in found)
            raise ConfigError(
                f"{where}: {len(found)} columns are named {column!r}: {listed}.",
                f"Choose by position, as in columns: [{found[0] + 1}].",
            )
        if not found:
            fix = suggest(column, filter(None, names), "columns")
            fix += " columns: also takes positions from 1."
            raise ConfigError(f"{where}: there is no column {column!r}.", fix)
        positions += found
    return positions


def label(names: Sequence[str], index: int) -> str:
    """What a message calls a column."""
    return f"column {names[index]!r}" if names[index] else f"column {index + 1}"
