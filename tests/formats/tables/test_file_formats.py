"""Every kind of table gives the same result in each program's file format as in canonical CSV."""

import csv
import io
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat
from scipy.sparse import csc_matrix

from kinspace.core import limits
from kinspace.core.errors import InputError, LimitError
from kinspace.core.schemas.imports import AnswerOptions, RatingOptions
from kinspace.formats.annotations import read_groups, read_labels
from kinspace.formats.coordinates import read_coordinates
from kinspace.formats.image_names import NameIndex
from kinspace.formats.judgments.answers import read_answers
from kinspace.formats.judgments.ratings import read_ratings
from kinspace.formats.tables import table

STEMS = ["007", "NA", "01", "7", "café au lait", "=a+b", "#3 rock", "a,b", "granite_07", "1e3", "null"]
IMAGES = NameIndex([f"{stem}.jpg" for stem in STEMS])
HYPOTHESIS_SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def make_frame(kind, names, random):
    image_count = len(names)
    if kind == "coordinates":
        values = random.normal(size=(image_count, 2)).round(4)
        return pd.DataFrame({"image": names, "radius": values[:, 0], "grain": values[:, 1]})
    if kind == "groups":
        return pd.DataFrame({"image": names, "group": random.choice(["007", "7", "NA", "a b"], image_count)})
    if kind == "tags":
        return pd.DataFrame(
            {"image": names, "tags": random.choice(["red", "007", "red|big bird"], image_count)}
        )
    if kind == "ticks":
        return pd.DataFrame(
            {"image": names, "red": np.arange(image_count) % 2, "round": random.random(image_count) < 0.5}
        )
    if kind == "answers":
        return pd.DataFrame(
            map(random.permutation, combinations(names, 3)), columns=["anchor", "near", "far"]
        )
    if kind == "pairs":
        frame = pd.DataFrame(combinations(names, 2), columns=["image1", "image2"])
        return frame.assign(distance=random.uniform(1, 9, len(frame)).round(2))
    upper_triangle = np.triu(random.uniform(1, 9, (image_count, image_count)).round(2), 1)
    return pd.DataFrame(upper_triangle + upper_triangle.T, pd.Index(names, name="image"), names).reset_index()


def parse_table(kind, data, names_file=None):
    """Parse `data` as a table of `kind`, and return its contents as comparable Python values."""
    if kind == "coordinates":
        result = read_coordinates("t", data, IMAGES, names_file)
        return result.names, [name.lower() for name in result.dimensions], result.values.tolist()
    if kind == "groups":
        return read_groups("t", data, IMAGES, names_file)
    if kind in ("tags", "ticks"):
        return {tag.lower(): labels for tag, labels in read_labels("t", data, IMAGES, names_file)[1].items()}
    if kind == "answers":
        result = read_answers("t", data, IMAGES, AnswerOptions(), names_file)
        return result.names, result.keys.tolist()
    result = read_ratings("t", data, IMAGES, False, RatingOptions(), names_file)
    return result.names, [part.tolist() for part in result.average_by_pair()]


def save_to_bytes(save, *arguments, **options):
    save(buffer := io.BytesIO(), *arguments, **options)
    return buffer.getvalue()


def encode_csv(frame, **options):
    return frame.to_csv(**{"index": False} | options).encode()


def split_columns(frame):
    return {heading: np.array(column.tolist()) for heading, column in frame.items()}


def convert_to_cell_array(array):
    """Return a string `array` as an object array, which `savemat` writes as a cell array. Others are unchanged."""
    return array.astype(object) if array.dtype.kind == "U" else array


def add_windows_paths(frame):
    return frame.map(lambda cell: f"C:\\study\\{cell}" if str(cell).endswith(".jpg") else cell)


def uppercase_headings(frame):
    """Return `frame` with each heading that is not an image name in upper case and padded with spaces."""
    return frame.rename(columns=lambda heading: heading if IMAGES.find(heading) else f" {heading.upper()} ")


ENCODERS = {
    "tsv": lambda frame: encode_csv(frame, sep="\t"),
    "German Excel": lambda frame: (
        b"\xef\xbb\xbf" + encode_csv(frame, sep=";", decimal=",", lineterminator="\r\n")
    ),
    "title and empty rows": lambda frame: b"My study\n\n" + encode_csv(frame, lineterminator="\n\n"),
    "trailing commas": lambda frame: encode_csv(frame).replace(b"\n", b",\n"),
    "trailing commas below the header": lambda frame: (
        encode_csv(frame).replace(b"\n", b",\n").replace(b",\n", b"\n", 1)
    ),
    "pandas": lambda frame: encode_csv(frame, index=True),
    "R": lambda frame: encode_csv(
        frame.rename(lambda row: str(row + 1)), index=True, quoting=csv.QUOTE_NONNUMERIC
    ),
    "case and spaces": lambda frame: encode_csv(uppercase_headings(frame)),
    "Windows paths": lambda frame: encode_csv(add_windows_paths(frame)),
    "first column last": lambda frame: encode_csv(frame[[*frame.columns[1:], frame.columns[0]]]),
    "xlsx": lambda frame: save_to_bytes(
        frame.to_excel, startrow=1, startcol=1, engine_kwargs={"options": {"strings_to_formulas": False}}
    ),
    "Parquet": lambda frame: frame.to_parquet(),
}
COLUMN_ENCODERS = {
    "npz": lambda frame: save_to_bytes(np.savez, **split_columns(frame)),
    "record array": lambda frame: save_to_bytes(
        np.save, np.rec.fromarrays(split_columns(frame).values(), names=list(frame))
    ),
    "MATLAB struct": lambda frame: save_to_bytes(
        savemat, {"t": {key: convert_to_cell_array(column) for key, column in split_columns(frame).items()}}
    ),
    "MATLAB cells": lambda frame: save_to_bytes(
        savemat, {"t": np.array([list(frame), *frame.to_numpy().tolist()], object)}, do_compression=True
    ),
}
KINDS = ["coordinates", "groups", "tags", "ticks", "answers", "pairs", "matrix"]


def get_encoders(kind):
    return ENCODERS if kind == "matrix" else ENCODERS | COLUMN_ENCODERS


@st.composite
def draw_frame(draw, kind):
    stems = draw(st.lists(st.sampled_from(STEMS), min_size=4, max_size=6, unique=True))
    names = stems if draw(st.booleans()) else [f"{stem}.jpg" for stem in stems]
    return make_frame(kind, names, np.random.default_rng(draw(st.integers(0, 99))))


@pytest.mark.parametrize("kind", KINDS)
@settings(HYPOTHESIS_SETTINGS, max_examples=8)
@given(st.data())
def test_all_formats_match_canonical_csv(kind, data):
    frame = data.draw(draw_frame(kind))
    expected = parse_table(kind, encode_csv(frame))
    for name, encode in get_encoders(kind).items():
        assert parse_table(kind, encode(frame)) == expected, name


@pytest.mark.parametrize("kind", ["coordinates", "groups", "tags", "ticks"])
@settings(HYPOTHESIS_SETTINGS, max_examples=5)
@given(st.data())
def test_names_file_replaces_image_column(kind, data):
    frame = data.draw(draw_frame(kind))
    names_file, unnamed_frame = (
        ("names", "\n".join(frame.image).encode()),
        frame.drop(columns="image"),
    )
    for encode in (
        encode_csv,
        ENCODERS["pandas"],
        ENCODERS["Parquet"],
        COLUMN_ENCODERS["npz"],
        COLUMN_ENCODERS["MATLAB struct"],
    ):
        assert parse_table(kind, encode(unnamed_frame), names_file) == parse_table(kind, encode_csv(frame))


@pytest.mark.parametrize("kind", KINDS)
@HYPOTHESIS_SETTINGS
@given(st.data())
def test_corrupt_file_is_read_or_error_names_file(kind, data):
    encode = data.draw(st.sampled_from([*get_encoders(kind).values()]))
    corrupt = bytearray(encode(make_frame(kind, list(IMAGES)[:4], np.random.default_rng(0))))
    for _ in range(data.draw(st.integers(1, 3))):
        offset = data.draw(st.integers(0, len(corrupt)))
        corrupt[offset : offset + data.draw(st.sampled_from([0, 1, 1, 1, 9]))] = data.draw(
            st.binary(max_size=1)
        )
    try:
        parse_table(kind, bytes(corrupt))
    except InputError as error:
        assert str(error).startswith(("t:", "t,"))


NAMES = ["#3 rock.jpg", "007.jpg", "NA.jpg", "01.jpg"]
NAMES_FILE = ("names", b"# In order\n#3 rock\n007\nNA\n01\n")
TRIPLETS = np.array([[0, 1, 2], [3, 2, 0]])
MATRIX = np.array([[0, 1, 2, 3], [1, 0, 4, 5], [2, 4, 0, 6], [3, 5, 6, 0.0]])
ARRAY_ENCODERS = {
    "npz": lambda **arrays: save_to_bytes(np.savez, **arrays),
    "mat": lambda **arrays: save_to_bytes(
        savemat, {key: convert_to_cell_array(np.array(values)) for key, values in arrays.items()}
    ),
    "mat with padded text": lambda **arrays: save_to_bytes(savemat, arrays),
}


@pytest.mark.parametrize("has_names_array", [True, False])
@pytest.mark.parametrize("format", ARRAY_ENCODERS)
def test_matrix_takes_names_from_array_or_names_file(format, has_names_array):
    def encode_arrays(**arrays):
        return ARRAY_ENCODERS[format](**arrays, **({"names": NAMES} if has_names_array else {}))

    names_file = None if has_names_array else NAMES_FILE
    points = parse_table(
        "coordinates", encode_arrays(X=MATRIX[:, :2], dimensions=["radius", "y"]), names_file
    )
    assert points == (NAMES, ["radius", "y"], MATRIX[:, :2].tolist())
    frame = pd.DataFrame(MATRIX, NAMES, NAMES).reset_index(names="image")
    assert parse_table("matrix", encode_arrays(D=MATRIX), names_file) == parse_table(
        "matrix", encode_csv(frame)
    )
    answers = read_answers(
        "t", encode_arrays(T=TRIPLETS + 1.0), IMAGES, AnswerOptions(order="anchor-near-far"), names_file
    )
    assert np.take(answers.names, answers.items).tolist() == np.take(NAMES, TRIPLETS).ravel().tolist()
    assert parse_table("groups", encode_arrays(group=[1, 1, 2, 7]), names_file) == dict(
        zip(NAMES, "1127", strict=True)
    )
    labels = parse_table("ticks", encode_arrays(Y=np.eye(4)[:, :2], columns=["red", "round"]), names_file)
    assert labels["round"] == {name: name == "007.jpg" for name in NAMES}


@pytest.mark.parametrize("header", [b"", b"Group\n", b"My study\ngroup\n"])
def test_single_column_with_names_file_keeps_spaces_and_commas(header):
    groups = parse_table("groups", header + b"rock 1\nrock 2,\nNA\nrock, wet\n", NAMES_FILE)
    assert groups == dict(zip(NAMES, ["rock 1", "rock 2", "na", "rock, wet"], strict=True))


def test_headings_mangled_by_r_and_matlab_resolve():
    for header in ("X01.jpg,café.au.lait.jpg,X7.jpg", "x01_jpg,caf_AuLait_jpg,x7_jpg"):
        data = f",{header}\n01.jpg,0,1,2\ncafé au lait.jpg,1,0,3\n7.jpg,2,3,0\n".encode()
        names, (_, values, _) = parse_table("matrix", data)
        assert (names, values) == (["01.jpg", "7.jpg", "café au lait.jpg"], [2, 1, 3])


@pytest.mark.parametrize("sequence_type", [list, np.array])
@pytest.mark.parametrize(
    "encode", [encode_csv, pd.DataFrame.to_parquet, lambda frame: frame.to_json(orient="records").encode()]
)
def test_list_cells_of_data_frame_are_parsed(encode, sequence_type):
    tags = parse_table(
        "tags", encode(pd.DataFrame({"image": ["7"], "tags": [sequence_type(["café", "big bird"])]}))
    )
    assert list(tags) == ["café", "big bird"]
    ranking = pd.DataFrame({"probe": ["NA.jpg"], "ranking": [sequence_type(["007", "01"])]})
    assert parse_table("answers", encode(ranking))[0] == ["007.jpg", "01.jpg", "NA.jpg"]


def test_parquet_vector_column_expands_to_dimensions():
    data = pd.DataFrame({"image": NAMES, "v": list(MATRIX[:, :2] / 3)}).to_parquet()
    assert parse_table("coordinates", data) == (NAMES, ["v1", "v2"], (MATRIX[:, :2] / 3).tolist())


def test_large_table_is_packed_and_keeps_its_cells(monkeypatch):
    values = np.random.default_rng(0).normal(size=(4, 20))
    data = encode_csv(pd.DataFrame(values, NAMES).add_prefix("d").assign(note="", kind="rock"), index=True)
    unpacked = table.read_table("t", data)
    monkeypatch.setattr(table, "MAX_BUFFERED_CELLS", 30)
    packed = table.read_table("t", data)
    assert not isinstance(packed.columns[0], list)
    for column, expected in zip(packed.columns, unpacked.columns, strict=True):
        assert list(column) == [column[row] for row in range(len(column))] == expected
        assert (column[-1], column[1:]) == (expected[-1], expected[1:])


def test_dimension_limit_is_enforced_from_first_rows():
    def make_table(width):
        header = ",".join(f"d{index}" for index in range(width))
        return f",image,{header}\n0,7.jpg{',1' * width}\n".encode()

    assert len(parse_table("coordinates", make_table(1000))[1]) == 1000
    rows = b"".join(b"%d,7.jpg%b\n" % (row, b",1" * 1001) for row in range(1, 101))
    with pytest.raises(LimitError, match="1,001 dimensions are past the limit of 1,000"):
        parse_table("coordinates", make_table(1001) + rows + b'"never closed')


DECOMPRESSION_BOMBS = {
    "npz": lambda: save_to_bytes(np.savez_compressed, np.zeros((1000, 100))),
    "mat": lambda: save_to_bytes(savemat, {"x": np.zeros((1000, 100))}, do_compression=True),
    "sparse mat": lambda: save_to_bytes(savemat, {"x": csc_matrix((10**6, 100))}),
    "xlsx": lambda: save_to_bytes(pd.DataFrame({"image": ["a" * 9000] * 50}).to_excel),
    "Parquet": lambda: pd.DataFrame({"image": ["a" * 9000] * 50}).to_parquet(),
    "Parquet lists": lambda: pd.DataFrame({"image": [["a" * 9000] * 50]}).to_parquet(),
}


@pytest.mark.parametrize("format", DECOMPRESSION_BOMBS)
def test_decompression_bomb_is_rejected(format, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 100_000)
    data = DECOMPRESSION_BOMBS[format]()
    assert len(data) < limits.MAX_TABLE_BYTES
    with pytest.raises(LimitError, match="past the limit"):
        parse_table("coordinates", data)
