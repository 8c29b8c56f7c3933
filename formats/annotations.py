"""Parsers for tables that annotate images with tags, groups or metadata."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ..core import limits
from ..core.errors import InputError, LimitError, build_line_error
from ..core.metadata import DATE_PATTERN, find_metadata_column
from ..core.validation import normalize_tag
from .image_names import NameIndex, RawNamesFile
from .image_tables import (
    find_name_column,
    list_data_columns,
    read_image_table,
    resolve_row_name,
    resolve_row_names,
)
from .tables.cells import check_table_size, parse_integer_cell, quote_cell, unescape_formula
from .tables.table import MISSING_CELL_VALUES, Table, read_numbers
from .tables.text import parse_list_cell

TagLabels = dict[str, dict[str, bool]]
"""Labels by tag, then by image name. An image that is absent under a tag is unknown for that tag."""

_TAG_HEADINGS = ("tag", "tags", "label", "labels", "class", "classes", "category", "categories", "keywords")
_YES = {"1", "yes", "y", "true", "t", "x", "✓"}
_NO = {"0", "no", "n", "false", "f"}
_UNKNOWN = {"?", "na", "n/a", "#n/a", "nan"}

_GROUP_HEADINGS = ("group", "groups", "group id", "group name")

# A leading zero, or more digits than a float can represent, marks an identifier.
_NUMBER_PATTERN = re.compile(r"[-−]?(?:0|[1-9]\d{0,14})(?:[.,]\d+)?(?:(?<=\d)[eE][-+]\d{1,3})?", re.ASCII)
_PATTERNS_BY_KIND = {"number": _NUMBER_PATTERN, "date": DATE_PATTERN}
# A single comma or point may be the decimal mark.
_GROUPED_NUMBER_PATTERN = re.compile(
    r"[-−]?[1-9]\d{0,2}(?P<mark>\s|[.,](?=.*[.,]))\d{3}(?:(?P=mark)\d{3})*(?:(?!(?P=mark))[.,]\d+)?"
)
_SAMPLE_ROW_COUNT = 1000


@dataclass(frozen=True)
class MetadataTable:
    """A parsed table of user-defined metadata, with one row per image in `names`."""

    names: list[str]
    cells: dict[str, list[str]]
    """Values by column heading. A missing value is an empty string."""
    kinds: dict[str, str]
    """"number", "date" or "text", by column heading."""
    skipped: int
    """The number of rows that were dropped because they match no single image."""
    warnings: list[str]


def read_labels(
    file: str, data: bytes, images: NameIndex, names_file: RawNamesFile | None = None
) -> tuple[list[str], TagLabels]:
    """Parse a table of tags, and return the image names that it contains and their labels.

    The table has one row per image and tag, lists of tags in its cells, or one yes/no column per tag.
    """
    table = read_image_table(file, data, images, names_file, _TAG_HEADINGS, short_rows=True)
    headed_columns = table.find_columns(*_TAG_HEADINGS)
    column = find_name_column(table, excluded=headed_columns)
    tag_columns = headed_columns or list_data_columns(table, column)
    if not tag_columns:
        raise build_line_error(file, table.header_line, 'the table has no tags. Add a column headed "tags".')
    if table.header is None and len(tag_columns) > 1 and _is_boolean_column(table.columns[tag_columns[0]]):
        cause = 'the columns have no headings. Head each with its tag, or save the tags beside the matrix as "columns".'
        raise build_line_error(file, table.header_line, cause)
    if headed_columns or (
        len(tag_columns) == 1 and not (table.header and _is_boolean_column(table.columns[tag_columns[0]]))
    ):
        names = [resolve_row_name(table, column, row, images) for row in range(len(table.lines))]
        return list(dict.fromkeys(names)), _parse_tag_lists(table, tag_columns, names)
    names = resolve_row_names(table, column, images, "tags")
    return names, _parse_boolean_columns(table, tag_columns, names)


def _is_boolean_column(cells: Sequence[str]) -> bool:
    return set(map(_normalize_cell, set(cells))) <= {"", *_YES, *_NO, *_UNKNOWN}


def _normalize_cell(cell: str) -> str:
    """Return `cell` case-folded, or as an integer's text: programs write 1 as 1.0, 1,0 or 1.000e+00."""
    number = parse_integer_cell(cell.replace(",", "."))
    return cell.casefold() if number is None else str(number)


def _parse_tag_lists(table: Table, columns: list[int], names: list[str]) -> TagLabels:
    """Parse `columns` whose cells list tags. `names` holds the image name of each row."""
    spellings: dict[str, str] = {}
    images_by_tag: dict[str, set[str]] = {}
    unknown_images = set()
    for column in columns:
        for name, cell in zip(names, table.columns[column], strict=True):
            if cell.casefold() in _UNKNOWN:
                unknown_images.add(name)
                continue
            for tag in _split_tags(cell):
                images_by_tag.setdefault(spellings.setdefault(normalize_tag(tag), tag), set()).add(name)
    if not images_by_tag:
        raise build_line_error(
            table.file, table.header_line, f"{table.describe_column(columns[0])} holds no tag."
        )
    _check_tag_count(table, len(images_by_tag))
    check_table_size(table.file, row_count=len(set(names)), column_count=len(images_by_tag))
    names = list(dict.fromkeys(names))
    return {
        tag: {
            name: name in tagged_images
            for name in names
            if name in tagged_images or name not in unknown_images
        }
        for tag, tagged_images in images_by_tag.items()
    }


def _split_tags(cell: str) -> list[str]:
    if (items := parse_list_cell(cell)) is not None:
        cell = "|".join(items)
    is_bracketed = cell.startswith("[") and cell.endswith("]")
    parts = re.split(r"[,;|\n]", cell[1:-1] if is_bracketed else unescape_formula(cell))
    tags = (" ".join(part.split()) for part in parts)
    return [tag for tag in tags if tag]


def _parse_boolean_columns(table: Table, columns: list[int], names: list[str]) -> TagLabels:
    """Parse `columns` of yes/no values, each headed by its tag. `names` holds the image name of each row."""
    _check_tag_count(table, len(columns))
    labels: TagLabels = {}
    for column in columns:
        tag = " ".join(unescape_formula(table.header[column]).split()) if table.header else ""
        if not tag or normalize_tag(tag) in map(normalize_tag, labels):
            cause = f'{table.describe_column(column)} needs a heading of its own: its tag, or "tags" above lists of tags.'
            raise build_line_error(table.file, table.header_line, cause)
        normalized_cells = {cell: _normalize_cell(cell) for cell in dict.fromkeys(table.columns[column])}
        cells = [normalized_cells[cell] for cell in table.columns[column]]
        for cell in normalized_cells:
            if not _is_boolean_column([cell]):
                row = table.columns[column].index(cell)
                cause = f"{quote_cell(cell)} in {table.describe_column(column)} is neither yes nor no."
                raise table.make_row_error(
                    row, f'{cause} If the column holds tags, head it "tags". If remarks, delete it.'
                )
        # In a column without an explicit "no", only positives were marked, so a blank cell is a negative.
        negative_values = _NO if _NO.intersection(cells) else {""}
        labels[tag] = {
            name: cell in _YES
            for name, cell in zip(names, cells, strict=True)
            if cell in _YES or cell in negative_values
        }
    return labels


def _check_tag_count(table: Table, tag_count: int) -> None:
    if tag_count > limits.MAX_TAGS:
        raise LimitError(f"{table.file}: {tag_count:,} tags are past the limit of {limits.MAX_TAGS:,}.")


def read_groups(
    file: str, data: bytes, images: NameIndex, names_file: RawNamesFile | None = None
) -> dict[str, str]:
    """Parse a table of groups, and return each image's group label, which is empty for an image in no group."""
    table = read_image_table(file, data, images, names_file, _GROUP_HEADINGS)
    headed_columns = table.find_columns(*_GROUP_HEADINGS)[:1]
    names_column = find_name_column(table, excluded=headed_columns)
    columns = headed_columns or list_data_columns(table, names_column)
    if len(columns) != 1:
        cause = 'it is not clear which column holds the groups. Head it "group", and the names "image".'
        raise build_line_error(file, table.header_line, cause)
    # Merging two groups by mistake is harmless, but splitting one would inflate the validation scores.
    labels = map(normalize_tag, table.columns[columns[0]])
    return dict(zip(resolve_row_names(table, names_column, images, "a group"), labels, strict=True))


def read_metadata(
    file: str,
    data: bytes,
    images: NameIndex,
    names_file: RawNamesFile | None = None,
    *,
    known_kinds: Mapping[str, str],
    text_headings: Collection[str] = (),
    skip_missing: bool = False,
) -> MetadataTable:
    """Parse a table of metadata, inferring the kind of each new column.

    `known_kinds` maps the headings of previously imported columns to their kinds. Columns in `text_headings` are text
    whatever they contain. With `skip_missing`, rows that match no image are dropped instead of raising an error.
    """
    table = read_image_table(file, data, images, names_file)
    names_column = _detect_names_column(table, images)
    headings, row_count = _map_headings(table, names_column, known_kinds), len(table.lines)
    if skip_missing:
        table = _drop_unmatched_rows(table, names_column, images)
    cells, kinds, warnings = {}, {}, []
    for heading, column in headings.items():
        is_forced_text = any(
            find_metadata_column({heading: ""}, text_heading) for text_heading in text_headings
        )
        kind = (
            "text"
            if is_forced_text
            else known_kinds.get(heading) or _infer_column_kind(table, column, warnings)
        )
        if kind:
            cells[heading], kinds[heading] = _parse_cells(table, column, kind), kind
    return MetadataTable(
        resolve_row_names(table, names_column, images, "metadata"),
        cells,
        kinds,
        row_count - len(table.lines),
        warnings,
    )


def _detect_names_column(table: Table, images: NameIndex) -> int:
    """Return the index of the column of image names. In a catalogue, "name" and "id" often refer to the product."""
    default_column = find_name_column(table)
    match_counts = {
        column: sum(images.find(cell) is not None for cell in table.columns[column][:_SAMPLE_ROW_COUNT])
        for column in dict.fromkeys(
            [default_column, *range(min(len(table.columns), limits.MAX_METADATA_COLUMNS))]
        )
    }
    return default_column if match_counts[default_column] else max(match_counts, key=match_counts.__getitem__)


def _map_headings(table: Table, names_column: int, known_kinds: Mapping[str, str]) -> dict[str, int]:
    """Return the index of each metadata column by heading, spelled as in `known_kinds` if it is there."""
    header, data_columns, columns_by_heading = (
        table.header or [""] * len(table.columns),
        list_data_columns(table, names_column),
        {},
    )
    if len(header) > limits.MAX_METADATA_COLUMNS + 2:
        raise LimitError(f"{table.file}: metadata takes at most {limits.MAX_METADATA_COLUMNS} columns.")
    for column, raw_heading in enumerate(header):
        heading = unicodedata.normalize("NFC", " ".join(raw_heading.split()))
        if column == names_column or not (heading or (column in data_columns and any(table.columns[column]))):
            continue
        if not heading or not heading.isprintable() or find_metadata_column(columns_by_heading, heading):
            raise build_line_error(
                table.file, table.header_line, f"{table.describe_column(column)} needs a heading of its own."
            )
        columns_by_heading[find_metadata_column(known_kinds, heading) or heading] = column
    if not columns_by_heading:
        raise build_line_error(table.file, table.header_line, "there is no column beside the images' names.")
    return columns_by_heading


def _drop_unmatched_rows(table: Table, names_column: int, images: NameIndex) -> Table:
    """Drop the rows that match no image. If none matches, keep the first row so that its error is reported."""
    kept_rows = [row for row, cell in enumerate(table.columns[names_column]) if images.find(cell)] or [0]
    columns = [[cells[row] for row in kept_rows] for cells in table.columns]
    return replace(table, columns=columns, lines=[table.lines[row] for row in kept_rows])


def _infer_column_kind(table: Table, column: int, warnings: list[str]) -> str | None:
    """Return the kind of `column`, or None if it is empty, so that a later table can still determine its kind.

    Append to `warnings` if a minority of cells prevents the column from being numbers or dates.
    """
    cells = table.columns[column]
    values = {cell for cell in set(cells) if cell.casefold() not in MISSING_CELL_VALUES}
    for kind, pattern in _PATTERNS_BY_KIND.items():
        mismatches = {cell for cell in values if not pattern.fullmatch(_strip_thousands_separators(cell))}
        if values and not mismatches:
            return kind
        if 2 * len(mismatches) < len(values):
            row = next(row for row, cell in enumerate(cells) if cell in mismatches)
            cause = (
                f"{quote_cell(cells[row])} is not a {kind}, "
                f"so {table.describe_column(column)} is text, and takes no ranges."
            )
            warnings.append(str(table.make_row_error(row, cause)))
    return "text" if any(cells) else None


def _parse_cells(table: Table, column: int, kind: str) -> list[str]:
    """Validate the cells of `column` against `kind`, and return them in canonical form."""
    cells, label = table.columns[column], table.describe_column(column)
    if kind == "text":
        for row, cell in enumerate(cells):
            if len(cell) > limits.MAX_METADATA_LENGTH or "\0" in cell:
                cause = f"the cell in {label} holds a NUL, or more than {limits.MAX_METADATA_LENGTH:,} characters."
                raise table.make_row_error(row, cause)
        return [unicodedata.normalize("NFC", cell) for cell in cells]
    hint = "To keep the column as it is written, name it with --text."
    cells = [
        "" if cell.casefold() in MISSING_CELL_VALUES else _strip_thousands_separators(cell) for cell in cells
    ]
    for row, cell in enumerate(cells):
        if cell and not _PATTERNS_BY_KIND[kind].fullmatch(cell):
            raise table.make_row_error(
                row, f"{quote_cell(cell)} is not a {kind}, as the earlier values of {label} are. {hint}"
            )
    if kind == "date":
        return cells
    try:
        read_numbers(replace(table, columns=[cells] * (column + 1)), [column], allow_missing=True)
    except InputError as error:
        raise InputError(f"{error} {hint}") from error
    return [cell.replace(",", ".").replace("−", "-") for cell in cells]


def _strip_thousands_separators(cell: str) -> str:
    """Return `cell` without its thousands separators, if they are unambiguous."""
    match = _GROUPED_NUMBER_PATTERN.fullmatch(cell)
    return cell.replace(match["mark"], "") if match else cell
