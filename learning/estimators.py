"""The default recipe's regressor as a scikit-learn estimator."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ..core.arrays import Matrix
from .assembly import build_ensemble, fit_blend
from .ensemble import Combination
from .learners import BlockRidge
from .novelty import Sketch, group_near_duplicates


class StackedKernelRidge(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Kernel ridge on each block of columns and on their weighted mix, combined for each output.

    A data frame's columns named `block[index]` form blocks. All other columns are one block.

    After fitting, `methods_` names the blocks and the mix, `weights_` (methods, outputs) says how they are
    combined, and `left_out_` holds each training row's out-of-fold prediction.
    """

    def __init__(
        self,
        penalties: Sequence[float] = (0.1,),
        landmarks: int = 2000,
        combination: Combination = "stacking",
    ) -> None:
        self.penalties = penalties
        self.landmarks = landmarks
        self.combination: Combination = combination

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit to `X` (n_samples, n_features) and `y` (n_samples,) or (n_samples, n_outputs).

        Rows with the same value in `groups` are left out together. By default, duplicates and near-duplicates form the
        groups.
        """
        validated: Any = validate_data(self, X, y, multi_output=True, y_numeric=True, ensure_min_samples=2)
        blocks, targets = (
            self._split_blocks(validated[0]),
            np.asarray(validated[1], float).reshape(len(validated[0]), -1),
        )
        groups = (
            group_near_duplicates(Sketch.fit(blocks).transform(blocks))
            if groups is None
            else np.asarray(groups)
        )
        fit = BlockRidge(penalties=tuple(self.penalties), landmarks=self.landmarks).fit(
            blocks, targets, groups
        )
        blend = fit_blend([fit], targets, self.combination)
        self.ensemble_, left_out = build_ensemble([fit], blend)
        self.methods_, self.weights_, self.left_out_ = (
            fit.methods,
            blend.weights,
            left_out.reshape(validated[1].shape),
        )
        return self

    def predict(self, X: Any) -> Matrix:
        """Return the predictions for `X`, with the number of outputs that `y` had in `fit`."""
        check_is_fitted(self)
        validated: Any = validate_data(self, X, reset=False)
        return self.ensemble_.predict(self._split_blocks(validated)).reshape(-1, *self.left_out_.shape[1:])

    def _split_blocks(self, X: Matrix) -> dict[str, Matrix]:
        columns: dict[str, list[int]] = {}
        for column, name in enumerate(getattr(self, "feature_names_in_", [""] * X.shape[1])):
            columns.setdefault(name.rpartition("[")[0] or "columns", []).append(column)
        return {name: X[:, indices] for name, indices in columns.items()}
