"""Error metrics with bootstrap confidence intervals, baselines, significance tests and the model's verdict."""

from collections.abc import Mapping

import numpy as np

from ..core.arrays import Indices, Matrix, Tensor, Vector
from ..core.errors import format_list
from ..core.schemas.metrics import DimensionScore, Intervals, MethodScore, Score
from .preprocessing import Scaler

RESAMPLE_COUNT = 1000
MIN_BOOTSTRAP_UNITS = 3
_MAX_UNITS = 1000

_MAX_DRAWN_VALUES = 200_000

NOTHING_LEARNED = "Nothing was learned"
_WEAK_DIMENSION_R2 = 0.2


class GroupBootstrap:
    """A seeded bootstrap whose resampling units are whole groups of images.

    Beyond a thousand groups, the units are random sets of groups, whose sum has the same variance.
    """

    def __init__(self, groups: Indices) -> None:
        rng = np.random.default_rng(0)
        labels, group_indices = np.unique(groups, return_inverse=True)
        self.unit_count = min(len(labels), _MAX_UNITS)
        self.unit_indices: Indices = (rng.permutation(len(labels)) % self.unit_count)[group_indices]
        draws = rng.integers(self.unit_count, size=(RESAMPLE_COUNT, self.unit_count))
        self.counts: Matrix = np.array(
            [np.bincount(draw, minlength=self.unit_count) for draw in draws], float
        )
        """(resamples, units): how often each unit was drawn."""

    def compute_means(self, values: Matrix) -> Matrix:
        """Return the mean of `values` (images, columns) in each resample: (resamples, columns)."""
        from scipy.sparse import csr_array

        image_count = len(self.unit_indices)
        membership = csr_array((np.ones(image_count), (self.unit_indices, np.arange(image_count))))
        return self.counts @ (membership @ values) / (self.counts @ np.bincount(self.unit_indices))[:, None]

    def compute_intervals(
        self, resampled: Mapping[str, Matrix | Vector], estimates: Mapping[str, Matrix] | None = None
    ) -> list[Intervals]:
        """Return, for each column, the 95% interval of each metric in `resampled`.

        Each metric is (resamples, columns), with NaN where it is undefined. An interval is widened to contain its point
        estimate in `estimates`, which may lie beyond nearly every resample.
        """
        bounds = {
            name: self._compute_bounds(values.reshape(RESAMPLE_COUNT, -1))
            for name, values in resampled.items()
        }
        for name, column_estimates in (estimates or {}).items():
            pairs = zip(bounds[name], column_estimates.ravel().tolist(), strict=True)
            bounds[name] = [[min(low, estimate), max(high, estimate)] for (low, high), estimate in pairs]
        return [
            {
                name: (low, high)
                for name, (low, high) in zip(bounds, column, strict=True)
                if self.unit_count >= MIN_BOOTSTRAP_UNITS and np.isfinite(high - low)
            }
            for column in zip(*bounds.values(), strict=True)
        ]

    def _compute_bounds(self, resampled: Matrix) -> list[list[float]]:
        """Return Hesterberg's expanded percentile intervals. Plain percentiles are too narrow for few units."""
        from scipy.special import ndtr, stdtrit

        unit_count = max(self.unit_count, MIN_BOOTSTRAP_UNITS)
        tail = ndtr(stdtrit(unit_count - 1, 0.025) * (unit_count / (unit_count - 1)) ** 0.5)
        ordered = np.sort(resampled.T, axis=1)
        last = np.maximum((~np.isnan(ordered)).sum(axis=1) - 1, 0)
        skipped = (tail * last).astype(int)
        return np.take_along_axis(ordered, np.column_stack([skipped, last - skipped]), axis=1).tolist()


def divide_or_nan(numerator: Matrix, denominator: Matrix) -> Matrix:
    """Return `numerator / denominator`, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


class Scorer:
    """Scores predictions of `targets` (n, d). Every method gets the same resamples of `groups`."""

    def __init__(self, targets: Matrix, dimensions: list[str], groups: Indices) -> None:
        self._targets, self._dimensions, self._resampling = targets, dimensions, GroupBootstrap(groups)
        self._span, self._variance = np.ptp(targets, axis=0), targets.var(axis=0)
        centred = targets - targets.mean(axis=0)
        variances = self._resampling.compute_means(np.square(centred)) - np.square(
            self._resampling.compute_means(centred)
        )
        # Rounding error gives a constant resample a small nonzero variance.
        self._resampled_variances = np.where(
            (self._span > 0) & (variances > 1e-9 * self._variance), variances, 0
        )

    def score(self, name: str, predicted: Matrix | Tensor) -> MethodScore:
        """Score `predicted`: (n, d), or (draws, n, d) for a random method. R² is the mean over varying dimensions."""
        errors = (predicted - self._targets).reshape(-1, *self._targets.shape)
        image_errors = [
            values.mean(axis=0)
            for values in (np.linalg.norm(errors, axis=2, keepdims=True), np.abs(errors), np.square(errors))
        ]
        variance = np.where(self._span > 0, self._variance, 0)
        per_dimension, overall = self._compute_metrics(
            variance, *(values.mean(axis=0)[None] for values in image_errors)
        )
        resampled = self._compute_metrics(
            self._resampled_variances, *map(self._resampling.compute_means, image_errors)
        )
        intervals, (overall_intervals,) = map(
            self._resampling.compute_intervals, resampled, (per_dimension, overall), strict=True
        )
        return MethodScore.model_validate(
            {
                "name": name,
                **_get_column(overall, 0),
                "intervals": overall_intervals,
                "per_dimension": [
                    DimensionScore.model_validate(
                        {"dimension": dimension, **_get_column(per_dimension, d), "intervals": intervals[d]}
                    )
                    for d, dimension in enumerate(self._dimensions)
                ],
            }
        )

    def _compute_metrics(
        self, variance: Matrix, mee: Matrix, mae: Matrix, mse: Matrix
    ) -> tuple[dict[str, Matrix], dict[str, Matrix]]:
        """Return the per-dimension and the overall metrics, with a row per sample. All use the full data's range."""
        per_dimension = {
            "mae": mae,
            "mse": mse,
            "r2": 1 - divide_or_nan(mse, variance),
            "mae_relative": divide_or_nan(mae, self._span),
        }
        overall = {
            name: divide_or_nan(np.nansum(values, axis=1), (~np.isnan(values)).sum(axis=1))[:, None]
            for name, values in per_dimension.items()
        }
        return per_dimension, {"mee": mee} | overall


def _get_column(metrics: dict[str, Matrix], column: int) -> dict[str, float | None]:
    """Return each metric's value in `column` of the first sample, with None for NaN."""
    return {
        name: None if np.isnan(values[0, column]) else values[0, column] for name, values in metrics.items()
    }


def predict_fold_baselines(targets: Matrix, folds: Indices) -> dict[str, Tensor]:
    """Return each baseline's predictions (draws, n, d), with every fold predicted from the other folds' `targets`."""
    rng, draw_count = np.random.default_rng(0), get_baseline_draw_count(targets)
    predictions: dict[str, Tensor] = {}
    for fold in np.unique(folds):
        held_out = folds == fold
        for name, fold_predictions in predict_baselines(
            targets[~held_out], held_out.sum(), draw_count, rng
        ).items():
            predictions.setdefault(name, np.empty((len(fold_predictions), *targets.shape)))[:, held_out] = (
                fold_predictions
            )
    return predictions


def predict_baselines(
    anchor_positions: Matrix, image_count: int, draw_count: int, rng: np.random.Generator
) -> dict[str, Tensor]:
    """Return the predictions (draws, image_count, d) of the baselines, which use no features.

    They are the `mean` (one draw), a uniformly random value (`rvm`) and a random anchor's position (`rnm`).
    """
    return {
        "mean": np.tile(anchor_positions.mean(axis=0), (1, image_count, 1)),
        "rvm": rng.uniform(
            anchor_positions.min(axis=0),
            anchor_positions.max(axis=0),
            (draw_count, image_count, anchor_positions.shape[1]),
        ),
        "rnm": anchor_positions[rng.integers(len(anchor_positions), size=(draw_count, image_count))],
    }


def get_baseline_draw_count(targets: Matrix) -> int:
    """Return the number of draws for a random baseline, from 1 to 100. Larger `targets` get fewer."""
    return int(np.clip(_MAX_DRAWN_VALUES // targets.size, 1, 100))


def is_better_than_mean(predicted: Matrix, targets: Matrix, groups: Indices) -> bool:
    """Return True if the held-out `predicted` explain over 5% of the variance, by more than two standard errors."""
    scaler = Scaler.fit_targets(targets)
    scaled_targets = scaler.transform(targets)
    gains = np.bincount(
        groups,
        (np.square(scaled_targets) - np.square(scaler.transform(predicted) - scaled_targets)).sum(axis=1),
    )
    noise_margin = 2 * gains.std() * len(gains) ** 0.5
    return bool(gains.sum() > max(noise_margin, 0.05 * np.square(scaled_targets).sum()))


def is_significantly_larger(errors: Vector, reference_errors: Vector) -> bool:
    """Return True if `errors` exceed the paired `reference_errors` by over 5% and over two standard errors."""
    excess, reference_errors = (
        values[np.isfinite(errors - reference_errors)]
        for values in (errors - reference_errors, reference_errors)
    )
    return bool(
        len(excess)
        and excess.mean() > max(2 * excess.std() / len(excess) ** 0.5, 0.05 * reference_errors.mean())
    )


def format_coordinates_verdict(learned: bool, held_out: Score, mean: Score) -> str:
    """Return the verdict of a model trained on coordinates. `mean` is the mean baseline's score."""
    assert held_out.r2 is not None
    if not learned:
        return (
            f"{NOTHING_LEARNED}: on held-out anchors the model does not clearly beat always guessing the mean "
            f"(R² {held_out.r2:.2f}). Do not use its placements. Check that each row names the right image, "
            "or judge more images."
        )
    if held_out.r2 >= 0.7:
        opening = "The model can be trusted on images like the anchors"
    elif held_out.r2 >= 0.4:
        opening = "The model gives rough positions for images like the anchors"
    else:
        opening = "The model is weak, and should not be trusted for single images"
    sentence = (
        f"{opening}: it explains {held_out.format_metric('r2', '.0%')} of the variance of "
        f"held-out anchors and misses them by "
        f"{held_out.mee:.3g} on average, where guessing the mean misses by {mean.mee:.3g}."
    )
    weak = [
        score.dimension
        for score in held_out.per_dimension
        if score.r2 is not None and score.r2 < _WEAK_DIMENSION_R2
    ]
    if weak and held_out.r2 >= 0.4:
        sentence += f" It does not predict {format_list(weak, 5)}."
    return sentence


def format_relations_verdict(learned: bool, held_out: Score, mean: Score, cosine: Score) -> str:
    """Return the verdict of a model trained on answers or ratings. `mean` and `cosine` are the baselines' scores."""
    if held_out.answer_accuracy is not None:
        scores = [f"{baseline.answer_accuracy:.1%}" for baseline in (mean, cosine)]
        performance = f"predicts {held_out.format_metric('answer_accuracy', '.1%')} of the answers about"
        is_strong = held_out.answer_accuracy >= 0.7
    else:
        scores = [f"{baseline.rating_correlation:.2f}" for baseline in (mean, cosine)]
        performance = f"correlates {held_out.format_metric('rating_correlation', '.2f')} with the ratings of"
        is_strong = (held_out.rating_correlation or 0) >= 0.7
    if not learned:
        return (
            f"{NOTHING_LEARNED}: the model {performance} images that it never saw, "
            f"and putting them all in the middle scores "
            f"{scores[0]}. Do not use its placements. Check the names and the columns' meaning, or collect more."
        )
    opening = "can be trusted on" if is_strong else "gives rough positions for"
    return (
        f"The model {opening} images like the anchors: it {performance} images that it never saw, "
        f"where plain cosine on the features scores {scores[1]}."
    )
