"""Cross-validation splits that never separate the rows of a group."""

import heapq
from typing import Literal

import numpy as np
from pydantic import Field

from ..core.arrays import Indices
from ..core.serialization import ArrayModel


def get_default_fold_count(anchor_count: int) -> int:
    """Return the default number of folds. Small sets get more, so that each fold trains on most of the anchors."""
    return 10 if anchor_count <= 500 else 5


def assign_folds(groups: Indices, n_folds: int, seed: int = 0) -> Indices:
    """Return each row's fold, as balanced as `groups` allow. With fewer groups than folds, the last are empty."""
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.random.default_rng(seed).permutation(len(sizes))
    loads = [(0, fold) for fold in range(n_folds)]
    group_folds = np.empty(len(sizes), int)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        load, fold = loads[0]
        group_folds[group] = fold
        heapq.heapreplace(loads, (load + int(sizes[group]), fold))
    return group_folds[group_indices]


def sample_group_representatives(groups: Indices, limit: int) -> Indices:
    """Return the sorted indices of the first row of each group, or of a seeded sample of `limit` groups."""
    rows = np.unique(groups, return_index=True)[1]
    return np.sort(np.random.default_rng(0).permutation(rows)[:limit])


class Validation(ArrayModel):
    """The inner cross-validation that scores grid points on the training rows. A group is held out as a whole."""

    method: Literal["k-fold", "leave-one-out", "subsampling"] = "k-fold"
    folds: int = Field(default=5, ge=2, le=100)
    repeats: int = Field(default=10, ge=1, le=1000)
    share: float = Field(default=0.2, ge=0.01, le=0.5)
    """The fraction of the groups that each repeat of subsampling holds out."""
    seed: int = Field(default=0, ge=0)

    def split(self, groups: Indices) -> list[Indices]:
        """Return the indices of the rows that each split holds out. Every row is held out at least once."""
        labels, group_indices = np.unique(groups, return_inverse=True)
        if self.method != "subsampling":
            row_folds = (
                assign_folds(groups, self.folds, self.seed) if self.method == "k-fold" else group_indices
            )
            return [np.flatnonzero(row_folds == fold) for fold in np.unique(row_folds)]
        rng, size = np.random.default_rng(self.seed), max(1, round(self.share * len(labels)))
        drawn = [rng.choice(len(labels), size, replace=False) for _ in range(self.repeats)]
        # Stacking needs a prediction for every row, so groups that were never drawn get additional splits.
        missed = np.setdiff1d(np.arange(len(labels)), drawn)
        drawn += [missed[start : start + size] for start in range(0, len(missed), size)]
        return [np.flatnonzero(np.isin(group_indices, test_groups)) for test_groups in drawn]
