"""The regressors that a grid search evaluates. Each predicts `design @ coefficients + intercept`.

Targets are scaled to the range from 0 to 1.
"""

import warnings
from abc import abstractmethod
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from ..core.arrays import Blocks, Indices, Matrix, Tensor, Vector
from ..core.errors import LimitError
from ..core.serialization import Array, ArrayModel
from .kernel_ridge import solve_exact_ridge
from .kernels import IntersectionTables, Kernel, PairwiseCache
from .preprocessing import PreprocessingParams, Preprocessor, Scaler

_MAX_KERNEL_ANCHORS = 10_000


class Regressor(ArrayModel):
    """The base class of regressors. Its fields are the hyperparameters."""

    @abstractmethod
    def solve(self, design: Matrix, targets: Matrix) -> tuple[Matrix, Vector]:
        """Return the coefficients (columns, d) and intercepts (d,) for `design` (n, columns) and `targets` (n, d)."""

    def compute_design(self, pairs: PairwiseCache) -> Matrix:
        """Return the design matrix: the Gram matrix for a regressor that is a `Kernel`, and otherwise the inputs."""
        return self.compute_gram(pairs) if isinstance(self, Kernel) else np.asarray(pairs.rows, float)

    def predict_held_out(self, design: Matrix, targets: Matrix, held_out: list[Indices]) -> list[Matrix]:
        """Return the predictions for each set of rows in `held_out`, from a fit on the other rows."""
        predictions = []
        for rows in held_out:
            training = np.delete(np.arange(len(targets)), rows)
            columns = design[:, training] if isinstance(self, Kernel) else design
            coefficients, intercept = self.solve(columns[training], targets[training])
            predictions.append(columns[rows] @ coefficients + intercept)
        return predictions


class LeastSquares(Regressor):
    """Ordinary least squares."""

    kind: Literal["least-squares"] = "least-squares"

    def solve(self, design: Matrix, targets: Matrix) -> tuple[Matrix, Vector]:
        return _fit_linear_model("LinearRegression", design, targets)


class Ridge(Regressor):
    """Linear regression with an L2 penalty."""

    kind: Literal["ridge"] = "ridge"
    penalty: float = Field(default=1, gt=0, le=1e9)

    def solve(self, design: Matrix, targets: Matrix) -> tuple[Matrix, Vector]:
        return _fit_linear_model("Ridge", design, targets, alpha=self.penalty)


class Lasso(Regressor):
    """Linear regression with an L1 penalty."""

    kind: Literal["lasso"] = "lasso"
    penalty: float = Field(default=1e-4, gt=0, le=1e9)

    def solve(self, design: Matrix, targets: Matrix) -> tuple[Matrix, Vector]:
        return _fit_linear_model("Lasso", design, targets, alpha=self.penalty)


class ElasticNet(Regressor):
    """Linear regression with L1 and L2 penalties."""

    kind: Literal["elastic-net"] = "elastic-net"
    penalty: float = Field(default=1e-4, gt=0, le=1e9)
    l1_ratio: float = Field(default=0.5, gt=0, le=1)

    def solve(self, design: Matrix, targets: Matrix) -> tuple[Matrix, Vector]:
        return _fit_linear_model("ElasticNet", design, targets, alpha=self.penalty, l1_ratio=self.l1_ratio)


def _fit_linear_model(
    class_name: str, design: Matrix, targets: Matrix, **parameters: Any
) -> tuple[Matrix, Vector]:
    """Fit `sklearn.linear_model`'s `class_name`, and return its coefficients (columns, d) and intercepts (d,)."""
    from sklearn import linear_model
    from sklearn.exceptions import ConvergenceWarning

    # A grid point that does not converge gets a poor score, so the warning adds nothing.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimator = getattr(linear_model, class_name)(**parameters).fit(design, targets)
    return estimator.coef_.reshape(targets.shape[1], -1).T, np.ravel(estimator.intercept_)


class KernelRidge(Regressor, Kernel):
    """Kernel ridge regression with an unpenalised intercept."""

    kind: Literal["kernel-ridge"] = "kernel-ridge"
    penalty: float = Field(default=0.1, ge=1e-5, le=1e9)

    def solve(self, design: Matrix, targets: Matrix) -> tuple[Matrix, Vector]:
        (solution,) = solve_exact_ridge(design, targets, np.arange(len(targets)), [self.penalty])
        return solution.dual, solution.intercept

    def predict_held_out(self, design: Matrix, targets: Matrix, held_out: list[Indices]) -> list[Matrix]:
        """Return the held-out predictions, from a single factorisation if `held_out` partitions the rows."""
        rows = np.concatenate(held_out)
        if not np.array_equal(np.sort(rows), np.arange(len(targets))):
            return super().predict_held_out(design, targets, held_out)
        groups = np.repeat(np.arange(len(held_out)), list(map(len, held_out)))[np.argsort(rows)]
        (solution,) = solve_exact_ridge(design, targets, groups, [self.penalty])
        return [solution.left_out[split] for split in held_out]


class Svr(Regressor, Kernel):
    """Epsilon support vector regression, with one machine per dimension."""

    kind: Literal["svr"] = "svr"
    C: float = Field(default=1, gt=0, le=1e4)
    epsilon: float = Field(default=0.05, ge=0, le=1)

    def solve(self, design: Matrix, targets: Matrix) -> tuple[Matrix, Vector]:
        from sklearn import config_context
        from sklearn.svm import SVR

        dual, intercept = np.zeros(targets.shape), np.zeros(targets.shape[1])
        machine: Any = SVR(kernel="precomputed", C=self.C, epsilon=self.epsilon)
        with config_context(assume_finite=True, skip_parameter_validation=True):
            for d, column in enumerate(targets.T):
                machine.fit(design, column)
                dual[machine.support_, d], intercept[d] = machine.dual_coef_[0], machine.intercept_[0]
        return dual, intercept


AnyRegressor = Annotated[
    LeastSquares | Ridge | Lasso | ElasticNet | KernelRidge | Svr, Field(discriminator="kind")
]


class FittedRegressor(ArrayModel):
    """One regressor, fitted on preprocessed blocks."""

    kind: Literal["regressed"] = "regressed"
    prepared: Preprocessor
    regressor: AnyRegressor
    support: Array
    """The preprocessed support rows of a kernel regressor."""
    coefficients: Array
    tables: IntersectionTables | None = None
    """Replaces `support` and `coefficients` for the intersection kernel."""
    intercept: Array

    @classmethod
    def fit(
        cls,
        regressor: AnyRegressor,
        preprocessor: Preprocessor,
        inputs: Matrix,
        design: Matrix,
        targets: Matrix,
    ) -> Self:
        """Fit `regressor` to `targets` (n, d). `design` is the design matrix of the preprocessed `inputs`."""
        scaler = Scaler.fit_range(targets)
        coefficients, intercept = regressor.solve(design, scaler.transform(targets))
        coefficients, support, tables = coefficients * scaler.spread, inputs[:0], None
        if isinstance(regressor, Kernel):
            rows = np.flatnonzero(coefficients.any(axis=1))
            support, coefficients = inputs[rows], coefficients[rows]
            if regressor.kernel == "intersection":
                support, coefficients, tables = (
                    support[:0],
                    coefficients[:0],
                    IntersectionTables.build(support, coefficients),
                )
        return cls(
            prepared=preprocessor,
            regressor=regressor,
            support=support.astype(np.float32),
            coefficients=coefficients,
            tables=tables,
            intercept=scaler.inverse_transform(intercept),
        )

    def __len__(self) -> int:
        return 1

    @property
    def blocks(self) -> list[str]:
        """The names of the blocks that it reads."""
        return list(self.prepared.scalers)

    @cached_property
    def _support(self) -> Matrix:
        return self.support.astype(float)

    def predict(self, blocks: Blocks) -> Tensor:
        """Return the predictions (1, images, d)."""
        inputs = self.prepared.transform(blocks)
        if self.tables:
            return (self.tables.evaluate(inputs) + self.intercept)[None]
        if not len(self.coefficients):
            return np.tile(self.intercept, (1, len(inputs), 1))
        return (
            self.regressor.compute_design(PairwiseCache(inputs, self._support)) @ self.coefficients
            + self.intercept
        )[None]

    def select_methods(self, indices: list[int]) -> Self:
        """Return this predictor, which has a single method."""
        return self


class GridEvaluator:
    """Evaluates regressors on one preprocessed input, and shares its distances and Gram matrices between them."""

    def __init__(
        self, blocks: Blocks, targets: Matrix, preparation: PreprocessingParams, held_out: list[Indices]
    ) -> None:
        self._blocks, self._targets, self._held_out = blocks, targets, held_out
        self._preprocessor = preparation.fit(blocks)
        self._cached_design: tuple[object, Matrix] | None = None

    @cached_property
    def _pairs(self) -> PairwiseCache:
        inputs = self._preprocessor.transform(self._blocks)
        return PairwiseCache(inputs, inputs)

    def validate(self, regressor: AnyRegressor) -> tuple[float, Matrix]:
        """Cross-validate `regressor`, and return its error and each row's mean held-out prediction (n, d).

        The error is the mean squared error relative to each dimension's variance.
        """
        scaler, rows = Scaler.fit_range(self._targets), np.concatenate(self._held_out)
        scaled = scaler.transform(self._targets)
        predicted = np.concatenate(
            regressor.predict_held_out(self._get_design(regressor), scaled, self._held_out)
        )
        error = np.square((predicted - scaled[rows]) / Scaler.fit_targets(scaled).spread).mean()
        sums = np.zeros(scaled.shape)
        np.add.at(sums, rows, predicted)
        return float(error), scaler.inverse_transform(sums / np.bincount(rows)[:, None])

    def fit(self, regressor: AnyRegressor) -> FittedRegressor:
        """Fit `regressor` on all rows."""
        return FittedRegressor.fit(
            regressor, self._preprocessor, self._pairs.rows, self._get_design(regressor), self._targets
        )

    def _get_design(self, regressor: AnyRegressor) -> Matrix:
        """Return the design matrix of `regressor`, reusing the last one if the kernel parameters are the same."""
        if isinstance(regressor, Kernel) and len(self._targets) > _MAX_KERNEL_ANCHORS:
            raise LimitError(
                f"{regressor.kind} takes at most {_MAX_KERNEL_ANCHORS:,} anchors. Use block-ridge."
            )
        kernel = regressor.model_dump(include=set(Kernel.model_fields))
        if self._cached_design is None or self._cached_design[0] != kernel:
            self._cached_design = kernel, regressor.compute_design(self._pairs)
        return self._cached_design[1]
