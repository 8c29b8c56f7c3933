"""Training snapshots, the stored form of imported answers and ratings, and the conversion between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field

from ..core import limits
from ..core.arrays import Vector
from ..core.errors import InputError, LimitError, format_list
from ..core.schemas.base import Measure
from ..core.schemas.metrics import Exclusion
from ..core.serialization import Array, ArrayModel, stored_as
from ..formats.judgments.ratings import Ratings
from ..formats.judgments.types import Answers, QuestionKind, combine_hashes, hash_strings, screen_respondents
from ..learning.classification import Labels
from ..learning.judgments import Comparisons, Dissimilarities

_MIN_SHARED_FRACTION = 0.8
"""Two independent batches of anonymous answers to the same questions agree on about 0.7."""


class CoordinateJudgments(ArrayModel):
    """Judgments that give each anchor's coordinates: `values` is (anchors, dimensions)."""

    kind: Literal["coords"] = "coords"
    dimensions: list[str]
    values: Array
    measure: Measure = "euclidean"

    def get_judged_mask(self, anchor_count: int) -> Vector:
        """Return an all-true mask, because every anchor has coordinates."""
        return np.ones(anchor_count, bool)

    def list_warnings(self, names: list[str]) -> list[str]:
        """Return no warnings."""
        return []

    def select_images(self, mask: Vector) -> Self:
        """Return the coordinates of the anchors in `mask`."""
        return self.model_copy(update={"values": self.values[mask]})

    def check_trainable(self, location: str) -> None:
        """Raise `InputError` if there are too few anchors or all are equal. The message starts with `location`."""
        if len(self.values) < limits.MIN_ANCHORS:
            raise InputError(
                f"{location}: too few anchors ({len(self.values)}). Training needs coordinates for at least "
                f"{limits.MIN_ANCHORS} readable images, and does well from about 100."
            )
        if not np.ptp(self.values, axis=0).any():
            raise InputError(
                f"{location}: every anchor has the same coordinates, so there is nothing to learn."
            )


class Snapshot(ArrayModel):
    """The judgments that one training uses, as they were when it was requested.

    Anchors are sorted by digest, so that neither their names nor their ingestion order affect the model.
    """

    names: list[str]
    digests: list[str]
    judgments: CoordinateJudgments | Comparisons | Dissimilarities | Labels = Field(discriminator="kind")
    notes: list[str] = []
    groups: list[str] = []
    """The user's group label for each anchor. Empty if no anchor has one."""
    left_out: list[str] = []
    """Judged images that failed, or are no longer in the collection."""

    def select_images(self, mask: Vector) -> Self:
        """Return a snapshot of the anchors in `mask`, without those that were judged only against excluded anchors."""
        rows = np.flatnonzero(mask)
        rows = rows[self.judgments.select_images(mask).get_judged_mask(len(rows))]
        return type(self)(
            names=[self.names[row] for row in rows],
            digests=[self.digests[row] for row in rows],
            judgments=self.judgments.select_images(np.isin(np.arange(len(mask)), rows)),
            notes=self.notes,
            groups=[self.groups[row] for row in rows] if self.groups else [],
            left_out=sorted(self.left_out + [self.names[row] for row in np.flatnonzero(~mask)]),
        )

    def shares_judgments(self, other: Snapshot) -> bool:
        """Return True if most answers or ratings of the smaller snapshot are also in the larger one."""
        if self.judgments.kind != other.judgments.kind:
            return False
        keys, other_keys = self._list_judgment_keys(), other._list_judgment_keys()
        shared_count = len(np.intersect1d(keys, other_keys, assume_unique=True))
        return shared_count >= _MIN_SHARED_FRACTION * min(len(keys), len(other_keys)) > 0

    def _list_judgment_keys(self) -> Vector:
        if isinstance(self.judgments, Dissimilarities):
            return np.unique(
                combine_hashes(self.judgments.screens, self.judgments.values.astype(float).view(np.uint64))
            )
        return np.unique(self.judgments.screens) if isinstance(self.judgments, Comparisons) else np.empty(0)

    @property
    def warnings(self) -> list[str]:
        """The warnings about missing images, the snapshot's notes, and the warnings about its judgments."""
        missing_warning = (
            f"Judged images that failed or were removed are left out: {format_list(self.left_out)}."
        )
        return [
            *([missing_warning] if self.left_out else []),
            *self.notes,
            *self.judgments.list_warnings(self.names),
        ]


class StoredJudgments(ArrayModel):
    """The answers or the ratings of one imported file."""

    answers: Answers | None = None
    ratings: Ratings | None = None
    contributed_counts: Annotated[Array, stored_as("fresh")]
    """The part of each row's count that no other import in the collection contains."""

    @classmethod
    def from_rows(cls, rows: Answers | Ratings, fresh: Vector) -> StoredJudgments:
        """Store `rows` in the field for their type."""
        return (
            cls(answers=rows, contributed_counts=fresh)
            if isinstance(rows, Answers)
            else cls(ratings=rows, contributed_counts=fresh)
        )

    @property
    def rows(self) -> Answers | Ratings:
        """The answers or the ratings, whichever is present."""
        rows = self.ratings if self.answers is None else self.answers
        assert rows is not None
        return rows


@dataclass(frozen=True)
class TrainingJudgments:
    """Judgments for training, the image names that their indices refer to, and the excluded respondents."""

    names: list[str]
    judgments: Comparisons | Dissimilarities
    excluded: list[Exclusion]


def build_training_judgments(parts: Sequence[Answers | Ratings]) -> TrainingJudgments:
    """Merge `parts`, which are all answers or all ratings. Exclude respondents who fail their catch trials."""
    if ratings := [part for part in parts if isinstance(part, Ratings)]:
        joined = Ratings.concatenate(ratings)
        pairs, values, counts = joined.average_by_pair()
        screens = combine_hashes(*hash_strings(joined.names)[pairs.T])
        return TrainingJudgments(
            joined.names, Dissimilarities(rows=pairs, weights=counts, screens=screens, values=values), []
        )
    answers = Answers.concatenate([part for part in parts if isinstance(part, Answers)])
    accepted, causes = screen_respondents(answers)
    answers = answers.select_rows(accepted)
    if answers.count_triplets() > limits.MAX_TRIPLETS:
        raise LimitError(f"the answers make more than {limits.MAX_TRIPLETS:,} triplets in all.")
    triplets = answers.to_triplets()
    repeats = pd.Series(answers.keys).groupby(answers.keys).cumcount().to_numpy()
    judgments = Comparisons(
        rows=triplets.rows,
        weights=triplets.weights,
        screens=combine_hashes(answers.keys, repeats)[triplets.answer],
        adaptive=answers.adaptive[triplets.answer],
        probed=(answers.kind == QuestionKind.PROBE)[triplets.answer],
    )
    excluded = [Exclusion(respondent=respondent, cause=cause) for respondent, cause in sorted(causes.items())]
    return TrainingJudgments(answers.names, judgments, excluded)


def reorder_judgments(
    judgments: Comparisons | Dissimilarities, order: Sequence[int]
) -> Comparisons | Dissimilarities:
    """Renumber the images so that `order[i]` becomes i, and sort `judgments`, so that row order has no effect."""
    rows = np.argsort(order).astype(np.int32)[judgments.rows]
    if isinstance(judgments, Dissimilarities):
        rows.sort(axis=1)
    return judgments.model_copy(update={"rows": rows}).select(np.lexsort((judgments.screens, *rows.T[::-1])))
