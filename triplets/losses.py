"""The losses of GNMDS, CKL, STE and t-STE.

`LOSSES[name](points, triplets, weights, parameter)` takes points (n, d), triplets (t, 3) of (anchor, near, far)
and weights (t,). It returns the weighted sum of the triplets' losses, with no penalty, and its gradient (n, d).

Each method is a function of the squared distances from the anchor to near and to far, which returns the loss and
its derivative with respect to each of the two.
"""

from collections.abc import Callable
from functools import partial
from math import exp, log, log1p

import numpy as np

from ..core.arrays import Indices, Matrix, Vector
from .compiler import jit_compile

Loss = Callable[[Matrix, Indices, Vector, float], tuple[float, Matrix]]

# The method is passed as an integer, because Numba cannot cache a function that takes a function as an argument.
_GNMDS, _CKL, _STE, _TSTE = range(4)


@jit_compile
def _compute_gnmds_loss(near: float, far: float, margin: float) -> tuple[float, float, float]:
    """Return the hinge loss, smoothed over one unit because L-BFGS needs a continuous gradient."""
    violation = margin + near - far
    derivative = min(max(violation, 0.0), 1.0)
    return derivative * (violation - derivative / 2), derivative, -derivative


@jit_compile
def _compute_ckl_loss(near: float, far: float, mu: float) -> tuple[float, float, float]:
    total = near + far + 2 * mu
    return log(total / (far + mu)), 1 / total, 1 / total - 1 / (far + mu)


@jit_compile
def _compute_ste_loss(near: float, far: float) -> tuple[float, float, float]:
    excess = near - far
    odds = exp(-abs(excess))
    derivative = (1.0 if excess > 0 else odds) / (1 + odds)
    return max(excess, 0.0) + log1p(odds), derivative, -derivative


@jit_compile
def _compute_tste_loss(near: float, far: float, alpha: float) -> tuple[float, float, float]:
    power = (alpha + 1) / 2
    loss, derivative, _ = _compute_ste_loss(power * log((alpha + near) / (alpha + far)), 0.0)
    return loss, derivative * power / (alpha + near), -derivative * power / (alpha + far)


@jit_compile
def _compute_total_loss(
    method: int, points: Matrix, triplets: Indices, weights: Vector, parameter: float
) -> tuple[float, Matrix]:
    if len(weights) != len(triplets):
        raise ValueError("weights and triplets must have the same length")
    point_count, dimensions = points.shape
    total, gradient = 0.0, np.zeros((point_count, dimensions))
    for row in range(len(triplets)):
        # Unsigned indices skip Numba's wraparound handling. A negative index overflows and fails the bounds check.
        a, b, c = np.uint32(triplets[row, 0]), np.uint32(triplets[row, 1]), np.uint32(triplets[row, 2])
        if max(a, b, c) >= point_count:
            raise IndexError("triplets has the index of a row that does not exist in points")
        near = far = 0.0
        for d in range(dimensions):
            near += (points[a, d] - points[b, d]) ** 2
            far += (points[a, d] - points[c, d]) ** 2
        if method == _GNMDS:
            loss, near_derivative, far_derivative = _compute_gnmds_loss(near, far, parameter)
        elif method == _CKL:
            loss, near_derivative, far_derivative = _compute_ckl_loss(near, far, parameter)
        elif method == _STE:
            loss, near_derivative, far_derivative = _compute_ste_loss(near, far)
        else:
            loss, near_derivative, far_derivative = _compute_tste_loss(near, far, parameter)
        total += weights[row] * loss
        near_derivative *= 2 * weights[row]
        far_derivative *= 2 * weights[row]
        for d in range(dimensions):
            near_gradient = near_derivative * (points[a, d] - points[b, d])
            far_gradient = far_derivative * (points[a, d] - points[c, d])
            gradient[a, d] += near_gradient + far_gradient
            gradient[b, d] -= near_gradient
            gradient[c, d] -= far_gradient
    return total, gradient


LOSSES: dict[str, Loss] = {
    "gnmds": partial(_compute_total_loss, _GNMDS),
    "ckl": partial(_compute_total_loss, _CKL),
    "ste": partial(_compute_total_loss, _STE),
    "tste": partial(_compute_total_loss, _TSTE),
}


def get_default_loss_parameter(method: str, dimensions: int) -> float:
    """Return the default of GNMDS's margin, CKL's mu or t-STE's degrees of freedom. STE ignores its parameter."""
    return {"gnmds": 1.0, "ckl": 0.1, "ste": 0.0, "tste": max(dimensions - 1.0, 1.0)}[method]
