"""The stored forms of trained models and tag models, which consist of arrays and JSON."""

from functools import cached_property
from typing import Annotated, Any

import numpy as np

from ..core.arrays import Blocks, Matrix, Vector
from ..core.digests import compute_digest, compute_key
from ..core.errors import SetupError
from ..core.schemas.base import Schema
from ..core.schemas.images import TagReport
from ..core.schemas.metrics import Report
from ..core.serialization import Array, ArrayModel, deserialize_model, read_model_json, stored_as
from ..learning.classification import PlattCalibrator, SupportVectors
from ..learning.encoders import BlockSource
from ..learning.ensemble import Space
from ..learning.judgments import Comparisons, Dissimilarities
from ..learning.metrics import is_significantly_larger
from .extractor_spec import ExtractorSpec

MODEL_FORMAT_VERSION = 3

_MIN_EQUAL_FRACTION = 1 / 3
"""The fraction of the common anchors whose coordinates must be equal. Fewer may coincide by chance on a coarse scale.
"""


class Anchors(ArrayModel):
    """A model's anchors. Every field has one entry per anchor."""

    names: list[str]
    digests: list[str]
    positions: Array
    radius: Array
    held_out: Array
    """(n, d): each anchor's held-out prediction."""
    errors: Array
    """Each anchor's held-out error, relative to the baseline's error."""

    @cached_property
    def row_indices(self) -> dict[tuple[str, str], int]:
        """Each anchor's row by (name, digest). An image whose content was replaced is no longer an anchor."""
        return {anchor: row for row, anchor in enumerate(zip(self.names, self.digests, strict=True))}


class TrainedModel(ArrayModel):
    """The result of training a recipe: the space, its anchors and its report."""

    format: int = MODEL_FORMAT_VERSION
    recipe: dict[str, Any]
    extractor_specs: Annotated[list[ExtractorSpec], stored_as("pins")]
    """The specs of the extractors whose blocks the model reads."""
    space: Space
    anchors: Anchors
    report: Report
    judgments_digest: str | None = None
    """Identifies the answers or ratings that it trained on. None for coordinates, and in older models."""

    def compute_paired_errors(
        self, other: TrainedModel, shares_judgments: bool = False
    ) -> tuple[Vector, Vector]:
        """Return both models' held-out errors on the anchors for which both had the same judgments.

        Errors against different judgments are not comparable, so the arrays may be empty. `shares_judgments`
        states that their snapshots have mostly the same answers or ratings, which the models alone cannot show.
        """
        shared = sorted(self.anchors.row_indices.keys() & other.anchors.row_indices.keys())
        rows, other_rows = ([model.anchors.row_indices[key] for key in shared] for model in (self, other))
        if self.report.judgments == other.report.judgments == "coords":
            return self._pair_coordinate_errors(other, rows, other_rows)
        if shares_judgments or (self.judgments_digest and self.judgments_digest == other.judgments_digest):
            return self.anchors.errors[rows], other.anchors.errors[other_rows]
        return np.empty(0), np.empty(0)

    def _pair_coordinate_errors(
        self, other: TrainedModel, rows: list[int], other_rows: list[int]
    ) -> tuple[Vector, Vector]:
        """Return both models' errors relative to one baseline error, since each model's own depends on its other
        anchors.
        """
        names, other_names = self.space.dimensions, other.space.dimensions
        if not rows or len(names) != len(other_names) or self.space.measure != other.space.measure:
            return np.empty(0), np.empty(0)
        columns = [other_names.index(name) for name in names] if {*names} == {*other_names} else slice(None)
        positions, other_positions = (
            self.anchors.positions[rows],
            other.anchors.positions[other_rows][:, columns],
        )
        equal = (np.abs(positions - other_positions) <= 1e-6 * np.ptp(positions, axis=0)).all(axis=1)
        if equal.mean() < _MIN_EQUAL_FRACTION or not np.ptp(positions[equal], axis=0).any():
            return np.empty(0), np.empty(0)
        baseline_error = np.linalg.norm(positions[equal] - positions[equal].mean(axis=0), axis=1).mean()
        errors, other_errors = (
            np.linalg.norm(anchors.held_out[indices] - anchors.positions[indices], axis=1)[equal]
            / baseline_error
            for anchors, indices in ((self.anchors, rows), (other.anchors, other_rows))
        )
        return errors, other_errors

    def is_significantly_worse(self, other: TrainedModel, shares_judgments: bool = False) -> bool:
        """Return True if only `other` learned anything, or if this model's paired errors are significantly larger."""
        return (other.report.learned and not self.report.learned) or is_significantly_larger(
            *self.compute_paired_errors(other, shares_judgments)
        )


class Tagger(ArrayModel):
    """A trained tag model, with the labelled images that it was trained on."""

    format: int = MODEL_FORMAT_VERSION
    tags: list[str]
    extractor_specs: Annotated[list[ExtractorSpec], stored_as("pins")]
    """The specs of the extractors whose blocks the model reads."""
    sources: dict[str, BlockSource]
    machines: SupportVectors
    sigmoids: PlattCalibrator
    names: list[str]
    digests: list[str]
    labels: Array
    """(labelled images, tags)"""
    report: TagReport

    @cached_property
    def row_indices(self) -> dict[tuple[str, str], int]:
        """Each labelled image's row by (name, digest). Labels do not apply to new content under the same name."""
        return {image: row for row, image in enumerate(zip(self.names, self.digests, strict=True))}

    def decision_function(self, blocks: Blocks) -> Matrix:
        """Return the decision values (images, tags) for the extracted `blocks`."""
        return self.machines.decision_function(
            {name: source.transform(blocks) for name, source in self.sources.items()}
        )

    def predict_probabilities(self, blocks: Blocks) -> Matrix:
        """Return the calibrated probabilities (images, tags) for the extracted `blocks`."""
        return self.sigmoids.transform(self.decision_function(blocks))


def compute_judgments_digest(image_digests: list[str], judgments: Comparisons | Dissimilarities) -> str:
    """Return one digest of all `judgments`, independent of their order."""
    columns: list[Matrix] = [judgments.rows, judgments.weights]
    if isinstance(judgments, Dissimilarities):
        columns.append(judgments.values)
    table = np.column_stack(columns).astype("<f8")
    return compute_key(judgments.kind, image_digests, compute_digest(table[np.lexsort(table.T)].tobytes()))


def summarize_report(report: Schema) -> dict[str, Any]:
    """Return the part of `report` that is stored in the model's database row."""
    return report.model_dump(mode="json", exclude={"methods", "shares", "curves", "copy_groups"})


def load_trained_model(data: bytes) -> TrainedModel:
    """Deserialize a stored `TrainedModel`."""
    return load_artifact(TrainedModel, data)


def load_artifact[B: ArrayModel](model_class: type[B], data: bytes) -> B:
    """Deserialize `data` as `model_class`. Raise `SetupError` if its format is newer than this version supports."""
    version = read_model_json(data)["format"]
    if version > MODEL_FORMAT_VERSION:
        raise SetupError(
            f"the model has format {version}, but this Kinspace reads up to {MODEL_FORMAT_VERSION}. Upgrade it."
        )
    return deserialize_model(model_class, data)
