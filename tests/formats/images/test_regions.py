"""Parsing a region of an image from a bounding box or a mask."""

import io

import numpy as np
import pytest
from PIL import Image

from kinspace.core.errors import InputError
from kinspace.formats.images.decoder import decode_image
from kinspace.formats.images.regions import decode_mask_region, parse_box_region, read_upright_size


def encode_pixels(pixels, format="PNG", orientation=1):
    buffer, exif = io.BytesIO(), Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels.astype(np.uint8)).save(buffer, format, exif=exif)
    return buffer.getvalue()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "expected"), [(1, (600, 400)), (6, (400, 600))])
def test_image_size_accounts_for_exif_orientation(format, orientation, expected):
    data = encode_pixels(np.zeros((400, 600)), format, orientation)
    assert read_upright_size(data, decode_image(data, 32).size) == expected


def test_box_and_equivalent_mask_give_same_region():
    mask = np.zeros((224, 224))
    mask[10:50, 100:200] = 1
    assert parse_box_region("200, 20, 400, 100", (448, 448)) == pytest.approx(mask)
    assert decode_mask_region(encode_pixels(mask), (448, 448)) == pytest.approx(mask)


@pytest.mark.parametrize("box", ["1,2,3", "a,b,c,d", "0,0,61,40", "5,5,5,9", "-1,0,9,9", "0,0,nan,9"])
def test_invalid_box_is_rejected(box):
    with pytest.raises(InputError, match="LEFT,TOP,RIGHT,BOTTOM"):
        parse_box_region(box, (60, 40))


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (encode_pixels(np.ones((60, 40))), "proportions"),
        (encode_pixels(np.zeros((40, 60))), "all black"),
        (b"text", "the mask: "),
    ],
    ids=["rotated", "black", "text"],
)
def test_invalid_mask_is_rejected(mask, cause):
    with pytest.raises(InputError, match=cause):
        decode_mask_region(mask, (60, 40))
