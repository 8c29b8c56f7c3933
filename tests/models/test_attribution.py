"""Features of image regions, and the heatmaps that are computed from them."""

import numpy as np
import pytest
from support.sites import make_noise_image

from kinspace.core.errors import ConflictError
from kinspace.core.settings import Settings
from kinspace.features.colour import Colour
from kinspace.features.dense_colour import DenseColour
from kinspace.features.dinov2 import Dinov2
from kinspace.features.image import resample_regions
from kinspace.features.outline import Outline
from kinspace.features.texture import Texture
from kinspace.learning.encoders import BlockSource, Fisher
from kinspace.models.attribution import RegionFeatures, compute_attribution
from kinspace.models.extractor_spec import ExtractorSpec, decode_to_picture


def make_picture():
    return decode_to_picture(make_noise_image(0, (160, 120)))


def make_region_features(*extractors):
    specs = [ExtractorSpec.from_extractor(extractor, Settings()) for extractor in extractors]
    return RegionFeatures(make_picture(), [(spec, spec.load(Settings())) for spec in specs], {})


@pytest.mark.parametrize("extractor", [Colour(), Texture(), Dinov2(), Dinov2(mirror=True, patches=16)])
def test_region_blocks_match_image_with_that_foreground(extractor):
    loaded, masked = extractor.load_cached(Settings()), make_picture()
    region = np.zeros_like(masked.foreground)
    region[10:70, 20:50] = 1
    cells = loaded.cells(masked)
    masked.foreground = region
    expected, pooled = loaded.extract(masked), cells.pool_over_regions(region[None])
    assert set(pooled) == {name for name in expected if ".class" not in name}
    for name, block in pooled.items():
        assert block[0] == pytest.approx(expected[name], abs=1e-4), name


def test_resampling_weights_region_by_area():
    region = np.random.default_rng(0).random((3, 4))
    assert resample_regions(region, (2, 3)) == pytest.approx(
        np.kron(region, np.ones((2, 3))).reshape(2, 3, 3, 4).mean((1, 3))
    )


def test_cell_value_equals_score_drop_without_cell():
    features = make_region_features(DenseColour(places=48), Outline())
    name = "dense-colour(places=48)"
    source = BlockSource(block=name, encoder=Fisher(name="code", block=name, words=3)).fit(
        features.blocks, [0]
    )

    def compute_score(model, blocks):
        return np.tanh(model.transform(blocks)[:, :9].sum(axis=1))

    heatmap = compute_attribution(features, source, compute_score)
    assert heatmap.cells.shape == (6, 8)
    ablated_scores = [
        compute_score(source, features.compute_region_blocks(1 - cell.reshape(6, 8)))[0]
        for cell in np.eye(48)
    ]
    assert heatmap.cells.ravel() == pytest.approx(heatmap.value - np.array(ablated_scores), abs=1e-5)
    assert features.list_global_blocks([name, "outline"]) == ["outline"]


def test_model_with_only_global_blocks_is_rejected():
    with pytest.raises(ConflictError, match=r"as a whole \(outline\)"):
        make_region_features(Colour(), Outline()).list_global_blocks(["outline"])
