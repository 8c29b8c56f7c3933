"""Histogram kernels, their explicit feature maps and lookup tables, and kernel reduction."""

import numpy as np
import pytest
from scipy.stats import wasserstein_distance

from kinspace.core.errors import InputError
from kinspace.core.serialization import serialize_model
from kinspace.learning.feature_maps import mapped
from kinspace.learning.folds import Validation
from kinspace.learning.kernels import IntersectionTables, Kernel, PairwiseCache
from kinspace.learning.preprocessing import PreprocessingParams
from kinspace.learning.regressors import GridEvaluator, KernelRidge
from kinspace.models.recipe import read_recipe

RANDOM = np.random.default_rng(0)
HISTOGRAMS = RANDOM.dirichlet(np.ones(12), 400)
BIN_POSITIONS = np.arange(12) / 12
DEFINITIONS = {
    "intersection": lambda a, b: np.minimum(a, b).sum(),
    "chi2": lambda a, b: (2 * a * b / (a + b)).sum(),
    "jensen-shannon": lambda a, b: (a * np.log2((a + b) / a) + b * np.log2((a + b) / b)).sum() / 2,
    "gaussian-chi2": lambda a, b: np.exp(-3 * ((a - b) ** 2 / (a + b)).sum()),
    "gaussian-emd": lambda a, b: np.exp(-3 * wasserstein_distance(BIN_POSITIONS, BIN_POSITIONS, a, b)),
}


def compute_reference_gram(name, rows, others):
    return np.array([[DEFINITIONS[name](a, b) for b in others] for a in rows])


@pytest.mark.parametrize("name", ["intersection", "chi2", "gaussian-chi2", "gaussian-emd"])
def test_kernel_matches_definition(name):
    rows, others = HISTOGRAMS[:4], HISTOGRAMS[4:9]
    kernel = Kernel(kernel=name, gamma=3)
    np.testing.assert_allclose(
        kernel.compute_gram(PairwiseCache(rows, others)), compute_reference_gram(name, rows, others)
    )
    with pytest.raises(InputError, match="negative"):
        kernel.compute_gram(PairwiseCache(-rows, others))


@pytest.mark.parametrize(
    ("name", "tolerance"), [("chi2", 0.005), ("jensen-shannon", 0.01), ("intersection", 0.08)]
)
def test_feature_map_converges_to_kernel(name, tolerance):
    rows = HISTOGRAMS[:30]
    coarse_error, fine_error = (
        np.abs(features @ features.T - compute_reference_gram(name, rows, rows)).mean()
        for features in (mapped(rows, name, order) for order in (1, 3))
    )
    assert fine_error < min(coarse_error, tolerance)


@pytest.mark.parametrize(("support_count", "tolerance"), [(60, 1e-12), (380, 0.05)])
def test_lookup_tables_match_intersection_kernel_predictions(support_count, tolerance):
    support, dual, queries = (
        HISTOGRAMS[:support_count],
        RANDOM.normal(size=(support_count, 2)),
        np.r_[HISTOGRAMS[380:], np.eye(12)],
    )
    expected = compute_reference_gram("intersection", queries, support) @ dual
    assert (
        np.abs(IntersectionTables.build(support, dual).evaluate(queries) - expected).mean()
        < tolerance * expected.std()
    )


@pytest.mark.parametrize(("kernel", "map"), [("intersection", "none"), ("linear", "chi2")])
def test_fast_model_size_is_independent_of_anchor_count(kernel, map):
    (search,) = read_recipe(
        f"features = [{{kind = 'colour'}}]\nlearners = [{{map = '{map}', "
        + ("kind = 'ridge'}]" if kernel == "linear" else f"kind = 'kernel-ridge', kernel = '{kernel}'}}]")
    ).learners

    def measure_model_size(anchor_count):
        evaluator = GridEvaluator(
            {"h": HISTOGRAMS[:anchor_count]},
            np.sqrt(HISTOGRAMS[:anchor_count, :2]),
            search.preparations[0],
            [np.arange(5)],
        )
        model = evaluator.fit(search.regressors[0])
        assert np.corrcoef(model.predict({"h": HISTOGRAMS[-50:]})[0, :, 0], HISTOGRAMS[-50:, 0])[0, 1] > 0.9
        return len(serialize_model(model))

    assert measure_model_size(350) == pytest.approx(measure_model_size(100), abs=32)


def test_reduction_drops_redundant_columns():
    latent = RANDOM.normal(size=(150, 10))
    blocks = {"a": latent.repeat(6, axis=1) + RANDOM.normal(0, 0.05, (150, 60))}
    full, reduced = (
        PreprocessingParams(reduce=fraction).fit(blocks).transform(blocks) for fraction in (1, 0.35)
    )
    assert reduced.shape[1] <= 21
    assert np.linalg.norm(reduced @ reduced.T - full @ full.T) < 0.15 * np.linalg.norm(full @ full.T)
    evaluator = GridEvaluator(
        blocks, latent, PreprocessingParams(reduce=0.35), Validation().split(np.arange(150))
    )
    assert evaluator.fit(KernelRidge()).support.shape == reduced.shape


def test_reduction_preserves_gram_with_many_more_columns_than_rows():
    blocks = {"a": RANDOM.normal(size=(12, 3)) @ RANDOM.normal(size=(3, 1200))}
    full, reduced = (
        PreprocessingParams(reduce=fraction).fit(blocks).transform(blocks) for fraction in (1, 0.5)
    )
    np.testing.assert_allclose(reduced @ reduced.T, full @ full.T, atol=0.01)
