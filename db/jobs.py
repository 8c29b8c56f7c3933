"""Queries for jobs, their leases, trainings, and the references to stored results.

An object under `results/` is referenced by a training's snapshot key or by a job's key. It is written only while a row
references it, or in the transaction that adds the reference. Any unreferenced object can therefore be deleted under the
exclusive `lock_results`.
"""

import secrets
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Select, delete, func, select, update
from sqlalchemy.orm import Session

from ..core.schemas.models import OPEN_TRAINING_STATES, TrainingState
from .columns import now
from .engine import iter_batches
from .faults import OUTAGE_PREFIX
from .tables import Job, JobState, QueueName, Training

PLACE_JOB_KIND = "place-images"
EXTRACT_JOB_KIND = "extract-features"
IMAGES_PER_JOB = 32

JOB_IS_OPEN = Job.state.in_([JobState.WAITING, JobState.SENT, JobState.RUNNING])
"""The condition that a `Job` is not done."""

OVERRIDDEN_ACTIVATION_CAUSE = "its model is kept but not active, because another was activated meanwhile."

_RESULTS_LOCK_ID = 0x6B696E10


def add_image_jobs(
    session: Session,
    collection_id: int,
    image_ids: Sequence[int],
    queue_name: str,
    batch_size: int = IMAGES_PER_JOB,
    **columns: Any,
) -> list[Job]:
    """Add and return one job for each `batch_size` of `image_ids`.

    `columns` sets other attributes of each `Job`. The kind is placement unless it says otherwise.
    """
    jobs = [
        Job(
            collection_id=collection_id,
            queue_name=queue_name,
            images=list(batch),
            size=len(batch),
            first_image=batch[0],
            last_image=batch[-1],
            **({"kind": PLACE_JOB_KIND} | columns),
        )
        for batch in iter_batches(sorted(image_ids), batch_size)
    ]
    session.add_all(jobs)
    return jobs


def _select_due_jobs(queue_name: QueueName) -> Select[int]:
    return select(Job.id).where(Job.state == JobState.WAITING, Job.queue_name == queue_name, Job.due <= now())


_SELECT_HAS_DUE_JOBS = select(*(_select_due_jobs(queue_name).exists() for queue_name in QueueName))
"""A query for one row that has a boolean for each `QueueName`."""


def list_queues_with_due_jobs(session: Session) -> list[QueueName]:
    """Return the queues that have a waiting job which is due."""
    return [
        queue_name
        for queue_name, has_due_jobs in zip(
            QueueName, session.execute(_SELECT_HAS_DUE_JOBS).one(), strict=True
        )
        if has_due_jobs
    ]


def mark_jobs_sent(session: Session, queue_name: QueueName, limit: int) -> list[tuple[int, str]]:
    """Mark up to `limit` due jobs as sent, and return their ids and kinds. The caller sends them after the commit."""
    job_ids = session.scalars(
        _select_due_jobs(queue_name).order_by(Job.id).limit(limit).with_for_update(skip_locked=True)
    ).all()
    statement = update(Job).where(Job.id.in_(job_ids)).values(state=JobState.SENT, due=now())
    return sorted((job_id, kind) for job_id, kind in session.execute(statement.returning(Job.id, Job.kind)))


def claim_job(session: Session, job_id: int, lease_seconds: float) -> Job | None:
    """Return the job under a new lease of `lease_seconds`, or None if it is not in the sent state."""
    update_if_sent = update(Job).where(Job.id == job_id, Job.state == JobState.SENT)
    statement = update_if_sent.values(
        state=JobState.RUNNING, lease=secrets.token_hex(16), due=now() + lease_seconds
    )
    return session.scalar(statement.returning(Job))


def renew_job_lease(session: Session, job: Job, lease_seconds: float) -> None:
    """Extend the lease of `job` to `lease_seconds` from now, unless the lease is lost."""
    session.execute(
        update(Job).where(Job.id == job.id, Job.lease == job.lease).values(due=now() + lease_seconds)
    )


def lock_leased_job(session: Session, job: Job) -> Job | None:
    """Lock and return the job's row, or None if its lease is no longer the one that `job` was claimed with."""
    return session.scalar(select(Job).where(Job.id == job.id, Job.lease == job.lease).with_for_update())


def lock_against_deletion(session: Session, job: Job) -> bool:
    """Keep the job's row until the transaction ends, and return False if the lease is lost.

    The lock does not block `renew_job_lease`.
    """
    query = select(Job.id).where(Job.id == job.id, Job.lease == job.lease)
    return session.scalar(query.with_for_update(read=True, key_share=True)) is not None


def requeue_job(job: Job, delay_seconds: float = 0) -> None:
    """End the lease of `job` and make it due again after `delay_seconds`."""
    job.state, job.lease = JobState.WAITING, None
    job.due = now() + delay_seconds  # pyright: ignore[reportAttributeAccessIssue]


def count_jobs(session: Session, *conditions: ColumnElement[bool]) -> int:
    """Return the number of jobs that match `conditions`."""
    return session.scalar(select(func.count()).select_from(Job).where(*conditions)) or 0


def has_jobs(session: Session, *conditions: ColumnElement[bool]) -> bool:
    """Return True if any job matches `conditions`."""
    return session.scalar(select(Job.id).where(*conditions).limit(1)) is not None


def count_queued_images(session: Session, *conditions: ColumnElement[bool]) -> int:
    """Return the number of images in the open jobs that match `conditions`."""
    return int(session.scalar(select(func.sum(Job.size)).where(JOB_IS_OPEN, *conditions)) or 0)


def find_blocking_cause(session: Session, *conditions: ColumnElement[bool]) -> str | None:
    """Return the cause for which a matching job waits for the operator's intervention, or None."""
    return _find_postponement_cause(session, ~Job.blocked.startswith(OUTAGE_PREFIX), *conditions)


def find_outage(session: Session, *conditions: ColumnElement[bool]) -> str | None:
    """Return the cause for which a matching job waits for an unavailable server."""
    return _find_postponement_cause(session, Job.blocked.startswith(OUTAGE_PREFIX), *conditions)


def _find_postponement_cause(session: Session, *conditions: ColumnElement[bool]) -> str | None:
    # A range, unlike IS NOT NULL, makes both databases use the index.
    return session.scalar(select(Job.blocked).where(Job.blocked > "", *conditions).limit(1))


def list_open_trainings(session: Session, collection_id: int | None = None) -> Sequence[Training]:
    """Return the unfinished trainings, oldest first, of one collection or by default of all."""
    query = select(Training).where(Training.state.in_(OPEN_TRAINING_STATES)).order_by(Training.id)
    if collection_id is not None:
        query = query.where(Training.collection_id == collection_id)
    return session.scalars(query).all()


def find_snapshot_key(session: Session, model_id: int) -> str | None:
    """Return the key of the snapshot that the model trained on. An imported model has none, nor has an erased one."""
    return session.scalar(select(Training.snapshot).where(Training.model_id == model_id).limit(1)) or None


def end_training(
    session: Session, training: Training, state: TrainingState, cause: str | None = None
) -> None:
    """Set the final `state` and `cause` of `training`, and delete its open jobs."""
    training.state, training.cause = state, cause
    session.execute(delete(Job).where(Job.training_id == training.id, JOB_IS_OPEN))


def find_finished_keys(session: Session, keys: Sequence[str]) -> set[str]:
    """Return those of `keys` whose result is stored, whichever training computed it."""
    query = select(Job.key).where(Job.state == JobState.DONE)
    return {
        key for batch in iter_batches(keys) for key in session.scalars(query.where(Job.key.in_(batch))) if key
    }


def lock_results(session: Session, *, exclusive: bool) -> None:
    """Lock until the end of the write transaction: shared to add references, exclusive to delete objects.

    Collections share keys, so the lock is global. Take it after the collection's. SQLite has only one writer anyway.
    """
    if session.get_bind().dialect.name == "postgresql":
        lock = func.pg_advisory_xact_lock if exclusive else func.pg_advisory_xact_lock_shared
        session.execute(select(lock(_RESULTS_LOCK_ID)))


def find_unreferenced_keys(session: Session, keys: Sequence[str]) -> list[str]:
    """Return those of `keys` that no job and no training references."""
    referenced_keys: set[str | None] = set()
    for batch in iter_batches(keys):
        for column in (Job.key, Training.snapshot):
            referenced_keys.update(session.scalars(select(column).where(column.in_(batch))))
    return [key for key in keys if key not in referenced_keys]
