"""The data types that all judgment files are parsed to, their 64-bit keys, and screening by catch trials.

The keys are stored with every import, so the hash functions must never change.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from hashlib import blake2b
from itertools import permutations
from typing import Self

import numpy as np

from ...core.arrays import Indices, Matrix, Vector
from ...core.schemas.imports import MIN_CATCH_PASS_RATE
from ...core.serialization import Array, ArrayModel

_INCREMENT, _MULTIPLIERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)

PROBE_RANK = -1


class JudgmentSet(ArrayModel):
    """The base class of answers and ratings: n judgments of the images in `names`."""

    names: list[str]
    counts: Array
    """float64 (n,): how often the judgment was given."""
    keys: Array
    """uint64 (n,): a hash of the respondent, the id and the judgment, independent of the file's layout."""
    identified: Array
    """bool (n,): whether the key includes a respondent or an id."""

    def __len__(self) -> int:
        return len(self.counts)

    def replace_counts(self, counts: Vector) -> Self:
        """Return a copy whose counts are `counts` (n,)."""
        return self.model_copy(update={"counts": np.asarray(counts, float).reshape(len(self))})


class QuestionKind(IntEnum):
    """The type of question that a screen asks. A skip gives every option rank 0."""

    PROBE = 0
    """The first item is the probe. An option of lower rank is nearer to it."""
    ODD = 1
    """The odd one out has rank 1, and the others rank 0."""
    CENTRAL = 2
    """The most central item has rank 0, and the others rank 1."""


class CatchResult(IntEnum):
    """The result of a catch trial, or NONE for an ordinary screen."""

    NONE = 0
    PASSED = 1
    FAILED = 2


_ANCHOR_RANK = {QuestionKind.PROBE: PROBE_RANK, QuestionKind.ODD: 0, QuestionKind.CENTRAL: 1}


@dataclass(frozen=True)
class Triplets:
    """t weighted triplets derived from answers."""

    rows: Matrix
    """int32 (t, 3): anchor, near and far, as indices into the answers' names."""
    weights: Vector
    answer: Indices
    """The index of each triplet's answer, in ascending order."""


class Answers(JudgmentSet):
    """n answers. Each is one screen that one person answered, or a count of identical ones."""

    respondents: list[str]
    sizes: Array
    """uint8 (n,): the number of items on each screen, including its probe."""
    items: Array
    """int32 (sizes.sum(),): the concatenated items of all screens, as indices into `names`."""
    ranks: Array
    """int8 (sizes.sum(),): the rank of each item. Ranks count from 0 without gaps, and tied items share one."""
    kind: Array
    """uint8 (n,): a `QuestionKind`."""
    respondent: Array
    """int32 (n,): an index into `respondents`, or -1."""
    catch: Array
    """uint8 (n,): a `CatchResult`."""
    adaptive: Array
    """bool (n,): whether a model chose the question, which makes it harder than most."""

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate one or more `parts` in order."""
        names, items = merge_labels([part.names for part in parts], [part.items for part in parts])
        respondents, respondent_indices = merge_labels(
            [part.respondents for part in parts], [part.respondent for part in parts]
        )
        other_fields = concatenate_fields(parts, "sizes", "ranks", "kind", "catch", "adaptive")
        return cls(
            names=names, items=items, respondents=respondents, respondent=respondent_indices, **other_fields
        )

    def select_rows(self, mask: Vector) -> Self:
        """Return the answers where `mask` is True. `names` and `respondents` are kept, so indices remain valid."""
        item_mask = np.repeat(mask, self.sizes)
        rows = {
            field: part[mask]
            for field, part in concatenate_fields(
                [self], "sizes", "kind", "respondent", "catch", "adaptive"
            ).items()
        }
        return self.model_copy(update=rows | {"items": self.items[item_mask], "ranks": self.ranks[item_mask]})

    def drop_unused_names(self) -> Self:
        """Return a copy without the names and respondents that no answer refers to."""
        names, items = drop_unused_labels(self.names, self.items)
        respondents, respondent_indices = drop_unused_labels(self.respondents, self.respondent)
        return self.model_copy(
            update={
                "names": names,
                "items": items,
                "respondents": respondents,
                "respondent": respondent_indices,
            }
        )

    @property
    def respondent_indices(self) -> Indices:
        """int32 (n,): each answer's index into `respondents`, or -1."""
        return self.respondent

    def match_respondents(self, respondents: Sequence[str]) -> Vector:
        """Return a mask (n,) of the answers by `respondents`."""
        return np.isin(
            self.respondent_indices,
            [index for index, respondent in enumerate(self.respondents) if respondent in respondents],
        )

    def to_triplets(self) -> Triplets:
        """Expand the answers to triplets. Skips, ties, catch trials and answers with a count of 0 produce none."""
        triplet_blocks, answer_blocks = [np.empty((0, 3), np.int32)], [np.empty(0, np.intp)]
        for answers, items, anchor, near, farther in self._iter_comparisons():
            rows, far = np.nonzero(farther)
            triplet_blocks.append(np.column_stack([items[rows, anchor], items[rows, near], items[rows, far]]))
            answer_blocks.append(answers[rows])
        answer = np.concatenate(answer_blocks)
        order = np.argsort(answer, kind="stable")
        return Triplets(np.concatenate(triplet_blocks)[order], self.counts[answer[order]], answer[order])

    def count_triplets(self) -> int:
        """Return the number of triplets that `to_triplets` produces, without allocating them."""
        return sum(int(np.count_nonzero(farther)) for *_, farther in self._iter_comparisons())

    def compute_question_indices(self) -> Indices:
        """Return an index (n,) from 0 that is equal for answers to the same question about the same images."""
        question_keys = compute_screen_keys(self.names, self.sizes, self.items, self.ranks == PROBE_RANK)
        return np.unique(combine_hashes(question_keys, self.kind), return_inverse=True)[1]

    def compute_question_keys(self) -> Vector:
        """Return a hash (n,) of each answer's question, respondent and id, which leaves out what was answered."""
        authors = recover_last_part(
            self.keys, compute_screen_keys(self.names, self.sizes, self.items, self.ranks), self.kind
        )
        return combine_hashes(
            compute_screen_keys(self.names, self.sizes, self.items, self.ranks == PROBE_RANK), authors
        )

    def _iter_comparisons(self) -> Iterator[tuple[Indices, Matrix, int, int, Matrix]]:
        """Yield the comparisons for each question kind, screen size and pair of anchor and near positions.

        Each has the answer indices (m,), their items (m, size), the anchor's position, the near item's position, and a
        mask (m, size) of the items that are farther from the anchor.
        """
        is_usable = (self.catch == CatchResult.NONE) & (self.counts > 0)
        offsets = _compute_offsets(self.sizes)
        for kind, anchor_rank in _ANCHOR_RANK.items():
            kind_mask = is_usable & (self.kind == kind)
            for size in np.unique(self.sizes[kind_mask]).tolist():
                answers = np.flatnonzero(kind_mask & (self.sizes == size))
                item_indices = offsets[answers, None] + np.arange(size)
                items, ranks = self.items[item_indices], self.ranks[item_indices]
                for anchor, near in permutations(range(size), 2):
                    if kind == QuestionKind.PROBE and anchor:
                        break
                    farther = (ranks > ranks[:, [near]]) & (ranks[:, [anchor]] == anchor_rank)
                    farther[:, anchor] = False
                    yield answers, items, anchor, near, farther


def screen_respondents(
    answers: Answers, min_pass_rate: float = MIN_CATCH_PASS_RATE
) -> tuple[Vector, dict[str, str]]:
    """Return a mask of the answers to use, and the reason for excluding each respondent below `min_pass_rate`.

    Anonymous answers are kept, and so are those of respondents who had no catch trial.
    """

    def count_trials(state: CatchResult) -> Vector:
        rows = (answers.catch == state) & (answers.respondent >= 0)
        return np.bincount(answers.respondent[rows], answers.counts[rows], len(answers.respondents))

    passed = count_trials(CatchResult.PASSED)
    trial_counts = passed + count_trials(CatchResult.FAILED)
    # The epsilon absorbs rounding: in floating point, 0.28 * 25 is slightly more than 7.
    failing = np.flatnonzero(passed < min_pass_rate * trial_counts - 1e-9)
    causes = {
        answers.respondents[index]: (
            f"Passed {passed[index]:g} of {trial_counts[index]:g} catch "
            f"{'trial' if trial_counts[index] == 1 else 'trials'}, "
            f"less than the {100 * min_pass_rate:g}% required."
        )
        for index in failing
    }
    return ~np.isin(answers.respondent, failing), causes


def hash_strings(texts: Iterable[str]) -> Vector:
    """Return the uint64 BLAKE2b hash of each of `texts`."""
    digests = b"".join(blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in texts)
    return np.frombuffer(digests, "<u8")


def combine_hashes(*parts: Vector) -> Vector:
    """Return an elementwise uint64 hash of the integer arrays `parts`, which depends on their order."""
    key = np.zeros(np.shape(parts[0]), np.uint64)
    for part in parts:
        # A step of SplitMix64.
        key = key + part.astype(np.uint64) + np.uint64(_INCREMENT)
        key = (key ^ (key >> np.uint64(30))) * np.uint64(_MULTIPLIERS[0])
        key = (key ^ (key >> np.uint64(27))) * np.uint64(_MULTIPLIERS[1])
        key ^= key >> np.uint64(31)
    return key


def recover_last_part(keys: Vector, *leading_parts: Vector) -> Vector:
    """Return the array `last` for which `combine_hashes(*leading_parts, last)` equals `keys`.

    This is possible because SplitMix64 is a bijection.
    """
    for shift, multiplier in zip((31, 27, 30), (*reversed(_MULTIPLIERS), 1), strict=True):
        keys = keys ^ (keys >> np.uint64(shift)) ^ (keys >> np.uint64(2 * shift))
        keys = keys * np.uint64(pow(multiplier, -1, 2**64))
    return keys - combine_hashes(*leading_parts) - np.uint64(_INCREMENT)


def merge_labels(names: Sequence[list[str]], indices: Sequence[Indices]) -> tuple[list[str], Indices]:
    """Return the sorted union of the lists in `names`, and `indices` remapped into it and concatenated. -1 is kept."""
    union = sorted(set().union(*names))
    union_indices = {name: index for index, name in enumerate(union)}
    remapped = [
        np.array([*map(union_indices.__getitem__, labels), -1], np.int32)[part]
        for labels, part in zip(names, indices, strict=True)
    ]
    return union, np.concatenate(remapped)


def drop_unused_labels(labels: list[str], indices: Indices) -> tuple[list[str], Indices]:
    """Return the `labels` that `indices` refer to, and `indices` remapped into them. -1 is kept."""
    used = np.unique(indices[indices >= 0])
    remapped = np.where(indices >= 0, np.searchsorted(used, indices), -1)
    return [labels[index] for index in used], remapped.astype(np.int32)


def concatenate_fields(parts: Sequence[JudgmentSet], *fields: str) -> dict[str, Vector]:
    """Return the concatenation across `parts` of `counts`, `keys`, `identified` and each of `fields`."""
    all_fields = ("counts", "keys", "identified", *fields)
    return {field: np.concatenate([getattr(part, field) for part in parts]) for field in all_fields}


def compute_screen_keys(names: list[str], sizes: Vector, items: Indices, marks: Vector) -> Vector:
    """Return a hash of each screen's image names and their `marks`, independent of the display order."""
    return np.add.reduceat(combine_hashes(hash_strings(names)[items], marks), _compute_offsets(sizes))


def _compute_offsets(sizes: Vector) -> Indices:
    return np.cumsum(sizes, dtype=np.intp) - sizes
