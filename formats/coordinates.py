"""Parsers for tables and arrays with one vector per image: coordinates or user-supplied features."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from ..core import limits
from ..core.arrays import Matrix, Tensor
from ..core.errors import InputError, LimitError, build_line_error
from .exports import ORIGINS, parse_dimension_heading
from .image_names import NameIndex, NamesFile, RawNamesFile
from .image_tables import (
    check_name_count,
    find_name_column,
    list_data_columns,
    read_image_table,
    resolve_row_names,
)
from .tables.arrays import NUMERIC_DTYPE_KINDS, ArrayTable, arrange_variables, read_variables
from .tables.cells import check_table_size, has_image_extension, is_numeric_cell, quote_cell, unescape_formula
from .tables.table import MAX_CELL_MAGNITUDE, MISSING_CELL_VALUES, Table, read_numbers

_NUMERIC_CELL_PATTERN = re.compile(r"\W*(?:\d|inf(?:inity)?$)|#", re.IGNORECASE)


class VectorKind(NamedTuple):
    """The noun that messages use for a table's numbers, and the maximum number of dimensions."""

    noun: str
    max_dimensions: int

    def check_dimension_count(self, file: str, dimension_count: int) -> None:
        """Raise LimitError if `dimension_count` exceeds `max_dimensions`."""
        if dimension_count > self.max_dimensions:
            raise LimitError(
                f"{file}: {dimension_count:,} dimensions are past the limit of {self.max_dimensions:,}."
            )


_COORDINATES = VectorKind("coordinates", limits.MAX_DIMENSIONS)


_FEATURES = VectorKind("features", limits.MAX_FEATURES)


@dataclass(frozen=True)
class Coordinates:
    """One vector per image. `values` is float64 (n_images, n_dimensions), and `lines` has each image's line number."""

    names: list[str]
    dimensions: list[str]
    values: Matrix
    lines: list[int]
    ignored: list[str] = field(default_factory=list)
    """The labels of the ignored text columns, such as a category or remarks."""

    def list_warnings(self, file: str) -> list[str]:
        """Return one warning for each ignored column of `file`."""
        return [f"{file}: {column} holds no numbers, and is left out." for column in self.ignored]

    def reorder_dimensions(self, dimensions: list[str]) -> Self | None:
        """Return the coordinates with columns in the order of `dimensions`, or None if the names differ beyond case."""
        if self.dimensions == dimensions:
            return self
        actual, expected = ([name.casefold() for name in names] for names in (self.dimensions, dimensions))
        if sorted(actual) != sorted(set(expected)):
            return None
        indices = {name: index for index, name in enumerate(actual)}
        return replace(
            self, dimensions=dimensions, values=self.values[:, [indices[name] for name in expected]]
        )


def read_coordinates(
    file: str,
    data: bytes,
    images: NameIndex,
    names_file: RawNamesFile | None = None,
    kind: VectorKind = _COORDINATES,
) -> Coordinates:
    """Read a table or array with one row per image: its name, and a number for each dimension."""
    if variables := read_variables(file, data):
        arrays = (names_file is None and _stack_named_vectors(variables, images)) or arrange_variables(
            file, variables
        )
        if arrays.matrix is not None and arrays.matrix.dtype.kind in NUMERIC_DTYPE_KINDS:
            return _convert_matrix(file, arrays, arrays.matrix, images, names_file, kind)
    table = read_image_table(file, data, images, names_file, check_sample=partial(_check_width, kind))
    table = _drop_export_columns(table)
    names_column = find_name_column(table)
    columns = list_data_columns(table, names_column)
    text_columns = [column for column in columns if _is_text_column(table.columns[column])]
    columns = sorted(set(columns) - set(text_columns))
    dimensions = _parse_dimension_names(table, columns, kind)
    names = resolve_row_names(table, names_column, images, kind.noun)
    values = read_numbers(table, columns)
    return Coordinates(
        names, dimensions, values, table.lines, [table.describe_column(column) for column in text_columns]
    )


def read_vectors(file: str, data: bytes, images: NameIndex, names_file: RawNamesFile | None) -> Coordinates:
    """Read user-supplied feature vectors, in any format that `read_coordinates` accepts."""
    return read_coordinates(file, data, images, names_file, _FEATURES)


def make_dimension_names(count: int) -> list[str]:
    """Return the default names of `count` dimensions: "d1", "d2" and so on."""
    return [f"d{number}" for number in range(1, count + 1)]


def _check_width(kind: VectorKind, sample: Table) -> None:
    """Check the dimension count on the first rows in `sample`, so that too wide a table is not read to its end."""
    if len(sample.columns) <= kind.max_dimensions:
        return
    sample, names_column = _drop_export_columns(sample), None
    with suppress(InputError):  # A names file may replace the column.
        names_column = find_name_column(sample)
    numeric_columns = (
        column
        for column in list_data_columns(sample, names_column)
        if is_numeric_cell(sample.columns[column][-1])
    )
    kind.check_dimension_count(sample.file, sum(1 for _ in numeric_columns))


def _stack_named_vectors(variables: dict[str, Tensor], images: NameIndex) -> ArrayTable | None:
    """Stack the arrays of an archive that has one vector under each image name. Return None for other archives."""
    vectors = [
        np.atleast_1d(array.squeeze())
        for array in variables.values()
        if array.dtype.kind in NUMERIC_DTYPE_KINDS
    ]
    if len(vectors) < len(variables) or {vector.shape for vector in vectors} != {(vectors[0].size,)}:
        return None
    has_image_names = vectors[0].size and any(
        has_image_extension(name) or images.find(name) for name in variables
    )
    return ArrayTable(np.stack(vectors), names=list(variables)) if has_image_names else None


def _convert_matrix(
    file: str,
    arrays: ArrayTable,
    matrix: Matrix,
    images: NameIndex,
    names_file: RawNamesFile | None,
    kind: VectorKind,
) -> Coordinates:
    """Build coordinates directly from `matrix`. Converting it to text would take ten times the memory."""
    check_table_size(file, row_count=len(matrix), column_count=matrix.shape[1])
    kind.check_dimension_count(file, matrix.shape[1])
    names = NamesFile(*names_file, images).resolve_all_names() if names_file else arrays.names
    if names is None:
        raise InputError(f"{file}: the array does not name its images. List them in order with --names FILE.")
    check_name_count(file, matrix.shape, names, names_file)
    table = Table(file, "array", "", arrays.headings, 1, [names], list(range(1, len(names) + 1)))
    if arrays.headings and (not all(arrays.headings) or len(set(arrays.headings)) < len(arrays.headings)):
        raise InputError(f"{file}: a dimension's name is blank or repeated. Give each its own name.")
    values = matrix.astype(np.float64)
    for row, column in np.argwhere(~(np.abs(values) <= MAX_CELL_MAGNITUDE))[:1]:
        cause = (
            f"{table.describe_column(column)} holds {values[row, column]}. "
            f"Numbers must lie within ±{MAX_CELL_MAGNITUDE:g}."
        )
        raise table.make_row_error(row, cause)
    dimensions = arrays.headings or make_dimension_names(matrix.shape[1])
    return Coordinates(resolve_row_names(table, 0, images, kind.noun), dimensions, values, table.lines)


def _drop_export_columns(table: Table) -> Table:
    """Reduce a Kinspace export to its image names and coordinates. Return any other table unchanged.

    Only an export has "anchor" or "placed" in every row, so a user's `origin` or `radius` column is kept.
    """
    origin_columns = [
        column
        for column in table.find_columns("origin")
        if all(cell.lower() in ORIGINS for cell in table.columns[column])
    ]
    if not origin_columns or not table.header:
        return table
    dropped_columns = {
        origin_columns[0],
        *(column for column in table.find_columns("radius", "novelty") if column > origin_columns[0]),
    }
    kept_columns = [column for column in range(len(table.columns)) if column not in dropped_columns]
    header = [table.header[column] for column in kept_columns]
    columns = [table.columns[column] for column in kept_columns]
    if table.kind in ("text", "workbook"):
        header = list(map(unescape_formula, header))
    if table.kind == "text":
        columns = [
            list(map(unescape_formula, cells)) if "'" in "".join(cells) else cells for cells in columns
        ]
    return replace(table, header=list(map(parse_dimension_heading, header)), columns=columns)


def _is_text_column(cells: Sequence[str]) -> bool:
    """Return True if `cells` cannot be a dimension. One number, "2.5 cm" or "#DIV/0!" makes it an invalid dimension."""
    values = (cell for cell in cells if cell.casefold() not in MISSING_CELL_VALUES)
    text_flags = (has_image_extension(cell) or not _NUMERIC_CELL_PATTERN.match(cell) for cell in values)
    return next(text_flags, False) and all(text_flags)


def _parse_dimension_names(table: Table, columns: list[int], kind: VectorKind) -> list[str]:
    if not columns:
        cause = f"the table has no {kind.noun}. Put a column of numbers beside the names for each dimension."
        raise build_line_error(table.file, table.header_line, cause)
    kind.check_dimension_count(table.file, len(columns))
    if table.header is None:
        return make_dimension_names(len(columns))
    for column in columns:
        if not table.header[column]:
            row, cell = next((row, cell) for row, cell in enumerate(table.columns[column]) if cell)
            raise table.make_row_error(
                row, f"{quote_cell(cell)} is in a column with no heading. Name it, or delete it."
            )
    # A heading that wraps in its spreadsheet cell holds a line break.
    dimensions = [" ".join(table.header[column].split()) for column in columns]
    name, count = Counter(dimensions).most_common(1)[0]
    if count > 1:
        cause = f"{count} dimensions are called {quote_cell(name)}. Give each its own name."
        raise build_line_error(table.file, table.header_line, cause)
    return dimensions
