"""Out-of-domain detection, which decides whether a placement gets a radius."""

import numpy as np
import pytest

from kinspace.core.arrays import take_rows
from kinspace.core.serialization import deserialize_model, serialize_model
from kinspace.learning.assembly import build_ensemble, calibrate_space, fit_blend
from kinspace.learning.ensemble import Space
from kinspace.learning.learners import BlockRidge
from kinspace.learning.novelty import DomainDetector


def generate_blocks(row_count, seed, domain=0):
    """Return feature blocks and (row_count, 2) targets.

    Each `domain` varies in a different 6-dimensional subspace of the 200 columns of "shape". The "noise" block has
    the same distribution in every domain.
    """
    random = np.random.default_rng(seed)
    latent = random.normal(size=(row_count, 6))
    shape = latent @ np.random.default_rng(100 + domain).normal(size=(6, 200)) * (0.5 if domain else 1)
    blocks = {
        "shape": shape + random.normal(0, 0.3, shape.shape),
        "noise": random.normal(size=(row_count, 50)),
    }
    return blocks, latent[:, :2] + random.normal(0, 0.3, (row_count, 2))


def train_space(anchor_count):
    (blocks, targets), groups = generate_blocks(anchor_count, seed=0), np.arange(anchor_count)
    fits = [BlockRidge().fit(blocks, targets, groups)]
    ensemble, loo_predictions = build_ensemble(fits, fit_blend(fits, targets, "stacking"))
    return deserialize_model(
        Space,
        serialize_model(
            calibrate_space(ensemble, blocks, groups, loo_predictions - targets, loo_predictions, ["x", "y"])
        ),
    )


@pytest.mark.parametrize(("anchor_count", "min_rate"), [(30, 0.85), (109, 0.92), (400, 0.95)])
def test_only_in_domain_images_get_radius(anchor_count, min_rate):
    space = train_space(anchor_count)
    blocks, targets = generate_blocks(1000, seed=1)
    in_domain, out_of_domain = space.place(blocks), space.place(generate_blocks(200, seed=2, domain=1)[0])
    has_radius = np.isfinite(in_domain.radius)
    assert has_radius.mean() > min_rate
    assert (np.linalg.norm(in_domain.positions - targets, axis=1) <= in_domain.radius)[
        has_radius
    ].mean() > 0.8
    assert np.isnan(out_of_domain.radius).mean() > 0.9
    assert (out_of_domain.novelty == 1).mean() > 0.9


def test_space_without_detector_uses_only_knn_distance():
    space = train_space(109).model_copy(update={"domain": None})
    blocks = generate_blocks(200, seed=2, domain=1)[0]
    expected = space.radius.predict(space.novelty_detector.score_images(blocks).knn_distance)
    assert np.isfinite(expected).mean() > 0.5
    np.testing.assert_array_equal(space.place(blocks).radius, expected)


def test_copies_and_constant_block_do_not_narrow_domain():
    anchors, queries = (generate_blocks(count, seed)[0] for count, seed in ((60, 0), (500, 1)))
    expected = DomainDetector.fit(anchors, np.arange(60)).is_in_domain(queries)
    groups = np.tile(np.arange(60), 2)
    np.testing.assert_array_equal(
        DomainDetector.fit(take_rows(anchors, groups), groups).is_in_domain(queries), expected
    )

    detector = DomainDetector.fit(anchors | {"constant": np.ones((60, 3))}, np.arange(60))
    assert detector.is_in_domain(queries | {"constant": np.ones((500, 3))}).mean() > 0.9
    assert not detector.is_in_domain(queries | {"constant": np.zeros((500, 3))}).any()
