"""Results in formats for other programs."""

import csv
import io
import json
import math
import re
from typing import Any

import numpy as np

from jaxplan.core.errors import ConfigError
from jaxplan.sweep.results.load import Results, columns, unranked
from jaxplan.sweep.results.trial import outline

_ROWS_AT_ONCE = 1 << 16
_FORMULA = re.compile(r"[\t\r\n]|[\s\ufeff\u200b]*[-=+@－＝＋＠]")


def to_json(results: Results) -> bytes:
    """A list with one trial on each line. JSON has no NaN or infinity, so they are null."""
    stream = io.BytesIO()
    stream.write(b"[\n")
    for place, (trial, why) in enumerate(zip(results, unranked(results), strict=True)):
        row = {
            "id": trial.id,
            "params": _valid(trial.params),
            "seed": trial.seed,
            "status": trial.status,
            "outputs": _valid(outline(trial)),
            "error": trial.error,
            "unranked": why,
            "run": trial.run,
            "code": trial.code,
        }
        stream.write(b",\n" * bool(place) + json.dumps(row).encode())
    stream.write(b"\n]\n")
    return stream.getvalue()


def to_csv(results: Results) -> bytes:
    table, stream = columns(results), io.BytesIO()
    with io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(map(_cell, table))
        for start in range(0, len(results), _ROWS_AT_ONCE):
            pieces = (column[start : start + _ROWS_AT_ONCE] for column in table.values())
            writer.writerows(zip(*map(_cells, pieces), strict=True))
        text.flush()
        return stream.getvalue()


def to_parquet(results: Results) -> bytes:
    try:
        import pyarrow as pa
        from pyarrow import parquet
    except ImportError as error:
        raise ConfigError("writing Parquet needs pyarrow.", "Install jaxplan[parquet].") from error

    def typed(column: np.ndarray) -> Any:
        if column.dtype.kind in "bif":
            return pa.array(column)
        cells = column.tolist()
        try:
            parquet.write_table(pa.table({"": (array := pa.array(cells))}), pa.MockOutputStream())
        except (pa.ArrowException, OverflowError, UnicodeError):  # No one type holds them all.
            return pa.array([None if cell is None else _text(cell) for cell in cells])
        return array

    stream = io.BytesIO()
    table = pa.table({name: typed(column) for name, column in columns(results).items()})
    parquet.write_table(table, stream)
    return stream.getvalue()


def _cells(column: np.ndarray) -> list[Any]:
    cells = column.tolist()
    if column.dtype.kind in "bif" and np.isfinite(np.ma.getdata(column)).all():
        return cells
    if set(map(type, cells)) <= {str, type(None)}:  # Most such cells are alike.
        written = {cell: _cell(cell) for cell in set(cells)}
        return list(map(written.get, cells))
    return list(map(_cell, cells))


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe first."""
    if isinstance(value, float):
        # To a spreadsheet `-inf` is a formula, while to most parsers this is minus infinity.
        return None if math.isnan(value) else "-1e999" if value == -math.inf else value
    if value is None or isinstance(value, int):
        return value
    text = _text(value)
    return f"'{text}" if _FORMULA.match(text) else text


def _text(value: Any) -> str:
    text = json.dumps(_valid(value)) if isinstance(value, list | dict) else str(value)
    return text.encode(errors="backslashreplace").decode()


def _valid(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list):
        return [_valid(item) for item in value]
    if isinstance(value, dict):
        return {key: _valid(item) for key, item in value.items()}
    if isinstance(value, complex):
        return {"real": _valid(value.real), "imag": _valid(value.imag)}
    return str(value)
