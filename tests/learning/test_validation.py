"""Cross-validation, radii and novelty of a model trained on generated features."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinspace.core.arrays import take_rows
from kinspace.learning.assembly import (
    build_ensemble,
    calibrate_space,
    cross_validate,
    fit_blend,
    predict_with_combinations,
)
from kinspace.learning.folds import assign_folds
from kinspace.learning.learners import BlockRidge
from kinspace.learning.metrics import Scorer, is_better_than_mean
from kinspace.learning.model_selection import fit_split
from kinspace.learning.novelty import Sketch, find_nearest_rows, group_near_duplicates


def generate_blocks(row_count, seed=0):
    random = np.random.default_rng(seed)
    latent = random.normal(size=(row_count, 12))
    mixing = np.random.default_rng(99).normal(size=(2, 6, 40))
    blocks = {
        "a": latent[:, :6] @ mixing[0],
        "b": latent[:, 6:] @ mixing[1],
        "noise": random.normal(size=(row_count, 50)),
    }
    return blocks, np.c_[latent[:, 0], np.tanh(latent[:, 7])] + random.normal(0, 0.35, (row_count, 2))


def train_space(blocks, targets, learner=None):
    """Return the calibrated space, its 5-fold validation result, and each row's group and fold."""
    learner, names = learner or BlockRidge(), [f"d{d}" for d in range(targets.shape[1])]
    groups = group_near_duplicates(Sketch.fit(blocks).transform(blocks))
    folds = assign_folds(groups, 5)
    fits = [[fit_split(learner, blocks, targets, groups, folds == fold)] for fold in range(5)]
    validation = cross_validate(fits, targets, folds, groups, names, "stacking")
    full_fits = [learner.fit(blocks, targets, groups)]
    ensemble, loo_predictions = build_ensemble(full_fits, fit_blend(full_fits, targets, "stacking"))
    space = calibrate_space(ensemble, blocks, groups, validation.held_out - targets, loo_predictions, names)
    return space, validation, groups, folds


@pytest.fixture(scope="module")
def model():
    return train_space(*generate_blocks(300))


def test_held_out_error_and_radius_generalize_to_new_images(model):
    space, validation, *_ = model
    blocks, targets = generate_blocks(1000, seed=1)
    placements = space.place(blocks)
    errors = np.linalg.norm(placements.positions - targets, axis=1)
    assert validation.methods[-1].mee == pytest.approx(errors.mean(), rel=0.1)
    assert validation.methods[-1].r2 > 0.65
    assert 0.85 < np.mean(errors <= placements.radius) < 0.95
    np.testing.assert_allclose(
        np.quantile(placements.novelty, [0.25, 0.5, 0.75]), [0.25, 0.5, 0.75], atol=0.1
    )


def test_radius_grows_with_distance_from_anchors_then_is_nan(model):
    blocks, _ = generate_blocks(200, seed=2)
    near, farther, far = (
        model[0].place({name: block * scale for name, block in blocks.items()}) for scale in (0.8, 1.1, 4)
    )
    assert np.nanmean(farther.radius) > 1.05 * np.nanmean(near.radius)
    assert np.isnan(far.radius).all() and (far.novelty == 1).all()


def test_anchor_search_point_is_its_left_out_prediction(model):
    space, validation, *_ = model
    blocks, targets = generate_blocks(300)
    placements = space.place(blocks)
    points = placements.points * space.unit + space.ensemble.blend.centre
    assert (
        np.abs(points - validation.held_out).mean()
        < np.abs(placements.positions - validation.held_out).mean()
    )
    assert np.abs(points - targets).mean() == pytest.approx(validation.methods[-1].mae, rel=0.1)


def test_fold_predictions_are_independent_of_fold_targets(model):
    blocks, targets = generate_blocks(300)
    _, before, _, folds = model
    targets[folds == 2] += 50
    after = train_space(blocks, targets)[1]
    np.testing.assert_array_equal(after.held_out[folds == 2], before.held_out[folds == 2])
    assert not np.allclose(after.held_out[folds != 2], before.held_out[folds != 2])


def test_near_duplicates_do_not_inflate_held_out_r2(model):
    blocks, targets = generate_blocks(300)
    random = np.random.default_rng(3)
    doubled = {
        name: np.r_[block, block + random.normal(0, 0.1, block.shape)] for name, block in blocks.items()
    }
    _, validation, groups, _ = train_space(doubled, np.r_[targets, targets])
    assert (groups[:300] == groups[300:]).all()
    assert validation.methods[-1].r2 == pytest.approx(model[1].methods[-1].r2, abs=0.02)


def test_densely_sampled_points_do_not_form_one_copy_group():
    points = np.random.default_rng(0).uniform(size=(400, 2)).astype(np.float32)
    assert np.bincount(group_near_duplicates(points)).max() <= 40


@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_learned_from_permuted_coordinates(seed):
    blocks, targets = generate_blocks(120, seed)
    targets = np.random.default_rng(seed).permutation(targets)
    _, validation, groups, _ = train_space(blocks, targets)
    assert validation.methods[-1].r2 < 0.05
    assert not is_better_than_mean(validation.held_out, targets, groups)


def test_predictions_are_unit_invariant_and_keep_constant_dimension(model):
    blocks, targets = generate_blocks(300)
    scale, shift = np.array([1e-9, 1e12]), np.array([0, -4e13])
    space, validation, *_ = train_space(blocks, np.c_[targets * scale + shift, np.full(300, 0.1)])
    new_blocks = generate_blocks(50, seed=1)[0]
    positions = space.place(new_blocks).positions
    np.testing.assert_allclose(
        (positions[:, :2] - shift) / scale, model[0].place(new_blocks).positions, atol=5e-3
    )
    assert (positions[:, 2] == 0.1).all()
    assert validation.methods[-1].per_dimension[2].r2 is None


def test_landmarks_bound_model_size_with_small_accuracy_loss(model):
    space, validation, *_ = train_space(*generate_blocks(300), BlockRidge(landmarks=120))
    assert {len(support.rows) for support in space.ensemble.predictors[0].support.values()} == {120}
    assert validation.methods[-1].r2 > model[1].methods[-1].r2 - 0.03


def test_position_is_independent_of_batch(model):
    blocks, _ = generate_blocks(200, seed=4)
    single_positions = [
        model[0].place(take_rows(blocks, slice(row, row + 1))).positions[0] for row in range(200)
    ]
    np.testing.assert_allclose(single_positions, model[0].place(blocks).positions, atol=1e-9)


def test_metrics_match_worked_example():
    y_true = np.array([[0.0, 0], [4, 10]])
    result = Scorer(y_true, ["a", "b"], np.arange(2)).score("x", y_true + np.array([[3, 4], [0, 0]]))
    assert (result.mee, result.mae, result.mse) == (2.5, 1.75, 6.25)
    assert result.r2 == pytest.approx((1 - 4.5 / 4 + 1 - 8 / 25) / 2)
    assert result.mae_relative == pytest.approx((1.5 / 4 + 2 / 10) / 2)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 25), min_size=1, max_size=80), st.integers(2, 10))
def test_folds_are_balanced_and_do_not_split_groups(groups, fold_count):
    groups = np.array(groups)
    folds = assign_folds(groups, fold_count)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    assert set(folds) == set(range(min(fold_count, len(set(groups)))))
    assert np.ptp(np.bincount(folds)) <= np.bincount(groups).max()


def test_nearest_neighbours_match_full_sort():
    rows = np.random.default_rng(0).normal(size=(5000, 3))
    distances = np.linalg.norm(rows[:40, None] - rows, axis=2)
    assert (find_nearest_rows(rows[:40], rows, 7)[0] == np.argsort(distances, axis=1)[:, :7]).all()


def test_fewer_single_block_landmarks_barely_increase_error(monkeypatch):
    def compute_error(landmark_count):
        monkeypatch.setattr("kinspace.learning.learners._BLOCK_LANDMARKS", landmark_count)
        fit = fit_split(BlockRidge(landmarks=200), blocks, targets, np.arange(700), test_mask)
        stacked = predict_with_combinations([fit], targets, test_mask)["stacking"]
        return np.linalg.norm(stacked - targets, axis=1)[test_mask].mean()

    (blocks, targets), test_mask = generate_blocks(700), np.arange(700) >= 400
    assert compute_error(50) < 1.03 * compute_error(200)
