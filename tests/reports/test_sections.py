import csv
import io
import re
from zipfile import ZipFile

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from kinspace.core.schemas.metrics import Tuned
from kinspace.reports import image_sections, score_sections
from kinspace.reports.tables import build_tables_archive


def parse_path_points(path):
    """Return the points of the SVG `path`, of shape (n_points, 2)."""
    return np.array(re.findall(r"[ML](\S+) ([\d.]+)", path), float)


def test_breakdown_marks_best_method_per_dimension(report_factory):
    report, evidence = report_factory((1, 0))
    rows = score_sections.build_breakdown_section(report, evidence).view.rows
    assert list(rows) == ["stacking", "hsv", "mean", "rnm", "rvm"]
    assert rows["stacking"][0].mae == np.abs(evidence.predicted - evidence.true_positions)[:, 0].mean()
    assert [cells[0].shade for cells in rows.values()] == [100, 57, 0, 0, 0]
    assert [
        (name, cells.index(cell)) for name, cells in rows.items() for cell in cells if cell.is_lowest
    ] == [("stacking", 0)]


def test_distribution_plots_match_rayleigh_errors(report_factory):
    report, evidence = report_factory((1, 1), anchors=5000)
    view = score_sections.build_distribution_section(report, evidence).view
    rayleigh = 0.3 * np.sqrt(-2 * np.log([0.5, 0.1]))
    np.testing.assert_allclose([view.median, view.percentile_90], rayleigh, rtol=0.03)
    chart = view.cumulative.chart
    expected = np.column_stack([chart.x_scale.to_pixels(rayleigh), chart.y_scale.to_pixels([50, 90])])
    np.testing.assert_allclose(parse_path_points(view.cumulative.model_path)[[50, 90]], expected, atol=2)
    y_scale = view.density.chart.y_scale
    heights = np.interp(
        parse_path_points(view.density.model_path)[1::2, 1],
        (y_scale.end, y_scale.start),
        (y_scale.high, y_scale.low),
    )
    assert heights.sum() == pytest.approx(100, abs=0.5)


@pytest.mark.parametrize("spreads", [(1,), (2, 1)])
def test_shift_lines_join_true_and_predicted_positions(report_factory, spreads):
    report, evidence = report_factory(spreads)
    view = image_sections.build_shifts_section(report, evidence).view
    starts, ends = parse_path_points(view.lines_path)[::2], parse_path_points(view.lines_path)[1::2]
    offsets = np.zeros((40, 2))
    offsets[:, : len(spreads)] = evidence.predicted - evidence.true_positions
    pixels_per_unit = np.ptp(starts[:, 0]) / np.ptp(evidence.true_positions[:, 0])
    np.testing.assert_allclose(ends - starts, offsets * (pixels_per_unit, -pixels_per_unit), atol=0.3)
    assert all((tile.x, tile.y) == tuple(ends[evidence.anchors.index(tile.image)]) for tile in view.tiles)


@pytest.mark.parametrize("measure", ["euclidean", "dot"])
def test_neighbours_are_nearest_other_anchors(report_factory, measure):
    report, evidence = report_factory(anchors=2000, measure=measure)
    evidence.predicted[::2] = np.nan
    samples = image_sections.build_neighbours_section(report, evidence).view
    rows = [evidence.anchors.index(sample.image) for sample in samples]
    assert len(rows) == 5
    assert (np.diff(evidence.errors[rows]) > 0).all()
    for row, sample in zip(rows, samples, strict=True):
        query_points = np.stack([evidence.predicted[row], evidence.true_positions[row]])
        dissimilarities = (
            cdist(query_points, evidence.true_positions)
            if measure == "euclidean"
            else -query_points @ evidence.true_positions.T
        )
        expected = [
            [evidence.anchors[index] for index in order if index != row][:5]
            for order in dissimilarities.argsort()
        ]
        assert [sample.predicted_neighbours, sample.true_neighbours] == expected


def test_csv_tables_have_exact_values_and_escape_formulas(report_factory):
    tuned = [Tuned(method="@hsv", parameters={"C": "30"})]
    report, _ = report_factory((1, 0), names=["=1+1", 'b, "岩"'], tuned=tuned, chosen={"dimensions": "2"})
    with ZipFile(io.BytesIO(build_tables_archive(report))) as archive:
        methods, dimensions, parameters = (
            list(csv.DictReader(io.StringIO(archive.read(f"{name}.csv").decode())))
            for name in ("methods", "dimensions", "parameters")
        )
    [used_row] = [row for row in methods if row["used"] == "1"]
    assert (used_row["method"], float(used_row["mee"])) == ("stacking", report.held_out.mee)
    assert float(used_row["rnm_ratio"]) == pytest.approx(1.4 / 0.3)
    varying, constant = [row for row in dimensions if row["method"] == "stacking"]
    assert (varying["dimension"], float(varying["mae"])) == ("'=1+1", report.held_out.per_dimension[0].mae)
    assert (constant["dimension"], constant["r2"]) == ('b, "岩"', "")
    assert [list(row.values()) for row in parameters] == [
        ["stacking", "dimensions", "2"],
        ["'@hsv", "C", "30"],
    ]
