"""The L-BFGS optimizer."""

import numpy as np
import pytest
from scipy.optimize import minimize, rosen, rosen_der

from kinspace.core.errors import TrainingError
from kinspace.triplets.optimizer import minimize_objective


def test_rosenbrock_needs_about_as_few_evaluations_as_scipy():
    evaluated_points = []

    def evaluate_objective(x):
        evaluated_points.append(x)
        return rosen(x) + 1, rosen_der(x)

    assert minimize_objective(evaluate_objective, np.zeros(10), 500, 1e-10) == pytest.approx(1, abs=1e-4)
    assert len(evaluated_points) < 1.5 * minimize(rosen, np.zeros(10), jac=rosen_der, method="L-BFGS-B").nfev


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_converges_at_any_scale_without_modifying_start(scale):
    expected, start = np.arange(24.0).reshape(2, 3, 4), np.zeros((2, 3, 4), order="F")
    curvature = scale * (1 + expected)
    solution = minimize_objective(
        lambda x: ((curvature * (x - expected) ** 2).sum(), 2 * curvature * (x - expected)), start
    )
    assert solution == pytest.approx(expected, abs=1e-6)
    assert not start.any()


def test_start_at_minimum_is_returned():
    assert not minimize_objective(lambda x: (x @ x, 2 * x), np.zeros(3)).any()


def test_line_search_backtracks_from_nan_objective():
    def evaluate_objective(x):
        return (20 * x[0] - np.log(x[0]) if x[0] > 0 else np.nan), 20 - 1 / x

    assert minimize_objective(evaluate_objective, np.array([0.5])) == pytest.approx(0.05, abs=1e-4)
    with pytest.raises(TrainingError, match="not finite"):
        minimize_objective(evaluate_objective, np.array([-1.0]))
