"""Regressors against scikit-learn, validation splits, grid search and data leakage."""

import numpy as np
import pytest
from sklearn import linear_model, svm
from sklearn.multioutput import MultiOutputRegressor

from kinspace.core.arrays import DESCRIPTOR_HEADER_LENGTH, take_rows
from kinspace.core.serialization import deserialize_model, serialize_model
from kinspace.learning import regressors
from kinspace.learning.assembly import fit_weighting
from kinspace.learning.encoders import BagOfWords, BlockSource
from kinspace.learning.folds import Validation
from kinspace.learning.model_selection import FitResult, TunedLearner, fit_split, get_best_point
from kinspace.learning.novelty import merge_groups_by_label
from kinspace.learning.preprocessing import PreprocessingParams, Scaler
from kinspace.learning.regressors import GridEvaluator
from kinspace.models.recipe import read_recipe

ROW_COUNT = 60
RANDOM = np.random.default_rng(0)
BLOCKS = {"a": RANDOM.normal(size=(ROW_COUNT, 5)), "b": 50 * RANDOM.random((ROW_COUNT, 30))}
TARGETS = np.c_[np.tanh(BLOCKS["a"][:, 0]), 900 + BLOCKS["b"][:, 0]] + RANDOM.normal(0, 0.1, (ROW_COUNT, 2))
LOCAL_BLOCK = np.concatenate(
    [
        np.ones((ROW_COUNT, 20, DESCRIPTOR_HEADER_LENGTH)),
        RANDOM.normal(size=(ROW_COUNT, 20, 4)) + TARGETS[:, None, :1],
    ],
    axis=2,
)
ROW_INDICES = np.arange(ROW_COUNT)


@pytest.mark.parametrize(
    ("regressor", "reference"),
    [
        (regressors.LeastSquares(), linear_model.LinearRegression()),
        (regressors.Ridge(penalty=0.3), linear_model.Ridge(0.3)),
        (regressors.Lasso(penalty=1e-3), linear_model.Lasso(1e-3)),
        (regressors.ElasticNet(penalty=1e-3, l1_ratio=0.2), linear_model.ElasticNet(1e-3, l1_ratio=0.2)),
        (regressors.KernelRidge(kernel="linear", penalty=0.3), linear_model.Ridge(0.3)),
        (regressors.Svr(gamma=0.5, C=3), svm.SVR(gamma=0.5, C=3, epsilon=0.05)),
        (regressors.Svr(kernel="linear"), svm.SVR(kernel="linear", epsilon=0.05)),
        (
            regressors.Svr(kernel="polynomial", degree=3),
            svm.SVR(kernel="poly", gamma=1, coef0=1, epsilon=0.05),
        ),
    ],
)
def test_regressor_matches_sklearn_on_range_scaled_targets(regressor, reference):
    splits = Validation(folds=3).split(ROW_INDICES)
    evaluator, target_scaler = (
        GridEvaluator(BLOCKS, TARGETS, PreprocessingParams(), splits),
        Scaler.fit_range(TARGETS),
    )
    inputs, scaled = PreprocessingParams().fit(BLOCKS).transform(BLOCKS), target_scaler.transform(TARGETS)
    train_rows = np.delete(ROW_INDICES, splits[1])
    held_out = (
        MultiOutputRegressor(reference).fit(inputs[train_rows], scaled[train_rows]).predict(inputs[splits[1]])
    )
    np.testing.assert_allclose(
        target_scaler.transform(evaluator.validate(regressor)[1])[splits[1]], held_out, atol=2e-3
    )
    full_fit = MultiOutputRegressor(reference).fit(inputs, scaled).predict(inputs)
    np.testing.assert_allclose(
        target_scaler.transform(evaluator.fit(regressor).predict(BLOCKS)[0]), full_fit, atol=2e-3
    )


def test_wide_and_narrow_blocks_get_equal_variance():
    inputs = PreprocessingParams(scaling="range").fit(BLOCKS).transform(BLOCKS)
    assert [2 * part.var(axis=0).sum() for part in (inputs[:, :5], inputs[:, 5:])] == pytest.approx(
        [0.5, 0.5]
    )
    assert PreprocessingParams(pca=3).fit(BLOCKS).transform(BLOCKS).shape == (ROW_COUNT, 3)


@pytest.mark.parametrize("method", ["k-fold", "leave-one-out", "subsampling"])
def test_splits_are_seeded_cover_every_row_and_keep_groups(method):
    groups = merge_groups_by_label(
        np.arange(ROW_COUNT) // 2, ["x" if row % 20 == 0 else "" for row in range(ROW_COUNT)]
    )
    assert len(set(groups[[0, 1, 20, 21, 41]])) == 1 and len(set(groups)) == 28
    splits = Validation(method=method, repeats=3).split(groups)
    assert set(np.concatenate(splits)) == set(ROW_INDICES)
    assert all(not set(groups[rows]) & set(np.delete(groups, rows)) for rows in splits)
    same_seed, other_seed = (
        Validation(method=method, repeats=3, seed=seed).split(groups)[0] for seed in (0, 1)
    )
    assert list(same_seed) == list(splits[0]) and (list(other_seed) != list(same_seed)) == (
        method != "leave-one-out"
    )


def test_coarse_to_fine_finds_best_grid_point_with_few_evaluations():
    (search,) = read_recipe(
        f"""features = [{{kind = "colour"}}]
        [[learners]]
        kind = "svr"
        search = "coarse-to-fine"
        kernel = ["rbf", "polynomial"]
        gamma = {[2.0**k for k in range(-5, 5)]}
        C = {[3.0**k for k in range(4, -5, -1)]}"""
    ).learners
    errors = {}
    while grid_points := search.list_next_points(3, errors):
        for grid_point in grid_points:
            regressor = search.get_regressor(grid_point)
            errors[grid_point] = (
                np.log(regressor.gamma / 4) ** 2
                + np.log(regressor.C * 27) ** 2
                + (regressor.kernel == "rbf")
                - grid_point[0]
            )
    best = get_best_point(errors)
    assert (best[0], search.get_regressor(best)) == (
        2,
        regressors.Svr(kernel="polynomial", gamma=4, C=1 / 27),
    )
    assert len(errors) < 540 / 10


def test_bag_of_words_counts_descriptors_and_accepts_no_keypoints():
    block = np.zeros((2, 4, DESCRIPTOR_HEADER_LENGTH + 1))
    block[0, :, DESCRIPTOR_HEADER_LENGTH - 1 :] = [[1, 0], [1, 0.2], [1, 9], [0, 500]]
    encoder = BagOfWords(name="words", block="local", words=2)
    counts = encoder.encode(encoder.fit_codebook(block), block)
    np.testing.assert_allclose(np.sort(counts), [[1 / 3, 2 / 3], [0, 0]])
    assert not encoder.encode(encoder.fit_codebook(block[1:]), block[1:]).any()


def fit_with_weighting(blocks, targets, test_mask):
    """Return the fits of two SVR learners on the rows outside `test_mask`, followed by their weighting."""
    sources = [
        {"a": BlockSource(block="a")},
        {"w": BlockSource(block="local", encoder=BagOfWords(name="w", block="local"))},
    ]
    fits = [
        fit_split(
            TunedLearner(
                name=name,
                combine=True,
                preparation=PreprocessingParams(pca=4),
                regressor=regressors.Svr(),
                validation=Validation(),
            ),
            blocks,
            targets,
            ROW_INDICES[: len(test_mask)],
            test_mask,
            sources=learner_sources,
        )
        for learner_sources in sources
        for name in learner_sources
    ]
    return [
        *fits,
        fit_weighting(
            fits,
            [regressors.Svr(C=C) for C in (0.1, 1)],
            targets,
            ROW_INDICES[: len(test_mask)],
            test_mask,
            Validation(),
        ),
    ]


def test_held_out_images_affect_no_codebook_scaler_or_stacker():
    """A fold's predictions equal those of a serialized model that was trained without the fold's images."""
    blocks, test_mask = {"a": BLOCKS["a"], "local": LOCAL_BLOCK}, ROW_INDICES >= 45
    outlier_blocks = {name: np.concatenate([block[:50], 40 * block[50:]]) for name, block in blocks.items()}
    fold_fits = fit_with_weighting(outlier_blocks, np.where(test_mask[:, None], -1e4, TARGETS), test_mask)
    train_only_fits = fit_with_weighting(take_rows(blocks, ~test_mask), TARGETS[~test_mask], test_mask[:45])
    for fold, fit in zip(fold_fits, train_only_fits, strict=True):
        np.testing.assert_allclose(fold.predictions[:, :45], fit.predictions)
        stored = deserialize_model(FitResult, serialize_model(fit)).predictor
        np.testing.assert_allclose(
            fold.predictions[:, 45:50], stored.predict(take_rows(blocks, slice(45, 50))), rtol=1e-6
        )
