"""Tables as instruments and programs write them. All the numbers are made up."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxplan as jp
from jaxplan.tables.formats import read_table
from jaxplan.tables.options import parse_options

ROWS = [[1.5, 10], [2.5, 20], [3.5, 30]]
CSV = "1.5,10\n2.5,20\n3.5,30\n"
TABS, SPACES = CSV.replace(",", "\t"), CSV.replace(",", "  ")
GERMAN = CSV.replace(",", ";").replace(".", ",")
NAMES = {"columns": ["t", "y"]}
NAN = np.nan


def read(folder, text, **options):
    (path := folder / "t.txt").write_bytes(text.encode())
    return read_table(path, parse_options(options, "here")).value


WITH_NAMES = {
    "units": "t, y\ns, mV\n" + CSV,
    "some units": "t,y\n,nA\n" + CSV,
    "units in brackets": "t y\n[s] [1/cm]\n---- ----\n" + SPACES,
    "units in names": "t (s),y [mV]\n" + CSV,
    "units in names, between spaces": "t (s) y (mV)\n" + SPACES,
    "unit of a ratio": "t;y\ns;1\n" + GERMAN,
    "logger": '"TOA5","site","CR1000","1234"\n"t","y"\n"TS","Deg C"\n"","Avg"\n' + CSV,
    "settings": "Model,X200\nGain,5\nPoints,3\nRange,2.2,10.0\n\nt,y\n" + CSV,
    "settings between tabs": "Gain\t5\n" * 9 + "t,y\n" + CSV,
    "a count": "3\nt y\n" + SPACES,
    "names in the preamble": "XUNITS,t\nYUNITS,y\ny = 2 t\nt,y\n" + CSV,
    "sections": "[Header]\nGain=5\n[Data]\nt,y\n" + CSV + "[End]\nGain,5\n",
    "marker under names": "t\ty\n>>>>>Begin Data<<<<<\n" + TABS + ">>>>>End Data<<<<<\n",
    "banner": "t,y\n1.5,10\n--- paused ---\n2.5,20\n=========\n3.5,30\nEND\n",
    "footer": "t,y\n" + CSV + "\nExported by Bench 2.1\nPoints: 3\n",
    "label": "Bench test\n  3 readings\n\nData:   t    y\n" + SPACES,
    "tecplot": 'TITLE = "run 4"\nVARIABLES = "t" "y"\n' + SPACES,
    "aligned tabs": "t\t\ty\n1.5\t\t10\n2.500000\t20\n3.5\t\t30\n",
    "aligned header": "t\ty\n" + TABS.replace("\t", "\t\t"),
    "R": '"t" "y"\n"1" 1.5 10\n"5" 2.5 20\n"3" 3.5 30\n',
    "R, with words": "t\ty\na\t1.5\t10\nb\t2.5\t20\nc\t3.5\t30\n",
    "R's write.csv2": '"";"t";"y"\n"4";1,5;10\n"7";2,5;20\n"9";3,5;30\n',
    "R's print": "    t  y\n1 1.5 10\n2 2.5 20\n3 3.5 30\n",
    "pandas": ",t,y\n0,1.5,10\n1,2.5,20\n2,3.5,30\n",
    "savetxt": "# t y\n" + CSV,
    "savetxt, with commas": "# t, y\n" + SPACES,
    "matlab": "% t y\n   1.5000000e+00   1.0000000e+01\t\n   2.5e+00   2.0e+01\t\n   3.5   30\t\n",
    "excel": "Report,,\n,,\nt,y,\n" + CSV.replace("\n", ",\n") + ",,\n,,\n",
    "excel, from B2": ",,\n,t,y\n,1.5,10\n,2.5,20\n,3.5,30\n",
    "wrapped names": '"t\n(s)","y\n(mV)"\n' + CSV,
    "stray quote": '"5 inch tube\nt,y\n' + CSV,
    "markdown": "| t | y |\n|---|--:|\n| 1.5 | 10 |\n| 2.5 | 20 |\n| 3.5 | 30 |\n",
    "joined, with units": "t,y\ns,V\n1.5,10\nt,y\ns,V\n2.5,20\n3.5,30\n",
    "commented row": "t,y\n1.5,10\n#9.5,90\n2.5,20\n3.5,30\n",
    "doubled line ends": ("t,y\n" + CSV).replace("\n", "\r\r\n"),
}
WITHOUT_NAMES = {
    "prose": "Run 17 on sample 4\nwavelength 2.2 to 10.0 A\n" + SPACES,
    "title": "Run7\n" + CSV,
    "title with a number": "Run 7\n\n" + SPACES,
    "settings, set apart": "Gain,5\nOffset,2\n\n" + CSV,
    "date": "2024-01-05 12:30\n" + SPACES,
    "setting": "Gain: 5\n" + SPACES,
    "keyword": "NPOINTS\t3\nXYDATA\n" + TABS + "\n[Comments]\nBand width\t2\n",
    "jcamp": "##TITLE=a\n##NPOINTS=3\n##XYPOINTS=(XY..XY)\n" + CSV + "##END=\n",
    "names with digits": "2theta,400 nm\n" + CSV,
    "names with spaces": "Elapsed time Cell voltage\n" + SPACES,
    "a column of errors": "t,error\n" + CSV,
    "separators at the ends": GERMAN.replace("\n", ";\n"),
    "indented": "\t1.5 10\n\t2.5 20\n\t3.5 30\n",
}


@pytest.mark.parametrize("form", WITH_NAMES)
def test_an_export_reads_with_its_names_and_without(tmp_path, form):
    assert read(tmp_path, WITH_NAMES[form], **NAMES).tolist() == ROWS
    assert read(tmp_path, WITH_NAMES[form]).tolist() == ROWS


@pytest.mark.parametrize("form", WITHOUT_NAMES)
def test_an_export_reads_from_its_numbers_alone(tmp_path, form):
    assert read(tmp_path, WITHOUT_NAMES[form]).tolist() == ROWS


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("Run7\n1 100.5\n2 250.25\n", {}, [[1, 100.5], [2, 250.25]]),
        ("1,5 200,5\n2,5 300,5\n", {}, [[1.5, 200.5], [2.5, 300.5]]),
        ("Wind speed\n1,5\n2\n", {"columns": "wind speed"}, [[1.5], [2]]),
        ("Na\nnA\n1\n2\n", {}, [[1], [2]]),
        ("y\n\n1\n\n2\n\n3\n", {"columns": "y"}, [[1], [2], [3]]),
        ("id,t,y\n#1,1.5,10\n#2,2.5,20\nblank,3.5,30\n", NAMES, ROWS),
        ("id t y\n#A 1.5 10\n#B 2.5 20\n#C 3.5 30\n", NAMES, ROWS),
        ("#1,1.5,10\nb,2.5,20\nc,3.5,30\n", {"columns": [2, 3]}, ROWS),
        ("id k y\nstart a 1\nb b 3\nend c 2\n", {"columns": "y"}, [[1], [3], [2]]),
        ("a\tb\n1\t\n\t2\n", {"missing": "nan"}, [[1, NAN], [NAN, 2]]),
        ("#,t,y\n1,1.5,10\n2,2.5,20\n3,3.5,30\n", NAMES, ROWS),
        ("% O2,y\n" + CSV, {"columns": ["% O2", "y"]}, ROWS),
        ("a  0\n\nf/Hz\tZ/Ohm\tcycle number\n1.5\t10\t1\n", {"columns": ["Z/Ohm"]}, [[10]]),
        ("when,y\n2024-01-05 12:00,1\n2024-01-05 13:00,2\n", {"columns": [2]}, [[1], [2]]),
        ("a\tb\n1.234\t2,5\n", {"columns": "a"}, [[1234]]),
        ("t,y\n" + CSV, {"columns": ["y", 1]}, [row[::-1] for row in ROWS]),
        ("1.5:10\n2.5:20\n3.5:30\n", {"separator": ":"}, ROWS),
        ("1 100\n2 250\n", {"separator": "tab"}, [[1100], [2250]]),
        ("a\tb\tc\n1\t\t3\n4\t5\n", {"missing": "nan"}, [[1, NAN, 3], [4, 5, NAN]]),
        (
            "t,y\nNA,NaN\n1,2\n,\n#DIV/0!,Inf\n",
            {"missing": "nan"},
            [[NAN] * 2, [1, 2], [NAN] * 2, [NAN, np.inf]],
        ),
    ],
)
def test_a_table_gives_exactly_its_own_rows_and_columns(tmp_path, text, options, expected):
    np.testing.assert_array_equal(read(tmp_path, text, **options), expected, strict=False)
    assert read(tmp_path, text, **options).shape == np.shape(expected)


@pytest.mark.parametrize(
    ("text", "options", "line", "value", "keys", "expected"),
    [
        ("0,1\n" + CSV, {}, 1, "0,1", {"header": 1}, ROWS),
        ("0,1\n" + CSV, {}, 1, "0,1", {"header": False}, [[0, 1], *ROWS]),
        (",0,1\n0,1.5,10\n1,2.5,20\n2,3.5,30\n", {}, 1, ",0,1", {"header": 1}, ROWS),
        ("400,500\n" + CSV, {}, 1, "400,500", {"header": 1}, ROWS),
        ("nm,400\n" + CSV, {"columns": [2]}, 1, "nm,400", {"header": 1}, [[10], [20], [30]]),
        ("0\n1.5\n2.5\n", {}, 1, "0", {"header": 1}, [[1.5], [2.5]]),
        ("1,25\n2,5\n", {}, 1, "1,25", {"decimal": ","}, [[1.25], [2.5]]),
        ("1,25\n2,5\n", {}, 1, "1,25", {"separator": ","}, [[1, 25], [2, 5]]),
        ("Run7\n1,10\n2,20\n", {}, 2, "1,10", {"separator": ","}, [[1, 10], [2, 20]]),
        ("cost\n1,234.5\n", {}, 2, "1,234.5", {"separator": ";"}, [[1234.5]]),
        (
            "t,y\n0,1,250\n1,2,500\n",
            {},
            2,
            "0,1,250",
            {"header": False},
            [[0, 1, 250], [1, 2, 500]],
        ),
        (
            "t y\n1 1.5 10\n2 2.5 20\n",
            {},
            2,
            "1 1.5 10",
            {"header": False, "columns": [2, 3]},
            ROWS[:2],
        ),
        (",y\n" + CSV, {}, 2, "1.5", {"columns": [1, 2]}, ROWS),
        ("t,y\n1.5,10\n#NV,20\n", {}, 3, "#NV", {"missing": "nan"}, [ROWS[0], [NAN, 20]]),
        ('y\n10\n""\n30\n', {}, 3, "empty", {"missing": "nan"}, [[10], [NAN], [30]]),
        ("y\n10\n\n30\n", {}, 3, "empty", {"missing": "nan"}, [[10], [NAN], [30]]),
        ("y\n\n20\n30\n", {"columns": "y"}, 2, "empty", {"missing": "nan"}, [[NAN], [20], [30]]),
        ("a,b,c\n1,2,3\n4,6\n", {"columns": "b"}, 3, "4,6", {"missing": "nan"}, [[2], [6]]),
        ("id,y\na,NA\nb,2\n", {"columns": "y"}, 2, "NA", {"missing": "nan"}, [[NAN], [2]]),
        ("id,y\na,NA\nb,2\n", {"columns": [2]}, 2, "NA", {"missing": "nan"}, [[NAN], [2]]),
        ("id,y\na,1\nb,\n", {"columns": "y"}, 3, "empty", {"missing": "nan"}, [[1], [NAN]]),
        ("t,y\n" + CSV + "---,---\n", {}, 5, "---", {"missing": "nan"}, [*ROWS, [NAN, NAN]]),
        ("t,y\nERR,ERR\n" + CSV, {}, 2, "ERR", {"skip_rows": [2]}, ROWS),
        ("t,y\nleft,right\n" + CSV, NAMES, 2, "left", {"skip_rows": [2]}, ROWS),
        ("t,y\n<0.5,<1\n" + CSV, {}, 2, "<0.5", {"skip_rows": [2]}, ROWS),
        ("y\nOVERLOAD\n1\n2\n", {}, 2, "OVERLOAD", {"skip_rows": [2]}, [[1], [2]]),
        ("t y\n***** *****\n" + SPACES, {}, 2, "*****", {"skip_rows": [2]}, ROWS),
        ("t,y\n1.5,10\n#####,15\n2.5,20\n", {}, 3, "#####", {"skip_rows": [3]}, ROWS[:2]),
        ("id,y\n#a,1\nb,2\n", {"columns": "y"}, 2, "#a", {"skip_rows": [2]}, [[2]]),
        ("y\n1\n#####\n2\n", {}, 3, "#####", {"skip_rows": [3]}, [[1], [2]]),
        ("t y\n#VALUE 5\n" + SPACES, {}, 2, "#VALUE", {"skip_rows": [2]}, ROWS),
        ("#ERR,5\n" + CSV, {}, 1, "#ERR", {"skip_rows": [1]}, ROWS),
        ("Gain,5\nOffset,2\n" + CSV, {}, 1, "Gain,5", {"skip_rows": 2}, ROWS),
        ("t y\n5 1 250\n", {}, 2, "5 1 250", {"header": False}, [[5, 1, 250]]),
        ("# t y\n1.5 10\n# y t\n20 2.5\n", NAMES, 3, "y t", {"skip_rows": ["3-"]}, ROWS[:1]),
        ("t,y\n" + CSV + "END\n4.5x,40\n", {}, 6, "4.5x", {"skip_rows": [6]}, ROWS),
        ("0.5\n" + CSV, {}, 1, "0.5", {"skip_rows": [1]}, ROWS),
        ("0.5 5 checked\n" + SPACES, {}, 1, "checked", {"skip_rows": 1}, ROWS),
        ("0.5;5\n" + CSV, {}, 1, "0.5;5", {"skip_rows": [1]}, ROWS),
        ("3\nsome words here\n" + SPACES, {}, 1, "3", {"skip_rows": 2}, ROWS),
        ("1024,2\nt,y\n" + CSV, NAMES, 1, "1024,2", {"header": 2}, ROWS),
        ("9.5,2\nt,y\n" + CSV, {}, 2, "t", {"header": 2}, ROWS),
        ("a b c\n1 2 3\n4 5 6\nt y\n" + SPACES, {}, 3, "4 5 6", {"header": 4}, ROWS),
        ("t,y\n" + CSV + "4.5", {}, 5, "4.5", {"skip_rows": [5]}, ROWS),
        ("t,y\n1.5,10\nlamp off\n2.5,20\n", {}, 3, "lamp off", {"skip_rows": [3]}, ROWS[:2]),
        ("t,y\n1.5,10\n[Scan 2]\n2.5,20\n", {}, 3, "[Scan 2]", {"skip_rows": [3]}, ROWS[:2]),
        (
            "t,y\n" + CSV + "Mean,20\n",
            {"columns": "y"},
            5,
            "Mean",
            {"skip_rows": ["5-"]},
            [[10], [20], [30]],
        ),
        ("id,y\na,1\nb,2\nTotal,3\n", {"columns": "y"}, 4, "Total", {"skip_rows": [4]}, [[1], [2]]),
    ],
)
def test_a_refusal_names_the_line_the_value_and_a_key_that_settles_it(
    tmp_path, text, options, line, value, keys, expected
):
    with pytest.raises(jp.ConfigError, match=rf"t\.txt:{line}: .*{re.escape(value)}") as caught:
        read(tmp_path, text, **options)
    for key, setting in keys.items():
        written = str(setting).lower()
        written = repr(setting) if key in ("decimal", "separator") else written.replace("'", "")
        assert f"{key}: {written}" in str(caught.value)
    np.testing.assert_array_equal(
        read(tmp_path, text, **options, **keys), np.array(expected, float), strict=True
    )


@pytest.mark.parametrize("cell", ["±0.6", "≤ 0.6", "< 0.6", "€6", "âˆ’0.6"])
def test_a_value_with_a_strange_sign_is_not_taken_for_a_title_or_a_footer(tmp_path, cell):
    for line, text in [(1, f"{cell}\n1.5\n2.5\n"), (3, f"1.5\n2.5\n{cell}\n")]:
        with pytest.raises(jp.ConfigError, match=rf"t\.txt:{line}: "):
            read(tmp_path, text)


def test_ditto_marks_do_not_join_rows(tmp_path):
    with pytest.raises(jp.ConfigError, match=r"t\.txt:3: a quote is never closed"):
        read(tmp_path, 't,note\n1,dry\n2,"\n3,"\n4,wet\n', columns="t")


def test_a_number_beyond_float64_does_not_become_infinite(tmp_path):
    with pytest.raises(jp.ConfigError, match="'1e999', which is beyond float64"):
        read(tmp_path, "y\n1e999\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colums": ["t"]}, "here: unknown key 'colums'.*\n  Did you mean 'columns'"),
        ({"columns": [0]}, "positions from 1"),
        ({"columns": [True]}, "positions from 1"),
        ({"columns": [500]}, r"position 500, but there are 2.*\n.*\['500'\]"),
        ({"header": True}, "header: false"),
        ({"header": 0}, "from 1"),
        ({"header": 9}, "the last line is 4"),
        ({"header": False, "columns": "t"}, "Choose by position"),
        ({"separator": "ab"}, "one character"),
        ({"skip_rows": -1}, "how many lines"),
        ({"missing": 0}, "missing: nan"),
        ({"sheet": 1}, "sheet means nothing"),
    ],
)
def test_a_wrong_key_is_explained(tmp_path, options, message):
    with pytest.raises(jp.ConfigError, match=message):
        read(tmp_path, "t,y\n" + CSV, **options)


@given(
    damage=st.sampled_from(["", "x", "NA", "#NV", "1.5x", "<1", "ERR", "****", "-", "1 V"]),
    place=st.tuples(st.integers(0, 2), st.integers(0, 1)),
    top=st.sampled_from(["", "Run7\n", "t|y\n", "Gain: 5\n\nt|y\ns|mV\n"]),
    separator=st.sampled_from(",;\t "),
)
def test_a_row_with_one_damaged_cell_is_never_dropped(tmp_path, damage, place, top, separator):
    cells = [[str(value) for value in row] for row in ROWS]
    cells[place[0]][place[1]] = damage
    text = top + "".join("|".join(row) + "\n" for row in cells)
    with pytest.raises(jp.ConfigError, match=rf"t\.txt:{top.count(chr(10)) + place[0] + 1}:"):
        read(tmp_path, text.replace("|", separator))


def test_a_unit_may_be_in_full_width_brackets(tmp_path):
    assert read(tmp_path, "t（s）,y［mV］\n" + CSV, **NAMES).tolist() == ROWS
