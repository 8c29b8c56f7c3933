"""Readers for text tables, delimited or JSON, and detection of the header among a file's first rows.

Cells are separated by tabs, semicolons, commas, vertical bars or spaces. JSON is a list of objects, as jsPsych writes
it, or one such list per line.
"""

import ast
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import Any

from ...core.errors import InputError, build_line_error
from .cells import (
    Row,
    check_table_size,
    has_image_extension,
    is_index_sequence,
    is_numeric_cell,
    iter_sample_rows,
)

# In order of preference: a file with tabs or semicolons may also have a decimal comma on every line.
_SEPARATORS = "\t;,|"
_SEPARATOR_DECLARATION_PATTERN = re.compile(rb'(?:\xef\xbb\xbf)?"?sep=([\t;,|])', re.IGNORECASE)
_END_SENTINEL = "\0"
_UNIT_SEPARATOR = "\x1f"
_SAVE_AS_HINT = 'Save it as xlsx, or as CSV in UTF-8 (in Excel: "CSV UTF-8").'

JSON_START_PATTERN = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"')

_WHITESPACE_PATTERN = re.compile(r"\s*")
# NumPy prints no commas, and Python would read ['1' '2'] as ['12'].
_STRING_GAP_PATTERN = re.compile(r"""(?<=['"])\s+(?=['"])""")

NAME_HEADINGS = (
    *("image", "image name", "image file", "image path", "image id", "images", "img", "picture", "photo"),
    *("file name", "file", "file path", "path", "url", "stimulus", "stimuli", "name", "item"),
)
"""The recognised headings of a column of image names, the most likely first."""


def read_delimited(file: str, data: bytes, headings: Collection[str]) -> tuple[str, Iterator[Row]]:
    """Return the separator and non-empty rows of delimited text. The normalized `headings` help to detect it."""
    _check_text(file, data)
    if declared := _SEPARATOR_DECLARATION_PATTERN.match(data):
        separator = declared[1].decode()
        return separator, islice(_iter_rows(file, data, separator), 1, None)
    separator = _detect_separator(file, data, headings)
    return separator, _iter_rows(file, data, separator)


def read_lines(file: str, data: bytes) -> Iterator[Row]:
    """Return each non-empty line as a row of one cell, from text that `read_delimited` accepts."""
    return _iter_rows(file, data, _UNIT_SEPARATOR)


def _check_text(file: str, data: bytes) -> None:
    """Raise an error if `data` exceeds the table limits or is not UTF-8 text."""
    check_table_size(file, row_count=max(data.count(b"\n"), data.count(b"\r")) - 1)
    # A very long line would be split all at once. Padding is not a separator, so pairs of spaces do not count.
    space_count = data.count(b" ") - 2 * data.count(b"  ")
    check_table_size(file, row_count=1, column_count=max(space_count, *map(data.count, _SEPARATORS.encode())))
    if _END_SENTINEL.encode() in data:
        raise InputError(
            f"{file}: the file is not UTF-8 text, a workbook, Parquet or arrays. {_SAVE_AS_HINT}"
        )
    try:
        data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise build_line_error(file, line, f"the text is not UTF-8. {_SAVE_AS_HINT}") from error


def _iter_rows(file: str, data: bytes, separator: str) -> Iterator[Row]:
    text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", newline="")
    # Strict parsing would refuse a space after a closing quote. Instead, a sentinel line is appended:
    # an unclosed quote is detected because its cell absorbs the sentinel.
    reader = csv.reader(chain(text, [_END_SENTINEL]), delimiter=separator, skipinitialspace=True)
    line = 1
    unclosed_message = 'a quote (") is never closed, or a cell is far too long.'
    try:
        for raw_cells in reader:
            if raw_cells and raw_cells[-1].endswith(_END_SENTINEL):
                if raw_cells != [_END_SENTINEL]:
                    raise build_line_error(file, line, unclosed_message)
                return
            cells = list(map(str.strip, raw_cells))
            if any(cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise build_line_error(file, line, unclosed_message) from error


def _detect_separator(file: str, data: bytes, headings: Collection[str]) -> str:
    """Return the separator that splits the longest run of lines. Titles and punctuation in cells give short runs."""

    def has_header(rows: list[Row]) -> bool:
        return any(len(row.cells) > 1 and row.contains_heading(headings) for row in rows)

    samples = {separator: _read_sample(file, data, separator) for separator in _SEPARATORS}
    # A wrong separator misreads quotes, and so can find more rows in multi-line cells than the right one does.
    for separator, rows in samples.items():
        if len(rows) > 1 and has_header(rows[:1]) and len({len(row.cells) for row in rows}) == 1:
            return separator
    scores = {
        separator: (_measure_longest_run([len(row.cells) > 1 for row in rows]), has_header(rows))
        for separator, rows in samples.items()
    }
    best = max(scores, key=scores.__getitem__)
    # Names and titles hold spaces too, so spaces must give equal rows, and far more of them.
    widths = [row.extent if row.extent > 1 else 0 for row in _read_sample(file, data, " ")]
    space_run_length = _measure_longest_run(widths)
    if space_run_length > 2 * scores[best][0]:
        return " "
    return best if scores[best][0] else ","


def _read_sample(file: str, data: bytes, separator: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(InputError):  # With the wrong separator, quotes need not pair up.
        rows.extend(iter_sample_rows(_iter_rows(file, data, separator)))
    return [row for row in rows if not row.cells[0].startswith("#")] or rows


def _measure_longest_run(values: list[int] | list[bool]) -> int:
    """Return the length of the longest run of one non-zero value."""
    return max((len(list(run)) for value, run in groupby(values) if value), default=0)


def read_json_records(file: str, data: bytes) -> tuple[list[str], list[list[str]]]:
    """Return the headings and text columns of JSON records.

    A missing value becomes a blank cell. A list or an object stays JSON, as in jsPsych's CSV.
    """
    records: list[Any] = []
    try:
        text, end = data.decode("utf-8-sig").rstrip(), 0
        decoder = json.JSONDecoder()
        while end < len(text) and (space := _WHITESPACE_PATTERN.match(text, end)):
            value, end = decoder.raw_decode(text, space.end())
            value = value.get("trials", value) if _is_trials_wrapper(value) else value
            records += value if isinstance(value, list) else [value]
    except json.JSONDecodeError as error:
        raise build_line_error(
            file, error.lineno, f"the JSON is truncated or damaged ({error.msg})."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: the JSON is not UTF-8, or is damaged. Write it again.") from error
    if not all(isinstance(record, dict) for record in records):
        raise InputError(f"{file}: the JSON must be a list of objects, one for each row.")
    header = list(dict.fromkeys(key for record in records for key in record))
    check_table_size(file, row_count=len(records), column_count=len(header))
    return header, [[format_json_cell(record.get(key)) for record in records] for key in header]


def _is_trials_wrapper(value: object) -> bool:
    """Return True if `value` is a serialized jsPsych data collection, an object with only the list "trials"."""
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("trials"), list)


def format_json_cell(value: object) -> str:
    """Return `value` as a cell: None is blank, a string is stripped, and anything else is serialized as JSON."""
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)


def parse_list_cell(cell: str) -> list[str] | None:
    """Return the items of a list in JSON, Python or NumPy notation, or None for any other cell."""
    if cell[:1] + cell[-1:] == "[]":
        for parse, text in ((json.loads, cell), (ast.literal_eval, _STRING_GAP_PATTERN.sub(",", cell))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return list(map(format_json_cell, parse(text)))
    return None


def extract_json_field(cell: str, key: str) -> str:
    """Return the field `key` of the JSON object in `cell`, or an empty string. MTurk wraps the object in a list."""
    try:
        value = json.loads(cell)
    except ValueError, RecursionError:
        return ""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return format_json_cell(value.get(key)) if isinstance(value, dict) else ""


def find_header(rows: list[Row], headings: Collection[str]) -> tuple[Row | None, list[Row]]:
    """Return the header, or None, and the rows below it. Titles and comments above it are dropped.

    A data row mistaken for a title or a header would be lost silently, so an ambiguous row counts as data. The caller
    then rejects it with its line number.
    """
    start = _find_table_start(rows, headings)
    first_row, later_rows = rows[start], rows[start + 1 :]
    if _is_header(first_row, later_rows, headings):
        return first_row, later_rows
    # numpy writes its header as a comment.
    previous_row = rows[start - 1]
    if start and previous_row.cells[0].startswith("#"):
        cells = [previous_row.cells[0].lstrip("# "), *previous_row.cells[1:]]
        header = Row(
            previous_row.line, cells[1:] if not cells[0] and previous_row.extent > first_row.extent else cells
        )
        if header.extent == first_row.extent:
            return header, rows[start:]
    return None, rows[start:]


def compute_modal_extent(rows: list[Row]) -> int:
    """Return the most common extent among the `rows` that have several non-empty cells, or 1 if none has."""
    counts = Counter(row.extent for row in rows if row.filled_count > 1 and not is_comment(row))
    return max(counts, key=lambda extent: (counts[extent], extent), default=1)


def is_comment(row: Row) -> bool:
    """Return True if `row` is a comment.

    A name may also start with "#", so a comment starts with "# " or "##", or is the only cell in its row.
    """
    first_cell = row.cells[0]
    is_alone = len(row.cells) == 1 and first_cell.startswith("#")
    return (is_alone or first_cell.startswith(("# ", "##"))) and not has_image_extension(first_cell)


def _find_table_start(rows: list[Row], headings: Collection[str]) -> int:
    """Return the index of the first row that is neither a title nor a comment."""
    width = compute_modal_extent(rows[len(rows) // 2 :])
    for index, row in enumerate(rows):
        if row.extent >= width and row.contains_heading(headings) and _is_text(row) and not is_comment(row):
            return index
        if _has_image_name(row) or (row.extent >= width and _is_mostly_numbers(row)):
            break
    for index, row in enumerate(rows[:-1]):
        if not _is_title(row, rows[index + 1 :], width):
            return index
    return len(rows) - 1


def _is_title(row: Row, later_rows: list[Row], width: int) -> bool:
    if _has_image_name(row):
        return False
    if is_comment(row) or (row.cells[0].startswith("#") and not any(map(is_numeric_cell, row.cells))):
        return True
    if row.filled_count == 1:
        # The header of a single dimension beside unnamed row names also has one cell.
        is_data = not _is_text(later_rows[0]) or (row.extent == 2 and _has_image_name(later_rows[0]))
        is_column_heading = width == 2 and later_rows[0].extent == 2 and is_data
        return width > 1 and not (is_column_heading and (len(row.cells) == 1 or row.extent == 2))
    if row.extent >= width:
        return False
    # A short row is R's header or a ragged row of data, unless a proper header follows.
    full_row = next((other for other in later_rows if other.extent >= width), None)
    return (
        full_row is not None
        and _is_text(full_row)
        and not _has_image_name(full_row)
        and full_row.filled_count > row.filled_count
    )


def _is_header(row: Row, later_rows: list[Row], headings: Collection[str]) -> bool:
    numbers = [cell for cell in row.cells if is_numeric_cell(cell)]
    if row.contains_heading(headings) and not any(map(has_image_extension, row.cells[:1])):
        return True
    if not later_rows:
        return not numbers
    corner = min(next(column for column, cell in enumerate(other.cells) if cell) for other in later_rows)
    if not any(row.cells[: corner + 1]) and all(map(str.isdigit, numbers)):
        return True
    image_columns = [
        column
        for column in range(len(row.cells))
        if _is_true_for_majority(has_image_extension, later_rows, column)
    ]
    if any(has_image_extension(row.cells[column]) for column in image_columns):
        # R's header of a matrix lacks the corner, so its first name stands above the row names.
        return (
            not numbers
            and len(row.cells) == compute_modal_extent(later_rows) - 1
            and all(map(has_image_extension, row.cells))
        )
    if not numbers:
        return True
    image_headings = [row.cells[column] for column in image_columns]
    if image_headings and "." not in "".join(image_headings) and is_index_sequence(numbers):
        return True
    return not any(
        is_numeric_cell(cell) and _is_true_for_majority(is_numeric_cell, later_rows, column)
        for column, cell in enumerate(row.cells)
    )


def _is_true_for_majority(predicate: Callable[[str], bool], rows: list[Row], column: int) -> bool:
    """Return True if `predicate` holds for more than half of the non-empty cells in `column`."""
    cells = [row.cells[column] for row in rows if column < len(row.cells) and row.cells[column]]
    return 2 * sum(map(predicate, cells)) > len(cells)


def _is_text(row: Row) -> bool:
    return not any(map(is_numeric_cell, row.cells))


def _is_mostly_numbers(row: Row) -> bool:
    return row.filled_count > 2 and 2 * sum(map(is_numeric_cell, row.cells)) > row.filled_count


def _has_image_name(row: Row) -> bool:
    return any(map(has_image_extension, row.cells))
