"""Joint embedding of judgments and image features, and its held-out evaluation."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.stats import ortho_group
from support.judges import compute_triplet_accuracy, generate_triplets

from kinspace.learning.embedding import Embedder, EmbeddingParams
from kinspace.learning.ensemble import SimilarityTransform
from kinspace.learning.evaluation import FoldPredictions, score_folds
from kinspace.learning.judgments import Comparisons
from kinspace.triplets import losses, optimizer

IMAGE_COUNT = 120
RANDOM = np.random.default_rng(0)
TRUE_POSITIONS = RANDOM.normal(size=(IMAGE_COUNT, 3))
BLOCKS = {
    "seen": TRUE_POSITIONS @ RANDOM.normal(size=(3, 10)),
    "noise": RANDOM.normal(size=(IMAGE_COUNT, 10)),
}
SETTING = EmbeddingParams(method="tste", dimensions=3, penalty=0.7, offset=0.5, blocks=("seen",))


def make_comparisons(rows, weights=None):
    return Comparisons(
        rows=np.asarray(rows, np.int32),
        weights=np.ones(len(rows)) if weights is None else np.array(weights, float),
        screens=np.random.default_rng(0).integers(2**63, size=len(rows), dtype=np.uint64),
        adaptive=np.zeros(len(rows), bool),
        probed=np.ones(len(rows), bool),
    )


def make_embedder(rows, test_mask, blocks=BLOCKS):
    return Embedder(make_comparisons(rows), blocks, np.arange(IMAGE_COUNT), test_mask, 1000)


@pytest.mark.parametrize("method", losses.LOSSES)
def test_joint_gradient_matches_finite_differences(method, monkeypatch):
    errors = []

    def record_gradient_error(objective, start, *limits):
        step = 1e-3 * np.random.default_rng(0).normal(size=start.shape)
        change = (objective(start + step)[0] - objective(start - step)[0]) / 2
        errors.append(abs(change / np.vdot(objective(start)[1], step) - 1))
        return start

    monkeypatch.setattr(optimizer, "minimize_objective", record_gradient_error)
    make_embedder(generate_triplets(TRUE_POSITIONS, 500), np.zeros(IMAGE_COUNT, bool)).embed(
        SETTING.replace(method=method)
    )
    assert errors[0] < 0.01


def test_stored_predictor_reproduces_fitted_predictions():
    embedded = make_embedder(generate_triplets(TRUE_POSITIONS, 2000), np.zeros(IMAGE_COUNT, bool)).embed(
        SETTING
    )
    np.testing.assert_allclose(embedded.predictor.predict(BLOCKS)[0], embedded.predicted, atol=0.01)
    assert (
        compute_triplet_accuracy(embedded.positions, generate_triplets(TRUE_POSITIONS, 2000, seed=1, noise=0))
        > 0.9
    )


def test_held_out_images_affect_neither_fit_nor_tuning():
    rows, test_mask = generate_triplets(TRUE_POSITIONS, 1500), np.arange(IMAGE_COUNT) < 20
    reversed_rows = np.where(test_mask[rows].any(axis=1)[:, None], rows[:, [0, 2, 1]], rows)
    other_blocks = {name: np.where(test_mask[:, None], 9.0, block) for name, block in BLOCKS.items()}
    original, changed = make_embedder(rows, test_mask), make_embedder(reversed_rows, test_mask, other_blocks)
    assert original.validate(SETTING) == changed.validate(SETTING)
    np.testing.assert_array_equal(
        original.embed(SETTING).positions[~test_mask], changed.embed(SETTING).positions[~test_mask]
    )


@pytest.mark.parametrize(
    ("block", "noise", "expected"), [("seen", 0.15, True), ("seen", 100, False), ("noise", 0.15, False)]
)
def test_learned_is_true_only_if_model_generalizes_to_new_images(block, noise, expected):
    # Each answer is repeated five times, so a split by triplet would leak test answers into training.
    rows = generate_triplets(TRUE_POSITIONS, 2000, noise=noise).repeat(5, axis=0)
    setting, test_masks = (
        SETTING.replace(blocks=(block,)),
        [np.arange(IMAGE_COUNT) % 5 == fold for fold in range(5)],
    )
    fits = [make_embedder(rows, test_mask).embed(setting) for test_mask in test_masks]
    folds = [
        FoldPredictions(test_mask, fit, {"joint": fit.predicted})
        for test_mask, fit in zip(test_masks, fits, strict=True)
    ]
    held_out = score_folds(
        make_comparisons(rows), BLOCKS, folds, np.arange(len(fits[0].positions)), "joint", fits[0].positions
    )
    assert held_out.learned == expected
    if noise > 1:
        assert held_out.methods[-1].answer_accuracy == pytest.approx(0.5, abs=0.035)


def test_agreement_counts_pairs_of_answers_to_same_question():
    agreement = make_comparisons(
        [[0, 1, 2], [0, 2, 1], [1, 0, 2], [3, 1, 2]], [3, 1, 2, 1]
    ).compute_agreement()
    assert (agreement.questions, agreement.share) == (2, pytest.approx((4 * 3 / 6 + 2 * 1) / 6))


def test_warnings_name_sparse_anchors_and_disconnected_groups():
    sparse_warning, disconnected_warning = make_comparisons(
        [[0, 1, 2], [1, 2, 3], [4, 5, 6]], [9, 1, 9]
    ).list_warnings(list("abcdefg"))
    assert sparse_warning.startswith("1 of 7 anchors") and sparse_warning.endswith(": d.")
    assert "2 groups" in disconnected_warning and disconnected_warning.endswith("4 with a, 3 with e.")


@pytest.mark.parametrize("dimensions", [2, 3, 5])
def test_alignment_undoes_rotation_and_preserves_distances(dimensions):
    expected = np.pad(TRUE_POSITIONS, ((0, 0), (0, 2)))[:, :dimensions]
    transformed = 7 * expected @ ortho_group.rvs(dimensions, random_state=0) + 3
    np.testing.assert_allclose(
        SimilarityTransform.fit_procrustes(transformed, TRUE_POSITIONS, scaled=True).transform(transformed),
        expected,
        atol=1e-9,
    )
    np.testing.assert_allclose(
        pdist(
            SimilarityTransform.fit_procrustes(transformed, TRUE_POSITIONS, scaled=False).transform(
                transformed
            )
        ),
        pdist(transformed),
    )
