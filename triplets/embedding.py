"""Triplet embedding with one free point per object."""

import numpy as np

from ..core.arrays import Indices, Matrix, Vector
from .axes import align_to_principal_axes
from .losses import LOSSES
from .optimizer import minimize_objective

_EXTRA_DIMENSIONS = 3
_WARMUP_ITERATIONS = 30
_PENALTIES = {"gnmds": 3.0, "ckl": 1.0, "ste": 2.0, "tste": 1.0}
_FULL_PENALTY_TRIPLETS_PER_OBJECT = 8


def compute_default_penalty(method: str, triplets: Indices, weights: Vector) -> float:
    """Return the default L2 penalty: a fixed prior per point, which the summed loss outweighs with more triplets.

    It is reduced when there are so few triplets per object that it would collapse all points to the origin.
    """
    triplets_per_object = float(weights.sum()) / len(np.unique(triplets[weights > 0]))
    return _PENALTIES[method] * min(1.0, triplets_per_object / _FULL_PENALTY_TRIPLETS_PER_OBJECT)


def embed_triplets(
    triplets: Indices,
    weights: Vector,
    shape: tuple[int, int],
    method: str,
    parameter: float,
    *,
    penalty: float,
    max_iter: int,
    tolerance: float,
    seed: int,
) -> Matrix:
    """Return the points, of `shape` (n, d), that minimise the summed loss of `method` + penalty * |points|²."""

    def objective(points: Matrix) -> tuple[float, Matrix]:
        loss, gradient = LOSSES[method](points, triplets, weights, parameter)
        return loss + penalty * float(np.vdot(points, points)), gradient + 2 * penalty * points

    object_count, dimensions = shape
    used_triplets = triplets[weights > 0]
    # A warm-up in extra dimensions avoids the local minima in which the embedding is folded.
    start = np.random.default_rng(seed).normal(0, 0.01, (object_count, dimensions + _EXTRA_DIMENSIONS))
    warm_start = align_to_principal_axes(
        minimize_objective(objective, start, _WARMUP_ITERATIONS, tolerance), used_triplets
    )
    return align_to_principal_axes(
        minimize_objective(objective, warm_start[:, :dimensions], max_iter, tolerance), used_triplets
    )


def compute_triplet_margins(points: Matrix, triplets: Indices) -> Vector:
    """Return, for each triplet, the squared distance from anchor to far minus that from anchor to near."""
    anchors = points[triplets[:, 0]]
    near, far = (np.square(anchors - points[triplets[:, column]]).sum(axis=1) for column in (1, 2))
    return far - near
