"""Primitives shared by the table readers and writers.

They cover rows and packed columns, cell classification, size limits, escaping of spreadsheet formulas, and size-checked
reading of zip files such as workbooks and NumPy archives.
"""

import io
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...core import limits
from ...core.arrays import Indices, Vector
from ...core.errors import LimitError
from ..images.discovery import IMAGE_EXTENSIONS, get_extension

MAX_TABLE_CELLS = limits.MAX_TABLE_BYTES // 8
"""The maximum number of cells in a table. Compressed formats can hold far more than their size suggests."""
MAX_BUFFERED_CELLS = 2**20
"""The number of cells that are held as separate strings while a table is sampled or packed."""

_MAX_SAMPLE_ROWS, _MIN_SAMPLE_ROWS = 100, 5
_NUMBER_PATTERN = re.compile(
    r"[-+−]?(?:[.,]?\d[\d.,]*(?:e[-+−]?\d+)?|inf(?:inity)?|nan)|#?n/?a", re.IGNORECASE
)

_PACKED_SEPARATOR = "\0"

# A cell that is already escaped gets another apostrophe, so that escaping is reversible.
_NEEDS_ESCAPE_PATTERN = re.compile(r"'*[-=+@\s]")

ZIP_SIGNATURE = b"PK\x03\x04"


class Row(NamedTuple):
    """A line number and its cells, stripped of surrounding whitespace. At least one cell is non-empty."""

    line: int
    cells: list[str]

    @property
    def extent(self) -> int:
        """The number of cells up to and including the last non-empty one."""
        end = len(self.cells)
        while end and not self.cells[end - 1]:
            end -= 1
        return end

    @property
    def filled_count(self) -> int:
        """The number of non-empty cells."""
        return len(self.cells) - self.cells.count("")

    def contains_heading(self, headings: Collection[str]) -> bool:
        """Return True if a cell, normalized by `normalize_heading`, is in `headings`."""
        return any(normalize_heading(cell) in headings for cell in self.cells)


class PackedColumn(Sequence[str]):
    """A column of a large table stored as one string, which saves about 60 bytes per cell.

    It has at least one cell, and no cell contains a NUL. `parts` are cells, or groups of cells from `join_cells`.
    """

    def __init__(self, parts: Iterable[str]) -> None:
        self._text = join_cells(parts)
        self._count = self._text.count(_PACKED_SEPARATOR) + 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return iter(self._text.split(_PACKED_SEPARATOR))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        row = range(self._count)[index]
        return self._text[self._offsets[row] : self._offsets[row + 1] - 1]

    @cached_property
    def _offsets(self) -> Indices:
        return np.cumsum([0, *(len(cell) + 1 for cell in self)], dtype=np.int32)


class FloatColumn(Sequence[str]):
    """A column that its file stores as floats. `values` has NaN for a blank cell, and text is made only on demand.

    `format_cells` returns the text of the cells in a slice of rows.
    """

    def __init__(self, values: Vector, format_cells: Callable[[slice], list[str]]) -> None:
        self.values, self._format_cells = values, format_cells

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[str]:
        return iter(self._format_cells(slice(None)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._format_cells(index)
        row = range(len(self))[index]
        return self._format_cells(slice(row, row + 1))[0]


def iter_sample_rows(rows: Iterator[Row]) -> Iterator[Row]:
    """Yield enough leading `rows` to detect a table's layout, and fewer of them if they are very wide."""
    cell_count = 0
    for row_count, row in enumerate(rows, 1):
        yield row
        cell_count += len(row.cells)
        if row_count == _MAX_SAMPLE_ROWS or (
            row_count >= _MIN_SAMPLE_ROWS and cell_count > MAX_BUFFERED_CELLS
        ):
            return


def normalize_heading(heading: str) -> str:
    """Return the form in which headings are compared: "File name" becomes "filename"."""
    return re.sub(r"[\s_.-]", "", heading).casefold()


def is_numeric_cell(cell: str) -> bool:
    """Return True if `cell` is a number in any notation, or a marker for a missing number."""
    return _NUMBER_PATTERN.fullmatch(cell) is not None


def parse_integer_cell(cell: str) -> int | None:
    """Return the integer in `cell`, or None. Accept the forms that pandas and NumPy write in a column of floats."""
    try:
        number = float(cell) if is_numeric_cell(cell) else 0.5
    except ValueError:
        return None
    return int(number) if number.is_integer() and abs(number) < 2**53 else None


def has_image_extension(cell: str) -> bool:
    """Return True if `cell` ends with the extension of an image format."""
    return get_extension(cell) in IMAGE_EXTENSIONS


def is_index_sequence(cells: Sequence[str]) -> bool:
    """Return True if `cells` are 0, 1, 2... or 1, 2, 3..., as programs number rows and columns."""
    return any(
        all(cell == str(number) for number, cell in enumerate(cells, first_index)) for first_index in (0, 1)
    )


def quote_cell(cell: str) -> str:
    """Return `cell` quoted for a message, with non-printable characters escaped and at most 200 characters."""
    escaped = "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in cell[:200]
    )
    return f'"{escaped}…"' if len(cell) > 200 else f'"{escaped}"'


def check_table_size(file: str, *, byte_count: int = 0, row_count: int = 0, column_count: int = 1) -> None:
    """Raise LimitError if a table exceeds the limit on bytes, rows or cells. `row_count` excludes the header."""
    if byte_count > limits.MAX_TABLE_BYTES:
        limit = f"{limits.MAX_TABLE_BYTES >> 20} MiB"
    elif row_count > limits.MAX_TABLE_ROWS:
        limit = f"{limits.MAX_TABLE_ROWS:,} rows"
    elif row_count * column_count > MAX_TABLE_CELLS:
        limit = f"{MAX_TABLE_CELLS:,} cells"
    else:
        return
    raise LimitError(f"{file}: the table is past the limit of {limit}. Split it, or remove what is not data.")


def join_cells(cells: Iterable[str]) -> str:
    """Join `cells` into one part of a `PackedColumn`."""
    return _PACKED_SEPARATOR.join(cells)


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if it starts like a formula, or with whitespace that readers would strip."""
    return f"'{cell}" if _NEEDS_ESCAPE_PATTERN.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Return the cell that `escape_formula` converted to `cell`."""
    return cell[1:] if cell.startswith("'") and _NEEDS_ESCAPE_PATTERN.match(cell) else cell


def list_zip_members(data: bytes) -> list[str]:
    """Return the member names of a zip file, or an empty list if `data` is not a valid zip file."""
    try:
        return zipfile.ZipFile(io.BytesIO(data)).namelist() if data.startswith(ZIP_SIGNATURE) else []
    except zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError:
        return []


def iter_zip_members(file: str, data: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield each member's name and content, within the table size limit. Errors of zipfile and zlib propagate."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_table_size(file, byte_count=sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            # zipfile unpacks the other methods without a bound, and neither Excel nor NumPy writes them.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile(member.filename)
            # Reading one extra byte detects a member that is larger than its declared size.
            padded_member = copy(member)
            padded_member.file_size += 1
            with archive.open(padded_member) as stream:
                content = stream.read(padded_member.file_size)
            if len(content) != member.file_size:
                raise zipfile.BadZipFile(member.filename)
            yield member.filename, content
