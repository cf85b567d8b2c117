"""Reading a data file by its extension."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxplan.core.errors import ConfigError, suggest
from jaxplan.tables.columns import find_columns, label
from jaxplan.tables.options import TableOptions
from jaxplan.tables.reader import read_matrix
from jaxplan.tables.text import decode, read_text

_TEXT_KEYS = ("columns", "decimal", "separator", "header", "skip_rows", "missing")


class Table(NamedTuple):
    """What a data file holds."""

    path: Path
    value: Any
    """An array or, for an `.npz` without `columns`, a dict of arrays."""
    labels: Sequence[str] = ()
    """What a message calls each column, if the file has names for them."""


def read_table(path: Path, options: TableOptions) -> Table:
    """The contents of `path`. A table with columns is one matrix, of float64 or wider.

    Raises `ConfigError` where a cell is not a number, or where the file could be read in two ways.
    The message names the line, the value and the key of `options` that would settle it.
    """
    match path.suffix.lower():
        case ".npy":
            _check_keys(path, options, ("columns", "missing"))
            return _npy(path, options)
        case ".npz":
            _check_keys(path, options, ("columns", "missing"))
            with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
                if options.columns:
                    return _named(path, archive, archive.files, options)
                return Table(path, dict(archive))
        case ".parquet" | ".pq":
            _check_keys(path, options, ("columns", "missing"))
            return _parquet(path, options)
        case ".xlsx":
            _check_keys(
                path, options, ("columns", "decimal", "header", "skip_rows", "missing", "sheet")
            )
            text, options = _sheet(path, options), options.model_copy(update={"separator": "\t"})
        case ".gz":
            from pandas.io.common import get_handle

            _check_keys(path, options, _TEXT_KEYS)
            with get_handle(path, "rb", compression="gzip", is_text=False) as opened:
                text = decode(opened.handle.read(), path)
        case _:
            _check_keys(path, options, _TEXT_KEYS)
            text = read_text(path)
    return Table(path, *read_matrix(path, text, options))


def _check_keys(path: Path, options: TableOptions, keys: Sequence[str]) -> None:
    for key in options.model_dump(exclude_defaults=True):
        if key not in keys:
            raise ConfigError(f"{path}: {key} means nothing for this kind of file.", "Remove it.")


def _check_installed(path: Path, module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise ConfigError(f"{path}: reading it needs {module}.", f"Install jaxplan[{extra}].")


def _npy(path: Path, options: TableOptions) -> Table:
    array = np.lib.format.open_memmap(path, mode="r")
    if array.dtype.names:
        return _named(path, array, array.dtype.names, options)
    if not options.columns:
        return Table(path, array)
    if options.names or array.ndim != 2:
        fix = "Remove columns or, for a matrix, give positions from 1."
        raise ConfigError(f"{path}: its columns have no names.", fix)
    names = [""] * array.shape[1]
    positions = find_columns(names, options.columns, path)
    return Table(path, np.asarray(array[:, positions]), [label(names, i) for i in positions])


def _parquet(path: Path, options: TableOptions) -> Table:
    _check_installed(path, "pyarrow", "parquet")
    from pyarrow import parquet

    table = parquet.read_table(path)
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    for name in (names[i] for i in find_columns(names, options.columns or names, path)):
        if table[name].null_count and not options.missing:
            row = table[name].is_null().to_pylist().index(True) + 1
            fix = "Fill it, or add missing: nan beside file:."
            raise ConfigError(f"{path}: row {row}, column {name!r} is empty.", fix)
    return _named(path, table, names, options)


def _named(path: Path, table: Any, names: Sequence[str], options: TableOptions) -> Table:
    """A matrix of the chosen columns of `table`, which gives an array for each of `names`."""
    positions = find_columns(names, options.columns or names, path)
    arrays = [np.asarray(table[names[i]]) for i in positions]
    labels: list[str] = []
    for position, array in zip(positions, arrays, strict=True):
        if array.dtype.kind not in "biufc":
            problem = f"{label(names, position)} does not hold numbers"
            raise ConfigError(f"{path}: {problem}.", "Leave it out of columns.")
        labels += [label(names, position)] * (array.shape[1] if array.ndim > 1 else 1)
    return Table(path, np.column_stack(arrays).astype(np.result_type(np.float64, *arrays)), labels)


def _sheet(path: Path, options: TableOptions) -> str:
    """A workbook's sheet as text between tabs, with a line for each of its rows."""
    _check_installed(path, "openpyxl", "xlsx")
    import pandas as pd

    sheets = pd.read_excel(
        path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
    )
    names = list(sheets)
    if options.sheet is None:
        filled = [name for name in names if any(map(_is_number, sheets[name].to_numpy().flat))]
        if len(filled) > 1:
            problem = f"the sheets {', '.join(map(repr, filled))} each hold numbers"
            raise ConfigError(f"{path}: {problem}.", f"Add sheet: {filled[0]!r} beside file:.")
        name = (filled or names)[0]
    elif options.sheet in names:
        name = options.sheet
    elif isinstance(options.sheet, int) and options.sheet <= len(names):
        name = names[options.sheet - 1]
    else:
        fix = suggest(options.sheet, names, "sheets")
        raise ConfigError(f"{path}: there is no sheet {options.sheet!r}.", fix)
    cells = sheets[name].map(lambda value: _cell(value, options.decimal or "."))
    return cells.to_csv(sep="\t", header=False, index=False, lineterminator="\n")


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _cell(value: object, mark: str) -> str:
    """A cell's text. `mark` is the decimal mark of the numbers that the sheet holds as text."""
    if not isinstance(value, float):
        return " ".join(str(value).split())
    # pandas gives NaN for each of a spreadsheet's errors.
    return "#N/A" if np.isnan(value) else str(value).replace(".", mark)
