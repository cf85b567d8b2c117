import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxplan as jp
from jaxplan.tables.formats import read_table
from jaxplan.tables.options import TableOptions

CLEAN = "Time,Größe\n1,2.5\n-3,1200.25\n"
SAVED = {
    "clean": CLEAN,
    "comments": '# a "note, here\nTime,Größe\n1,2.5 # first\n\n,\n# 5,6\n-3,1200.25',
    "title": "Time series, 2020\n\n" + CLEAN,
    "semicolons": "sep=;\r\n TIME ;größe;\r\n1;2,5;\r\n−3;1.200,25;\r\n",
    "tabs": "Time\tGröße\r1\t2,5\r-3\t1 200,25\r",
    "quoted": '"Time","Größe"\n"1","2.5"\n"-3","1,200.25"\n',
    "spaces": "  Time   Größe\n  1   2.5\n -3 1.20025D+03\n",
    "full width": "Time,Größe\n１,２.５\n－３,1200．25\n",
    "numpy": "# Time Größe\n1 2.5\n-3 1200.25\n",
    "reordered": 'note,Größe,Time\n"a,\nb",2.5,1\n,1200.25,-3\n',
    "joined": "Time,Größe\n1,2.5\nTime,Größe\n-3,1200.25\n",
}
EXPECTED = [[1, 2.5], [-3, 1200.25]]


def read(folder, text, columns=("time", "größe"), encoding="utf-8", **options):
    (folder / "t.csv").write_bytes(text.encode(encoding))
    return read_table(folder / "t.csv", TableOptions(columns=columns, **options)).value.tolist()


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == EXPECTED
    if form != "reordered":
        assert read(tmp_path, SAVED[form], None) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "latin-1"])
def test_the_encoding_is_found(tmp_path, encoding):
    assert read(tmp_path, CLEAN, encoding=encoding) == EXPECTED


def test_one_column_may_have_decimal_commas(tmp_path):
    assert read(tmp_path, "x\n1,5\n2,25\n", ["x"]) == [[1.5], [2.25]]
    assert read(tmp_path, "x\n1,5\n2,25\n", None) == [[1.5], [2.25]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,\n", r"t.csv:3: row 3, column 'b' is empty"),
        ("a,b\n1,NaN\n", r"row 2, column 'b' holds 'NaN', which is not a number"),
        ("a,b\n#N/A,1\n2,3\n", r"row 2, column 'a' holds '#N/A'"),
        ("a,b\n1,5,2,5\n", "row 2 has 4 cells"),
        ("a;b\n1.234;2\n", "row 2, column 'a' holds '1.234', which is ambiguous"),
        ("a\tb\n1,234\t2\n", "ambiguous"),
        ("a;b\n1,5;2.5\n", "column 'b' holds '2.5', but the table's decimal mark is ','"),
        ("a,bb\n1,2\n", "no column 'b'.\n  Did you mean 'bb'"),
        ("a,b,b\n1,2,3\n", "2 columns are named 'b'"),
        ('a,b\n1,2\n3,"4\n5,6\n', "t.csv:3: a quote is never closed"),
        ("a,b\n", "no rows"),
        ("", "no table"),
    ],
)
def test_a_faulty_table_names_its_place(tmp_path, text, message):
    with pytest.raises(jp.ConfigError, match=message):
        read(tmp_path, text, ["a", "b"])


@pytest.mark.parametrize("text", ["a,b\n,<5\n1,2\n", "a,b\n1,\n2,\n", "a,b\n1,x\n2,3\n"])
def test_no_row_or_column_is_dropped_silently_when_all_columns_are_read(tmp_path, text):
    with pytest.raises(jp.ConfigError, match="row 2, column"):
        read(tmp_path, text, None)


def test_the_decimal_option_settles_an_ambiguous_table(tmp_path):
    assert read(tmp_path, "a;b\n1.234;2\n", ["a"], decimal=",") == [[1234]]
    assert read(tmp_path, "a;b\n1.234;2\n", ["a"], decimal=".") == [[1.234]]


@given(
    st.lists(st.lists(st.floats(allow_nan=False), min_size=2, max_size=2), max_size=3),
    st.sampled_from([",.", ";,", ";.", "\t.", "\t,", " .", "|,"]),
)
def test_every_float_is_read_exactly(tmp_path, rows, style):
    rows, (separator, mark) = [[0.5, 1], *rows], style
    lines = [separator.join(repr(x).replace(".", mark) for x in row) for row in rows]
    assert read(tmp_path, "\n".join([f"a{separator}b", *lines]), ["a", "b"]) == rows


@pytest.mark.parametrize("rows", [[[3], [1], [4], [1]], [[0, 0], [1, 2]], [[1, 2, 3], [4, 5, 6]]])
def test_a_table_without_a_header_keeps_every_row(tmp_path, rows):
    text = "\n".join(";".join(map(str, row)) for row in rows)
    assert read(tmp_path, text, None) == rows


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("columns", [None, ["t", "y"]])
def test_a_comment_after_a_row_may_hold_separators(tmp_path, separator, columns):
    text = "t|y\n0|10\n1|20 # odd, check; 5\t6\n2|30\n".replace("|", separator)
    assert read(tmp_path, text, columns) == [[0, 10], [1, 20], [2, 30]]


@pytest.mark.parametrize("text", ["t,y\nnan,nan\n0,1\n1,2", "y\nNaN\nNA\n1\n2", "nan;nan\n0;1"])
def test_missing_values_at_the_top_are_not_taken_for_a_header(tmp_path, text):
    with pytest.raises(jp.ConfigError, match="not a number"):
        read(tmp_path, text, None)


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("0;5\n1;7\n2;4", ["2"], [[5], [7], [4]]),
        ("400;500\n1;2\n400;500\n3;4", ["500"], [[2], [4]]),
        ('t,label,y\n1,"# 1",3\n2,#,4\n3,"1 #2",5', ["y"], [[3], [4], [5]]),
    ],
)
def test_numbers_may_name_columns_and_text_may_hold_a_hash(tmp_path, text, columns, expected):
    assert read(tmp_path, text, columns) == expected
