"""Writers for exports: placements, held-out predictions, distance matrices, tags and study answers."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from ..core import limits
from ..core.arrays import Matrix, Vector
from ..core.distances import compute_distance_matrix, get_measure
from ..core.errors import InputError, LimitError
from ..core.schemas.images import TAG_THRESHOLD, TagFormat
from ..core.schemas.models import ExportFormat
from .tables.arrays import write_matlab
from .tables.cells import unescape_formula
from .tables.writers import ColumnBatch, write_table

ORIGINS = ("anchor", "placed")

_DIMENSION_SUFFIX = "_dimension"
# A name that already ends in the suffix gets one more, so that no two dimensions share a heading.
_RESERVED_HEADING_PATTERN = re.compile(
    f"(?:image|origin|radius|novelty)(?:{_DIMENSION_SUFFIX})*", re.IGNORECASE
)

_BLOCK_CELL_COUNT = 2**19
# Parquet keeps a record in memory for each column of each block, so it gets fewer, larger blocks.
_PARQUET_BLOCK_CELL_COUNT = 2**23


@dataclass(frozen=True)
class PlacementPage:
    """A batch of n exported rows. `coordinates` is (n, d); `radius` (NaN if missing) and `novelty` are (n,)."""

    images: list[str]
    coordinates: Matrix
    origins: list[str]
    radius: Vector
    novelty: Vector


class TagRow(NamedTuple):
    """One image in a tag export: whether it was labelled, and the probability of each tag."""

    image: str
    labelled: bool
    probabilities: Sequence[float]


def write_placements(
    target: BinaryIO, format: ExportFormat, dimensions: list[str], pages: Iterable[PlacementPage]
) -> None:
    """Write the placements in `pages` to `target`, which stays open. Table formats keep one page in memory."""
    if format == "npz" or format == "mat":
        write_arrays(target, format, _concatenate_pages(dimensions, pages))
    else:
        dimension_columns = [
            (name + _DIMENSION_SUFFIX if _RESERVED_HEADING_PATTERN.fullmatch(name) else name, float)
            for name in dimensions
        ]
        columns = [("image", str), *dimension_columns, ("origin", str), ("radius", float), ("novelty", float)]
        write_table(target, format, columns, map(_convert_page_to_columns, pages))


def _convert_page_to_columns(page: PlacementPage) -> ColumnBatch:
    return [
        page.images,
        *page.coordinates.T.tolist(),
        page.origins,
        page.radius.tolist(),
        page.novelty.tolist(),
    ]


def _concatenate_pages(dimensions: list[str], pages: Iterable[PlacementPage]) -> dict[str, Any]:
    empty_page = PlacementPage([], np.empty((0, len(dimensions))), [], np.empty(0), np.empty(0))
    all_pages = [empty_page, *pages]
    return {
        "image": np.array([image for page in all_pages for image in page.images], dtype=str),
        "dimensions": np.array(dimensions, dtype=str),
        "coordinates": np.concatenate([page.coordinates for page in all_pages]),
        "origin": np.array([origin for page in all_pages for origin in page.origins], dtype=str),
        "radius": np.concatenate([page.radius for page in all_pages]),
        "novelty": np.concatenate([page.novelty for page in all_pages]),
    }


def write_held_out(
    target: BinaryIO,
    format: ExportFormat,
    dimensions: list[str],
    images: list[str],
    y_true: Matrix,
    y_pred: Matrix,
) -> None:
    """Write each anchor's given and held-out predicted coordinates, and the Euclidean distance between them.

    `y_true` and `y_pred` are (n_images, n_dimensions). The prediction and error are NaN for an anchor that has no
    prediction.
    """
    error = np.linalg.norm(y_pred - y_true, axis=1)
    matrices = {"given": y_true, "predicted": y_pred}
    if format == "npz" or format == "mat":
        labels = {"image": np.array(images, dtype=str), "dimensions": np.array(dimensions, dtype=str)}
        write_arrays(target, format, {**labels, **matrices, "error": error})
    else:
        values_by_heading = {
            f"{name}_{suffix}": matrix[:, index]
            for index, name in enumerate(dimensions)
            for suffix, matrix in matrices.items()
        }
        values_by_heading["error"] = error
        columns = [("image", str), *((heading, float) for heading in values_by_heading)]
        write_table(
            target, format, columns, [[images, *(column.tolist() for column in values_by_heading.values())]]
        )


def write_arrays(target: BinaryIO, format: Literal["npz", "mat"], arrays: Mapping[str, Any]) -> None:
    """Write named `arrays` to `target` as a NumPy archive or a MATLAB file."""
    if format == "npz":
        np.savez(target, **arrays)
    else:
        write_matlab(target, arrays)


def parse_dimension_heading(heading: str) -> str:
    """Return the name of the dimension that an export writes under `heading`."""
    return (
        heading.removesuffix(_DIMENSION_SUFFIX) if _RESERVED_HEADING_PATTERN.fullmatch(heading) else heading
    )


def check_distance_matrix_size(image_count: int, format: ExportFormat) -> None:
    """Raise LimitError if a distance matrix of `image_count` images is too large for `format`."""
    if image_count > (limit := limits.MAX_MATRIX_IMAGES[format]):
        raise LimitError(
            f"a matrix of distances in .{format} holds at most {limit:,} images. "
            "Choose fewer, with --images or --names."
        )


def write_distances(
    target: BinaryIO, format: ExportFormat, pages: Iterable[PlacementPage], by_dot_product: bool
) -> None:
    """Write the square matrix of distances between the images in `pages`, in a form that `import distances` reads.

    Only one block of rows is in memory at a time, except for MATLAB files.
    """
    images, coordinate_batches = [], []
    for page in pages:
        images += page.images
        coordinate_batches.append(page.coordinates)
        check_distance_matrix_size(len(images), format)
    if not images:
        raise InputError("no image is placed, so there are no distances.")
    cell_count = _PARQUET_BLOCK_CELL_COUNT if format == "parquet" else _BLOCK_CELL_COUNT
    blocks = _iter_distance_blocks(
        np.concatenate(coordinate_batches), by_dot_product, cell_count // len(images)
    )
    if format == "npz" or format == "mat":
        with TemporaryFile() as file:
            file.writelines(block.tobytes() for _, block in blocks)
            file.flush()
            matrix = np.memmap(file, float, "r", shape=(len(images), len(images)))
            write_arrays(target, format, {"image": np.array(images, dtype=str), "distances": matrix})
    else:
        columns = [("" if "image" in images else "image", str), *((name, float) for name in images)]
        rows = (
            [images[row_slice], *(block.T if format == "parquet" else block.T.tolist())]
            for row_slice, block in blocks
        )
        write_table(target, format, columns, rows)


def _iter_distance_blocks(
    positions: Matrix, by_dot_product: bool, block_row_count: int
) -> Iterator[tuple[slice, Matrix]]:
    """Yield row slices with their distances. As in a search, dot products are negated so that lower is more similar."""
    for start in range(0, len(positions), block_row_count):
        rows = slice(start, start + block_row_count)
        yield rows, compute_distance_matrix(positions[rows], positions, get_measure(by_dot_product))


def write_tags(target: BinaryIO, format: TagFormat, tags: list[str], pages: Iterable[list[TagRow]]) -> None:
    """Write each image's tags, origin and tag probabilities to `target`, keeping one page in memory at a time."""
    columns = [("image", str), ("tags", str), ("origin", str), *((f"p({tag})", float) for tag in tags)]
    rows = (([*_format_text_cells(tags, row), *row.probabilities] for row in page) for page in pages if page)
    write_table(target, format, columns, (list(zip(*page, strict=True)) for page in rows))


def _format_text_cells(tags: list[str], row: TagRow) -> list[str]:
    assigned_tags = (
        tag for tag, probability in zip(tags, row.probabilities, strict=True) if probability > TAG_THRESHOLD
    )
    return [row.image, "; ".join(assigned_tags), "labelled" if row.labelled else "predicted"]


def convert_answers_to_xlsx(answers: bytes) -> bytes:
    """Convert a study's answers from CSV, whose last column is the response time, to an xlsx workbook."""
    header, *rows = csv.reader(io.StringIO(answers.decode(), newline=""))
    cells = ([*map(unescape_formula, row[:-1]), float(row[-1])] for row in rows)
    columns = [*((heading, str) for heading in header[:-1]), (header[-1], float)]
    write_table(target := io.BytesIO(), "xlsx", columns, [list(zip(*cells, strict=True))])
    return target.getvalue()
