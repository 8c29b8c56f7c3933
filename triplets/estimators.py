"""The triplet and rating embeddings as scikit-learn estimators, with their input validation."""

from math import inf
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from ..core.arrays import Indices, Matrix, Tensor, Vector
from ..core.errors import InputError
from .embedding import compute_default_penalty, compute_triplet_margins, embed_triplets
from .losses import get_default_loss_parameter
from .stress import embed_ratings


class _Embedding(BaseEstimator):
    embedding_: Matrix
    random_state: Any

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        raise NotImplementedError

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Matrix:
        """Fit the embedding, and return `embedding_` (n_objects, n_components)."""
        return self.fit(X, y, sample_weight).embedding_

    def _draw_seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31 - 1))


class _TripletEmbedding(_Embedding):
    _method: ClassVar[str]

    def __init__(
        self,
        n_components: int = 2,
        *,
        n_objects: int | None = None,
        penalty: float | None = None,
        parameter: float | None = None,
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.n_objects = n_objects
        self.penalty = penalty
        self.parameter = parameter
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        """Fit to `X` (t, 3): zero-based rows of (anchor, near, far). A weight is a repeat count for its row."""
        _check_no_targets(y)
        dimensions = _validate_positive_integer(self.n_components, "n_components")
        object_count = (
            None if self.n_objects is None else _validate_positive_integer(self.n_objects, "n_objects")
        )
        triplets = _validate_triplets(X, object_count)
        parameter = get_default_loss_parameter(self._method, dimensions)
        if self.parameter is not None:
            parameter = _validate_positive_number(self.parameter, "parameter")
        weights = _validate_weights(sample_weight, (len(triplets),))
        penalty = (
            compute_default_penalty(self._method, triplets, weights) if self.penalty is None else self.penalty
        )
        self.embedding_ = embed_triplets(
            triplets,
            weights,
            (object_count or int(triplets.max()) + 1, dimensions),
            self._method,
            parameter,
            penalty=_validate_positive_number(penalty, "penalty", allow_zero=True),
            max_iter=_validate_positive_integer(self.max_iter, "max_iter"),
            tolerance=_validate_positive_number(self.tol, "tol", allow_zero=True),
            seed=self._draw_seed(),
        )
        return self

    def predict(self, X: Any) -> Vector:
        """Return, for each row (a, b, c) of `X`, whether a is nearer to b than to c."""
        return self.decision_function(X) > 0

    def decision_function(self, X: Any) -> Vector:
        """Return, for each row (a, b, c) of `X`, the squared distance from a to c minus that from a to b."""
        check_is_fitted(self)
        return compute_triplet_margins(self.embedding_, _validate_triplets(X, len(self.embedding_)))

    def score(self, X: Any, y: None = None, sample_weight: Any = None) -> float:
        """Return the weighted fraction of the rows (anchor, near, far) that are satisfied. A tie counts as half."""
        _check_no_targets(y)
        satisfied = np.heaviside(self.decision_function(X), 0.5)
        return float(np.average(satisfied, weights=_validate_weights(sample_weight, satisfied.shape)))


class GNMDS(_TripletEmbedding):
    """Generalised non-metric MDS: a hinge on squared distances. `parameter` is the margin."""

    _method = "gnmds"


class CKL(_TripletEmbedding):
    """Crowd kernel learning: odds are ratios of squared distances. `parameter` is mu, which is added to each."""

    _method = "ckl"


class STE(_TripletEmbedding):
    """Stochastic triplet embedding: odds come from a Gaussian kernel. `parameter` is ignored."""

    _method = "ste"


class TSTE(_TripletEmbedding):
    """STE with a Student-t kernel, robust to wrong answers. `parameter` is alpha, the degrees of freedom."""

    _method = "tste"


class MDS(_Embedding):
    """Multidimensional scaling with missing pairs. If `metric` is False, only the dissimilarities' order is used."""

    def __init__(self, n_components: int = 2, *, metric: bool = True, random_state: Any = None) -> None:
        self.n_components = n_components
        self.metric = metric
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to the dissimilarities `X` (n, n), with NaN for missing pairs, and `sample_weight` (n, n).

        The upper and lower triangles are averaged.
        """
        if self.metric not in (True, False):
            raise InputError(f"metric must be True or False, not {self.metric!r}")
        matrix = _validate_dissimilarities(X)
        known = ~np.isnan(matrix)
        self.embedding_ = embed_ratings(
            np.argwhere(known),
            matrix[known],
            _validate_weights(sample_weight, matrix.shape)[known],
            len(matrix),
            _validate_positive_integer(self.n_components, "n_components"),
            self.metric,
            self._draw_seed(),
        )
        return self


def _validate_triplets(X: Any, n_objects: int | None) -> Indices:
    """Return `X` as contiguous int32 triplets (t, 3). Raise `InputError` that names an invalid row."""
    triplets = _to_numeric_array(X, "triplets")
    if triplets.ndim != 2 or triplets.shape[1] != 3 or not len(triplets):
        raise InputError(
            f"triplets must be one or more rows of (anchor, near, far), not of shape {triplets.shape}"
        )
    limit = n_objects or np.iinfo(np.int32).max
    for invalid, cause in (
        (triplets != np.round(triplets), "indices must be whole numbers"),
        (triplets < 0, "indices start at 0"),
        (triplets >= limit, f"indices must be below {limit}. n_objects sets the number of objects."),
        (triplets == np.roll(triplets, 1, axis=1), "the three objects must differ"),
    ):
        if invalid.any():
            row = invalid.any(axis=1).argmax()
            raise InputError(f"triplet {row} is {triplets[row].tolist()}: {cause}")
    return np.ascontiguousarray(triplets, np.int32)


def _check_no_targets(y: Any) -> None:
    """Raise `InputError` unless `y` is None. Ignoring responses in `y` would silently reverse some answers."""
    if y is not None:
        raise InputError("y must be None. Order each row as (anchor, near, far), and name sample_weight.")


def _validate_weights(sample_weight: Any, shape: tuple[int, ...]) -> Tensor:
    """Return `sample_weight` as a float array of `shape`, or ones if it is None."""
    weights = (
        np.ones(shape)
        if sample_weight is None
        else _to_numeric_array(sample_weight, "sample_weight").astype(float)
    )
    if weights.shape != shape:
        raise InputError(f"sample_weight must have shape {shape}, not {weights.shape}")
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise InputError("sample_weight must be finite, not negative and not all zero")
    return weights


def _validate_dissimilarities(X: Any) -> Matrix:
    """Return `X` as a square float matrix. Raise `InputError` if it is infinite or appears to hold similarities."""
    matrix = _to_numeric_array(X, "dissimilarities").astype(float)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"dissimilarities must be a square matrix, not of shape {matrix.shape}")
    if np.isinf(matrix).any():
        raise InputError("a dissimilarity is infinite. Mark a missing pair with NaN.")
    known, diagonal = ~np.isnan(matrix), np.eye(len(matrix), dtype=bool)
    diagonal_values, off_diagonal_values = matrix[known & diagonal], matrix[known & ~diagonal]
    # A diagonal of zeros is a common placeholder, whatever the scale of the other values.
    if (
        diagonal_values.any()
        and off_diagonal_values.size
        and diagonal_values.mean() > off_diagonal_values.mean()
    ):
        raise InputError(
            "the diagonal is higher than the rest, as in similarities. Subtract them from their maximum."
        )
    return matrix


def _validate_positive_integer(value: Any, name: str) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number from 1, not {value!r}")
    return int(value)


def _validate_positive_number(value: Any, name: str, allow_zero: bool = False) -> float:
    if not (isinstance(value, Real) and (0 < float(value) < inf or (allow_zero and value == 0))):
        raise InputError(f"{name} must be a positive number{' or zero' * allow_zero}, not {value!r}")
    return float(value)


def _to_numeric_array(value: Any, name: str) -> Tensor:
    try:
        array = np.asarray(value)
        return array if array.dtype.kind in "iuf" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
