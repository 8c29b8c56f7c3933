"""Metadata values and search conditions on them, such as `colour=red,blue`, `price=10..20` or `added>=2024-06`.

A search encodes every cell as a number, so that each condition is a set of closed intervals.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from .errors import InputError
from .schemas.base import Schema
from .validation import normalize_tag

MetadataKind = Literal["text", "number", "date"]
MetadataValue = str | int | float

DATE_PATTERN = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d:?\d\d)?)?", re.ASCII
)
_DATE_FIELDS_PATTERN = re.compile(r"(\d{4})-?(\d\d)?-?(\d\d)?[T ]?(\d\d)?:?(\d\d)?:?(\d\d)?")

_Interval = tuple[float, float]

_OPERATOR_PATTERN = re.compile(r"!=|<=|>=|==|[=<>]")
_VALUE_PATTERN = re.compile(r'\s*(?:"((?:[^"]|"")*)"\s*|([^,]*))(,|\Z)')
_PARTIAL_DATE_PATTERN = re.compile(r"\d{4}(-\d\d)?", re.ASCII)


class ImportedMetadata(Schema):
    """The result of importing a metadata table."""

    rows: int
    skipped: int
    """The number of rows that named no image."""
    columns: dict[str, MetadataKind]
    """The collection's columns after the import."""
    warnings: list[str]


@dataclass(frozen=True)
class Condition:
    """A filter that a cell passes if its number is in one of `intervals` or, if `negated`, in none.

    An empty cell never passes. `column` is an index into the collection's metadata columns.
    """

    column: int
    intervals: tuple[_Interval, ...]
    negated: bool = False


def encode_cell(kind: str, cell: str | None, padding: str = "0") -> float:
    """Return the number that represents `cell` in a search, or NaN if it is empty.

    Dates keep their order, and their missing digits are filled with `padding`. Text is hashed to 53 bits, so its number
    is stable only within one process.
    """
    if not cell:
        return math.nan
    if kind == "number":
        return float(cell)
    if kind == "date" and (match := _DATE_FIELDS_PATTERN.match(cell)):
        return float("".join(match.groups(2 * padding)))
    return hash(cell) & (2**53 - 1)


def parse_cells(columns: Mapping[str, str], cells: Sequence[str]) -> dict[str, MetadataValue]:
    """Return the non-empty `cells` by column name, with numbers parsed. `columns` maps names to kinds."""
    return {
        name: cell if kind != "number" else int(cell) if cell.lstrip("-").isdigit() else float(cell)
        for (name, kind), cell in zip(columns.items(), cells, strict=False)
        if cell
    }


def find_metadata_column(columns: Mapping[str, str], name: str) -> str | None:
    """Return the key of `columns` that matches `name`, ignoring case and spacing, or None."""
    return (
        name
        if name in columns
        else next((column for column in columns if normalize_tag(column) == normalize_tag(name)), None)
    )


def get_metadata_column_index(columns: Mapping[str, str], name: str) -> int:
    """Return the index of the column that matches `name`. Raise InputError if there is none."""
    if (column_name := find_metadata_column(columns, name)) is None:
        hint = (
            f"The columns are: {', '.join(columns)}." if columns else "`kinspace import metadata` adds some."
        )
        raise InputError(f'there is no column "{name[:200].strip()}". {hint}')
    return list(columns).index(column_name)


def format_equality_condition(column: str, values: Iterable[object]) -> str:
    """Return the text of the condition that `column` equals one of `values`, quoted to be read literally."""
    return f"{column}=" + ",".join('"{}"'.format(str(value).replace('"', '""')) for value in values)


def parse_condition(text: str, columns: Mapping[str, str]) -> Condition:
    """Parse the condition `text`. `columns` maps the collection's column names to their kinds."""
    text = unicodedata.normalize("NFC", text)
    # A column name may itself contain an operator.
    operators = list(_OPERATOR_PATTERN.finditer(text[:1000]))[:10]
    if not operators:
        raise InputError(f'"{text[:200]}" is not a condition. Write it as colour=red,blue or price=10..20.')
    operator = next(
        (match for match in operators if find_metadata_column(columns, text[: match.start()])), operators[0]
    )
    column = get_metadata_column_index(columns, text[: operator.start()])
    name, kind = list(columns.items())[column]
    try:
        intervals = [
            _parse_interval(kind, operator[0], value, is_quoted)
            for value, is_quoted in _split_values(text[operator.end() :])
        ]
        if len(intervals) > 1 and operator[0][0] in "<>":
            raise InputError(f"{operator[0]} takes one value. Write decimals with a point.")
    except InputError as error:
        raise InputError(f'the condition on "{name}": {error}') from None
    return Condition(column, tuple(sorted(intervals)), operator[0] == "!=")


def _split_values(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each comma-separated value in `text`, and whether it was in double quotes."""
    for match in _VALUE_PATTERN.finditer(text):
        value = match[2] if match[1] is None else match[1].replace('""', '"')
        yield value.strip(), match[1] is not None
        if not match[3]:
            return


def _parse_interval(kind: str, operator: str, value: str, is_quoted: bool) -> _Interval:
    """Return the closed interval of encoded cells that `operator` and `value` select, before any negation."""
    if not value:
        raise InputError("a value is missing.")
    is_range = ".." in value and not is_quoted
    if kind == "text" and (is_range or operator[0] in "<>"):
        raise InputError(
            "the column contains text, which has no ranges. Put a value that has .. in double quotes."
        )
    if is_range and operator[0] not in "<>":
        first, _, last = map(str.strip, value.partition(".."))
        low, high = (
            _parse_bounds(kind, first)[0] if first else -math.inf,
            _parse_bounds(kind, last)[1] if last else math.inf,
        )
        if low > high:
            raise InputError(f"the range {value} is empty. Put its lower end first.")
        return low, high
    low, high = _parse_bounds(kind, value)
    return {
        "<": (-math.inf, math.nextafter(low, -math.inf)),
        "<=": (-math.inf, high),
        ">": (math.nextafter(high, math.inf), math.inf),
        ">=": (low, math.inf),
    }.get(operator, (low, high))


def _parse_bounds(kind: str, value: str) -> _Interval:
    """Return the lowest and highest encoding of `value`. A year, month or day covers all the times in it."""
    if kind == "date" and not (DATE_PATTERN.fullmatch(value) or _PARTIAL_DATE_PATTERN.fullmatch(value)):
        raise InputError(f'"{value[:200]}" is not a date. Write it as 2024, 2024-06 or 2024-06-30.')
    try:
        low, high = encode_cell(kind, value), encode_cell(kind, value, "9")
    except ValueError:
        low = high = math.nan
    if math.isnan(low):
        raise InputError(f'"{value[:200]}" is not a number.')
    return low, high
