"""The parser for tables of answers, in any of the forms in docs/judgments.md.

Rows are converted to screens, each with the images shown and the rank that the answer gave to each of them. Catch
trials are then identified and scored.
"""

from dataclasses import dataclass, replace

import numpy as np

from ...core import limits
from ...core.arrays import Indices, Matrix, Vector
from ...core.errors import InputError, LimitError
from ...core.schemas.imports import AnswerOptions
from ..image_names import NameIndex, RawNamesFile, get_embedded_names_file
from ..tables.cells import quote_cell
from ..tables.table import Table, read_numbers
from .answer_layouts import AnswerLayout, encode_images_or_skips, read_answer_layout, read_choices
from .columns import make_header_error, read_authors
from .references import NULL_VALUES, ImageEncoder, TokenMatrix, tokenize_columns
from .types import PROBE_RANK, Answers, CatchResult, QuestionKind, combine_hashes, compute_screen_keys

_BOOLEAN_VOTES = {"true": "1", "false": "-1"}

_UNSCORED_CATCH = 3
_CATCH_FLAGS = {
    **dict.fromkeys((*NULL_VALUES, "false", "no", "n", "f", "0", "0.0"), CatchResult.NONE),
    **dict.fromkeys(("true", "yes", "y", "t", "1", "1.0", "catch"), _UNSCORED_CATCH),
    **dict.fromkeys(("pass", "passed"), CatchResult.PASSED),
    **dict.fromkeys(("fail", "failed"), CatchResult.FAILED),
}


@dataclass(frozen=True)
class Screens:
    """The screens of a table. A row gives one screen, or one for each option that has votes."""

    rows: Indices
    """The table row of each screen."""
    probe: Indices
    """The image code of each screen's probe, or -1 if it has none."""
    options: Matrix
    """(n_screens, n_options) image codes, with -1 for an empty position."""
    ranks: Matrix
    """The rank of each of `options`. For every question type, a chosen option has rank 0 and the others rank 1."""
    counts: Vector


def read_answers(
    file: str, data: bytes, images: NameIndex, options: AnswerOptions, names_file: RawNamesFile | None = None
) -> Answers:
    """Parse a table of answers. `names_file` lists the images in order, if the table refers to them by index."""
    layout = read_answer_layout(file, data, images, options)
    encoder = ImageEncoder(images, names_file or get_embedded_names_file(file, data), options.first_index)
    screens = read_screens(layout, encoder)
    catch = score_catch_trials(layout, screens, encoder)
    authors = read_authors(layout.table, layout.columns)

    adaptive = np.zeros(len(layout.table.lines), bool)
    for column in layout.columns.get("adaptive", []):
        adaptive |= [cell.casefold() in ("true", "yes", "1") for cell in layout.table.columns[column]]

    shown, ranks = np.column_stack([screens.probe, screens.options]), screens.ranks
    if layout.response_role == "odd":
        ranks = (ranks == 0) & ((ranks > 0) & (screens.options >= 0)).any(axis=1, keepdims=True)
    ranks = np.column_stack([np.full(len(ranks), PROBE_RANK, np.int8), ranks])[shown >= 0]
    sizes = (shown >= 0).sum(axis=1).astype(np.uint8)
    used_names, items = encoder.reindex_by_name(shown[shown >= 0])
    kind = np.full(len(sizes), layout.kind, np.uint8)
    answers = Answers(
        names=used_names,
        counts=screens.counts,
        keys=combine_hashes(
            compute_screen_keys(used_names, sizes, items, ranks), kind, authors.keys[screens.rows]
        ),
        identified=authors.identified[screens.rows],
        respondents=authors.respondents,
        respondent=authors.respondent[screens.rows],
        sizes=sizes,
        items=items,
        ranks=ranks,
        kind=kind,
        catch=catch,
        adaptive=adaptive[screens.rows],
    )
    if (triplet_count := answers.count_triplets()) > limits.MAX_TRIPLETS:
        raise LimitError(
            f"{file}: the answers give {triplet_count:,} triplets, past the limit of {limits.MAX_TRIPLETS:,}."
        )
    return answers


def read_screens(layout: AnswerLayout, encoder: ImageEncoder) -> Screens:
    """Parse the rows of `layout.table` into screens, assigning image codes with `encoder`."""
    table, columns, response_role = layout.table, layout.columns, layout.response_role
    is_numeric = response_role in ("ranks", "votes", "holds")
    anchor, shown, responses = (
        tokenize_columns(table, role_columns, encoder.images)
        for role_columns in (
            columns.get("anchor", []),
            columns.get("shown") or columns.get("far", []),
            [] if is_numeric else columns[response_role],
        )
    )
    # In "anchor,near,far" and "a,b,odd", the response column holds an image that no other column lists.
    is_response_separate = "shown" not in columns or (
        response_role in ("odd", "central") and shown.codes.shape[1] == 2
    )
    encoder.infer_first_index(
        table.file,
        [*anchor.vocabulary, *shown.vocabulary, *(responses.vocabulary if is_response_separate else [])],
    )
    probe, options = _encode_probes(anchor, encoder), encoder.encode_tokens(shown)
    counts = _read_counts(table, columns["count"])[:, 0] if "count" in columns else np.ones(len(probe))
    if is_response_separate:
        images = (
            encode_images_or_skips(responses, encoder)
            if "shown" in columns
            else encoder.encode_tokens(responses)
        )
        positions = np.where(images >= 0, np.arange(images.shape[1]), -1)
        options = np.hstack([images, options])
    else:
        positions = (
            responses.codes
            if is_numeric
            else read_choices(layout, response_role, responses, options, encoder)
        )
    _check_option_counts(layout, options)

    if response_role in ("votes", "holds"):
        votes = (
            _read_counts(table, columns["votes"])
            if response_role == "votes"
            else _read_signed_votes(table, columns["holds"][0])
        )
        _check_aligned_with_options(layout, votes > 0, options)
        return _expand_votes(probe, options, votes * counts[:, None])
    if response_role == "ranks":
        scores = read_numbers(table, columns["ranks"], allow_missing=True)
        _check_aligned_with_options(layout, ~np.isnan(scores), options)
    else:
        scores = _compute_choice_scores(layout, positions, options)
    return Screens(np.arange(len(probe)), probe, options, _compute_dense_ranks(scores, options), counts)


def _encode_probes(anchor: TokenMatrix, encoder: ImageEncoder) -> Indices:
    images = encoder.encode_tokens(anchor)
    if not images.shape[1]:
        return np.full(len(images), -1, np.int32)
    image_counts = (images >= 0).sum(axis=1)
    for row in np.flatnonzero(image_counts != 1)[:1]:
        blank_message = "the anchor is blank. Leave out rows that are not answers with --where COLUMN=VALUE."
        raise anchor.table.make_row_error(
            row,
            f"the anchor's cell names {image_counts[row]} images." if image_counts[row] else blank_message,
        )
    return images.max(axis=1)


def _check_option_counts(layout: AnswerLayout, options: Matrix) -> None:
    option_counts = (options >= 0).sum(axis=1)
    min_option_count = 2 if layout.kind == QuestionKind.PROBE else 3
    for row in np.flatnonzero(option_counts < min_option_count)[:1]:
        cause = f"a screen needs at least {min_option_count} options, and this has {option_counts[row]}."
        raise layout.table.make_row_error(
            row, f"{cause} Fill in the row, or leave it out with --where COLUMN=VALUE."
        )
    for row in np.flatnonzero(option_counts > 3)[:1] if layout.kind == QuestionKind.CENTRAL else ():
        raise layout.table.make_row_error(
            row, f"the most central image is chosen among 3, not {option_counts[row]}."
        )


def _check_aligned_with_options(layout: AnswerLayout, has_response: Matrix, options: Matrix) -> None:
    """Raise InputError unless the mask `has_response` has the shape of `options` and marks only shown images."""
    if has_response.shape != options.shape:
        cause = f"{options.shape[1]} options are shown, but {layout.response_role} is given for {has_response.shape[1]}."
        raise make_header_error(layout.table, f"{cause} Name the columns with --column ROLE=HEADING.")
    for row in np.flatnonzero((has_response & (options < 0)).any(axis=1))[:1]:
        raise layout.table.make_row_error(row, "the answer is for a position in which no image was shown.")


def _compute_choice_scores(layout: AnswerLayout, positions: Matrix, options: Matrix) -> Matrix:
    """Return a score for each of `options`: lower if it was chosen earlier, and NaN if it was not chosen."""
    scores = np.full(options.shape, np.nan)
    rows, choice_indices = np.nonzero(positions >= 0)
    scores[rows, positions[rows, choice_indices]] = choice_indices if layout.response_role == "ranked" else 0
    chosen_counts = (~np.isnan(scores)).sum(axis=1)
    for row in np.flatnonzero(chosen_counts < (positions >= 0).sum(axis=1))[:1]:
        raise layout.table.make_row_error(row, "the answer picks one image twice.")
    if layout.kind == QuestionKind.PROBE:
        return scores
    chooses_similar = layout.response_role == "chosen"
    expected_counts = (options >= 0).sum(axis=1) - 1 if chooses_similar else 1
    for row in np.flatnonzero((chosen_counts > 0) & (chosen_counts != expected_counts))[:1]:
        if not chooses_similar:
            raise layout.table.make_row_error(row, f"the answer picks {chosen_counts[row]} images, not one.")
        hint = "Give --column odd=HEADING, --column central=HEADING or --column anchor=HEADING."
        raise layout.table.make_row_error(row, f"with no anchor, the choice can mean several things. {hint}")
    return scores


def _compute_dense_ranks(scores: Matrix, options: Matrix) -> Matrix:
    """Return ranks from 0 without gaps. Options whose score is NaN share the last rank."""
    scores = np.where(np.isnan(scores) | (options < 0), np.inf, scores)
    order = np.argsort(scores, axis=1)
    sorted_scores = np.take_along_axis(scores, order, 1)
    ranks = np.zeros(scores.shape, np.int8)
    np.put_along_axis(
        ranks, order[:, 1:], np.cumsum(sorted_scores[:, 1:] > sorted_scores[:, :-1], axis=1, dtype=np.int8), 1
    )
    return ranks


def _read_counts(table: Table, columns: list[int]) -> Matrix:
    counts = read_numbers(table, columns)
    for row, index in np.argwhere(counts < 0)[:1]:
        raise table.make_row_error(row, f"the count in {table.describe_column(columns[index])} is negative.")
    return counts


def _read_signed_votes(table: Table, column: int) -> Matrix:
    """Return (n_rows, 2) votes from cblearn's responses: whether, or by how many votes, the first option is nearer."""
    cells = [_BOOLEAN_VOTES.get(cell.casefold(), cell) for cell in table.columns[column]]
    margins = read_numbers(replace(table, columns=[*table.columns[:column], cells]), [column])[:, 0]
    if np.isin(margins, (0, 1)).all():
        margins = 2 * margins - 1
    return np.maximum(np.column_stack([margins, -margins]), 0)


def _expand_votes(probe: Indices, options: Matrix, votes: Matrix) -> Screens:
    """Return one screen for each option that has votes. A row with no votes becomes one skip."""
    votes = np.column_stack([votes, ~votes.any(axis=1)])
    rows, winners = np.nonzero(votes)
    ranks = (np.arange(options.shape[1]) != winners[:, None]) & (winners[:, None] < options.shape[1])
    return Screens(rows, probe[rows], options[rows], ranks.astype(np.int8), votes[rows, winners])


def score_catch_trials(layout: AnswerLayout, screens: Screens, encoder: ImageEncoder) -> Vector:
    """Return a `CatchResult` for each screen. Raise InputError if a screen repeats an image and is no catch trial."""
    table, options = layout.table, screens.options
    flags, expected = _read_catch_flags(layout)[screens.rows], _read_expected_mask(layout, screens, encoder)
    is_catch = flags > 0 if "catch" in layout.columns else expected.any(axis=1)
    matches_probe = (options == screens.probe[:, None]) & (options >= 0)
    if layout.columns.keys() & {"respondent", "catch", "expected"}:
        is_catch |= matches_probe.any(axis=1)

    shown = np.sort(np.column_stack([screens.probe, options]), axis=1)
    is_repeat = (shown[:, 1:] == shown[:, :-1]) & (shown[:, 1:] >= 0)
    for screen, position in np.argwhere(is_repeat & ~is_catch.reshape(-1, 1))[:1].tolist():
        cause = (
            f"the answer repeats {quote_cell(encoder.get_image_name(shown.item(screen, position)))}. "
            f"Only a catch trial may"
        )
        raise table.make_row_error(
            int(screens.rows[screen]), f"{cause}: see --column respondent=HEADING and --column catch=HEADING."
        )

    default_expected = matches_probe
    if layout.kind == QuestionKind.ODD:
        is_duplicate = (options == np.where(is_repeat, shown[:, 1:], -1).max(axis=1, keepdims=True)) & (
            options >= 0
        )
        default_expected = (
            is_duplicate
            if layout.response_role == "chosen"
            else ~is_duplicate & (options >= 0) & is_duplicate.any(axis=1, keepdims=True)
        )
    expected = np.where(expected.any(axis=1, keepdims=True), expected, default_expected)
    is_scored = np.isin(flags, (CatchResult.PASSED, CatchResult.FAILED))
    for screen in np.flatnonzero(is_catch & ~is_scored & ~expected.any(axis=1))[:1]:
        cause = "the catch trial has no right answer. Name the column that holds it with --column expected=HEADING."
        raise table.make_row_error(int(screens.rows[screen]), cause)

    answered = ((screens.ranks > 0) & (options >= 0)).any(axis=1)
    chosen = (screens.ranks == 0) & (options >= 0)
    passed = answered & (~(expected & ~chosen).any(axis=1) | ~(chosen & ~expected).any(axis=1))
    states = np.where(is_scored, flags, np.where(passed, CatchResult.PASSED, CatchResult.FAILED))
    return np.where(is_catch, states, CatchResult.NONE).astype(np.uint8)


def _read_catch_flags(layout: AnswerLayout) -> Vector:
    def parse_flag(token: str) -> int:
        if token.casefold() not in _CATCH_FLAGS:
            cause = f"{quote_cell(token)} does not say whether this is a catch trial."
            raise InputError(
                f"{cause} Write true, false, passed or failed, or give --column expected=HEADING."
            )
        return _CATCH_FLAGS[token.casefold()]

    tokens = tokenize_columns(layout.table, layout.columns.get("catch", []), NameIndex(()))
    return tokens.map_tokens(parse_flag).max(axis=1, initial=0)


def _read_expected_mask(layout: AnswerLayout, screens: Screens, encoder: ImageEncoder) -> Matrix:
    """Return a mask with the shape of `screens.options` that is True for the correct answers."""
    expected = np.zeros(screens.options.shape, bool)
    if "expected" in layout.columns:
        responses = tokenize_columns(layout.table, layout.columns["expected"], encoder.images)
        row_options = screens.options[np.unique(screens.rows, return_index=True)[1]]
        positions = read_choices(layout, "expected", responses, row_options, encoder)[screens.rows]
        rows, choice_indices = np.nonzero(positions >= 0)
        expected[rows, positions[rows, choice_indices]] = True
    return expected
