"""The scikit-learn estimators that embed triplets."""

import numpy as np
import pytest
from scipy.spatial import procrustes
from scipy.spatial.distance import pdist, squareform
from sklearn.model_selection import GridSearchCV

from kinspace.core.errors import InputError
from kinspace.triplets import CKL, GNMDS, STE, TSTE

parametrize_method = pytest.mark.parametrize("method", [GNMDS, CKL, STE, TSTE])


def generate_triplets(object_count, triplet_count, error_rate=0.0):
    """Return 2-D points and (triplet_count, 3) triplets about them, each reversed with probability `error_rate`."""
    random = np.random.default_rng(0)
    points = random.normal(size=(object_count, 2))
    triplets = random.random((triplet_count, object_count)).argsort(axis=1)[:, :3]
    near, far = (squareform(pdist(points))[triplets[:, 0], triplets[:, k]] for k in (1, 2))
    swapped = (near > far) ^ (random.random(triplet_count) < error_rate)
    return points, np.where(swapped[:, None], triplets[:, [0, 2, 1]], triplets)


@parametrize_method
def test_generated_space_is_recovered_despite_wrong_answers(method):
    points, triplets = generate_triplets(40, 5000, error_rate=0.1)
    assert procrustes(points, method(random_state=0).fit_transform(triplets))[2] < 0.1


@parametrize_method
def test_defaults_work_with_few_triplets(method):
    triplets = generate_triplets(100, 3000)[1]
    assert method(random_state=0).fit(triplets[:1000]).score(triplets[1000:]) > 0.8
    assert method(random_state=0).fit([[0, 1, 2]]).decision_function([[0, 1, 2]]) > 0.1


@parametrize_method
def test_weights_are_equivalent_to_repeated_triplets_in_any_order(method):
    random = np.random.default_rng(1)
    triplets, counts = generate_triplets(15, 400)[1], random.integers(0, 4, 400)
    model = method(random_state=0, tol=0)
    repeated = model.fit_transform(random.permutation(triplets.repeat(counts, axis=0)))
    assert model.fit_transform(triplets, sample_weight=counts) == pytest.approx(repeated, abs=1e-4)


@parametrize_method
def test_majority_is_predicted_and_tie_has_zero_margin(method):
    triplets = [[0, 1, 2], [0, 2, 1], [3, 4, 5], [3, 5, 4]]
    model = method(random_state=0, tol=0).fit(triplets, sample_weight=[9, 2, 5, 5])
    assert model.predict(triplets[:2]).tolist() == [True, False]
    assert model.score(triplets[:2], sample_weight=[9, 2]) == pytest.approx(9 / 11)
    assert model.decision_function(triplets[2:]) == pytest.approx(0, abs=1e-4)


def test_seeded_fit_is_deterministic_and_unused_objects_are_at_origin():
    triplets = generate_triplets(20, 300)[1]
    first, second = (TSTE(3, n_objects=23, random_state=4).fit(triplets) for _ in range(2))
    assert np.array_equal(first.embedding_, second.embedding_)
    assert first.embedding_.shape == (23, 3)
    assert not first.embedding_[20:].any()
    assert first.score([[0, 21, 22]]) == 0.5
    assert (np.diff(first.embedding_.var(axis=0)) < 0).all()


def test_grid_search_selects_true_dimension_count():
    search = GridSearchCV(TSTE(n_objects=20, random_state=0), {"n_components": [1, 2]}, cv=2)
    assert search.fit(generate_triplets(20, 1000)[1]).best_params_ == {"n_components": 2}


@pytest.mark.parametrize(
    ("options", "arguments", "cause"),
    [
        ({}, ([0, 1, 2],), r"shape \(3,\)"),
        ({}, (np.empty((0, 3)),), "one or more rows"),
        ({}, ([["a", "b", "c"]],), "array of numbers"),
        ({}, ([[0, 1, 2], [0, 1, 2.5]],), "triplet 1 .* whole numbers"),
        ({}, ([[0, 1, np.nan]],), "whole numbers"),
        ({}, ([[0, 1, -1]],), "start at 0"),
        ({}, ([[0, 1, 2**32 + 2]],), "below"),
        ({}, ([[0, 1, 0]],), "must differ"),
        ({}, ([[0, 1, 2]], [False]), "y must be None"),
        ({}, ([[0, 1, 2]], None, [1, 1]), "must have shape"),
        ({}, ([[0, 1, 2]], None, [-1]), "not negative"),
        ({"n_objects": 3}, ([[1, 2, 3]],), "below 3"),
        ({"n_components": 0}, ([[0, 1, 2]],), "n_components"),
        ({"parameter": 0}, ([[0, 1, 2]],), "parameter"),
        ({"penalty": -1}, ([[0, 1, 2]],), "penalty"),
    ],
)
def test_invalid_input_error_names_cause(options, arguments, cause):
    with pytest.raises(InputError, match=cause):
        TSTE(**options).fit(*arguments)
