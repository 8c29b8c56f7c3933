"""Pairwise ratings of similarity or distance: the `Ratings` type and its parser."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Self

import numpy as np

from ...core.arrays import Indices, Matrix, Vector
from ...core.errors import InputError
from ...core.schemas.imports import RatingOptions
from ...core.serialization import Array
from ..image_names import NameIndex, RawNamesFile, get_embedded_names_file
from ..tables.table import Table, read_rows
from .columns import compute_respondent_key
from .rating_tables import RatingCells, is_pair_list, read_pair_list, read_rating_matrix
from .references import ImageEncoder
from .types import (
    JudgmentSet,
    combine_hashes,
    concatenate_fields,
    drop_unused_labels,
    hash_strings,
    merge_labels,
    recover_last_part,
)

_COMMON_SCALE_MAXIMA = (1, 5, 7, 9, 10, 100)
_SAMPLE_ROW_COUNT = 20


class Ratings(JudgmentSet):
    """p individual ratings. A pair that was rated twice, or is in both triangles of a matrix, appears twice."""

    pairs: Array
    """int32 (p, 2): indices into `names`, the lower first."""
    values: Array
    """float64 (p,), as given."""
    similar: bool
    """True if the values are similarities, and False if they are distances."""
    top: float | None = None
    """The scale's maximum: the similarity of an image to itself, if the table states it."""
    respondents: list[str] = []
    respondent: Array | None = None
    """int32 (p,): an index into `respondents`, or -1. Older imports have their raters only in `keys`."""

    @property
    def respondent_indices(self) -> Indices:
        """int32 (p,): each rating's index into `respondents`, or -1."""
        return np.full(len(self), -1, np.int32) if self.respondent is None else self.respondent

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate one or more `parts` in order. Raise InputError if they mix similarities and distances."""
        if len({part.similar for part in parts}) > 1:
            raise InputError("similarities and distances cannot be mixed. Give all ratings on one scale.")
        names, pairs = merge_labels([part.names for part in parts], [part.pairs for part in parts])
        pairs.sort(axis=1)
        top = max((part.top for part in parts if part.top is not None), default=None)
        respondents, respondent_indices = merge_labels(
            [part.respondents for part in parts], [part.respondent_indices for part in parts]
        )
        other_fields = {
            "respondents": respondents,
            "respondent": respondent_indices,
            **concatenate_fields(parts, "values"),
        }
        return cls(names=names, pairs=pairs, similar=parts[0].similar, top=top, **other_fields)

    def select_rows(self, mask: Vector) -> Self:
        """Return the ratings where `mask` is True. `names` and `respondents` are kept, so indices remain valid."""
        rows = concatenate_fields([self], "pairs", "values") | {"respondent": self.respondent_indices}
        return self.model_copy(update={name: part[mask] for name, part in rows.items()})

    def drop_unused_names(self) -> Self:
        """Return a copy without the names and respondents that no rating refers to."""
        names, pairs = drop_unused_labels(self.names, self.pairs)
        respondents, respondent_indices = drop_unused_labels(self.respondents, self.respondent_indices)
        return self.model_copy(
            update={
                "names": names,
                "pairs": pairs,
                "respondents": respondents,
                "respondent": respondent_indices,
            }
        )

    def match_respondents(self, respondents: Sequence[str]) -> Vector:
        """Return a mask (p,) of the ratings by `respondents`, including ratings that record them only in `keys`."""
        mask = np.isin(
            self.respondent_indices,
            [index for index, respondent in enumerate(self.respondents) if respondent in respondents],
        )
        for respondent in respondents:
            mask |= self.keys == _compute_rating_keys(
                self.names, self.pairs, self.values, self.similar, compute_respondent_key(respondent)
            )
        return mask

    def compute_question_keys(self) -> Vector:
        """Return a hash (p,) of each rating's pair, respondent and id, which leaves out the value."""
        authors = recover_last_part(
            self.keys, *_list_key_parts(self.names, self.pairs, self.values, self.similar)
        )
        return combine_hashes(*hash_strings(self.names)[self.pairs.T], authors)

    def average_by_pair(self) -> tuple[Matrix, Vector, Vector]:
        """Return the distinct pairs with a positive count, their non-negative mean dissimilarities and their counts."""
        used = self.select_rows(self.counts > 0)
        codes = used.pairs[:, 0].astype(np.int64) * len(self.names) + used.pairs[:, 1]
        _, first_rows, pair_indices = np.unique(codes, return_index=True, return_inverse=True)
        values = used._infer_scale_maximum() - used.values if self.similar else used.values
        counts = np.bincount(pair_indices, used.counts)
        return used.pairs[first_rows], np.bincount(pair_indices, values * used.counts) / counts, counts

    def _infer_scale_maximum(self) -> float:
        highest = float(self.values.max(initial=-np.inf))
        candidates = _COMMON_SCALE_MAXIMA if self.top is None else (self.top,)
        return next((candidate for candidate in candidates if candidate >= highest), highest)


def read_ratings(
    file: str,
    data: bytes,
    images: NameIndex,
    is_similarity: bool,
    options: RatingOptions,
    names_file: RawNamesFile | None = None,
) -> Ratings:
    """Parse a matrix or a list of pairs. `names_file` lists the images in order, if the table does not name them."""
    encoder = ImageEncoder(images, names_file or get_embedded_names_file(file, data), options.first_index)
    kind, separator, rows = read_rows(file, data)
    sample_rows = list(islice(rows, _SAMPLE_ROW_COUNT))
    if (
        not sample_rows
        or options.columns
        or options.where
        or kind == "json"
        or is_pair_list(sample_rows, images)
    ):
        parsed = read_pair_list(file, data, encoder, is_similarity, options)
    else:
        parsed = read_rating_matrix(
            Table(file, kind, separator, None, 1, [], []), chain(sample_rows, rows), encoder
        )
    is_off_diagonal = parsed.pairs[:, 0] != parsed.pairs[:, 1]
    if not is_off_diagonal.any():
        raise InputError(f"{file}: the file holds no rating of two different images.")
    _check_direction(parsed, is_off_diagonal, is_similarity)

    used_names, pairs = encoder.reindex_by_name(parsed.pairs[is_off_diagonal])
    pairs.sort(axis=1)
    # Adding zero makes -0.0 and 0.0 one key.
    values, rows = parsed.values[is_off_diagonal] + 0.0, parsed.rows[is_off_diagonal]
    return Ratings(
        names=used_names,
        counts=np.ones(len(values)),
        keys=_compute_rating_keys(used_names, pairs, values, is_similarity, parsed.authors.keys[rows]),
        identified=parsed.authors.identified[rows],
        pairs=pairs,
        values=values,
        similar=is_similarity,
        top=float(parsed.values[~is_off_diagonal].max())
        if is_similarity and not is_off_diagonal.all()
        else None,
        respondents=parsed.authors.respondents,
        respondent=parsed.authors.respondent[rows],
    )


def _compute_rating_keys(
    names: list[str], pairs: Matrix, values: Vector, is_similarity: bool, author_keys: Vector
) -> Vector:
    return combine_hashes(*_list_key_parts(names, pairs, values, is_similarity), author_keys)


def _list_key_parts(names: list[str], pairs: Matrix, values: Vector, is_similarity: bool) -> list[Vector]:
    return [*hash_strings(names)[pairs.T], values.view(np.uint64), np.full(len(values), is_similarity)]


def _check_direction(parsed: RatingCells, is_off_diagonal: Vector, is_similarity: bool) -> None:
    """Raise InputError if a distance is negative, or if the diagonal contradicts `is_similarity`.

    No image is more similar to an image than the image itself.
    """
    if not is_off_diagonal.all():
        diagonal_median, off_diagonal = (
            np.median(parsed.values[~is_off_diagonal]),
            parsed.values[is_off_diagonal],
        )
        lower_count, higher_count = (
            np.count_nonzero(off_diagonal < diagonal_median),
            np.count_nonzero(off_diagonal > diagonal_median),
        )
        if higher_count > lower_count if is_similarity else lower_count > higher_count:
            side, kind = ("below", "distances") if is_similarity else ("above", "similarities")
            cause = (
                f"an image is rated {diagonal_median:g} against itself, {side} the other pairs, "
                f"so these look like {kind}."
            )
            hint = f"Give the file as --{kind}, or leave the diagonal blank if it only fills the table."
            raise parsed.table.make_row_error(parsed.rows[~is_off_diagonal].item(0), f"{cause} {hint}")
    for cell in (
        np.flatnonzero(is_off_diagonal & (parsed.values < 0))[:1].tolist() if not is_similarity else ()
    ):
        hint = "Leave a missing rating blank, or give similarities as --similarities."
        raise parsed.table.make_row_error(
            parsed.rows.item(cell), f"the distance {parsed.values[cell]:g} is negative. {hint}"
        )
