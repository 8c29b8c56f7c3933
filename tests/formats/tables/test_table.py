"""Reading a table of text cells from CSV, XLSX and Parquet."""

import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinspace.core import limits
from kinspace.core.errors import InputError, LimitError
from kinspace.formats.tables.table import read_numbers, read_table

hypothesis_settings = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def encode_xlsx(*sheets):
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def test_cells_stay_text_and_keep_line_numbers():
    table = read_table("t", b'Tags\n\nImage, Tag\n007,"two\nlines"\n\n,\nNA,\n', ["image"])
    assert (table.header, table.header_line, table.lines) == (["Image", "Tag"], 3, [4, 8])
    assert table.columns == [["007", "NA"], ["two\nlines", ""]]
    assert table.find_columns("tag", "IMAGE") == [1, 0]


@pytest.mark.parametrize(
    ("text", "header", "first_row"),
    [
        ("a.jpg,b.jpg,c.jpg\nb.jpg,c.jpg,a.jpg\n", None, ["a.jpg", "b.jpg", "c.jpg"]),
        ("left,right\na.jpg,b.jpg\n", ["left", "right"], ["a.jpg", "b.jpg"]),
        (",a.jpg,b.jpg\na.jpg,0,1\nb.jpg,1,0\n", ["", "a.jpg", "b.jpg"], ["a.jpg", "0", "1"]),
        ("a.jpg b.jpg\na.jpg 0 1\nb.jpg 1 0\n", ["", "a.jpg", "b.jpg"], ["a.jpg", "0", "1"]),
        ("a.jpg,b.jpg\n0,1\n1,0\n", ["a.jpg", "b.jpg"], ["0", "1"]),
        ("  0.0e+00  1.5e+00\n  1.5e+00  0.0e+00\n", None, ["0.0e+00", "1.5e+00"]),
        ("a.jpg\nb.jpg\n", None, ["a.jpg"]),
        ("image,tags\na.jpg,red;round\nb.jpg,big;old\n", ["image", "tags"], ["a.jpg", "red;round"]),
    ],
)
def test_header_and_separator_are_detected(text, header, first_row):
    table = read_table("t", text.encode())
    assert (table.header, [cells[0] for cells in table.columns]) == (header, first_row)


def test_short_rows_option_accepts_triangular_matrix():
    table = read_table("t", b",a,b,c\na,0\nb,1,0\nc,2,NA,0\n", short_rows=True)
    assert np.isnan(read_numbers(table, [1, 2, 3], allow_missing=True)).sum() == 4


def test_xlsx_keeps_row_numbers():
    rows = [[], [None, "Rocks"], [None, "image", "x"], [None, 7, 0.1], [], [None, "007", 2]]
    table = read_table("t", encode_xlsx([["A note"]], rows))
    assert (table.header, table.lines) == (["image", "x"], [4, 6])
    assert table.columns == [["7", "007"], ["0.1", "2"]]


def test_parquet_index_is_first_column():
    table = read_table("t", pd.DataFrame({"x": [0.1 + 0.2, None]}, index=["007", "NA"]).to_parquet())
    assert table.header == ["", "x"]
    assert list(map(list, table.columns)) == [["007", "NA"], ["0.30000000000000004", ""]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n \n", "t: the file is empty"),
        ("a,b\n1,2\ncaf\xe9,3\n".encode("cp1252"), "t, line 3: the text is not UTF-8"),
        ("a,b\n1,2\n".encode("utf-16"), "not UTF-8"),
        (b'a,b\n1,2\n3,"4\n5,6\n', "t, line 3: a quote"),
        (b"PK\x03\x04 cut short", "not a workbook"),
        (b"PAR1 cut short", "Parquet file is truncated"),
        (encode_xlsx([["a", "b"], [1, 2]], [["c", "d"], [3, 4]]), "several sheets"),
        (pd.DataFrame({"x": [{"a": 1}]}).to_parquet(), '"x" holds records'),
    ],
    ids=range(8),
)
def test_invalid_file_error_names_cause(data, message):
    with pytest.raises(InputError, match=message):
        read_table("t", data)


@pytest.mark.parametrize("limit", ["MAX_TABLE_ROWS", "MAX_TABLE_BYTES"])
def test_limits_are_enforced_in_every_format(monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 5)
    frame = pd.DataFrame({"x": range(6), "y": range(6)})
    for data in (
        frame.to_csv().encode(),
        frame.to_parquet(),
        encode_xlsx([["x", "y"], *frame.values.tolist()]),
    ):
        with pytest.raises(LimitError):
            read_table("t", data)


def test_oversized_sheet_is_rejected_before_loading():
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    workbook.active["A1"] = workbook.active["XFD1000000"] = 1
    workbook.save(buffer)
    with pytest.raises(LimitError, match="cells"):
        read_table("t", buffer.getvalue())


@hypothesis_settings
@given(
    st.lists(st.tuples(*[st.text('ab7é ,;|"\n\t', max_size=6).map(str.strip)] * 2), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
)
def test_csv_writer_output_round_trips(cells, separator):
    rows = [[f"{index}.jpg", *pair] for index, pair in enumerate(cells)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["image", "a", "b"], *rows])
    table = read_table("t", text.getvalue().encode(), ["image"])
    assert [list(row) for row in zip(*table.columns, strict=True)] == rows


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_parquet_floats_equal_their_csv_text(dtype):
    values = np.random.default_rng(0).normal(size=200) * 10.0 ** np.arange(-10, 10).repeat(10)
    frame = pd.DataFrame({"image": "a.jpg", "x": np.r_[0.1, np.nan, -0.0, values]}).astype({"x": dtype})
    parquet, text = (
        read_table("table", data)
        for data in (frame.to_parquet(index=False), frame.to_csv(index=False).encode())
    )
    actual, expected = (read_numbers(table, [1], allow_missing=True) for table in (parquet, text))
    np.testing.assert_array_equal(actual, expected)
    assert (actual[0, 0], parquet.columns[1][0], parquet.columns[1][:2]) == (0.1, "0.1", ["0.1", ""])


def test_multi_line_cells_do_not_change_the_detected_separator():
    table = read_table("t", b'image,a,b\n0.jpg,,";\n;7"\n1.jpg,;,"7\n;7"\n', ["image"])
    assert (table.separator, list(table.columns[2])) == (",", [";\n;7", "7\n;7"])
