"""Text tables as people save them: any separator and decimal mark, with titles and comments."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxplan.core.errors import ConfigError, suggest
from jaxplan.sweep.numbers import is_number, number
from jaxplan.sweep.text import read_text

_SEPARATORS = "\t;,| "
_COMMENT = re.compile(r'\s*"?(#|//|%|```)+')
_MISSING = re.compile(r"#?(nan?|n/a|null|none)|#[A-Z/0]+[!?]", re.IGNORECASE)
_SAMPLE = 1000
"""The header is looked for in this many rows."""


class _Row(NamedTuple):
    line: int
    cells: list[str]
    is_comment: bool


class _Layout(NamedTuple):
    separator: str
    names: list[str]
    first_line: int
    """No row above this line is data."""
    has_header: bool = True


def fold(name: str) -> str:
    """A column's name without its case and spacing."""
    return re.sub(r"[\s_\u200b]", "", unicodedata.normalize("NFKC", name).casefold())


def find_columns(names: Sequence[str], columns: Sequence[str], where: object) -> list[int]:
    """The position in `names` of each of `columns`."""
    positions = []
    for column in columns:
        found = [i for i, name in enumerate(names) if name == column]
        found = found or [i for i, name in enumerate(names) if fold(name) == fold(column)]
        if len(found) > 1:
            raise ConfigError(f"{where}: {len(found)} columns are named {column!r}.", "Rename one.")
        if not found:
            fix = suggest(column, filter(None, names), "columns")
            raise ConfigError(f"{where}: there is no column {column!r}.", fix)
        positions += found
    return positions


def read_table(
    path: Path, columns: Sequence[str] | None = None, decimal: str | None = None
) -> np.ndarray:
    """The named columns, or all of them, as one float64 matrix."""
    lines = read_text(path).split("\n")
    layout = (columns and _named_layout(path, lines, columns)) or _guessed_layout(path, lines)
    names = layout.names
    positions = [i for i, name in enumerate(names) if name]
    if columns:
        positions = find_columns(names, columns, f"{path}:{max(layout.first_line - 1, 1)}")
    cells: list[str] = []
    numbered: list[int] = []
    header = names if layout.has_header else None  # Joined files repeat it.
    for row in _rows(path, lines, layout.separator):
        if row.line < layout.first_line or row.is_comment or row.cells == header:
            continue
        size = len(row.cells)
        if size > len(names) or (size < len(names) and layout.separator == " "):
            raise ConfigError(
                f"{path}:{row.line}: row {row.line} has {size} cells, but the table has "
                f"{len(names)} columns.",
                "Give every row one cell for each column, and quote cells that hold the separator.",
            )
        cells += [row.cells[i] if i < size else "" for i in positions]
        numbered.append(row.line)
    if not cells:
        raise ConfigError(f"{path}: the table has no rows.", "Put numbers below the header.")

    def fault(index: int, problem: str, fix: str) -> ConfigError:
        row, column = divmod(index, len(positions))
        line, name = numbered[row], names[positions[column]]
        return ConfigError(f"{path}:{line}: row {line}, column {name!r} {problem}.", fix)

    mark = decimal or next(_evidence(cells), None)
    if mark is None:
        mark = "," if layout.separator == ";" else "."
        # Such a cell is a fraction to one reader, and thousands to another.
        doubtful = "." if mark == "," else ","
        for index, cell in enumerate(cells):
            if doubtful in cell and is_number(cell):
                fix = "Add decimal: '.' or decimal: ',' beside file: to say which mark it uses."
                raise fault(index, f"holds {cell!r}, which is ambiguous", fix)
    values = [number(cell, mark) for cell in cells]
    if None in values:
        cell = cells[index := values.index(None)]
        problem = f"holds {cell[:40]!r}, which is not a number" if cell else "is empty"
        if is_number(cell):
            problem = f"holds {cell!r}, but the table's decimal mark is {mark!r}"
        fix = "Correct the cell, or start the row with # to skip it."
        raise fault(index, problem, fix if columns else f"{fix} Or choose with columns: [...].")
    return np.array(values, np.float64).reshape(len(numbered), len(positions))


def _evidence(cells: list[str]) -> Iterator[str]:
    """The decimal mark of each cell that can be read with only one."""
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark in ".," if number(cell, mark) is not None]
            if len(marks) == 1:
                yield marks[0]


def _rows(path: Path, lines: list[str], separator: str) -> Iterator[_Row]:
    """The rows that are not empty, without the empty cells at their ends."""
    index = 0

    def rest() -> Iterator[str]:
        nonlocal index
        while index < len(lines):
            index += 1
            line = lines[index - 1]
            yield (line.replace("\t", " ").strip() if separator == " " else line) + "\n"

    reader = csv.reader(rest(), delimiter=separator, skipinitialspace=True)
    while index < len(lines):
        start = index + 1
        # A comment never reaches the reader, where a stray quote would swallow the rows below.
        # `#N/A` is a cell, and a spreadsheet's way to say that a value is missing.
        comment = _COMMENT.match(lines[index])
        if comment and not re.match(r'\s*"?#(N/A|[A-Z/0]+[!?])', lines[index]):
            text = lines[index].replace('"', "")
            cells = text.split(None if separator == " " else separator)
            index += 1
        else:
            comment = None
            try:
                cells = next(reader)
            except csv.Error as error:
                raise ConfigError(f"{path}:{start}: {error}.", "Close the quote.") from error
            if index == len(lines) > start and cells[-1].endswith("\n"):
                raise ConfigError(f"{path}:{start}: a quote is never closed.", "Close the quote.")
        cells = [cell.strip() for cell in cells]
        line = lines[index - 1]
        if not comment and "#" in line and "#" in re.sub(r'"[^"]*"', "", line):
            cells = _before_comment(cells, separator)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield _Row(start, cells, comment is not None)


def _before_comment(cells: list[str], separator: str) -> list[str]:
    """A comment may follow a number, and runs to the end of the row, separators and all."""
    for i, cell in enumerate(cells):
        head, *rest = re.split(r"\s+#", cell, maxsplit=1)
        if rest and is_number(head):
            return [*cells[:i], head]
        if (
            i
            and cell.startswith("#" if separator == " " and not _MISSING.fullmatch(cell) else "# ")
            and is_number(cells[i - 1])
        ):
            return cells[:i]
    return cells


def _samples(path: Path, lines: list[str]) -> Iterator[tuple[str, list[_Row]]]:
    """The first rows, as each separator would split them."""
    for separator in _SEPARATORS:
        rows: list[_Row] = []
        with suppress(ConfigError):  # It is raised again if this separator is chosen.
            rows.extend(itertools.islice(_rows(path, lines, separator), _SAMPLE))
        yield separator, rows


def _named_layout(path: Path, lines: list[str], columns: Sequence[str]) -> _Layout | None:
    """The layout whose header has most of `columns`. It may be a comment, as NumPy writes it."""
    wanted = set(map(fold, columns))
    best, best_rank = None, (0, False, False, 0)
    for separator, rows in _samples(path, lines):
        numeric = [row for row in rows if all(map(is_number, row.cells))]
        widths = {len(row.cells): row.line for row in reversed(numeric)}
        later = {row.line for row in numeric}.difference(widths.values())
        for row, below in itertools.zip_longest(rows, rows[1:]):
            if row.line in later:  # Names may be numbers, but only in the first such row.
                continue
            names = list(row.cells)
            if row.is_comment and fold(names[0]) not in wanted:
                names[0] = _COMMENT.sub("", names[0], count=1).strip()
                names = names[1:] if separator == " " and not names[0] else names
            found = len(wanted.intersection(map(fold, names)))
            heads = below is not None and any(map(is_number, below.cells))
            rank = (found, not row.is_comment, heads, len(names))
            if found and rank > best_rank:
                best, best_rank = _Layout(separator, names, row.line + 1), rank
    return best


def _guessed_layout(path: Path, lines: list[str]) -> _Layout:
    """The layout under which the most rows are numbers, below a header if there is one."""
    best, best_rank = None, (0, 0, False, 0)
    for separator, sample in _samples(path, lines):
        rows = [row for row in sample if not row.is_comment]
        data = [row for row in rows if _is_data(row)]
        if not any(is_number(cell) for row in data for cell in row.cells):
            continue
        [(width, _)] = Counter(len(row.cells) for row in reversed(data)).most_common(1)
        clean = [row for row in data if all(map(is_number, filter(None, row.cells)))]
        # Of the rows of text above the numbers, the fullest is the header, and not a title.
        top = (clean or data)[0].line
        text = [row for row in rows if row.line < top and not _is_data(row)]
        wide = [row for row in text if len(row.cells) >= width]
        header = sorted(wide, key=lambda row: sum(map(bool, row.cells)))[-1:]
        names = header[0].cells if header else [str(i + 1) for i in range(width)]
        start = header[0].line + 1 if header else data[0].line
        if (rank := (len(clean), len(data), bool(header), width)) > best_rank:
            best, best_rank = _Layout(separator, names, start, bool(header)), rank
    if best is None:
        raise ConfigError(f"{path}: there is no table of numbers in it.", "Check the file.")
    return best


def _is_data(row: _Row) -> bool:
    return any(map(is_number, row.cells)) or all(map(_MISSING.fullmatch, row.cells))
