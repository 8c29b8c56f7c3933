import numpy as np
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.sites import extract_matrix

import kinspace


def test_the_parts_make_a_scikit_learn_pipeline(pebbles):
    coordinates = extract_matrix(pebbles.truth, [file.name for file in pebbles.files], pebbles.dimensions)
    pipeline = clone(
        make_pipeline(kinspace.ImageDecoder(), kinspace.ImageFeatures(), kinspace.StackedKernelRidge())
    )
    assert (
        pipeline.fit(pebbles.files[:70], coordinates[:70]).score(pebbles.files[70:], coordinates[70:]) > 0.8
    )
    assert {"dinov2.12.class", "hsv", "lbp", "mix"} < set(pipeline[-1].methods_)
    assert np.all(pipeline[-1].weights_ >= 0)


@parametrize_with_checks([kinspace.StackedKernelRidge()])
def test_the_regressor_follows_scikit_learn(estimator, check):
    check(estimator)
