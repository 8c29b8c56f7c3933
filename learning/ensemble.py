"""Predictors, their combination into an ensemble, and the trained space that places images.

Every predictor returns (methods, images, d) from `predict`, and drops methods with `select_methods`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from ..core.arrays import Blocks, Matrix, Tensor, Vector
from ..core.schemas.base import Measure
from ..core.serialization import Array, ArrayModel, stored_as
from ..triplets.axes import compute_principal_axes
from .encoders import BlockSource
from .kernel_ridge import KernelMachines
from .novelty import DomainDetector, NoveltyDetector, RadiusModel
from .preprocessing import Scaler
from .regressors import FittedRegressor

PREDICTIONS_BLOCK = "predictions"
"""The name of the block in which a second-level regressor receives the other methods' predictions."""

Combination = Literal["selection", "stacking"]

_STACKING_PENALTY = 40.0


class EncodingPredictor(ArrayModel):
    """A predictor that encodes local descriptors with its codebooks before it calls `inner`."""

    kind: Literal["encoded"] = "encoded"
    sources: dict[str, BlockSource]
    inner: Predictor

    def __len__(self) -> int:
        return len(self.inner)

    @property
    def blocks(self) -> list[str]:
        """The names of the extracted blocks that it reads."""
        return [source.block for source in self.sources.values()]

    def predict(self, blocks: Blocks) -> Tensor:
        """Return the predictions (methods, images, d)."""
        return self.inner.predict({name: source.transform(blocks) for name, source in self.sources.items()})

    def select_methods(self, indices: list[int]) -> Self:
        """Return a predictor with only the methods at `indices`, and the sources that they read."""
        inner = self.inner.select_methods(indices)
        return type(self)(sources={name: self.sources[name] for name in inner.blocks}, inner=inner)


class WeightingPredictor(ArrayModel):
    """A second-level regressor for each dimension, on the predictions of `parts` for that dimension."""

    kind: Literal["weighted"] = "weighted"
    parts: list[Predictor]
    units: Scaler
    dimensions: list[FittedRegressor]

    def __len__(self) -> int:
        return 1

    @property
    def blocks(self) -> list[str]:
        """The names of the extracted blocks that it reads."""
        return [name for part in self.parts for name in part.blocks]

    def predict(self, blocks: Blocks) -> Tensor:
        """Return the predictions (1, images, d)."""
        return self.combine_predictions(np.concatenate([part.predict(blocks) for part in self.parts]))

    def combine_predictions(self, predictions: Tensor) -> Tensor:
        """Combine the parts' `predictions` (methods, images, d) into (1, images, d)."""
        predictions = self.units.transform(predictions)
        columns = [
            regressor.predict({PREDICTIONS_BLOCK: predictions[:, :, d].T})
            for d, regressor in enumerate(self.dimensions)
        ]
        return self.units.inverse_transform(np.concatenate(columns, axis=2))

    def select_methods(self, indices: list[int]) -> Self:
        """Return this predictor, which has a single method."""
        return self


Predictor = Annotated[
    KernelMachines | FittedRegressor | EncodingPredictor | WeightingPredictor, Field(discriminator="kind")
]


class Blend(ArrayModel):
    """A linear combination per dimension: centre + the sum over methods of weight * (prediction - centre)."""

    weights: Array
    """(methods, d)"""
    centre: Array

    def transform(self, predictions: Tensor) -> Matrix:
        """Combine `predictions` (methods, n, d) into (n, d)."""
        return self.centre + np.einsum("md,mnd->nd", self.weights, predictions - self.centre)


def fit_selection(predictions: Tensor, targets: Matrix) -> Blend:
    """Return the blend that uses the best single method per dimension. `predictions` is (methods, n, d)."""
    best = np.square(predictions - targets).sum(axis=1).argmin(axis=0)
    return Blend(weights=np.eye(len(predictions))[:, best], centre=Scaler.fit_targets(targets).centre)


def fit_stacking(predictions: Tensor, targets: Matrix) -> Blend:
    """Return the non-negative least-squares blend per dimension, shrunk towards the best method overall.

    The methods are highly correlated, so unregularised weights would overfit on few anchors.
    """
    from scipy.optimize import nnls

    scaler = Scaler.fit_targets(targets)
    inputs, scaled_targets = scaler.transform(predictions), scaler.transform(targets)
    errors = np.square(inputs - scaled_targets).mean(axis=1)
    best_method = errors.sum(axis=1).argmin()
    weights = np.zeros(errors.shape)
    for d in range(targets.shape[1]):
        prior = np.sqrt(_STACKING_PENALTY * errors[best_method, d]) * np.eye(len(inputs))
        weights[:, d] = nnls(
            np.r_[inputs[:, :, d].T, prior], np.r_[scaled_targets[:, d], prior[best_method]]
        )[0]
    return Blend(weights=weights, centre=scaler.centre)


COMBINATIONS: dict[str, Callable[[Tensor, Matrix], Blend]] = {
    "selection": fit_selection,
    "stacking": fit_stacking,
}


class SimilarityTransform(ArrayModel):
    """The map positions @ matrix + shift, which preserves the ratios of distances.

    A learned space has an arbitrary orientation, and this keeps it stable from one model to the next.
    """

    matrix: Array
    shift: Array

    @classmethod
    def fit_principal_axes(cls, positions: Matrix, scaled: bool) -> Self:
        """Fit the transform that centres `positions` and orders the axes by decreasing variance.

        If `scaled`, the root mean square distance from the centre becomes 1.
        """
        centred = positions - positions.mean(axis=0)
        axes = compute_principal_axes(centred)
        if scaled:
            axes = axes / (np.linalg.norm(centred.std(axis=0)) or 1)
        return cls(matrix=axes, shift=-positions.mean(axis=0) @ axes)

    @classmethod
    def fit_procrustes(cls, positions: Matrix, targets: Matrix, scaled: bool) -> Self:
        """Fit the transform that best aligns `positions` with `targets`, whose number of dimensions may differ."""
        from scipy.linalg import orthogonal_procrustes

        targets = resize_dimensions(targets, positions.shape[1])
        centred, centred_targets = positions - positions.mean(axis=0), targets - targets.mean(axis=0)
        matrix = orthogonal_procrustes(centred, centred_targets)[0]
        if scaled and centred.any() and centred_targets.any():
            matrix = matrix * (np.linalg.norm(centred_targets) / np.linalg.norm(centred))
        return cls(matrix=matrix, shift=targets.mean(axis=0) - positions.mean(axis=0) @ matrix)

    def transform(self, positions: Matrix) -> Matrix:
        """Return the transformed `positions` (n, d)."""
        return positions @ self.matrix + self.shift


def resize_dimensions(positions: Matrix, dimensions: int) -> Matrix:
    """Truncate or zero-pad `positions` to (n, `dimensions`)."""
    return np.pad(positions[:, :dimensions], ((0, 0), (0, max(dimensions - positions.shape[1], 0))))


@dataclass(frozen=True)
class PlacementArrays:
    """The placements of a batch of images, with one row per image."""

    positions: Matrix
    points: Matrix
    """The float32 vectors that search compares. They equal the positions, except for anchors and their copies, centred
    and divided by `Space.unit` so that single precision is sufficient.
    """
    radius: Vector
    """NaN for an image that is too dissimilar to every anchor."""
    novelty: Vector


class Ensemble(ArrayModel):
    """Predictors whose methods are blended per dimension, and then optionally transformed by `frame`."""

    predictors: list[Predictor]
    blend: Blend
    frame: SimilarityTransform | None = None

    @property
    def centre(self) -> Vector:
        """The blend's centre (d,) in the output coordinates."""
        return self.frame.transform(self.blend.centre) if self.frame else self.blend.centre

    @property
    def blocks(self) -> list[str]:
        """The sorted names of the extracted blocks that the predictors read."""
        return sorted({name for predictor in self.predictors for name in predictor.blocks})

    def predict(self, blocks: Blocks) -> Matrix:
        """Return the positions (images, d)."""
        blended = self.blend.transform(
            np.concatenate([predictor.predict(blocks) for predictor in self.predictors])
        )
        return self.frame.transform(blended) if self.frame else blended

    def prune(self) -> Ensemble:
        """Return a copy without the methods that have zero weight in every dimension."""
        used = np.abs(self.blend.weights).sum(axis=1) > 0
        if not used.any():
            used[-1] = True
        predictors, start = [], 0
        for predictor in self.predictors:
            indices = np.flatnonzero(used[start : start + len(predictor)]).tolist()
            start += len(predictor)
            if indices:
                predictors.append(predictor.select_methods(indices))
        blend = Blend(weights=self.blend.weights[used], centre=self.blend.centre)
        return Ensemble(predictors=predictors, blend=blend, frame=self.frame)


class Space(ArrayModel):
    """A trained similarity space: everything that is needed to place an image from its blocks."""

    dimensions: list[str]
    ensemble: Ensemble
    novelty_detector: Annotated[NoveltyDetector, stored_as("typicality")]
    """The novelty detector."""
    radius: RadiusModel
    unit: float
    measure: Measure = "euclidean"
    search_shifts: Array
    """(anchors, d): the offset from each anchor's prediction to its search position. It also applies to its copies."""
    questions: Array | None = None
    """The sorted IDs, from `Relations.compute_question_ids`, of the questions that training had judgments for. They
    identify neither responses nor respondents. None in older models.
    """
    domain: DomainDetector | None = None
    """None in older models, which withhold a radius by kNN distance alone."""

    def place(self, blocks: Blocks) -> PlacementArrays:
        """Return the position, search vector, radius and novelty of each image in `blocks`."""
        positions = self.ensemble.predict(blocks)
        scores = self.novelty_detector.score_images(blocks)
        shifts = np.where(scores.duplicate_index[:, None] >= 0, self.search_shifts[scores.duplicate_index], 0)
        points = positions + shifts - (self.ensemble.centre if self.measure == "euclidean" else 0)
        points = (points / self.unit).astype(np.float32)
        radius, novelty = self.radius.predict(scores.knn_distance), scores.novelty
        if self.domain is not None:
            in_domain = self.domain.is_in_domain(blocks) | (scores.duplicate_index >= 0)
            radius, novelty = np.where(in_domain, radius, np.nan), np.where(in_domain, novelty, 1.0)
        return PlacementArrays(positions, points, radius, novelty)
