"""The process pool of an embedded deployment."""

import gc
import itertools
import os
import queue
import signal
import threading
from collections.abc import Callable

import loky

from ..core.errors import UnavailableError
from ..core.process import SINGLE_THREAD_ENVIRONMENT, mark_process_dedicated
from ..core.settings import Settings, count_usable_cores
from ..db.tables import Job, JobState, QueueName
from ..service.context import AppContext
from .leases import CRASH_CAUSE, build_failure_commit, commit_job_result
from .runner import exit_with_parent, get_process_context, run_job

_STOP_SENTINEL = (-1, 0)
# loky would treat the memory of a loaded network or model as a leak, and replace the process.
_DISABLE_LEAK_DETECTION = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}


class LocalPool:
    """The job queue that runs jobs in local processes: one for each usable core, started on demand."""

    def __init__(
        self, context: AppContext, on_job_end: Callable[[], None], on_error: Callable[[Exception], None]
    ) -> None:
        self._context, self._on_job_end, self._on_error = context, on_job_end, on_error
        self._process_count = count_usable_cores(context.settings)
        self.window = 2 * self._process_count
        self._jobs: queue.PriorityQueue[tuple[int, int]] = queue.PriorityQueue()
        self._executors: dict[int, loky.ProcessPoolExecutor] = {}
        self._lock = threading.Lock()
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._consume_jobs, args=(slot,), daemon=True)
            for slot in range(self._process_count)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, job_id: int, kind: str, queue_name: QueueName) -> None:
        """Enqueue `job_id`. Its priority is the index of `queue_name` in `QueueName`."""
        self._jobs.put((list(QueueName).index(queue_name), job_id))

    def close(self) -> None:
        """Kill the processes immediately. The next pool reruns their jobs."""
        with self._lock:
            self._is_closed = True
        for _ in self._threads:
            self._jobs.put(_STOP_SENTINEL)
        for executor in list(self._executors.values()):
            executor.shutdown(kill_workers=True)
        for thread in self._threads:
            thread.join()

    def _consume_jobs(self, slot: int) -> None:
        for _, job_id in itertools.takewhile(
            lambda _: not self._is_closed, iter(self._jobs.get, _STOP_SENTINEL)
        ):
            try:
                self._run_in_slot(slot, job_id)
            except Exception as error:
                if not self._is_closed:
                    self._on_error(error)
            self._on_job_end()

    def _run_in_slot(self, slot: int, job_id: int) -> None:
        settings = self._context.settings
        with self._lock:
            if self._is_closed:
                return
            # One executor per process, so that a crash identifies its job and affects no other.
            if slot not in self._executors:
                self._executors[slot] = loky.ProcessPoolExecutor(
                    1,
                    initializer=_initialize_process,
                    initargs=(os.getpid(),),
                    env=SINGLE_THREAD_ENVIRONMENT | _DISABLE_LEAK_DETECTION,
                )
            future = self._executors[slot].submit(_run_job, settings, job_id)
        error = future.exception()
        if isinstance(error, UnavailableError):
            raise error
        # `run_job` has already recorded any other error in the job's row.
        if isinstance(error, loky.BrokenProcessPool) and not self._is_closed:
            self._executors.pop(slot).shutdown()
            with self._context.database.begin_read() as session:
                job = session.get(Job, job_id)
            if job is not None and job.state in (JobState.SENT, JobState.RUNNING):
                commit_job_result(self._context, job, build_failure_commit(CRASH_CAUSE))


def _initialize_process(parent_pid: int) -> None:
    gc.set_threshold(100_000)
    # Ctrl-C reaches the whole process group, and only the parent handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    mark_process_dedicated()
    exit_with_parent(parent_pid)


def _run_job(settings: Settings, job_id: int) -> None:
    run_job(get_process_context(settings), job_id)
