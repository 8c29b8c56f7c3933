"""Exports of distance matrices and of held-out predictions."""

import io

import numpy as np
import pandas as pd
import pytest

from kinspace.core.schemas.imports import RatingOptions
from kinspace.formats import exports
from kinspace.formats.exports import PlacementPage, write_held_out
from kinspace.formats.image_names import NameIndex
from kinspace.formats.judgments.ratings import read_ratings

NAMES = ["z.jpg", "=a.jpg", "007.png", "é, b.jpg", "c/d.jpg"]
POINTS = np.random.default_rng(0).normal(size=(5, 3))


def export_distances(format, image_count=5, by_dot_product=False):
    page = PlacementPage(NAMES[:image_count], POINTS[:image_count], [], np.empty(0), np.empty(0))
    exports.write_distances(buffer := io.BytesIO(), format, [page], by_dot_product)
    return buffer.getvalue()


@pytest.mark.parametrize("image_count", [2, 3, 5])
@pytest.mark.parametrize("format", ["csv", "parquet", "xlsx", "npz", "mat"])
def test_matrix_written_in_strips_round_trips(format, image_count, monkeypatch):
    monkeypatch.setattr(exports, "_BLOCK_CELL_COUNT", 10)
    monkeypatch.setattr(exports, "_PARQUET_BLOCK_CELL_COUNT", 10)
    ratings = read_ratings(
        "d", export_distances(format, image_count), NameIndex(NAMES), False, RatingOptions()
    )
    pairs, values, _ = ratings.average_by_pair()
    endpoints = POINTS[np.array([NAMES.index(name) for name in ratings.names])[pairs]]
    assert len(values) == image_count * (image_count - 1) // 2
    np.testing.assert_allclose(values, np.linalg.norm(endpoints[:, 0] - endpoints[:, 1], axis=1))


def test_csv_escapes_formulas_and_negates_dot_products():
    table = pd.read_csv(io.BytesIO(export_distances("csv", by_dot_product=True)), index_col="image")
    assert table.index[1] == table.columns[1] == "'=a.jpg"
    np.testing.assert_allclose(table, -POINTS @ POINTS.T)


def test_held_out_export_leaves_missing_prediction_empty():
    y_true, y_pred = np.array([[1.0], [2.0]]), np.array([[4.0], [np.nan]])
    write_held_out(buffer := io.BytesIO(), "csv", ["x"], ["a", "b"], y_true, y_pred)
    assert buffer.getvalue().split() == [b"image,x_given,x_predicted,error", b"a,1.0,4.0,3.0", b"b,2.0,,"]
