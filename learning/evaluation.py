"""Evaluation of models and baselines on judgments, with bootstrap intervals over the judged images.

A judgment belongs to two or three images, so the bootstrap is computed to first order: each image contributes the
influence of its judgments on the score, once for every time that it is drawn.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ..core.arrays import Blocks, Indices, Matrix, Vector, get_base_name
from ..core.distances import compute_pair_distances
from ..core.schemas.base import Measure
from ..core.schemas.metrics import MethodScore
from .embedding import EmbeddingResult, RelationalJudgments
from .ensemble import SimilarityTransform, resize_dimensions
from .judgments import Dissimilarities, Relations
from .metrics import (
    GroupBootstrap,
    Scorer,
    get_baseline_draw_count,
    is_significantly_larger,
    predict_baselines,
    predict_fold_baselines,
)
from .novelty import Sketch

COSINE = "cosine"
_TARGET_TEST_IMAGE_COUNT = 1000

_MODEL = "model"
_MAX_PAIRS = 200_000


class _ScoreSums:
    """One method's weighted score contributions and weights, in total and per resampling unit."""

    def __init__(self, unit_count: int) -> None:
        self.total_score, self.total_weight, self.overcounted_variance = 0.0, 0.0, 0.0
        self.unit_scores, self.unit_weights = np.zeros(unit_count), np.zeros(unit_count)


class ScoreAccumulator:
    """Pools each method's score over several test sets, such as folds."""

    def __init__(self, judgments: Relations, groups: Indices) -> None:
        self._metric_name, self._images_per_judgment = judgments.metric_name, judgments.rows.shape[1]
        involved = judgments.get_judged_mask(len(groups))
        self._resampling = GroupBootstrap(groups[involved])
        self._unit_indices = np.zeros(len(groups), int)
        self._unit_indices[involved] = self._resampling.unit_indices
        self._sums: dict[str, _ScoreSums] = defaultdict(lambda: _ScoreSums(self._resampling.unit_count))

    def add(
        self, judgments: Relations, methods: Mapping[str, Matrix], measure: Measure = "euclidean"
    ) -> None:
        """Score each of `methods` on `judgments`. `methods` maps a name to the positions (n, d) of all images."""
        unit_count = self._resampling.unit_count
        units = np.sort(self._unit_indices[judgments.rows], axis=1)
        codes = units @ unit_count ** np.arange(self._images_per_judgment)
        _, first_indices, set_indices = np.unique(codes, return_index=True, return_inverse=True)
        units = units[first_indices]
        distinct = np.diff(units, axis=1, prepend=-1) > 0
        sets, members = np.nonzero(distinct)[0], units[distinct]
        for name, positions in methods.items():
            sums, (contributions, weights) = (
                self._sums[name],
                judgments.compute_contributions(positions, measure),
            )
            if not weights.sum():
                continue
            contributions, weights = (
                np.bincount(set_indices, contributions * weights),
                np.bincount(set_indices, weights),
            )
            sums.total_score += contributions.sum()
            sums.total_weight += weights.sum()
            sums.unit_scores += np.bincount(members, contributions[sets], unit_count)
            sums.unit_weights += np.bincount(members, weights[sets], unit_count)
            influences = contributions - weights * contributions.sum() / weights.sum()
            sums.overcounted_variance += float(np.square(influences) @ (distinct.sum(axis=1) - 1))

    def compute_scores(self) -> list[MethodScore]:
        """Return each method's pooled score with its confidence interval."""
        return [
            MethodScore.model_validate(
                {
                    "name": name,
                    self._metric_name: sums.total_score / (sums.total_weight or 1),
                    "intervals": self._resampling.compute_intervals(
                        {self._metric_name: self._resample_score(sums)}
                    )[0]
                    if sums.total_weight
                    else {},
                }
            )
            for name, sums in self._sums.items()
        ]

    def _resample_score(self, sums: _ScoreSums) -> Vector:
        """Return the score in each bootstrap resample."""
        score = sums.total_score / sums.total_weight
        influences = sums.unit_scores - score * sums.unit_weights
        # A judgment's own noise is in the influence of each of its images, but must count once.
        total_variance = float(np.square(influences - influences.mean()).sum())
        variance = max(
            total_variance - sums.overcounted_variance, sums.overcounted_variance / self._images_per_judgment
        )
        shifts = (
            (self._resampling.counts - 1)
            @ influences
            * (variance / (total_variance or 1)) ** 0.5
            / sums.total_weight
        )
        # The Fisher transformation keeps a correlation within ±1 and a proportion between 0 and 1.
        midpoint, half_range = (0.5, 0.5) if self._metric_name == "answer_accuracy" else (0, 1)
        scaled = (score - midpoint) / half_range
        if abs(scaled) > 1 - 1e-9:
            return np.full(len(shifts), score)
        return midpoint + half_range * np.tanh(np.arctanh(scaled) + shifts / half_range / (1 - scaled**2))


@dataclass(frozen=True)
class FoldPredictions:
    """The embedding and the predictions that were fitted without one fold."""

    test_mask: Vector
    embedded: EmbeddingResult
    methods: dict[str, Matrix]
    """The positions (n, d) that each method's regressor predicts for all images."""


@dataclass(frozen=True)
class HeldOutEvaluation:
    """The cross-validated results of a space that was learned from answers or ratings."""

    methods: list[MethodScore]
    learned: bool
    """Whether the errors are significantly below those of the mean baseline and of chance."""
    search_uses_embedded_positions: bool
    """Whether the scores are higher with anchors at their embedded positions than at their predicted ones."""
    errors: Vector
    """Each anchor's error on its judgments, where 1 is chance level. NaN for an untested anchor."""
    positions: Matrix
    """Each tested anchor's held-out prediction, aligned with the final space. NaN for an untested anchor."""


def count_test_folds(judgments: RelationalJudgments, folds: Indices) -> int:
    """Return how many of the first folds to test. A thousand test images give sufficiently precise scores."""
    cumulative_counts = np.cumsum(
        np.bincount(folds[np.unique(judgments.rows[:, 0])], minlength=folds.max() + 1)
    )
    return min(int(np.searchsorted(cumulative_counts, _TARGET_TEST_IMAGE_COUNT)) + 1, len(cumulative_counts))


def score_folds(
    judgments: RelationalJudgments,
    blocks: Blocks,
    folds: Iterable[FoldPredictions],
    groups: Indices,
    method: str,
    final_positions: Matrix,
) -> HeldOutEvaluation:
    """Score every method and baseline on the judgments about each fold's held-out images.

    `method` names the one that the model uses, and `final_positions` (n, d) is the embedding of all judgments.
    """
    errors, mean_errors, positions = (
        np.full(len(final_positions), np.nan),
        np.full(len(final_positions), np.nan),
        np.full(final_positions.shape, np.nan),
    )
    judgments = judgments.select_representative()
    accumulator, cosine, score_gain = ScoreAccumulator(judgments, groups), compute_cosine_vectors(blocks), 0.0
    for fold in folds:
        test_judgments, absent, embedded = (
            judgments.select_testing(fold.test_mask),
            fold.embedded.absent,
            fold.embedded.positions,
        )
        if absent.all():
            continue
        baseline_positions = {
            name: draws[0] for name, draws in predict_fold_baselines(embedded, absent.astype(int)).items()
        }
        placed = {
            name: np.where(absent[:, None], predicted, embedded)
            for name, predicted in (baseline_positions | fold.methods).items()
        }
        accumulator.add(test_judgments, {COSINE: cosine} | placed)
        mixed_score = test_judgments.score_positions(placed[method])
        score_gain += (
            mixed_score.score - test_judgments.score_positions(fold.methods[method]).score
        ) * mixed_score.weight
        errors[fold.test_mask], mean_errors[fold.test_mask] = (
            test_judgments.compute_image_errors(placed[name])[fold.test_mask] for name in (method, "mean")
        )

        padded = resize_dimensions(placed[method], max(embedded.shape[1], final_positions.shape[1]))
        aligned = SimilarityTransform.fit_procrustes(
            padded[~absent], final_positions[~absent], scaled=True
        ).transform(padded[fold.test_mask])
        positions[fold.test_mask] = resize_dimensions(aligned, final_positions.shape[1])
    tested_errors = errors[np.isfinite(errors)]
    return HeldOutEvaluation(
        methods=accumulator.compute_scores(),
        learned=all(
            is_significantly_larger(baseline_errors, tested_errors)
            for baseline_errors in (mean_errors[np.isfinite(errors)], np.ones(len(tested_errors)))
        ),
        search_uses_embedded_positions=score_gain > 0,
        errors=errors,
        positions=positions,
    )


def compute_cosine_vectors(blocks: Blocks, sketch: Sketch | None = None) -> Matrix:
    """Return the unit vectors of the cosine baseline: a network's last class token, or else the sketch of `blocks`."""
    tokens = [name for name in blocks if get_base_name(name).endswith(".class")]
    vectors = (
        np.asarray(blocks[tokens[-1]], np.float32)
        if tokens
        else (sketch or Sketch.fit(blocks)).transform(blocks)
    )
    return np.asfortranarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30))


@dataclass(frozen=True)
class BaselineEvaluator:
    """Scores a trained model and the baselines on new judgments.

    `positions`, `directions` and `groups` have one row per judged image. Every list of scores starts with the model's.
    """

    positions: Matrix
    measure: Measure
    directions: Matrix
    """The unit vectors that the cosine baseline compares."""
    groups: Indices
    anchor_positions: Matrix
    """The anchors' positions, from which the baselines predict."""

    def score_coordinates(self, rows: Indices, targets: Matrix, dimensions: list[str]) -> list[MethodScore]:
        """Score the predictions for the images at `rows` against `targets` (len(rows), d)."""
        scorer = Scorer(targets, dimensions, self.groups[rows])
        baseline_positions = predict_baselines(
            self.anchor_positions, len(rows), get_baseline_draw_count(targets), np.random.default_rng(0)
        )
        return [
            scorer.score(name, predicted)
            for name, predicted in ({_MODEL: self.positions[rows]} | baseline_positions).items()
        ]

    def score_relations(self, judgments: Relations, test_mask: Vector) -> list[MethodScore]:
        """Score on `judgments`. The baselines predict the images in `test_mask`, and use `positions` for the others."""
        baseline_positions = predict_baselines(
            self.anchor_positions, len(test_mask), 1, np.random.default_rng(0)
        )
        placed = {
            name: np.where(test_mask[:, None], draws[0], self.positions)
            for name, draws in baseline_positions.items()
        }
        accumulator = ScoreAccumulator(judgments, self.groups)
        accumulator.add(judgments, {_MODEL: self.positions} | placed, self.measure)
        accumulator.add(judgments, {COSINE: np.asfortranarray(self.directions)})
        return accumulator.compute_scores()


def convert_to_dissimilarities(rows: Indices, coordinates: Matrix, measure: Measure) -> Dissimilarities:
    """Return the pairwise distances of `coordinates` as ratings of `rows`, for all pairs or a seeded sample."""
    n = len(rows)
    if n * (n - 1) // 2 <= _MAX_PAIRS:
        pairs = np.column_stack(np.triu_indices(n, 1))
    else:
        pairs = np.unique(np.sort(np.random.default_rng(0).integers(n, size=(_MAX_PAIRS, 2))), axis=0)
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    return Dissimilarities(
        rows=rows[pairs],
        weights=np.ones(len(pairs)),
        screens=np.arange(len(pairs)),
        values=compute_pair_distances(coordinates, pairs[:, 0], pairs[:, 1], measure),
    )
