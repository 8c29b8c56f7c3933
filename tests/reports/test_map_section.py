import numpy as np
import pytest
from scipy.spatial.distance import pdist

from kinspace.reports import image_sections


def get_tile_centres(view):
    return np.array([(tile.x, tile.y) for tile in view.tiles])


@pytest.mark.parametrize("spreads", [(1,), (1, 1), (1e6, 1e-6), (1e6, 1e-6, 1e-7), (3, 2, 1, 0)])
def test_map_tiles_span_frame_without_overlap(report_factory, spreads):
    view = image_sections.build_space_section(*report_factory(spreads, anchors=500, placed=500)).view
    assert pdist(get_tile_centres(view), "chebyshev").min() > view.layout.tile_side
    assert (get_tile_centres(view) - view.layout.tile_side / 2 > (view.layout.left, 0)).all()
    assert (
        get_tile_centres(view) + view.layout.tile_side / 2 < (view.layout.right, view.layout.height)
    ).all()
    assert (np.ptp(get_tile_centres(view), axis=0) > view.layout.height / 2).all()
    assert {tile.origin for tile in view.tiles} == {"anchor", "placed"}
    assert all(tile.image.startswith(tile.origin) for tile in view.tiles)


def test_map_preserves_distances_and_directions_for_similar_spreads(report_factory):
    report, evidence = report_factory((2, 1), placed=0)
    view = image_sections.build_space_section(report, evidence).view
    true_positions = evidence.true_positions[[evidence.anchors.index(tile.image) for tile in view.tiles]]
    pixels_per_unit = pdist(get_tile_centres(view)).sum() / pdist(true_positions).sum()
    assert not view.layout.is_stretched
    np.testing.assert_allclose(
        get_tile_centres(view) - get_tile_centres(view)[0],
        (true_positions - true_positions[0]) * (pixels_per_unit, -pixels_per_unit),
        atol=0.3,
    )
