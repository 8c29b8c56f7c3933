"""Image regions that users specify as a box or a mask, in the pixel coordinates of the upright image."""

import math

import numpy as np
from PIL.ExifTags import Base

from ...core.arrays import DECODED_SIDE, Matrix
from ...core.errors import ImageError, InputError
from .decoder import Size, decode_image, read_header
from .discovery import detect_image_format
from .pillow_settings import use_own_pillow_settings


@use_own_pillow_settings
def read_upright_size(data: bytes, decoded_size: Size) -> Size:
    """Return the full width and height of an image that `decode_image` oriented and downscaled to `decoded_size`."""
    image_format = detect_image_format(data)
    assert image_format is not None
    with read_header(data, image_format) as image:
        width, height = image.size
        if decoded_size[0] != decoded_size[1]:
            is_transposed = (width > height) != (decoded_size[0] > decoded_size[1])
        else:
            is_transposed = (
                width != height
                and image_format == "JPEG"
                and image.getexif().get(Base.Orientation) in (5, 6, 7, 8)
            )
    return (height, width) if is_transposed else (width, height)


def parse_box_region(box: str, size: Size) -> Matrix:
    """Return the fraction of each lattice cell that `box` covers, with the shape (DECODED_SIDE, DECODED_SIDE).

    `box` is "LEFT,TOP,RIGHT,BOTTOM" in the pixels of an image of `size`.
    """
    try:
        left, top, right, bottom = map(float, box.split(","))
    except ValueError:
        raise InputError(f'the box "{box}" must be four numbers: LEFT,TOP,RIGHT,BOTTOM, in pixels.') from None
    if not (0 <= left < right <= size[0] and 0 <= top < bottom <= size[1]):
        raise InputError(
            f"the box {box} must lie inside the image of {size[0]} × {size[1]} pixels, "
            "as LEFT,TOP,RIGHT,BOTTOM from its top left corner."
        )

    def compute_coverage(start: float, end: float, length: int) -> Matrix:
        return np.diff(np.linspace(0, length, DECODED_SIDE + 1).clip(start, end)) * DECODED_SIDE / length

    return np.outer(compute_coverage(top, bottom, size[1]), compute_coverage(left, right, size[0]))


def decode_mask_region(data: bytes, size: Size) -> Matrix:
    """Decode a mask to (height, width) weights, from 0 for black to 1 for its lightest grey.

    The mask may have any size with the aspect ratio of `size`.
    """
    try:
        mask = decode_image(data, DECODED_SIDE)
    except ImageError as error:
        raise ImageError(f"the mask: {error}") from error
    width, height = read_upright_size(data, mask.size)
    if not math.isclose(width / height, size[0] / size[1], rel_tol=0.02):
        raise InputError(
            f"the mask has {width} × {height} pixels, which are not the proportions of the image's "
            f"{size[0]} × {size[1]}."
        )
    grey_levels = np.asarray(mask).max(axis=2)
    if not grey_levels.any():
        raise InputError("the mask is all black. Paint the region white.")
    return grey_levels / grey_levels.max()
