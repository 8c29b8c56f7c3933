"""Reading image metadata from tables."""

import pytest

from kinspace.core.errors import InputError
from kinspace.formats.annotations import read_metadata
from kinspace.formats.image_names import NameIndex

IMAGES = NameIndex(["a.jpg", "b.jpg"])
CELLS = {"sku": ["007", "12"], "price": ["19.5", ""], "country": ["NA", "FR"], "added": ["2024-06-30", ""]}


def parse_metadata(content, known_kinds=None, **options):
    return read_metadata("shop.csv", content.encode(), IMAGES, known_kinds=known_kinds or {}, **options)


@pytest.mark.parametrize(
    "text",
    [
        "image,sku,price,country,added\na.jpg,007,19.5,NA,2024-06-30\nb.jpg,12,,FR,\n",
        "\ufeffSpring range\n\nsku;price;country;added;Photo\n007;19,5;NA;2024-06-30;C:\\x\\A.JPG\n12;NA;FR;;b\n",
        ",image,sku,price,country,added,\n0,a.jpg,007,19.5,NA,2024-06-30,\n1,b.jpg,12,n/a,FR,NA,\n",
    ],
)
def test_all_layouts_give_same_metadata(text):
    table = parse_metadata(text)
    assert (table.names, table.cells) == (["a.jpg", "b.jpg"], CELLS)
    assert list(table.kinds.values()) == ["text", "number", "text", "date"]


def test_name_column_is_not_mistaken_for_image_column():
    assert parse_metadata("name,shot\nBoot,a.jpg\nClog,b.jpg\n").cells == {"name": ["Boot", "Clog"]}


def test_integer_beyond_float_precision_stays_text():
    assert parse_metadata("image,ean\na.jpg,12345678901234567\nb.jpg,1\n").kinds == {"ean": "text"}


def test_existing_column_keeps_its_kind_and_heading():
    assert parse_metadata("image,SIZE\na.jpg,38\n", {"size": "text"}).kinds == {"size": "text"}
    with pytest.raises(InputError, match=r'shop.csv, line 3: "XL" is not a number.*--text'):
        parse_metadata("image,size\na.jpg,38\nb.jpg,XL\n", {"size": "number"})
    assert parse_metadata(
        "image,size\na.jpg,38\nb.jpg,XL\n", {"size": "number"}, text_headings=["Size"]
    ).kinds == {"size": "text"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image,x\na.jpg,1\nc.jpg,2\n", 'line 3: no image is named "c.jpg"'),
        ("image,x\na.jpg,1\na.jpg,2\n", "line 3: .* is repeated"),
        ("image,x,X\na.jpg,1,2\n", "line 1: .* needs a heading of its own"),
        ('image,x\na.jpg,"1,234"\n', "line 2: .* may mean 1.234 or 1234"),
        ("image\na.jpg\n", "no column beside"),
    ],
)
def test_invalid_file_error_names_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_metadata(text)


def test_skip_missing_skips_rows_of_unknown_images():
    table = parse_metadata("image,x\nc.jpg,1\nb.jpg,2\n", skip_missing=True)
    assert (table.names, table.cells, table.skipped) == (["b.jpg"], {"x": ["2"]}, 1)


@pytest.mark.parametrize("cells", [("1,200.5", "7.25"), ("1.200,5", "7,25"), ("1\u202f200,5", "7,25")])
def test_numbers_with_thousands_separators_are_parsed(cells):
    table = parse_metadata("image;price\na.jpg;{}\nb.jpg;{}\n".format(*cells))
    assert (table.kinds, table.cells) == ({"price": "number"}, {"price": ["1200.5", "7.25"]})
