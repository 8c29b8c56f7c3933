"""A canonical orientation for an embedding that is determined only by its distances."""

import numpy as np

from ..core.arrays import Indices, Matrix


def align_to_principal_axes(points: Matrix, used_indices: Indices) -> Matrix:
    """Centre `points` (n, d) and rotate them to their principal axes. Rows not in `used_indices` become zero."""
    is_used = np.bincount(used_indices.ravel(), minlength=len(points)) > 0
    centred = np.where(is_used[:, None], points - points[is_used].mean(axis=0), 0.0)
    return centred @ compute_principal_axes(centred)


def compute_principal_axes(centred: Matrix) -> Matrix:
    """Return the principal axes of `centred` as columns, by decreasing variance, each with non-negative skew."""
    axes = np.linalg.eigh(centred.T @ centred)[1][:, ::-1]
    return axes * np.where(np.power(centred @ axes, 3).sum(axis=0) < 0, -1, 1)
