"""Relational judgments in the form that training uses: triplets from answers, and dissimilarities from ratings."""

from abc import abstractmethod
from typing import Annotated, ClassVar, Literal, Self

import numpy as np

from ..core import limits
from ..core.arrays import Indices, Matrix, Vector
from ..core.distances import compute_pair_distances
from ..core.errors import InputError, format_list
from ..core.schemas.base import Measure
from ..core.schemas.metrics import Agreement
from ..core.serialization import Array, ArrayModel, stored_as

_MIN_JUDGMENTS = 20
_MIN_JUDGMENTS_PER_IMAGE = 5

_VALIDATION_FRACTION = 0.15
_INVERSE_TEMPERATURES = 2.0 ** np.arange(-3, 5.1, 0.5)


class ValidationScore(ArrayModel):
    """How well a set of positions predicts a set of judgments."""

    objective: Annotated[float, stored_as("merit")] = 0
    """The objective that tuning maximises. It has a lower variance than `score`."""
    score: float = 0
    weight: float = 0

    @classmethod
    def average(cls, results: list[Self]) -> Self:
        """Return the weighted mean of `results`, with their total weight."""
        weight = sum(result.weight for result in results)
        return cls(
            objective=sum(result.objective * result.weight for result in results) / (weight or 1),
            score=sum(result.score * result.weight for result in results) / (weight or 1),
            weight=weight,
        )


class Relations(ArrayModel):
    """Judgments that relate images to each other. Every array has one entry per judgment.

    A parameter named `image_mask` has one entry per anchor.
    """

    noun: ClassVar[str]
    """The plural name of these judgments in messages."""
    metric_name: ClassVar[str]
    """The name of the `Score` field that reports `ValidationScore.score`."""

    rows: Array
    """(t, 2) or (t, 3): the indices of the anchors in each judgment."""
    weights: Array
    screens: Array
    """A hash that is equal for the judgments that come from one answer, and otherwise pseudorandom."""

    @abstractmethod
    def get_test_mask(self, image_mask: Vector) -> Vector:
        """Return the mask of the judgments that test the positions of the images in `image_mask`."""

    @abstractmethod
    def split_validation(self, groups: Indices, rng: np.random.Generator) -> tuple[Self, Self]:
        """Split into training judgments and a smaller set of validation judgments that overlaps none of them."""

    @abstractmethod
    def score_positions(self, positions: Matrix) -> ValidationScore:
        """Return how well `positions` (n, d) predict these judgments."""

    @abstractmethod
    def compute_contributions(self, positions: Matrix, measure: Measure) -> tuple[Vector, Vector]:
        """Return each judgment's contribution to the score, and its weight. The score is their weighted mean."""

    @abstractmethod
    def compute_question_ids(self, anchor_count: int) -> Indices:
        """Return IDs (t, k) that are independent of the responses. Judgments of the same question share an ID."""

    @abstractmethod
    def compute_image_errors(self, positions: Matrix) -> Vector:
        """Return each image's error, where 1 is chance level, or NaN if no judgment tests it."""

    def select_testing(self, image_mask: Vector) -> Self:
        """Return the judgments that test the positions of the images in `image_mask`."""
        return self.select(self.get_test_mask(image_mask))

    def select_representative(self) -> Self:
        """Return the judgments from which a reported score may be computed."""
        return self

    def select(self, mask: Vector | Indices) -> Self:
        """Return the judgments that `mask`, a boolean or index array, selects."""
        return self.model_copy(
            update={name: value[mask] for name, value in self if isinstance(value, np.ndarray)}
        )

    def get_mention_mask(self, image_mask: Vector) -> Vector:
        """Return the mask of the judgments that include any image in `image_mask`."""
        return np.logical_or.reduce(image_mask[self.rows.T])

    def exclude_images(self, image_mask: Vector) -> Self:
        """Return the judgments that include no image in `image_mask`."""
        return self.select(~self.get_mention_mask(image_mask))

    def subsample(self, fraction: float) -> Self:
        """Return about `fraction` of the answers, each one whole. A smaller sample is a subset of a larger one."""
        return self.select(self.screens % 2**20 < fraction * 2**20)

    def select_images(self, image_mask: Vector) -> Self:
        """Return the judgments among the images in `image_mask`, with those images renumbered from 0."""
        remaining = self.exclude_images(~image_mask)
        return remaining.model_copy(
            update={"rows": (np.cumsum(image_mask) - 1)[remaining.rows].astype(np.int32)}
        )

    def get_judged_mask(self, anchor_count: int) -> Vector:
        """Return the mask of the anchors that are in at least one judgment."""
        return np.bincount(self.rows.ravel(), minlength=anchor_count) > 0

    def check_trainable(self, location: str) -> None:
        """Raise `InputError` if there are too few judgments to train on. The message starts with `location`."""
        anchor_count = len(np.unique(self.rows))
        if anchor_count < limits.MIN_ANCHORS or len(self.rows) < _MIN_JUDGMENTS:
            raise InputError(
                f"{location}: too few {self.noun} ({len(self.rows)} usable, on {anchor_count} images). "
                f"Training needs {_MIN_JUDGMENTS} on at least {limits.MIN_ANCHORS} readable images, "
                "and does well from about 10 per image."
            )

    def list_warnings(self, names: list[str]) -> list[str]:
        """Return warnings about anchors with few judgments, and about disconnected groups of anchors."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        anchor_count, width = len(names), self.rows.shape[1]
        images, screens = self.rows.ravel(), np.unique(self.screens, return_inverse=True)[1]
        _, unique_indices = np.unique(screens.repeat(width) * anchor_count + images, return_index=True)
        counts = np.bincount(images[unique_indices], self.weights.repeat(width)[unique_indices], anchor_count)
        messages = []
        if sparse_names := [
            names[row] for row in np.argsort(counts, kind="stable") if counts[row] < _MIN_JUDGMENTS_PER_IMAGE
        ]:
            messages.append(
                f"{len(sparse_names):,} of {anchor_count:,} anchors are in fewer than {_MIN_JUDGMENTS_PER_IMAGE} "
                f"{self.noun}, so their positions are poorly determined: {format_list(sparse_names)}."
            )
        graph = coo_array(
            (np.ones(len(images)), (self.rows[:, 0].repeat(width), images)),
            shape=(anchor_count, anchor_count),
        )
        component_count, components = connected_components(graph, directed=False)
        if component_count > 1:
            _, first_indices, sizes = np.unique(components, return_index=True, return_counts=True)
            descriptions = [
                f"{sizes[component]:,} with {names[first_indices[component]]}"
                for component in np.argsort(-sizes, kind="stable")
            ]
            messages.append(
                f"The anchors fall into {component_count:,} groups that no {self.noun} connect, so people "
                f"have not judged the distances between these: {format_list(descriptions)}."
            )
        return messages


class Comparisons(Relations):
    """Triplets from answers. `rows` are (anchor, near, far)."""

    noun: ClassVar[str] = "answers"
    metric_name: ClassVar[str] = "answer_accuracy"
    kind: Literal["answers"] = "answers"
    probed: Array
    """Whether the anchor was the question's probe. In an odd-one-out answer, it is either of the two similar images."""

    adaptive: Array
    """Whether the question was selected adaptively, not at random."""

    def select_representative(self) -> Self:
        """Return the triplets of randomly selected questions, or all triplets if there are none."""
        return self if self.adaptive.all() else self.select(~self.adaptive)

    def get_test_mask(self, image_mask: Vector) -> Vector:
        """Return the mask of the triplets whose anchor is in `image_mask`."""
        return image_mask[self.rows[:, 0]]

    def split_validation(self, groups: Indices, rng: np.random.Generator) -> tuple[Self, Self]:
        """Hold out all triplets of a probe together, because they may overlap, and all answers to a triad together."""
        _, triad_indices = np.unique(
            _encode_triplets(np.sort(groups[self.rows], axis=1)), return_inverse=True
        )
        held_out_probes, held_out_triads = (
            rng.random(size) < _VALIDATION_FRACTION for size in (len(groups), len(self.rows))
        )
        is_validation = np.where(
            self.probed, held_out_probes[groups[self.rows[:, 0]]], held_out_triads[triad_indices]
        )
        return self.select(~is_validation), self.select(is_validation)

    def score_positions(self, positions: Matrix) -> ValidationScore:
        """Score by accuracy. The objective is the log likelihood at the best temperature, comparable across methods."""
        if not len(self.rows):
            return ValidationScore()
        margins = self._compute_margins(positions)
        objective = max(
            -np.average(np.logaddexp(0, -k * margins), weights=self.weights) for k in _INVERSE_TEMPERATURES
        )
        score = np.average((1 + np.sign(margins)) / 2, weights=self.weights)
        return ValidationScore(objective=objective, score=score, weight=self.weights.sum())

    def compute_contributions(self, positions: Matrix, measure: Measure) -> tuple[Vector, Vector]:
        """Return 1 for each satisfied triplet, 0.5 for a tie and 0 otherwise, and the weights."""
        near, far = (
            compute_pair_distances(positions, self.rows[:, 0], self.rows[:, column], measure)
            for column in (1, 2)
        )
        return (1 + np.sign(far - near)) / 2, self.weights

    def compute_question_ids(self, anchor_count: int) -> Indices:
        """Return IDs (t, 3) of a probe and two unordered options. Without a probe, each of the images acts as one."""
        rotations = (np.roll(self.rows, shift, axis=1).astype(np.int64) for shift in range(3))
        codes = np.column_stack(
            [
                (rotated[:, 0] * anchor_count + rotated[:, 1:].min(axis=1)) * anchor_count
                + rotated[:, 1:].max(axis=1)
                for rotated in rotations
            ]
        )
        return np.where(self.probed[:, None], codes[:, :1], codes)

    def compute_image_errors(self, positions: Matrix) -> Vector:
        """Return twice the weighted fraction of violated triplets for each anchor."""
        return compute_mean_by_image(
            self.rows[:, 0], 1 - np.sign(self._compute_margins(positions)), self.weights, len(positions)
        )

    def compute_agreement(self) -> Agreement | None:
        """Return how often two answers to the same question agree, or None if no question was asked twice."""
        anchor, near, far = self.rows.T
        _, question_indices = np.unique(
            _encode_triplets(np.c_[anchor, np.minimum(near, far), np.maximum(near, far)]), return_inverse=True
        )
        first_votes, second_votes = (
            np.bincount(question_indices, self.weights * chosen) for chosen in (near < far, near > far)
        )
        repeated = first_votes + second_votes >= 2
        if not repeated.any():
            return None
        first_votes, second_votes = first_votes[repeated], second_votes[repeated]
        agreements = 1 - 2 * first_votes * second_votes / (
            (first_votes + second_votes) * (first_votes + second_votes - 1)
        )
        return Agreement(
            share=np.average(agreements, weights=first_votes + second_votes), questions=int(repeated.sum())
        )

    def _compute_margins(self, positions: Matrix) -> Vector:
        """Return each triplet's relative margin, from -1 to 1. It is positive if `positions` satisfy the triplet."""
        near, far = (
            compute_pair_distances(positions, self.rows[:, 0], self.rows[:, column], "euclidean")
            for column in (1, 2)
        )
        return (far - near) / (far + near + 1e-300)


class Dissimilarities(Relations):
    """Ratings, as one dissimilarity in `values` for each rated pair in `rows`."""

    noun: ClassVar[str] = "rated pairs"
    metric_name: ClassVar[str] = "rating_correlation"
    kind: Literal["ratings"] = "ratings"
    values: Array

    def get_test_mask(self, image_mask: Vector) -> Vector:
        """Return the mask of the pairs with either image in `image_mask`."""
        return self.get_mention_mask(image_mask)

    def split_validation(self, groups: Indices, rng: np.random.Generator) -> tuple[Self, Self]:
        """Hold out a random sample of the pairs."""
        is_validation = rng.random(len(self.rows)) < _VALIDATION_FRACTION
        return self.select(~is_validation), self.select(is_validation)

    def score_positions(self, positions: Matrix) -> ValidationScore:
        """Score by Pearson's correlation. The objective is Spearman's, which does not penalise non-metric scaling."""
        from scipy.stats import rankdata

        if len(self.rows) < 3:
            return ValidationScore()
        predicted = compute_pair_distances(positions, self.rows[:, 0], self.rows[:, 1], "euclidean")
        objective = _compute_correlation(rankdata(predicted), rankdata(self.values))
        return ValidationScore(
            objective=objective, score=_compute_correlation(predicted, self.values), weight=len(predicted)
        )

    def compute_contributions(self, positions: Matrix, measure: Measure) -> tuple[Vector, Vector]:
        """Return the correlation plus each pair's influence on it, and unit weights."""
        if len(self.rows) < 3:
            return np.zeros(len(self.rows)), np.zeros(len(self.rows))
        predicted = _standardise(compute_pair_distances(positions, self.rows[:, 0], self.rows[:, 1], measure))
        rated = _standardise(self.values)
        mean_squares = (np.square(predicted) + np.square(rated)) / 2
        return predicted * rated + np.mean(predicted * rated) * (1 - mean_squares), np.ones(len(predicted))

    def compute_question_ids(self, anchor_count: int) -> Indices:
        """Return IDs (t, 1) of the unordered pairs."""
        return (self.rows.min(axis=1).astype(np.int64) * anchor_count + self.rows.max(axis=1))[:, None]

    def compute_image_errors(self, positions: Matrix) -> Vector:
        """Return half the mean squared difference of standardised distances and ratings for each image."""
        pair_errors = (
            np.square(
                _standardise(compute_pair_distances(positions, self.rows[:, 0], self.rows[:, 1], "euclidean"))
                - _standardise(self.values)
            )
            / 2
        )
        return compute_mean_by_image(
            self.rows.ravel(), pair_errors.repeat(2), np.ones(self.rows.size), len(positions)
        )

    def check_trainable(self, location: str) -> None:
        """Raise `InputError` if there are too few pairs or all ratings are equal."""
        super().check_trainable(location)
        if not np.ptp(self.values):
            raise InputError(f"{location}: every pair has the same rating, so there is nothing to learn.")


def compute_mean_by_image(
    image_indices: Indices, values: Vector, weights: Vector, image_count: int
) -> Vector:
    """Return the weighted mean of `values` for each image, or NaN for an image that has none."""
    totals = np.bincount(image_indices, weights, image_count)
    return np.bincount(image_indices, weights * values, image_count) / np.where(totals > 0, totals, np.nan)


def _encode_triplets(rows: Indices) -> Indices:
    """Return one integer per row of `rows` (t, 3), equal for equal rows."""
    return np.asarray(np.ravel_multi_index(tuple(rows.T), (int(rows.max(initial=0)) + 1,) * 3))


def _compute_correlation(first: Vector, second: Vector) -> float:
    return float(np.mean(_standardise(first) * _standardise(second)))


def _standardise(values: Vector) -> Vector:
    """Return the z-scores of `values`, or zeros if they are constant."""
    return (
        (values - values.mean()) / values.std() if len(values) and np.ptp(values) else np.zeros(len(values))
    )
