"""Comparison of a new file of judgments with a collection's earlier imports.

`diff_import` finds the judgments that the collection does not have yet. `FileDiff` detects a file that could be either
a correction of an earlier import or an independent batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ...core.arrays import Vector
from .ratings import Ratings
from .types import Answers, JudgmentSet, hash_strings

# Counts may be fractions, whose sums depend on their order.
_COUNT_EPSILON = 1e-9

_MIN_QUESTION_OVERLAP = 0.5
"""Two files ask the same questions if they share this fraction of the smaller one's."""
_NEAR_COPY_FRACTION = 0.9
_MIN_REVERSED_ANSWERS, _MAX_REVERSED_AGREEMENT = 20, 0.05
"""Two people who answer questions about three images agree on a third or more of them by chance."""
_COUNT_TOLERANCE_FACTOR = 1 - 1e-9
"""Counts may be fractions, whose sums depend on their order."""


@dataclass(frozen=True)
class EarlierImport:
    """An import that is in use: all judgments of its file, and the part of each count that it contributes."""

    judgments: JudgmentSet
    contributed_counts: Vector
    has_same_pictures: bool = True
    """False if a name has since been reassigned to another picture. The import then cannot be superseded."""


@dataclass(frozen=True)
class ImportDiff:
    """The effect of a new import on a collection."""

    contributed_counts: Vector
    """The part of each count that the new import contributes, including that of the imports it supersedes."""
    superseded: list[int]
    """The indices of the earlier imports that the new import replaces."""
    added_count: float
    """The increase in the collection's total count."""


@dataclass(frozen=True)
class FileContent:
    """The n rows of one file of judgments, reduced to hashes. Each array has the shape (n,)."""

    file: str
    row_keys: Vector
    question_keys: Vector
    """A hash of who was asked about which images. For coordinates, a hash of the image name."""
    counts: Vector
    respondent_keys: Vector
    """0 where the respondent is not named."""
    is_coordinates: bool = False
    is_triplets: bool = False

    @classmethod
    def from_rows(cls, file: str, rows: Answers | Ratings) -> FileContent:
        """Build the content of a file of answers or ratings."""
        respondents = np.append(hash_strings(rows.respondents), np.uint64(0))[rows.respondent_indices]
        is_triplets = isinstance(rows, Answers) and bool(np.all(rows.sizes == 3))
        return cls(
            file, rows.keys, rows.compute_question_keys(), rows.counts, respondents, is_triplets=is_triplets
        )

    @classmethod
    def from_positions(cls, file: str, positions: Mapping[str, bytes]) -> FileContent:
        """Build the content of a file of coordinates from each image's serialized position."""
        row_keys = hash_strings(f"{name}\n{position.hex()}" for name, position in positions.items())
        row_count = len(positions)
        return cls(
            file, row_keys, hash_strings(positions), np.ones(row_count), np.zeros(row_count, np.uint64), True
        )


@dataclass(frozen=True)
class FileDiff:
    """How the file `new` relates to the earlier file `old`, for the respondents that `new` has."""

    old: FileContent
    new: FileContent

    @cached_property
    def is_ambiguous(self) -> bool:
        """True if `new` looks like a version of `old`, and yet changes or drops some of its rows."""
        return self.lost_count > 0 and (self.is_near_copy or (self.has_same_name and self.has_same_questions))

    @property
    def lost_count(self) -> float:
        """The number of rows of `old` that `new` changes or drops. New coordinates for an image lose nothing."""
        kept_count = self._shared_question_count if self.old.is_coordinates else self._shared_row_count
        return 0 if kept_count >= self.old_count * _COUNT_TOLERANCE_FACTOR else self.old_count - kept_count

    @property
    def is_contained(self) -> bool:
        """True if `new` has every row of `old`, of every respondent."""
        return self.lost_count == 0 and self.old_count >= self.old.counts.sum() * _COUNT_TOLERANCE_FACTOR

    @property
    def is_near_copy(self) -> bool:
        """True if `new` has nearly all rows of `old`, or has nearly all of its triplets reversed."""
        min_count = _NEAR_COPY_FRACTION * self.old_count * _COUNT_TOLERANCE_FACTOR
        is_reversed = (
            self.old.is_triplets
            and self._shared_question_count >= max(min_count, _MIN_REVERSED_ANSWERS)
            and self._shared_row_count <= _MAX_REVERSED_AGREEMENT * self._shared_question_count
        )
        return is_reversed or self._shared_row_count >= min_count > 0

    @property
    def has_same_name(self) -> bool:
        """True if the paths may name one file: `data/a.csv` and `a.csv` may, `x/a.csv` and `y/a.csv` do not."""
        paths = (content.file.replace("\\", "/").split("/") for content in (self.old, self.new))
        shorter, longer = sorted(
            ([part for part in path if part not in ("", ".", "..")] for path in paths), key=len
        )
        return longer[len(longer) - len(shorter) :] == shorter

    @property
    def has_same_questions(self) -> bool:
        """True if the files share at least `_MIN_QUESTION_OVERLAP` of the smaller one's questions."""
        new_count = self.new.counts[np.isin(self.new.respondent_keys, self.old.respondent_keys)].sum()
        smaller_count = min(self.old_count, new_count) or self.old_count
        return self._shared_question_count >= _MIN_QUESTION_OVERLAP * smaller_count > 0

    @cached_property
    def old_count(self) -> float:
        """The number of rows of `old` that are anonymous, or whose respondent is also in `new`."""
        return float(self._old_counts.sum())

    @cached_property
    def _old_counts(self) -> Vector:
        respondents = np.append(pd.unique(self.new.respondent_keys), np.uint64(0))
        return self.old.counts * np.isin(self.old.respondent_keys, respondents)

    @cached_property
    def _shared_row_count(self) -> float:
        return self._count_shared(self.old.row_keys, self.new.row_keys)

    @cached_property
    def _shared_question_count(self) -> float:
        return self._count_shared(self.old.question_keys, self.new.question_keys)

    def _count_shared(self, old_keys: Vector, new_keys: Vector) -> float:
        """Return the size of the intersection of the two multisets."""
        codes, distinct_keys = pd.factorize(np.concatenate([old_keys, new_keys]))
        old_totals = np.bincount(codes[: len(old_keys)], self._old_counts, len(distinct_keys))
        new_totals = np.bincount(codes[len(old_keys) :], self.new.counts, len(distinct_keys))
        return float(np.minimum(old_totals, new_totals).sum())


def diff_import(new: JudgmentSet, earlier: Sequence[EarlierImport]) -> ImportDiff:
    """Return what `new` adds to the `earlier` imports, and which of them it supersedes.

    Keys are compared as multisets, so that repeats within a file count and repeats of a file do not. Two batches of
    anonymous answers to the same questions are different data, so anonymous judgments are matched only between versions
    of one file, where one contains the other.
    """
    keys, first_rows, key_indices = np.unique(new.keys, return_index=True, return_inverse=True)
    index, identified = pd.Index(keys), new.identified[first_rows]
    new_counts = np.bincount(key_indices, new.counts, len(keys))
    contributed, seen, superseded_counts = np.zeros((3, len(keys)))
    superseded: list[int] = []
    for import_index, old in enumerate(earlier):
        bins = index.get_indexer(pd.Index(old.judgments.keys)) + 1
        counts, old_contributed = (
            np.bincount(bins, part, len(keys) + 1)[1:]
            for part in (old.judgments.counts, old.contributed_counts)
        )
        shared_count, old_total = np.minimum(counts, new_counts).sum(), old.judgments.counts.sum()
        matched = identified | (shared_count >= min(old_total, new_counts.sum()) * (1 - _COUNT_EPSILON))
        contributed += old_contributed * matched
        # Rows that an earlier version has but does not contribute may come from an import that `new` does not match.
        seen = np.maximum(seen, counts * matched)
        # Two separate batches may each fit into the new file, yet not both.
        if (
            old.has_same_pictures
            and shared_count >= old_total * (1 - _COUNT_EPSILON)
            and np.all(superseded_counts + old_contributed <= new_counts + _COUNT_EPSILON)
        ):
            superseded.append(import_index)
            superseded_counts += old_contributed
    added = _zero_negligible_counts(new_counts - np.maximum(contributed, seen))
    retained_counts = _zero_negligible_counts(new_counts - added - superseded_counts)[key_indices]
    cumulative_counts = pd.Series(new.counts).groupby(key_indices).cumsum().to_numpy()
    return ImportDiff(
        np.minimum(_zero_negligible_counts(cumulative_counts - retained_counts), new.counts),
        superseded,
        float(added.sum()),
    )


def _zero_negligible_counts(counts: Vector) -> Vector:
    return np.where(counts > _COUNT_EPSILON, counts, 0.0)
