"""The transitions of a training whose jobs are all done. Each is idempotent."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from ...core.errors import NotFoundError
from ...core.schemas.models import TrainingState
from ...core.serialization import serialize_model
from ...db.features import find_extracted_digests
from ...db.images import get_images_by_name
from ...db.jobs import end_training, find_snapshot_key, lock_results
from ...db.models import choose_model, create_model, explain_withheld_activation, lock_collection
from ...db.tables import ActivationPolicy, Collection, Job, JobState, Model, ModelKind, QueueName, Training
from ...models.artifacts import Tagger, TrainedModel, load_artifact, load_trained_model, summarize_report
from ...models.recipe import Recipe
from ...models.snapshot import Snapshot
from ...service.context import AppContext
from ...service.snapshots import have_shared_judgments, read_result
from ...service.training import store_snapshot
from ...storage.object_store import get_model_key, get_result_key
from ...worker.tasks.base import Task
from .planner import Planner, StoredResults
from .plans import FinishedPlan, plan_next_tasks

_WORSE_MODEL_CAUSE = "its model is kept but not active, because it is clearly worse than the active one."


def advance_stage(context: AppContext, training: Training) -> None:
    """Move `training` one step on: start fitting, enqueue the plan's next jobs, or store the finished model."""
    if training.state == TrainingState.EXTRACTING:
        _start_fitting(context, training)
        return
    results = StoredResults(context)
    planner = Planner(
        Recipe.model_validate(training.recipe), training.snapshot, tuple(training.extractors), results
    )
    # Another training's results can be deleted while the plan reads them. The next call then plans without them.
    try:
        step = plan_next_tasks(planner, training.previous)
    except NotFoundError:
        with context.database.begin_read() as session:
            if results.are_still_stored(session):
                raise
        return
    with _lock_if_unchanged(context, training) as (session, _, training_row):
        lock_results(session, exclusive=False)
        if training_row is None or not results.are_still_stored(session):
            return
        _add_jobs(session, training_row, results.dependencies, [] if isinstance(step, FinishedPlan) else step)
    if isinstance(step, FinishedPlan):
        _add_model(context, training, step.key)


@contextmanager
def _lock_if_unchanged(
    context: AppContext, training: Training
) -> Iterator[tuple[Session, Collection, Training | None]]:
    """Yield a write session, the locked collection, and the training's row, or None if its state has changed."""
    with context.database.begin_write() as session:
        collection = lock_collection(session, training.collection_id)
        training_row = session.get_one(Training, training.id)
        yield session, collection, training_row if training_row.state == training.state else None


def _start_fitting(context: AppContext, training: Training) -> None:
    """Restrict the snapshot to the images that have features, and move `training` to the fitting state."""
    snapshot = read_result(context, Snapshot, training.snapshot)
    with context.database.begin_read() as session:
        extracted_digests = find_extracted_digests(session, training.extractors, snapshot.digests)
        has_features = np.array([digest in extracted_digests for digest in snapshot.digests])
        omitted_names = [snapshot.names[index] for index in np.flatnonzero(~has_features)]
        omitted_images = get_images_by_name(session, training.collection_id, omitted_names).values()
    example = next((f" ({image.name}: {image.cause})" for image in omitted_images if image.cause), "")
    snapshot = snapshot.select_images(has_features)
    snapshot.judgments.check_trainable(f"after leaving out the images that failed{example}")
    with _lock_if_unchanged(context, training) as (session, collection, training_row):
        if training_row is not None:
            key = store_snapshot(context, session, snapshot)
            previous_model = session.get(Model, collection.next_model or collection.active_model or 0)
            training_row.state, training_row.snapshot, training_row.previous = (
                TrainingState.FITTING,
                key,
                previous_model and previous_model.key,
            )


def _add_jobs(
    session: Session, training: Training, dependencies: dict[str, str], missing_tasks: list[Task]
) -> None:
    """Add a job for each of `missing_tasks`, and a finished job for each of `dependencies`.

    The finished jobs keep an earlier training's results stored for as long as this training's.
    """
    existing_keys = set(session.scalars(select(Job.key).where(Job.training_id == training.id)))
    common_columns = {
        "collection_id": training.collection_id,
        "training_id": training.id,
        "queue_name": QueueName.TRAINING,
    }
    session.add_all(
        Job(**common_columns, kind=kind, key=key, state=JobState.DONE)
        for key, kind in dependencies.items()
        if key not in existing_keys
    )
    tasks_by_key = {task.key: task for task in missing_tasks if task.key not in existing_keys}
    session.add_all(
        Job(**common_columns, kind=task.kind, key=key, task=serialize_model(task))
        for key, task in tasks_by_key.items()
    )


def _add_model(context: AppContext, training: Training, key: str) -> None:
    """Store the result at `key` as a model, and start its activation unless the policy or its score prevents that."""
    data = context.store.get(get_result_key(key))
    if training.kind == ModelKind.TAGS:
        trained, unit, is_worse = load_artifact(Tagger, data), 1, False
    else:
        trained = load_trained_model(data)
        is_worse = training.activation == ActivationPolicy.UNLESS_WORSE and _is_worse(
            context, training, trained
        )
        unit = trained.space.unit
    id_by_identity = {
        context.get_extractor_spec(extractor_id).identity: extractor_id
        for extractor_id in training.extractors
    }
    with _lock_if_unchanged(context, training) as (session, collection, training_row):
        if training_row is None:
            return
        context.store.put(get_model_key(key), data)
        model = create_model(
            session,
            collection,
            training.kind,
            key=key,
            extractor_ids=[id_by_identity[spec.identity] for spec in trained.extractor_specs],
            summary=summarize_report(trained.report),
            unit=unit,
        )
        training_row.model_id = model.id
        withheld_cause = explain_withheld_activation(session, collection, model) or (
            _WORSE_MODEL_CAUSE if is_worse else None
        )
        if training_row.activation == ActivationPolicy.NEVER:
            end_training(session, training_row, TrainingState.DONE, training_row.cause)
        elif withheld_cause:
            end_training(session, training_row, TrainingState.DONE, withheld_cause)
        else:
            choose_model(session, collection, model)
            training_row.state = TrainingState.PLACING


def _is_worse(context: AppContext, training: Training, trained: TrainedModel) -> bool:
    """Return True if `trained` is clearly worse than the collection's pending model, or else its active one."""
    with context.database.begin_read() as session:
        collection = session.get_one(Collection, training.collection_id)
        incumbent = session.get(Model, collection.next_model or collection.active_model or 0)
        if incumbent is None:
            return False
        incumbent_snapshot = find_snapshot_key(session, incumbent.id)
    shares_judgments = have_shared_judgments(context, training.snapshot, incumbent_snapshot)
    return trained.is_significantly_worse(context.load_model(incumbent.key), shares_judgments)
