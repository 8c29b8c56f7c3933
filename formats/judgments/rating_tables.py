"""Parsers for the layouts of a ratings table: a list of pairs, or a matrix.

A list has two images and a value in each row. A matrix is a square or one triangle of it, with its names in the header,
in the first column or in a names file.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...core.arrays import Indices, Matrix, Vector
from ...core.errors import InputError, build_line_error
from ...core.schemas.imports import RatingOptions
from ..image_names import NameIndex
from ..tables.cells import (
    Row,
    check_table_size,
    has_image_extension,
    is_index_sequence,
    is_numeric_cell,
    normalize_heading,
    parse_integer_cell,
    quote_cell,
)
from ..tables.table import Table, read_numbers, read_table
from ..tables.text import NAME_HEADINGS, is_comment
from .columns import (
    AUTHOR_ROLES,
    Authors,
    ColumnRole,
    apply_column_mapping,
    infer_roles,
    list_option_headings,
    list_unassigned_columns,
    make_header_error,
    read_authors,
)
from .references import NULL_VALUES, ImageEncoder, tokenize_columns

_SIMILARITY_HEADINGS, _DISTANCE_HEADINGS = ("similarity", "sim"), ("distance", "dissimilarity", "dist")
_VALUE_HEADINGS = (*_SIMILARITY_HEADINGS, *_DISTANCE_HEADINGS, "rating", "value", "score", "response")
RATING_ROLES = {
    "pair": ColumnRole(
        "(?:image|img|item|stim|stimulus|var)[12]|image[ab]|left|right|first|second|from|to|[abij]|pair",
        is_multicolumn=True,
        has_images=True,
    ),
    "value": ColumnRole("|".join(_VALUE_HEADINGS), is_multicolumn=True),
    **AUTHOR_ROLES,
}

_MANGLED_NAME_PATTERN = re.compile(r"^[XVx]|[._]")
_NUMBERED_HEADING_PREFIX = re.compile(r"^(?:V|X|Var)(?=\d+$)")


@dataclass(frozen=True)
class RatingCells:
    """The p non-empty cells of a ratings table, including those that rate an image against itself.

    `rows` (p,) indexes the table's rows, `pairs` (p, 2) holds image codes, and `values` is (p,).
    """

    table: Table
    rows: Indices
    pairs: Matrix
    values: Vector
    authors: Authors


@dataclass(frozen=True)
class LabelledMatrix:
    """The rows of a matrix, separated from the image names in its header and first column."""

    column_labels: list[tuple[int, str]]
    """The line number and name of each column. Empty if there is no header."""
    row_labels: list[tuple[int, str]]
    """The line number and name of each row. Empty if the rows are not labelled."""
    body: list[Row]
    """The rows without their names."""


def is_pair_list(rows: list[Row], images: NameIndex) -> bool:
    """Return True if `rows`, the first rows of a file, belong to a list of pairs rather than a matrix."""
    for row in rows:
        heading_count = sum(any(role.match(cell) for role in RATING_ROLES.values()) for cell in row.cells)
        if heading_count > 1 and not any(map(images.find, row.cells)):
            return True
        if sum(not is_numeric_cell(cell) and bool(images.find(cell)) for cell in row.cells[:9]) > 3:
            return False
    later_rows = rows[len(rows) // 2 :]
    has_two_names = [
        sum(not is_numeric_cell(cell) and cell.casefold() not in NULL_VALUES for cell in row.cells) > 1
        for row in later_rows
    ]
    has_two_indices = [
        row.extent <= 3 <= len(row.cells) and None not in map(parse_integer_cell, row.cells[:2])
        for row in later_rows
    ]
    return 2 * sum(has_two_names) > len(later_rows) or (len(rows) > 3 and all(has_two_indices))


def read_pair_list(
    file: str, data: bytes, encoder: ImageEncoder, is_similarity: bool, options: RatingOptions
) -> RatingCells:
    """Parse a table that has two images and one or more ratings in each row."""
    headings = [*_VALUE_HEADINGS, "image1", "left", "trial_type", "HITId", *list_option_headings(options)]
    table = read_table(file, data, headings, is_name=encoder.images.find)
    table, explicit_columns = apply_column_mapping(table, RATING_ROLES, options)
    columns = infer_roles(table, RATING_ROLES, explicit_columns)
    unassigned = list_unassigned_columns(table, columns)
    if "pair" not in columns and len(unassigned) == 2 + ("value" not in columns):
        columns["pair"], unassigned = unassigned[:2], unassigned[2:]
    if "value" not in columns and len(unassigned) == 1:
        columns["value"] = unassigned
    if not {"pair", "value"} <= columns.keys():
        hint = "Give --column pair=HEADING,HEADING and --column value=HEADING."
        raise make_header_error(
            table, f"the headings do not say which columns hold the pair and its rating. {hint}"
        )
    heading = normalize_heading(table.header[columns["value"][0]]) if table.header else ""
    if heading in (_DISTANCE_HEADINGS if is_similarity else _SIMILARITY_HEADINGS):
        kind = "distances" if is_similarity else "similarities"
        raise make_header_error(
            table, f"{table.describe_column(columns['value'][0])} holds {kind}. Give the file as --{kind}."
        )

    tokens = tokenize_columns(table, columns["pair"], encoder.images)
    encoder.infer_first_index(file, tokens.vocabulary)
    images = encoder.encode_tokens(tokens)
    image_counts = (images >= 0).sum(axis=1)
    for row in np.flatnonzero(image_counts != 2)[:1]:
        hint = "Fill in the row, or leave it out with --where COLUMN=VALUE."
        raise table.make_row_error(row, f"a rating needs 2 images, and this has {image_counts[row]}. {hint}")
    values = read_numbers(table, columns["value"], allow_missing=True)
    rows, value_columns = np.nonzero(~np.isnan(values))
    pairs = images[images >= 0].reshape(-1, 2)
    return RatingCells(table, rows, pairs[rows], values[rows, value_columns], read_authors(table, columns))


def split_matrix_labels(file: str, rows: Iterator[Row], encoder: ImageEncoder) -> LabelledMatrix:
    """Split the `rows` of a matrix into its column labels, its row labels and its values."""
    body = _move_names_first(_drop_titles(file, rows, encoder), encoder)
    header = body.pop(0) if _has_header(body, encoder) else None
    if not body:
        raise InputError(f"{file}: the file holds no ratings.")
    headings = header.cells[: header.extent] if header else []
    first_cells = [row.cells[0] for row in body]
    width = max(row.extent for row in body)
    has_row_labels = 2 * sum(map(_is_text, first_cells)) > len(first_cells) or not (
        header or encoder.names_file
    )
    has_corner_cell = bool(headings) and not _is_name(
        _restore_headings(headings[:1], first_cells, encoder)[0], encoder
    )
    has_row_labels |= has_corner_cell or (
        bool(headings) and width == len(headings) + 1 and len(set(first_cells)) == len(first_cells)
    )
    labels = first_cells if has_row_labels else []
    headings = _restore_headings(headings[has_corner_cell:], labels, encoder)
    return LabelledMatrix(
        [(header.line, heading) for heading in headings] if header else [],
        [(row.line, label) for row, label in zip(body, labels, strict=False)],
        [Row(row.line, row.cells[has_row_labels:]) for row in body],
    )


def _drop_titles(file: str, rows: Iterator[Row], encoder: ImageEncoder) -> list[Row]:
    """Drop titles, comments and blank leading columns."""
    kept_rows: list[Row] = []
    for row in rows:
        if not is_comment(row) and (kept_rows or not _is_title(row, encoder)):
            kept_rows.append(row)
            check_table_size(file, row_count=len(kept_rows), column_count=len(row.cells))
    if all(len(row.cells) == 1 for row in kept_rows):
        # The rows of a triangle differ in length, which hides that spaces separate them.
        kept_rows = [Row(row.line, row.cells[0].split()) for row in kept_rows]
    margin = min(
        (next(index for index, cell in enumerate(row.cells) if cell) for row in kept_rows), default=0
    )
    return [Row(row.line, row.cells[margin:]) for row in kept_rows] if margin else kept_rows


def _move_names_first(rows: list[Row], encoder: ImageEncoder) -> list[Row]:
    """Move the column of names to the front. A data frame may have it last, or after its row numbers."""
    header_cells, keys = rows[0].cells if rows else [], set(map(normalize_heading, NAME_HEADINGS))
    headed_columns = (
        index
        for index, cell in enumerate(header_cells)
        if normalize_heading(cell) in keys and not encoder.images.find(cell)
    )
    names_column = next(headed_columns, 0)
    if not names_column or any(len(row.cells) <= names_column for row in rows):
        return rows
    has_row_numbers = (
        names_column == 1 and not header_cells[0] and is_index_sequence([row.cells[0] for row in rows[1:]])
    )
    return [
        Row(line, [cells[names_column], *cells[has_row_numbers:names_column], *cells[names_column + 1 :]])
        for line, cells in rows
    ]


def _is_title(row: Row, encoder: ImageEncoder) -> bool:
    cells = [cell for cell in row.cells if cell]
    tokens = _restore_headings(cells[0].split()[:1] + cells[:3], [], encoder)
    has_image_name = any(
        has_image_extension(token) or (_is_text(token) and encoder.images.find(token)) for token in tokens
    )
    return len(cells) <= 2 and _is_text(tokens[0]) and not has_image_name


def _has_header(rows: list[Row], encoder: ImageEncoder) -> bool:
    cells = [cell for cell in rows[0].cells[1:] if cell] if rows else []
    if not cells or 2 * sum(map(_is_text, cells)) > len(cells):
        return bool(cells)
    if encoder.names_file and len(rows) > len(encoder.names_file):
        return is_index_sequence(cells) or is_index_sequence([rows[0].cells[0], *cells])
    return not encoder.names_file and len(set(cells)) == len(cells) and all(map(encoder.images.find, cells))


def _is_text(cell: str) -> bool:
    return not is_numeric_cell(cell) and cell.casefold() not in NULL_VALUES


def _is_name(cell: str, encoder: ImageEncoder) -> bool:
    return has_image_extension(cell) or bool(
        encoder.images.find(cell) or (encoder.names_file and cell.isdigit())
    )


def _restore_headings(headings: list[str], labels: list[str], encoder: ImageEncoder) -> list[str]:
    """Return `headings` with the name mangling of R and MATLAB undone.

    R reads the heading "01 a.jpg" as "X01.a.jpg", and heads the columns of a bare matrix "V1", "V2". MATLAB reads it as
    "x01A_jpg".
    """
    known_labels = set(labels)
    mangled_headings = {
        cell
        for cell in headings
        if _MANGLED_NAME_PATTERN.search(cell) and cell not in known_labels and not encoder.images.find(cell)
    }
    originals = _index_by_mangled_name(labels if mangled_headings else [])
    if mangled_headings - originals.keys():
        stems = [name.rpartition(".")[0] for name in encoder.images]
        numbers = {
            cell: _NUMBERED_HEADING_PREFIX.sub("", cell) for cell in mangled_headings if encoder.names_file
        }
        originals = numbers | _index_by_mangled_name([*encoder.images, *stems]) | originals
    return [originals.get(cell, cell) if cell in mangled_headings else cell for cell in headings]


def _index_by_mangled_name(names: Iterable[str]) -> dict[str, str]:
    """Return `names` by their mangled forms in R and MATLAB, omitting the forms that several names share."""
    pairs = [(mangle(name), name) for name in names for mangle in (_mangle_r_name, _mangle_matlab_name)]
    counts = Counter(mangled for mangled, _ in set(pairs))
    return {mangled: name for mangled, name in pairs if counts[mangled] == 1}


def _mangle_r_name(name: str) -> str:
    return re.sub(r"[^\w.]", ".", re.sub(r"^(?![^\W\d_]|\.(?!\d))", "X", name))


def _mangle_matlab_name(name: str) -> str:
    joined = re.sub(r"\s+([a-z]?)", lambda space: space[1].upper(), name)
    return re.sub(r"^(?![A-Za-z])", "x", re.sub(r"\W", "_", joined, flags=re.ASCII))


def read_rating_matrix(empty_table: Table, rows: Iterator[Row], encoder: ImageEncoder) -> RatingCells:
    """Parse `rows` as a square or triangular matrix. `empty_table` supplies the file name, kind and separator."""
    file = empty_table.file
    matrix = split_matrix_labels(file, rows, encoder)
    extents = np.array([row.extent for row in matrix.body])
    width = int(extents.max())
    for row in np.flatnonzero(extents > len(matrix.column_labels))[:1] if matrix.column_labels else ():
        cause = f"the row has {extents[row]} values, but the header has {len(matrix.column_labels)} names."
        raise build_line_error(file, matrix.body[row].line, cause)
    check_table_size(file, row_count=len(extents), column_count=width)
    padded = ((row.cells + [""] * width)[:width] for row in matrix.body)
    table = replace(
        empty_table,
        header=[name for _, name in matrix.column_labels] or None,
        columns=list(map(list, zip(*padded, strict=True))),
        lines=[row.line for row in matrix.body],
    )

    encoder.infer_first_index(file, [name for _, name in matrix.column_labels + matrix.row_labels])
    column_images, row_images = (
        _encode_labels(file, matrix.column_labels, encoder),
        _encode_labels(file, matrix.row_labels, encoder),
    )
    grid = read_numbers(table, range(width), allow_missing=True)
    cells = np.argwhere(~np.isnan(grid))
    if column_images and row_images and column_images != row_images:
        square_indices = cells
        pairs = np.column_stack([np.take(row_images, cells[:, 0]), np.take(column_images, cells[:, 1])])
    else:
        images = column_images or row_images or encoder.encode_names_file()
        square_indices = _locate_in_square(table, extents, cells, len(images))
        pairs = np.take(images, square_indices)
    values = grid[cells[:, 0], cells[:, 1]]
    is_kept = ~_find_zero_padding(square_indices, values)
    return RatingCells(table, cells[is_kept, 0], pairs[is_kept], values[is_kept], read_authors(table, {}))


def _encode_labels(file: str, labels: list[tuple[int, str]], encoder: ImageEncoder) -> list[int]:
    """Return the image code of each label. Raise InputError for an unknown or repeated name."""
    images: dict[int, None] = {}
    for line, name in labels:
        try:
            image = encoder.encode_token(name)
        except InputError as error:
            raise build_line_error(file, line, str(error)) from error
        if image < 0 or image in images:
            problem = "is repeated" if image >= 0 else "is not the name of an image"
            raise build_line_error(
                file, line, f"{quote_cell(name)} {problem}. Give each image one row and one column."
            )
        images[image] = None
    return list(images)


def _locate_in_square(table: Table, extents: Indices, cells: Matrix, image_count: int) -> Matrix:
    """Return the (row, column) of each of `cells` in the full square. A triangle may omit its empty row or indent."""
    row_count, width = len(extents), int(extents.max())
    row, column = cells.T
    row_indices = np.arange(row_count)
    if (
        image_count > 2
        and row_count in (image_count - 1, image_count)
        and width in (row_count, image_count - 1)
        and np.array_equal(extents, width - row_indices)
    ):
        return np.column_stack([row, column + row + image_count - width])
    if row_count == image_count and width <= image_count:
        return cells
    if row_count == image_count - 1 and width < image_count and np.all(column <= row):
        return np.column_stack([row + 1, column])
    if (
        row_count == image_count - 1
        and width in (row_count, image_count)
        and np.all(column + image_count - width > row)
    ):
        return np.column_stack([row, column + image_count - width])
    if min(row_count, width) == 1 and row_count * width == image_count * (image_count - 1) // 2:
        # A condensed distance vector, as returned by `pdist` in SciPy and MATLAB and by `dist` in R.
        return np.column_stack(np.triu_indices(image_count, 1))[row + column]
    shape = f"{row_count:,} rows of up to {width:,} values"
    raise table.make_row_error(0, f"{shape} are neither a square nor a triangle for {image_count:,} names.")


def _find_zero_padding(square_indices: Matrix, values: Vector) -> Indices:
    """Return a mask of the cells of an all-zero triangle, which only pads the other triangle to a square."""
    upper, lower = square_indices[:, 0] < square_indices[:, 1], square_indices[:, 0] > square_indices[:, 1]
    for triangle, opposite in ((upper, lower), (lower, upper)):
        if values[opposite].any() and not values[triangle].any():
            return triangle
    return np.zeros(len(values), bool)
