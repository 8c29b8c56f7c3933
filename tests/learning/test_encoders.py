"""Each encoder against a reference implementation that handles one descriptor at a time."""

import numpy as np
import pytest
from scipy.stats import norm

from kinspace.core.arrays import DESCRIPTOR_HEADER_LENGTH
from kinspace.learning.encoders import BagOfWords, Fisher, Vlad

RANDOM = np.random.default_rng(0)
BLOCK = np.concatenate(
    [RANDOM.random((20, 30, DESCRIPTOR_HEADER_LENGTH)), RANDOM.normal(size=(20, 30, 4))], axis=2
)
WEIGHTS, VALUES = (
    BLOCK[0, :, DESCRIPTOR_HEADER_LENGTH - 1] / BLOCK[0, :, DESCRIPTOR_HEADER_LENGTH - 1].sum(),
    BLOCK[0, :, DESCRIPTOR_HEADER_LENGTH:],
)
ENCODER_OPTIONS = {"name": "encoded", "block": "local", "words": 3}


def fit_and_encode(encoder, block=BLOCK):
    """Return the codebook that `encoder` learns from `BLOCK`, and the encoding of the first image of `block`."""
    codebook = encoder.fit_codebook(BLOCK)
    return codebook, encoder.encode(codebook, block)[0]


def test_soft_assignment_uses_gaussian_weights():
    codebook, encoding = fit_and_encode(BagOfWords(**ENCODER_OPTIONS, softness=0.5))
    similarities = np.array(
        [np.exp(-np.square(codebook["centres"] - x).sum(axis=1) / codebook["variance"]) for x in VALUES]
    )
    np.testing.assert_allclose(
        encoding, WEIGHTS @ (similarities / similarities.sum(axis=1, keepdims=True)), rtol=1e-5
    )


def test_vlad_sums_residuals_from_nearest_word():
    codebook, encoding = fit_and_encode(Vlad(**ENCODER_OPTIONS))
    sums = np.zeros((3, 4))
    for weight, x in zip(WEIGHTS, VALUES, strict=True):
        word = np.linalg.norm(codebook["centres"] - x, axis=1).argmin()
        sums[word] += weight * (x - codebook["centres"][word])
    roots = np.sign(sums) * np.sqrt(np.abs(sums))
    np.testing.assert_allclose(encoding, roots.ravel() / np.linalg.norm(roots), atol=1e-6)


def test_fisher_vector_is_log_likelihood_gradient():
    codebook, encoding = fit_and_encode(Fisher(**ENCODER_OPTIONS, power=1, l2=False))
    deviations = np.sqrt(codebook["variances"])

    def compute_log_likelihood(parameters):
        densities = norm.pdf(VALUES[:, None], parameters[:, :4], parameters[:, 4:]).prod(axis=2)
        return WEIGHTS @ np.log(densities @ codebook["priors"])

    fitted = np.c_[codebook["means"], deviations]
    steps = 1e-6 * np.eye(fitted.size).reshape(-1, *fitted.shape)
    gradient = (
        np.array(
            [compute_log_likelihood(fitted + step) - compute_log_likelihood(fitted - step) for step in steps]
        ).reshape(fitted.shape)
        / 2e-6
    )
    expected = gradient * np.c_[deviations, deviations / np.sqrt(2)] / np.sqrt(codebook["priors"])[:, None]
    np.testing.assert_allclose(encoding, expected.ravel(), atol=1e-5)


def test_spatial_pyramid_weights_levels_and_distinguishes_left_from_right():
    flat, pyramid = (
        fit_and_encode(BagOfWords(**ENCODER_OPTIONS, levels=levels))[1].reshape(-1, 3) for levels in (1, 3)
    )
    levels = [pyramid[:1], pyramid[1:5], pyramid[5:]]
    np.testing.assert_allclose(
        [level.sum(axis=0) for level in levels], np.outer([0.25, 0.25, 0.5], flat), rtol=1e-5
    )
    mirrored = BLOCK.copy()
    mirrored[..., 0] = 1 - BLOCK[..., 0]
    np.testing.assert_allclose(
        fit_and_encode(BagOfWords(**ENCODER_OPTIONS, levels=3), mirrored)[1].reshape(-1, 3)[[2, 1, 4, 3]],
        levels[1],
    )


@pytest.mark.parametrize("encoder_class", [BagOfWords, Vlad, Fisher])
def test_encoding_is_independent_of_batch_and_padding(encoder_class):
    encoder = encoder_class(**ENCODER_OPTIONS, pca=2, levels=2)
    codebook = encoder.fit_codebook(BLOCK)
    padded = np.pad(BLOCK[17:18], ((0, 0), (0, 5), (0, 0)))
    np.testing.assert_allclose(
        encoder.encode(codebook, padded)[0], encoder.encode(codebook, BLOCK)[17], atol=1e-6
    )
    assert not encoder.encode(encoder.fit_codebook(0 * BLOCK), 0 * BLOCK).any()
