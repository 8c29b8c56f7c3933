"""Unconstrained L-BFGS.

SciPy's L-BFGS-B has an overhead for bounds even without any, which exceeds the cost of the losses on large problems.
"""

from collections import deque
from collections.abc import Callable, Sequence
from math import inf, isfinite, sqrt
from typing import NamedTuple

import numpy as np
from scipy.linalg import get_blas_funcs

from ..core.arrays import Tensor, Vector
from ..core.errors import TrainingError

Objective = Callable[[Tensor], tuple[float, Tensor]]

_HISTORY_SIZE = 8
_CONVERGENCE_WINDOW = 3
_MAX_LINE_SEARCH_STEPS = 30
_WOLFE_DECREASE, _WOLFE_CURVATURE = 1e-4, 0.9
_dot, _axpy = get_blas_funcs(("dot", "axpy"), dtype=np.float64)


class _Iterate(NamedTuple):
    position: Vector
    value: float
    gradient: Vector


class _Correction(NamedTuple):
    step: Vector
    gradient_change: Vector
    curvature: float


def minimize_objective(
    objective: Objective, start: Tensor, max_iter: int = 300, tolerance: float = 1e-5
) -> Tensor:
    """Return a float64 local minimum near `start`. `objective` returns a value and a new array with its gradient.

    Stop after `max_iter` iterations, or when the mean relative decrease over the last few is below `tolerance`.
    """

    def evaluate_iterate(position: Vector) -> _Iterate:
        value, gradient = objective(position.reshape(start.shape))
        return _Iterate(position, float(value), np.asarray(gradient, np.float64).ravel())

    current = evaluate_iterate(np.array(start, np.float64).ravel())
    if not (isfinite(current.value) and np.isfinite(current.gradient).all()):
        raise TrainingError("the loss is not finite at the start of the fit")
    corrections: deque[_Correction] = deque(maxlen=_HISTORY_SIZE)
    values = deque([inf] * _CONVERGENCE_WINDOW, maxlen=_CONVERGENCE_WINDOW)
    for _ in range(max_iter):
        candidate = _search_line(evaluate_iterate, current, _compute_direction(current.gradient, corrections))
        if candidate is current:
            break
        step, gradient_change = candidate.position - current.position, candidate.gradient - current.gradient
        if (curvature := _dot(step, gradient_change)) > 0:
            corrections.append(_Correction(step, gradient_change, curvature))
        values.append(current.value)
        current = candidate
        if values[0] - current.value <= _CONVERGENCE_WINDOW * tolerance * abs(current.value):
            break
    return current.position.reshape(start.shape)


def _compute_direction(gradient: Vector, corrections: Sequence[_Correction]) -> Vector:
    """Return the search direction by the two-loop recursion, or the unit steepest descent without `corrections`."""
    direction = -gradient
    if not corrections:
        return direction / (sqrt(_dot(gradient, gradient)) or 1.0)
    alphas = []
    for correction in reversed(corrections):
        alphas.append(_dot(correction.step, direction) / correction.curvature)
        direction = _axpy(correction.gradient_change, direction, a=-alphas[-1])
    direction *= corrections[-1].curvature / _dot(
        corrections[-1].gradient_change, corrections[-1].gradient_change
    )
    for correction in corrections:
        direction = _axpy(
            correction.step,
            direction,
            a=alphas.pop() - _dot(correction.gradient_change, direction) / correction.curvature,
        )
    return direction


def _search_line(
    evaluate_iterate: Callable[[Vector], _Iterate], current: _Iterate, direction: Vector
) -> _Iterate:
    """Return an iterate along `direction` that meets the weak Wolfe conditions, else a lower one, else `current`."""
    derivative = _dot(current.gradient, direction)
    if not derivative < 0:
        return current
    best, lower, step_size, upper = current, 0.0, 1.0, inf
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        candidate = evaluate_iterate(_axpy(direction, current.position.copy(), a=step_size))
        if not candidate.value < current.value + _WOLFE_DECREASE * step_size * derivative:
            upper = step_size
        elif _dot(candidate.gradient, direction) < _WOLFE_CURVATURE * derivative:
            best, lower = candidate, step_size
        else:
            return candidate
        step_size = 4 * step_size if upper == inf else lower + (upper - lower) / 3
    return best
