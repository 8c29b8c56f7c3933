"""The entry point for reading tables: from a file's bytes to columns of text, with each row's line number.

`read_numbers` converts columns to numbers, written with either decimal points or decimal commas.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

import numpy as np

from ...core.arrays import Matrix, Vector
from ...core.errors import InputError, build_line_error
from .arrays import NUMERIC_DTYPE_KINDS, arrange_variables, read_variables
from .binary import PARQUET_SIGNATURE, WORKBOOK_SIGNATURES, read_parquet, read_workbook
from .cells import (
    MAX_BUFFERED_CELLS,
    FloatColumn,
    PackedColumn,
    Row,
    check_table_size,
    has_image_extension,
    is_index_sequence,
    iter_sample_rows,
    join_cells,
    normalize_heading,
    quote_cell,
)
from .text import (
    JSON_START_PATTERN,
    compute_modal_extent,
    find_header,
    is_comment,
    read_delimited,
    read_json_records,
)

TableKind = Literal["text", "workbook", "parquet", "json", "array"]

# Narrower tables are mostly names, which are looked up row by row.
_MIN_PACKED_COLUMNS = 16
# The names that pandas and readr give to a column that had no heading.
_UNNAMED_HEADING_PATTERN = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.\d+")
# MTurk ends its header with these, and writes no cells below them.
_MTURK_REVIEW_HEADINGS = ["Approve", "Reject"]

MAX_CELL_MAGNITUDE = 1e100
"""The largest absolute value of a number in a table. Squares and sums of such values stay finite."""

MISSING_CELL_VALUES = {"", "na", "n/a", "#n/a", "nan"}
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Table:
    """One or more rows of stripped text cells, stored by column. Nothing is converted: "007" and "NA" are kept."""

    file: str
    kind: TableKind
    separator: str
    """Empty unless the file is text."""
    header: list[str] | None
    """A heading for each column, empty for an unnamed one such as a data frame's index."""
    header_line: int
    """The header's line number, or the first row's if there is no header."""
    columns: Sequence[Sequence[str]]
    lines: list[int]
    """Each row's line in the file, or its row in a spreadsheet. Parquet counts the header as line 1."""
    names: list[str] | None = None
    """The image names in order, if they were supplied separately from the cells."""

    def find_columns(self, *headings: str) -> list[int]:
        """Return the indices of the columns with `headings`, in that order, ignoring case, spaces and "_.-"."""
        keys = [normalize_heading(heading) for heading in self.header or []]
        return [
            column
            for expected in headings
            for column, key in enumerate(keys)
            if key == normalize_heading(expected)
        ]

    def describe_column(self, column: int) -> str:
        """Return the description of `column` for a message: its quoted heading, or its one-based number."""
        heading = self.header[column] if self.header else ""
        return f"column {quote_cell(heading) if heading else column + 1}"

    def make_row_error(self, row: int, cause: str) -> InputError:
        """Return an InputError that reports `cause` at the line of the zero-based `row`."""
        if self.kind in ("json", "array"):
            return InputError(f"{self.file}, row {self.lines[row]}: {cause}")
        return build_line_error(self.file, self.lines[row], cause)


def read_table(
    file: str,
    data: bytes,
    headings: Iterable[str] = (),
    *,
    short_rows: bool = False,
    is_name: Callable[[str], object] | None = None,
    check_sample: Callable[[Table], None] | None = None,
) -> Table:
    """Read delimited text, a workbook, Parquet, JSON or arrays, detecting the format from `data`.

    `file` is the name for messages. `headings` are the headings that the caller recognises, which help to distinguish
    the header from a title. With `short_rows`, missing cells at the end of a row are blank instead of an error.
    `is_name` recognises image names, which without an extension would make a first row look like a header.
    `check_sample` receives the first rows of a sheet or of text, and may raise before the rest is read.
    """
    heading_keys = {normalize_heading(heading) for heading in headings}
    if isinstance(source := _open_table(file, data, heading_keys), Table):
        return _drop_empty_columns(source)
    kind, separator, rows = source
    sample_rows = list(iter_sample_rows(rows))
    if not sample_rows:
        raise InputError(f"{file}: the file is empty.")
    header_row, sample_rows = find_header(sample_rows, heading_keys)
    if (
        header_row
        and is_name
        and header_row.cells[0]
        and not header_row.contains_heading(heading_keys)
        and any(is_name(cell) for cell in header_row.cells if not cell.isdigit())
    ):
        header_row, sample_rows = None, [header_row, *sample_rows]
    header = _align_headings(header_row, sample_rows, heading_keys) if header_row else None
    width = Row(0, header).extent if header else compute_modal_extent(sample_rows)
    max_width = max(len(header or ()), width)
    if header and header[width - 2 : width] == _MTURK_REVIEW_HEADINGS:
        width -= 2
    empty_table = Table(file, kind, separator, header, (header_row or sample_rows[0]).line, [], [])
    if check_sample and sample_rows:
        check_sample(_build_from_rows(empty_table, sample_rows, width, max_width, short_rows))
    return _build_from_rows(empty_table, chain(sample_rows, rows), width, max_width, short_rows)


def read_rows(file: str, data: bytes) -> tuple[TableKind, str, Iterator[Row]]:
    """Return the kind, separator and non-empty rows of a file that need not be a header above rows of equal width."""
    if not isinstance(table := _open_table(file, data, ()), Table):
        return table
    # The name of a single vector is not a heading: the vector is a list of names or a condensed matrix.
    is_single_vector = table.kind == "array" and len(table.columns) == 1
    header = (
        [Row(table.header_line, _clear_placeholder_headings(table.header))]
        if table.header and not is_single_vector
        else []
    )
    rows = map(Row, table.lines, map(list, zip(*table.columns, strict=True)), strict=True)
    return table.kind, "", (row for row in chain(header, rows) if row.filled_count)


def _open_table(
    file: str, data: bytes, heading_keys: Collection[str]
) -> Table | tuple[TableKind, str, Iterator[Row]]:
    """Return a table if the format defines its columns and headings, or else the kind, separator and rows."""
    check_table_size(file, byte_count=len(data))
    if data.startswith(PARQUET_SIGNATURE):
        return _build_from_columns(file, "parquet", *read_parquet(file, data))
    if JSON_START_PATTERN.match(data):
        return _build_from_columns(file, "json", *read_json_records(file, data))
    if (variables := read_variables(file, data)) is not None:
        arrays = arrange_variables(file, variables)
        header, columns = arrays.to_text_columns(file)
        # A cell array is laid out like a sheet, with any header among its rows.
        if (
            arrays.matrix_name
            and not (header or arrays.names)
            and variables[arrays.matrix_name].dtype.kind not in NUMERIC_DTYPE_KINDS
        ):
            rows = (Row(line, list(cells)) for line, cells in enumerate(zip(*columns, strict=True), 1))
            return "workbook", "", (row for row in rows if row.filled_count)
        return replace(_build_from_columns(file, "array", header, columns), names=arrays.names)
    if data.startswith(WORKBOOK_SIGNATURES):
        return "workbook", "", read_workbook(file, data)
    return "text", *read_delimited(file, data, heading_keys)


def _build_from_columns(
    file: str, kind: TableKind, header: list[str] | None, columns: Sequence[Sequence[str]]
) -> Table:
    first_line = 2 if kind == "parquet" else 1
    lines = list(range(first_line, first_line + max(map(len, columns), default=0)))
    return Table(file, kind, "", header, 1, columns, lines)


def _clear_placeholder_headings(header: list[str]) -> list[str]:
    return ["" if _UNNAMED_HEADING_PATTERN.fullmatch(heading) else heading for heading in header]


def _align_headings(header: Row, data_rows: list[Row], heading_keys: Collection[str]) -> list[str]:
    """Return the cells of `header`, with a blank prepended if it lacks a cell above the row names, as in R's output."""
    if not data_rows or compute_modal_extent(data_rows) != len(header.cells) + 1:
        return header.cells
    # In "image,x" over "a.jpg,1,5" the heading is where it belongs, and the rows are too long.
    if normalize_heading(header.cells[0]) in heading_keys:
        has_row_numbers = is_index_sequence([row.cells[0] for row in data_rows])
        if not (has_row_numbers or all(any(map(has_image_extension, row.cells[1:2])) for row in data_rows)):
            return header.cells
    return ["", *header.cells]


def _build_from_rows(
    empty_table: Table, rows: Iterable[Row], min_width: int, max_width: int, short_rows: bool
) -> Table:
    """Return `empty_table` filled with `rows`.

    A row must have at least `min_width` cells, unless `short_rows` is set, and no non-empty cell past `max_width`, so
    that trailing separators shift nothing.
    """
    cells: list[str] = []
    lines: list[int] = []
    packed_chunks: list[list[str]] = []
    should_pack = empty_table.kind == "text" and max_width >= _MIN_PACKED_COLUMNS
    for row in rows:
        if should_pack and len(cells) > MAX_BUFFERED_CELLS:
            packed_chunks.append([join_cells(cells[column::max_width]) for column in range(max_width)])
            cells = []
            check_table_size(empty_table.file, row_count=len(lines), column_count=max_width)
        if (
            row.cells[0][:1] == "#"
            and is_comment(row)
            and (row.filled_count == 1 or len(row.cells) != max_width)
        ):
            continue
        if len(row.cells) == max_width:
            cells += row.cells
        elif row.extent <= max_width and (short_rows or len(row.cells) >= min_width):
            cells += (row.cells + [""] * max_width)[:max_width]
        else:
            raise _make_ragged_row_error(empty_table.file, row, min_width)
        lines.append(row.line)
        if len(lines) % 1024 == 0:
            check_table_size(empty_table.file, row_count=len(lines), column_count=max_width)
    columns = [cells[column::max_width] for column in range(max_width)]
    if packed_chunks:
        columns = [
            PackedColumn([*earlier, *last]) for *earlier, last in zip(*packed_chunks, columns, strict=True)
        ]
    return _drop_empty_columns(replace(empty_table, columns=columns, lines=lines))


def _make_ragged_row_error(file: str, row: Row, width: int) -> InputError:
    if len(row.cells) < width:
        cell_count, hint = len(row.cells), "Fill in the row, or delete it."
    else:
        cell_count, hint = (
            row.extent,
            "Give every column a heading, and quote any cell that holds the separator.",
        )
    cause = f"the row has {cell_count} {'cell' if cell_count == 1 else 'cells'}, but the table has {width} columns."
    return build_line_error(file, row.line, f"{cause} {hint}")


def _drop_empty_columns(table: Table) -> Table:
    """Drop the columns that have neither a heading nor a value. Raise InputError if `table` has no rows."""
    if not table.lines:
        raise build_line_error(table.file, table.header_line, "the table has no rows below its header.")
    headings = _clear_placeholder_headings(table.header or [])
    kept_columns = [
        index for index, cells in enumerate(table.columns) if any(cells) or any(headings[index : index + 1])
    ]
    header = [headings[index] for index in kept_columns] if table.header else None
    return replace(table, header=header, columns=[table.columns[index] for index in kept_columns])


def read_numbers(table: Table, columns: Sequence[int], *, allow_missing: bool = False) -> Matrix:
    """Return `columns` as float64 (n_rows, n_columns). Raise InputError for the first cell that is no finite number.

    With `allow_missing`, a cell that is blank, NA or NaN becomes NaN.
    """
    values = np.empty((len(table.lines), len(columns)))
    for index, column in enumerate(columns):
        cells = table.columns[column]
        values[:, index] = cells.values if isinstance(cells, FloatColumn) else _parse_floats(list(cells))
    for row, index in np.argwhere(~((values <= MAX_CELL_MAGNITUDE) & (values >= -MAX_CELL_MAGNITUDE))):
        cell = table.columns[columns[int(index)]][int(row)]
        if not (allow_missing and cell.casefold() in MISSING_CELL_VALUES):
            raise table.make_row_error(row, _describe_invalid_number(table, columns[index], cell))
    _check_decimal_marks(table, columns)
    return values


def _parse_floats(cells: list[str]) -> Vector:
    """Return `cells` as floats, with NaN for each cell that is not a number."""
    if "_" not in "".join(cells):
        with suppress(ValueError):
            return np.fromiter(map(float, cells), float, len(cells))
    return np.fromiter(map(_parse_float, cells), float, len(cells))


def _parse_float(cell: str) -> float:
    try:
        # Python's `float` would read "1_2" as twelve.
        return math.nan if "_" in cell else float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return math.nan


def _describe_invalid_number(table: Table, column: int, cell: str) -> str:
    location = f"{quote_cell(cell)} in {table.describe_column(column)}"
    if not cell:
        return f"the cell in {table.describe_column(column)} is blank. Fill it in, or delete the row."
    if cell.casefold() in MISSING_CELL_VALUES:
        return f"{location} is not a number. Fill in the missing value, or delete the row."
    if not math.isnan(_parse_float(cell)):
        return f"{location} is infinite or too large. Numbers must lie within ±{MAX_CELL_MAGNITUDE:g}."
    return f"{location} is not a number. Write it as in -1234.5, with no unit or thousands separator."


def _check_decimal_marks(table: Table, columns: Sequence[int]) -> None:
    """Raise InputError if commas, which were parsed as decimal marks, or points may be thousands separators."""

    def iter_cells_containing(mark: str) -> Iterator[tuple[int, str]]:
        for column in columns:
            if mark == "," and isinstance(table.columns[column], FloatColumn):
                continue
            if mark in "".join(table.columns[column]):
                yield from ((row, cell) for row, cell in enumerate(table.columns[column]) if mark in cell)

    if (comma := next(iter_cells_containing(","), None)) is None:
        return
    row, cell = comma
    if point := next(iter_cells_containing("."), None):
        other = f"{quote_cell(point[1])} on line {table.lines[point[0]]}"
        hint = "Use one decimal mark throughout, and no thousands separator."
        raise table.make_row_error(row, f"{quote_cell(cell)} has a comma, but {other} has a point. {hint}")
    # Spreadsheets separate with semicolons where the comma is the decimal mark.
    if table.separator != ";" and all(
        _AMBIGUOUS_COMMA_PATTERN.fullmatch(other) for _, other in iter_cells_containing(",")
    ):
        interpretations = f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
        raise table.make_row_error(
            row, f"{quote_cell(cell)} may mean {interpretations}. Write the numbers without commas."
        )
