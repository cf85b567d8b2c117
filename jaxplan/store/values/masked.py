"""Values that a run reads back, stored without the environment's secrets that they may hold."""

import os
import re
from pathlib import Path
from typing import Any

from jaxplan.core.errors import StoreError
from jaxplan.core.identity.hashes import hash_text
from jaxplan.core.secrets import hidden, spellings_of
from jaxplan.store.values.codec import Codec

_MARK = re.compile(r"§([^§ ]+) ([0-9a-f]+)§")
"""A variable's name, and a hash of how its value was spelt. Any other stored JSON is ASCII."""
_HASH_BYTES = 4


class VariableChanged(StoreError):
    """A value cannot be read back in this environment. The store itself is sound."""


class MaskedCodec(Codec):
    """Writes a mark for each `hidden` value, and fills it from the environment when it is read.

    Args:
        is_strict: raise if that variable has changed. Otherwise a reference takes its place.
    """

    def __init__(self, folder: Path, is_strict: bool = True) -> None:
        super().__init__(folder)
        self._is_strict = is_strict

    def _dumps(self, form: Any) -> str:
        text = super()._dumps(form)
        if not (secrets := hidden()).spellings:
            return text
        return secrets.without_short_numbers().replaced(text, _mark)

    def _loads(self, text: str) -> Any:
        return super()._loads(text if text.isascii() else _MARK.sub(self._filled, text))

    def _filled(self, match: re.Match[str]) -> str:
        name = match[1]
        for spelling in spellings_of(os.environ.get(name, ""), is_decoded=True):
            if _mark(name, spelling) == match[0]:
                return spelling
        if not self._is_strict:
            return f"${{oc.env:{name}}}"
        raise VariableChanged(
            f"a recorded value holds the environment variable {name}, which has changed since.",
            "Set it as it was, or start afresh with jaxplan run --rerun.",
        )


def _mark(name: str, spelling: str) -> str:
    return f"§{name} {hash_text(spelling, _HASH_BYTES)}§"
