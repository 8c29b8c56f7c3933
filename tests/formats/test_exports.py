"""Exports of placements in each file format."""

import csv
import io
from typing import get_args

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.io import loadmat

from kinspace.core.schemas.models import ExportFormat
from kinspace.formats.coordinates import read_coordinates
from kinspace.formats.exports import PlacementPage, convert_answers_to_xlsx, write_placements
from kinspace.formats.image_names import NameIndex

PAGES = [
    PlacementPage(["=a.jpg"], np.array([[0.1 + 0.2, -1e-300]]), ["anchor"], np.zeros(1), np.array([0.5])),
    PlacementPage(["é, b.jpg"], np.array([[3.0, 4.0]]), ["placed"], np.array([np.nan]), np.ones(1)),
]


def export_placements(format, dimensions, pages):
    buffer = io.BytesIO()
    write_placements(buffer, format, dimensions, iter(pages))
    return buffer.getvalue()


def test_csv_is_lossless_and_escapes_formulas():
    assert list(csv.reader(export_placements("csv", ["+x", "radius"], PAGES).decode().splitlines())) == [
        ["image", "'+x", "radius_dimension", "origin", "radius", "novelty"],
        ["'=a.jpg", "0.30000000000000004", "-1e-300", "anchor", "0.0", "0.5"],
        ["é, b.jpg", "3.0", "4.0", "placed", "", "1.0"],
    ]


def test_parquet_opens_in_pandas():
    frame = pd.read_parquet(io.BytesIO(export_placements("parquet", ["x", "y"], PAGES)))
    assert list(frame) == ["image", "x", "y", "origin", "radius", "novelty"]
    assert (list(frame.image), list(frame.radius.isna())) == (["=a.jpg", "é, b.jpg"], [False, True])


def test_npz_opens_without_pickle():
    result = dict(np.load(io.BytesIO(export_placements("npz", ["x", "radius"], PAGES)), allow_pickle=False))
    assert set(result) == {"image", "dimensions", "coordinates", "origin", "radius", "novelty"}
    assert result["dimensions"].tolist() == ["x", "radius"]
    assert result["coordinates"].tolist() == [[0.1 + 0.2, -1e-300], [3, 4]]


def test_xlsx_is_lossless_and_stores_formulas_as_text():
    sheet = openpyxl.load_workbook(io.BytesIO(export_placements("xlsx", ["=x", "007"], PAGES))).worksheets[0]
    assert list(sheet.values) == [
        ("image", "=x", "007", "origin", "radius", "novelty"),
        ("=a.jpg", 0.1 + 0.2, -1e-300, "anchor", 0, 0.5),
        ("é, b.jpg", 3, 4, "placed", None, 1),
    ]
    assert [sheet[cell].data_type for cell in ("A2", "B1", "C1")] == ["s"] * 3


def test_answers_csv_converts_to_xlsx():
    data = convert_answers_to_xlsx(b"respondent,anchor,milliseconds\n007,'=a.jpg,812\n")
    assert list(openpyxl.load_workbook(io.BytesIO(data)).worksheets[0].values)[1] == ("007", "=a.jpg", 812)


def test_mat_file_stores_names_as_cell_arrays():
    result = loadmat(io.BytesIO(export_placements("mat", ["x", "radius"], PAGES)), simplify_cells=True)
    assert (list(result["image"]), list(result["dimensions"])) == (["=a.jpg", "é, b.jpg"], ["x", "radius"])
    assert result["coordinates"].tolist() == [[0.1 + 0.2, -1e-300], [3, 4]]


@pytest.mark.parametrize("format", get_args(ExportFormat))
def test_empty_export_writes_file(format):
    assert export_placements(format, ["x"], [])


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_each_page_is_written_before_next_is_fetched(format):
    buffer, sizes = io.BytesIO(), []

    def iter_pages():
        for page in PAGES:
            sizes.append(buffer.tell())
            yield page

    write_placements(buffer, format, ["x", "y"], iter_pages())
    assert sizes[1] > sizes[0]


STEMS = st.text("a7'=+-@# ,;\"é%", min_size=1, max_size=4)
RESERVED_HEADINGS = st.sampled_from(
    ["image", "Origin", "radius", "radius_dimension", "novelty", "name", "id", "0"]
)
HEADINGS = RESERVED_HEADINGS | STEMS.filter(lambda text: " " not in text)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.sampled_from(get_args(ExportFormat)),
    st.lists(STEMS.map("{}.jpg".format), min_size=1, max_size=5, unique=True),
    st.lists(HEADINGS, min_size=1, max_size=4, unique=True),
    st.data(),
)
def test_export_round_trips_as_coordinates(format, names, dimensions, data):
    # Readers strip every cell, and only CSV escapes a leading space. " a.jpg" beside "a.jpg" is then rejected.
    assume(format == "csv" or len({name.strip() for name in names}) == len(names))
    image_count = len(names)
    values = data.draw(arrays(float, (image_count, len(dimensions)), elements=st.floats(-1e100, 1e100)))
    page = PlacementPage(
        names, values, ["placed"] * image_count, np.full(image_count, np.nan), np.zeros(image_count)
    )
    result = read_coordinates("placements", export_placements(format, dimensions, [page]), NameIndex(names))
    assert (result.names, result.dimensions) == (names, dimensions)
    assert result.values.tolist() == values.tolist()
