"""Advancing trainings through their stages, and starting automatic retrainings.

Each collection runs one training at a time, in the order of the requests.
"""

import logging
from functools import partial
from operator import attrgetter

from sqlalchemy import select

from ..core.errors import InputError, KinspaceError, SetupError, UnavailableError
from ..core.schemas.models import TrainingRequest, TrainingState
from ..db.columns import now
from ..db.faults import Operation
from ..db.jobs import JOB_IS_OPEN, end_training, has_jobs, list_open_trainings
from ..db.models import lock_collection
from ..db.tables import ActivationPolicy, Collection, Job, Training
from ..service import training
from ..service.context import AppContext
from ..service.faults import run_per_item
from .planning import stages

log = logging.getLogger(__name__)


def advance_trainings(context: AppContext) -> bool:
    """Advance each collection's oldest open training if its jobs are done. Return True if any was advanced."""
    with context.database.begin_read() as session:
        oldest_by_collection = {
            training.collection_id: training for training in reversed(list_open_trainings(session))
        }
        ready_trainings = [
            training
            for training in oldest_by_collection.values()
            if training.state != TrainingState.PLACING
            and not has_jobs(session, Job.training_id == training.id, JOB_IS_OPEN)
        ]
    return run_per_item(context, Operation.TRAINING, ready_trainings, partial(_advance_training, context))


def _advance_training(context: AppContext, training: Training) -> None:
    """Advance `training`. An environment error, such as a full disk, is raised for a retry. Any other fails it."""

    try:
        stages.advance_stage(context, training)
    except SetupError, UnavailableError, OSError:
        raise
    except Exception as error:
        if not isinstance(error, KinspaceError):
            log.exception("planning training %d failed", training.id)
        with context.database.begin_write() as session:
            lock_collection(session, training.collection_id)
            row = session.get_one(Training, training.id)
            if row.state == training.state:
                end_training(session, row, TrainingState.FAILED, context.settings.redact(str(error)))


def start_due_retrainings(context: AppContext) -> bool:
    """Start the automatic retraining of each collection whose judgments have changed. Return True if any started.

    Changes that are made during a training are combined into the next one.
    """
    has_changed = Collection.judgments_changed_at <= now() - context.settings.retrain_seconds
    with context.database.begin_read() as session:
        changed_collections = session.scalars(
            select(Collection).where(Collection.retrain.is_not(None), has_changed)
        ).all()
        due_collections = [
            collection
            for collection in changed_collections
            if not list_open_trainings(session, collection.id)
        ]
    return run_per_item(
        context, Operation.RETRAINING, due_collections, partial(_start_retraining, context), attrgetter("id")
    )


def _start_retraining(context: AppContext, collection: Collection) -> None:

    assert collection.retrain is not None
    try:
        training.start_training(
            context,
            collection.name,
            TrainingRequest(recipe=collection.retrain),
            ActivationPolicy.UNLESS_WORSE,
        )
    except InputError as error:
        _record_failed_retraining(context, collection, str(error))


def _record_failed_retraining(context: AppContext, collection: Collection, cause: str) -> None:
    """Store `cause` as a failed training, so that `status` reports it. There is no caller to raise it to."""
    with context.database.begin_write() as session:
        lock_collection(session, collection.id).judgments_changed_at = None
        empty_columns = {"recipe": {}, "extractors": [], "snapshot": "", "anchors": 0}
        session.add(
            Training(collection_id=collection.id, state=TrainingState.FAILED, cause=cause, **empty_columns)
        )
