"""Metric and ordinal MDS, and their stress functions."""

import tracemalloc

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.spatial import procrustes
from scipy.spatial.distance import pdist, squareform

from kinspace.core.errors import InputError
from kinspace.triplets import MDS
from kinspace.triplets.stress import compute_ordinal_stress, compute_stress, embed_ratings

RANDOM = np.random.default_rng(0)
POINTS = RANDOM.normal(size=(40, 3))
PAIRS = np.column_stack(np.triu_indices(40, 1)).astype(np.int32)
DISTANCES = pdist(POINTS)
WEIGHTS = RANDOM.uniform(0.5, 2, len(PAIRS))
LEVELS = RANDOM.integers(0, 5, len(PAIRS))
MATRIX = squareform(DISTANCES)
INCOMPLETE_MATRIX = np.where(squareform(RANDOM.random(len(PAIRS)) < 0.5), np.nan, MATRIX)


def fit_mds(matrix, metric=True, weights=None):
    return MDS(3, metric=metric, random_state=0).fit_transform(matrix, sample_weight=weights)


def test_stress_matches_formula_even_at_coincident_points():
    for points in (POINTS, np.zeros_like(POINTS)):
        value, gradient = compute_stress(points, PAIRS, LEVELS * 1.0, WEIGHTS)
        assert value == pytest.approx(WEIGHTS @ (pdist(points) - LEVELS) ** 2)
        assert np.isfinite(gradient).all()


@pytest.mark.parametrize(
    ("loss", "targets"), [(compute_stress, LEVELS * 1.0), (compute_ordinal_stress, LEVELS)]
)
def test_gradient_matches_finite_differences(loss, targets):
    expected = approx_fprime(POINTS.ravel(), lambda x: loss(x.reshape(40, 3), PAIRS, targets, WEIGHTS)[0])
    gradient = loss(POINTS, PAIRS, targets, WEIGHTS)[1].ravel()
    assert gradient == pytest.approx(expected, abs=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_missing_distances_are_recovered_at_any_scale(scale):
    assert pdist(fit_mds(INCOMPLETE_MATRIX * scale)) / scale == pytest.approx(DISTANCES, abs=1e-3)


def test_nonmetric_mds_depends_only_on_rank_order():
    embedding = fit_mds(np.exp(2 * INCOMPLETE_MATRIX), metric=False)
    assert (
        procrustes(POINTS, embedding)[2]
        < 0.005
        < procrustes(POINTS, fit_mds(np.exp(2 * INCOMPLETE_MATRIX)))[2]
    )
    assert np.array_equal(embedding, fit_mds(INCOMPLETE_MATRIX - 100, metric=False))


def test_nonmetric_mds_recovers_points_from_five_point_scale():
    assert procrustes(POINTS, fit_mds(np.minimum(np.ceil(MATRIX), 5), metric=False))[2] < 0.02


def test_sparse_noisy_ranks_do_not_collapse_points():
    random = np.random.default_rng(2)
    distances = pdist(random.normal(size=(200, 8)))
    ratings = np.where(random.random(len(distances)) < 0.14, random.normal(distances, 0.5), np.nan)
    embedding = MDS(8, metric=False, random_state=0).fit_transform(squareform(ratings, checks=False))
    assert np.corrcoef(pdist(embedding), distances)[0, 1] > 0.7


def test_asymmetric_matrix_is_averaged_and_one_triangle_suffices():
    upper = np.triu(np.ones((40, 40), bool))
    for matrix in (MATRIX * np.where(upper, 1.2, 0.8), np.where(upper, MATRIX, np.nan)):
        assert pdist(fit_mds(matrix)) == pytest.approx(DISTANCES, abs=1e-3)


@pytest.mark.parametrize("metric", [True, False])
def test_weights_are_equivalent_to_repeated_pairs(metric):
    noisy = DISTANCES * WEIGHTS
    weighted = embed_ratings(PAIRS, noisy, LEVELS * 1.0, 40, 3, metric, 0)
    pairs, values = PAIRS.repeat(LEVELS, axis=0), noisy.repeat(LEVELS)
    assert weighted == pytest.approx(embed_ratings(pairs, values, np.ones(len(pairs)), 40, 3, metric, 0))


def test_each_connected_component_keeps_its_distances():
    components = np.repeat([0, 1, 2, 3], [20, 17, 2, 1])
    embedding = fit_mds(np.where(components[:, None] == components, MATRIX, np.nan))
    for component in range(3):
        assert pdist(embedding[components == component]) == pytest.approx(
            pdist(POINTS[components == component]), abs=1e-2
        )
    assert not embedding[-1].any()


def test_zero_distance_is_not_treated_as_missing():
    embedding = fit_mds([[0, 0, 2], [0, 0, np.nan], [2, np.nan, 0]])
    assert pdist(embedding) == pytest.approx([0, 2, 2], abs=1e-2)
    assert not fit_mds(np.zeros((3, 3))).any()


def test_sparse_pairs_allocate_no_square_matrix():
    random, point_count = np.random.default_rng(1), 3000
    points, pairs = (
        random.normal(size=(point_count, 2)),
        random.integers(0, point_count, (10 * point_count, 2), np.int32),
    )
    distances = np.linalg.norm(points[pairs[:, 0]] - points[pairs[:, 1]], axis=1)
    tracemalloc.start()
    embedding = embed_ratings(pairs, distances, np.ones(len(pairs)), point_count, 2, True, 0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * point_count * point_count
    assert procrustes(points, embedding)[2] < 0.05


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        (MATRIX[:5], "square"),
        (-np.triu(MATRIX), "negative"),
        (np.exp(-MATRIX), "similarities"),
        (np.full((3, 3), np.inf), "infinite"),
        (np.full((3, 3), np.nan), "no pair"),
    ],
)
def test_invalid_matrix_error_names_cause(matrix, cause):
    with pytest.raises(InputError, match=cause):
        fit_mds(matrix)
