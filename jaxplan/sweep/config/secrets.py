"""Keeping the values of environment variables out of text that is stored or shown."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?([^\s,{}'"]+)""")
_SHORT = 8
"""A value of fewer characters is replaced only as a whole word, since it may occur by chance."""
_WORD_START = r"(?:(?<!\w)(?<!\d\.)|(?<=\\[nrt]))"
_WORD_END = r"(?!\w|\.\d)"


@dataclass(frozen=True)
class Secrets:
    """The values that some references have, in each way that a message may spell them."""

    spellings: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """Each with its variable's name. The longest is first, because one may hold another."""

    @classmethod
    def of(cls, written: Any) -> "Secrets":
        """Those of the variables that are named anywhere in `written`, as they are now."""
        names = {
            spelling: name
            for text in _references(written)
            for name in _VARIABLE.findall(text)
            for spelling in _spellings(os.environ.get(name, ""), "oc.decode" in text)
        }
        return cls(tuple(sorted(names.items(), key=lambda pair: (-len(pair[0]), pair))))

    def redact(self, text: str) -> str:
        """`text` with a reference in place of each value. Doing it twice changes nothing."""
        if not self.spellings:
            return text
        references = {spelling: f"${{oc.env:{name}}}" for spelling, name in self.spellings}
        patterns = [rf"\$\{{oc\.env:{re.escape(name)}[,}}]" for _, name in self.spellings]
        for spelling in references:
            pattern = re.escape(spelling)
            patterns.append(
                _WORD_START + pattern + _WORD_END if len(spelling) < _SHORT else pattern
            )
        return re.sub("|".join(patterns), lambda match: references.get(match[0], match[0]), text)


def _references(written: Any) -> Iterator[str]:
    if isinstance(written, dict | list):
        for item in written.values() if isinstance(written, dict) else written:
            yield from _references(item)
    elif isinstance(written, str) and "oc.env" in written:
        yield written


def _spellings(value: str, is_decoded: bool) -> set[str]:
    """As it is, tidied as a path or a number, and escaped as `repr` and JSON would."""
    if not value.strip():
        return set()
    forms = {value, value.strip(), value.replace("\\", "/")}
    if (path := os.path.normpath(os.path.expanduser(value))).strip("./\\"):
        forms.add(path)
    if is_decoded and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value.strip()):
        forms.add(str(float(value)))
    return (
        forms
        | {
            escaped
            for form in forms
            for escaped in (
                repr(form)[1:-1],
                repr(f'"{form}')[2:-1],  # Beside a double quote, a single one is escaped.
                ascii(form)[1:-1],
                repr(os.fsencode(form))[2:-1],
                json.dumps(form)[1:-1],
            )
        }
    )
