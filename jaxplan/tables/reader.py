"""A text table as a matrix."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxplan.core.errors import ConfigError
from jaxplan.tables.body import TableBody
from jaxplan.tables.cells import is_missing, is_number, is_value, number
from jaxplan.tables.columns import find_columns, label
from jaxplan.tables.layout import Layout, find_layout
from jaxplan.tables.names import counts_rows, is_quoted_name
from jaxplan.tables.options import TableOptions
from jaxplan.tables.rows import Row, TableSource


def read_matrix(path: Path, text: str, options: TableOptions) -> tuple[np.ndarray, list[str]]:
    """The chosen columns of `text` in float64, and what a message calls each."""
    lines = text.removesuffix("\n").split("\n")
    source = TableSource(path, lines, options.skipped(len(lines)))
    layout = find_layout(source, options)
    body = TableBody(source, layout, keeps_gaps=options.missing is not None)
    rows = body.data()
    if not rows:
        raise ConfigError(f"{path}: the table has no rows.", "Put numbers below the header.")
    numeric = body.numeric
    if _tabs_only_align(layout, rows) and not options.separator:
        layout = layout._replace(names=list(filter(None, layout.names)))
        rows = [row._replace(cells=list(filter(None, row.cells))) for row in rows]
        rows, numeric = [row._replace(size=len(row.cells)) for row in rows], []
    if layout.header is None:
        layout = layout._replace(names=[""] * _width(layout, rows))
    positions = _positions(source, layout, rows, options)
    needed = 0 if options.missing else max(numeric, default=-1) + 1
    _check_sizes(source, layout, rows, needed)
    matrix = _numbers(source, layout, rows, positions, numeric, options)
    return matrix, [label(layout.names, i) for i in positions]


def _tabs_only_align(layout: Layout, rows: Sequence[Row]) -> bool:
    """Whether lines differ in their runs of tabs, but all have a cell for each name."""
    if layout.separator != "\t":
        return False
    names = layout.names if layout.header else []
    sizes = {row.size for row in rows} | ({len(names)} if names else set())
    if len(sizes) == 1:
        return False
    counts = {len(row.cells) - row.cells.count("") for row in rows}
    places = {tuple(map(bool, row.cells)) for row in rows}
    if names:
        counts.add(len(names) - names.count(""))
        places.add(tuple(map(bool, names[: max(i + 1 for i, n in enumerate(names) if n or not i)])))
    return len(counts) == 1 < len(places)


def _width(layout: Layout, rows: Sequence[Row]) -> int:
    """How many columns a table without a header has. A separator may end each line."""
    used = max(len(row.cells) for row in rows)
    return min(used, len(layout.names)) if layout.names else used


def _positions(
    source: TableSource, layout: Layout, rows: Sequence[Row], options: TableOptions
) -> list[int]:
    """The chosen columns, or else all but those that are empty or that name the rows."""
    names, line = layout.names, layout.header.line if layout.header else rows[0].line
    if options.columns:
        if layout.header is None:
            if missing := [name for name in options.names if not name.isdecimal()]:
                raise source.error(
                    line,
                    f"there is no column {missing[0]!r}: no line above this names the columns",
                    "Choose by position, as in columns: [1, 2], or add header: and its line.",
                )
            names = [str(i + 1) for i in range(len(names))]
        return find_columns(names, options.columns, f"{source.path}:{line}")
    positions: list[int] = []
    for index, name in enumerate(names):
        if not name:
            cells = [row.cell(index) for row in rows]
            if not any(cells) and (any(names) or not positions):
                continue
            if any(names):
                if index == 0 and _names_rows(cells, rows):
                    continue
                row = next(row for row in rows if row.cell(index))
                raise source.error(
                    row.line,
                    f"row {row.line} holds {row.cell(index)[:40]!r} in column {index + 1}, which "
                    f"has no name in line {line}",
                    "Choose the columns beside file:, by name or by position, as in columns: "
                    f"{list(range(1, len(names) + 1))}.",
                )
        positions.append(index)
    return positions


def _names_rows(cells: Sequence[str], rows: Sequence[Row]) -> bool:
    """Whether a first column with no name is the row names of R, or the index of pandas."""
    return counts_rows(cells) or not any(map(is_value, cells)) or all(map(is_quoted_name, rows))


def _check_sizes(source: TableSource, layout: Layout, rows: Sequence[Row], needed: int) -> None:
    """Refuse a row whose cells may be under the wrong names. It needs at least `needed` cells."""
    width = len(layout.names)
    named = len(layout.header.cells) if layout.header and layout.names[-1:] == [""] else width
    needed = width if layout.separator == " " else needed
    for row in rows:
        if row.has_open_quote:
            fix = f"Close the quote, or add skip_rows: [{row.line}] beside file:."
            raise source.error(row.line, f"a quote is never closed in {row.text[:60]!r}", fix)
        is_long = row.size > width and len(row.cells) > named
        if not is_long and (row.size >= needed or not row.cells):
            continue
        size = len(row.cells) if is_long else row.size
        fix = f"Correct the row, or add skip_rows: [{row.line}] beside file: to skip it."
        if row is rows[0] and layout.header:
            fix += f" If line {layout.header.line} does not name each column, add header: false."
        elif not row.has_number:
            fix += f" If it names the columns, add header: {row.line}."
        elif not is_long and layout.separator != " ":
            fix += " If its last cells are missing, add missing: nan."
        raise source.error(
            row.line,
            f"row {row.line} has {size} cell{'s' * (size != 1)}, {row.text.strip()[:60]!r}, but "
            f"the table has {named} column{'s' * (named != 1)}",
            fix + " If rows are split wrongly, add separator: and decimal:.",
        )


def _numbers(
    source: TableSource,
    layout: Layout,
    rows: Sequence[Row],
    positions: Sequence[int],
    numeric: Sequence[int],
    options: TableOptions,
) -> np.ndarray:
    """The chosen cells as a matrix, once the decimal mark is known. Other text is refused."""
    cells = [row.cell(i) for row in rows for i in positions]

    def refuse(index: int, problem: str, fix: str) -> ConfigError:
        row, column = divmod(index, len(positions))
        line, name = rows[row].line, label(layout.names, positions[column])
        return source.error(line, f"row {line}, {name} {problem}", fix)

    say_mark = "Add decimal: '.' or decimal: ',' beside file: to say which mark it uses."
    mark: str | None = options.decimal or next(_marks(cells), None)
    if mark is None:
        others = (row.cell(i) for row in rows for i in numeric if i not in positions)
        mark = next(_marks(others), None)
    if mark is None:
        mark = "," if layout.separator == ";" else "."
        # Such a cell is a fraction to one reader, and thousands to another.
        doubtful = "." if mark == "," else ","
        for index, cell in enumerate(cells):
            if doubtful in cell and is_number(cell):
                raise refuse(index, f"holds {cell!r}, which is ambiguous", say_mark)

    values = [number(cell, mark) for cell in cells]
    for index, value in enumerate(values):
        cell = cells[index]
        if value is not None:
            if math.isinf(value) and "inf" not in cell.lower():
                raise refuse(index, f"holds {cell!r}, which is beyond float64", "Scale the column.")
        elif options.missing and is_missing(cell):
            values[index] = math.nan
        elif is_number(cell):
            problem = f"holds {cell!r}, but the table's decimal mark is {mark!r}"
            raise refuse(index, problem, f"Correct the cell. {say_mark}")
        else:
            problem = f"holds {cell[:40]!r}, which is not a number" if cell else "is empty"
            row, column = divmod(index, len(positions))
            raise refuse(index, problem, _remedy(rows[row], cell, positions[column] in numeric))
    return np.array(values, np.float64).reshape(len(rows), len(positions))


def _remedy(row: Row, cell: str, column_has_numbers: bool) -> str:
    """The keys that would settle a cell that is not a number."""
    skip = f"skip_rows: [{row.line}] to skip the row"
    if is_missing(cell):
        fix = f"Add missing: nan beside file: to read it as NaN, or {skip}."
    elif not row.has_number:
        fix = f"Add header: {row.line} beside file: if it names the columns, or {skip}."
    else:
        fix = f"Correct the cell, or add {skip}."
    return fix if column_has_numbers else f"{fix} Or choose other columns with columns: [...]."


def _marks(cells: Iterable[str]) -> Iterator[str]:
    """The decimal mark of each cell that can be read with only one."""
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark in ".," if number(cell, mark) is not None]
            if len(marks) == 1:
                yield marks[0]
