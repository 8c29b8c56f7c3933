"""Dense descriptors, and the outline, surface and structure extractors."""

import cv2
import numpy as np
import pytest

from kinspace.core.arrays import DESCRIPTOR_HEADER_LENGTH
from kinspace.core.settings import Settings
from kinspace.features.dense_colour import DenseColour
from kinspace.features.dense_sift import DenseSift
from kinspace.features.derivatives import Derivatives, compute_gaussian_jet
from kinspace.features.image import Picture
from kinspace.features.outline import Outline
from kinspace.features.structure import Structure
from kinspace.features.surface import Surface

NOISE = cv2.resize(np.random.default_rng(0).integers(256, size=(48, 48, 3), dtype=np.uint8), (192, 192))
STRIPES = np.broadcast_to((128 + 100 * np.sin(np.arange(192) / 2))[None, :, None], (192, 192, 3)).astype(
    np.uint8
)


def extract_blocks(extractor, pixels):
    return extractor.load_cached(Settings()).extract(Picture(np.ascontiguousarray(pixels)))


@pytest.mark.parametrize(
    "extractor", [DenseSift(), DenseColour(), Derivatives(), Outline(), Surface(), Structure()]
)
@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (150, 200)])
def test_any_image_size_gives_finite_blocks_of_fixed_shape(extractor, shape):
    reference = extract_blocks(extractor, NOISE)
    for name, block in extract_blocks(extractor, cv2.resize(NOISE, shape[::-1])).items():
        assert block.shape == reference[name].shape and np.isfinite(block).all()


def test_sift_finds_only_horizontal_gradients_in_vertical_stripes():
    energies = (
        np.square(extract_blocks(DenseSift(), STRIPES)["dense-sift"][:, DESCRIPTOR_HEADER_LENGTH:])
        .reshape(-1, 16, 8)
        .sum(axis=1)
    )
    np.testing.assert_allclose(energies[:, [0, 4]].sum(axis=1), 1, atol=0.01)


def test_dense_colour_is_localized_and_background_has_zero_weight():
    pixels = np.full((192, 192, 3), 255, np.uint8)
    pixels[20:90, 100:170] = (255, 0, 0)
    block = extract_blocks(DenseColour(), pixels)["dense-colour"]
    x, y = np.average(block[:, :2], axis=0, weights=block[:, 2])
    assert (x, y) == pytest.approx((135 / 192, 55 / 192), abs=0.01)
    centre_descriptor = block[
        np.linalg.norm(block[:, :2] - (x, y), axis=1).argmin(), DESCRIPTOR_HEADER_LENGTH:
    ]
    # Pure red is L 53, a 80, b 67.
    np.testing.assert_allclose(centre_descriptor[[0, 1, 4, 8]], [0.53, 0, 80 / 64, 67 / 64], atol=0.02)


def test_jet_of_polynomial_equals_its_derivatives():
    y, x = np.mgrid[-20:21, -20:21].astype(np.float32)
    actual = [
        derivative[20, 20]
        for derivative in compute_gaussian_jet(2 * x + 3 * y + 4 * x * x + 5 * y * y + 6 * x * y, 2)
    ]
    assert actual == pytest.approx([2 * 2, 3 * 2, 8 * 4, 10 * 4, 6 * 4], rel=1e-3)


def test_derivatives_are_rotation_invariant_and_detect_stripes():
    original, rotated, striped = (
        extract_blocks(Derivatives(), pixels) for pixels in (NOISE, np.rot90(NOISE), STRIPES)
    )
    np.testing.assert_allclose(original["derivatives"], rotated["derivatives"], atol=0.02)
    assert original["orientation"][2] < 0.1 and striped["orientation"][2] > 0.99


def test_outline_of_ellipse_matches_its_geometry():
    pixels = cv2.ellipse(
        np.zeros((200, 200, 3), np.uint8), (100, 100), (80, 40), 30, 0, 360, (200, 90, 90), -1
    )
    area, convexity, _, _, aspect, extent, *_ = extract_blocks(Outline(), pixels)["outline"]
    assert (area, convexity, aspect, extent) == pytest.approx((np.pi * 0.08, 1, 0.5, np.pi / 4), abs=0.04)


def test_light_and_dark_specks_give_opposite_skewness():
    specks = np.random.default_rng(0).random((224, 224, 1)) < 0.02
    light, dark = (
        extract_blocks(Surface(), (128 + contrast * specks).astype(np.uint8).repeat(3, axis=2))
        for contrast in (10, -10)
    )
    assert light["bands"][3] > 1 and dark["bands"][3] < -1
    assert light["grains"][0] > light["grains"][1] and dark["grains"][0] < dark["grains"][1]
    assert np.abs(light["chroma"][:8]).max() < 0.05


def test_stripe_orientation_changes_directions_but_not_covariance():
    vertical, horizontal = (extract_blocks(Structure(), pixels) for pixels in (STRIPES, np.rot90(STRIPES)))
    np.testing.assert_allclose(
        [vertical["directions"][7:9], horizontal["directions"][7:9]], np.eye(2), atol=0.01
    )
    np.testing.assert_allclose(vertical["covariance"], horizontal["covariance"], atol=0.05)
