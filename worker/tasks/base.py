"""The base class of training tasks."""

from abc import abstractmethod
from functools import cached_property, lru_cache
from typing import ClassVar

import numpy as np

from ...core.arrays import Matrix
from ...core.digests import compute_key
from ...core.serialization import ArrayModel
from ...models.extractor_spec import ExtractorSpec
from ...models.snapshot import Snapshot
from ...service.context import AppContext
from ...service.inference import build_feature_blocks, read_stored_rows
from ...service.snapshots import read_result

_BATCH_SIZE = 1000

TASK_VERSION = 2
"""Increment it when a task's result changes for the same inputs."""


class Task(ArrayModel):
    """A unit of training that a worker runs. Its key hashes its fields, so that no result is computed twice."""

    kind: ClassVar[str]
    snapshot: str
    """The key of the training's snapshot."""
    extractors: tuple[int, ...]
    """The ids of the extractors whose features the task reads."""

    @cached_property
    def key(self) -> str:
        """The key under which the result is stored."""
        return self.compute_key_excluding()

    def compute_key_excluding(self, *fields: str) -> str:
        """Return the hash of the task without `fields`, and without `derived`, which the other fields determine."""
        return compute_key(TASK_VERSION, self.kind, self.model_dump_json(exclude={"derived", *fields}))

    @property
    def label(self) -> str:
        """A short description for logs and Flower."""
        return self.kind

    @abstractmethod
    def run(self, context: AppContext) -> ArrayModel:
        """Compute and return the task's result."""

    def load_anchors(self, context: AppContext) -> tuple[Snapshot, dict[str, Matrix]]:
        """Return the snapshot, and the anchors' feature blocks by name, each of shape (n_anchors, ...)."""
        return _load_anchors(context, self.snapshot, self.extractors)

    def select_extractor_specs(self, context: AppContext, block_names: list[str]) -> list[ExtractorSpec]:
        """Return the specs of the extractors that produce any of `block_names`, so that a model runs no others."""
        return [
            spec
            for spec in map(context.get_extractor_spec, self.extractors)
            if set(block_names) & set(spec.probe)
        ]


@lru_cache(maxsize=1)
def _load_anchors(
    context: AppContext, snapshot_key: str, extractor_ids: tuple[int, ...]
) -> tuple[Snapshot, dict[str, Matrix]]:
    snapshot = read_result(context, Snapshot, snapshot_key)
    blocks: dict[str, Matrix] = {}
    # Read in batches, so that the stored rows and the blocks are never both fully in memory.
    for start in range(0, len(snapshot.digests), _BATCH_SIZE):
        digests = snapshot.digests[start : start + _BATCH_SIZE]
        for name, batch in build_feature_blocks(
            context, read_stored_rows(context, digests, extractor_ids), digests, extractor_ids
        ).items():
            if not start:
                blocks[name] = np.empty((len(snapshot.digests), *batch.shape[1:]), batch.dtype)
            blocks[name][start : start + _BATCH_SIZE] = batch
    return snapshot, blocks
