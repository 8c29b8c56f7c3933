"""The learner interface, fitting on one split of the anchors, and grid search over regressors."""

from abc import abstractmethod
from collections.abc import Mapping
from itertools import product
from typing import Literal

import numpy as np

from ..core.arrays import Blocks, Indices, LazyRowSubset, Matrix, Vector, take_rows
from ..core.serialization import Array, ArrayModel
from .encoders import BlockSource
from .ensemble import EncodingPredictor, Predictor
from .folds import Validation
from .kernels import ADDITIVE_KERNELS
from .preprocessing import PreprocessingParams
from .regressors import AnyRegressor, GridEvaluator

GridPoint = tuple[int, ...]
"""The index of an input, followed by an index on each of the regressor's axes."""


class FitResult(ArrayModel):
    """One or more tuned methods, with their out-of-fold predictions."""

    methods: list[str]
    predictions: Array
    """(methods, n, d). No row's prediction depends on its own target."""
    predictor: Predictor | None
    combine: bool = True
    """Whether selection, stacking and weighting may use these methods."""
    parameters: dict[str, str] = {}


class Learner(ArrayModel):
    """The base class of learners, which map feature blocks to coordinates."""

    @abstractmethod
    def fit(
        self, blocks: Blocks, targets: Matrix, groups: Indices, copies: Indices | None = None
    ) -> FitResult:
        """Tune and fit on all rows of `blocks` and `targets` (n, d). The rows of one group are left out together.

        `copies` are the finer groups that hold the copies of one image, if the user's `groups` merge several.
        """


def fit_split(
    learner: Learner,
    blocks: Blocks,
    targets: Matrix,
    groups: Indices,
    held_out: Vector,
    copies: Indices | None = None,
    sources: Mapping[str, BlockSource] | None = None,
) -> FitResult:
    """Fit `learner` without the rows in the mask `held_out`, and predict those rows as new images.

    The result has a predictor only if no row is held out. Without `sources`, the learner reads `blocks` unchanged.
    """
    training = ~held_out if held_out.any() else slice(None)
    sources = {name: source.fit(blocks, ~held_out) for name, source in (sources or {}).items()}
    blocks = {name: source.transform(blocks) for name, source in sources.items()} or blocks
    fit = learner.fit(
        LazyRowSubset(blocks, training),
        targets[training],
        groups[training],
        None if copies is None else copies[training],
    )
    assert fit.predictor is not None
    if not held_out.any():
        has_encoder = any(source.encoder for source in sources.values())
        return (
            fit.model_copy(update={"predictor": EncodingPredictor(sources=sources, inner=fit.predictor)})
            if has_encoder
            else fit
        )
    predictions = np.empty((len(fit.methods), *targets.shape))
    predictions[:, training] = fit.predictions
    predictions[:, held_out] = fit.predictor.predict(take_rows(blocks, held_out))
    return fit.model_copy(update={"predictions": predictions, "predictor": None})


class GridAxis(ArrayModel):
    """One hyperparameter of a grid: its number of values, and whether they are ordered."""

    length: int
    ordered: bool


class GridSearch(ArrayModel):
    """A learner whose hyperparameter grid is searched by many jobs."""

    kind: Literal["search"] = "search"
    name: str
    blocks: tuple[str, ...]
    """The blocks to concatenate. A single block is tried in each of its variants, and several in their first only."""
    combine: bool
    """Whether selection, stacking and weighting may use this learner."""
    search: Literal["full", "coarse-to-fine"]
    preparations: list[PreprocessingParams]
    axes: list[GridAxis]
    regressors: list[AnyRegressor]
    """The Cartesian product of the axes, in row-major order."""

    def get_regressor(self, point: GridPoint) -> AnyRegressor:
        """Return the regressor at the grid point `point`."""
        return self.regressors[
            int(np.ravel_multi_index((0, *point[1:]), (1, *(axis.length for axis in self.axes))))
        ]

    def list_next_points(self, input_count: int, errors: Mapping[GridPoint, float]) -> list[GridPoint]:
        """Return the grid points to evaluate next, given the `errors` of those already evaluated.

        A coarse-to-fine search starts with every third value, and then hill-climbs from the best grid point.
        """
        axes = [GridAxis(length=input_count, ordered=False), *self.axes]
        if self.search == "full":
            points = list(product(*(range(axis.length) for axis in axes)))
        elif not errors:
            coarse = (range((axis.length - 1) // 2 % 3, axis.length, 3) for axis in self.axes)
            steps = (
                indices if axis.ordered else range(axis.length)
                for indices, axis in zip(coarse, self.axes, strict=True)
            )
            points = list(product([0], *steps))
        else:
            best = get_best_point(errors)
            points = [
                (*best[:axis_index], index, *best[axis_index + 1 :])
                for axis_index, axis in enumerate(axes)
                for index in range(axis.length)
                if not axis.ordered or abs(index - best[axis_index]) == 1
            ]
        return [point for point in points if point not in errors]


def get_best_point(errors: Mapping[GridPoint, float]) -> GridPoint:
    """Return the grid point with the lowest error. Ties go to the lowest indices."""
    return min(sorted(errors), key=errors.__getitem__)


class TunedLearner(Learner):
    """The learner that a grid search selected: one preprocessing and one regressor."""

    kind: Literal["chosen"] = "chosen"
    name: str
    combine: bool
    preparation: PreprocessingParams
    regressor: AnyRegressor
    validation: Validation

    def fit(
        self, blocks: Blocks, targets: Matrix, groups: Indices, copies: Indices | None = None
    ) -> FitResult:
        """Fit the regressor on all rows, with out-of-fold predictions from `validation`."""
        evaluator = GridEvaluator(blocks, targets, self.preparation, self.validation.split(groups))
        parameters = {"blocks": ", ".join(blocks)} | self.preparation.model_dump(exclude_defaults=True)
        return FitResult(
            methods=[self.name],
            predictions=evaluator.validate(self.regressor)[1][None],
            predictor=evaluator.fit(self.regressor),
            combine=self.combine,
            parameters=format_regressor_parameters(self.regressor)
            | {name: str(value) for name, value in parameters.items()},
        )


def format_regressor_parameters(regressor: AnyRegressor) -> dict[str, str]:
    """Return the parameters of `regressor` as strings, without those that its kernel ignores."""
    values = regressor.model_dump()
    kernel = values.get("kernel")
    unused = (
        () if kernel == "polynomial" else ("degree", "gamma") if kernel in ADDITIVE_KERNELS else ("degree",)
    )
    return {"regressor": values.pop("kind")} | {
        name: str(value) for name, value in values.items() if name not in unused
    }
