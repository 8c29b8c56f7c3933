"""Job leases: renewal while a job makes progress, and the commit of its result, failure or postponement."""

import faulthandler
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sqlalchemy.orm import Session

from ..core.errors import UnavailableError
from ..core.schemas.models import TrainingState
from ..db.images import record_read_errors
from ..db.jobs import add_image_jobs, end_training, lock_leased_job, renew_job_lease, requeue_job
from ..db.models import lock_collection
from ..db.tables import Collection, Job, Training
from ..service.context import AppContext

CommitCallback = Callable[[Session, Collection, Job], None]
"""A function that writes a job's outcome. It is called with the collection's row and the job's row locked."""

# A fit is one long call into a library, which cannot report progress.
_TRAINING_TIMEOUT_FACTOR = 100
_STDERR_FD = 2

MAX_ATTEMPTS = 4
CRASH_CAUSE = "the process that worked on it died or stalled"
_POSTPONE_SECONDS = 2


@contextmanager
def hold_lease(context: AppContext, job: Job) -> Iterator[Callable[[], None]]:
    """Renew the lease of `job` in a background thread, and yield the callback that reports progress.

    A stalled job terminates its process, which frees the slot and lets the lease expire. The timer is
    faulthandler's, because it fires even if the stalled call never releases the GIL.
    """
    settings = context.settings
    stall_timeout_seconds = settings.stall_seconds * (1 if job.key is None else _TRAINING_TIMEOUT_FACTOR)
    finished = threading.Event()

    timer_set_at = -math.inf

    def report_progress() -> None:
        nonlocal timer_set_at
        # Resetting the timer waits for a thread, which is too slow to do for every image.
        if time.monotonic() - timer_set_at > stall_timeout_seconds / 10:
            timer_set_at = time.monotonic()
            faulthandler.dump_traceback_later(stall_timeout_seconds, exit=True, file=_STDERR_FD)

    def renew_periodically() -> None:
        while not finished.wait(settings.lease_seconds / 4):
            with suppress(UnavailableError), context.database.begin_write() as session:
                renew_job_lease(session, job, settings.lease_seconds)

    report_progress()
    threading.Thread(target=renew_periodically, daemon=True).start()
    try:
        yield report_progress
    finally:
        finished.set()
        faulthandler.cancel_dump_traceback_later()


def commit_job_result(context: AppContext, job: Job, commit: CommitCallback) -> None:
    """Call `commit` in a transaction, unless another worker holds the lease or `job` was cancelled."""
    with context.database.begin_write() as session:
        collection = lock_collection(session, job.collection_id)
        if job_row := lock_leased_job(session, job):
            commit(session, collection, job_row)


def build_failure_commit(cause: str) -> CommitCallback:
    """Return a commit callback that counts a failed attempt, and requeues the job until `MAX_ATTEMPTS` is reached.

    A batch is split into one job per image, so that only the image that causes the error fails.
    """

    def commit_failed_attempt(session: Session, collection: Collection, job: Job) -> None:
        job.attempts, job.blocked = job.attempts + 1, None
        final_cause = f"{cause} ({job.attempts} attempts)."
        if job.size > 1:
            inherited_columns = (
                "kind",
                "attempts",
                "training_id",
                "model_id",
                "extractors",
                "retry_on_decode_error",
            )
            columns = {name: getattr(job, name) for name in inherited_columns}
            add_image_jobs(session, collection.id, job.images, job.queue_name, batch_size=1, **columns)
            session.delete(job)
        elif job.attempts < MAX_ATTEMPTS:
            requeue_job(job)
        elif job.images:
            record_read_errors(session, collection, {job.images[0]: final_cause})
            session.delete(job)
        else:
            training = session.get_one(Training, job.training_id)
            end_training(session, training, TrainingState.FAILED, f"its job {job.kind} failed: {final_cause}")

    return commit_failed_attempt


def build_postponement_commit(cause: str) -> CommitCallback:
    """Return a commit callback that records `cause` and requeues the job later, without counting an attempt."""

    def commit_postponement(session: Session, collection: Collection, job: Job) -> None:
        job.blocked = cause
        requeue_job(job, _POSTPONE_SECONDS)

    return commit_postponement
