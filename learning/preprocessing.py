"""Scaling of blocks and targets, and the preprocessing that turns blocks into a regressor's input matrix."""

import warnings
from typing import Any, Literal, Self

import numpy as np
import scipy
from numpy.typing import DTypeLike
from pydantic import Field

from ..core.arrays import Blocks, Indices, Matrix, Vector
from ..core.errors import LimitError
from ..core.serialization import Array, ArrayModel
from .feature_maps import FeatureMapName, mapped

_VARIANCE_FLOOR = 0.1

_MAX_COLUMNS = 8192
_PENALTY_RATIO, _PENALTY_COUNT = 0.5, 24


class Scaler(ArrayModel):
    """The affine transform (values - centre) / spread."""

    centre: Array
    spread: Array

    @classmethod
    def fit_block(cls, block: Matrix) -> Self:
        """Fit a scaler that standardises each column of `block`, and makes the mean squared distance between rows 1."""
        values = np.asarray(block, np.float32)
        centre = values.mean(axis=0, dtype=np.float64).astype(np.float32)
        centred = values - centre
        variance = np.einsum("ij,ij->j", centred, centred) / len(values)
        if not variance.any():
            return cls(centre=centre, spread=np.ones_like(centre))
        # Without a floor, a histogram bin that is rare in training would dominate the distances of a new image.
        floored = variance + _VARIANCE_FLOOR * variance.mean()
        return cls(centre=centre, spread=np.sqrt(floored * 2 * (variance / floored).sum()))

    @classmethod
    def fit_targets(cls, targets: Matrix) -> Self:
        """Fit a scaler that standardises each dimension. A constant one maps to exactly 0, and back exactly."""
        varies = np.ptp(targets, axis=0) > 0
        centre = np.where(varies, targets.mean(axis=0), targets[0])
        return cls(centre=centre, spread=np.where(varies, targets.std(axis=0), 1))

    @classmethod
    def fit_range(cls, targets: Matrix) -> Self:
        """Fit a scaler that maps each dimension of `targets` to the range from 0 to 1."""
        span = np.ptp(targets, axis=0)
        return cls(centre=targets.min(axis=0), spread=np.where(span > 0, span, 1))

    def transform(self, values: Matrix, dtype: type = np.float64) -> Matrix:
        """Return a scaled copy of `values` in `dtype`."""
        scaled = np.array(values, dtype)
        scaled -= self.centre
        scaled /= self.spread
        return scaled

    def inverse_transform(self, scaled: Matrix) -> Matrix:
        """Return `scaled` in the original units."""
        return scaled * self.spread + self.centre


class Preprocessor(ArrayModel):
    """Fitted preprocessing: power, scaling, concatenation, feature map, column selection and PCA, in that order."""

    power: float
    scalers: dict[str, Scaler]
    map: FeatureMapName = "none"
    order: int = 1
    columns: Array | None = None
    factors: Array | None = None
    components: Array | None = None

    def transform(self, blocks: Blocks, dtype: type = np.float64) -> Matrix:
        """Return the input matrix (images, features) for `blocks`."""
        parts = [
            scaler.transform(apply_signed_power(blocks[name], self.power), dtype)
            for name, scaler in self.scalers.items()
        ]
        joined = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        joined = mapped(joined, self.map, self.order)
        if self.columns is not None:
            joined = joined[:, self.columns] * np.asarray(self.factors, dtype)
        return joined if self.components is None else joined @ self.components.astype(dtype)


class PreprocessingParams(ArrayModel):
    """The preprocessing keys of a recipe.

    Blocks are scaled to equal mean squared distances that sum to 1, so that a long block cannot dominate.
    """

    power: float = Field(default=1, gt=0, le=1)
    """0.5 takes square roots, which suits histograms."""
    scaling: Literal["standard", "range", "none", "histogram"] = "standard"
    """`histogram` scales the mean sum, not the mean squared distance, to 1."""
    map: FeatureMapName = "none"
    order: int = Field(default=1, ge=1, le=5)
    reduce: float = Field(default=1, gt=0, le=1)
    """The fraction of the columns that convex kernel reduction keeps."""
    pca: int = Field(default=0, ge=0, le=10_000)
    """The number of principal components to keep. 0 disables PCA."""

    def fit(self, blocks: Blocks) -> Preprocessor:
        """Return the preprocessor fitted to `blocks`."""
        scalers = {}
        for name, block in blocks.items():
            scaler = self._fit_scaler(apply_signed_power(block, self.power))
            scalers[name] = Scaler(
                centre=scaler.centre,
                spread=scaler.spread * len(blocks) ** (1 if self.scaling == "histogram" else 0.5),
            )
        preprocessor = Preprocessor(power=self.power, scalers=scalers, map=self.map, order=self.order)
        if self.reduce < 1:
            columns, factors = reduce_kernel(preprocessor.transform(blocks, np.float32), self.reduce)
            preprocessor = preprocessor.model_copy(update={"columns": columns, "factors": factors})
        if not self.pca:
            return preprocessor
        from sklearn.utils.extmath import randomized_svd

        inputs = preprocessor.transform(blocks, np.float32)
        axes = randomized_svd(inputs - inputs.mean(axis=0), min(self.pca, *inputs.shape), random_state=0)[2]
        return preprocessor.model_copy(update={"components": axes.T})

    def _fit_scaler(self, values: Matrix) -> Scaler:
        if self.scaling == "standard":
            return Scaler.fit_block(values)
        if self.scaling == "histogram":
            return Scaler(centre=np.zeros(1), spread=np.array([np.abs(values).sum(axis=1).mean() or 1.0]))
        low, span = values.min(axis=0), np.ptp(values, axis=0)
        if self.scaling == "none":
            low, span = np.zeros_like(low), np.ones_like(span)
        span = np.where(span > 0, span, 1)
        return Scaler(centre=low, spread=span * (np.sqrt(2 * (values / span).var(axis=0).sum()) or 1))


def apply_signed_power(block: Matrix, power: float, dtype: DTypeLike = np.float32) -> Matrix:
    """Return sign(block) * |block| ** power in `dtype`."""
    values = np.asarray(block, dtype)
    return values if power == 1 else np.copysign(np.abs(values) ** power, values)


def reduce_kernel(inputs: Matrix, fraction: float) -> tuple[Indices, Vector]:
    """Select at most `fraction` of the columns of `inputs`. Return their indices and their scale factors.

    This is convex kernel reduction (Gavves et al., 2012). The dot product K is a sum of one kernel K_j per column. The
    weights c ≥ 0 minimise |K - sum of c_j K_j|² + penalty * |c|₁ over all pairs of rows, with the penalty that leaves
    the requested number of columns.
    """
    width = inputs.shape[1]
    if width > _MAX_COLUMNS:
        raise LimitError(f"reduce takes at most {_MAX_COLUMNS:,} columns, and these blocks have {width:,}.")
    centred = inputs - inputs.mean(axis=0, dtype=float)
    overlaps = np.square(centred.T @ centred)
    overlaps /= overlaps.diagonal().mean() or 1
    overlaps[np.diag_indices(width)] += 1e-6
    # A Cholesky factor of the overlaps gives the same objective as the n² pairs.
    factor = scipy.linalg.cholesky(overlaps)
    target, column_count = factor.sum(axis=1), max(1, int(fraction * width))
    path = _compute_lasso_path(
        factor,
        target,
        overlaps,
        overlaps.sum(axis=1).max() / width * _PENALTY_RATIO ** np.arange(1, _PENALTY_COUNT),
    )
    weights = path[
        :,
        min(np.searchsorted(np.maximum.accumulate((path > 0).sum(axis=0)), column_count), _PENALTY_COUNT - 2),
    ]
    columns = np.sort(np.argsort(-weights * np.sqrt(overlaps.diagonal()), kind="stable")[:column_count])
    # The penalty selects the columns but also shrinks their weights, so the weights are refitted without it.
    weights = _compute_lasso_path(
        factor[:, columns], target, overlaps[np.ix_(columns, columns)], np.array([1e-12])
    )[:, 0]
    return columns[weights > 0], np.sqrt(weights[weights > 0])


def _compute_lasso_path(design: Matrix, target: Vector, gram: Matrix, penalties: Vector) -> Matrix:
    """Return the non-negative lasso coefficients (columns, penalties)."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import lasso_path

    options: dict[str, Any] = {"precompute": gram, "Xy": design.T @ target, "alphas": penalties}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return lasso_path(design, target, positive=True, max_iter=100, tol=1e-7, **options)[1]
