import numpy as np
import pytest

from kinspace.service.imports.features import create_vector_set, standardize_vectors


@pytest.mark.parametrize(("scale", "offset"), [(1e90, 0), (1e-200, 0), (1e-3, 1e9)])
@pytest.mark.parametrize("first_count", [1, 50])
def test_standardised_values_keep_precision_in_float16_at_any_scale(scale, offset, first_count):
    unscaled = np.random.default_rng(0).normal(size=(100, 1))
    values = unscaled * scale + offset
    vector_set = create_vector_set(1, "own", ["a"], values[:first_count])
    first_rows, _, vector_set.spread = standardize_vectors(vector_set, values[:first_count])
    later_rows, clipped, _ = standardize_vectors(vector_set, values[first_count:])
    assert np.corrcoef(np.vstack([first_rows, later_rows]).ravel(), unscaled.ravel())[0, 1] > 0.99999
    assert not clipped.any()


def test_outlier_is_clipped_and_flagged():
    vector_set = create_vector_set(1, "own", ["a"], values := np.array([[1.0], [2.0], [3.0]]))
    _, _, vector_set.spread = standardize_vectors(vector_set, values)
    rows, clipped, _ = standardize_vectors(vector_set, np.array([[4], [1e100]]))
    assert np.isfinite(rows).all()
    assert clipped.tolist() == [False, True]
