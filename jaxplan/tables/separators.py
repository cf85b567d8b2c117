"""Telling a table's separator from its rows."""

import re
from collections.abc import Sequence

from jaxplan.tables.cells import is_number
from jaxplan.tables.rows import Row, Source, split

_SEPARATORS = "\t;|, "
"""Of two that split the rows equally well, the earlier is less likely to be inside a cell."""
_SAMPLE = 150
_NUMBERS_RUN_TOGETHER = re.compile(r"[-+\d.,eE]+([\s;|]+[-+\d.,eE]+)+")


def ranked_separators(source: Source, start: int = 1) -> list[str]:
    """The separators, with the one that makes most numbers of the lines from `start` first."""
    lines = range(start, len(source.lines) + 1)
    if len(lines) > 2 * _SAMPLE:
        sample = [*lines[:: len(lines) // _SAMPLE], *lines[-_SAMPLE // 3 :]]
    else:
        sample = list(lines)
    texts = [source.lines[line - 1] for line in sample if line not in source.skipped]
    found = [mark for mark in _SEPARATORS if mark == " " or any(mark in text for text in texts)]
    found.sort(key=lambda mark: _score([split(text, mark) for text in texts], mark), reverse=True)
    return found + [mark for mark in _SEPARATORS if mark not in found]


def _score(rows: Sequence[Row], separator: str) -> tuple[int, bool, int]:
    rows = [row for row in rows if row.has_number and not _is_crammed(row, separator)]
    clean = clean_rows(rows)
    judged = clean or rows
    splits = sum(len(row.cells) - row.cells.count("") > 1 for row in judged)
    # Without a space inside, a number between empty cells is in a column, and is not indented.
    has_gaps = all(row.size > 1 and " " not in "".join(row.cells) for row in judged)
    is_used = separator == " " or (len(judged) > 0 and (2 * splits >= len(judged) or has_gaps))
    is_used |= splits > 0 and any(row.size > 1 and not row.text[0].isspace() for row in judged)
    return len(clean), is_used, len(judged)


def _is_crammed(row: Row, separator: str) -> bool:
    """Whether a cell holds several numbers. Between commas, `5 200` is part of `1,5 200,5`."""
    return any(
        _NUMBERS_RUN_TOGETHER.fullmatch(cell)
        and (not is_number(cell) or (separator == "," and " " in cell and '"' not in row.text))
        for cell in row.cells
    )


def clean_rows(rows: Sequence[Row]) -> list[Row]:
    """Those of `rows` that hold only numbers, unless that is one line above rows with labels."""
    clean = [row for row in rows if row.is_clean]
    if len(clean) == 1 and sum(row.line > clean[0].line for row in rows) > 1:
        return []
    return clean
