"""A picture's foreground and patch grid, and the colour and texture extractors."""

import numpy as np
import pytest
from skimage.color import rgb2lab

from kinspace.core.settings import Settings
from kinspace.features.colour import Colour
from kinspace.features.dinov2 import Dinov2
from kinspace.features.image import Picture
from kinspace.features.texture import Texture, compute_pattern_histogram


def draw_ring(background):
    """Return (128, 128, 3) pixels of a red square whose hole and surroundings have the level `background`."""
    pixels = np.full((128, 128, 3), background, np.uint8)
    pixels[32:96, 32:96] = (200, 30, 30)
    pixels[56:72, 56:72] = background
    return pixels


def test_foreground_excludes_only_background_connected_to_uniform_border():
    expected = np.zeros((128, 128))
    expected[32:96, 32:96] = 1
    np.testing.assert_array_equal(Picture(draw_ring(255)).foreground, expected)
    assert Picture(np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)).foreground.all()
    assert Picture(np.zeros((50, 50, 3), np.uint8)).foreground.all()


def test_lab_block_describes_foreground():
    pixels = draw_ring(255)
    pixels[56:72, 56:72] = (200, 30, 30)
    lab = Colour().load(Settings()).extract(Picture(pixels))["lab"].reshape(3, 7) * [[100], [255], [255]]
    np.testing.assert_allclose(lab[:, 0], rgb2lab(pixels[40, 40]), atol=1)
    np.testing.assert_allclose(lab[:, 1], 0, atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "expected"), [((50, 50), (11, 11)), ((170, 256), (9, 13)), ((9000, 3), (20, 6))]
)
def test_grid_keeps_aspect_ratio_up_to_limit(shape, expected):
    assert Picture(np.zeros((*shape, 3), np.uint8)).compute_grid_shape(121) == expected


@pytest.mark.parametrize("shape", [(1, 1), (1, 3000), (700, 2)])
def test_any_image_shape_gives_finite_blocks(shape):
    picture = Picture(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8))
    for extractor in (Dinov2(), Colour(), Texture()):
        assert all(
            np.isfinite(block).all() for block in extractor.load_cached(Settings()).extract(picture).values()
        )


@pytest.mark.parametrize("step", [1, 2])
def test_lbp_histogram_matches_reference(step):
    grey = np.random.default_rng(step).integers(6, size=(14, 17), dtype=np.uint8)
    mask = np.zeros_like(grey)
    mask[step:-step, step:-step] = 1
    counts = np.zeros(10)
    for y, x in np.argwhere(mask):
        offsets = (
            np.round([(np.sin(angle), np.cos(angle)) for angle in np.arange(8) * np.pi / 4]).astype(int)
            * step
        )
        bits = [grey[y + dy, x + dx] >= grey[y, x] for dy, dx in offsets]
        counts[sum(bits) if sum(bits[i] != bits[i - 1] for i in range(8)) <= 2 else 9] += 1
    np.testing.assert_allclose(compute_pattern_histogram(grey, mask, step), counts / counts.sum(), rtol=1e-6)
