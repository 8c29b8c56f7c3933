"""Unsupervised comparison of images: near-duplicate groups, novelty, the error radius and out-of-domain detection."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import numpy as np

from ..core.arrays import Blocks, Indices, Matrix, Vector, count_block_rows, pool_block
from ..core.serialization import Array, ArrayModel, stored_as
from .folds import sample_group_representatives
from .kernels import compute_squared_distances
from .preprocessing import Scaler

_SKETCH_LENGTH = 768
_MAX_BATCH_PAIRS = 2**22
_PARTITION_SAMPLE_SIZE = 2000

_MAX_COPIES = 30
_MAX_DISTANCE_RATIO = 0.78
_MAX_COPY_DISTANCE = 0.62
_MIN_GROUPS = 5

RADIUS_COVERAGE = 0.9
_NEIGHBOUR_COUNT = 5
_DUPLICATE_DISTANCE_FACTOR = 0.6

_MAX_REFERENCES = 256
_MAX_CALIBRATION_ROWS = 2000
_RIDGE = 0.05
_INTERCEPT_VARIANCE = 10
_MIN_LOG_SPREAD = 0.01
_ACCEPTED_FRACTION = 0.975
_FENCE_FACTOR = 2.2
_SMALL_SAMPLE_SIZE = 30
_SMALL_SAMPLE_MARGIN = 40


class Sketch(ArrayModel):
    """A count sketch: it sums the scaled blocks' columns, with random signs, into one short vector per image.

    Blocks have equal weight, and the mean squared distance between training images is about 1.
    """

    scalers: dict[str, Scaler]

    @classmethod
    def fit(cls, blocks: Blocks) -> Self:
        """Fit a scaler to each of `blocks`."""
        return cls(scalers={name: Scaler.fit_block(pool_block(block)) for name, block in blocks.items()})

    def transform(self, blocks: Blocks) -> Matrix:
        """Return the float32 sketches (images, length)."""
        sketches = np.zeros((count_block_rows(blocks), _SKETCH_LENGTH), np.float32)
        for name, scaler in self.scalers.items():
            # RandomState's stream is frozen across NumPy versions, which stored models rely on.
            rng = np.random.RandomState(zlib.crc32(name.encode()))
            scaled = scaler.transform(pool_block(blocks[name]), np.float32)
            scaled *= (2 * rng.randint(2, size=scaled.shape[1]) - 1).astype(np.float32)
            for start in range(0, scaled.shape[1], _SKETCH_LENGTH):
                part = scaled[:, start : start + _SKETCH_LENGTH]
                offset = rng.randint(_SKETCH_LENGTH - part.shape[1] + 1)
                sketches[:, offset : offset + part.shape[1]] += part
        return sketches / np.float32(len(self.scalers) ** 0.5)


def find_nearest_rows(
    queries: Matrix, rows: Matrix, k: int, groups: Indices | None = None
) -> tuple[Indices, Matrix]:
    """Return the indices and the distances (queries, k) of each query's `k` nearest `rows`, nearest first.

    With `groups`, `queries` must be `rows`, and the rows in a query's group are at an infinite distance.
    """
    k = min(k, len(rows))
    indices, distances = np.empty((len(queries), k), int), np.empty((len(queries), k))
    batch_size = max(_MAX_BATCH_PAIRS // len(rows), 128)
    for start in range(0, len(queries), batch_size):
        batch = slice(start, start + batch_size)
        squared = compute_squared_distances(queries[batch], rows)
        if groups is not None:
            squared[groups[batch, None] == groups] = np.inf
        candidates = _find_smallest_columns(squared, k)
        indices[batch] = np.take_along_axis(
            candidates, np.take_along_axis(squared, candidates, 1).argsort(axis=1), 1
        )
        distances[batch] = np.sqrt(np.take_along_axis(squared, indices[batch], 1))
    return indices, distances


def _find_smallest_columns(values: Matrix, k: int) -> Indices:
    """Return the columns of each row's `k` smallest values. A long row is first filtered by a sample's k-th value."""
    if values.shape[1] < 2 * _PARTITION_SAMPLE_SIZE or k > _PARTITION_SAMPLE_SIZE // 10:
        return np.argpartition(values, k - 1, axis=1)[:, :k]
    bounds = np.partition(values[:, :_PARTITION_SAMPLE_SIZE], k - 1, axis=1)[:, k - 1]
    candidates = (np.flatnonzero(row <= bound) for row, bound in zip(values, bounds, strict=True))
    return np.array(
        [
            columns[np.argpartition(row[columns], k - 1)[:k]]
            for row, columns in zip(values, candidates, strict=True)
        ]
    )


def group_near_duplicates(sketches: Matrix) -> Indices:
    """Return a group for each row of `sketches`, so that validation can hold out near-duplicates together.

    Two rows share a group if each is much nearer to the other than to the remaining rows. A group may hold copies,
    mirror images, second shots or distinct but very similar stimuli: only pixels identify true copies.

    In a sketch, a re-encoded photo is at a distance of about 0.2, its mirror image or a second shot at about 0.45, and
    the nearest other photo at about 0.7. Requiring a gap as well as a small distance prevents a smooth series of
    stimuli from merging into one group.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    distinct, distinct_indices = np.unique(sketches, axis=0, return_inverse=True)
    n = len(distinct)
    if n <= _MIN_GROUPS:
        return distinct_indices
    neighbours, distances = find_nearest_rows(distinct, distinct, 2 + min(_MAX_COPIES, n // _MIN_GROUPS))
    gaps = (distances[:, :-1] < _MAX_DISTANCE_RATIO * distances[:, 1:]) & (
        distances[:, :-1] < _MAX_COPY_DISTANCE
    )
    is_before_gap = np.logical_or.accumulate(gaps[:, ::-1], axis=1)[:, ::-1]
    rows, ranks = np.nonzero(is_before_gap)
    graph = coo_array((np.ones(len(rows)), (rows, neighbours[rows, ranks])), shape=(n, n))
    return connected_components(graph, connection="strong")[1][distinct_indices]


def merge_groups_by_label(copies: Indices, labels: list[str]) -> Indices:
    """Merge the groups in `copies` whose rows share a value in `labels`. Empty labels are ignored."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows = np.flatnonzero([bool(label) for label in labels])
    if not len(rows):
        return copies
    group_count = copies.max() + 1
    label_nodes = group_count + np.unique(np.array(labels)[rows], return_inverse=True)[1]
    graph = coo_array((np.ones(len(rows)), (copies[rows], label_nodes)), shape=(label_nodes.max() + 1,) * 2)
    return connected_components(graph, directed=False)[1][copies]


@dataclass(frozen=True)
class NoveltyScores:
    """The result of comparing each image with the anchors."""

    knn_distance: Vector
    novelty: Vector
    """The fraction of the anchors that have a smaller kNN distance than the image."""
    duplicate_index: Indices
    """The index of the anchor that the image duplicates, or -1."""


class NoveltyDetector(ArrayModel):
    """Measures novelty by kNN distance: the mean distance to the nearest anchors in the sketch."""

    sketch: Sketch
    anchors: Array
    knn_distances: Annotated[Array, stored_as("strangeness")]
    """(anchors,): each anchor's kNN distance, excluding its own group."""
    duplicate_radii: Annotated[Array, stored_as("reach")]
    """(anchors,): the distance from each anchor within which an image is its duplicate."""

    @classmethod
    def fit(cls, blocks: Blocks, groups: Indices) -> Self:
        """Fit the detector to the anchors' `blocks` and `groups`."""
        sketch = Sketch.fit(blocks)
        anchors = sketch.transform(blocks)
        distances = find_nearest_rows(anchors, anchors, _NEIGHBOUR_COUNT, groups)[1]
        distances = np.where(np.isfinite(distances), distances, distances[:, :1])
        return cls(
            sketch=sketch,
            anchors=anchors.astype(np.float16),
            knn_distances=distances.mean(axis=1),
            duplicate_radii=_DUPLICATE_DISTANCE_FACTOR * distances[:, 0],
        )

    @cached_property
    def _anchors_float32(self) -> Matrix:
        return self.anchors.astype(np.float32)

    def score_images(self, blocks: Blocks) -> NoveltyScores:
        """Return the kNN distance, novelty and duplicated anchor of each image in `blocks`."""
        sketches = self.sketch.transform(blocks)
        neighbours = find_nearest_rows(sketches, self._anchors_float32, _NEIGHBOUR_COUNT)[0]
        # Recomputing the distances in double precision makes them independent of the batch.
        distances = np.column_stack(
            [
                np.linalg.norm(self._anchors_float32[indices] - sketches.astype(float), axis=1)
                for indices in neighbours.T
            ]
        )
        duplicate_index = np.where(
            distances[:, 0] <= self.duplicate_radii[neighbours[:, 0]], neighbours[:, 0], -1
        )
        knn_distance = np.where(
            duplicate_index >= 0, self.knn_distances[duplicate_index], distances.mean(axis=1)
        )
        novelty = np.searchsorted(np.sort(self.knn_distances), knn_distance) / len(self.knn_distances)
        return NoveltyScores(knn_distance, novelty, duplicate_index)


class RadiusModel(ArrayModel):
    """The error radius size * knn_distance ** growth, within the range of the anchors' kNN distances."""

    size: float
    growth: float
    min_knn_distance: Annotated[float, stored_as("least")]
    """The lower bound to which kNN distances are clipped."""
    max_knn_distance: Annotated[float, stored_as("most")]
    """The largest kNN distance that gets a radius."""

    @classmethod
    def fit(cls, knn_distance: Vector, errors: Vector) -> Self:
        """Calibrate the radius on the anchors' held-out `errors`, as in conformal prediction."""
        low, high = np.maximum(np.quantile(knn_distance, [0.01, 0.99]), 1e-6)
        knn_distance = np.maximum(knn_distance, low)
        x, y = np.log(knn_distance), np.log(errors + 1e-3 * errors.mean() + 1e-300)
        growth = float(np.clip(np.cov(x, y)[0, 1] / (x.var(ddof=1) + 1e-12), 0.5, 3))
        level = min(1, RADIUS_COVERAGE * (1 + 1 / len(errors)))
        size = float(np.quantile(errors / knn_distance**growth, level, method="higher"))
        # A small sample of anchors underestimates the kNN distance of in-domain images.
        return cls(
            size=size, growth=growth, min_knn_distance=low, max_knn_distance=high * (1.04 + 4 / len(errors))
        )

    def predict(self, knn_distance: Vector) -> Vector:
        """Return the radius for each `knn_distance`, or NaN above the calibrated range."""
        radius = self.size * np.maximum(knn_distance, self.min_knn_distance) ** self.growth
        return np.where(knn_distance <= self.max_knn_distance, radius, np.nan)


class BlockDomain(ArrayModel):
    """A sample of the anchors in one block, and the distribution of the anchors' log distances from it."""

    scaler: Scaler
    references: Array
    """(references, length), scaled."""
    log_median: float = 0
    log_spread: float = 1

    @classmethod
    def fit(cls, block: Matrix, reference_count: int) -> tuple[Self, Vector]:
        """Use the first `reference_count` rows as references. Also return each row's leave-one-out z-score."""
        scaler = Scaler.fit_block(block)
        unscaled = cls(scaler=scaler, references=scaler.transform(block[:reference_count]).astype(np.float16))
        left_out = _compute_log_distance(1 / np.diag(unscaled._precision) - _RIDGE)
        distances = np.r_[left_out, unscaled.compute_z_scores(block[reference_count:])]
        low, median, high = np.quantile(distances, [0.16, 0.5, 0.84])
        spread = max((high - low) / 2, _MIN_LOG_SPREAD)
        fitted = cls(scaler=scaler, references=unscaled.references, log_median=median, log_spread=spread)
        return fitted, (distances - median) / spread

    @cached_property
    def _references(self) -> Matrix:
        return self.references.astype(float)

    @cached_property
    def _precision(self) -> Matrix:
        gram = self._references @ self._references.T + _INTERCEPT_VARIANCE
        return np.linalg.inv(gram + _RIDGE * np.eye(len(gram)))

    def compute_z_scores(self, block: Matrix) -> Vector:
        """Return the z-score of each row's log Mahalanobis distance from the references.

        The distance is computed in its dual form: the predictive variance of a linear Gaussian process.
        """
        rows = self.scaler.transform(block)
        products = rows @ self._references.T + _INTERCEPT_VARIANCE
        explained = (products @ self._precision * products).sum(axis=1)
        variance = np.square(rows).sum(axis=1) + _INTERCEPT_VARIANCE - explained
        return (_compute_log_distance(variance) - self.log_median) / self.log_spread


class DomainDetector(ArrayModel):
    """Detects images from another domain than the anchors'.

    The kNN distance fails at this for diverse anchors, because two of them are about as far apart as either is from an
    out-of-domain image. Such an image does vary in directions in which the anchors do not, which a regularised
    Mahalanobis distance measures. It is computed per block, so that blocks which cannot separate the domains do not
    dilute those which can.
    """

    blocks: dict[str, BlockDomain]
    threshold: float

    @classmethod
    def fit(cls, blocks: Blocks, groups: Indices) -> Self:
        """Calibrate on one anchor from each of `groups`, because a copy would make its original look typical."""
        rows = np.random.default_rng(0).permutation(
            sample_group_representatives(groups, _MAX_CALIBRATION_ROWS)
        )
        fits = {
            name: BlockDomain.fit(pool_block(block[rows]), _MAX_REFERENCES) for name, block in blocks.items()
        }
        scores = _combine_z_scores([z_scores for _, z_scores in fits.values()])
        return cls(blocks={name: fit[0] for name, fit in fits.items()}, threshold=_compute_threshold(scores))

    def is_in_domain(self, blocks: Blocks) -> Vector:
        """Return the mask of the images in `blocks` that are in the anchors' domain."""
        z_scores = [domain.compute_z_scores(pool_block(blocks[name])) for name, domain in self.blocks.items()]
        return _combine_z_scores(z_scores) <= self.threshold


def _compute_log_distance(variance: Vector) -> Vector:
    return np.log(np.maximum(variance, 1e-12)) / 2


def _combine_z_scores(z_scores: list[Vector]) -> Vector:
    """Return the root mean square excess over z = -1, so that a typical block cannot cancel an atypical one."""
    return np.sqrt(np.square(np.maximum(np.array(z_scores) + 1, 0)).mean(axis=0))


def _compute_threshold(scores: Vector) -> float:
    """Return the conformal quantile of the anchors' `scores`, capped so that a few outliers cannot raise it."""
    count = len(scores)
    median, upper, conformal = np.quantile(scores, [0.5, 0.9, min(1, _ACCEPTED_FRACTION * (1 + 1 / count))])
    # Few anchors understate the tail.
    margin = _SMALL_SAMPLE_MARGIN * max(0, 1 / count - 1 / _SMALL_SAMPLE_SIZE)
    return float(min(conformal, median + _FENCE_FACTOR * (upper - median)) + margin + 1e-6)
