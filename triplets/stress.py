"""Metric and non-metric multidimensional scaling (MDS) on a list of weighted pairs."""

from functools import partial
from math import sqrt

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, dijkstra

from ..core.arrays import Indices, Matrix, Vector
from ..core.errors import InputError
from .axes import align_to_principal_axes
from .compiler import jit_compile
from .optimizer import minimize_objective

_LANDMARK_COUNT = 100
_EPSILON = 1e-9

_MAX_ITER, _TOLERANCE = 500, 1e-6
_JITTER = 1e-3


def initialize_classical_mds(
    pairs: Indices, distances: Vector, n: int, dimensions: int, rng: np.random.Generator
) -> Matrix:
    """Return initial points (n, dimensions) from classical MDS of each connected component, each one centred.

    `pairs` (p, 2) must be distinct, and `distances` (p,) must be of the order of 1.
    """
    # A sparse sum drops zeros, which would turn a pair of identical objects into a missing one.
    directed = csr_array((distances + _EPSILON, (pairs[:, 0], pairs[:, 1])), shape=(n, n))
    graph = directed + directed.T
    components = connected_components(graph, directed=False)[1]
    points = np.zeros((n, dimensions))
    for rows in np.split(np.argsort(components, kind="stable"), np.cumsum(np.bincount(components))[:-1]):
        if len(rows) > 1:
            scaled = _fit_landmark_mds(graph[rows][:, rows], len(rows), dimensions, rng)
            points[rows, : scaled.shape[1]] = scaled - scaled.mean(axis=0)
    return points


def _fit_landmark_mds(graph: csr_array, n: int, dimensions: int, rng: np.random.Generator) -> Matrix:
    """Return classical MDS from the distances to a few landmarks, with shortest paths for missing distances."""
    landmarks = rng.permutation(n)[: max(_LANDMARK_COUNT, 2 * dimensions)]
    observed = graph[landmarks].toarray()
    squared = np.where(observed > 0, observed, dijkstra(graph, indices=landmarks)) ** 2
    squared -= squared[:, landmarks].mean(axis=1, keepdims=True)
    products = (squared.mean(axis=0) - squared) / 2
    eigenvalues, eigenvectors = np.linalg.eigh(products[:, landmarks])
    kept = np.flatnonzero(eigenvalues > _EPSILON)[::-1][:dimensions]
    return products.T @ (eigenvectors[:, kept] / np.sqrt(eigenvalues[kept]))


@jit_compile
def _compute_distances(points: Matrix, pairs: Indices) -> Vector:
    distances = np.empty(len(pairs))
    for row in range(len(pairs)):
        a, b = np.uint32(pairs[row, 0]), np.uint32(pairs[row, 1])
        if max(a, b) >= len(points):
            raise IndexError("pairs has the index of a row that does not exist in points")
        squared = 0.0
        for d in range(points.shape[1]):
            squared += (points[a, d] - points[b, d]) ** 2
        distances[row] = sqrt(squared)
    return distances


@jit_compile
def compute_stress(points: Matrix, pairs: Indices, targets: Vector, weights: Vector) -> tuple[float, Matrix]:
    """Return the sum of weight * (distance - target)² over `pairs` (p, 2), and its gradient in `points` (n, d)."""
    if not len(pairs) == len(targets) == len(weights):
        raise ValueError("pairs, targets and weights must have the same length")
    total, gradient = 0.0, np.zeros(points.shape)
    for row, distance in enumerate(_compute_distances(points, pairs)):
        residual = distance - targets[row]
        total += weights[row] * residual**2
        if distance > 0:
            a, b, factor = pairs[row, 0], pairs[row, 1], 2 * weights[row] * residual / distance
            for d in range(points.shape[1]):
                pair_gradient = factor * (points[a, d] - points[b, d])
                gradient[a, d] += pair_gradient
                gradient[b, d] -= pair_gradient
    return total, gradient


def compute_ordinal_stress(
    points: Matrix, pairs: Indices, levels: Indices, weights: Vector
) -> tuple[float, Matrix]:
    """Return Kruskal's stress-1, squared, and its gradient. `levels` (p,) are integer ranks, and `weights` are
    positive.

    The targets are the isotonic regression of the distances on `levels`. Pairs on the same level may be in any order.
    """
    distances = _compute_distances(points, pairs)
    order = np.argsort(levels + distances / (2 * distances.max()), kind="stable")
    targets = np.empty(len(pairs))
    targets[order] = isotonic_regression(distances[order], weights=weights[order]).x
    normaliser = float(weights @ distances**2)
    value = float(weights @ (distances - targets) ** 2) / normaliser
    # The targets are optimal, so their derivative drops out. The quotient rule then gives a raw stress gradient.
    return value, compute_stress(points, pairs, targets / (1 - value), weights)[1] * (
        (1 - value) / normaliser
    )


def embed_ratings(
    pairs: Indices, dissimilarities: Vector, weights: Vector, n: int, dimensions: int, metric: bool, seed: int
) -> Matrix:
    """Return points (n, dimensions) whose distances fit the `dissimilarities` (p,) of `pairs` (p, 2).

    If `metric`, the distances have the unit of the dissimilarities. Otherwise only the order of the dissimilarities is
    used, so they may be negative, and the rated distances have a weighted root mean square of 1.
    """
    if metric and (dissimilarities < 0).any():
        raise InputError("a distance is negative. Only non-metric scaling accepts negative dissimilarities.")
    pairs, values, weights = _merge_duplicate_pairs(pairs, dissimilarities, weights, n)
    if metric:
        unit = _compute_root_mean_square(values, weights)
        return unit * _fit_metric(pairs, values / (unit or 1.0), weights, (n, dimensions), seed)
    return _fit_ordinal(pairs, values, weights, (n, dimensions), seed)


def _fit_metric(
    pairs: Indices, targets: Vector, weights: Vector, shape: tuple[int, int], seed: int
) -> Matrix:
    rng = np.random.default_rng(seed)
    # Jitter is needed because the gradient is zero between coincident points and along a constant dimension.
    start = initialize_classical_mds(pairs, targets, *shape, rng) + rng.normal(0, _JITTER, shape)
    objective = partial(compute_stress, pairs=pairs, targets=targets, weights=weights)
    return align_to_principal_axes(minimize_objective(objective, start, _MAX_ITER, _TOLERANCE), pairs)


def _fit_ordinal(
    pairs: Indices, values: Vector, weights: Vector, shape: tuple[int, int], seed: int
) -> Matrix:
    """Minimise stress-1 with a prior, without which few noisy pairs collapse most points into one cluster.

    The prior, which is also the initialisation, is the distances that these ranks have in an isotropic 2D Gaussian. Its
    weight decreases as the pairs outnumber the coordinates.
    """
    _, levels, counts = np.unique(values, return_inverse=True, return_counts=True)
    prior_distances = np.sqrt(-np.log1p(-(np.cumsum(counts) - counts / 2) / len(values)))[levels]
    coordinate_count = len(np.unique(pairs)) * shape[1]
    prior_weights = weights * (min(1.0, coordinate_count / len(pairs)) / (weights @ prior_distances**2))

    def objective(points: Matrix) -> tuple[float, Matrix]:
        value, gradient = compute_ordinal_stress(points, pairs, levels, weights)
        prior, prior_gradient = compute_stress(points, pairs, prior_distances, prior_weights)
        return value + prior, gradient + prior_gradient

    start = _fit_metric(pairs, prior_distances, weights, shape, seed)
    points = align_to_principal_axes(minimize_objective(objective, start, _MAX_ITER, _TOLERANCE), pairs)
    return points / _compute_root_mean_square(_compute_distances(points, pairs), weights)


def _merge_duplicate_pairs(
    pairs: Indices, values: Vector, weights: Vector, n: int
) -> tuple[Indices, Vector, Vector]:
    """Return each pair of different objects once, with its mean value and total weight, sorted by value."""
    used = (pairs[:, 0] != pairs[:, 1]) & (weights > 0)
    if not used.any():
        raise InputError("no pair of different objects has a rating with a positive weight")
    values, weights = values[used], weights[used]
    codes = np.ravel_multi_index(tuple(np.sort(pairs[used], axis=1).T), (n, n))
    codes, first_indices, pair_indices = np.unique(codes, return_index=True, return_inverse=True)
    totals = np.bincount(pair_indices, weights)
    # Averaging the differences from one rating keeps equal ratings exactly tied.
    means = (
        values[first_indices]
        + np.bincount(pair_indices, weights * (values - values[first_indices][pair_indices])) / totals
    )
    order = np.argsort(means, kind="stable")
    return np.stack(np.divmod(codes[order], n), axis=1).astype(np.int32), means[order], totals[order]


def _compute_root_mean_square(values: Vector, weights: Vector) -> float:
    return sqrt(np.average(values**2, weights=weights))
