"""Exports of held-out predictions, predictions and distances, compared with the results of other calls."""

import numpy as np
import pandas as pd
import pytest
from support.sites import extract_matrix, read_csv

from kinspace.core.errors import InputError, LimitError


def test_held_out_predictions_reproduce_reported_error(trained, pebbles, tmp_path):
    trained.client.export(tmp_path / "held.csv", "held-out")
    rows = read_csv(tmp_path / "held.csv")
    targets, predicted = (
        extract_matrix(rows, rows, [f"{name}_{suffix}" for name in pebbles.dimensions])
        for suffix in ("given", "predicted")
    )
    np.testing.assert_array_equal(targets, extract_matrix(trained.rows, rows, pebbles.dimensions))
    errors = extract_matrix(rows, rows, ["error"]).ravel()
    np.testing.assert_allclose(errors, np.linalg.norm(predicted - targets, axis=1))
    assert (len(rows), errors.mean()) == (70, pytest.approx(trained.client.report().held_out.mee))


def test_anchor_prediction_matches_placement_of_its_file(trained, pebbles, tmp_path):
    trained.client.export(tmp_path / "all.csv", "predicted")
    rows = read_csv(tmp_path / "all.csv")
    anchor = next(name for name, row in rows.items() if row["origin"] == "anchor")
    (placement,) = trained.client.place(pebbles.images / anchor).placements
    predicted = extract_matrix(rows, [anchor], pebbles.dimensions)[0]
    np.testing.assert_allclose(predicted, list(placement.coordinates.values()), atol=1e-3)
    assert all((row == trained.rows[name]) == (row["origin"] == "placed") for name, row in rows.items())


def test_distances_are_exported_in_requested_order(trained, pebbles, tmp_path):
    names = ["pebble_090.jpg", "pebble_002.jpg", "pebble_041.jpg"]
    (names_file := tmp_path / "names.txt").write_text("PEBBLE_090\npebble_002\npebble_041.jpg")
    points = extract_matrix(trained.rows, names, pebbles.dimensions)
    for subset in ({"names": names_file}, {"images": names}, {"images": names_file.read_text().split()}):
        trained.client.export(tmp_path / "d.csv", "distances", model=1, **subset)
        table = pd.read_csv(tmp_path / "d.csv", index_col="image")
        assert list(table.index) == list(table.columns) == names
        np.testing.assert_allclose(table, np.linalg.norm(points[:, None] - points, axis=2))
    for images, cause in (
        (["pebble_7"], "no image is named"),
        ([], "no image is chosen"),
        (names * 2, "once"),
    ):
        with pytest.raises(InputError, match=cause):
            trained.client.export(tmp_path / "no.csv", "distances", images=images)
    with pytest.raises(LimitError, match="10,000 images"):
        trained.client.export(tmp_path / "no.csv", "distances", images=map(str, range(10_001)))
    assert not (tmp_path / "no.csv").exists()
