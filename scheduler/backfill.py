"""Backfilling the placements that a live model lacks, and maintaining the HNSW indexes and statistics over them.

A pending model is activated when its backfill ends.
"""

from sqlalchemy import or_, select, text, update
from sqlalchemy.orm import Session

from ..core.schemas.models import TrainingState
from ..db.engine import Database
from ..db.faults import Operation, get_fault_cause
from ..db.features import summarize_missing_vectors
from ..db.images import summarize_unreadable_images
from ..db.jobs import JOB_IS_OPEN, add_image_jobs, count_jobs, has_jobs
from ..db.models import activate_if_next, lock_collection, start_backfill
from ..db.placements import list_unplaced_ids
from ..db.search.pgvector_index import build_index, drop_index
from ..db.tables import Collection, Job, Model, ModelKind, QueueName, Training
from ..service.context import AppContext
from ..service.faults import run_per_item

_BACKFILL_BATCH_SIZE = 128
_MAX_BACKFILL_JOBS = 64

_MIN_ANALYZED_PLACEMENTS = 1000
_ANALYZED_TABLES = ("images", "placements", "taggings", "metadata_rows")


def advance_backfills(context: AppContext) -> bool:
    """Advance every backfill that is due. Return True if a model was updated."""
    database = context.database
    with database.begin_read() as session:
        backfilling_models = session.scalars(select(Model).where(Model.backfill_until_id >= 0)).all()
        due_models = [model for model in backfilling_models if _is_backfill_due(context, session, model)]

    def backfill_model(unlocked_model: Model) -> None:
        with database.begin_write() as session:
            collection = lock_collection(session, unlocked_model.collection_id)
            model = session.get_one(Model, unlocked_model.id)
            if _is_backfill_due(context, session, model):
                _advance_backfill(session, collection, model)

    return run_per_item(context, Operation.PLACEMENT, due_models, backfill_model)


def lacks_index(context: AppContext, model: Model) -> bool:
    """Return True if `model` is large enough for an HNSW index and has none. Only a cluster builds them."""
    is_indexable = context.settings.is_cluster and model.kind == ModelKind.SPACE
    return is_indexable and not model.indexed and model.placed >= context.settings.index_from


def is_placing(session: Session, model: Model) -> bool:
    """Return True if the backfill of `model` has images left to enqueue, or unfinished jobs."""
    return model.backfill_after_id < (model.backfill_until_id or 0) or has_jobs(
        session, Job.model_id == model.id
    )


def _is_backfill_due(context: AppContext, session: Session, model: Model) -> bool:
    """Return True if the backfill of `model` has capacity for more jobs, or is ready to end."""
    if model.backfill_until_id is None:
        return False
    if model.backfill_after_id < model.backfill_until_id:
        return count_jobs(session, Job.model_id == model.id) <= _MAX_BACKFILL_JOBS // 2
    if is_placing(session, model):
        return False
    # Activation does not wait for an index whose build has failed: the model is searched exactly meanwhile.
    return not lacks_index(context, model) or bool(
        get_fault_cause(session, model.collection_id, Operation.INDEX_BUILD)
    )


def _advance_backfill(session: Session, collection: Collection, model: Model) -> None:
    """Enqueue the next jobs of the backfill. If none remain, end it, and activate `model` if it is pending."""
    assert model.backfill_until_id is not None
    if model.backfill_after_id < model.backfill_until_id:
        limit = _BACKFILL_BATCH_SIZE * _MAX_BACKFILL_JOBS // 2
        image_ids = list_unplaced_ids(session, model, limit)
        add_image_jobs(
            session, collection.id, image_ids, QueueName.BULK, _BACKFILL_BATCH_SIZE, model_id=model.id
        )
        model.backfill_after_id = image_ids[-1] if len(image_ids) == limit else model.backfill_until_id
        return
    model.backfill_until_id = None
    model.missing_vector_count = (
        summarize_missing_vectors(session, model)[0] + summarize_unreadable_images(session, model)[0]
    )
    if activate_if_next(collection, model):
        update_trainings = update(Training).where(
            Training.model_id == model.id, Training.state == TrainingState.PLACING
        )
        session.execute(update_trainings.values(state=TrainingState.DONE))


def backfill_missing_placements(context: AppContext) -> None:
    """Start a backfill for each active model that lacks placements which no job and no import will supply."""
    query = select(Model).join(Collection, Model.id.in_([Collection.active_model, Collection.active_tagger]))
    unplaced_count = Collection.images - Collection.failed - Model.placed
    query = query.where(
        unplaced_count > 0, unplaced_count != Model.missing_vector_count, Model.backfill_until_id.is_(None)
    )
    with context.database.begin_read() as session:
        models = session.scalars(query).all()
        idle_models = [
            model
            for model in models
            if not has_jobs(session, Job.collection_id == model.collection_id, JOB_IS_OPEN)
        ]

    def start_backfill_if_active(model: Model) -> None:
        with context.database.begin_write() as session:
            collection = lock_collection(session, model.collection_id)
            if model.id in (collection.active_model, collection.active_tagger):
                start_backfill(session, session.get_one(Model, model.id))

    run_per_item(context, Operation.GAP_SEARCH, idle_models, start_backfill_if_active)


def maintain_indexes(context: AppContext) -> bool:
    """Build the HNSW indexes of large live models and drop those of retired ones. Return True if any changed."""
    candidates = select(Model, Collection).join(Collection)
    with context.database.begin_read() as session:
        rows = session.execute(candidates.where(or_(Model.indexed, Model.placed > 0))).all()
        unindexed_models = [
            model
            for model, collection in rows
            if model.id in collection.live_model_ids and lacks_index(context, model)
        ]
        # One bulk build is much faster than an insert per placement, so it waits for the backfill's jobs.
        models_to_index = [model for model in unindexed_models if not is_placing(session, model)]
        retired_models = [
            model
            for model, collection in rows
            if model.indexed and model.id not in collection.retained_model_ids
        ]

    def remove_index(model: Model) -> None:
        drop_index(context.database, model)
        _set_indexed(context, model, False)

    def add_index(model: Model) -> None:
        build_index(context.database, model)
        _set_indexed(context, model, True)

    any_dropped = run_per_item(context, Operation.INDEX_DROP, retired_models, remove_index)
    return run_per_item(context, Operation.INDEX_BUILD, models_to_index, add_index) or any_dropped


def _set_indexed(context: AppContext, model: Model, indexed: bool) -> None:
    with context.database.begin_write() as session:
        lock_collection(session, model.collection_id)
        session.get_one(Model, model.id).indexed = indexed


class StatisticsRefresher:
    """Keeps Postgres's planner statistics current as models grow.

    Autovacuum waits for a tenth of a table to change. Until then the planner estimates a few rows for a new model or
    collection, and sorts all of them to return one page.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._analyzed_sizes: dict[int, int] = {}
        self._pending_tables: list[str] = []

    def refresh(self) -> None:
        """Analyze the tables when a model has doubled in size, and retry any that were skipped."""
        with self._database.begin_read() as session:
            sizes = dict(
                session.execute(
                    select(Model.id, Model.placed).where(Model.placed > _MIN_ANALYZED_PLACEMENTS)
                ).all()
            )
        if any(size > 2 * self._analyzed_sizes.get(model_id, 0) for model_id, size in sizes.items()):
            self._analyzed_sizes, self._pending_tables = sizes, list(_ANALYZED_TABLES)
        self._pending_tables = [table for table in self._pending_tables if not self._analyze_table(table)]

    def _analyze_table(self, table: str) -> bool:
        """Analyze `table`. Return False if it was skipped because an index build or autovacuum has locked it."""
        select_analyze_count = text(f"SELECT pg_stat_get_analyze_count('{table}'::regclass)")
        with self._database.connect_autocommit() as connection:
            count_before = connection.scalar(select_analyze_count)
            connection.execute(text(f"ANALYZE (SKIP_LOCKED) {table}"))
            return connection.scalar(select_analyze_count) != count_before
