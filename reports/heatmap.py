"""Rendering of a heat map as an overlay on its image."""

import io

import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from ..core.arrays import Matrix
from ..formats.images.discovery import KINSPACE_PNG_TEXT

HEATMAP_SIDE = 512

_POSITIVE_COLOUR, _NEGATIVE_COLOUR = (225, 30, 20), (20, 90, 230)
_OPACITY = 0.75


def draw_heatmap(image: Image.Image, cells: Matrix, box: tuple[slice, slice]) -> bytes:
    """Return a PNG of `image` with `cells` as a heat map and `box` outlined. Its area is about `HEATMAP_SIDE`².

    `cells` is (rows, columns), and `box` has a row slice and a column slice of it. The image is converted to greyscale,
    so that all colour comes from the heat map.
    """
    scale = min(HEATMAP_SIDE / (image.width * image.height) ** 0.5, 8 * HEATMAP_SIDE / max(image.size))
    width, height = size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    grey = (
        np.asarray(image.convert("L").resize(size, Image.Resampling.BICUBIC))[..., None] * np.float32(0.8)
        + 51
    )
    normalized = Image.fromarray((cells / (np.abs(cells).max() or 1)).astype(np.float32))
    heat = np.asarray(normalized.resize(size, Image.Resampling.BILINEAR))[..., None]
    colours = np.where(heat > 0, _POSITIVE_COLOUR, _NEGATIVE_COLOUR).astype(np.float32)
    overlay = Image.fromarray((grey + _OPACITY * np.abs(heat) ** 0.7 * (colours - grey)).astype(np.uint8))

    left, top, right, bottom = convert_box_to_pixels(box, cells.shape, (width, height))
    draw, corners = ImageDraw.Draw(overlay), (left, top, right - 1, bottom - 1)
    draw.rectangle(corners, outline="black", width=4)
    draw.rectangle(corners, outline="yellow", width=2)
    buffer, metadata = io.BytesIO(), PngInfo()
    metadata.add_text(*KINSPACE_PNG_TEXT)
    overlay.save(buffer, "PNG", compress_level=1, pnginfo=metadata)
    return buffer.getvalue()


def convert_box_to_pixels(
    box: tuple[slice, slice], lattice_shape: tuple[int, ...], image_size: tuple[int, int]
) -> tuple[int, int, int, int]:
    """Convert `box` from lattice cells to (left, top, right, bottom) in pixels, rounded outwards.

    `lattice_shape` is (rows, columns), and `image_size` is (width, height).
    """
    (rows, columns), (width, height) = box, image_size
    return (
        columns.start * width // lattice_shape[1],
        rows.start * height // lattice_shape[0],
        -(-columns.stop * width // lattice_shape[1]),
        -(-rows.stop * height // lattice_shape[0]),
    )
