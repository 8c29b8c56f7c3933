"""The report sections that show individual images: maps, neighbours, outliers, features, copies and failures."""

from dataclasses import dataclass

import numpy as np

from ..core.arrays import Indices, Vector
from ..core.schemas.base import Measure
from ..core.schemas.metrics import Report
from .charts import PlotLayout, Tile, build_dots_path, lay_out_map, sample_row_indices, select_non_overlapping
from .evidence import Evidence, Section, compute_row_distances

MAX_MAP_ANCHORS = 3000
MAX_SHIFT_LINES = 120
MAX_SHIFT_TILES = 16
NEIGHBOUR_COUNT = 5
_ERROR_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
"""The quantiles of the held-out error at which anchors are sampled, so that the samples are representative."""

MAX_CARDS = 12
MAX_COPY_GROUPS = 50
MAX_FAILED_IMAGES = 50


@dataclass(frozen=True)
class MapView:
    """The data of the map section."""

    layout: PlotLayout
    tiles: list[Tile]
    dot_paths: dict[str, str]
    """SVG path data by origin, "anchor" or "placed"."""
    anchor_count: int
    placed_count: int


@dataclass(frozen=True)
class ShiftsView:
    """The data of the section that plots prediction errors. The paths are SVG path data."""

    layout: PlotLayout
    tiles: list[Tile]
    true_dots_path: str
    predicted_dots_path: str
    lines_path: str
    anchor_count: int


@dataclass(frozen=True)
class NeighbourSample:
    """An anchor, with the nearest anchors to its predicted position and to its true position."""

    image: str
    predicted_neighbours: list[str]
    true_neighbours: list[str]


@dataclass(frozen=True)
class OutlierAnchor:
    """An anchor with a large held-out error."""

    image: str
    error: float
    dimension: str
    """The dimension with the largest error. `true_value` and `predicted_value` are coordinates on it."""
    true_value: float
    predicted_value: float


@dataclass(frozen=True)
class NovelImage:
    """A placed image with high novelty. `radius` is None if it is too dissimilar to every anchor."""

    image: str
    novelty: float
    radius: float | None


@dataclass(frozen=True)
class NovelImagesView:
    """The data of the section that lists the most novel images."""

    images: list[NovelImage]
    placed_count: int
    missing_radius_count: int


def build_space_section(report: Report, evidence: Evidence) -> Section:
    """Return the map section, with a dot for each image and as many thumbnails as fit without overlap."""
    rows = sample_row_indices(len(evidence.anchors), MAX_MAP_ANCHORS)
    true_positions = evidence.true_positions[rows]
    names = [evidence.anchors[row] for row in rows] + evidence.placed
    origins = np.repeat(["anchor", "placed"], [len(rows), len(evidence.placed)])
    points = np.concatenate([true_positions, evidence.positions.reshape(-1, true_positions.shape[1])])
    layout, x, y = lay_out_map(
        true_positions, points, report.dimensions, np.random.default_rng(0).random(len(names))
    )
    tile_indices = select_non_overlapping(x, y, _interleave_indices(len(rows), len(evidence.placed)))
    tiles = [
        Tile(names[index], str(origins[index]), float(x[index]), float(y[index])) for index in tile_indices
    ]
    view = MapView(
        layout=layout,
        tiles=tiles,
        dot_paths={
            origin: build_dots_path(x[origins == origin], y[origins == origin])
            for origin in ("anchor", "placed")
        },
        anchor_count=len(rows),
        placed_count=len(evidence.placed),
    )
    return Section("space", "Map", view, [tile.image for tile in tiles])


def _interleave_indices(anchor_count: int, placed_count: int) -> Indices:
    """Return shuffled indices that alternate between anchors and placed images, so that both get thumbnails."""
    shuffle = np.random.default_rng(0).permutation
    return np.argsort(np.concatenate([shuffle(anchor_count), shuffle(placed_count)]), kind="stable")


def build_shifts_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section that joins each anchor's true position to its held-out prediction with a line."""
    held_out_rows = np.flatnonzero(np.isfinite(evidence.errors))
    if report.judgments != "coords" or not len(held_out_rows):
        return None
    rows, rng = (
        held_out_rows[sample_row_indices(len(held_out_rows), MAX_SHIFT_LINES)],
        np.random.default_rng(0),
    )
    map_anchors = evidence.true_positions[sample_row_indices(len(evidence.anchors), MAX_MAP_ANCHORS)]
    points = np.concatenate([evidence.true_positions[rows], evidence.predicted[rows]])
    layout, all_x, all_y = lay_out_map(
        map_anchors, points, report.dimensions, np.tile(rng.random(len(rows)), 2)
    )
    (true_x, x), (true_y, y) = all_x.reshape(2, -1), all_y.reshape(2, -1)
    tiles = [
        Tile(evidence.anchors[rows[index]], "predicted", float(x[index]), float(y[index]))
        for index in select_non_overlapping(x, y, rng.permutation(len(rows)))[:MAX_SHIFT_TILES]
    ]
    lines = "".join(
        "M{:g} {:g}L{:g} {:g}".format(*endpoints) for endpoints in zip(true_x, true_y, x, y, strict=True)
    )
    view = ShiftsView(layout, tiles, build_dots_path(true_x, true_y), build_dots_path(x, y), lines, len(rows))
    return Section("shifts", "Given and predicted", view, [tile.image for tile in tiles])


def build_neighbours_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section that compares the neighbours of sample anchors' predicted and true positions."""
    held_out_rows = np.flatnonzero(np.isfinite(evidence.errors))
    if not len(held_out_rows) or len(evidence.anchors) <= NEIGHBOUR_COUNT:
        return None
    rows_by_error = held_out_rows[np.argsort(evidence.errors[held_out_rows], kind="stable")]
    samples = [
        NeighbourSample(
            evidence.anchors[row],
            _find_nearest_anchors(evidence, evidence.predicted[row], row, report.measure),
            _find_nearest_anchors(evidence, evidence.true_positions[row], row, report.measure),
        )
        for row in dict.fromkeys(
            int(rows_by_error[int(quantile * len(rows_by_error))]) for quantile in _ERROR_QUANTILES
        )
    ]
    images = [
        name
        for entry in samples
        for name in (entry.image, *entry.predicted_neighbours, *entry.true_neighbours)
    ]
    return Section("neighbours", "Neighbours", samples, images)


def _find_nearest_anchors(
    evidence: Evidence, point: Vector, excluded_row: int, measure: Measure
) -> list[str]:
    """Return the names of the anchors that are nearest to `point`, except the one at `excluded_row`."""
    dissimilarities = compute_row_distances(evidence.true_positions, point, measure)
    dissimilarities[excluded_row] = np.inf
    return [evidence.anchors[row] for row in np.argsort(dissimilarities, kind="stable")[:NEIGHBOUR_COUNT]]


def build_worst_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section that lists the anchors with the largest held-out errors."""
    if report.judgments != "coords":
        return None
    errors = evidence.errors
    outliers: list[OutlierAnchor] = []
    for row in np.argsort(-errors, kind="stable")[:MAX_CARDS]:
        if errors[row] > 0:
            column = int(np.abs(evidence.predicted[row] - evidence.true_positions[row]).argmax())
            true_value, predicted_value = (
                float(evidence.true_positions[row, column]),
                float(evidence.predicted[row, column]),
            )
            outliers.append(
                OutlierAnchor(
                    evidence.anchors[row],
                    float(errors[row]),
                    report.dimensions[column],
                    true_value,
                    predicted_value,
                )
            )
    if not outliers:
        return None
    return Section("worst", "Worst-placed anchors", outliers, [outlier.image for outlier in outliers])


def build_novel_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section that lists the placed images with the highest novelty."""
    if not evidence.placed:
        return None
    has_no_radius = np.isnan(evidence.radius)
    # Novelty saturates at 1, so the radius breaks ties between images that are more novel than every anchor.
    order = np.lexsort((-np.where(has_no_radius, np.inf, evidence.radius), -evidence.novelty))
    novel_images = [
        NovelImage(
            evidence.placed[row],
            float(evidence.novelty[row]),
            None if has_no_radius[row] else float(evidence.radius[row]),
        )
        for row in order[:MAX_CARDS]
    ]
    view = NovelImagesView(novel_images, len(evidence.placed), int(has_no_radius.sum()))
    return Section("novel", "Most novel images", view, [entry.image for entry in novel_images])


def build_features_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section with the extractors' visualizations of one anchor."""
    drawings = evidence.drawings
    return Section("features", "Features", drawings, [drawings.image]) if drawings else None


def build_copies_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section that lists the anchors that are copies of one picture."""
    return Section("copies", "Copies", report.copy_groups[:MAX_COPY_GROUPS]) if report.copy_groups else None


def describe_grouped_anchors(report: Report) -> str:
    """Return a noun phrase for the anchors that were held out together without the user's groups, or ""."""
    # An older model does not record which of them are true copies.
    copy_count, similar_count = (
        (0, report.copies) if report.copy_groups is None else (report.copies, report.similar_anchors)
    )
    counts = {"copies of the same picture": copy_count, "images with very similar features": similar_count}
    return " and ".join(
        f"{phrase} ({count:,} image{'' if count == 1 else 's'})" for phrase, count in counts.items() if count
    )


def build_failed_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section that lists the images that have no placement, with the causes."""
    return Section("failed", "Failed images", report.failed[:MAX_FAILED_IMAGES]) if report.failed else None
