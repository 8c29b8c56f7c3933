"""Reading coordinate tables in every supported layout, and the errors for invalid ones."""

import io
import re
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinspace.core import limits
from kinspace.core.errors import InputError, LimitError
from kinspace.formats.coordinates import read_coordinates
from kinspace.formats.image_names import NameIndex

NAMES = ["a.jpg", "007.jpg", "NA.jpg"]
IMAGES = NameIndex([*NAMES, "1.jpg", "2.jpg", "3.jpg", "#1.jpg"])
VALUES = [[1.5, -2.0], [0.25, 4.0], [5.0, 6e-7]]
ROWS = "a.jpg,1.5,-2\n007.jpg,0.25,4\nNA.jpg,5,6e-7\n"
CANONICAL_CSV = f"image,x,y\n{ROWS}"
FRAME = pd.DataFrame(VALUES, index=NAMES, columns=["x", "y"])
IMAGE_COLUMN_FRAME = FRAME.rename_axis("image").reset_index()
SEMICOLON_CSV = IMAGE_COLUMN_FRAME.to_csv(sep=";", decimal=",", index=False)


def parse_coordinates(data):
    return read_coordinates("coords.csv", data.encode() if isinstance(data, str) else data, IMAGES)


def encode_xlsx(frame, **options):
    buffer = io.BytesIO()
    frame.to_excel(buffer, **options)
    return buffer.getvalue()


LAYOUTS = {
    "clean": CANONICAL_CSV,
    "windows": "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
    "old mac": CANONICAL_CSV.replace("\n", "\r"),
    "semicolons": SEMICOLON_CSV,
    "declared separator": f"sep=;\n{SEMICOLON_CSV}",
    "titles above semicolons": f"Rocks, 2020\nMDS, two dimensions\n{SEMICOLON_CSV}",
    "tabs": IMAGE_COLUMN_FRAME.to_csv(sep="\t", decimal=",", index=False),
    "quoted decimal commas": IMAGE_COLUMN_FRAME.to_csv(decimal=",", index=False),
    "aligned": "Rocks, 2020\n" + IMAGE_COLUMN_FRAME.to_string(index=False),
    "title": f"Rocks,,\n,,\n{CANONICAL_CSV}",
    "title as wide as the table": f"Rocks, rated, by students\n{CANONICAL_CSV}",
    "title above an unknown heading": f"Rocks, 2020\nVersion,2\nrock,x,y\n{ROWS}",
    "comments": f"# made by, say, R\n#\n{CANONICAL_CSV}# the end, at last\n",
    "header as a comment": f"# image,x,y\n{ROWS}",
    "empty rows": CANONICAL_CSV.replace("\n", "\n\n,,\n"),
    "stray spaces": CANONICAL_CSV.replace(",", " , ").replace("image", " File Name"),
    "trailing commas": CANONICAL_CSV.replace("\n", ",\n"),
    "trailing commas below the header": "rock,x,y\n" + ROWS.replace("\n", ",\n"),
    "no extensions": CANONICAL_CSV.replace(".jpg", ""),
    "no extensions or known heading": CANONICAL_CSV.replace(".jpg", "").replace("image", "rock"),
    "minus signs": CANONICAL_CSV.replace("-2", "−2"),
    "pandas' index": IMAGE_COLUMN_FRAME.to_csv(),
    "pandas' index twice": pd.read_csv(io.StringIO(IMAGE_COLUMN_FRAME.to_csv())).to_csv(),
    "a named index": IMAGE_COLUMN_FRAME.reset_index().to_csv(index=False),
    "names as index": FRAME.to_csv(),
    "names last": IMAGE_COLUMN_FRAME[["x", "y", "image"]]
    .rename(columns={"image": "rock"})
    .to_csv(index=False),
    "R's row names": FRAME.to_csv(sep=" ", index_label=False, quoting=2),
    "R's row numbers": IMAGE_COLUMN_FRAME.set_axis([1, 2, 3]).to_csv(sep=" ", index_label=False, quoting=2),
    "xlsx": encode_xlsx(IMAGE_COLUMN_FRAME, startrow=2, startcol=1),
    "xlsx with names as index": encode_xlsx(FRAME, startcol=1),
    "parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_layouts_give_same_coordinates(layout):
    result = parse_coordinates(LAYOUTS[layout])
    assert (result.names, result.dimensions, result.values.tolist()) == (NAMES, ["x", "y"], VALUES)


@pytest.mark.parametrize(
    ("text", "names", "dimensions"),
    [
        (ROWS, NAMES, ["d1", "d2"]),
        (f"Rocks\n{ROWS}", NAMES, ["d1", "d2"]),
        (f"#1.jpg,0,0\n{ROWS}", ["#1.jpg", *NAMES], ["d1", "d2"]),
        ("1,0.5\n2,0.7\n", ["1.jpg", "2.jpg"], ["d1"]),
        (f",0,1\n{ROWS}", NAMES, ["0", "1"]),
        (f"rock,1,2\n{ROWS}", NAMES, ["1", "2"]),
        (",x\na,1\n007,2\n", NAMES[:2], ["x"]),
        ("x\na 1\n007 2\n", NAMES[:2], ["x"]),
        ("image,origin,radius,novelty\na,1,2,3\n", NAMES[:1], ["origin", "radius", "novelty"]),
    ],
)
def test_dimension_names_are_inferred_from_header(text, names, dimensions):
    result = parse_coordinates(text)
    assert (result.names, result.dimensions) == (names, dimensions)


def test_text_column_is_ignored():
    result = parse_coordinates(IMAGE_COLUMN_FRAME.assign(kind=["igneous", "", "type 2"]).to_csv(index=False))
    assert (result.dimensions, result.ignored, result.lines) == (["x", "y"], ['column "kind"'], [2, 3, 4])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{CANONICAL_CSV}\n008.jpg,1,2", 'line 6: no image is named "008.jpg". The closest is'),
        (f"{CANONICAL_CSV}A,1,2", 'line 5: "a.jpg" is repeated: it already has coordinates on line 2'),
        (f"{CANONICAL_CSV},1,2", "line 5: the image's name is blank"),
        (f"{CANONICAL_CSV}1.jpg,,2", 'line 5: the cell in column "x" is blank'),
        *(
            (f"{CANONICAL_CSV}1.jpg,1,{cell}", f'line 5: "{cell}" in column "y" is not a number')
            for cell in ("abc", "NaN", "NA", "1_0", "3 cm")
        ),
        *((f"{CANONICAL_CSV}1.jpg,1,{cell}", "infinite or too large") for cell in ("-inf", "1e101", "1e999")),
        ("image,x,y\na,1,2 cm\n007,2,3 cm", 'line 2: "2 cm" in column "y"'),
        (f"{CANONICAL_CSV}1.jpg,1", "line 5: the row has 2 cells, but the table has 3 columns"),
        (f"{CANONICAL_CSV}1.jpg,1,2,3", "line 5: the row has 4 cells"),
        (f"1.jpg,1\n{ROWS}", "line 1: the row has 2 cells"),
        (f"1.jpg,abc,def\n{ROWS}", 'line 1: "abc" in column 2'),
        (f"unknown,1.5,2\n{ROWS}", 'line 1: no image is named "unknown"'),
        ("image,x\na,1,5\n007,2,5\n", "line 2: the row has 3 cells"),
        (f"image,x,\n{ROWS}", 'line 2: "-2" is in a column with no heading'),
        (f"image,x,x\n{ROWS}", 'line 1: 2 dimensions are called "x"'),
        ("image,x,y\n", "line 1: the table has no rows"),
        ("image\na.jpg\n", "line 1: the table has no coordinates"),
        ("x,y\n0.5,1\n1.5,2\n", "line 1: no column holds the names"),
        (",x\n1,0.5\n2,0.7\n", "line 1: the first column may hold row numbers or names"),
        ("image;x\na;1,5\n007;1.200\n", 'line 2: "1,5" has a comma, but "1.200" on line 3 has a point'),
        ("image\tx\na\t900\n007\t1,200\n", 'line 3: "1,200" may mean 1.200 or 1200'),
    ],
)
def test_error_names_file_line_and_cause(text, message):
    with pytest.raises(InputError, match=rf"^coords\.csv, .*{re.escape(message)}"):
        parse_coordinates(text)


def test_dimension_limit_is_enforced():
    with pytest.raises(LimitError):
        parse_coordinates("a.jpg" + ",1" * (limits.MAX_DIMENSIONS + 1))


def test_reading_csv_imports_no_heavy_library():
    script = (
        "import sys; from kinspace.formats.coordinates import NameIndex, read_coordinates\n"
        "read_coordinates('f', b'a,1', NameIndex('a'))\n"
        "assert not {'pandas', 'pyarrow', 'python_calamine', 'PIL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


TOKENS = [*',,;\t \n\n\n"#', "a.jpg", "007", "image", "x", "1", "2.5", "NA", "origin", "placed", "sep=;"]


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(TOKENS), max_size=25).map("".join) | st.binary(max_size=20))
def test_arbitrary_bytes_give_coordinates_or_error_with_file_name(data):
    try:
        result = parse_coordinates(data)
    except InputError as error:
        assert str(error).startswith("coords.csv")
    else:
        assert result.values.shape == (len(result.names), len(result.dimensions))
