"""Distances between positions. The "dot" measure is the negated dot product, so lower is always more similar."""

import numpy as np

from .arrays import Indices, Matrix, Vector
from .schemas.base import Measure

# A block of the distance matrix and its temporary fit in the CPU cache.
_BLOCK_ELEMENT_COUNT = 2**15


def get_measure(by_dot_product: bool) -> Measure:
    """Return the measure that corresponds to a model's `by_dot_product` flag."""
    return "dot" if by_dot_product else "euclidean"


def compute_distances(positions: Matrix, others: Matrix | Vector, measure: Measure) -> Vector:
    """Return the distance from each row of `positions` to the same row of `others`, or to a single position."""
    if measure == "euclidean":
        return np.linalg.norm(positions - others, axis=1)
    return -(positions @ others if others.ndim == 1 else np.vecdot(positions, others))


def compute_pair_distances(positions: Matrix, first: Indices, second: Indices, measure: Measure) -> Vector:
    """Return the distance between rows `first[i]` and `second[i]` of `positions`, in O(n_pairs) memory."""
    totals = np.zeros(len(first))
    for column in positions.T:
        left, right = column[first], column[second]
        totals += np.square(left - right) if measure == "euclidean" else left * right
    return np.sqrt(totals) if measure == "euclidean" else -totals


def compute_distance_matrix(positions: Matrix, others: Matrix, measure: Measure) -> Matrix:
    """Return the (n_positions, n_others) distances between the rows of `positions` and of `others`."""
    if measure == "dot":
        return -positions @ others.T
    # Summing squared differences, unlike expanding the square, is exactly symmetric with a zero diagonal.
    squares, other_columns = np.zeros((len(positions), len(others))), np.ascontiguousarray(others.T)
    block_height = max(1, _BLOCK_ELEMENT_COUNT // max(1, len(others)))
    for start in range(0, len(positions), block_height):
        rows = slice(start, start + block_height)
        differences = np.empty_like(squares[rows])
        for column, other_column in zip(positions[rows].T, other_columns, strict=True):
            np.subtract(column[:, None], other_column, out=differences)
            squares[rows] += np.square(differences, out=differences)
    return np.sqrt(squares, out=squares)


def compute_ranking_offsets(positions: Matrix, measure: Measure) -> Vector:
    """Return `offsets` such that `offsets - positions @ query` sorts the rows by distance to any `query`."""
    if measure == "euclidean":
        return np.square(positions).sum(axis=1) / 2
    return np.zeros(len(positions), positions.dtype)
