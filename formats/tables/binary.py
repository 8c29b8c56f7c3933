"""Readers for binary table formats: Parquet files and spreadsheet workbooks."""

import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ...core.errors import InputError
from .cells import ZIP_SIGNATURE, FloatColumn, Row, check_table_size, iter_zip_members, quote_cell
from .text import format_json_cell

PARQUET_SIGNATURE = b"PAR1"

WORKBOOK_SIGNATURES = (ZIP_SIGNATURE, b"\xd0\xcf\x11\xe0")

_FILLED_CELL_PATTERN = re.compile(rb'<(?:\w+:)?c (?:[^<>]*? )?r="([A-Z]{1,3})(\d{1,9})"[^<>]*(?<!/)>')
_SHARED_STRING_PATTERN = re.compile(rb"<(?:\w+:)?si[ />]")
_SHARED_STRING_CELL_PATTERN = re.compile(rb't="s"[^<>]{0,99}>\s*<(?:\w+:)?v>(\d{1,9})<')


def read_parquet(file: str, data: bytes) -> tuple[list[str], list[Sequence[str]]]:
    """Return the headings and text columns of a Parquet file.

    A missing value becomes a blank cell, and a float becomes the shortest text that round-trips.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        source = pq.ParquetFile(pa.BufferReader(data))
        metadata = source.metadata
        byte_count = sum(
            metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups)
        )
        check_table_size(
            file, byte_count=byte_count, row_count=metadata.num_rows, column_count=metadata.num_columns
        )
        for field in source.schema_arrow:
            if pa.types.is_nested(field.type.value_type if _is_list_type(field.type) else field.type):
                raise InputError(
                    f"{file}: the column {quote_cell(field.name)} holds records or nested lists. "
                    "Give each value a column of its own."
                )
        table = _read_within_limits(file, source, data)
        names, columns = [], []
        for stored_name, column in zip(table.column_names, table.columns, strict=True):
            for name, cells in _expand_column(stored_name, column):
                names.append(name)
                columns.append(cells)
        index_columns = (table.schema.pandas_metadata or {}).get("index_columns", [])
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{file}: the Parquet file is truncated or damaged. Write it again.") from error
    # pandas stores its index last, but shows it first and writes it first in a CSV.
    order = sorted(range(len(names)), key=lambda column: names[column] not in index_columns)
    return [names[column].strip() for column in order], [columns[column] for column in order]


def _is_list_type(data_type: Any) -> bool:
    import pyarrow as pa

    return (
        pa.types.is_list(data_type)
        or pa.types.is_large_list(data_type)
        or pa.types.is_fixed_size_list(data_type)
    )


def _expand_column(name: str, column: Any) -> Iterator[tuple[str, Sequence[str]]]:
    """Yield one column per element of equal-length float vectors. Any other list stays in its cell, as JSON."""
    import pyarrow as pa

    if not _is_list_type(column.type):
        yield name, _convert_column(column)
        return
    lists = column.combine_chunks()
    lengths = set(lists.value_lengths().to_pylist())
    if pa.types.is_floating(column.type.value_type) and len(lengths) == 1 and (length := lengths.pop()):
        values = lists.flatten()
        for index in range(length):
            yield (
                f"{name}{index + 1}",
                _convert_column(values.take(np.arange(index, len(values), length))),
            )
    else:
        yield name, list(map(format_json_cell, lists.to_pylist()))


def _convert_column(column: Any) -> Sequence[str]:
    import pyarrow as pa

    def format_cells(rows: slice) -> list[str]:
        return [(cell or "").strip() for cell in column[rows].cast(pa.large_string()).to_pylist()]

    if not pa.types.is_floating(column.type):
        return format_cells(slice(None))
    # A float32 means its shortest decimal, as in a CSV file: 0.1, not 0.10000000149.
    exact = column if pa.types.is_float64(column.type) else column.cast(pa.large_string()).cast(pa.float64())
    return FloatColumn(exact.to_numpy(zero_copy_only=False), format_cells)


def _read_within_limits(file: str, source: Any, data: bytes) -> Any:
    """Read the Arrow table. A repeated string is stored once, so check its expanded size before it is copied."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema_columns = [source.schema.column(column) for column in range(len(source.schema))]
    groups = [source.metadata.row_group(group) for group in range(source.metadata.num_row_groups)]
    counts = [
        sum(group.column(column).num_values for group in groups) for column in range(len(schema_columns))
    ]
    byte_count = sum(
        count * max(column.length, 0) for count, column in zip(counts, schema_columns, strict=True)
    )
    check_table_size(file, byte_count=byte_count, row_count=1, column_count=sum(counts))
    text_columns = [column.path for column in schema_columns if column.physical_type == "BYTE_ARRAY"]
    table = pq.ParquetFile(pa.BufferReader(data), read_dictionary=text_columns).read()
    table.validate(full=True)
    for chunk in (chunk for column in table.columns for chunk in column.chunks):
        chunk = chunk.flatten() if _is_list_type(chunk.type) else chunk
        if pa.types.is_dictionary(chunk.type):
            lengths = np.array([len(str(text)) for text in chunk.dictionary.to_pylist()], np.int64)
            byte_count += int(lengths[chunk.indices.drop_null().to_numpy()].sum())
    check_table_size(file, byte_count=byte_count)
    return table


def read_workbook(file: str, data: bytes) -> Iterator[Row]:
    """Return the non-empty rows of the one visible sheet that holds a table, with the sheet's row numbers."""
    try:
        if data.startswith(ZIP_SIGNATURE):
            _check_unpacked_size(file, data)
        values = _read_table_sheet(file, data)
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib and calamine share no base class.
        raise InputError(
            f"{file}: the file is not a workbook, or is damaged or has a password. Save it as xlsx or CSV."
        ) from error
    rows = (Row(line, list(map(_format_cell, cells))) for line, cells in enumerate(values, 1))
    return (row for row in rows if row.filled_count)


def _check_unpacked_size(file: str, data: bytes) -> None:
    """Raise LimitError if calamine would allocate too much memory for the workbook.

    It allocates a sheet's whole bounding rectangle, and copies a shared string into each cell that uses it. One distant
    cell, or one long string in many cells, could otherwise crash the process.
    """
    lengths: list[int] = []
    use_counts: Counter[int] = Counter()
    for name, content in iter_zip_members(file, data):
        if name.startswith("xl/worksheets/"):
            last_row, letters = 0, set()
            for cell in _FILLED_CELL_PATTERN.finditer(content):
                letters.add(cell[1])
                last_row = max(last_row, int(cell[2]))
            check_table_size(
                file, row_count=last_row - 1, column_count=max(map(_parse_column_letters, letters), default=1)
            )
            use_counts.update(int(cell[1]) for cell in _SHARED_STRING_CELL_PATTERN.finditer(content))
        elif name == "xl/sharedStrings.xml":
            starts = [text.start() for text in _SHARED_STRING_PATTERN.finditer(content)]
            lengths = [end - start for start, end in pairwise([*starts, len(content)])]
    check_table_size(file, byte_count=sum(length * use_counts[text] for text, length in enumerate(lengths)))


def _parse_column_letters(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**exponent for exponent, letter in enumerate(reversed(letters)))


def _read_table_sheet(file: str, data: bytes) -> list[list[Any]]:
    """Return the values of the one visible sheet that holds a table. Raise InputError if several do."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with CalamineWorkbook.from_filelike(io.BytesIO(data)) as workbook:
        sheets = [
            workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
            for metadata in workbook.sheets_metadata
            if metadata.visible == SheetVisibleEnum.Visible and metadata.typ == SheetTypeEnum.WorkSheet
        ]
    nonempty_sheets = [sheet for sheet in sheets if sheet.height]
    # A sheet of one row or one column is a note, unless there is nothing else.
    tables = [sheet for sheet in nonempty_sheets if min(sheet.height, sheet.width) > 1] or nonempty_sheets
    if len(tables) > 1:
        names = ", ".join(quote_cell(sheet.name) for sheet in tables)
        raise InputError(f"{file}: several sheets hold a table: {names}. Hide or delete all but one.")
    return tables[0].to_python(skip_empty_area=False) if tables else []


def _format_cell(value: object) -> str:
    # A spreadsheet has only floats, and the image 7 must not become "7.0".
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value).strip()
