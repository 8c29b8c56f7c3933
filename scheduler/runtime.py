"""The embedded and cluster runtimes, and the periodic tasks that each of them runs."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from filelock import FileLock, Timeout
from sqlalchemy import delete, update

from ..core.errors import UnavailableError
from ..db.engine import LeaderElection
from ..db.faults import BLOCKING_OPERATIONS, Operation
from ..db.jobs import JOB_IS_OPEN
from ..db.tables import Fault, Job, JobState
from ..service.context import AppContext, Runtime
from ..service.faults import log_failure
from ..service.garbage_collection import (
    drop_old_placements,
    free_expired_results,
    free_orphaned_results,
    free_unused_image_data,
)
from ..worker import celery_app
from ..worker.local_pool import LocalPool
from . import source_sync, studies
from .backfill import StatisticsRefresher, advance_backfills, backfill_missing_placements, maintain_indexes
from .dispatch import JobQueue, LostMessageDetector, recover_expired_leases, send_due_jobs
from .loop import PeriodicTask, Scheduler, create_shared_task
from .training import advance_trainings, start_due_retrainings


class EmbeddedRuntime:
    """A scheduler and a local worker pool inside one of the user's processes.

    Of the processes that share a home directory, the one that holds `engine.lock` runs the jobs of all. The operating
    system releases the lock when that process dies, so its next holder knows that no job is running.
    """

    def __init__(self, context: AppContext) -> None:
        self._context = context
        self._engine_lock = FileLock(context.settings.home / "engine.lock", thread_local=False)
        self._state_lock = threading.Lock()
        self._running: tuple[Scheduler, LocalPool] | None = None
        self._error: Exception | None = None
        self._serve_lock = FileLock(context.settings.home / "serve.lock", thread_local=False)
        self._background_tasks: ExitStack | None = None

    def has_external_worker(self) -> bool:
        """Return True if another process will finish the jobs that this one leaves."""
        if self._background_tasks:
            return False
        try:
            # The timeout distinguishes a process that keeps the lock from one that only probes it, as this one does.
            with self._serve_lock.acquire(timeout=0.1, poll_interval=0.01):
                return False
        except Timeout:
            return True

    def start_background_tasks(self) -> None:
        """Until `close`, run jobs for all processes that share the home, watch sources, retrain and update studies."""
        with self._state_lock:
            if self._background_tasks:
                return
            self._background_tasks = ExitStack()
        watchers = source_sync.SourceWatchers(self._context, self._wake_scheduler)

        def sync_watchers() -> None:
            if not self._serve_lock.is_locked:
                with suppress(Timeout):
                    self._serve_lock.acquire(blocking=False)
            watchers.sync_threads(self._serve_lock.is_locked)

        tasks = [
            PeriodicTask(self.ensure_running, 0.5),
            PeriodicTask(sync_watchers, 0.5),
            PeriodicTask(lambda: self._serve_lock.is_locked and start_due_retrainings(self._context), 1),
            PeriodicTask(
                lambda: self._serve_lock.is_locked and studies.update_studies(self._context), 1, eager=False
            ),
        ]
        scheduler = Scheduler(tasks, log_failure)
        for cleanup in (lambda: self._serve_lock.release(force=True), watchers.close, scheduler.stop):
            self._background_tasks.callback(cleanup)
        scheduler.start()

    def wake(self) -> None:
        """Ensure that jobs are running, and make the scheduler check for new ones."""
        self.ensure_running()
        self._wake_scheduler()

    def ensure_running(self) -> None:
        """Start the scheduler and the pool, unless they run already in this process or another.

        If a task or the pool has failed, stop both and raise its error. The next call restarts them.
        """
        with self._state_lock:
            if error := self._error:
                self._stop()
                raise error
            if self._running is None:
                self._start()

    def close(self) -> None:
        """Stop the background tasks, the scheduler and the pool, and release the locks."""
        if self._background_tasks:
            self._background_tasks.close()
        with self._state_lock:
            self._stop()

    def _start(self) -> None:
        """If `engine.lock` is free, acquire it, requeue the open jobs, and start the pool and the scheduler."""
        try:
            self._engine_lock.acquire(blocking=False)
        except Timeout:
            return
        with self._context.database.begin_write() as session:
            session.execute(
                update(Job).where(JOB_IS_OPEN).values(state=JobState.WAITING, due=0, lease=None, blocked=None)
            )
            # Like `Job.blocked`, these would stop the new command with a cause that may have been fixed.
            session.execute(delete(Fault).where(Fault.operation.in_(BLOCKING_OPERATIONS)))
        pool = LocalPool(self._context, self._wake_scheduler, self._record_error)
        scheduler = Scheduler(create_common_tasks(self._context, pool), self._record_error)
        self._running = scheduler, pool
        scheduler.start()

    def _stop(self) -> None:
        if self._running:
            scheduler, pool = self._running
            scheduler.stop()
            pool.close()
        self._running = self._error = None
        self._engine_lock.release(force=True)

    def _wake_scheduler(self) -> None:
        if running := self._running:
            running[0].wake()

    def _record_error(self, error: Exception) -> None:
        self._error = self._error or error


class ClusterRuntime:
    """The API's runtime on a cluster. It sends new jobs from a thread, so they wait in their rows if Redis is down."""

    def __init__(self, context: AppContext) -> None:
        self._queue = celery_app.BrokerQueue(context.settings)
        self._sender = Scheduler(
            [PeriodicTask(lambda: send_due_jobs(context.database, self._queue), 3600)], log_failure
        )
        self._sender.start()

    def wake(self) -> None:
        """Send the due jobs, without waiting for the broker."""
        self._sender.wake()

    def has_external_worker(self) -> bool:
        """Return True: the cluster's workers finish every job."""
        return True

    def ensure_running(self) -> None:
        """Do nothing: `kinspace scheduler` and the workers run the jobs."""

    def start_background_tasks(self) -> None:
        """Do nothing: `kinspace scheduler` runs the background tasks."""

    def close(self) -> None:
        """Stop the sender's thread and close the broker connection."""
        self._sender.stop()
        self._queue.close()


def create_runtime(context: AppContext) -> Runtime:
    """Return the cluster's runtime or the embedded one, as the settings of `context` require."""
    if context.settings.is_cluster:
        return ClusterRuntime(context)
    return EmbeddedRuntime(context)


def create_common_tasks(context: AppContext, queue: JobQueue) -> list[PeriodicTask]:
    """Return the tasks that both runtimes need: dispatch, training, backfill and garbage collection."""
    database = context.database
    return [
        PeriodicTask(lambda: send_due_jobs(database, queue), 0.25),
        PeriodicTask(lambda: advance_trainings(context), 0.25),
        PeriodicTask(lambda: advance_backfills(context), 0.25),
        PeriodicTask(lambda: backfill_missing_placements(context), 2, eager=False),
        PeriodicTask(lambda: drop_old_placements(context), 10, eager=False),
        create_shared_task(context, Operation.CONTENT_CLEANUP, lambda: free_unused_image_data(context), 10),
        create_shared_task(context, Operation.RESULT_CLEANUP, lambda: free_expired_results(context), 60),
        create_shared_task(context, Operation.ORPHAN_CLEANUP, lambda: free_orphaned_results(context), 300),
    ]


def run_cluster_scheduler(context: AppContext, wait_for_stop: Callable[[], bool]) -> None:
    """Run the cluster's scheduler until `wait_for_stop` returns True. Of several schedulers, only the leader acts."""
    election, queue = LeaderElection(context.database), celery_app.BrokerQueue(context.settings)
    watchers = source_sync.SourceWatchers(context, lambda: scheduler.wake())

    def restrict_to_leader(task: PeriodicTask, delay_seconds: float = 0) -> PeriodicTask:
        return replace(task, step=lambda: election.leader_seconds > delay_seconds and task.step())

    tasks = [
        *create_common_tasks(context, queue),
        create_shared_task(
            context,
            Operation.MESSAGE_RECOVERY,
            LostMessageDetector(context.database, queue).resend_lost_messages,
            2,
        ),
        create_shared_task(context, Operation.STATISTICS, StatisticsRefresher(context.database).refresh, 1),
        PeriodicTask(lambda: maintain_indexes(context), 1, eager=False),
        PeriodicTask(lambda: start_due_retrainings(context), 1, eager=False),
        PeriodicTask(lambda: studies.update_studies(context), 1, eager=False),
    ]
    scheduler = Scheduler(
        [
            *map(restrict_to_leader, tasks),
            # The delay lets workers renew their leases after a Postgres outage.
            restrict_to_leader(
                PeriodicTask(lambda: recover_expired_leases(context), 1, eager=False),
                context.settings.lease_seconds / 2,
            ),
            PeriodicTask(lambda: watchers.sync_threads(election.leader_seconds > 0), 0.5, eager=False),
        ],
        log_failure,
    )
    scheduler.start()
    with closing(queue), closing(watchers):
        while not wait_for_stop():
            try:
                election.run_election(wait_for_stop)
            except UnavailableError as error:
                log_failure(error)
        scheduler.stop()
