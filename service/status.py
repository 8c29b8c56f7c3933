"""Status reporting: the progress of collections and trainings, the causes of delays, and queue lengths."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from ..core.errors import NotFoundError, format_list
from ..core.schemas.base import Failure
from ..core.schemas.images import Backlog, ImageCounts, Queue, Queues
from ..core.schemas.models import (
    OPEN_TRAINING_STATES,
    CollectionInfo,
    ModelInfo,
    Status,
    TrainingInfo,
    TrainingState,
)
from ..core.schemas.sources import SourceInfo
from ..db.faults import BLOCKING_OPERATIONS, Operation, describe_faults, get_fault_cause, is_blocking
from ..db.features import (
    find_extracted_digests,
    find_imported_extractors,
    get_vector_sets,
    summarize_missing_vectors,
)
from ..db.images import summarize_unreadable_images
from ..db.jobs import JOB_IS_OPEN, count_jobs, count_queued_images, find_blocking_cause, find_outage
from ..db.models import get_collection
from ..db.pictures import list_unjudged_successors
from ..db.sources import count_skipped_files, list_refused_files, list_watched_sources
from ..db.tables import Collection, Job, JobState, Model, ModelKind, QueueName, Source, Training
from .context import AppContext
from .tags import describe_tagger

_MAX_LISTED_NAMES = 5


@dataclass(frozen=True)
class Workload:
    """Counts across all collections, for monitoring."""

    image_counts: dict[tuple[str, str], int]
    """The number of images, keyed by collection name and state."""
    job_counts: dict[tuple[str, str], int]
    """The number of open jobs, keyed by queue name and state."""
    open_training_count: int


def explain_missing_vectors(session: Session, model: Model, digests: Sequence[str]) -> dict[str, str]:
    """Return the cause, keyed by digest, for each of `digests` that lacks an imported vector which `model` needs."""
    causes = {}
    for version, name in find_imported_extractors(session, model.extractors).items():
        missing_digests = set(digests) - find_extracted_digests(session, [version], digests)
        causes |= dict.fromkeys(
            missing_digests, f'it has no vector in "{name}". {_suggest_vector_fix(session, model)}'
        )
    return causes


def describe_missing_vectors(session: Session, model: Model) -> list[str]:
    """Return a warning if `model` cannot place some images because they lack an imported vector."""
    image_count, names = summarize_missing_vectors(session, model, _MAX_LISTED_NAMES)
    if not image_count:
        return []
    set_names = " or ".join(
        f'"{name}"' for name in find_imported_extractors(session, model.extractors).values()
    )
    listed_names = ", ".join(names) + (", …" if image_count > len(names) else "")
    subject = "1 image waits" if image_count == 1 else f"{image_count:,} images wait"
    return [
        f"{subject}, with no vector in {set_names}: {listed_names}. {_suggest_vector_fix(session, model)}"
    ]


def describe_unreadable_images(session: Session, collection: Collection, model: Model) -> list[str]:
    """Return a warning if `model` lacks images that could not be read for its features."""
    if not collection.count_waiting_images(model.placed) or not model.missing_vector_count:
        return []
    image_count, example = summarize_unreadable_images(session, model)
    if not image_count:
        return []
    label = "Tag model" if model.kind == ModelKind.TAGS else "Model"
    return [
        f"{label} {model.number} lacks {image_count:,} of the images, which could not be read for its features. "
        f"Restore them and run `kinspace retry`. The first is {example}"
    ]


def _suggest_vector_fix(session: Session, model: Model) -> str:
    """Return the sentence that tells the user how to get images without a vector placed."""
    sets_by_name = get_vector_sets(session, model.collection_id)
    if all(
        extractor_id in sets_by_name[name].versions
        for extractor_id, name in find_imported_extractors(session, model.extractors).items()
    ):
        return "`kinspace import features` adds vectors."
    return "The model's vectors have been replaced, so run `kinspace train`."


def list_collections(context: AppContext) -> list[CollectionInfo]:
    """Return each collection's name, image count and active model, sorted by name."""
    query = select(Collection.name, Collection.images, Model.number)
    query = query.outerjoin(Model, Model.id == Collection.active_model).order_by(Collection.name)
    with context.database.begin_read() as session:
        return [
            CollectionInfo(name=name, images=image_count, model=model_number)
            for name, image_count, model_number in session.execute(query)
        ]


def get_status(context: AppContext, collection_name: str) -> Status:
    """Return the collection's image counts, active models, latest training, sources and warnings."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        model = session.get(Model, collection.active_model or 0)
        tagger = session.get(Model, collection.active_tagger or 0)
        placed_count = model.placed if model else 0
        waiting_count = collection.count_waiting_images(placed_count)
        latest_training_query = (
            select(Training).where(Training.collection_id == collection.id).order_by(Training.id.desc())
        )
        training = session.scalar(latest_training_query.limit(1))
        job_filter = Job.collection_id == collection.id
        fault_causes = (
            get_fault_cause(session, collection.id, operation) for operation in BLOCKING_OPERATIONS
        )
        blocking_cause = find_blocking_cause(session, job_filter) or next(
            filter(is_blocking, fault_causes), None
        )
        warnings = describe_missing_vectors(session, model) if model and waiting_count else []
        for active_model in filter(None, (model, tagger)):
            warnings += describe_unreadable_images(session, collection, active_model)
        warnings += _describe_replaced_pictures(session, collection)
        warnings += describe_faults(session, collection.id, excluded_cause=blocking_cause)
        warnings += filter(None, [find_outage(session, job_filter)])
        return Status(
            collection=collection.name,
            images=ImageCounts(
                total=collection.images,
                placed=placed_count,
                waiting=waiting_count,
                failed=collection.failed,
            ),
            anchors=collection.anchors,
            model=describe_model(collection, model) if model else None,
            tagger=describe_tagger(tagger) if tagger else None,
            training=_describe_training(session, collection, training) if training else None,
            retrain=collection.retrain_name,
            sources=[
                describe_source(session, source) for source in list_watched_sources(session, collection.id)
            ],
            metadata=collection.metadata_columns,
            blocked=blocking_cause,
            warnings=warnings,
        )


def _describe_replaced_pictures(session: Session, collection: Collection) -> list[str]:
    if not (names := list_unjudged_successors(session, collection.id) if collection.anchors else []):
        return []
    return [
        f"A different picture has taken the name of a judged one: {format_list(names)}. The judgments stay with the "
        "picture that was judged. If they describe the new one, import their file again with --supersede."
    ]


def get_backlog(context: AppContext, collection_name: str, first_id: int, last_id: int) -> Backlog:
    """Return the pending work for the image ids `first_id` to `last_id`, and ensure that the runtime is running."""
    context.runtime.ensure_running()
    with context.database.begin_read() as session:
        job_filters = (
            Job.collection_id == get_collection(session, collection_name).id,
            Job.first_image <= last_id,
            Job.last_image >= first_id,
        )
        return Backlog(
            images=count_queued_images(session, *job_filters),
            blocked=find_blocking_cause(session, *job_filters),
        )


def get_training(context: AppContext, collection_name: str, training_id: int) -> TrainingInfo:
    """Return the progress of training `training_id`. If it is open, ensure that the runtime is running."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        training = session.get(Training, training_id)
        if training is None or training.collection_id != collection.id:
            raise NotFoundError(f'the collection "{collection.name}" has no training {training_id}.')
        info = _describe_training(session, collection, training)
    if info.state in OPEN_TRAINING_STATES:
        context.runtime.ensure_running()
    return info


def describe_source(session: Session, source: Source) -> SourceInfo:
    """Return the API representation of `source`, with up to 100 of its rejected files."""
    failures = [
        Failure(image=file.name or file.path, cause=file.cause or "")
        for file in list_refused_files(session, source.id, 100)
    ]
    skipped_count = count_skipped_files(session, source.id)
    return SourceInfo(
        location=source.location,
        prefix=source.prefix,
        cause=source.cause,
        refused=failures,
        skipped=skipped_count,
        in_place=source.in_place,
        **source.access,
    )


def describe_model(collection: Collection, model: Model) -> ModelInfo:
    """Return the API representation of `model`, including its state in `collection`."""
    states = {
        collection.previous_model: "previous",
        collection.next_model: "placing",
        collection.active_model: "active",
    }
    return ModelInfo.model_validate(
        model.summary
        | {"number": model.number, "placed": model.placed, "state": states.get(model.id, "kept")}
    )


def _describe_training(session: Session, collection: Collection, training: Training) -> TrainingInfo:
    model = session.get(Model, training.model_id or 0)
    job_filter = Job.training_id == training.id
    done_count = total_count = 0
    if training.state == TrainingState.EXTRACTING:
        done_count, total_count = (
            training.anchors - count_queued_images(session, job_filter),
            training.anchors,
        )
    elif training.state == TrainingState.FITTING:
        done_count = count_jobs(session, job_filter, Job.state == JobState.DONE)
        total_count = max(training.planned, count_jobs(session, job_filter))
    elif training.state == TrainingState.PLACING and model:
        done_count, total_count, job_filter = (
            model.placed,
            collection.images - collection.failed,
            Job.model_id == model.id,
        )
    cause = find_blocking_cause(session, job_filter)
    if training.state in OPEN_TRAINING_STATES:
        operation = Operation.PLACEMENT if training.state == TrainingState.PLACING else Operation.TRAINING
        cause = (
            cause or get_fault_cause(session, collection.id, operation) or find_outage(session, job_filter)
        )
    return TrainingInfo(
        id=training.id,
        state=TrainingState(training.state),
        planned=training.planned,
        done=done_count,
        total=total_count,
        cause=cause if training.state in OPEN_TRAINING_STATES else training.cause or cause,
        blocked=is_blocking(cause),
        model=describe_model(collection, model) if model and model.kind == ModelKind.SPACE else None,
        tagger=describe_tagger(model) if model and model.kind == ModelKind.TAGS else None,
    )


def check_database(context: AppContext) -> None:
    """Run a trivial query, which raises an error if the database is unavailable."""
    with context.database.begin_read() as session:
        session.execute(select(Collection.id).limit(1))


def get_workload(context: AppContext) -> Workload:
    """Return the counts of images, open jobs and open trainings across all collections."""
    image_query = select(
        Collection.name, Collection.images, func.coalesce(Model.placed, 0), Collection.failed
    )
    image_query = image_query.outerjoin(Model, Model.id == Collection.active_model)
    job_query = (
        select(Job.queue_name, Job.state, func.count()).where(JOB_IS_OPEN).group_by(Job.queue_name, Job.state)
    )
    zero_job_counts = {
        (str(queue), str(state)): 0 for queue in QueueName for state in JobState if state != JobState.DONE
    }
    with context.database.begin_read() as session:
        return Workload(
            image_counts={
                (name, state): count
                for name, total, placed, failed in session.execute(image_query)
                for state, count in (
                    ("placed", placed),
                    ("waiting", total - placed - failed),
                    ("failed", failed),
                )
            },
            job_counts=zero_job_counts
            | {(queue, state): count for queue, state, count in session.execute(job_query)},
            open_training_count=session.scalar(
                select(func.count()).where(Training.state.in_(OPEN_TRAINING_STATES))
            )
            or 0,
        )


def get_queues(context: AppContext) -> Queues:
    """Return the numbers of waiting and running jobs in each queue."""
    job_counts = get_workload(context).job_counts
    queues = [
        Queue(
            lane=queue,
            waiting=job_counts[queue, JobState.WAITING] + job_counts[queue, JobState.SENT],
            running=job_counts[queue, JobState.RUNNING],
        )
        for queue in QueueName
    ]
    return Queues(queues=queues, flower=context.settings.flower_url)
