"""Reading feature vectors and image groups from files."""

import io

import numpy as np
import pytest

from kinspace.core import limits
from kinspace.core.errors import InputError, LimitError
from kinspace.formats.annotations import read_groups
from kinspace.formats.coordinates import read_vectors
from kinspace.formats.image_names import NameIndex

NAMES = ["b.jpg", "a.jpg", "c.jpg"]
IMAGES = NameIndex(sorted(NAMES))
NAMES_FILE = ("names.txt", "\n".join(NAMES).encode())
VALUES = np.array([[1.5, 2], [3, 4], [5, 6]])


def save_to_bytes(save, *arrays, **named_arrays):
    save(buffer := io.BytesIO(), *arrays, **named_arrays)
    return buffer.getvalue()


VECTOR_FILES = {
    "csv": (b"image,x,y\nb,1.5,2\na,3,4\nc,5,6\n", None),
    "npy": (save_to_bytes(np.save, VALUES), NAMES_FILE),
    "text": (save_to_bytes(np.savetxt, VALUES), NAMES_FILE),
    "pandas": (b",0,1\n0,1.5,2\n1,3,4\n2,5,6\n", NAMES_FILE),
    "npz": (save_to_bytes(np.savez_compressed, labels=["x", "y", "z"], names=NAMES, features=VALUES), None),
    "npz-listed": (save_to_bytes(np.savez, VALUES), NAMES_FILE),
    "npz-by-name": (save_to_bytes(np.savez, **dict(zip(NAMES, VALUES, strict=True))), None),
}
INVALID_VECTOR_FILES = {
    "--names": (save_to_bytes(np.save, VALUES), None),
    "2 rows, but names.txt has 3": (save_to_bytes(np.save, VALUES[:2]), NAMES_FILE),
    "row 2: column 2 holds nan": (save_to_bytes(np.save, np.where(VALUES == 4, np.nan, VALUES)), NAMES_FILE),
    "Python objects": (save_to_bytes(np.savez, names=np.array(NAMES, object), features=VALUES), None),
    "one matrix": (save_to_bytes(np.savez, VALUES, VALUES), NAMES_FILE),
    'row 3: no image is named "d"': (save_to_bytes(np.savez, names=["a", "b", "d"], features=VALUES), None),
}


@pytest.mark.parametrize("format", VECTOR_FILES)
def test_all_formats_give_same_vectors(format):
    vectors = read_vectors("own", VECTOR_FILES[format][0], IMAGES, VECTOR_FILES[format][1])
    assert (vectors.names, vectors.values.tolist()) == (NAMES, VALUES.tolist())


@pytest.mark.parametrize("cause", INVALID_VECTOR_FILES)
def test_invalid_vector_file_error_names_cause(cause):
    with pytest.raises(InputError, match=cause):
        read_vectors("own", INVALID_VECTOR_FILES[cause][0], IMAGES, INVALID_VECTOR_FILES[cause][1])


def test_feature_column_limit_is_enforced():
    def make_table(width):
        return ",".join(
            [*(f"f{index}" for index in range(width)), "image\n1", *"1" * (width - 1), "a.jpg"]
        ).encode()

    assert read_vectors("own", make_table(limits.MAX_FEATURES), IMAGES, None).values.shape == (
        1,
        limits.MAX_FEATURES,
    )
    with pytest.raises(LimitError, match="20,000"):
        read_vectors("own", make_table(limits.MAX_FEATURES + 1), IMAGES, None)


@pytest.mark.parametrize(
    "text",
    [
        "image,group\na.jpg,007\nb.jpg,x\nc.jpg,\n",
        "a,007\nb,X\nc,\n",
        "Group;note;stone\n007;1;a\nx;2;b\n;3;c\n",
        ",file,object\n0,a,007\n1,b,x\n2,c,\n",
    ],
)
def test_all_layouts_give_same_groups(text):
    assert read_groups("groups", text.encode(), IMAGES) == {"a.jpg": "007", "b.jpg": "x", "c.jpg": ""}


def test_ambiguous_group_column_raises():
    with pytest.raises(InputError, match='Head it "group"'):
        read_groups("groups", b"image,site,object\na,x,y\n", IMAGES)
