"""Keeping the values of environment variables out of text that is stored or shown."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import jax

from jaxplan.core.errors import JaxplanError

_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?([^\s,{}'"]+)""")
_SHORT = 8
"""A value of fewer characters is replaced only as a whole word, since it may occur by chance."""
_WORD_START = r"(?:(?<!\w)(?<!\d\.)|(?<=\\[nrt]))"
_WORD_END = r"(?!\w|\.\d)"
_is_number = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?").fullmatch
_ITEM = re.compile(r"""[^][{},:\s'"]++(?!['"]?\s*:)""")
"""In the text of a list or a mapping, a word that is not a key."""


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
            for spelling in spellings_of(os.environ.get(name, ""), "oc.decode" in text)
        }
        return cls(tuple(sorted(names.items(), key=lambda pair: (-len(pair[0]), pair))))

    def redact(self, text: str) -> str:
        """`text` with a reference in place of each value. Doing it twice changes nothing."""
        return self.replaced(text, lambda name, _: f"${{oc.env:{name}}}")

    def redact_data(self, text: str) -> str:
        """The same for a result, where a short value counts only if it is the whole text."""
        kept = (pair for pair in self.spellings if len(pair[0]) >= _SHORT or pair[0] == text)
        return Secrets(tuple(kept)).redact(text)

    def without_short_numbers(self) -> "Secrets":
        kept = (p for p in self.spellings if len(p[0]) >= _SHORT or not _is_number(p[0]))
        return Secrets(tuple(kept))

    def replaced(self, text: str, replace: Callable[[str, str], str]) -> str:
        """`text` with `replace(variable, spelling)` in place of each value."""
        if not self.spellings:
            return text
        names = dict(self.spellings)
        patterns = [rf"\$\{{oc\.env:{re.escape(name)}[,}}]" for name in names.values()]
        for spelling in names:
            pattern = re.escape(spelling)
            patterns.append(
                _WORD_START + pattern + _WORD_END if len(spelling) < _SHORT else pattern
            )

        def one(match: re.Match[str]) -> str:
            return replace(names[match[0]], match[0]) if match[0] in names else match[0]

        return re.sub("|".join(patterns), one, text)

    @contextmanager
    def hiding(self) -> Iterator[None]:
        """In the block these are `hidden`, on every thread. An error that ends it is redacted."""
        _hiding.append(self)
        try:
            yield
        except JaxplanError as error:
            if (text := self.redact(str(error))) != str(error):
                error.problem = self.redact(error.problem)
                error.remedy = error.remedy and self.redact(error.remedy)
                error.args = (text,)
                raise error from None
            raise
        finally:
            _hiding.remove(self)


_hiding: list[Secrets] = []


def hidden() -> Secrets:
    """Those of the sweeps that are running."""
    return Secrets(tuple(pair for each in _hiding.copy() for pair in each.spellings))


def _references(written: Any) -> Iterator[str]:
    if isinstance(written, dict | list):
        for item in written.values() if isinstance(written, dict) else written:
            yield from _references(item)
    elif isinstance(written, str) and "oc.env" in written:
        yield written


def spellings_of(value: str, is_decoded: bool) -> set[str]:
    """As it is, tidied as a path or a number, and escaped as `repr` and JSON would."""
    if not value.strip():
        return set()
    forms = {value, value.strip(), value.replace("\\", "/")}
    if (path := os.path.normpath(os.path.expanduser(value))).strip("./\\"):
        forms.add(path)
    if is_decoded:
        forms.update(_ITEM.findall(value) if value.strip()[0] in "[{'\"" else ())
        forms |= {str(float(form)) for form in forms if _is_number(form)}
    forms |= {
        escaped
        for form in forms
        for escaped in (
            repr(form)[1:-1],
            repr(f'"{form}')[2:-1],  # Beside a double quote, a single one is escaped.
            ascii(form)[1:-1],
            repr(os.fsencode(form))[2:-1],
        )
    }
    return forms | {json.dumps(form)[1:-1] for form in forms}


def redacted(value: Any, redact: Callable[[str], str]) -> Any:
    """`value` with `redact` applied to its texts and paths. If none changes, it is not copied."""

    def leaf(x: Any) -> Any:
        is_changed = isinstance(x, str | PurePath) and redact(str(x)) != str(x)
        return type(x)(redact(str(x))) if is_changed else x

    if type(value) is dict:  # As a pytree it would lose its order.
        return {name: redacted(item, redact) for name, item in value.items()}
    is_clean = all(leaf(x) is x for x in jax.tree.leaves(value))
    return value if is_clean else jax.tree.map(leaf, value)
