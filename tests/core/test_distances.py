import math

import numpy as np
import pytest

from kinspace.core.distances import (
    compute_distance_matrix,
    compute_distances,
    compute_pair_distances,
    compute_ranking_offsets,
)

pytestmark = pytest.mark.parametrize("measure", ["euclidean", "dot"])

POSITIONS, OTHERS = np.random.default_rng(0).normal(size=(2, 200, 5))


def compute_reference_distance(first, second, measure):
    return math.dist(first, second) if measure == "euclidean" else -math.sumprod(first, second)


def test_distances_to_one_position_match_the_reference(measure):
    expected = [compute_reference_distance(row, OTHERS[0], measure) for row in POSITIONS]
    assert compute_distances(POSITIONS, OTHERS[0], measure) == pytest.approx(expected, abs=1e-12)


def test_row_wise_distances_match_the_reference(measure):
    expected = [compute_reference_distance(*pair, measure) for pair in zip(POSITIONS, OTHERS, strict=True)]
    assert compute_distances(POSITIONS, OTHERS, measure) == pytest.approx(expected, abs=1e-12)


def test_pair_distances_match_the_reference(measure):
    pairs = np.random.default_rng(1).integers(len(POSITIONS), size=(500, 2))
    expected = [compute_reference_distance(*POSITIONS[pair], measure) for pair in pairs]
    assert compute_pair_distances(POSITIONS, *pairs.T, measure) == pytest.approx(expected, abs=1e-12)


def test_distance_matrix_of_several_blocks_matches_the_reference(measure):
    others = OTHERS[:190].tolist()
    expected = [
        [compute_reference_distance(row, other, measure) for other in others] for row in POSITIONS.tolist()
    ]
    np.testing.assert_allclose(
        compute_distance_matrix(POSITIONS, OTHERS[:190], measure), expected, atol=1e-12
    )


def test_distance_matrix_is_accurate_far_from_the_origin(measure):
    positions = POSITIONS[:10] + 1e9
    expected = [[compute_reference_distance(row, other, measure) for other in positions] for row in positions]
    np.testing.assert_allclose(compute_distance_matrix(positions, positions, measure), expected, rtol=1e-12)


def test_ranking_offsets_sort_rows_by_distance(measure):
    expected = np.argsort([compute_reference_distance(row, OTHERS[0], measure) for row in POSITIONS])
    scores = compute_ranking_offsets(POSITIONS, measure) - POSITIONS @ OTHERS[0]
    assert np.argsort(scores).tolist() == expected.tolist()


def test_single_precision_is_preserved(measure):
    positions = POSITIONS.astype(np.float32)
    assert compute_distances(positions, positions[0], measure).dtype == np.float32
