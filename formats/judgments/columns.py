"""Assignment of roles to the columns of a judgments table, by heading or by the user's `--column` mapping.

The respondent and id columns, which answers and ratings share, are also parsed here.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from ...core.arrays import Indices, Vector
from ...core.errors import InputError, build_line_error
from ...core.schemas.imports import ReadingOptions
from ..tables.cells import (
    check_table_size,
    is_index_sequence,
    normalize_heading,
    parse_integer_cell,
    quote_cell,
)
from ..tables.table import Table
from ..tables.text import extract_json_field
from .references import NULL_VALUES, factorize_cells
from .types import combine_hashes, hash_strings

ColumnsByRole = dict[str, list[int]]
"""The column indices of each role that the table has."""

SCREEN_PLACEHOLDER = "{n}"
_FILE_SUFFIX_PATTERN = r"file(?:name)?|path|url"
_SUFFIX_PATTERN = rf"(?P<ending>{_FILE_SUFFIX_PATTERN}|image|img|name|index|idx|id)?"
_MTURK_PREFIX_PATTERN = re.compile(r"^(?:Input|Answer)\.")
_POSITION_PATTERN = re.compile(
    r"\d+|left|right|first|second|from|to|(?<=option)[a-z]$|(?<=image)[ab]$|^[abij]$"
)
_MAX_LISTED_CELLS = 30


@dataclass(frozen=True)
class ColumnRole:
    """A role that columns can have, and the headings that identify it."""

    heading_pattern: str = "(?!)"
    """A regular expression for the headings of this role, in lower case and without "_.-"."""
    is_multicolumn: bool = False
    """True if more than one column may have this role."""
    has_images: bool = False
    """True if the column holds images, so that its heading may have a suffix as in "left_path" and "left_id"."""

    def match(self, heading: str) -> re.Match[str] | None:
        """Match `heading` against this role. The match has the groups "stem" and "ending"."""
        suffix_pattern = _SUFFIX_PATTERN if self.has_images else "(?P<ending>)"
        return re.fullmatch(
            f"(?P<stem>{self.heading_pattern}){suffix_pattern}",
            normalize_heading(_MTURK_PREFIX_PATTERN.sub("", heading)),
        )


AUTHOR_ROLES = {
    "respondent": ColumnRole(
        "(?:respondent|worker|subject|participant|user|rater|annotator)(?:id)?|puid|prolificpid"
    ),
    # A bare "id" is usually a row number, which two batches of answers would share.
    "id": ColumnRole("(?:answer|response|rating|assignment)id", is_multicolumn=True),
}


@dataclass(frozen=True)
class Authors:
    """The respondent and id of each of a table's n rows."""

    respondents: list[str]
    respondent: Indices
    """int32 (n,): an index into `respondents`, or -1."""
    keys: Vector
    """uint64 (n,): a hash of the respondent and the id."""
    identified: Vector
    """bool (n,): True if the row has a respondent or an id."""


def apply_column_mapping(
    table: Table, roles: Mapping[str, ColumnRole], options: ReadingOptions
) -> tuple[Table, ColumnsByRole]:
    """Apply `options.where` and `options.columns` to `table`.

    Return the matching rows, reshaped to one screen per row, and the columns of the roles that the user mapped.
    """
    for role in options.columns.keys() - roles.keys():
        raise InputError(f"--column has no role {quote_cell(role)}. The roles are {', '.join(roles)}.")
    table = _filter_rows(table, options.where)
    screens = [
        {
            role: _resolve_mapping(table, mapping.replace(SCREEN_PLACEHOLDER, number))
            for role, mapping in options.columns.items()
        }
        for number in _find_screen_numbers(table, options.columns.values())
    ]
    columns: ColumnsByRole = {}
    header = list(table.header or [""] * len(table.columns))
    check_table_size(
        table.file, row_count=len(table.lines) * len(screens), column_count=sum(map(len, screens[0].values()))
    )
    cells = list(table.columns)
    if screens[1:]:
        mapped_indices = {index for screen in screens for matches in screen.values() for index, *_ in matches}
        blank = [""] * (len(table.lines) * len(screens))
        cells = [
            blank if index in mapped_indices else list(column) * len(screens)
            for index, column in enumerate(cells)
        ]
    for role in options.columns:
        matches = [screen[role] for screen in screens]
        if len(set(map(len, matches))) > 1 or (len(matches[0]) > 1 and not roles[role].is_multicolumn):
            requirement = "as many columns for each screen" if roles[role].is_multicolumn else "one column"
            raise make_header_error(
                table, f"--column {role}={options.columns[role]} must name {requirement}."
            )
        columns[role] = []
        for screen_columns in zip(*matches, strict=True):
            index, heading, _ = screen_columns[0]
            if index is None:
                index = len(cells)
                header.append(heading)
                cells.append([])
            cells[index] = [cell for *_, column in screen_columns for cell in column]
            columns[role].append(index)
    new_header = header if any(header) else None
    return replace(table, header=new_header, columns=cells, lines=table.lines * len(screens)), columns


def _filter_rows(table: Table, where: Mapping[str, str]) -> Table:
    for heading, value in where.items():
        cells = _resolve_mapping(table, heading or "?")[0][2]
        accepted_values = {part.strip().casefold() for part in (value, *value.split(","))}
        mask = [cell.casefold() in accepted_values for cell in cells]
        if not any(mask):
            cause = f"no row passes --where {heading}={value}. The column holds {_format_cells(dict.fromkeys(cells))}."
            raise make_header_error(table, cause)
        columns = [list(compress(column, mask)) for column in table.columns]
        table = replace(table, columns=columns, lines=list(compress(table.lines, mask)))
    return table


def _find_screen_numbers(table: Table, mappings: Iterable[str]) -> list[str]:
    """Return the values of {n} in the headings of a table that has several screens in each row."""
    for heading in (
        part for mapping in mappings for part in mapping.split(",") if SCREEN_PLACEHOLDER in part
    ):
        matches = map(_compile_heading_pattern(heading).fullmatch, table.header or [])
        if numbers := {match[1] for match in matches if match}:
            return sorted(numbers, key=_compute_natural_sort_key)
    return [SCREEN_PLACEHOLDER]


def _compile_heading_pattern(heading: str) -> re.Pattern[str]:
    pattern = re.escape(heading.strip()).replace(re.escape(SCREEN_PLACEHOLDER), r"(\d+)")
    # Screen 1 must not match "option10_a" with "option1*".
    return re.compile(re.sub(r"(?<=\d)\\\*", r"(?!\\d)\\*", pattern).replace(r"\*", ".*"), re.IGNORECASE)


def _resolve_mapping(table: Table, mapping: str) -> list[tuple[int | None, str, list[str]]]:
    """Return the index, heading and cells of each column in `mapping`. The index is None for a JSON field."""
    header = table.header or [""] * len(table.columns)
    columns: list[tuple[int | None, str, list[str]]] = []
    for heading in (
        [mapping] if mapping and mapping in header else filter(None, map(str.strip, mapping.split(",")))
    ):
        exact = [index for index, other in enumerate(header) if other == heading]
        indices = exact or table.find_columns(heading)
        if not indices and "*" in heading:
            wildcard_matches = [
                index
                for index, other in enumerate(header)
                if _compile_heading_pattern(heading).fullmatch(other)
            ]
            indices = sorted(wildcard_matches, key=lambda index: _compute_natural_sort_key(header[index]))
        if not indices and heading.isdecimal() and 1 <= int(heading) <= len(header):
            indices = [int(heading) - 1]
        columns += [(index, header[index], list(table.columns[index])) for index in indices]
        if not indices:
            columns.append((None, heading, _extract_field_column(table, heading)))
    return columns


def _extract_field_column(table: Table, heading: str) -> list[str]:
    """Return the cells for a heading such as "response.Q0": the field "Q0" of the JSON in the column "response"."""
    for column, column_heading in enumerate(table.header or []):
        if heading.startswith(f"{column_heading}."):
            cells = list(table.columns[column])
            for key in heading.removeprefix(f"{column_heading}.").split("."):
                cells = [extract_json_field(cell, key) for cell in cells]
            if any(cells):
                return cells
    # MTurk's and jsPsych's own columns come first, so list the last headings, which are the user's.
    no_header_hint = f"The table has no header, so give a number from 1 to {len(table.columns)}."
    hint = (
        f"The headings are {_format_cells(table.header[-_MAX_LISTED_CELLS:])}."
        if table.header
        else no_header_hint
    )
    raise make_header_error(table, f"no column is headed {quote_cell(heading)}. {hint}")


def _format_cells(cells: Collection[str]) -> str:
    return ", ".join(quote_cell(cell[:40]) for cell in list(cells)[:_MAX_LISTED_CELLS])


def infer_roles(
    table: Table,
    roles: Mapping[str, ColumnRole],
    explicit_columns: ColumnsByRole,
    skipped_roles: Collection[str] = (),
) -> ColumnsByRole:
    """Return `explicit_columns` with the roles inferred from the other headings. An empty mapping disables a role."""
    assigned = {column for columns in explicit_columns.values() for column in columns}
    unassigned = {
        column: heading for column, heading in enumerate(table.header or []) if column not in assigned
    }
    inferred_columns = {
        name: _match_role_columns(table, name, role, unassigned)
        for name, role in roles.items()
        if name not in {*explicit_columns, *skipped_roles}
    }
    return {name: columns for name, columns in (inferred_columns | explicit_columns).items() if columns}


def _match_role_columns(
    table: Table, name: str, role: ColumnRole, unassigned: Mapping[int, str]
) -> list[int]:
    """Return the `unassigned` columns whose headings match `role`. Raise InputError if they are ambiguous."""
    matches = {column: match for column, heading in unassigned.items() if (match := role.match(heading))}
    # salmon has "left" for an index and "left_filename" for the name.
    file_stems = {
        match["stem"]
        for match in matches.values()
        if re.fullmatch(_FILE_SUFFIX_PATTERN, match["ending"] or "")
    }
    stems = {
        column: match["stem"]
        for column, match in matches.items()
        if match["stem"] not in file_stems or re.fullmatch(_FILE_SUFFIX_PATTERN, match["ending"] or "")
    }
    families = {_POSITION_PATTERN.sub("", stem) for stem in stems.values()}
    if len(stems) > 1 and not (
        role.is_multicolumn and len(families) == 1 and len({*stems.values()}) == len(stems)
    ):
        conflicting_headings = " and ".join(quote_cell(unassigned[column]) for column in stems)
        raise make_header_error(
            table,
            f"{conflicting_headings} could each be {quote_cell(name)}. Choose with --column {name}=HEADING.",
        )
    return sorted(stems, key=lambda column: _compute_natural_sort_key(stems[column]))


def _compute_natural_sort_key(heading: str) -> str:
    """Return a key that sorts "option2" before "option10"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), heading)


def list_unassigned_columns(table: Table, columns: ColumnsByRole) -> list[int]:
    """Return the indices of the columns that have no role, excluding the row labels that pandas and R write."""
    assigned = {column for role_columns in columns.values() for column in role_columns}
    header = table.header or []
    may_have_row_labels = len(header) > 1 and all(header[1:])
    if may_have_row_labels and (
        not header[0]
        or (table.find_columns("index", "id")[:1] == [0] and is_index_sequence(table.columns[0]))
    ):
        assigned.add(0)
    return [column for column in range(len(table.columns)) if column not in assigned]


def list_option_headings(options: ReadingOptions) -> list[str]:
    """Return the headings that `options` mention. Numbers are column positions, and are omitted."""
    mapped_headings = [heading for headings in options.columns.values() for heading in headings.split(",")]
    return [
        heading for heading in (*mapped_headings, *options.where) if heading and not heading.strip().isdigit()
    ]


def make_header_error(table: Table, cause: str) -> InputError:
    """Return an InputError that reports `cause` at the header line of `table`."""
    return build_line_error(table.file, table.header_line, cause)


def read_authors(table: Table, columns: ColumnsByRole) -> Authors:
    """Parse the columns that have the roles "respondent" and "id"."""
    respondents, respondent = _encode_identifiers(table, columns.get("respondent", []))
    ids, id_indices = _encode_identifiers(table, columns.get("id", []))
    keys = combine_hashes(hash_strings([*respondents, ""])[respondent], hash_strings([*ids, ""])[id_indices])
    return Authors(respondents, respondent, keys, (respondent >= 0) | (id_indices >= 0))


def compute_respondent_key(respondent: str) -> Vector:
    """Return the value of `Authors.keys` for `respondent` in a table that has no id column."""
    return combine_hashes(hash_strings([respondent]), hash_strings([""]))


def _encode_identifiers(table: Table, columns: list[int]) -> tuple[list[str], Indices]:
    """Return the sorted distinct identifiers in `columns`, and each row's index into them, or -1."""
    if not columns:
        return [], np.full(len(table.lines), -1, np.int32)
    rows = zip(*(table.columns[column] for column in columns), strict=True)
    codes, cells = factorize_cells(list(map("\t".join, rows)))
    labels = list(map(normalize_identifier, cells))
    unique_labels = sorted(set(labels) - {""})
    indices = {label: index for index, label in enumerate(unique_labels)}
    return unique_labels, np.array([indices.get(label, -1) for label in labels], np.int32)[codes]


def normalize_identifier(cell: str) -> str:
    """Return the identifier in `cell` in canonical form, or an empty string for a missing value."""
    # One blank makes pandas write a column of whole numbers as floats.
    if cell.endswith(".0") and parse_integer_cell(cell) is not None:
        return cell.removesuffix(".0")
    return "" if cell.casefold() in NULL_VALUES else unicodedata.normalize("NFC", cell.strip())
