"""Sending jobs to workers, and recovering those lost to a dead worker or an emptied Redis.

A queue carries only job ids. The database rows are the source of truth.
"""

import logging
from typing import Protocol

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from ..db.columns import now
from ..db.engine import Database
from ..db.faults import Operation
from ..db.jobs import count_jobs, list_queues_with_due_jobs, mark_jobs_sent
from ..db.tables import Collection, Job, JobState, QueueName
from ..service.context import AppContext
from ..service.faults import run_per_item
from ..worker import celery_app
from ..worker.leases import CRASH_CAUSE, build_failure_commit, commit_job_result

log = logging.getLogger(__name__)


class JobQueue(Protocol):
    """The transport that delivers job ids to workers."""

    window: int
    """The maximum number of jobs per `QueueName` that are sent and not yet claimed."""

    def send(self, job_id: int, kind: str, queue_name: QueueName) -> None:
        """Deliver `job_id` to a worker through the queue `queue_name`."""
        ...


def send_due_jobs(database: Database, queue: JobQueue) -> None:
    """Send the due jobs of each `QueueName` to `queue`, up to its limit on unclaimed jobs."""
    with database.begin_read() as session:
        free_slots = {
            queue_name: queue.window
            - count_jobs(session, Job.state == JobState.SENT, Job.queue_name == queue_name)
            for queue_name in list_queues_with_due_jobs(session)
        }
    for queue_name, limit in free_slots.items():
        if limit > 0:
            with database.begin_write() as session:
                jobs = mark_jobs_sent(session, queue_name, limit)
            for job_id, kind in jobs:
                queue.send(job_id, kind, queue_name)


def recover_expired_leases(context: AppContext) -> bool:
    """Count a failed attempt for each running job whose lease has expired. Return True if there were any."""
    expiry_conditions = (Job.state == JobState.RUNNING, Job.due < now())
    with context.database.begin_read() as session:
        jobs = session.scalars(select(Job).where(*expiry_conditions)).all()

    def recover_unless_renewed(session: Session, collection: Collection, job: Job) -> None:
        if count_jobs(session, Job.id == job.id, *expiry_conditions):
            log.warning("a job's lease expired", extra={"job": job.id, "kind": job.kind})
            build_failure_commit(CRASH_CAUSE)(session, collection, job)

    return run_per_item(
        context,
        Operation.LEASE_RECOVERY,
        jobs,
        lambda job: commit_job_result(context, job, recover_unless_renewed),
    )


class LostMessageDetector:
    """Detects and resends the job messages that the broker has lost.

    A queue is first in, first out, so if it has n messages, all but the newest n sent jobs have left it. A job that has
    left it and is still unclaimed at the next check is sent again. A duplicate message is harmless.
    """

    def __init__(self, database: Database, queue: celery_app.BrokerQueue) -> None:
        self._database, self._queue = database, queue
        self._missing_messages: set[tuple[int, float]] = set()

    def resend_lost_messages(self) -> None:
        """Resend the unclaimed jobs whose messages were missing at both this call and the previous one."""
        previously_missing, self._missing_messages = self._missing_messages, set()
        for queue_name in QueueName:
            query = select(Job.id, Job.due, Job.kind).where(
                Job.state == JobState.SENT, Job.queue_name == queue_name
            )
            with self._database.begin_read() as session:
                jobs = session.execute(query.order_by(Job.due.desc(), Job.id.desc())).all()
            for job_id, due, kind in reversed(jobs and jobs[self._queue.count_messages(queue_name) :]):
                if (job_id, due) not in previously_missing:
                    self._missing_messages.add((job_id, due))
                    continue
                log.warning("a message was lost, and is sent again", extra={"job": job_id, "kind": kind})
                with self._database.begin_write() as session:
                    session.execute(update(Job).where(Job.id == job_id, Job.due == due).values(due=now()))
                self._queue.send(job_id, kind, queue_name)
