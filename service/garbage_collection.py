"""Garbage collection of unused placements, image data and job results."""

from collections.abc import Iterable, Sequence

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from ..core import serialization
from ..core.errors import NotFoundError, UnavailableError
from ..core.schemas.models import OPEN_TRAINING_STATES, TrainingState
from ..db.engine import iter_batches
from ..db.faults import Operation
from ..db.images import (
    delete_unused_contents,
    list_released_digests,
    lock_released_digests,
)
from ..db.jobs import find_unreferenced_keys, list_open_trainings, lock_results
from ..db.models import lock_collection
from ..db.pictures import list_missing_fingerprints, write_fingerprints
from ..db.placements import delete_placement_batch
from ..db.tables import Collection, Job, Model, Training
from ..storage.object_store import get_image_key, get_result_key, get_thumbnail_key
from .context import AppContext
from .faults import run_per_item
from .pictures import compute_fingerprints

_ROW_BATCH_SIZE = 5000
_OBJECT_BATCH_SIZE = 100
_TRAININGS_KEPT = 3


def drop_old_placements(context: AppContext) -> bool:
    """Delete a batch of placements of each model that is not active, next or previous.

    Return True if more may remain.
    """
    with context.database.begin_read() as session:
        rows = session.execute(select(Model, Collection).join(Collection).where(Model.placed > 0))
        stale_models = [model for model, collection in rows if model.id not in collection.retained_model_ids]

    def drop_batch(model: Model) -> None:
        with context.database.begin_write() as session:
            if model.id not in lock_collection(session, model.collection_id).retained_model_ids:
                delete_placement_batch(session, model, _ROW_BATCH_SIZE)

    return run_per_item(context, Operation.PLACEMENT_CLEANUP, stale_models, drop_batch)


def free_unused_image_data(context: AppContext) -> bool:
    """Delete the bytes, thumbnails and features of a batch of removed images that no open training reads.

    Return True if more may remain.
    """
    with context.database.begin_read() as session:
        if not list_released_digests(session, 1):
            return False
        training_digests = _read_training_digests(context, session)
        released_digests = list_released_digests(session, _OBJECT_BATCH_SIZE + len(training_digests))
        candidate_digests = [digest for digest in released_digests if digest not in training_digests][
            :_OBJECT_BATCH_SIZE
        ]
        judged_digests = list_missing_fingerprints(session, candidate_digests)
    if not candidate_digests:
        return False
    fingerprints = compute_fingerprints(
        lambda digest: context.store.get(get_image_key(digest)), judged_digests
    )
    with context.database.begin_write() as session:
        write_fingerprints(session, {digest: data for digest, data in fingerprints.items() if data})
        digests = lock_released_digests(session, candidate_digests)
        # Delete before the commit, while the row locks block a new upload of the same bytes.
        for digest in delete_unused_contents(session, digests):
            context.store.delete(get_image_key(digest))
            context.store.delete(get_thumbnail_key(digest))
    return bool(digests)


def _read_training_digests(context: AppContext, session: Session) -> set[str]:
    """Return the digests of the anchors of every training that is still extracting or fitting."""
    keys = {
        training.snapshot
        for training in list_open_trainings(session)
        if training.state != TrainingState.PLACING
    }
    if not keys:
        return set()

    digests = set()
    for key in keys:
        try:
            digests.update(serialization.read_model_json(context.store.get(get_result_key(key)))["digests"])
        except NotFoundError:
            raise UnavailableError(f"the snapshot {key} of an open training is missing.") from None
    return digests


def free_expired_results(context: AppContext) -> bool:
    """Delete a batch of the jobs and results of expired trainings. Return True if more may remain.

    Open trainings, and each collection's latest trainings of each kind, do not expire.
    """
    age = func.row_number().over(
        partition_by=(Training.collection_id, Training.kind), order_by=Training.id.desc()
    )
    ranked = select(Training.id, Training.state, age.label("age")).subquery()
    expired = (ranked.c.age > _TRAININGS_KEPT) & ranked.c.state.not_in(OPEN_TRAINING_STATES)
    is_expired_job = Job.training_id.in_(select(ranked.c.id).where(expired))
    with context.database.begin_read() as session:
        job_ids = session.scalars(select(Job.id).where(is_expired_job).limit(_OBJECT_BATCH_SIZE)).all()
    if not job_ids:
        return False
    with context.database.begin_write() as session:
        keys = session.scalars(delete(Job).where(Job.id.in_(job_ids)).returning(Job.key)).all()
    free_unreferenced_results(context, filter(None, keys))
    return True


def free_orphaned_results(context: AppContext) -> None:
    """Delete the objects under `results/` that no row references, such as superseded snapshots."""
    free_unreferenced_results(context, list_result_keys(context))


def list_result_keys(context: AppContext) -> list[str]:
    """Return the keys of all objects under `results/`, without that prefix."""
    prefix = get_result_key("")
    return [key.removeprefix(prefix) for key in context.store.list_keys(prefix)]


def free_unreferenced_results(context: AppContext, keys: Iterable[str]) -> None:
    """Call `delete_unreferenced_results` in short transactions, so that no training waits long for the lock."""
    with context.database.begin_read() as session:
        candidate_keys = find_unreferenced_keys(session, list(keys))
    for batch in iter_batches(candidate_keys, _OBJECT_BATCH_SIZE):
        with context.database.begin_write() as session:
            delete_unreferenced_results(context, session, batch)


def delete_unreferenced_results(context: AppContext, session: Session, keys: Sequence[str]) -> None:
    """Delete the objects of those `keys` that no row references, as the write transaction `session` sees it."""
    lock_results(session, exclusive=True)
    for key in find_unreferenced_keys(session, keys):
        context.store.delete(get_result_key(key))
