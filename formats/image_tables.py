"""Tables with one row per image, named in one of the columns or by a names file in the same order."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..core.errors import InputError, build_line_error
from .image_names import NameIndex, NamesFile, RawNamesFile
from .tables.cells import (
    has_image_extension,
    is_index_sequence,
    is_numeric_cell,
    normalize_heading,
    quote_cell,
)
from .tables.table import Table, read_rows, read_table
from .tables.text import NAME_HEADINGS, read_lines

_ROW_NUMBER_HEADINGS = ("index", "id", "row", "no", "nr", "#")
_INTEGER_PATTERN = re.compile(r"0|[1-9]\d*")


def read_image_table(
    file: str,
    data: bytes,
    images: NameIndex,
    names_file: RawNamesFile | None,
    headings: Sequence[str] = (),
    *,
    short_rows: bool = False,
    check_sample: Callable[[Table], None] | None = None,
) -> Table:
    """Read a table in which `find_name_column` can find the image names.

    `headings` are the headings of the caller's data columns. The names from `names_file`, or those that an archive
    stores with its matrix, become the first column. `short_rows` and `check_sample` are passed to `read_table`.
    """
    listed_names = NamesFile(*names_file, images).resolve_all_names() if names_file else []
    line_table = (
        _read_line_per_image(file, data, len(listed_names), headings) if listed_names and headings else None
    )
    table = line_table or read_table(
        file,
        data,
        (*NAME_HEADINGS, *headings),
        short_rows=short_rows,
        is_name=images.find if headings else None,
        check_sample=check_sample,
    )
    if not (names := listed_names or table.names):
        return table
    if table.kind != "array":
        table = _drop_row_labels(_reconcile_header(table, len(names)))
    check_name_count(file, (len(table.lines), len(table.columns)), names, names_file)
    header = table.header and ["image", *table.header]
    return replace(table, header=header, columns=[names, *table.columns], names=names)


def _read_line_per_image(file: str, data: bytes, image_count: int, headings: Sequence[str]) -> Table | None:
    """Read text that has one cell for each of `image_count` images, or return None for any other file.

    Spaces, commas and vertical bars in such a file are not column separators.
    """
    kind, _, split_rows = read_rows(file, data)
    if kind != "text":
        return None
    lines, rows = list(read_lines(file, data)), list(split_rows)[-image_count:]
    leading_lines, data_lines = lines[:-image_count], lines[-image_count:]
    heading_keys = [*map(normalize_heading, headings)]
    has_header = bool(leading_lines) and leading_lines[-1].contains_heading(heading_keys)
    is_ragged = (
        len(lines) == image_count
        and not data_lines[0].contains_heading(heading_keys)
        and any(len(row.cells) == 1 for row in rows)
    )
    # R writes no heading above its row names.
    labels = [row.cells[0] for row in rows if row.filled_count > 1]
    has_row_labels = len(labels) == image_count and (
        is_index_sequence(labels) or all(map(has_image_extension, labels))
    )
    if has_row_labels or not (has_header or is_ragged):
        return None
    header = leading_lines[-1].cells[:1] if has_header else None
    columns = [[row.cells[0].rstrip(",;\t ") for row in data_lines]]
    return Table(
        file,
        kind,
        "",
        header,
        (leading_lines or data_lines)[-has_header].line,
        columns,
        [row.line for row in data_lines],
    )


def _reconcile_header(table: Table, row_count: int) -> Table:
    """Reinterpret the first row as a header, or the header as a row, if that gives `row_count` rows.

    Without image names, the content alone does not distinguish them.
    """
    first_row = [cells[0] for cells in table.columns]
    if (
        table.header is None
        and len(table.lines) == row_count + 1
        and first_row[0] == "0"
        and is_index_sequence(first_row)
    ):
        return replace(
            table, header=first_row, columns=[cells[1:] for cells in table.columns], lines=table.lines[1:]
        )
    headed_columns = list(zip(table.header or [], table.columns, strict=False))
    # A value that recurs in its column is data, not a heading.
    if (
        headed_columns
        and len(table.lines) == row_count - 1
        and all(heading in cells for heading, cells in headed_columns)
    ):
        columns = [[heading, *cells] for heading, cells in headed_columns]
        return replace(table, header=None, columns=columns, lines=[table.header_line, *table.lines])
    return table


def _drop_row_labels(table: Table) -> Table:
    """Drop the row numbers. Raise InputError for a column of image names, which could contradict the names file."""
    file_columns = [column for column, cells in enumerate(table.columns) if has_image_extension(cells[0])]
    for column in file_columns or table.find_columns(*NAME_HEADINGS):
        cause = f"{table.describe_column(column)} names the images already. Leave out --names."
        raise build_line_error(table.file, table.header_line, cause)
    if len(table.columns) == 1:
        return table
    kept_columns = list_data_columns(table, None)
    header = table.header and [table.header[column] for column in kept_columns]
    return replace(table, header=header, columns=[table.columns[column] for column in kept_columns])


def check_name_count(
    file: str, shape: tuple[int, ...], names: Sequence[str], names_file: RawNamesFile | None
) -> None:
    """Raise InputError unless a table of `shape` has one row for each of `names`."""
    if shape[0] != len(names):
        source = f"{names_file[0]} has " if names_file else ""
        hint = (
            "Transpose it, so that each image is a row."
            if shape[1] == len(names)
            else "Give a name for each row."
        )
        raise InputError(f"{file}: it has {shape[0]:,} rows, but {source}{len(names):,} names. {hint}")


def find_name_column(table: Table, excluded: Sequence[int] = ()) -> int:
    """Return the index of the column of image names, or raise InputError if it is missing or ambiguous.

    Columns in `excluded` are not considered when the column is inferred from its content.
    """
    if table.names is not None:
        return 0
    if headed_columns := table.find_columns(*NAME_HEADINGS):
        return headed_columns[0]
    candidates = [(column, cells) for column, cells in enumerate(table.columns) if column not in excluded]
    file_columns = [column for column, cells in candidates if any(map(has_image_extension, cells))]
    text_columns = [
        column
        for column, cells in candidates
        if 2 * sum(bool(cell) and not is_numeric_cell(cell) for cell in cells) > len(cells)
    ]
    if file_columns or text_columns:
        return (file_columns or text_columns)[0]

    first_column = table.columns[0] if table.columns else []
    if table.header and not table.header[0] and all(map(_INTEGER_PATTERN.fullmatch, first_column)):
        cause = 'the first column may hold row numbers or names. Head the images\' names with "image".'
    elif not first_column or (
        all(map(is_numeric_cell, first_column)) and not all(map(str.isdigit, first_column))
    ):
        cause = 'no column holds the names of images. Add one, headed "image", or give --names FILE.'
    else:
        return 0
    raise build_line_error(table.file, table.header_line, cause)


def list_data_columns(table: Table, names_column: int | None) -> list[int]:
    """Return the indices of all columns except `names_column` and the leading row labels that pandas and R write."""
    row_number_columns = table.find_columns(*_ROW_NUMBER_HEADINGS)
    if names_column is not None:
        # R calls the row numbers "X" when it reads its own file again, and "X.1" the next time.
        row_number_columns += table.find_columns("x", "x1")

    def is_index(column: int) -> bool:
        cells = table.columns[column]
        if table.header and not table.header[column]:
            return all(cell.isdigit() or not is_numeric_cell(cell) for cell in cells)
        return (not table.header or column in row_number_columns) and is_index_sequence(cells)

    first_data_column = 1 if names_column is None else names_column
    return [
        column
        for column in range(len(table.columns))
        if column != names_column and (column >= first_data_column or not is_index(column))
    ]


def resolve_row_name(table: Table, column: int, row: int, images: NameIndex) -> str:
    """Return the image name that the cell at `row` and `column` matches, or raise InputError with its line number."""
    try:
        return images.resolve(table.columns[column][row])
    except InputError as error:
        raise table.make_row_error(row, str(error)) from error


def resolve_row_names(table: Table, column: int, images: NameIndex, noun: str) -> list[str]:
    """Return the image name of every row. Raise InputError for a duplicate, with `noun` naming what the rows hold."""
    lines_by_name: dict[str, int] = {}
    for row in range(len(table.lines)):
        name = resolve_row_name(table, column, row, images)
        if name in lines_by_name:
            cause = f"{quote_cell(name)} is repeated: it already has {noun} on line {lines_by_name[name]}. Keep one row."
            raise table.make_row_error(row, cause)
        lines_by_name[name] = table.lines[row]
    return list(lines_by_name)
