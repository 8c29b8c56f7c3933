"""The thesis's extractors: colour histograms, HOG, LBP and SIFT."""

import cv2
import numpy as np
import pytest
from pydantic import ValidationError
from scipy.spatial.distance import cdist

from kinspace.core.arrays import DESCRIPTOR_HEADER_LENGTH
from kinspace.core.settings import Settings
from kinspace.features.histograms import ColourHistogram, LocalColourHistogram
from kinspace.features.hog import Hog, HogBlocks
from kinspace.features.image import Picture
from kinspace.features.lbp import Lbp
from kinspace.features.sift import Sift
from kinspace.models.extractor_spec import ExtractorSpec

NOISE = np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8)
SMOOTH_NOISE = cv2.resize(NOISE[:20, :20], (128, 128), interpolation=cv2.INTER_CUBIC)


def extract_block(extractor, pixels):
    pixels = np.ascontiguousarray(pixels if pixels.ndim == 3 else np.dstack([pixels] * 3), np.uint8)
    [block] = extractor.load_cached(Settings()).extract(Picture(pixels)).values()
    return block


def count_colours(pixels, bins):
    return np.histogramdd(pixels.reshape(-1, 3), bins, [(0, 256)] * 3)[0].ravel()


@pytest.mark.parametrize(
    ("extractor", "name", "shape"),
    [
        (ColourHistogram(), "chg", (64,)),
        (ColourHistogram(bins=3), "chg(bins=3)", (27,)),
        (LocalColourHistogram(), "chl", (256,)),
        (Hog(), "hog-2x2", (8100,)),
        (Hog(cells=3, size=32), "hog-3x3(size=32)", (324,)),
        (HogBlocks(), "hog-blocks", (225, DESCRIPTOR_HEADER_LENGTH + 36)),
        (Lbp(radius=2), "lbp-2-16", (18,)),
        (Lbp(radius=3, points=8), "lbp-3-8", (10,)),
        (Sift(peak=3), "sift-points(peak=3.0)", (128, DESCRIPTOR_HEADER_LENGTH + 128)),
    ],
)
def test_any_image_gives_storable_block_of_fixed_shape_and_drawing(extractor, name, shape):
    spec = ExtractorSpec.from_extractor(extractor, Settings())
    assert spec.shapes == {name: shape}
    assert spec.probe[name].any()
    for pixels in (np.zeros((1, 1, 3), np.uint8), SMOOTH_NOISE[:40]):
        block = extract_block(extractor, pixels)
        stored = spec.deserialize_blocks([spec.serialize_blocks({name: block})])[name][0]
        np.testing.assert_allclose(stored, block, rtol=1e-3, atol=1e-7, equal_nan=False)
        drawing = extractor.draw_visualization(Picture(pixels))
        assert (drawing.shape, drawing.dtype) == ((256, 256, 3), np.uint8)
    assert drawing.std() > 5


def test_colour_histograms_match_numpy():
    np.testing.assert_allclose(
        extract_block(ColourHistogram(bins=3), NOISE), count_colours(NOISE, 3) / 128**2
    )
    starts = range(0, 128, 10)
    tiles = [count_colours(NOISE[y : y + 10, x : x + 10], 4) for y in starts for x in starts]
    np.testing.assert_allclose(extract_block(LocalColourHistogram(block=10), NOISE), np.ravel(tiles) / 128**2)


def test_drawing_of_histogram_has_same_histogram():
    extractor = LocalColourHistogram(block=32)
    np.testing.assert_array_equal(
        extract_block(extractor, extractor.draw_visualization(Picture(SMOOTH_NOISE))),
        extract_block(extractor, SMOOTH_NOISE),
    )


def test_oversized_histogram_is_rejected():
    with pytest.raises(ValidationError, match="fewer bins or larger blocks"):
        LocalColourHistogram(bins=16, block=10)


@pytest.mark.parametrize("cells", [2, 3])
def test_ramp_fills_one_hog_orientation_per_block(cells):
    horizontal_ramp = np.tile(np.arange(128), (128, 1))
    for ramp, orientation in (
        (horizontal_ramp, 0),
        (horizontal_ramp + horizontal_ramp.T, 2),
        (horizontal_ramp.T, 4),
    ):
        blocks = extract_block(Hog(cells=cells), ramp).reshape(17 - cells, 17 - cells, cells**2, 9)
        expected = np.broadcast_to(np.eye(9)[orientation] / cells, blocks.shape)
        np.testing.assert_allclose(blocks[1:-1, 1:-1], expected[1:-1, 1:-1], atol=1e-4)


def test_hog_blocks_are_located_at_their_gradients():
    pixels = np.zeros((128, 128))
    pixels[18:22, 98:102] = 255
    block = extract_block(HogBlocks(), pixels)
    np.testing.assert_allclose(
        block[:, DESCRIPTOR_HEADER_LENGTH:].ravel(), extract_block(Hog(), pixels), atol=1e-6
    )
    nonzero_rows = block[block[:, DESCRIPTOR_HEADER_LENGTH:].any(axis=1)]
    np.testing.assert_allclose(
        nonzero_rows[:, :DESCRIPTOR_HEADER_LENGTH].mean(axis=0), (100 / 128, 20 / 128, 1)
    )


@pytest.mark.parametrize("radius", [1, 2, 3])
def test_uniform_lbp_is_invariant_to_90_degree_rotation(radius):
    histogram = extract_block(Lbp(radius=radius), NOISE)
    assert histogram.sum() == pytest.approx(1)
    np.testing.assert_allclose(extract_block(Lbp(radius=radius), np.rot90(NOISE)), histogram, atol=2e-4)
    assert np.abs(extract_block(Lbp(radius=radius), SMOOTH_NOISE) - histogram).sum() > 0.5


def test_ramp_gives_lbp_with_half_of_neighbours_brighter():
    y, x = np.indices((64, 64))
    np.testing.assert_array_equal(extract_block(Lbp(size=64), 3 * x + y), np.eye(10)[4])


def test_sift_peak_threshold_is_in_grey_levels_of_difference_of_gaussians():
    y, x = np.indices((128, 128))
    blob = np.round(200 * np.exp(-((x - 80) ** 2 + (y - 40) ** 2) / (2 * 5**2)))
    scale_ratio = 2 ** (1 / 3)
    peak = 200 * (scale_ratio - 1) / (scale_ratio + 1)
    block = extract_block(Sift(peak=0.95 * peak), blob)
    np.testing.assert_allclose(block[0, :DESCRIPTOR_HEADER_LENGTH], (80.5 / 128, 40.5 / 128, 1), atol=0.004)
    assert not extract_block(Sift(peak=1.05 * peak), blob).any()


def test_sift_keypoints_are_sorted_by_strength_and_rotation_invariant():
    block, rotated = (
        extract_block(Sift(peak=3), pixels) for pixels in (SMOOTH_NOISE, np.rot90(SMOOTH_NOISE))
    )
    strongest = extract_block(Sift(peak=3, keypoints=20), SMOOTH_NOISE)
    np.testing.assert_array_equal(strongest, block[:20])
    np.testing.assert_allclose(np.linalg.norm(strongest[:, DESCRIPTOR_HEADER_LENGTH:], axis=1), 1, atol=0.01)
    assert (
        np.median(
            cdist(strongest[:, DESCRIPTOR_HEADER_LENGTH:], rotated[:, DESCRIPTOR_HEADER_LENGTH:]).min(axis=1)
        )
        < 0.1
    )
