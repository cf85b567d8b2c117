"""Results in formats for other programs."""

import csv
import io
import json
import math
import re
from typing import Any

from jaxplan.core.errors import ConfigError
from jaxplan.sweep.results.load import Results, columns, outline

_FORMULA = re.compile(r"[\t\r\n]|[\s\ufeff\u200b]*[-=+@－＝＋＠]")


def to_json(results: Results) -> bytes:
    """A list with one trial on each line. JSON has no NaN or infinity, so they are null."""
    lines = [
        json.dumps(
            {
                "id": trial.id,
                "params": _valid(trial.params),
                "seed": trial.seed,
                "status": trial.status,
                "outputs": _valid(outline(trial)),
                "error": trial.error,
                "unranked": trial.unranked,
            }
        )
        for trial in results
    ]
    return ("[\n" + ",\n".join(lines) + "\n]\n").encode()


def to_csv(results: Results) -> bytes:
    table, text = columns(results), io.StringIO()
    rows = [list(table), *zip(*table.values(), strict=True)]
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def to_parquet(results: Results) -> bytes:
    try:
        import pyarrow as pa
        from pyarrow import parquet
    except ImportError as error:
        raise ConfigError("writing Parquet needs pyarrow.", "Install jaxplan[parquet].") from error

    def typed(cells: list[Any]) -> Any:
        try:
            parquet.write_table(pa.table({"": (array := pa.array(cells))}), pa.MockOutputStream())
        except (pa.ArrowException, OverflowError, UnicodeError):  # No one type holds them all.
            return pa.array([None if cell is None else _text(cell) for cell in cells])
        return array

    stream = io.BytesIO()
    table = pa.table({name: typed(cells) for name, cells in columns(results).items()})
    parquet.write_table(table, stream)
    return stream.getvalue()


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
