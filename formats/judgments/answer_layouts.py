"""Detection of the column layout of an answers table, and parsing of the choices in its cells.

A cell identifies one of a screen's options by its image, by its position or by its column's heading.
"""

import re
from dataclasses import dataclass

import numpy as np

from ...core.arrays import Matrix
from ...core.errors import InputError
from ...core.schemas.imports import AnswerOptions, TripletOrder
from ..image_names import NameIndex
from ..tables.cells import normalize_heading, parse_integer_cell, quote_cell
from ..tables.table import Table, read_table
from .columns import (
    AUTHOR_ROLES,
    ColumnRole,
    ColumnsByRole,
    apply_column_mapping,
    infer_roles,
    list_option_headings,
    list_unassigned_columns,
    make_header_error,
)
from .references import NULL_VALUES, ImageEncoder, TokenMatrix
from .types import QuestionKind

_OPTION_PATTERN = r"left|right|(?:option|candidate|image|img|item|stimulus)\d+|option[a-z]"
ANSWER_ROLES = {
    "anchor": ColumnRole("anchor|probe|head|ref|reference|query|target", has_images=True),
    "shown": ColumnRole(
        rf"{_OPTION_PATTERN}|shown\d*|options|choices|candidates", is_multicolumn=True, has_images=True
    ),
    "chosen": ColumnRole(
        r"(?:chosen|choice|selected|near)\d*|winner|closer|positive|response|answer(?!id)",
        is_multicolumn=True,
        has_images=True,
    ),
    "far": ColumnRole(r"far\d*|farther|loser|negative", is_multicolumn=True, has_images=True),
    "ranked": ColumnRole(r"ranking|ranked\d*|rank\d+", is_multicolumn=True),
    "ranks": ColumnRole(f"(?:{_OPTION_PATTERN})rank", is_multicolumn=True),
    "votes": ColumnRole(f"(?:{_OPTION_PATTERN})votes?|votes?(?:left|right)", is_multicolumn=True),
    "holds": ColumnRole(),
    "odd": ColumnRole("odd|oddone|oddoneout", has_images=True),
    "central": ColumnRole("central|mostcentral", has_images=True),
    "count": ColumnRole("counts?|weight"),
    "catch": ColumnRole("(?:is)?catch(?:trial)?"),
    "adaptive": ColumnRole("adaptive"),
    "expected": ColumnRole("expected", is_multicolumn=True, has_images=True),
    **AUTHOR_ROLES,
}
RESPONSE_ROLES = ("chosen", "ranked", "ranks", "votes", "holds", "odd", "central")
"""The roles whose columns hold the response. A table has one of them."""

_ROLES_BY_ORDER: dict[TripletOrder, tuple[str, str, str]] = {
    "anchor-near-far": ("anchor", "chosen", "far"),
    "odd-last": ("shown", "shown", "odd"),
    "odd-first": ("odd", "shown", "shown"),
    "central-first": ("central", "shown", "shown"),
}
_USUAL_HEADINGS = (
    "anchor",
    "probe",
    "head",
    "reference",
    "ref_path",
    "left",
    "image1",
    "odd",
    "trial_type",
    "HITId",
)
_THINGS_HEADINGS = ("image1", "image2", "image3", "choice")
_FOOD_100_PATTERN = re.compile(rb"\W*images/[^;\s]+\.jpg(?: *; +images/[^;\s]+\.jpg){2}\s")

SKIP_VALUES = {*NULL_VALUES, "skip", "skipped", "tie", "equal", "same"}


@dataclass(frozen=True)
class AnswerLayout:
    """An answers table with the role of each of its columns."""

    table: Table
    columns: ColumnsByRole
    choice: str | None
    """The meaning of a number in the response column, if `--choice` or the headings determine it.

    "things" means "from-1", unless the column contains names.
    """

    @property
    def response_role(self) -> str:
        """The member of `RESPONSE_ROLES` that the table has."""
        return next(role for role in RESPONSE_ROLES if role in self.columns)

    @property
    def kind(self) -> QuestionKind:
        """The type of question that the table's screens ask."""
        return (
            QuestionKind.PROBE
            if "anchor" in self.columns
            else QuestionKind.CENTRAL
            if "central" in self.columns
            else QuestionKind.ODD
        )


def read_answer_layout(file: str, data: bytes, images: NameIndex, options: AnswerOptions) -> AnswerLayout:
    """Read an answers table and assign roles to its columns. Raise InputError if they are ambiguous."""
    headings = [*_USUAL_HEADINGS, *list_option_headings(options)]
    table, explicit_columns = apply_column_mapping(
        read_table(file, data, headings, is_name=images.find), ANSWER_ROLES, options
    )
    skipped_roles = [*RESPONSE_ROLES] if any(explicit_columns.get(role) for role in RESPONSE_ROLES) else []
    skipped_roles += ["anchor"] if explicit_columns.get("odd") or explicit_columns.get("central") else []
    columns = infer_roles(table, ANSWER_ROLES, explicit_columns, skipped_roles)
    response_roles = [role for role in RESPONSE_ROLES if role in columns]
    if len(response_roles) > 1:
        conflicting_labels = " and ".join(table.describe_column(columns[role][0]) for role in response_roles)
        hint = " or ".join(f"--column {role}=HEADING" for role in response_roles)
        raise make_header_error(
            table, f"{conflicting_labels} each say what was answered. Give just one of {hint}."
        )

    choice = options.choice
    if (
        "anchor" not in columns
        and len(table.find_columns(*_THINGS_HEADINGS)) == 4
        and "chosen" not in explicit_columns
        and "chosen" in columns
    ):
        columns["odd"] = columns.pop("chosen")
        choice = choice or "things"
    elif columns.get("chosen") == table.find_columns("winner"):
        choice = choice or ("item" if table.find_columns("head") else None)
    if not _has_required_roles(columns):
        columns = _assign_roles_by_order(
            table, columns, options.order or ("anchor-near-far" if _FOOD_100_PATTERN.match(data) else None)
        )
    layout = AnswerLayout(table, columns, choice)
    if (
        options.order
        and layout.kind
        != AnswerLayout(table, {role: [] for role in _ROLES_BY_ORDER[options.order]}, None).kind
    ):
        raise make_header_error(
            table, f"the headings contradict --order {options.order}. Leave the option out."
        )
    return layout


def _has_required_roles(columns: ColumnsByRole) -> bool:
    """Return True if `columns` determine both what was shown and what was answered."""
    if "anchor" not in columns:
        return "shown" in columns and bool(columns.keys() & {"odd", "central", "chosen"})
    if "shown" in columns:
        return bool(columns.keys() & set(RESPONSE_ROLES)) and not columns.keys() & {"odd", "central"}
    return "ranked" in columns or {"chosen", "far"} <= columns.keys()


def _assign_roles_by_order(table: Table, columns: ColumnsByRole, order: TripletOrder | None) -> ColumnsByRole:
    """Assign roles to three columns of images by `order`, when their headings do not determine the roles."""
    other_columns = {
        role: columns[role]
        for role in columns
        if role not in {"anchor", "shown", "far", *RESPONSE_ROLES} - {"holds"}
    }
    headed_columns = sorted(
        column for role in columns.keys() - other_columns.keys() for column in columns[role]
    )
    triplet_columns = (
        headed_columns if len(headed_columns) == 3 else list_unassigned_columns(table, other_columns)
    )
    if len(triplet_columns) != 3:
        known_roles = ", ".join(
            f"{table.describe_column(columns[role][0])} is {quote_cell(role)}" for role in columns
        )
        cause = f"the headings do not say what was shown and answered{f' ({known_roles})' if known_roles else ''}."
        example = "--column anchor=probe --column shown=left,right --column chosen=response"
        if table.header is None:
            example = "--column anchor=1 --column shown=2,3 --column chosen=4"
        raise make_header_error(
            table, f"{cause} Name the columns with --column ROLE=HEADING, as in {example}."
        )
    if order is None:
        hint = f"Give --order {', '.join([*_ROLES_BY_ORDER][:-1])} or {[*_ROLES_BY_ORDER][-1]}."
        raise make_header_error(table, f"three columns of images can mean several things. {hint}")
    roles = ("anchor", "shown", "shown") if "holds" in other_columns else _ROLES_BY_ORDER[order]
    return other_columns | {
        role: [
            column for column, column_role in zip(triplet_columns, roles, strict=True) if column_role == role
        ]
        for role in roles
    }


def encode_images_or_skips(responses: TokenMatrix, encoder: ImageEncoder) -> Matrix:
    """Return the image code of each token in `responses`, or -1 for a blank or a skip."""
    return responses.map_tokens(
        lambda token: (
            -1
            if token.casefold() in SKIP_VALUES and not encoder.images.find(token)
            else encoder.encode_token(token)
        )
    )


def read_choices(
    layout: AnswerLayout, role: str, responses: TokenMatrix, options: Matrix, encoder: ImageEncoder
) -> Matrix:
    """Return the position in `options` of each token in `responses`, or -1 for a blank or a skip.

    `options` is (n_rows, n_options) image codes. The result has the shape of `responses.codes`.
    """
    table, option_count = layout.table, options.shape[1]
    tokens = [token for token in responses.vocabulary if token.casefold() not in SKIP_VALUES]
    numbers = [parse_integer_cell(token) for token in tokens]
    labels = _map_position_labels(layout, option_count)
    choice = layout.choice if "shown" in layout.columns else "item"
    if choice == "things":
        choice = None if None in numbers else "from-1"
    may_be_positions = bool(tokens) and all(
        number is not None and 0 <= number <= option_count for number in numbers
    )
    are_labels = bool(tokens) and 2 * sum(normalize_heading(token) in labels for token in tokens) > len(
        tokens
    )
    if choice is None and (may_be_positions or (are_labels and all(map(encoder.images.find, tokens)))):
        cause = f"{quote_cell(tokens[0])} in {table.describe_column(layout.columns[role][0])} may be an image or a position."
        ranks_hint = (
            " If each column holds one option's rank, give --column ranks=HEADINGS."
            if role == "ranked"
            else ""
        )
        row = int((responses.codes == responses.vocabulary.index(tokens[0])).any(axis=1).argmax())
        raise table.make_row_error(
            row, f"{cause} Give --choice item, --choice from-0 or --choice from-1.{ranks_hint}"
        )

    has_numbers = any(number is not None for number in numbers)
    if choice == "item" or not (are_labels or (choice and has_numbers)):
        return _find_image_positions(responses, options, encoder)
    first_index = int(choice == "from-1")

    def parse_position(token: str) -> int:
        number = parse_integer_cell(token)
        if number is not None and choice and 0 <= number - first_index < option_count:
            return number - first_index
        if token.casefold() in SKIP_VALUES or normalize_heading(token) in labels:
            return labels.get(normalize_heading(token), -1)
        raise InputError(
            f"{quote_cell(token)} is not a position from {first_index} to {first_index + option_count - 1}. See --choice."
        )

    positions = responses.map_tokens(parse_position)
    for row in np.flatnonzero(
        ((positions >= 0) & (np.take_along_axis(options, positions, 1) < 0)).any(axis=1)
    )[:1]:
        raise table.make_row_error(row, "the answer is a position in which no image was shown.")
    return positions


def _find_image_positions(responses: TokenMatrix, options: Matrix, encoder: ImageEncoder) -> Matrix:
    images = encode_images_or_skips(responses, encoder)
    positions = np.full(images.shape, -1, np.int32)
    for position in range(options.shape[1]):
        positions[(images == options[:, [position]]) & (images >= 0)] = position
    for row, column in np.argwhere((images >= 0) & (positions < 0))[:1]:
        shown = ", ".join(
            quote_cell(encoder.get_image_name(image)) for image in options[row].tolist() if image >= 0
        )
        raise responses.table.make_row_error(
            row,
            f"{quote_cell(encoder.get_image_name(images.item(row, column)))} was not shown. The options were {shown}.",
        )
    return positions


def _map_position_labels(layout: AnswerLayout, option_count: int) -> dict[str, int]:
    """Return positions by the labels that denote them, such as "left" or the heading of an option's column."""
    shown, header = layout.columns.get("shown", []), layout.table.header
    labels = {"left": 0, "right": 1, "arrowleft": 0, "arrowright": 1} if shown and option_count == 2 else {}
    for position, column in enumerate(shown if header and len(shown) == option_count else []):
        heading = header[column] if header else ""
        match = ANSWER_ROLES["shown"].match(heading)
        stem = match["stem"] if match else normalize_heading(heading.rpartition(".")[2])
        for label in (normalize_heading(heading), stem, stem.removeprefix("option")):
            if label and not label.isdigit():
                labels[label] = position
    return labels
