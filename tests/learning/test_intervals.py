"""Confidence intervals against a reference bootstrap, and their coverage."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, r2_score
from support.judges import generate_triplets

from kinspace.learning.classification import Labels, score_tags
from kinspace.learning.evaluation import ScoreAccumulator, convert_to_dissimilarities
from kinspace.learning.judgments import Comparisons
from kinspace.learning.metrics import Scorer


def compute_bootstrap_interval(statistic, sample_count):
    """Return the 95% percentile bootstrap interval of `statistic`, which takes an array of row indices."""
    random = np.random.default_rng(1)
    return np.percentile(
        [statistic(random.integers(sample_count, size=sample_count)) for _ in range(600)], [2.5, 97.5]
    )


@pytest.mark.parametrize("sample_count", [150, 3000])
def test_r2_interval_matches_bootstrap_despite_duplicate_images(sample_count):
    y_true, noise = np.random.default_rng(0).normal(size=(2, sample_count, 2))
    y_pred, rows = y_true + noise / 2, np.arange(sample_count).repeat(3)
    expected = compute_bootstrap_interval(
        lambda indices: r2_score(y_true[indices], y_pred[indices]), sample_count
    )
    actual = Scorer(y_true[rows], ["a", "b"], rows).score("x", y_pred[rows]).intervals["r2"]
    assert actual == pytest.approx(expected, abs=0.12 * np.ptp(expected))


def test_average_precision_interval_matches_bootstrap():
    random = np.random.default_rng(0)
    probabilities = random.random(200)
    y_true = random.random(200) < probabilities
    labels = Labels(tags=["x"], values=y_true[:, None].astype(np.int8))
    (score,) = score_tags(labels, probabilities[:, None], np.arange(200))
    expected = compute_bootstrap_interval(
        lambda indices: average_precision_score(y_true[indices], probabilities[indices]), 200
    )
    assert score.average_precision == pytest.approx(average_precision_score(y_true, probabilities))
    assert score.intervals["average_precision"] == pytest.approx(expected, abs=0.12 * np.ptp(expected))


def test_answer_accuracy_interval_has_95_percent_coverage():
    def compute_score(seed):
        true_positions, noise = np.random.default_rng(seed).normal(size=(2, 60, 3))
        rows, ones = generate_triplets(true_positions, 1500, seed), np.ones(1500, bool)
        comparisons = Comparisons(
            rows=rows, weights=1.0 * ones, screens=np.arange(1500), probed=ones, adaptive=~ones
        )
        tally = ScoreAccumulator(comparisons, np.arange(60))
        tally.add(comparisons, {"x": true_positions + noise / 2})
        return tally.compute_scores()[0]

    scores = list(map(compute_score, range(150)))
    true_value = np.mean([result.answer_accuracy for result in scores])
    lows, highs = np.array([result.intervals["answer_accuracy"] for result in scores]).T
    assert 0.9 <= np.mean((lows < true_value) & (true_value < highs)) <= 0.99


@pytest.mark.parametrize("metric", ["r2", "rating_correlation"])
def test_r2_and_rating_correlation_intervals_have_95_percent_coverage(metric):
    def compute_score(sample_count, seed):
        random, rows = np.random.default_rng(seed), np.arange(sample_count)
        true_positions, noise = random.normal(size=(2, sample_count, 3))
        predicted = true_positions + noise * random.uniform(0.1, 0.9, (sample_count, 1))
        if metric == "r2":
            return Scorer(true_positions, list("abc"), rows).score("x", predicted)
        comparisons = convert_to_dissimilarities(rows, true_positions, "euclidean")
        tally = ScoreAccumulator(comparisons, rows)
        tally.add(comparisons, {"x": predicted})
        return tally.compute_scores()[0]

    true_value = getattr(compute_score(20_000, 999), metric)
    lows, highs = np.array([compute_score(50, seed).intervals[metric] for seed in range(150)]).T
    assert 0.9 <= np.mean((lows < true_value) & (true_value < highs)) <= 0.99


def test_interval_contains_estimate_and_is_wide_for_five_positives():
    y_true, rows = np.random.default_rng(0).normal(size=(100, 8)), np.arange(100)
    mean_score = Scorer(y_true, list("abcdefgh"), rows).score("mean", np.tile(y_true.mean(axis=0), (100, 1)))
    assert mean_score.intervals["r2"][0] < mean_score.r2 <= mean_score.intervals["r2"][1]
    has_tag = rows[:, None] < 5
    (rare_score,) = score_tags(Labels(tags=["x"], values=has_tag.astype(np.int8)), 1.0 * has_tag, rows)
    assert rare_score.recall == 1 and rare_score.intervals["recall"][0] < 0.6
