"""Execution of one job by its id, and the process setup that the local pool and the Celery workers share."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from ..core.errors import SetupError, UnavailableError, describe_error
from ..core.retry import retry_during_outage
from ..core.settings import Settings
from ..db.faults import format_cause
from ..db.jobs import claim_job
from ..db.tables import Job
from ..service.context import AppContext
from . import image_jobs, training_jobs
from .leases import (
    CommitCallback,
    build_failure_commit,
    build_postponement_commit,
    commit_job_result,
    hold_lease,
)

get_process_context: Callable[[Settings], AppContext] = cache(AppContext)
"""Return this process's context. It is created on first use, so that no connection is inherited by a fork."""


def run_job(context: AppContext, job_id: int) -> str:
    """Claim, run and commit the job `job_id`, and return a one-line summary.

    Nothing runs if the job is finished or already claimed. An exception is recorded in the job's row, then
    re-raised.
    """
    with context.database.begin_write() as session:
        job = claim_job(session, job_id, context.settings.lease_seconds)
    if job is None:
        return "nothing to do"
    with hold_lease(context, job) as report_progress:
        try:
            commit, summary = _compute_result(context, job, report_progress)
            _commit_with_retry(context, job, commit, report_progress)
        except Exception as error:
            _commit_with_retry(context, job, _build_error_commit(context, error), report_progress)
            raise
    return summary


def exit_with_parent(parent_pid: int) -> None:
    """Start a thread that terminates this process when the process `parent_pid` exits for any reason."""

    def watch_parent() -> None:
        import psutil

        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent_pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


def _compute_result(
    context: AppContext, job: Job, report_progress: Callable[[], None]
) -> tuple[CommitCallback, str]:
    # Each kind of job has heavy imports that the other does not need.
    if job.key is None:
        return image_jobs.run_image_job(context, job, report_progress)

    return training_jobs.run_training_job(context, job)


def _commit_with_retry(
    context: AppContext, job: Job, commit: CommitCallback, report_progress: Callable[[], None]
) -> None:
    """Commit, retrying during a cluster's outage, because an expired lease would count as a failed attempt."""

    def should_retry(error: UnavailableError) -> bool:
        report_progress()
        return context.settings.is_cluster

    retry_during_outage(lambda: commit_job_result(context, job, commit), should_retry, interval_seconds=0.5)


def _build_error_commit(context: AppContext, error: Exception) -> CommitCallback:
    if isinstance(error, SetupError | UnavailableError):
        return build_postponement_commit(format_cause(context.settings, error))
    return build_failure_commit(context.settings.redact(describe_error(error)))
