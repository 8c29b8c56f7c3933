"""The job for one task of a training: run the task and store its result under the task's key."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from ..core.errors import InputError
from ..core.schemas.models import TrainingState
from ..core.serialization import deserialize_model, serialize_model
from ..db.jobs import end_training, lock_against_deletion
from ..db.tables import Collection, Job, JobState, Training
from ..service.context import AppContext
from ..storage.object_store import get_result_key
from .leases import CommitCallback
from .tasks.embedding import AssembleEmbeddingModelTask, EmbeddingSearchTask, EmbedJudgmentsTask
from .tasks.regression import (
    AssembleCoordinateModelTask,
    FitLearnerTask,
    GridSearchTask,
    SplitAnchorsTask,
    WeighMethodsTask,
)
from .tasks.tags import AssembleTaggerTask, SvmSearchTask

TASK_TYPES_BY_KIND = {
    task.kind: task
    for task in (
        *(SplitAnchorsTask, GridSearchTask, FitLearnerTask, WeighMethodsTask, AssembleCoordinateModelTask),
        *(
            EmbeddingSearchTask,
            EmbedJudgmentsTask,
            AssembleEmbeddingModelTask,
            SvmSearchTask,
            AssembleTaggerTask,
        ),
    )
}


def run_training_job(context: AppContext, job: Job) -> tuple[CommitCallback, str]:
    """Run the task of `job` and store its result. Return the commit callback and a one-line summary."""
    with context.database.begin_read() as session:
        serialized_task = session.scalar(select(Job.task).where(Job.id == job.id))
    if serialized_task is None:
        return _mark_done, "nothing to do"
    task = deserialize_model(TASK_TYPES_BY_KIND[job.kind], serialized_task)
    try:
        serialized_result = serialize_model(task.run(context))
    except InputError as error:
        return _build_rejection_commit(str(error)), f"training {job.training_id} was rejected: {error}"
    # An erasure deletes the job's row first, so it either prevents this write or waits for it.
    with context.database.begin_write() as session:
        if lock_against_deletion(session, job):
            context.store.put(get_result_key(task.key), serialized_result)
    return _mark_done, f"training {job.training_id}: {task.label}"


def _mark_done(session: Session, collection: Collection, job: Job) -> None:
    job.state, job.lease, job.task, job.blocked = JobState.DONE, None, None, None


def _build_rejection_commit(cause: str) -> CommitCallback:
    """Return a commit callback that fails the training without a retry, because its judgments are invalid."""

    def commit_failure(session: Session, collection: Collection, job: Job) -> None:
        end_training(session, session.get_one(Training, job.training_id), TrainingState.FAILED, cause)

    return commit_failure
