"""Decoding in a user's process, whose Pillow settings neither change nor affect the result."""

import io
import subprocess
import sys

import pillow_heif
import pytest
from PIL import Image, ImageFile

from kinspace.core.errors import ImageError
from kinspace.formats.images.decoder import decode_image
from kinspace.formats.images.regions import read_upright_size

SCRIPT = """
import logging, sys, warnings
import sklearn.base
from PIL import Image, ImageFile

def get_state():
    return (
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, Image.core.get_block_size(), dict(Image.OPEN),
        dict(Image.EXTENSION), list(logging.getLogger("PIL").handlers), list(warnings.filters),
    )

Image.init()
expected = get_state()
import kinspace
assert [image.shape for image in kinspace.ImageDecoder().transform(sys.argv[1:])] == [(40, 60, 3)] * 2
assert get_state() == expected
"""
IMAGE = Image.linear_gradient("L").resize((60, 40)).convert("RGB")


def encode_image(image, format):
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def test_decoder_leaves_global_state_unchanged(tmp_path):
    IMAGE.save(tmp_path / "a.tiff")
    pillow_heif.from_pillow(IMAGE).save(tmp_path / "b.heic")
    subprocess.run([sys.executable, "-c", SCRIPT, *tmp_path.iterdir()], check=True)


@pytest.mark.parametrize("format", ["JPEG", "TIFF", "AVIF"])
def test_lower_pixel_limit_of_user_does_not_apply(monkeypatch, format):
    data = encode_image(IMAGE, format)
    expected = decode_image(data, 16)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert decode_image(data, 16).tobytes() == expected.tobytes()
    assert read_upright_size(data, expected.size) == (60, 40)
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize("user_limit", [None, 100])
def test_own_size_limit_applies_with_any_user_limit(monkeypatch, user_limit):
    data = encode_image(Image.new("1", (1_000_001, 1)), "PNG")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", user_limit)
    with pytest.raises(ImageError, match="past the limit"):
        decode_image(data, 16)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP"])
def test_truncated_file_is_rejected_despite_load_truncated_images(monkeypatch, format):
    data = encode_image(IMAGE, format)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(ImageError, match="truncated"):
        decode_image(data[: len(data) * 9 // 10], 16)
