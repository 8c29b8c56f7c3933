"""Codemaps against encoding each region separately."""

import itertools

import numpy as np
import pytest

from kinspace.core.errors import InputError
from kinspace.learning.codemaps import Codemap, find_best_box
from kinspace.learning.encoders import BagOfWords, Fisher, Vlad
from kinspace.learning.feature_maps import mapped

ENCODER_OPTIONS = {"name": "code", "block": "dense", "words": 4}
LATTICE = (3, 5)
RANDOM = np.random.default_rng(0)
BLOCK = RANDOM.random((200, 9))
BLOCK[::7, 2] = 0
REGIONS = np.concatenate(
    [RANDOM.random((6, *LATTICE)) < 0.4, RANDOM.random((2, *LATTICE)), np.zeros((1, *LATTICE))]
)


def encode_regions_separately(encoder, codebook, regions):
    """Return one encoding of `BLOCK` per region, with each descriptor's weight multiplied by its cell's value."""
    blocks = np.tile(BLOCK, (len(regions), 1, 1))
    for block, region in zip(blocks, regions, strict=True):
        for descriptor in block:
            descriptor[2] *= region[int(descriptor[1] * LATTICE[0]), int(descriptor[0] * LATTICE[1])]
    return encoder.encode(codebook, blocks)


@pytest.mark.parametrize("encoder_class", [BagOfWords, Vlad, Fisher])
@pytest.mark.parametrize(
    "options", [{"power": 1, "l2": False}, {"power": 1, "l2": True, "levels": 2, "pca": 3}]
)
def test_region_scores_match_separate_encodings(encoder_class, options):
    encoder = encoder_class(**ENCODER_OPTIONS, **options)
    codebook = encoder.fit_codebook(BLOCK[None])
    expected = encode_regions_separately(encoder, codebook, REGIONS)
    weights = np.random.default_rng(1).normal(size=(expected.shape[1], 2))
    scores = Codemap.of(encoder, codebook, BLOCK, LATTICE).scores(REGIONS, weights)
    assert scores == pytest.approx(expected @ weights, abs=1e-5)


def test_power_normalization_is_exact_in_encodings_and_rejected_in_scores():
    encoder = Fisher(**ENCODER_OPTIONS)
    codebook = encoder.fit_codebook(BLOCK[None])
    codemap = Codemap.of(encoder, codebook, BLOCK, LATTICE)
    assert codemap.encode(REGIONS) == pytest.approx(
        encode_regions_separately(encoder, codebook, REGIONS), abs=1e-5
    )
    with pytest.raises(InputError, match="power"):
        codemap.scores(REGIONS, codemap.codes.T)


def test_kernel_pooling_sums_kernel_over_cell_pairs():
    encoder = BagOfWords(**ENCODER_OPTIONS)
    codemap = Codemap.of(encoder, encoder.fit_codebook(BLOCK[None]), BLOCK, LATTICE)
    first, second = (
        region.ravel() * codemap.masses / (region.ravel() @ codemap.masses) for region in REGIONS[:2]
    )
    chi2 = [[(2 * a * b / (a + b + 1e-12)).sum() for b in codemap.codes] for a in codemap.codes]
    pooled = codemap.through(lambda codes: mapped(codes, "chi2", 3))
    score = pooled.scores(REGIONS[:1], pooled.encode(REGIONS[1:2]).T)
    assert score.item() == pytest.approx(first @ chi2 @ second, abs=0.005)


def test_image_without_descriptors_encodes_as_zeros():
    encoder = Vlad(**ENCODER_OPTIONS)
    assert (
        not Codemap.of(encoder, encoder.fit_codebook(BLOCK[None]), 0 * BLOCK, LATTICE).encode(REGIONS).any()
    )


@pytest.mark.parametrize("shift", [0, -10])
def test_best_box_matches_exhaustive_search(shift):
    scores = np.random.default_rng(2).normal(shift, size=(5, 7))
    spans = (
        [slice(*bounds) for bounds in itertools.combinations(range(side + 1), 2)] for side in scores.shape
    )
    assert find_best_box(scores) == max(itertools.product(*spans), key=lambda box: scores[box].sum())


def test_best_box_excludes_zero_cells():
    assert find_best_box(np.pad(np.ones((2, 1)), 2)) == (slice(2, 4), slice(2, 3))
