"""The support vector classifiers that predict tags."""

import numpy as np
import pytest
from sklearn.svm import SVC

from kinspace.core.errors import InputError
from kinspace.core.serialization import deserialize_model, serialize_model
from kinspace.learning.classification import UNKNOWN, Labels, SupportVectors, evaluate_cost
from kinspace.learning.folds import Validation
from kinspace.learning.kernels import Kernel, PairwiseCache
from kinspace.learning.preprocessing import PreprocessingParams


def generate_examples(row_count):
    """Return (row_count, 3) features, (row_count, 1) binary labels and the labels' true probabilities."""
    random = np.random.default_rng(0)
    rows = random.normal(size=(row_count, 3))
    probabilities = 1 / (1 + np.exp(1.5 - 2 * rows[:, :1]))
    return rows, (random.random((row_count, 1)) < probabilities).astype(np.int8), probabilities


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_serialized_svm_matches_sklearn(kernel):
    rows, labels, _ = generate_examples(80)
    labels[60:] = UNKNOWN
    prepared = PreprocessingParams().fit({"x": rows})
    inputs = prepared.transform({"x": rows})
    stored = deserialize_model(
        SupportVectors,
        serialize_model(SupportVectors.fit(prepared, Kernel(kernel=kernel), inputs, labels, 3)),
    )
    reference = SVC(kernel=kernel, gamma=1, C=3, class_weight="balanced").fit(inputs[:60], labels[:60, 0])
    assert stored.decision_function({"x": rows})[:, 0] == pytest.approx(
        reference.decision_function(inputs), abs=5e-3
    )


def test_probabilities_are_calibrated_without_held_out_labels():
    rows, labels, probabilities = generate_examples(600)
    gram, train_rows = PairwiseCache(rows, rows).dot_products, np.arange(400)
    splits = Validation().split(train_rows)
    result = evaluate_cost(gram, labels, 1, train_rows, splits)
    assert np.abs(result.held_out - probabilities[400:]).mean() < 0.05
    labels[400:] = 1 - labels[400:]
    assert serialize_model(evaluate_cost(gram, labels, 1, train_rows, splits)) == serialize_model(result)


def test_copies_count_as_one_example():
    labels = Labels(tags=["red"], values=np.repeat([[1], [0]], 6, axis=0))
    assert labels.select_learnable_tags(np.arange(12))[0].tags == ["red"]
    with pytest.raises(InputError, match=r'"red" \(3 with, 3 without\)'):
        labels.select_learnable_tags(np.arange(12) // 2)
