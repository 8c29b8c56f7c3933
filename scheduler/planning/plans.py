"""The plans that decide which tasks a training runs next, for coordinates, answers, ratings and tags.

A plan only reads, so the same stored results always give the same tasks. A fold of None stands for all the anchors.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from ...core.errors import InputError
from ...core.schemas.metrics import Curve
from ...db.engine import iter_batches
from ...learning.assembly import cross_validate, fit_blend
from ...learning.classification import Labels
from ...learning.embedding import EmbeddingParams, RelationalJudgments, rank_params
from ...learning.encoders import BlockSource
from ...learning.evaluation import count_test_folds
from ...learning.judgments import ValidationScore
from ...learning.learners import BlockRidge
from ...learning.model_selection import FitResult, GridPoint, GridSearch, TunedLearner, get_best_point
from ...models.job_counts import (
    GRID_POINTS_PER_JOB,
    LEARNING_CURVE_FRACTIONS,
    SETTINGS_PER_JOB,
    SPACE_FOLD_COUNT,
    TAG_FOLD_COUNT,
)
from ...models.snapshot import CoordinateJudgments, Snapshot
from ...worker.tasks.base import Task
from ...worker.tasks.embedding import (
    AssembleEmbeddingModelTask,
    EmbeddingSearchResult,
    EmbeddingSearchTask,
    EmbedJudgmentsTask,
    SplitResultKeys,
)
from ...worker.tasks.regression import (
    MODEL_REVISION,
    AssembleCoordinateModelTask,
    EnsembleSelection,
    FitLearnerTask,
    GridSearchResult,
    GridSearchTask,
    SplitResult,
    WeighMethodsTask,
)
from ...worker.tasks.tags import AssembleTaggerTask, SvmSearchTask
from .planner import Planner, PlanSteps

_SettingsByFold = dict[int | None, list[EmbeddingParams]]


@dataclass(frozen=True)
class FinishedPlan:
    """The outcome of a plan whose tasks are all done."""

    key: str
    """The key of the result that is the model."""


def plan_next_tasks(planner: Planner, previous_key: str | None) -> list[Task] | FinishedPlan:
    """Return the next tasks that have no result, or `FinishedPlan` if there are none.

    `previous_key` is the key of the model that a learned space is aligned with.
    """
    judgments = planner.results.read(Snapshot, planner.snapshot).judgments
    if isinstance(judgments, Labels):
        steps = _plan_tag_model(planner)
    elif isinstance(judgments, CoordinateJudgments):
        steps = _plan_coordinate_model(planner, judgments)
    else:
        steps = _plan_learned_space(planner, judgments, previous_key)
    last_key = ""
    for tasks in steps:
        if missing_tasks := planner.results.find_missing_tasks(tasks):
            return missing_tasks
        last_key = tasks[-1].key
    return FinishedPlan(last_key)


def _plan_coordinate_model(planner: Planner, coordinates: CoordinateJudgments) -> PlanSteps[None]:
    """Fit the learners to `coordinates`, then validate and blend them into the model."""
    recipe, results = planner.recipe, planner.results
    split_key, split_result = yield from planner.plan_splits(recipe.folds)
    splits = split_result.splits
    full_keys, *fold_keys = yield from _plan_learner_fits(
        planner, split_result, dict.fromkeys((None, *range(splits.fold_count)))
    )

    def read_fits(keys: list[str]) -> list[FitResult]:
        return [results.read(FitResult, key) for key in keys]

    finish_task = AssembleCoordinateModelTask(
        **planner.task_fields, recipe=recipe, survey=split_key, fits=full_keys, revision=MODEL_REVISION
    )
    if results.find_missing_tasks([finish_task]):
        choice = EnsembleSelection(
            validation=cross_validate(
                map(read_fits, fold_keys),
                coordinates.values,
                splits.folds,
                splits.groups,
                coordinates.dimensions,
                recipe.combination,
            ),
            blend=fit_blend(read_fits(full_keys), coordinates.values, recipe.combination),
        )
        finish_task = finish_task.model_copy(update={"derived": choice})
    yield [finish_task]


def _plan_tag_model(planner: Planner) -> PlanSteps[None]:
    """Score the whole grid on all the anchors and with each fold held out, then fit the best tag model."""
    recipe, grid = planner.recipe, planner.recipe.tags
    _, split_result = yield from planner.plan_splits(recipe.folds or TAG_FOLD_COUNT)
    task_fields: dict[str, Any] = planner.get_split_fields(split_result) | {"preparation": grid.preparation}
    tasks_by_fold = [
        [
            SvmSearchTask(
                **task_fields,
                fold=fold,
                sources=sources,
                kernel=kernel,
                costs=grid.C,
                validation=recipe.validation,
            )
            for sources in recipe.list_inputs(grid, split_result.local)
            for kernel in grid.kernels
        ]
        for fold in (None, *range(split_result.splits.fold_count))
    ]
    yield [task for fold_tasks in tasks_by_fold for task in fold_tasks]
    full_keys, *fold_keys = ([task.key for task in fold_tasks] for fold_tasks in tasks_by_fold)
    yield [AssembleTaggerTask(**task_fields, recipe=recipe.name, whole=full_keys, folds=fold_keys)]


def _plan_learned_space(
    planner: Planner, judgments: RelationalJudgments, previous_key: str | None
) -> PlanSteps[None]:
    """Learn a space from answers or ratings. The whole grid search is repeated with each tested fold held out."""
    grid = planner.recipe.embedding
    split_key, split_result = yield from planner.plan_splits(planner.recipe.folds or SPACE_FOLD_COUNT)
    task_fields: dict[str, Any] = planner.get_split_fields(split_result) | {"landmarks": grid.landmarks}
    blocks = [name for name, is_local in split_result.local.items() if not is_local]
    if grid.fit == "joint" and judgments.kind == "answers" and not blocks:
        raise InputError('the joint fit reads no encoded blocks. Set fit = "two-step" under [embedding].')

    ranked: _SettingsByFold = {
        fold: [] for fold in (None, *range(count_test_folds(judgments, split_result.splits.folds)))
    }
    for stage in grid.build_stages(judgments.kind, blocks):
        ranked = {fold: stage(settings) for fold, settings in ranked.items()}
        if len(ranked[None]) > 1:
            scores = yield from _plan_setting_scores(planner, task_fields, ranked)
            ranked = {
                fold: rank_params(ranked[fold], [score.objective for score in scores[fold]])
                for fold in ranked
            }
    chosen = {fold: settings[0] for fold, settings in ranked.items()}

    embeddings = {
        fold: EmbedJudgmentsTask(**task_fields, fold=fold, setting=setting)
        for fold, setting in chosen.items()
    }
    yield list(embeddings.values())
    fits: list[list[str]] = [[] for _ in embeddings]
    if not chosen[None].blocks:
        fits = yield from _plan_learner_fits(
            planner, split_result, {fold: task.key for fold, task in embeddings.items()}
        )
    full_outcome, *fold_outcomes = (
        SplitResultKeys(embedding=task.key, fits=keys)
        for task, keys in zip(embeddings.values(), fits, strict=True)
    )
    curves = yield from _plan_curves(planner, task_fields, judgments, chosen)
    outcomes = {"setting": chosen[None], "whole": full_outcome, "folds": fold_outcomes, "curves": curves}
    yield [
        AssembleEmbeddingModelTask(
            **planner.task_fields,
            **outcomes,
            recipe=planner.recipe,
            survey=split_key,
            previous=previous_key,
            revision=MODEL_REVISION,
        )
    ]


def _plan_setting_scores(
    planner: Planner, task_fields: dict[str, Any], settings: _SettingsByFold
) -> PlanSteps[dict[int | None, list[ValidationScore]]]:
    """Score each fold's `settings`, and return the scores by fold in the same order."""
    tasks = {
        fold: [
            EmbeddingSearchTask(**task_fields, fold=fold, settings=list(batch))
            for batch in iter_batches(fold_settings, SETTINGS_PER_JOB)
        ]
        for fold, fold_settings in settings.items()
    }
    yield [task for fold_tasks in tasks.values() for task in fold_tasks]
    return {
        fold: [
            score
            for task in fold_tasks
            for score in planner.results.read(EmbeddingSearchResult, task.key).trials
        ]
        for fold, fold_tasks in tasks.items()
    }


def _plan_curves(
    planner: Planner,
    task_fields: dict[str, Any],
    judgments: RelationalJudgments,
    chosen: dict[int | None, EmbeddingParams],
) -> PlanSteps[list[Curve]]:
    """Return the curves of the score against the number of dimensions and against the number of judgments.

    A free embedding cannot place held-out images, so it is scored on held-out judgments instead.
    """
    is_joint, dimensions = bool(chosen[None].blocks), sorted(planner.recipe.embedding.dimensions)
    settings = {
        fold: [
            *(setting.replace(dimensions=n_dimensions) for n_dimensions in dimensions),
            *(setting.replace(share=fraction) for fraction in LEARNING_CURVE_FRACTIONS),
        ]
        for fold, setting in chosen.items()
        if (fold is not None) == is_joint
    }
    scores_by_fold = yield from _plan_setting_scores(
        planner, task_fields | {"on_the_fold": is_joint}, settings
    )
    scores = [
        ValidationScore.average(list(setting_scores)).score
        for setting_scores in zip(*scores_by_fold.values(), strict=True)
    ]
    tested_on = (
        "images that the fit never saw"
        if is_joint
        else f"{judgments.noun} among the anchors that were set aside"
    )
    _, first_indices = np.unique(judgments.screens, return_index=True)
    judgment_count = (
        judgments.weights[first_indices].sum() if judgments.kind == "answers" else len(first_indices)
    )
    counts = [round(judgment_count * fraction) for fraction in LEARNING_CURVE_FRACTIONS]
    return [
        Curve(
            against="dimensions", tested_on=tested_on, values=[*dimensions], scores=scores[: len(dimensions)]
        ),
        Curve(
            against=judgments.noun, tested_on=tested_on, values=[*counts], scores=scores[len(dimensions) :]
        ),
    ]


def _plan_learner_fits(
    planner: Planner, split_result: SplitResult, embedding_keys: Mapping[int | None, str | None]
) -> PlanSteps[list[list[str]]]:
    """Search each learner's grid with each fold held out, fit the best grid points, then weight the fits.

    `embedding_keys` maps each held-out fold to the key of its embedding, if any. Return the fits' keys for each fold.
    """
    recipe = planner.recipe
    fields_by_fold = [
        planner.get_split_fields(split_result) | {"fold": fold, "embedding": key}
        for fold, key in embedding_keys.items()
    ]
    searches_by_fold = [
        [_GridSearch(planner, split_result, split_fields, learner) for learner in recipe.learners]
        for split_fields in fields_by_fold
    ]
    while sum(search.request_next_points() for row in searches_by_fold for search in row):
        if tasks := [task for row in searches_by_fold for search in row for task in search.iter_tasks()]:
            yield tasks
    fits_by_fold: list[list[Any]] = [[search.build_fit_task() for search in row] for row in searches_by_fold]
    yield [fit for row in fits_by_fold for fit in row]
    if recipe.weighting:
        for split_fields, row in zip(fields_by_fold, fits_by_fold, strict=True):
            keys = [fit.key for fit in row]
            row.append(
                WeighMethodsTask(
                    **split_fields, fits=keys, regressors=recipe.weighting, validation=recipe.validation
                )
            )
        yield [row[-1] for row in fits_by_fold]
    return [[fit.key for fit in row] for row in fits_by_fold]


class _GridSearch:
    """One learner's grid search on one split. A grid point that any earlier job scored is read, not recomputed."""

    def __init__(
        self,
        planner: Planner,
        split_result: SplitResult,
        split_fields: dict[str, Any],
        learner: BlockRidge | GridSearch,
    ) -> None:
        self._planner, self._split_result, self._split_fields, self._learner = (
            planner,
            split_result,
            split_fields,
            learner,
        )
        self._source_options = planner.recipe.list_inputs(learner, split_result.local)
        self._task_templates: list[GridSearchTask] = []
        if isinstance(learner, GridSearch):
            self._task_templates = [
                GridSearchTask(
                    **self._get_source_fields(sources),
                    preparation=preparation,
                    validation=planner.recipe.validation,
                )
                for sources, preparation in product(self._source_options, learner.preparations)
            ]
        self._errors: dict[GridPoint, float] = {}
        self._requested_points: list[GridPoint] = []

    def request_next_points(self) -> bool:
        """Read the errors of the requested grid points and request the next ones. Return False if there are none."""
        if isinstance(self._learner, GridSearch):
            self._read_stored_errors(self._learner)
            self._requested_points = self._learner.list_next_points(len(self._task_templates), self._errors)
        return bool(self._requested_points)

    def iter_tasks(self) -> Iterator[GridSearchTask]:
        """Yield the tasks that score the requested grid points which have no stored error."""
        if isinstance(search := self._learner, GridSearch):
            for input_index, grid_points in self._read_stored_errors(search).items():
                for batch in iter_batches(grid_points, GRID_POINTS_PER_JOB):
                    yield self._task_templates[input_index].model_copy(
                        update={"regressors": list(map(search.get_regressor, batch))}
                    )

    def build_fit_task(self) -> FitLearnerTask:
        """Return the task that fits the learner, at its best grid point if it has a grid."""
        if isinstance(search := self._learner, BlockRidge):
            return FitLearnerTask(**self._get_source_fields(self._source_options[0]), learner=search)
        best_point = get_best_point(self._errors)
        best_template = self._task_templates[best_point[0]]
        chosen = TunedLearner(
            name=search.name,
            combine=search.combine,
            preparation=best_template.preparation,
            regressor=search.get_regressor(best_point),
            validation=best_template.validation,
        )
        return FitLearnerTask(**self._get_source_fields(best_template.sources), learner=chosen)

    def _get_source_fields(self, sources: dict[str, BlockSource]) -> dict[str, Any]:
        """Return the fields of a task that reads `sources`, with only the extractors that those need."""
        extractors = sorted({self._split_result.extractor[source.block] for source in sources.values()})
        return self._split_fields | {"sources": sources, "extractors": tuple(extractors)}

    def _read_stored_errors(self, search: GridSearch) -> dict[int, list[GridPoint]]:
        """Read the stored errors of the requested grid points, and return the other points by input index."""
        results, unscored_points = self._planner.results, defaultdict(list)
        pending_points = [
            grid_point for grid_point in self._requested_points if grid_point not in self._errors
        ]
        for input_index in {grid_point[0] for grid_point in pending_points}:
            stored_errors: dict[str, float] = {}
            for key in results.find_keys_with_prefix(self._task_templates[input_index].key_prefix):
                stored_errors |= results.read(GridSearchResult, key).by_regressor
            for grid_point in (grid_point for grid_point in pending_points if grid_point[0] == input_index):
                if (error := stored_errors.get(search.get_regressor(grid_point).model_dump_json())) is None:
                    unscored_points[input_index].append(grid_point)
                else:
                    self._errors[grid_point] = error
        return unscored_points
