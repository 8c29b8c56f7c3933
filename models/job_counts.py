"""Estimates of the number of jobs in a training, and the constants that divide a training into jobs."""

from collections.abc import Mapping
from math import ceil

import numpy as np

from ..core.arrays import get_base_name
from ..learning.classification import Labels
from ..learning.embedding import RelationalJudgments
from ..learning.evaluation import count_test_folds
from ..learning.folds import get_default_fold_count
from ..learning.model_selection import GridSearch
from .recipe import Recipe
from .snapshot import CoordinateJudgments, Snapshot

TAG_FOLD_COUNT = 5

GRID_POINTS_PER_JOB = 24

SPACE_FOLD_COUNT = 10
SETTINGS_PER_JOB = 10
LEARNING_CURVE_FRACTIONS = (1 / 8, 1 / 4, 1 / 2, 1)


def count_tag_jobs(recipe: Recipe, is_local: Mapping[str, bool]) -> int:
    """Return the number of grid search jobs of a tag model. `is_local` says which blocks hold local descriptors."""
    return (
        len(recipe.list_inputs(recipe.tags, is_local))
        * len(recipe.tags.kernels)
        * (1 + (recipe.folds or TAG_FOLD_COUNT))
    )


def estimate_embedding_jobs(
    recipe: Recipe, judgments: RelationalJudgments, blocks: list[str], learner_job_count: int
) -> int:
    """Estimate the number of jobs that learn a space from `judgments`, excluding the first and the last job."""
    is_joint = recipe.embedding.fit == "joint" and judgments.kind == "answers"
    test_fold_count = count_test_folds(
        judgments, np.arange(judgments.rows.max() + 1) % (recipe.folds or SPACE_FOLD_COUNT)
    )
    candidates, jobs_per_split = [], 1 if is_joint else 1 + learner_job_count
    for stage in recipe.embedding.build_stages(judgments.kind, blocks or [""]):
        candidates = stage(candidates)
        jobs_per_split += ceil(len(candidates) / SETTINGS_PER_JOB) if len(candidates) > 1 else 0
    curve_job_count = ceil(
        (len(recipe.embedding.dimensions) + len(LEARNING_CURVE_FRACTIONS)) / SETTINGS_PER_JOB
    )
    return jobs_per_split * (test_fold_count + 1) + curve_job_count * (test_fold_count if is_joint else 1)


def estimate_training_jobs(recipe: Recipe, snapshot: Snapshot, blocks: list[str]) -> int:
    """Estimate a training's total number of jobs. A coarse-to-fine search continues for as long as it improves."""
    encoded = {encoder.block for encoder in recipe.encoders}
    is_local = {name: get_base_name(name) in encoded or name in encoded for name in blocks}
    if isinstance(snapshot.judgments, Labels):
        return 2 + count_tag_jobs(recipe, is_local)
    jobs_per_split = len(recipe.learners) + bool(recipe.weighting)
    for learner in recipe.learners:
        if isinstance(learner, GridSearch):
            input_count = len(recipe.list_inputs(learner, is_local)) * len(learner.preparations)
            batch_count = ceil(len(learner.regressors) / GRID_POINTS_PER_JOB)
            jobs_per_split += input_count * batch_count if learner.search == "full" else 2 * input_count + 2
    if isinstance(snapshot.judgments, CoordinateJudgments):
        return 2 + jobs_per_split * (1 + (recipe.folds or get_default_fold_count(len(snapshot.names))))
    return 2 + estimate_embedding_jobs(
        recipe, snapshot.judgments, [name for name in blocks if not is_local[name]], jobs_per_split
    )
