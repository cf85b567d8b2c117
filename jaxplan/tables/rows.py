"""Lines as rows of cells: which separator splits them, and what a row is by the look of it."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxplan.core.errors import ConfigError
from jaxplan.tables.cells import is_failed_reading, is_missing, is_number, is_value, looks_numeric

COMMENT = re.compile(r'\s*"?(#|//|%|```)+')
_GLUED = re.compile(r'\s*"?(#|%|//)\w')
_RULE = re.compile(r'(?=.*[-=_~*─━═]{3})[-=_~*─━═┼+|:,;"\s]+')
_SECTION = re.compile(
    r"\[[^][]*\]|</?[A-Za-z][^<>]*>|\W*(eof|(begin|start|end)([ _][a-z_ ]+|data|block)?)\W*",
    re.IGNORECASE,
)
_BANNER = re.compile(r"[-=*<>~_+]{2,}\s*[^\W\d].*")
_SETTING = re.compile(r"""["\s]*([!@]|[^\W\d][^,;\t|"]*?(=|:(?!\d\d)))""")
_MAX_LINES_IN_CELL = 100
SEPARATORS = "\t;|, "
"""Of two that split the rows equally well, the earlier is less likely to be inside a cell."""
_SAMPLE = 150
"""About this many lines of a long file are enough to rank the separators."""
_NUMBERS_RUN_TOGETHER = re.compile(r"[-+\d.,eE]+([\s;|]+[-+\d.,eE]+)+")


class Row(NamedTuple):
    """One line of a file, split into cells. A quoted cell may bring in the lines after it."""

    line: int
    """The number of its first line, from 1."""
    text: str
    cells: list[str]
    """Its cells, without the empty ones at the end."""
    size: int
    """The number of cells, with the empty ones at the end. A blank line has none."""
    is_comment: bool = False
    has_open_quote: bool = False

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""

    @property
    def has_number(self) -> bool:
        return not self.is_comment and any(map(is_number, self.cells))

    @property
    def is_clean(self) -> bool:
        """Whether it holds numbers, and nothing else but gaps."""
        return self.has_number and all(map(is_value, self.cells))

    @property
    def shape(self) -> tuple[bool, ...]:
        """For each cell, whether it is a number or a gap, and not text."""
        return tuple(map(is_value, self.cells))

    @property
    def may_be_label(self) -> bool:
        """Whether it starts as a comment does, but with no space after the sign, as `#7` does."""
        return self.is_comment and _GLUED.match(self.text) is not None

    @property
    def is_rule(self) -> bool:
        return _RULE.fullmatch(self.text) is not None

    @property
    def is_section(self) -> bool:
        """Whether it opens or closes a part of the file, as `[Data]` and `>>>End Data<<<` do."""
        return self._is_whole(_SECTION)

    @property
    def is_marker(self) -> bool:
        """Whether it is a section's line, or a banner such as `--- paused ---`."""
        return self.is_section or self._is_whole(_BANNER)

    @property
    def is_setting(self) -> bool:
        """Whether it starts as `Gain: 5` and `gain = 5` do."""
        return _SETTING.match(self.text) is not None

    def _is_whole(self, pattern: re.Pattern[str]) -> bool:
        text = self.text.strip(' \t,;|"')
        return (
            pattern.fullmatch(text) is not None
            and (len(self.cells) == 1 or not re.search(r"[\t,;|]", text))
            and 2 * sum(map(is_number, self.cells)) < len(self.cells)
            and not any(map(is_failed_reading, re.findall(r"\w+", text)))
        )

    def looks_like_data(self, width: int, separator: str) -> bool:
        """Whether this could be a row, perhaps a damaged one, of a table with `width` columns."""
        filled = [cell for cell in self.cells if cell]
        numeric = sum(map(looks_numeric, filled))
        lost = sum(
            is_missing(cell) or is_failed_reading(cell)
            for cell in filled
            if not looks_numeric(cell)
        )
        if numeric + lost == len(filled) or self._has_loose_sign(width):
            return True
        if not numeric or self.is_marker:
            return False
        if self.is_setting:
            return numeric >= max(width, 2) and numeric == len(filled) - 1
        share = (numeric + lost) / len(filled)
        if looks_numeric(self.cells[0]):
            return share >= 0.5 or len(self.cells) == width or all(self.shape[:width])
        if len(self.cells) == width:  # A sentence may have as many words by chance.
            return share >= 0.5 or separator != " "
        return share > 0.5

    def _has_loose_sign(self, width: int) -> bool:
        """Whether this is a row of numbers with a sign that stands apart, as in `< 0.5`."""
        joined = re.sub(r"(?<!\S)([^\w\s])\s+", r"\1", self.text).split()
        return len(joined) == width < len(self.cells) and all(map(looks_numeric, joined))


class TableSource(NamedTuple):
    """A file's lines, less those that `skip_rows` leaves out."""

    path: Path
    lines: list[str]
    skipped: set[int]

    def error(self, line: int, problem: str, fix: str) -> ConfigError:
        return ConfigError(f"{self.path}:{line}: {problem}.", fix)

    def rows(self, separator: str, start: int = 1) -> Iterator[Row]:
        """The rows from line `start` on. A quoted cell may run over several lines."""
        line = start
        while line <= len(self.lines):
            if line in self.skipped:
                line += 1
                continue
            row = self.row(separator, line)
            yield row
            line += 1 + row.text.count("\n")

    def row(self, separator: str, line: int) -> Row:
        row = split(self.lines[line - 1], separator, line)
        if not row.has_open_quote:
            return row
        text = row.text
        for more in self.lines[line : line + _MAX_LINES_IN_CELL]:
            text += "\n" + more
            if '"' in more and not (whole := split(text, separator, line)).has_open_quote:
                return row if _swallows_rows(whole, separator) else whole
        return row


def _swallows_rows(row: Row, separator: str) -> bool:
    """Whether two stray quotes, such as ditto marks, have made one cell of several rows."""
    first, *rest = (split(text.replace('"', ""), separator) for text in row.text.split("\n"))
    return any(
        later.is_clean if not first.has_number else later.has_number and later.size == first.size
        for later in rest
        if later.size > 1
    )


def split(text: str, separator: str, line: int = 0) -> Row:
    """One row. The separator `" "` stands for any run of spaces and tabs."""
    comment = COMMENT.match(text) is not None
    cells, is_open = _cells(text, separator)
    if comment and is_missing(cells[0]):  # `#N/A`
        comment = False
    if not comment and "#" in text and "#" in re.sub(r'"[^"]*"', "", text):
        kept = _before_comment(cells, separator)
        cells, is_open = kept, is_open and kept is cells
    size = len(cells)
    while cells and not cells[-1]:
        cells.pop()
    return Row(line, text, cells, size, comment, is_open and not comment)


def _cells(text: str, separator: str) -> tuple[list[str], bool]:
    """The cells of a line, and whether a quote is still open at its end."""
    if separator == " ":
        text = text.replace("\t", " ").strip()
    if not text.strip(" "):
        return [], False
    if '"' not in text or len(text) >= csv.field_size_limit():
        cells = text.split(separator)
        return [cell.strip() for cell in cells if cell or separator != " "], False
    cells = next(csv.reader([text + "\n"], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells], cells[-1].endswith("\n")


def _before_comment(cells: list[str], separator: str) -> list[str]:
    """A comment may follow a number, and runs to the end of the row, separators and all."""
    for i, cell in enumerate(cells):
        head, *rest = re.split(r"\s+#", cell, maxsplit=1)
        if rest and is_number(head):
            return [*cells[:i], head]
        starts = "#" if separator == " " and not is_missing(cell) else "# "
        if i and cell.startswith(starts) and is_number(cells[i - 1]):
            return cells[:i]
    return cells


def with_numbers(rows: Iterator[Row] | Sequence[Row], count: int = 50) -> list[Row]:
    """The first rows that hold a number."""
    return list(itertools.islice((row for row in rows if row.has_number), count))


def usual_width(rows: Sequence[Row]) -> int:
    """The most common number of cells. Of two as common, it is that of the later rows."""
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0] if rows else 0


def ranked_separators(source: TableSource, start: int = 1) -> list[str]:
    """The separators, with the one that makes most numbers of the lines from `start` first."""
    lines = range(start, len(source.lines) + 1)
    if len(lines) > 2 * _SAMPLE:
        sample = [*lines[:: len(lines) // _SAMPLE], *lines[-_SAMPLE // 3 :]]
    else:
        sample = list(lines)
    texts = [source.lines[line - 1] for line in sample if line not in source.skipped]
    present = [mark for mark in SEPARATORS if mark == " " or any(mark in text for text in texts)]
    present.sort(key=lambda mark: _score([split(text, mark) for text in texts], mark), reverse=True)
    return present + [mark for mark in SEPARATORS if mark not in present]


def _score(rows: Sequence[Row], separator: str) -> tuple[int, bool, int]:
    """How well `separator` splits `rows`. More rows of numbers alone count first."""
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
