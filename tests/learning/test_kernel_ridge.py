"""Kernel ridge's leave-one-group-out predictions, and the fit of kernel weights."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from kinspace.core.errors import InputError
from kinspace.learning.kernel_ridge import (
    compute_kernel_weight_loss,
    fit_kernel_weights,
    solve_exact_ridge,
    solve_nystroem_ridge,
)
from kinspace.learning.kernels import compute_matern_kernel, compute_squared_distances


def make_problem(seed, sample_count=30):
    """Return a Gram matrix, (sample_count, 2) targets and a group index for each row."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(sample_count, 4))
    return (
        compute_matern_kernel(compute_squared_distances(x, x), 0.2),
        np.sin(x[:, :2]) + 3,
        random.integers(18, size=sample_count),
    )


def predict_reference_ridge(gram, landmarks, targets, rows, penalty):
    """Solve the normal equations on the training `rows`, and return predictions for all rows of `gram`."""
    design = np.c_[gram[:, landmarks], np.ones(len(gram))]
    prior = np.pad(penalty * gram[np.ix_(landmarks, landmarks)], (0, 1))
    return design @ np.linalg.solve(design[rows].T @ design[rows] + prior, design[rows].T @ targets[rows])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("exact", [True, False])
def test_left_out_predictions_match_refitting_without_each_group(seed, exact):
    gram, targets, groups = make_problem(seed)
    landmarks = np.arange(0, 30, 1 if exact else 3)
    penalties = [0.05, 2.0]
    if exact:
        solutions = solve_exact_ridge(gram, targets, groups, penalties)
    else:
        solutions = solve_nystroem_ridge(gram[:, landmarks], landmarks, targets, groups, penalties)
    for penalty, solution in zip(penalties, solutions, strict=True):
        expected = predict_reference_ridge(gram, landmarks, targets, groups >= 0, penalty)
        np.testing.assert_allclose(
            gram[:, landmarks] @ solution.dual + solution.intercept, expected, atol=1e-3
        )
        for group in set(groups):
            refit = predict_reference_ridge(gram, landmarks, targets, groups != group, penalty)
            np.testing.assert_allclose(solution.left_out[groups == group], refit[groups == group], atol=1e-3)


def make_distances_and_targets(sample_count):
    """Return the squared distance matrices of three blocks, and targets that depend only on block 1."""
    blocks = np.random.default_rng(0).normal(size=(3, sample_count, 3))
    return np.array([compute_squared_distances(block, block) / 6 for block in blocks]), np.sin(
        blocks[1][:, :2]
    )


def test_kernel_weight_gradient_matches_finite_differences():
    distances, targets = make_distances_and_targets(25)
    log_parameters = np.random.default_rng(1).normal(size=5) / 2
    expected = approx_fprime(
        log_parameters, lambda point: compute_kernel_weight_loss(point, distances, targets)[0], 1e-6
    )
    np.testing.assert_allclose(
        compute_kernel_weight_loss(log_parameters, distances, targets)[1], expected, atol=1e-3
    )


def test_kernel_weights_favour_informative_block():
    weights, _ = fit_kernel_weights(*make_distances_and_targets(100))
    assert weights[1] > 10 * max(weights[0], weights[2])


def test_single_group_is_rejected_with_its_cause():
    gram, targets, groups = make_problem(0)
    with pytest.raises(InputError, match="all 30 in one training split"):
        solve_exact_ridge(gram, targets, np.zeros_like(groups), [0.1])
