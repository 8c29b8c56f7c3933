"""Streaming writers of tables as CSV, Parquet or xlsx."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from itertools import chain
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, Literal

from ...core.errors import LimitError
from .cells import escape_formula

ColumnSpecs = Sequence[tuple[str, type[str] | type[float]]]
"""The heading and value type of each column."""
ColumnBatch = Sequence[Sequence[Any]]
"""A batch of rows, as one list per column. NaN is an empty cell."""

MAX_SHEET_ROWS = 2**20


class _RoundTripFloat(float):
    """A float that formats with full precision. XlsxWriter uses 16 digits, and a float may need 17."""

    def __format__(self, _: str) -> str:
        return repr(float(self))


def write_table(
    target: BinaryIO,
    format: Literal["csv", "parquet", "xlsx"],
    columns: ColumnSpecs,
    pages: Iterable[ColumnBatch],
) -> None:
    """Write `pages` to `target` in `format`, keeping one page in memory at a time. `target` stays open."""
    {"csv": _write_csv, "parquet": _write_parquet, "xlsx": _write_xlsx}[format](target, columns, pages)


def write_csv_rows(target: BinaryIO, rows: Iterable[Iterable[object]]) -> None:
    """Write `rows` to `target` as UTF-8 CSV, without escaping formulas."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    target.write(text.getvalue().encode())


def _write_csv(target: BinaryIO, columns: ColumnSpecs, pages: Iterable[ColumnBatch]) -> None:
    write_csv_rows(target, [[escape_formula(heading) for heading, _ in columns]])
    for page in pages:
        # csv writes a Python float as the shortest text that round-trips, and None as a blank.
        cells = [
            map(escape_formula, column)
            if kind is str
            else [None if math.isnan(value) else value for value in column]
            for column, (_, kind) in zip(page, columns, strict=True)
        ]
        write_csv_rows(target, zip(*cells, strict=True))


def _write_parquet(target: BinaryIO, columns: ColumnSpecs, pages: Iterable[ColumnBatch]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema((heading, pa.string() if kind is str else pa.float64()) for heading, kind in columns)
    with pq.ParquetWriter(target, schema) as writer:
        for page in pages:
            # `from_pandas` writes NaN as null.
            arrays = [
                pa.array(cells, kind, from_pandas=True)
                for cells, kind in zip(page, schema.types, strict=True)
            ]
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))


def _write_xlsx(target: BinaryIO, columns: ColumnSpecs, pages: Iterable[ColumnBatch]) -> None:
    from xlsxwriter import Workbook

    with (
        TemporaryDirectory() as temporary_directory,
        Workbook(target, {"constant_memory": True, "tmpdir": temporary_directory}) as workbook,
    ):
        sheet = workbook.add_worksheet()
        # A cell formatted as text stays text when somebody edits it.
        text_format = workbook.add_format({"num_format": "@"})
        rows = (row for page in pages for row in zip(*page, strict=True))
        # A reader unescapes headings, because the sheet may be a converted CSV file.
        headings = [escape_formula(heading) if heading.startswith("'") else heading for heading, _ in columns]
        for line, row in enumerate(chain([headings], rows)):
            if line == MAX_SHEET_ROWS:
                raise LimitError(
                    f"a sheet holds at most {MAX_SHEET_ROWS - 1:,} rows. Export as .parquet or .csv."
                )
            for column, cell in enumerate(row):
                if isinstance(cell, str):
                    sheet.write_string(line, column, cell, text_format)
                elif not math.isnan(cell):
                    sheet.write_number(line, column, _RoundTripFloat(cell))
