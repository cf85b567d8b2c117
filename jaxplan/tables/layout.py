"""Finding where a table starts: its separator, its header and what comes before them."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jaxplan.core.errors import ConfigError
from jaxplan.tables.cells import (
    is_failed_reading,
    is_number,
    is_timestamp,
    is_unit,
    is_value,
    looks_numeric,
)
from jaxplan.tables.columns import fold, matches
from jaxplan.tables.names import are_numbered_names, counts_rows, fitting_names, splittings
from jaxplan.tables.options import TableOptions
from jaxplan.tables.rows import (
    SEPARATORS,
    Row,
    TableSource,
    clean_rows,
    ranked_separators,
    split,
    usual_width,
    with_numbers,
)

_TOP = 2000
"""Names are looked for in this many lines, and the usual row among as many that hold numbers."""
_MAX_HEADERS = 20
"""How many lines with the wanted names are compared. Joined files have one each."""


class Layout(NamedTuple):
    """Where a text table starts, and how its lines split into named columns."""

    separator: str
    names: list[str]
    """One for each column. It is empty where the column has none."""
    start: int
    """No line above this one is data."""
    header: Row | None = None
    is_certain: bool = False
    """Whether the options chose the header, by its line or by its names."""


def find_layout(source: TableSource, options: TableOptions) -> Layout:
    """The layout by the `header` option, or else the wanted names, or else the rows of numbers."""
    if options.header:
        if options.header > len(source.lines):
            problem = f"header is {options.header}, but the last line is {len(source.lines)}"
            raise ConfigError(f"{source.path}: {problem}.", "Count lines from 1.")
        layout = _under_header(source, options.header, options)[0]
        if not layout.header or not layout.header.cells:
            fix = "Count lines from 1, with the blank ones, or write header: false."
            raise source.error(options.header, f"header names line {options.header}, a blank", fix)
        return layout
    layout = _by_names(source, options) or _by_numbers(source, options)
    _check_preamble(source, layout)
    return layout


def _count_matches(names: Sequence[str], wanted: Sequence[str]) -> int:
    return sum(bool(matches(names, name)) for name in wanted)


def _under_header(source: TableSource, line: int, options: TableOptions) -> tuple[Layout, bool]:
    """The layout whose header is `line`, and whether its names fit the rows below."""
    ranked = [options.separator] if options.separator else ranked_separators(source, line + 1)
    if not options.names:  # Only a comma is in doubt, since it may be a decimal mark.
        ranked = [",", " "] if ranked[0] == "," and not options.separator else ranked[:1]
    best, best_rank = None, (-1, False)
    for separator in ranked:
        header = source.row(separator, line)
        start = line + 1 + header.text.count("\n")
        data = with_numbers(itertools.islice(source.rows(separator, start), _TOP))
        widest = max((len(row.cells) for row in data), default=0)
        ways = [
            (names, separator != "," or len(names) > 1 or widest == 1)
            for names in fitting_names(header, separator, data)
        ]
        if (
            separator == " "
            and usual_width(data) == 1
            and (options.names or "," not in header.text)
        ):
            ways.append(([header.text.strip().lstrip("#% ")], True))
        if separator == " " and data and not options.names:
            # Names with spaces cannot be told apart.
            ways.append(([""] * usual_width(data), False))
        ways += [(names, False) for names in splittings(header, separator)]
        for names, fits in ways:
            if (rank := (_count_matches(names, options.names), fits)) > best_rank:
                best, best_rank = Layout(separator, names, start, header, True), rank
        if best_rank == (len(options.names), True):
            break
    assert best is not None
    return best, best_rank[1]


def _by_names(source: TableSource, options: TableOptions) -> Layout | None:
    """The layout under the line that has most of the wanted names, if any has one."""
    wanted = options.names
    if not wanted or options.header is False:
        return None
    folded, separators = [fold(name) for name in wanted], options.separator or SEPARATORS
    counts: dict[int, int] = {}
    below_numbers = False
    for line, text in enumerate(source.lines[:_TOP], 1):
        if line in source.skipped:
            continue
        # Names may be numbers, but only in the first row of numbers.
        is_numbers = re.fullmatch(r'[-+\d.,;|eE"\s]*\d[,;|"\s]*', text) is not None
        if not (is_numbers and below_numbers) and any(map(fold(text).__contains__, folded)):
            rows = ((source.row(mark, line), mark) for mark in separators)
            ways = [[text.strip()], *(names for pair in rows for names in splittings(*pair))]
            counts[line] = max(_count_matches(names, wanted) for names in ways)
            if list(counts.values()).count(len(wanted)) == _MAX_HEADERS:
                break
        below_numbers |= is_numbers
    most = max(counts.values(), default=0)
    if not most:
        return None

    def rank(found: tuple[Layout, bool]) -> tuple[bool, float, bool, int]:
        layout, fits = found
        assert layout.header is not None
        below = with_numbers(itertools.islice(source.rows(layout.separator, layout.start), _TOP), 1)
        if not below:
            return False, 0, False, 0
        shape = below[0].shape
        distance = below[0].line - layout.start
        return fits, sum(shape) / len(shape), not layout.header.is_comment, -distance

    lines = [line for line, count in counts.items() if count == most][:_MAX_HEADERS]
    layouts = [_under_header(source, line, options) for line in lines]
    best = max(layouts, key=rank)[0]
    # Of the same header in joined files, the first.
    text = source.lines[best.start - 2]
    best = next(layout for layout, _ in layouts if source.lines[layout.start - 2] == text)
    assert best.header is not None
    if best.header.is_clean and all(
        n.isdecimal() and 0 < int(n) <= len(best.names) for n in wanted
    ):
        raise _ask_header(source, best.header)
    return best


def _by_numbers(source: TableSource, options: TableOptions) -> Layout:
    """The layout that the rows of numbers show."""
    separator = options.separator or ranked_separators(source)[0]
    layout = _above_numbers(source, separator, options)
    if separator == "," and not options.separator and _is_one_column(source, layout, options):
        return _above_numbers(source, " ", options)
    return layout


def _above_numbers(source: TableSource, separator: str, options: TableOptions) -> Layout:
    """Find the first row of numbers with this separator, and the header above it, if any."""
    numbers = with_numbers(source.rows(separator), _TOP)
    if not numbers:
        fix = "Check the file, or name its separator, as in separator: ':'."
        row = next(
            (row for row in source.rows(separator) if any(map(looks_numeric, row.cells))), None
        )
        if row and not row.is_comment:
            problem = f"there is no table of numbers: row {row.line} holds {row.text[:60]!r}"
            raise source.error(row.line, problem, fix)
        raise ConfigError(f"{source.path}: there is no table of numbers in it.", fix)
    usual = clean_rows(numbers) or numbers
    shape = Counter(row.shape for row in reversed(usual)).most_common(1)[0][0]
    first = next(row for row in usual if row.shape == shape)
    width = len(shape)

    # Damaged rows at the top belong to the table, where they are refused.
    above = list(itertools.takewhile(lambda row: row.line < first.line, source.rows(separator)))
    texts = [row for row in above if row.cells and not row.is_comment and not row.is_rule]
    anchor = first
    while texts and _is_row(texts, shape, separator) and not _is_title(source, texts, first, shape):
        first = texts.pop()
    data = [row for row in numbers if row.line >= first.line][:50]
    headless = Layout(separator, [""] * max(width, usual_width(data)), first.line)
    if separator != " " and len({row.size for row in data}) == 1:
        headless = headless._replace(names=[""] * data[0].size)
    top = texts[-1].line if texts else 0
    labels = [row.line for row in above if row.may_be_label and row.size == anchor.size]
    headless = headless._replace(start=min([first.line, *(line for line in labels if line > top)]))
    if options.header is False:
        return headless

    header = _header_among(texts, separator, data)
    if header is None:
        _check_first_row(source, first, anchor, data)
        if texts and not (texts[-1].is_setting or texts[-1].is_marker or texts[-1].has_number):
            return _under_misfit_header(source, texts[-1], headless, data)
        return headless
    names = next(fitting_names(header, separator, data))
    return Layout(separator, names, header.line + 1 + header.text.count("\n"), header)


def _is_row(texts: Sequence[Row], shape: tuple[bool, ...], separator: str) -> bool:
    """Whether the last of `texts` belongs to the rows below it, which have this shape."""
    row = texts[-1]
    if any(map(looks_numeric, row.cells)):
        return row.looks_like_data(len(shape), separator)
    if all(map(is_value, row.cells)):
        return True
    # `error` may name a column. Under another name, it stands for a reading.
    is_lost = row.looks_like_data(len(shape), separator) and (len(texts) > 1 or len(shape) > 1)
    is_label = not shape[0] and row.size == len(shape) and all(row.shape[1:])
    return is_lost or (is_label and (len(texts) > 1 or is_timestamp(row.cells[0])))


def _is_title(
    source: TableSource, texts: Sequence[Row], first: Row, shape: tuple[bool, ...]
) -> bool:
    """Whether the last of `texts` is such as `Run 7`, with a blank line between it and `first`."""
    row, word = texts[-1], texts[-1].cells[0]
    if not shape[0] or not word[:1].isalpha() or is_value(word) or is_failed_reading(word):
        return False
    is_apart = not source.lines[first.line - 2].strip(" \t,;")
    is_spaced = not "".join(source.lines[first.line : first.line + 1]).strip()
    is_named = any(not other.has_number and other.size == row.size for other in texts[-2:-1])
    return is_apart and not is_spaced and not is_named


def _header_among(texts: Sequence[Row], separator: str, data: Sequence[Row]) -> Row | None:
    """The nearest line with a name for each column, or the one above it if it gives units."""
    found = None
    for row in reversed(texts):
        if any(map(looks_numeric, row.cells)):
            break
        names = next(fitting_names(row, separator, data), [])
        is_title = len(row.cells) == 1 < len(names) and row.size > 1  # A spreadsheet pads it.
        if not names or is_title or row.is_marker:
            if found:
                break
            continue
        if found and sum(map(bool, row.cells)) < sum(map(bool, found.cells)):
            break
        found = row
        if not any(map(is_unit, names)) and all(names[1:]):
            break
    return found


def _under_misfit_header(
    source: TableSource, row: Row, headless: Layout, data: Sequence[Row]
) -> Layout:
    """The layout under a line of text that has too few or too many cells to be the header."""
    separator, width = headless.separator, usual_width(data)
    if separator == " ":
        is_phrase = re.fullmatch(r"\s*[A-Z][a-z]+( [a-z]{2,})+\s*", row.text) is not None
        is_indexed = counts_rows([each.cells[0] for each in data])
        if len(row.cells) == width - 1 > 1 and (is_indexed or not is_phrase):
            raise source.error(
                data[0].line,
                f"row {data[0].line}, {data[0].text.strip()[:60]!r}, has {width} cells, but line "
                f"{row.line} has {width - 1} words",
                "If the first cell only numbers the rows, choose the others by position, as in "
                f"columns: {list(range(2, width + 1))}. Either way, add header: false.",
            )
        return headless
    if len(row.cells) == 1:
        return headless
    # It is refused by the first row that does not fit, unless tabs only align the columns.
    return Layout(separator, next(splittings(row, separator)), row.line + 1, row)


def _check_first_row(source: TableSource, row: Row, anchor: Row, data: Sequence[Row]) -> None:
    """Refuse a first row that may be names: pandas' 0, 1, 2, years, or `nm, 400, 500`."""
    filled = [cell for cell in row.cells if cell]
    below = [other for other in data if other.line >= max(row.line + 1, anchor.line)]
    if not below or not row.has_number:
        return
    is_pandas = len(filled) > 1 and filled == [str(i) for i in range(len(filled))]
    has_name = any(
        not is_value(cell) and all(is_value(other.cell(i)) for other in below)
        for i, cell in enumerate(row.cells)
    )
    labelled = row._replace(cells=[cell if is_number(cell) else "" for cell in row.cells])
    if is_pandas or has_name or are_numbered_names(labelled, below):
        raise _ask_header(source, row, anchor.line - 1 if has_name else 0)


def _ask_header(source: TableSource, row: Row, titles: int = 0) -> ConfigError:
    """The refusal of a row that may be names. As many lines as `titles` may instead be those."""
    problem = f"row {row.line}, {row.text.strip()[:60]!r}, may be names or may be data"
    fix = f"Add header: {row.line} beside file: if it is names, or header: false if it is data."
    if titles:
        fix += f" If the table starts at line {titles + 1}, add skip_rows: {titles}."
    return source.error(row.line, problem, fix)


def _is_one_column(source: TableSource, layout: Layout, options: TableOptions) -> bool:
    """Whether rows such as `1,25`, with no two names above them, are one number each."""
    data = with_numbers(source.rows(",", layout.start), _TOP)
    texts = [row.text.strip() for row in data]
    if layout.header or not all(map(is_number, texts)) or re.search(r"\s", "".join(texts)):
        return False
    is_decimal = not any(re.search(r",.*[.,]", text) for text in texts)
    if options.decimal or any(isinstance(i, int) and i > 1 for i in options.columns or ()):
        return options.decimal == "," and is_decimal
    above = [row for row in source.rows(",") if row.line < layout.start and row.cells][-1:]
    above = [row for row in above if not (row.is_comment or row.is_marker or row.is_setting)]
    is_named = any(re.fullmatch(r"[^\W\d]+( ?[(\[/].*)?", row.text.strip()) for row in above)
    has_zeros = any(re.search(r",0\d", text) for text in texts)  # No integer is written `05`.
    if not is_decimal:  # `1,234.5`
        is_doubtful = is_named or has_zeros
    elif is_named and (has_zeros or not any(re.search(r",\d*0$", text) for text in texts)):
        return True
    else:
        is_doubtful = has_zeros or bool(above) or ".csv" not in source.path.name.lower()
    if is_doubtful:
        row = next(row for row in data if row.size > 1)
        key = "decimal: ','" if is_decimal else "separator: ';'"
        raise source.error(
            row.line,
            f"row {row.line} holds {row.text.strip()!r}, which may be one number or two",
            f"Add {key} beside file: for one column, or separator: ',' for more.",
        )
    return False


def _check_preamble(source: TableSource, layout: Layout) -> None:
    """Refuse to skip lines above the table that look like rows of it, or like another table."""
    top = layout.header.line if layout.header else layout.start
    data = with_numbers(source.rows(layout.separator, layout.start), 1)
    shape = data[0].shape if data else ()
    rows = itertools.takewhile(lambda row: row.line < top, source.rows(layout.separator))
    previous = split("", " ")
    for row in rows:
        numbers = sum(map(is_number, row.cells)) if row.has_number and not row.is_setting else 0
        is_alike = row.shape == shape and (row.is_clean or numbers > 1)
        if layout.header:
            is_other = row.is_clean and previous.is_clean and numbers > 1 and not layout.is_certain
        else:
            starts_alike = numbers and len(row.cells) == len(shape) and is_number(row.cells[0])
            is_other = row.is_clean or bool(starts_alike)
        if numbers and (is_alike or is_other):
            key = f"header: {top}" if layout.header else f"skip_rows: {top - 1}"
            raise source.error(
                row.line,
                f"row {row.line}, {row.text.strip()[:60]!r}, looks like data, but the table seems "
                f"to start at line {top}",
                f"Add {key} beside file: if it does. Or list the lines that are not data, as in "
                f"skip_rows: [{top - 1}].",
            )
        previous = row
