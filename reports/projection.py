"""The projection of a space with any number of dimensions onto at most two plot axes."""

from dataclasses import dataclass

import numpy as np

from ..core.arrays import Matrix, Vector
from .formatting import format_percent

_RELATIVE_TOLERANCE = 1e-14


@dataclass(frozen=True)
class ProjectionAxis:
    """A labelled line through `origin` along the unit vector `direction`."""

    label: str
    origin: Vector
    direction: Vector

    def project_coordinates(self, coordinates: Matrix) -> Vector:
        """Return the coordinate on this axis of each row of `coordinates`, which is (n_images, n_dimensions)."""
        return (coordinates.reshape(-1, len(self.origin)) - self.origin) @ self.direction


def compute_plot_axes(positions: Matrix, dimensions: list[str]) -> list[ProjectionAxis]:
    """Return the plot axes for `positions`, which is (n_anchors, n_dimensions).

    If at most two dimensions vary, they are the axes. Otherwise the axes are the first two principal components.
    Collinear positions get one axis.
    """
    varying_columns = np.flatnonzero(np.ptp(positions, axis=0) > 0)
    if len(varying_columns) > 2:
        return _compute_principal_axes(positions.astype(np.float64), dimensions)
    identity = np.eye(len(dimensions))
    return [
        ProjectionAxis(dimensions[column], np.zeros(len(dimensions)), identity[column])
        for column in varying_columns.tolist() or [0]
    ]


def _compute_principal_axes(positions: Matrix, dimensions: list[str]) -> list[ProjectionAxis]:
    centre = positions.mean(axis=0)
    centred = positions - centre
    is_wide = len(centred) < len(dimensions)
    directions = (
        np.linalg.svd(centred, full_matrices=False)[2]
        if is_wide
        else np.linalg.eigh(centred.T @ centred)[1].T[::-1]
    )
    axes: list[ProjectionAxis] = []
    for number, direction in enumerate(directions[:2], start=1):
        # An eigenvalue far below the first is dominated by rounding error, so the projected variance is measured.
        variance_ratio = float(np.square(centred @ direction).sum() / np.square(centred).sum())
        if variance_ratio < _RELATIVE_TOLERANCE**2:
            break
        leading_column = int(np.abs(direction).argmax())
        label = (
            f"Principal axis {number}: {format_percent(variance_ratio)} of the variance, "
            f"led by {dimensions[leading_column]}"
        )
        axes.append(ProjectionAxis(label, centre, direction * np.sign(direction[leading_column])))
    return axes
