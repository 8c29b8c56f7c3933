"""The inputs and result type of the report's section builders, and comparisons with the baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..core.arrays import Matrix, Vector
from ..core.distances import compute_distances
from ..core.schemas.base import Measure
from ..core.schemas.metrics import Report

_BATCH_SIZE = 1024

BASELINES = {
    "mean": "the mean of the anchors",
    "rvm": "a random value in range",
    "rnm": "a random anchor",
}
"""The description of each baseline, by method name. A baseline does not use the image."""
BASELINES_WITH_COSINE = BASELINES | {"cosine": "the features alone, as in image search"}


@dataclass(frozen=True)
class Drawings:
    """The extractors' visualizations of one anchor image."""

    image: str
    pngs: dict[str, bytes]
    """PNG files by extractor label."""


@dataclass(frozen=True)
class Evidence:
    """The data that the report plots in addition to the metrics of report.json.

    It covers the n anchors and a sample of m placed images, in the report's d dimensions.
    """

    anchors: list[str]
    true_positions: Matrix
    """The anchors' true positions, of shape (n, d)."""
    predicted: Matrix
    """The anchors' held-out predictions, of shape (n, d). NaN for an anchor that was never held out."""
    placed: list[str]
    """The names of at most a few thousand images that are not anchors. May be empty."""
    positions: Matrix
    """The placed images' positions, of shape (m, d)."""
    radius: Vector
    """The placed images' radii, of shape (m,). NaN for an image that is too dissimilar to every anchor."""
    novelty: Vector
    """The placed images' novelty in [0, 1], of shape (m,)."""
    drawings: Drawings | None = None

    @cached_property
    def errors(self) -> Vector:
        """Each anchor's held-out Euclidean error, of shape (n,). NaN for an anchor that was never held out."""
        return compute_row_distances(self.true_positions, self.predicted)


@dataclass(frozen=True)
class Section:
    """One section of the report page."""

    name: str
    """The section's HTML id. Its template is `{name}.html`."""
    title: str
    view: object
    """The object that the template reads as `view`."""
    images: Sequence[str] = ()
    """The names of the images whose thumbnails the template reads from `pictures`."""


def compute_row_distances(points: Matrix, others: Matrix | Vector, measure: Measure = "euclidean") -> Vector:
    """Return the distance from each row of `points` to the same row of `others`, or to the single point `others`."""
    others = np.broadcast_to(others, points.shape)
    # Batching limits memory: the differences of all rows can take hundreds of megabytes.
    batches = [slice(start, start + _BATCH_SIZE) for start in range(0, len(points), _BATCH_SIZE)]
    return np.concatenate([compute_distances(points[rows], others[rows], measure) for rows in batches])


def get_baseline_mee(report: Report, name: str) -> float | None:
    """Return the mean Euclidean error of the method `name`, or None if `report` has none."""
    return next((method.mee for method in report.methods if method.name == name), None)


def compute_error_ratio(baseline: float | None, error: float | None) -> float | None:
    """Return `baseline` / `error`, or None if either is None or `error` is 0."""
    return baseline / error if baseline is not None and error else None
