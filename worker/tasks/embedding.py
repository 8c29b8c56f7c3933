"""The tasks that embed answers or ratings, and the task that assembles a model from the embeddings."""

from importlib.metadata import version
from typing import ClassVar

import numpy as np

from ...core.arrays import Matrix
from ...core.errors import InputError
from ...core.schemas.metrics import Curve, Report, Score
from ...core.serialization import ArrayModel
from ...learning.assembly import (
    build_ensemble,
    calibrate_space,
    fit_blend,
    list_tuned_parameters,
    predict_with_combinations,
    select_used_fits,
)
from ...learning.classification import Labels
from ...learning.embedding import Embedder, EmbeddingParams, EmbeddingResult
from ...learning.ensemble import Blend, Ensemble, SimilarityTransform
from ...learning.evaluation import COSINE, FoldPredictions, HeldOutEvaluation, score_folds
from ...learning.judgments import Comparisons, ValidationScore
from ...learning.metrics import format_relations_verdict
from ...learning.model_selection import FitResult
from ...models.artifacts import Anchors, TrainedModel, compute_judgments_digest
from ...models.recipe import Recipe
from ...models.snapshot import CoordinateJudgments, Snapshot
from ...service.context import AppContext
from ...service.snapshots import read_result
from .base import Task
from .regression import FoldTask, Revision, SplitResult, Splits, describe_copies

JOINT_METHOD = "joint"


class _EmbeddingTask(FoldTask):
    """A task that embeds the judgments that remain when `fold` is held out."""

    landmarks: int

    def build_embedder(self, context: AppContext) -> Embedder:
        snapshot, blocks = self.load_anchors(context)
        assert not isinstance(snapshot.judgments, CoordinateJudgments | Labels)
        splits = self.derived
        return Embedder(
            snapshot.judgments,
            blocks,
            splits.groups,
            splits.folds == self.fold,
            self.landmarks,
            splits.copies,
        )


class EmbeddingSearchResult(ArrayModel):
    """The result of `EmbeddingSearchTask`. `trials` holds one score for each setting."""

    trials: list[ValidationScore]


class EmbeddingSearchTask(_EmbeddingTask):
    """Scores each of the embedding hyperparameter `settings` on one split."""

    kind: ClassVar[str] = "try-settings"
    settings: list[EmbeddingParams]
    on_the_fold: bool = False
    """Whether to score on the held-out fold, for the report's curves. Tuning never uses that fold."""

    def run(self, context: AppContext) -> EmbeddingSearchResult:
        """Return the score of each setting, in order."""
        embedder = self.build_embedder(context)
        return EmbeddingSearchResult(
            trials=list(
                map(embedder.score_held_out if self.on_the_fold else embedder.validate, self.settings)
            )
        )


class EmbedJudgmentsTask(_EmbeddingTask):
    """Embeds one split's judgments with the hyperparameters in `setting`."""

    kind: ClassVar[str] = "embed-judgments"
    setting: EmbeddingParams

    def run(self, context: AppContext) -> EmbeddingResult:
        """Return the embedding."""
        return self.build_embedder(context).embed(self.setting)


class SplitResultKeys(ArrayModel):
    """The keys of one split's results."""

    embedding: str
    fits: list[str]
    """The key of each learner's fit. It is empty for a joint fit."""


class AssembleEmbeddingModelTask(Task):
    """The last task of a training on answers or ratings: scores the folds and assembles the model."""

    kind: ClassVar[str] = "finish-space"
    recipe: Recipe
    survey: str
    """The key of the `SplitResult`."""
    setting: EmbeddingParams
    whole: SplitResultKeys
    """The keys of the results on all anchors."""
    folds: list[SplitResultKeys]
    curves: list[Curve]
    previous: str | None
    """The key of the model whose coordinates the new model is aligned with."""
    revision: Revision = 0

    def run(self, context: AppContext) -> TrainedModel:
        """Return the calibrated model with its anchors and report."""
        snapshot, blocks = self.load_anchors(context)
        assert not isinstance(snapshot.judgments, CoordinateJudgments | Labels)
        splits = read_result(context, SplitResult, self.survey).splits
        embedding = read_result(context, EmbeddingResult, self.whole.embedding)
        frame = self._fit_frame(context, snapshot, embedding.positions)
        positions = frame.transform(embedding.positions)
        fits = [read_result(context, FitResult, key) for key in self.whole.fits]
        ensemble, predicted = self._build_ensemble(embedding, fits)
        ensemble = ensemble.model_copy(update={"frame": frame})

        folds = (
            self._load_fold(context, result_keys, splits.folds == fold)
            for fold, result_keys in enumerate(self.folds)
        )
        held_out = score_folds(snapshot.judgments, blocks, folds, splits.groups, self._method, positions)
        if np.isfinite(held_out.errors).sum() < 2:
            raise InputError(
                "too few judgments are left when a tenth of the images is held out. Collect more."
            )
        points = positions if held_out.search_uses_embedded_positions else frame.transform(predicted)
        dimensions = [f"d{index + 1}" for index in range(positions.shape[1])]
        extractor_specs = self.select_extractor_specs(context, ensemble.blocks)
        extracted_blocks = {name: blocks[name] for spec in extractor_specs for name in spec.probe}
        space = calibrate_space(
            ensemble, extracted_blocks, splits.copies, held_out.positions - positions, points, dimensions
        )
        questions = np.unique(snapshot.judgments.compute_question_ids(len(positions)))
        return TrainedModel(
            recipe=self.recipe.model_dump(mode="json"),
            extractor_specs=extractor_specs,
            space=space.model_copy(update={"questions": questions}),
            anchors=Anchors(
                names=snapshot.names,
                digests=snapshot.digests,
                positions=positions,
                radius=space.radius.predict(
                    np.minimum(space.novelty_detector.knn_distances, space.radius.max_knn_distance)
                ),
                held_out=held_out.positions,
                errors=held_out.errors,
            ),
            report=self._build_report(context, snapshot, splits, held_out, dimensions).model_copy(
                update={"tuned": list_tuned_parameters(fits)}
            ),
            judgments_digest=compute_judgments_digest(snapshot.digests, snapshot.judgments),
        )

    @property
    def _method(self) -> str:
        return JOINT_METHOD if self.setting.blocks else self.recipe.combination

    def _fit_frame(self, context: AppContext, snapshot: Snapshot, positions: Matrix) -> SimilarityTransform:
        """Return the transform that aligns `positions` with the previous model, or else with their principal axes.

        Only metric scaling has a meaningful unit, so the positions of every other method are also rescaled.
        """
        should_scale = self.setting.method != "metric"
        if self.previous is not None:
            previous_anchors = context.load_model(self.previous).anchors
            previous_rows_by_name = {name: row for row, name in enumerate(previous_anchors.names)}
            previous_rows_by_row = {
                row: previous_rows_by_name[name]
                for row, name in enumerate(snapshot.names)
                if name in previous_rows_by_name
            }
            if len(previous_rows_by_row) > 2:
                return SimilarityTransform.fit_procrustes(
                    positions[list(previous_rows_by_row)],
                    previous_anchors.positions[list(previous_rows_by_row.values())],
                    should_scale,
                )
        return SimilarityTransform.fit_principal_axes(positions, should_scale)

    def _build_ensemble(self, embedding: EmbeddingResult, fits: list[FitResult]) -> tuple[Ensemble, Matrix]:
        """Return the ensemble, and its predictions for the anchors, of shape (n_anchors, n_dimensions)."""
        if embedding.predictor and embedding.predicted is not None:
            identity_blend = Blend(
                weights=np.ones((1, self.setting.dimensions)), centre=embedding.positions.mean(axis=0)
            )
            return Ensemble(predictors=[embedding.predictor], blend=identity_blend), embedding.predicted
        combination = self.recipe.combination
        return build_ensemble(
            select_used_fits(fits, combination), fit_blend(fits, embedding.positions, combination)
        )

    def _load_fold(
        self, context: AppContext, result_keys: SplitResultKeys, held_out_mask: Matrix
    ) -> FoldPredictions:
        embedded = read_result(context, EmbeddingResult, result_keys.embedding)
        if embedded.predicted is not None:
            return FoldPredictions(held_out_mask, embedded, {JOINT_METHOD: embedded.predicted})
        fits = [read_result(context, FitResult, key) for key in result_keys.fits]
        return FoldPredictions(
            held_out_mask, embedded, predict_with_combinations(fits, embedded.positions, embedded.absent)
        )

    def _build_report(
        self,
        context: AppContext,
        snapshot: Snapshot,
        splits: Splits,
        held_out: HeldOutEvaluation,
        dimensions: list[str],
    ) -> Report:
        scores, judgments = {score.name: score for score in held_out.methods}, snapshot.judgments
        assert not isinstance(judgments, Labels)
        model_score = Score.model_validate(scores[self._method].model_dump())
        return Report(
            recipe=self.recipe.name,
            version=version("kinspace"),
            method=self._method,
            dimensions=dimensions,
            anchors=len(snapshot.names),
            **describe_copies(context, snapshot, splits),
            folds=len(self.folds),
            learned=held_out.learned,
            verdict=format_relations_verdict(held_out.learned, model_score, scores["mean"], scores[COSINE]),
            held_out=model_score,
            methods=held_out.methods,
            judgments=judgments.kind,
            chosen=self.setting.describe(),
            agreement=judgments.compute_agreement() if isinstance(judgments, Comparisons) else None,
            curves=self.curves,
            warnings=snapshot.warnings,
        )
