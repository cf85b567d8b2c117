"""People's text files, tables and configs alike, as text."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

from jaxplan.core.errors import ConfigError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

_ENCODINGS = [
    *("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
    *("cp1252", "latin_1"),
]
_LINE_END = re.compile(r"\r*\n|\r")
"""Windows turns the `\\r\\n` that a program writes to a text file into `\\r\\r\\n`."""


def read_text(path: Path) -> str:
    """A file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32, Windows-1252 or Latin-1."""
    try:
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.", "Give a text file.") from error


def decode(data: bytes, path: Path) -> str:
    """The text of `data`, which came from `path`."""
    from charset_normalizer import from_bytes

    # By default `°C` over a column of numbers is too much of a mess to be text, and a phrase such
    # as `coding: latin-1` in a title is obeyed.
    matches = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # Matches are grouped by `hash(text)`, which Latin-1 shares with the same bytes as UTF-16.
    match = min((m for group in matches for m in (group, *group.submatch)), key=_rank, default=None)
    if match is None or "\0" in (text := str(match)):
        fix = "Save it as text in UTF-8: a spreadsheet, as CSV or .xlsx."
        raise ConfigError(f"{path} is not a text file.", fix)
    # Joined files have byte-order marks inside them, and DOS ends a file with Ctrl-Z.
    return _LINE_END.sub("\n", text.replace("\ufeff", "")).rstrip("\x1a")


def _rank(match: "CharsetMatch") -> tuple[bool, bool, bool]:
    """Lines of text first, and UTF-8 among those. Ties keep the library's own order.

    That order is by likeness to prose, which puts `Î©` before `Ω` above a column of numbers.
    """
    text = str(match)
    return "\0" in text, not _LINE_END.search(text), match.encoding != "utf_8"
