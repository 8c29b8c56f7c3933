"""Reading tag labels from tables."""

import pytest

from kinspace.core.errors import InputError
from kinspace.formats.annotations import read_labels
from kinspace.formats.image_names import NameIndex


def parse_labels(text):
    return read_labels("labels.csv", text.encode(), NameIndex(["a.jpg", "b.jpg", "c.jpg", "d.jpg"]))[1]


@pytest.mark.parametrize(
    "text",
    [
        "image,tag\na.jpg,red\na.jpg,round\nb.jpg,Round\nc.jpg,\n",
        'image,tags,note\na.jpg,"red, round",blurred\nb,round,\nc.jpg,,\n',
        "a.jpg,red|round\nb.jpg,round\nc.jpg,\n",
        ",image,labels\n0,a.jpg,\"['red', 'round']\"\n1,b.jpg,['round']\n2,c.jpg,[]\n",
        "file;red;round\na.jpg;yes;1\nb.jpg;No;TRUE\nc.jpg;no;0\nd.jpg;;?\n",
        "image,red,round\na.jpg,x,x\nb.jpg,,x\nc.jpg,,\n",
    ],
)
def test_all_layouts_give_same_labels(text):
    assert parse_labels(text) == {
        "red": {"a.jpg": True, "b.jpg": False, "c.jpg": False},
        "round": {"a.jpg": True, "b.jpg": True, "c.jpg": False},
    }


def test_single_boolean_column_uses_heading_as_tag():
    assert parse_labels(",red\na.jpg,True\nb.jpg,False\n") == {"red": {"a.jpg": True, "b.jpg": False}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,red,round\na.jpg,1,0\nb.jpg,maybe,1\n", 'line 3: "maybe" in column "red" is neither'),
        ("image,red,round\na.jpg,1,0\na.jpg,0,1\n", "line 3: .* is repeated"),
        ("image,red,Red\na.jpg,1,0\n", "needs a heading of its own"),
        ("image,tag\nz.jpg,red\n", "line 2: no image is named"),
        ("image,tag\na.jpg,\n", "holds no tag"),
    ],
)
def test_invalid_file_error_names_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_labels(text)
