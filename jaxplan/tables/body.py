"""Choosing the rows of data below a header. What looks like data is never skipped."""

import re
from collections.abc import Iterator, Sequence

from jaxplan.core.errors import ConfigError
from jaxplan.tables.cells import (
    is_failed_reading,
    is_missing,
    is_number,
    is_timestamp,
    is_unit,
    is_value,
    looks_numeric,
)
from jaxplan.tables.layout import Layout
from jaxplan.tables.names import are_numbered_names, splittings
from jaxplan.tables.rows import COMMENT, Row, TableSource, with_numbers

_TOTAL = re.compile(r"((grand |sub)?totals?|summe|gesamt):?", re.IGNORECASE)
_STATISTIC = re.compile(
    r"(sum|mean|median|average|avg|min|max|count|n|sd|std|st\.? ?dev|mittelwert)\w{0,4}[.:]?",
    re.IGNORECASE,
)


class TableBody:
    """The rows below a header: first units and markers, then the data, then a footer."""

    def __init__(self, source: TableSource, layout: Layout, keeps_gaps: bool) -> None:
        self._source, self._layout, self._keeps_gaps = source, layout, keeps_gaps
        self._rows = list(source.rows(layout.separator, layout.start))
        if not with_numbers(self._rows, 1):  # Every label starts with `#`.
            self._rows = [
                row._replace(is_comment=False) if row.may_be_label else row for row in self._rows
            ]
        self._sample = with_numbers(self._rows, 200)
        self.numeric = [i for i in range(len(layout.names)) if self._holds_numbers(i)]
        """The columns that hold more numbers than text."""
        used = max((len(row.cells) for row in self._sample), default=0)
        named = max((i + 1 for i, name in enumerate(layout.names) if name), default=0)
        self._width = named or min(used, len(layout.names))
        self._has_labels = 0 not in self.numeric and any(row.cells[0] for row in self._sample)

    def _holds_numbers(self, column: int) -> bool:
        cells = [row.cell(column) for row in self._sample]
        numbers = sum(map(is_number, cells))
        return numbers > 0 and numbers >= sum(not is_value(cell) for cell in cells)

    def data(self) -> list[Row]:
        """The rows that must be numbers. Text that cannot be told from a row is among them."""
        rows = [self._uncommented(row) for row in self._rows]
        sure = [i for i, row in enumerate(rows) if self._is_surely_data(row)]
        first, end = (sure[0], sure[-1] + 1) if sure else (len(rows), len(rows))
        head = list(self._head(rows[:first]))
        skipped = {tuple(row.cells) for row in rows[:first] if row not in head}
        middle = self._middle(rows[first:end], {rows[i].line for i in sure}, skipped)
        data = [*head, *middle, *self._footer(rows[end:], skipped)]
        self._check_totals(data)
        return data

    def _is_surely_data(self, row: Row) -> bool:
        """Whether the row is data beyond doubt."""
        if row.is_comment or not row.cells:
            return False
        if 0 in self.numeric and is_number(row.cells[0]):
            return True
        if all(map(is_value, row.cells)):
            return not row.is_rule
        if 0 in self.numeric:
            return False
        return any(is_number(row.cell(i)) for i in self.numeric) and not row.is_marker

    def _uncommented(self, row: Row) -> Row:
        """A row whose first cell only happens to start as a comment does, such as `#1`."""
        if not row.is_comment or not len(row.cells) <= self._width <= row.size or row.is_section:
            return row
        first, rest = row.cells[0], COMMENT.sub("", row.cells[0], count=1)
        others = [row.cell(i) for i in self.numeric if i]
        if not all(is_value(cell) or is_failed_reading(cell) for cell in others):
            return row
        is_quoted = row.text.lstrip().startswith(f'"{first}"') and any(map(is_number, others))
        if is_quoted or (is_failed_reading(first) and (any(others) or self._width == 1)):
            return row._replace(is_comment=False)
        if not row.may_be_label or not (any(others) or self._width == 1):
            return row
        # Among numbers it is a row that was commented out, or else a remark, unless it is a code.
        is_remark = self._layout.separator == " " and not re.fullmatch(r"[A-Z_]+", rest)
        if 0 in self.numeric and (is_value(rest) or is_remark):
            return row
        if re.fullmatch(r"#\d+", first) and not any(is_number(r.cells[0]) for r in self._sample):
            return row._replace(is_comment=False)
        raise self._source.error(
            row.line,
            f"row {row.line} starts with {first!r}, so it may be a comment or may be data",
            f"Add skip_rows: [{row.line}] beside file: to skip it. To keep it, quote that cell.",
        )

    def _head(self, rows: Sequence[Row]) -> Iterator[Row]:
        """Between the header and the first number, all but units, rules and markers."""
        units = max((row.line for row in rows if self._gives_units(row)), default=0)
        for index, row in enumerate(rows):
            if not row.cells:
                follows = index == 0 and self._layout.is_certain and len(rows) == 1
                if (row.size or (follows and not self._is_spaced())) and self._is_gap(row):
                    yield row
            elif row.is_comment or row.is_marker or self._is_header(row):
                continue
            elif row.is_rule:
                if "*" in row.text and len(row.cells) == self._width:  # Fortran's overflow
                    yield row
            elif self._may_be_data(row) or (row.line > units and self._fills_a_row(row)):
                yield row

    def _gives_units(self, row: Row) -> bool:
        return not row.is_comment and any(map(is_unit, row.cells)) and not self._may_be_data(row)

    def _may_be_data(self, row: Row) -> bool:
        if row.is_setting and not row.looks_like_data(self._width, self._layout.separator):
            return False
        if any(looks_numeric(cell) or is_timestamp(cell) for cell in row.cells):
            # `1` is the unit of a ratio.
            units = sum(map(is_unit, row.cells))
            others = [cell for cell in row.cells if looks_numeric(cell) or is_timestamp(cell)]
            return not units or any(cell not in ("1", "[1]", "(1)") for cell in others)
        cells = [row.cell(i) for i in self.numeric]
        is_lost = all(is_missing(cell) or is_failed_reading(cell) for cell in cells)
        return is_lost and (row.size >= self._width or not self._has_labels)

    def _fills_a_row(self, row: Row) -> bool:
        return len(row.cells) == self._width and not row.is_setting

    def _is_header(self, row: Row) -> bool:
        header = self._layout.header
        if header is None or row.cells not in (header.cells, self._layout.names):
            return False
        others = [other for other in self._sample if other.cells != row.cells]
        return not row.is_clean or are_numbered_names(row, others)

    def _is_spaced(self) -> bool:
        """Whether a blank line follows every row, so that none of them is a gap."""
        lines = [row.line for row in self._sample]
        return len(lines) > 2 and lines == list(range(lines[0], lines[-1] + 1, 2))

    def _is_gap(self, row: Row) -> bool:
        """Whether an empty row is one of missing values. In a single column, a blank line is."""
        return self._width == 1 or (self._keeps_gaps and row.size >= self._width)

    def _middle(
        self, rows: Sequence[Row], sure: set[int], skipped: set[tuple[str, ...]]
    ) -> Iterator[Row]:
        """Among the data, all but comments, banners and the headers of joined files."""
        spaced = self._is_spaced()
        for index, row in enumerate(rows):
            if self._is_header(row):
                continue
            if row.line in sure:
                yield row
            elif row.is_comment:
                self._check_order(row)
            elif not row.cells:
                is_spacing = not row.size and spaced and rows[index - 1].cells
                if self._is_gap(row) and not is_spacing:
                    yield row
            elif row.is_rule or row.is_marker:
                # `---` may stand for a value, and a new section may be another table.
                may_be_values = row.is_rule and len(row.cells) == self._width
                if row.is_section or may_be_values or self._width == 1:
                    yield row
            elif tuple(row.cells) not in skipped:
                yield row

    def _check_order(self, comment: Row) -> None:
        """Joined files may have their headers in comments, and their columns in other orders."""
        names = self._layout.names
        for other in splittings(comment, self._layout.separator) if all(names) else ():
            if other != names and sorted(other) == sorted(names):
                raise self._not_data(comment, "names the columns in another order")

    def _footer(self, rows: Sequence[Row], skipped: set[tuple[str, ...]]) -> Iterator[Row]:
        """Below the last number, what looks like a row. Settings may follow a line like `[End]`."""
        separator, is_apart, is_closed = self._layout.separator, False, False
        for row in rows:
            is_closed |= row.is_section
            if is_closed:
                if len(row.cells) == self._width and looks_numeric(row.cells[0]):
                    yield row
            elif not row.cells:
                is_apart = True
                if row.size and (self._width == 1 or self._keeps_gaps) and '"' in row.text:
                    yield row
            elif row.is_comment or row.is_marker or self._is_header(row):
                continue
            elif row.is_rule:
                is_value_row = all(map(is_missing, row.cells)) or "*" in row.text
                is_short = separator != " " or max(map(len, row.cells)) <= 3 or "*" in row.text
                is_new = tuple(row.cells) not in skipped
                if len(row.cells) == self._width and is_value_row and is_short and is_new:
                    yield row
                is_apart = True
            elif row.looks_like_data(self._width, separator) or self._fills_a_row(row):
                if is_apart and not is_value(row.cells[0]) and not self._has_labels:
                    raise self._not_data(row, "is set apart from the table, but looks like a row")
                yield row
            elif row.is_setting or is_apart:
                continue
            elif self._has_labels or any(map(is_failed_reading, row.cells)):
                yield row  # It may be a row that was cut short.

    def _check_totals(self, data: Sequence[Row]) -> None:
        """A sum has numbers in the chosen columns, so nothing else would stop it becoming a row."""
        for row in data[1:]:
            first = row.cell(0)
            if first[:1].isalpha() and (
                _TOTAL.fullmatch(first) if self._has_labels else self._is_summary(first)
            ):
                if self._has_labels and sum(other.cell(0) == first for other in data) > 1:
                    return
                raise self._not_data(row, "seems to sum up the others")

    @staticmethod
    def _is_summary(cell: str) -> bool:
        return bool(_TOTAL.fullmatch(cell) or _STATISTIC.fullmatch(cell)) and not is_value(cell)

    def _not_data(self, row: Row, problem: str) -> ConfigError:
        return self._source.error(
            row.line,
            f"row {row.line}, {row.text.strip()[:60]!r}, {problem}",
            f"Add skip_rows: [{row.line}] beside file: to skip it, or skip_rows: [{row.line}-] to "
            "skip the rest of the file.",
        )
