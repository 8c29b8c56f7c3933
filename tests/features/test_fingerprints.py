import itertools

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.icons import draw_factorial_icons, draw_icon, encode_image, scale_image
from support.sites import make_noise_image

from kinspace.core.errors import ImageError
from kinspace.features.fingerprints import compute_fingerprint, compute_picture_fingerprint, is_same_picture
from kinspace.models.extractor_spec import decode_to_picture

COPIES = {
    "jpeg-50": lambda image: encode_image(image, "JPEG", quality=50),
    "webp": lambda image: encode_image(image, "WEBP"),
    "gif": lambda image: encode_image(image, "GIF"),
    "quarter": lambda image: encode_image(scale_image(image, 0.25)),
    "half-jpeg": lambda image: encode_image(scale_image(image, 0.5, Image.Resampling.BILINEAR), "JPEG"),
    "enlarged": lambda image: encode_image(scale_image(image, 3.3), "JPEG"),
}
EDITS = {
    "mirror": ImageOps.mirror,
    "tinted": lambda image: Image.fromarray((np.asarray(image) * [1, 1, 0.9]).astype(np.uint8)),
    "darker": lambda image: image.point(lambda level: level * 0.92),
    "cropped": lambda image: ImageOps.crop(image, 8),
    "stretched": lambda image: image.resize((image.width, image.height * 5 // 4)),
}


def is_copy(image, data):
    first, second = compute_fingerprint(encode_image(image)), compute_fingerprint(data)
    assert is_same_picture(first, second) == is_same_picture(second, first)
    return is_same_picture(first, second)


@pytest.mark.parametrize("encode_copy", COPIES.values(), ids=COPIES)
def test_reencoded_or_resized_copy_is_same_picture(pebbles, encode_copy):
    images = [*map(Image.open, pebbles.files[:4]), draw_icon((1, 0, 1, 1, 1))]
    images.append(images[0].resize((333, 190)))
    assert [is_copy(image, encode_copy(image)) for image in images] == [True] * 6


@pytest.mark.parametrize("edit_image", EDITS.values(), ids=EDITS)
def test_edited_image_is_different_picture(pebbles, edit_image):
    images = list(map(Image.open, pebbles.files[:4]))
    assert [is_copy(image, encode_image(edit_image(image))) for image in images] == [False] * 4


@pytest.mark.parametrize("side", [48, 128, 600])
def test_factorial_stimuli_are_different_pictures(side):
    fingerprints = [compute_fingerprint(encode_image(icon)) for icon in draw_factorial_icons(side).values()]
    assert not any(is_same_picture(*pair) for pair in itertools.combinations(fingerprints, 2))


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (640, 480)])
def test_decoded_picture_has_same_fingerprint(size):
    data = make_noise_image(0, size)
    fingerprint = compute_fingerprint(data)
    assert fingerprint == compute_picture_fingerprint(decode_to_picture(data))
    assert len(fingerprint) < 4096
    assert not is_same_picture(fingerprint, compute_fingerprint(make_noise_image(1, size)))


def test_invalid_input_raises():
    with pytest.raises(ImageError):
        compute_fingerprint(b"not an image")
    with pytest.raises(ValueError, match="not a fingerprint"):
        is_same_picture(b"", compute_fingerprint(make_noise_image(0)))
