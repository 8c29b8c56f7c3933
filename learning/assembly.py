"""Assembly of the learners' fits into cross-validated scores and a calibrated space.

In each fold, selection and stacking are fitted only on the training rows' out-of-fold predictions, so the held-out rows
score the whole procedure.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from ..core.arrays import Blocks, Indices, Matrix, Tensor, Vector
from ..core.schemas.metrics import MethodScore, Tuned
from ..core.serialization import Array, ArrayModel
from .ensemble import COMBINATIONS, PREDICTIONS_BLOCK, Blend, Ensemble, Space, WeightingPredictor
from .folds import Validation
from .metrics import Scorer, predict_fold_baselines
from .model_selection import FitResult, format_regressor_parameters
from .novelty import DomainDetector, NoveltyDetector, RadiusModel, find_nearest_rows
from .preprocessing import PreprocessingParams, Scaler
from .regressors import AnyRegressor, GridEvaluator

_RECALL_NEIGHBOUR_COUNT = 10
_MAX_QUERIES = 200

WEIGHTING = "weighting"


class CrossValidationResult(ArrayModel):
    """The held-out scores and predictions of a training on coordinates."""

    methods: list[MethodScore]
    held_out: Array
    """(n, d): each anchor's position as predicted by the whole procedure without its fold."""
    search_given: bool
    """Whether search has a higher recall with anchors at their given positions than at their predicted ones."""


def concatenate_fits(fits: Sequence[FitResult]) -> tuple[list[str], Tensor]:
    """Return the method names of all `fits` and their predictions (methods, n, d)."""
    return [name for fit in fits for name in fit.methods], np.concatenate([fit.predictions for fit in fits])


def list_tuned_parameters(fits: Sequence[FitResult]) -> list[Tuned]:
    """Return the selected hyperparameters of each of `fits` that has any."""
    return [Tuned(method=fit.methods[0], parameters=fit.parameters) for fit in fits if fit.parameters]


def select_used_fits(fits: Sequence[FitResult], combination: str) -> list[FitResult]:
    """Return the `fits` that `combination` uses. It is a key of `COMBINATIONS` or one method's name."""
    return [
        fit for fit in fits if (fit.combine if combination in COMBINATIONS else combination in fit.methods)
    ]


def predict_with_combinations(
    fits: Sequence[FitResult], targets: Matrix, held_out: Indices
) -> dict[str, Matrix]:
    """Return the predictions (n, d) of each method and each combination, by name.

    The combinations are fitted without the rows in the mask `held_out`.
    """
    methods = dict(zip(*concatenate_fits(fits), strict=True))
    predictions = concatenate_fits(select_used_fits(fits, "stacking"))[1]
    for name, combine in COMBINATIONS.items():
        methods[name] = combine(predictions[:, ~held_out], targets[~held_out]).transform(predictions)
    return methods


def cross_validate(
    fits: Iterable[Sequence[FitResult]],
    targets: Matrix,
    folds: Indices,
    groups: Indices,
    dimensions: list[str],
    combination: str,
) -> CrossValidationResult:
    """Score every method, combination and baseline on the held-out rows of each fold.

    `fits` yields, for each fold in order, every learner's fit without that fold. `targets` is (n, d), and `folds` and
    `groups` are (n,). `combination` names the method that the model uses.
    """
    held_out: dict[str, Matrix] = {}
    recall_gain = 0
    for fold, fold_fits in enumerate(fits):
        test_mask = folds == fold
        methods = predict_with_combinations(fold_fits, targets, test_mask)
        for name, predicted in methods.items():
            held_out.setdefault(name, np.empty_like(targets))[test_mask] = predicted[test_mask]
        mixed = np.where(test_mask[:, None], methods[combination], targets)
        recall_gain += _count_recalled_neighbours(mixed, targets, test_mask) - _count_recalled_neighbours(
            methods[combination], targets, test_mask
        )
    scorer = Scorer(targets, dimensions, groups)
    scores = [
        scorer.score(name, predictions)
        for name, predictions in (predict_fold_baselines(targets, folds) | held_out).items()
    ]
    return CrossValidationResult(methods=scores, held_out=held_out[combination], search_given=recall_gain > 0)


def _count_recalled_neighbours(points: Matrix, targets: Matrix, held_out: Indices) -> int:
    """Return how many of the held-out rows' nearest neighbours in `targets` a search in `points` retrieves."""
    queries = np.flatnonzero(held_out)[:_MAX_QUERIES]
    retrieved, relevant = (
        find_nearest_rows(rows[queries], rows, _RECALL_NEIGHBOUR_COUNT + 1)[0][:, 1:]
        for rows in (points, targets)
    )
    return int((retrieved[:, :, None] == relevant[:, None, :]).sum())


def fit_blend(fits: Sequence[FitResult], targets: Matrix, combination: str) -> Blend:
    """Fit the blend that `combination` names, from every learner's fit on all anchors."""
    names, predictions = concatenate_fits(select_used_fits(fits, combination))
    if combination in COMBINATIONS:
        return COMBINATIONS[combination](predictions, targets)
    weights = np.outer(np.array(names) == combination, np.ones(targets.shape[1]))
    return Blend(weights=weights, centre=Scaler.fit_targets(targets).centre)


def build_ensemble(fits: Sequence[FitResult], blend: Blend) -> tuple[Ensemble, Matrix]:
    """Return the pruned ensemble of `fits` under `blend`, and its out-of-fold predictions (n, d) of the anchors."""
    ensemble = Ensemble(predictors=[fit.predictor for fit in fits if fit.predictor is not None], blend=blend)
    return ensemble.prune(), blend.transform(concatenate_fits(fits)[1])


def calibrate_space(
    ensemble: Ensemble, blocks: Blocks, groups: Indices, errors: Matrix, points: Matrix, dimensions: list[str]
) -> Space:
    """Return a space whose radius covers the held-out `errors` (n, d), which are NaN for untested anchors.

    Search finds the anchors at `points` (n, d). `blocks` are all that the model extracts: the domain detector is fitted
    on all of them, whether or not `ensemble` reads them.
    """
    detector = NoveltyDetector.fit({name: blocks[name] for name in ensemble.blocks}, groups)
    tested = np.isfinite(errors[:, 0])
    return Space(
        dimensions=dimensions,
        ensemble=ensemble,
        novelty_detector=detector,
        radius=RadiusModel.fit(detector.knn_distances[tested], np.linalg.norm(errors[tested], axis=1)),
        unit=float(np.linalg.norm(points.std(axis=0))) or 1.0,
        search_shifts=points - ensemble.predict(blocks),
        domain=DomainDetector.fit(blocks, groups),
    )


def fit_weighting(
    fits: Sequence[FitResult],
    regressors: Sequence[AnyRegressor],
    targets: Matrix,
    groups: Indices,
    held_out: Vector,
    validation: Validation,
) -> FitResult:
    """Fit the thesis's weighting: a second-level regressor per dimension on the out-of-fold predictions of `fits`.

    The best of `regressors` is selected and fitted without the rows in the mask `held_out`, as `fits` were.
    """
    scaler, predictions = Scaler.fit_targets(targets[~held_out]), concatenate_fits(fits)[1]
    inputs, scaled_targets, splits = (
        scaler.transform(predictions[:, ~held_out]),
        scaler.transform(targets[~held_out]),
        validation.split(groups[~held_out]),
    )
    errors, left_out = np.zeros(len(regressors)), np.empty((len(regressors), *scaled_targets.shape))

    def build_evaluator(d: int) -> GridEvaluator:
        return GridEvaluator(
            {PREDICTIONS_BLOCK: inputs[:, :, d].T},
            scaled_targets[:, [d]],
            PreprocessingParams(scaling="none"),
            splits,
        )

    for d in range(targets.shape[1]):
        for index, (error, predicted) in enumerate(map(build_evaluator(d).validate, regressors)):
            errors[index] += error
            left_out[index, :, d] = predicted[:, 0]
    best = int(errors.argmin())
    weighted = WeightingPredictor(
        parts=[fit.predictor for fit in fits if fit.predictor is not None],
        units=scaler,
        dimensions=[build_evaluator(d).fit(regressors[best]) for d in range(targets.shape[1])],
    )
    weighted_predictions = weighted.combine_predictions(predictions)
    weighted_predictions[0, ~held_out] = scaler.inverse_transform(left_out[best])
    predictor = None if held_out.any() else weighted
    return FitResult(
        methods=[WEIGHTING],
        predictions=weighted_predictions,
        predictor=predictor,
        combine=False,
        parameters=format_regressor_parameters(regressors[best]),
    )
