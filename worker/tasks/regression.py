"""The tasks that split the anchors, tune and fit learners on a split, and assemble a model from coordinates."""

from collections import defaultdict
from functools import cached_property
from importlib.metadata import version
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from ...core.arrays import Matrix, Vector
from ...core.digests import compute_digest, compute_key
from ...core.errors import InputError
from ...core.schemas.metrics import Report, Score, Share
from ...core.serialization import Array, ArrayModel
from ...learning.assembly import (
    CrossValidationResult,
    build_ensemble,
    calibrate_space,
    fit_weighting,
    list_tuned_parameters,
    select_used_fits,
)
from ...learning.embedding import EmbeddingResult
from ...learning.encoders import BlockSource, select_first_variants
from ...learning.ensemble import Blend
from ...learning.folds import Validation, assign_folds, get_default_fold_count
from ...learning.learners import FittableLearner
from ...learning.metrics import format_coordinates_verdict, is_better_than_mean
from ...learning.model_selection import FitResult, fit_split
from ...learning.novelty import Sketch, group_near_duplicates, merge_groups_by_label
from ...learning.preprocessing import PreprocessingParams
from ...learning.regressors import AnyRegressor, GridEvaluator
from ...models.artifacts import Anchors, TrainedModel
from ...models.recipe import Recipe
from ...models.snapshot import CoordinateJudgments, Snapshot
from ...service.context import AppContext
from ...service.pictures import group_copies
from ...service.snapshots import read_result
from .base import Task

_MIN_GROUPS = 5

MODEL_REVISION = 1
"""Increment it when the last task of a training builds a different model from the same fits."""
Revision = Annotated[int, Field(exclude_if=lambda revision: revision == 0)]
"""0 is not serialized, so a task that was queued without the field keeps its key."""


class Splits(ArrayModel):
    """Each anchor's copy group, validation group and fold. Every array has shape (n_anchors,)."""

    copies: Array
    """Groups of anchors with very similar features, which need not be true copies."""
    groups: Array
    """The groups in `copies`, merged with the user's groups."""
    folds: Array

    @property
    def fold_count(self) -> int:
        """The number of folds."""
        return int(self.folds.max()) + 1

    @property
    def grouped_anchor_count(self) -> int:
        """The number of anchors that share their group in `copies` with another anchor."""
        return int((np.bincount(self.copies)[self.copies] > 1).sum())

    @cached_property
    def digest(self) -> str:
        """The hash of the three arrays."""
        return compute_digest(np.concatenate([self.copies, self.groups, self.folds], dtype="<i8").tobytes())


class SplitResult(ArrayModel):
    """The result of `SplitAnchorsTask`: the splits, and a description of each feature block."""

    splits: Splits
    extractor: dict[str, int]
    """The id of each block's extractor."""
    local: dict[str, bool]
    """Whether each block holds local descriptors."""


class SplitAnchorsTask(Task):
    """Groups very similar anchors, and assigns the groups to cross-validation folds."""

    kind: ClassVar[str] = "split-anchors"
    folds: int | None
    seed: int

    def run(self, context: AppContext) -> SplitResult:
        """Return the splits. Raise `InputError` if there are fewer than `_MIN_GROUPS` groups."""
        snapshot, blocks = self.load_anchors(context)
        # Additional settings of an extractor must not change the folds, or extending a grid would recompute it.
        first_blocks = {name: blocks[name] for name in select_first_variants(list(blocks))}
        copies = group_near_duplicates(Sketch.fit(first_blocks).transform(first_blocks))
        groups = merge_groups_by_label(copies, snapshot.groups)
        for group_ids, description in (
            (copies, "are very similar to or copies of"),
            (groups, "are in groups that number"),
        ):
            if (group_count := len(np.unique(group_ids))) < _MIN_GROUPS:
                raise InputError(
                    f"too few anchors: the {len(group_ids)} judged images {description} {group_count}, and validation needs "
                    f"{_MIN_GROUPS}. Judge more images that differ."
                )
        folds = assign_folds(groups, self.folds or get_default_fold_count(len(groups)), self.seed)
        return SplitResult(
            splits=Splits(copies=copies, groups=groups, folds=folds),
            extractor={name: id for id in self.extractors for name in context.get_extractor_spec(id).probe},
            local={name: block.ndim > 2 for name, block in blocks.items()},
        )


class FoldTask(Task):
    """A task on the anchors outside `fold`.

    Its key identifies the splits by their digest, so its result stays valid when the recipe's other features
    change.
    """

    splits: str
    """The digest of `derived`."""
    derived: Splits
    fold: int | None
    """The fold that is held out, if any."""
    embedding: str | None = None
    """The key of the result that holds the targets, if the judgments are not coordinates."""

    @property
    def label(self) -> str:
        return f"{self.subject} " + (
            "on all anchors" if self.fold is None else f"without fold {self.fold + 1}"
        )

    @property
    def subject(self) -> str:
        """The part of `label` that says what is computed."""
        return self.kind

    def load_targets(self, context: AppContext) -> tuple[Matrix, Vector]:
        """Return the targets, of shape (n_anchors, n_dimensions), and the (n_anchors,) mask of held-out rows."""
        if self.embedding is None:
            coordinates = read_result(context, Snapshot, self.snapshot).judgments
            assert isinstance(coordinates, CoordinateJudgments)
            return coordinates.values, self.derived.folds == self.fold
        embedded = read_result(context, EmbeddingResult, self.embedding)
        if len(np.unique(self.derived.groups[~embedded.absent])) < 2:
            raise InputError(
                "too few judgments are left when a tenth of the images is held out. Collect more."
            )
        return embedded.positions, embedded.absent


class GridSearchResult(ArrayModel):
    """The result of `GridSearchTask`: each regressor's validation error, keyed by the regressor's JSON."""

    by_regressor: dict[str, float]


class GridSearchTask(FoldTask):
    """Computes the validation error of each of `regressors` on one split."""

    kind: ClassVar[str] = "try-cells"
    sources: dict[str, BlockSource]
    preparation: PreprocessingParams
    validation: Validation
    regressors: list[AnyRegressor] = []

    @property
    def subject(self) -> str:
        return f"{len(self.regressors)} settings on {', '.join(self.sources)}"

    @cached_property
    def key_prefix(self) -> str:
        """The prefix shared by the keys of all tasks that differ only in `regressors`."""
        return self.compute_key_excluding("regressors")[:32]

    @cached_property
    def key(self) -> str:
        return (
            self.key_prefix
            + compute_key(*(regressor.model_dump_json() for regressor in self.regressors))[:32]
        )

    def run(self, context: AppContext) -> GridSearchResult:
        """Return each regressor's validation error on the rows that are not held out."""
        (targets, held_out_mask), blocks = self.load_targets(context), self.load_anchors(context)[1]
        inputs = {
            name: source.fit(blocks, ~held_out_mask).transform(blocks)[~held_out_mask]
            for name, source in self.sources.items()
        }
        evaluator = GridEvaluator(
            inputs,
            targets[~held_out_mask],
            self.preparation,
            self.validation.split(self.derived.groups[~held_out_mask]),
        )
        return GridSearchResult(
            by_regressor={
                regressor.model_dump_json(): evaluator.validate(regressor)[0] for regressor in self.regressors
            }
        )


class FitLearnerTask(FoldTask):
    """Fits and cross-validates `learner` on one split."""

    kind: ClassVar[str] = "cross-validate"
    sources: dict[str, BlockSource]
    learner: FittableLearner

    @property
    def subject(self) -> str:
        return getattr(self.learner, "name", self.learner.kind)

    def run(self, context: AppContext) -> FitResult:
        """Return the learner's fit."""
        (targets, held_out_mask), splits = self.load_targets(context), self.derived
        return fit_split(
            self.learner,
            self.load_anchors(context)[1],
            targets,
            splits.groups,
            held_out_mask,
            splits.copies,
            self.sources,
        )


class WeighMethodsTask(FoldTask):
    """Learns to combine the learners whose fits are stored under the keys in `fits`."""

    kind: ClassVar[str] = "weigh-methods"
    fits: list[str]
    regressors: list[AnyRegressor]
    validation: Validation

    def run(self, context: AppContext) -> FitResult:
        """Return the fit of the combination."""
        targets, held_out_mask = self.load_targets(context)
        fits = [fit for key in self.fits if (fit := read_result(context, FitResult, key)).combine]
        return fit_weighting(
            fits, self.regressors, targets, self.derived.groups, held_out_mask, self.validation
        )


class EnsembleSelection(ArrayModel):
    """The validation results and the blend that the scheduler derived from the fits."""

    validation: CrossValidationResult
    blend: Blend


class AssembleCoordinateModelTask(Task):
    """The last task of a training on coordinates: assembles the model from the fits."""

    kind: ClassVar[str] = "finish-model"
    recipe: Recipe
    survey: str
    """The key of the `SplitResult`."""
    fits: list[str]
    """The key of each learner's fit on all anchors."""
    derived: EnsembleSelection | None = None
    revision: Revision = 0

    def run(self, context: AppContext) -> TrainedModel:
        """Return the calibrated model with its anchors and report."""
        assert self.derived is not None
        validation, blend = self.derived.validation, self.derived.blend
        snapshot, blocks = self.load_anchors(context)
        judgments = snapshot.judgments
        assert isinstance(judgments, CoordinateJudgments)
        targets = judgments.values
        splits = read_result(context, SplitResult, self.survey).splits
        fits = [read_result(context, FitResult, key) for key in self.fits]
        ensemble, loo_predictions = build_ensemble(select_used_fits(fits, self.recipe.combination), blend)
        points = targets if validation.search_given else loo_predictions
        errors = validation.held_out - targets
        extractor_specs = self.select_extractor_specs(context, ensemble.blocks)
        extracted_blocks = {name: blocks[name] for spec in extractor_specs for name in spec.probe}
        space = calibrate_space(
            ensemble, extracted_blocks, splits.copies, errors, points, judgments.dimensions
        )
        return TrainedModel(
            recipe=self.recipe.model_dump(mode="json"),
            extractor_specs=extractor_specs,
            space=space.model_copy(update={"measure": judgments.measure}),
            anchors=Anchors(
                names=snapshot.names,
                digests=snapshot.digests,
                positions=targets,
                radius=np.zeros(len(targets)),
                held_out=validation.held_out,
                errors=np.linalg.norm(errors, axis=1)
                / np.linalg.norm(targets - targets.mean(axis=0), axis=1).mean(),
            ),
            report=self._build_report(context, snapshot, splits, self.derived, fits),
        )

    def _build_report(
        self,
        context: AppContext,
        snapshot: Snapshot,
        splits: Splits,
        selection: EnsembleSelection,
        fits: list[FitResult],
    ) -> Report:
        methods = [name for fit in select_used_fits(fits, self.recipe.combination) for name in fit.methods]
        assert isinstance(snapshot.judgments, CoordinateJudgments)
        targets, dimensions = snapshot.judgments.values, snapshot.judgments.dimensions
        scores = {score.name: score for score in selection.validation.methods}
        held_out = Score.model_validate(scores[self.recipe.combination].model_dump())
        has_learned = is_better_than_mean(selection.validation.held_out, targets, splits.groups)
        return Report(
            recipe=self.recipe.name,
            version=version("kinspace"),
            method=self.recipe.combination,
            dimensions=dimensions,
            anchors=len(targets),
            **describe_copies(context, snapshot, splits),
            folds=splits.fold_count,
            learned=has_learned,
            verdict=format_coordinates_verdict(has_learned, held_out, scores["mean"]),
            held_out=held_out,
            methods=list(scores.values()),
            shares=[
                Share(
                    dimension=dimensions[dimension_index],
                    method=methods[method_index],
                    weight=float(selection.blend.weights[method_index, dimension_index]),
                )
                for dimension_index, method_index in np.argwhere(selection.blend.weights.T)
            ],
            tuned=list_tuned_parameters(fits),
            measure=snapshot.judgments.measure,
            warnings=snapshot.warnings,
        )


def describe_copies(context: AppContext, snapshot: Snapshot, splits: Splits) -> dict[str, Any]:
    """Return the `Report` fields that divide the anchors grouped in `splits.copies` into true copies and others."""
    rows_by_group = defaultdict(list)
    for row, group in enumerate(splits.copies.tolist()):
        rows_by_group[group].append(row)
    copy_groups = sorted(
        sorted(snapshot.names[rows[index]] for index in indices)
        for rows in rows_by_group.values()
        for indices in group_copies(context, [snapshot.digests[row] for row in rows])
    )
    copy_count = sum(map(len, copy_groups))
    return {
        "copies": copy_count,
        "copy_groups": copy_groups,
        "similar_anchors": splits.grouped_anchor_count - copy_count,
    }
