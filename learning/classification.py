"""Tag classification: one support vector machine per tag on a shared kernel, with Platt calibration and scoring."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from ..core import limits
from ..core.arrays import Blocks, Indices, Matrix, Vector, take_rows
from ..core.errors import InputError, LimitError, format_list
from ..core.schemas.images import TAG_THRESHOLD, TagScore
from ..core.schemas.metrics import Intervals
from ..core.serialization import Array, ArrayModel
from .encoders import BlockSource
from .kernels import Kernel, PairwiseCache
from .metrics import GroupBootstrap, divide_or_nan
from .preprocessing import PreprocessingParams, Preprocessor

YES, NO, UNKNOWN = 1, 0, -1


def fit_svms(gram: Matrix, labels: Matrix, cost: float) -> tuple[Matrix, Vector]:
    """Fit one SVM per tag, and return the dual coefficients (n, tags) and the intercepts (tags,).

    `gram` is (n, n) and `labels` is (n, tags). A row is excluded from the fit of each tag whose label is UNKNOWN.
    """
    from sklearn.svm import SVC

    coefficients, intercepts = np.zeros(labels.shape), np.zeros(labels.shape[1])
    for tag, column in enumerate(labels.T):
        rows = np.flatnonzero(column != UNKNOWN)
        if len(np.unique(column[rows])) < 2:
            intercepts[tag] = 1 if YES in column else -1
            continue
        svm: Any = SVC(kernel="precomputed", C=cost, class_weight="balanced")
        svm.fit(gram[np.ix_(rows, rows)], column[rows])
        coefficients[rows[svm.support_], tag] = svm.dual_coef_[0]
        intercepts[tag] = svm.intercept_[0]
    return coefficients, intercepts


class SupportVectors(ArrayModel):
    """Fitted SVMs, whose decision function is kernel(preprocessed blocks, support) @ coefficients + intercepts."""

    prepared: Preprocessor
    kernel: Kernel
    support: Array
    coefficients: Array
    intercepts: Array

    @classmethod
    def fit(
        cls, preprocessor: Preprocessor, kernel: Kernel, inputs: Matrix, labels: Matrix, cost: float
    ) -> Self:
        """Fit the SVMs to preprocessed `inputs` (n, features) and `labels` (n, tags), with C = `cost`."""
        coefficients, intercepts = fit_svms(kernel.compute_gram(PairwiseCache(inputs, inputs)), labels, cost)
        if kernel.kernel == "linear":
            # With a linear kernel, one weight vector per tag replaces all support vectors.
            support, coefficients = coefficients.T @ inputs, np.eye(len(intercepts))
        else:
            rows = coefficients.any(axis=1)
            support, coefficients = inputs[rows], coefficients[rows]
        return cls(
            prepared=preprocessor,
            kernel=kernel,
            support=support.astype(np.float32),
            coefficients=coefficients,
            intercepts=intercepts,
        )

    @cached_property
    def _support(self) -> Matrix:
        return self.support.astype(float)

    def decision_function(self, blocks: Blocks) -> Matrix:
        """Return the decision values (images, tags)."""
        gram = self.kernel.compute_gram(PairwiseCache(self.prepared.transform(blocks), self._support))
        return gram @ self.coefficients + self.intercepts


class PlattCalibrator(ArrayModel):
    """One sigmoid per tag that maps decision values to probabilities (Platt scaling)."""

    slopes: Array
    offsets: Array

    @classmethod
    def fit(cls, scores: Matrix, labels: Matrix) -> Self:
        """Fit the sigmoids to out-of-fold `scores` and their `labels`, both (n, tags)."""
        parameters = [
            _fit_sigmoid(tag_scores[column != UNKNOWN], column[column != UNKNOWN] == YES)
            for tag_scores, column in zip(scores.T, labels.T, strict=True)
        ]
        slopes, offsets = np.transpose(parameters)
        return cls(slopes=slopes, offsets=offsets)

    def transform(self, scores: Matrix) -> Matrix:
        """Return the probabilities for the decision values `scores` (images, tags)."""
        from scipy.special import expit

        return expit(scores * self.slopes + self.offsets)


def _fit_sigmoid(scores: Vector, positive: Vector) -> tuple[float, float]:
    """Return one tag's slope and offset, or a constant base rate if `scores` do not predict the mask `positive`."""
    from scipy.special import logit
    from sklearn.linear_model import LogisticRegression

    positive_count, negative_count = int(positive.sum()), int((~positive).sum())
    base_rate = 0.0, float(logit((positive_count + 1) / (positive_count + negative_count + 2)))
    if not (positive_count and negative_count and (deviation := scores.std())):
        return base_rate
    # Platt's soft targets prevent probabilities of 0 and 1 on a few well-separated examples.
    targets = np.where(positive, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2))
    regression = LogisticRegression(alpha=1e-6).fit(
        np.tile(scores / deviation, 2)[:, None], np.repeat([1, 0], len(scores)), np.r_[targets, 1 - targets]
    )
    slope = float(regression.coef_[0, 0] / deviation)
    # Cross-validation biases an uninformative SVM against the held-out rows, so a negative slope is not a signal.
    return (slope, float(np.ravel(regression.intercept_)[0])) if slope > 0 else base_rate


class Labels(ArrayModel):
    """The tag labels of a set of images."""

    kind: Literal["tags"] = "tags"
    tags: list[str]
    values: Array
    """(images, tags): YES, NO or UNKNOWN."""

    def get_judged_mask(self, anchor_count: int) -> Vector:
        """Return the mask of the images that have at least one known label."""
        return (self.values != UNKNOWN).any(axis=1)

    def list_warnings(self, names: list[str]) -> list[str]:
        """Return no warnings. `select_learnable_tags` reports the tags that have too few examples."""
        return []

    def select_images(self, mask: Vector) -> Self:
        """Return the labels of the images in `mask`."""
        return self.model_copy(update={"values": self.values[mask]})

    def check_trainable(self, location: str) -> None:
        """Raise if there are too many images or no tag has enough examples. The message starts with `location`."""
        if len(self.values) > limits.MAX_LABELLED_IMAGES:
            raise LimitError(f"{location}: at most {limits.MAX_LABELLED_IMAGES:,} images may be labelled.")
        self.select_learnable_tags(np.arange(len(self.values)), location)

    def select_learnable_tags(
        self, copies: Indices, location: str = "with copies counted once"
    ) -> tuple[Self, list[str]]:
        """Return the labels of the tags that have enough examples, and a warning that names any others.

        Images with the same value in `copies` count once. Raise `InputError` if no tag has enough examples.
        """
        counts = [
            [len(np.unique(copies[column == label])) for label in (YES, NO)] for column in self.values.T
        ]
        kept = [tag for tag, count in enumerate(counts) if min(count) >= limits.MIN_TAG_EXAMPLES]
        insufficient = [
            f'"{name}" ({positive_count} with, {negative_count} without)'
            for name, (positive_count, negative_count) in zip(self.tags, counts, strict=True)
            if min(positive_count, negative_count) < limits.MIN_TAG_EXAMPLES
        ]
        rule = f"A tag needs {limits.MIN_TAG_EXAMPLES} different images with it, and as many without."
        if not kept:
            raise InputError(f"{location}: no tag has enough examples: {format_list(insufficient)}. {rule}")
        warning = (
            f"Tags with too few examples are left out: {format_list(insufficient, len(insufficient))}. {rule}"
        )
        update = {"tags": [self.tags[tag] for tag in kept], "values": self.values[:, kept]}
        return self.model_copy(update=update), [warning] if insufficient else []


class TagGrid(ArrayModel):
    """The hyperparameter grid for tags: a recipe's `[tags]` table."""

    blocks: tuple[str, ...] = Field(default=("*",), min_length=1)
    C: tuple[Annotated[float, Field(gt=0, le=1e4)], ...] = Field(
        default=(1, 3, 10, 30), min_length=1, max_length=100
    )
    kernels: list[Kernel] = [Kernel()]
    preparation: PreprocessingParams = PreprocessingParams()


class SvmResult(ArrayModel):
    """The result of one value of C on one split."""

    C: float
    loss: float
    """The mean log loss of the inner cross-validation on the training rows."""
    sigmoids: PlattCalibrator
    held_out: Array
    """(test rows, tags): the probabilities of the rows that were used for neither fitting nor calibration."""


def fit_tag_inputs(
    blocks: Blocks, sources: Mapping[str, BlockSource], preparation: PreprocessingParams, training: Vector
) -> tuple[dict[str, BlockSource], Preprocessor, Matrix]:
    """Fit the sources and the preprocessor on the rows in the mask `training`. Return both, and all rows' inputs."""
    fitted = {name: source.fit(blocks, training) for name, source in sources.items()}
    encoded = {name: source.transform(blocks) for name, source in fitted.items()}
    preprocessor = preparation.fit(take_rows(encoded, training))
    return fitted, preprocessor, preprocessor.transform(encoded)


def evaluate_cost(
    gram: Matrix, labels: Matrix, cost: float, training: Indices, splits: list[Indices]
) -> SvmResult:
    """Cross-validate C = `cost` on the rows `training`, and predict the other rows without reading their labels.

    `gram` is (n, n) and `labels` is (n, tags). Each of `splits` holds indices into `training`.
    """

    def fit_and_score(train_rows: Indices, test_rows: Indices) -> Matrix:
        coefficients, intercepts = fit_svms(gram[np.ix_(train_rows, train_rows)], labels[train_rows], cost)
        return gram[np.ix_(test_rows, train_rows)] @ coefficients + intercepts

    validation_scores = np.concatenate(
        [fit_and_score(np.delete(training, split), training[split]) for split in splits]
    )
    y_true = labels[training[np.concatenate(splits)]]
    calibrator = PlattCalibrator.fit(validation_scores, y_true)
    probabilities = calibrator.transform(validation_scores)
    likelihoods = np.where(y_true == YES, probabilities, 1 - probabilities)[y_true != UNKNOWN]
    return SvmResult(
        C=cost,
        loss=float(-np.log(np.maximum(likelihoods, 1e-12)).sum() / max(len(likelihoods), 1)),
        sigmoids=calibrator,
        held_out=calibrator.transform(fit_and_score(training, np.delete(np.arange(len(gram)), training))),
    )


def score_tags(labels: Labels, probabilities: Matrix, groups: Indices) -> list[TagScore]:
    """Return each tag's precision, recall and average precision, with bootstrap intervals over `groups`."""
    resampling = GroupBootstrap(groups)
    # The first sample is the original data.
    counts = np.ascontiguousarray(np.vstack([np.ones(resampling.unit_count), resampling.counts]).T)
    scores = []
    for tag, column, tag_probabilities in zip(labels.tags, labels.values.T, probabilities.T, strict=True):
        known = column != UNKNOWN
        y_true, tag_probabilities, units = (
            column[known] == YES,
            tag_probabilities[known],
            resampling.unit_indices[known],
        )
        metrics = _compute_tag_metrics(y_true, tag_probabilities, units, counts)
        intervals = resampling.compute_intervals({name: values[1:] for name, values in metrics.items()})[0]
        for name, denominator_mask in (("precision", tag_probabilities > TAG_THRESHOLD), ("recall", y_true)):
            intervals |= _widen_to_wilson(
                intervals, name, metrics[name][0], len(np.unique(units[denominator_mask]))
            )
        scores.append(
            TagScore(
                tag=tag,
                positives=int(y_true.sum()),
                negatives=int((~y_true).sum()),
                precision=None if np.isnan(metrics["precision"][0]) else metrics["precision"][0],
                recall=metrics["recall"][0],
                average_precision=metrics["average_precision"][0],
                intervals=intervals,
            )
        )
    return scores


def _compute_tag_metrics(
    y_true: Vector, probabilities: Vector, units: Indices, counts: Matrix
) -> dict[str, Vector]:
    """Return each metric's value in every sample. `counts` (units, samples) is how often each unit was drawn."""
    from scipy.sparse import csr_array

    def count_by_bin(bins: Indices, mask: Vector, bin_count: int) -> Matrix:
        shape = (bin_count, len(counts))
        return csr_array((np.ones(mask.sum()), (bins[mask], units[mask])), shape=shape) @ counts

    # Precision matters only at the thresholds that add a true positive.
    thresholds = np.unique(-probabilities[y_true])
    threshold_indices, y_pred = (
        np.searchsorted(thresholds, -probabilities),
        (probabilities > TAG_THRESHOLD).astype(int),
    )
    positive_counts, predicted_counts = (
        count_by_bin(threshold_indices, mask, len(thresholds))
        for mask in (y_true, threshold_indices < len(thresholds))
    )
    precisions = positive_counts.cumsum(axis=0) / np.maximum(predicted_counts.cumsum(axis=0), 1)
    (false_negatives, true_positives), false_positives = (
        count_by_bin(y_pred, y_true, 2),
        count_by_bin(y_pred, ~y_true, 2)[1],
    )
    return {
        "precision": divide_or_nan(true_positives, true_positives + false_positives),
        "recall": divide_or_nan(true_positives, true_positives + false_negatives),
        "average_precision": divide_or_nan(
            (positive_counts * precisions).sum(axis=0), true_positives + false_negatives
        ),
    }


def _widen_to_wilson(intervals: Intervals, name: str, proportion: float, trial_count: int) -> Intervals:
    """Return the interval of `name`, widened to contain the Wilson interval.

    The bootstrap alone is too narrow: every resample of five successes in five trials has no failure.
    """
    from scipy.stats import binomtest

    if name not in intervals:
        return {}
    wilson = binomtest(round(proportion * trial_count), trial_count).proportion_ci(method="wilson")
    return {name: (min(intervals[name][0], wilson.low), max(intervals[name][1], wilson.high))}
