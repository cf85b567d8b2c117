import datetime
import gzip

import numpy as np
import pandas as pd
import pytest

import jaxplan as jp
from jaxplan.tables.formats import Table, read_table
from jaxplan.tables.options import TableOptions
from jaxplan.tables.precision import check_precision
from jaxplan.tables.text import read_text

EXPECTED = [[1, 2.5], [-3, 1200.25]]


def read(path, **options):
    return read_table(path, TableOptions(**options)).value


def workbook(path, **sheets):
    with pd.ExcelWriter(path) as writer:
        for name, rows in sheets.items():
            pd.DataFrame([dict(enumerate(row)) for row in rows]).to_excel(
                writer, sheet_name=name, header=False, index=False
            )
    return path


def test_every_format_gives_the_same_matrix(tmp_path):
    columns = {"B": [2.5, 1200.25], "A": [1, -3]}
    np.savez(tmp_path / "t.npz", **columns)
    np.save(tmp_path / "t.npy", EXPECTED)
    pd.DataFrame(columns).to_parquet(tmp_path / "t.parquet")
    pd.DataFrame(columns).to_excel(tmp_path / "t.xlsx", index=False)
    text = "Größe\nB;A\n2,5;1\n1200,25;-3\n"
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    for name in ("t.npz", "t.parquet", "t.xlsx", "t.csv.gz"):
        assert read(tmp_path / name, columns=["a", "b"]).tolist() == EXPECTED
        assert read(tmp_path / name, columns=[2, 1]).tolist() == EXPECTED
    assert read(tmp_path / "t.npz").keys() == columns.keys()
    assert isinstance(read(tmp_path / "t.npy"), np.memmap)
    assert read(tmp_path / "t.npy").tolist() == EXPECTED
    assert read(tmp_path / "t.npy", columns=[2]).tolist() == [[2.5], [1200.25]]


def test_a_gap_in_parquet_needs_the_missing_key(tmp_path):
    pd.DataFrame({"a": pd.array([1, None])}).to_parquet(path := tmp_path / "t.parquet")
    with pytest.raises(jp.ConfigError, match=r"row 2, column 'a' is empty.*\n.*missing: nan"):
        read(path)
    np.testing.assert_array_equal(read(path, missing="nan"), [[1], [np.nan]])


def test_a_sheet_is_read_as_a_text_table_is_with_its_own_row_numbers(tmp_path):
    rows = [[], ["Run 7"], ["t", "y", "day"], ["s", "mV"], [0.1, 1.234, datetime.date(2024, 1, 5)]]
    path = workbook(tmp_path / "t.xlsx", notes=[["none"]], data=[*rows, ["#DIV/0!", "2,5"]])
    with pytest.raises(jp.ConfigError, match=r"t\.xlsx:6: row 6, column 't' holds '#N/A'"):
        read(path, columns=["t"])
    found = read(path, columns=[1, 2], header=3, decimal=",", missing="nan")
    np.testing.assert_array_equal(found, [[0.1, 1.234], [np.nan, 2.5]])


def test_of_two_sheets_of_numbers_one_must_be_chosen(tmp_path):
    path = workbook(tmp_path / "t.xlsx", a=[[7]], b=[[0.5, 1.5], *EXPECTED])
    with pytest.raises(jp.ConfigError, match="sheet: 'a'"):
        read(path)
    assert read(path, sheet=1).tolist() == [[7]]
    assert read(path, sheet="b", header=1, columns=["0.5", 2]).tolist() == EXPECTED
    with pytest.raises(jp.ConfigError, match="no sheet 'c'"):
        read(path, sheet="c")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-32-be", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["Zeit (s);T (°C);Preis (€)\n1,5;20,25;3\n2,5;21,75;4\n", "# coding: latin-1\nname: café\n"],
)
def test_symbols_and_false_declarations_do_not_hide_the_encoding(tmp_path, text, encoding):
    (tmp_path / "t").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "t") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Ω\n50.4\n22.3\n", "utf-8"),
        ("−\tλ\n8.08\t15.3\n", "utf-8-sig"),
        ("±\t温度\t≤\n14.22\t37.4\t-27.54\n", "utf-16-be"),
        ("½ “x”\n61.37 19.01\n", "cp1252"),
        ("Å\n-18.9\n", "cp1252"),
    ],
)
def test_a_few_symbols_above_numbers_are_not_taken_for_another_encoding(tmp_path, text, encoding):
    (tmp_path / "t").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "t") == text


def test_a_binary_file_is_not_text(tmp_path):
    np.save(tmp_path / "t.npy", np.arange(100.0))
    with pytest.raises(jp.ConfigError, match="not a text file"):
        read_text(tmp_path / "t.npy")


@pytest.mark.parametrize(
    "column",
    [
        1.7e9 + 10 * np.arange(3),
        1.7e9 + 10 * np.arange(140_000),  # The range is large, but the steps are lost.
        np.tile(1.7e9 + 10 * np.arange(20_000), 2),
        np.array([1e6 + 0.2, 1e6 + 0.1, np.nan, 1e6 + 0.3]),
        np.array([2e40, 2e40]),
        np.array([1e-50, 2e-50]),
    ],
)
def test_a_column_that_float32_would_spoil_is_named(tmp_path, column):
    table = Table(tmp_path, np.column_stack([np.ones_like(column), column]), ["a", "column 'time'"])
    with pytest.raises(jp.ConfigError, match=r"column 'time' runs.*\n.*precision: float64"):
        check_precision([table])
    with pytest.raises(jp.ConfigError, match="the array under 't' runs"):
        check_precision([Table(tmp_path, {"t": column})])


def test_ordinary_rounding_is_accepted(tmp_path):
    t = np.linspace(0, 50, 140_000)
    noise = np.random.default_rng(0).normal(size=t.shape)
    columns = [t, 1 - np.exp(-t), noise, 299.8 + noise / 10, t * 0 + 0.1, t * np.nan]
    columns += [
        np.where(t > 1, 0.3, 0.1 + 0.2),
        np.where(t > 1, np.inf, t),
        1.7e9 + 86400 * np.arange(len(t)),
    ]
    assert check_precision([Table(tmp_path, np.column_stack(columns))]) is None
