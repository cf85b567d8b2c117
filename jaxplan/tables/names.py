"""Splitting a header line into the names of the columns below it."""

import itertools
import re
from collections.abc import Iterator, Sequence

from jaxplan.tables.cells import is_number, is_value, number
from jaxplan.tables.rows import COMMENT, Row, split, usual_width

_LABEL = re.compile(r"^[\w ]+[:=]\s*")
"""What introduces the names in `Data:  t  y`, or in `VARIABLES = "t" "y"`."""
_NAME_AND_UNIT = re.compile(r"\S+(?:\s+(?:\([^()]*\)|\[[^][]*\])(?!\S))?")


def splittings(header: Row, separator: str) -> Iterator[list[str]]:
    """The ways to read a line as names, with the plainest first."""
    text = header.text
    if header.is_comment:
        text = COMMENT.sub('"' if text.lstrip().startswith('"#') else "", text, count=1).lstrip(" ")
    texts = [text, header.text, re.sub(r"\s+#\s.*", "", text), _LABEL.sub("", text.lstrip())]
    for text in dict.fromkeys(texts):
        yield _padded(split(text, separator))
        # NumPy's savetxt writes any header as a comment, whatever separates the numbers.
        if separator == " " or header.is_comment:
            yield re.split(r"\s*\t\s*|\s{2,}", text.strip())
            yield _NAME_AND_UNIT.findall(text)
            yield from (split(text, mark).cells for mark in ",;" if mark in text)


def _padded(row: Row) -> list[str]:
    return row.cells + [""] * (row.size - len(row.cells))


def fitting_names(header: Row, separator: str, data: Sequence[Row]) -> Iterator[list[str]]:
    """The ways to read a line that give a name, perhaps an empty one, to each column of `data`."""
    if not data:
        return
    width = usual_width(data)
    size = width if separator == " " else max(row.size for row in data)
    ways = list(splittings(header, separator))
    for names in ways:
        named = max((i + 1 for i, name in enumerate(names) if name), default=0)
        if 0 < named <= size and width <= len(names):
            yield names
    for names in ways:
        if len(names) == width - 1 > 0 and _has_row_names(header, separator, data):
            yield ["", *names]


def _has_row_names(header: Row, separator: str, data: Sequence[Row]) -> bool:
    """Whether rows start with a name that has no place in the header, as R and pandas write them.

    One cell more than the header could also come of a decimal comma, so that alone is no proof.
    """
    first = [row.cells[0] for row in data]
    if len(set(first)) < len(first) or header.is_comment:
        return False
    if all(is_quoted_name(row) for row in data) and header.text.startswith('"'):
        return True
    if separator != "," and not any(map(is_value, first)):
        return not header.is_setting
    indent = len(header.text) - len(header.text.lstrip(" "))
    ends = (row.text.find(row.cells[0]) + len(row.cells[0]) for row in data)
    is_flush = all(not row.text[0].isspace() and len(row.text) == len(header.text) for row in data)
    return separator == " " and is_flush and indent > max(ends)


def is_quoted_name(row: Row) -> bool:
    """Whether the first cell is in quotes although other numbers are not, so that it is text."""
    unquoted = re.split(r"[\s,;|]+", re.sub(r'"[^"]*"', "", row.text))
    return row.text.startswith('"') and any(cell and is_value(cell) for cell in unquoted)


def counts_rows(cells: Sequence[str]) -> bool:
    """Whether a column counts from 0 or from 1. In joined files it starts again."""
    if not cells or cells[0] not in ("0", "1") or not all(map(str.isdecimal, cells)):
        return False
    values = list(map(int, cells))
    steps = [b - a for a, b in itertools.pairwise(values) if b != values[0]]
    return set(steps) == {1} or len(values) == 1


def are_numbered_names(row: Row, data: Sequence[Row]) -> bool:
    """Whether a row of numbers stands apart from `data` as years or wavelengths in a header do."""
    columns = [
        (cell, [other.cell(i) for other in data if is_number(other.cell(i))])
        for i, cell in enumerate(row.cells)
        if cell
    ]
    if not all(cell.isdecimal() and below for cell, below in columns):
        return False
    names = [int(cell) for cell, _ in columns]
    if names not in (sorted(set(names)), sorted(set(names), reverse=True)):
        return False
    has_fractions = [[not cell.lstrip("-").isdecimal() for cell in below] for _, below in columns]
    if len(names) == 1:  # pandas names a series 0, and would write a float as 0.0.
        return names == [0] and len(data) > 1 and all(has_fractions[0])
    if names == list(range(names[0], names[0] + len(names))) and all(map(any, has_fractions)):
        return True
    return len(data) > 1 and all(_is_far(int(cell), below) for cell, below in columns)


def _is_far(value: int, cells: Sequence[str]) -> bool:
    values = [number(cell, ".") or number(cell, ",") or 0.0 for cell in cells]
    return value > max(values) + 5 * (max(values) - min(values))
