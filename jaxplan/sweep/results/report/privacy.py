"""A report is passed on to others, so it names no folder and no text that all trials were given."""

import html
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import pandas as pd

from jaxplan.sweep.results.load import Results, settings
from jaxplan.sweep.results.report.columns import distinct, split_names

_SECRET_NAME = re.compile(r"(token|secret|password|passwd|credentials?|auth|[_.]key|apikey)$", re.I)
_ORDINARY_WORD = 7
"""Text this short, such as `adam`, is too likely to occur in a message by chance."""
_ABSOLUTE_PATH = re.compile(r"(?<![\w:/.…<)\]}*])(?:[A-Za-z]:\\|/)(?:[\w.@+=~-]+[/\\])+")


class Censor:
    """Writes `${name}` for a parameter's text, and makes paths relative."""

    def __init__(self, results: Results, table: pd.DataFrame) -> None:
        self._names = {
            spelling: name
            for name in split_names(table)[0]
            for text in _private_texts(name, table[name], table["run"])
            for spelling in (text, repr(text)[1:-1])
        }
        run = settings(results)
        longest_first = map(re.escape, sorted(self._names, key=len, reverse=True))
        self._texts = re.compile(f"(?<![A-Za-z0-9])(?:{'|'.join(longest_first)})(?![A-Za-z0-9])")
        folders = Path(run["working_folder"]), Path(run["config"]).parent, results.folder.parent
        self._folders = [
            re.compile(rf"(?<![\w.…]){re.escape(str(folder))}(?:([/\\])|(?![\w.-]))")
            for folder in folders
            if folder.name
        ]

    def __call__(self, text: str) -> str:
        if self._names:
            text = self._texts.sub(lambda found: f"${{{self._names[found[0]]}}}", text)
        for folder in self._folders:
            text = folder.sub(lambda found: "" if found[1] else ".", text)
        return _ABSOLUTE_PATH.sub("…/", text)

    def markup(self, svg: str) -> str:
        """The same for the text between tags."""
        return re.sub("(?<=>)[^<]+", lambda text: html.escape(self(html.unescape(text[0]))), svg)


def _private_texts(name: str, column: pd.Series, runs: pd.Series) -> list[str]:
    if column.dtype.kind != "O":
        return []
    _, values = distinct(column)
    texts = [text for value in values for text in _texts(value) if text]
    if _SECRET_NAME.search(name):
        return texts
    if (
        runs != runs.max()
    ).any():  # A parameter does not vary just because an earlier run lacks it.
        values = [value for value in values if value is not None]
    is_shared = len(set(map(repr, values))) == 1
    return [text for text in texts if is_shared and len(text) > _ORDINARY_WORD]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str | PurePath):
        yield str(value)
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
