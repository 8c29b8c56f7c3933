"""The entry point of one Celery worker, which `supervisor.py` starts as a subprocess."""

import gc
import os
import socket
import sys
from importlib import import_module
from typing import Any

from celery import signals

from ..core.errors import describe_error
from ..core.logging import configure_json_logging
from ..core.process import mark_process_dedicated, preload_modules
from ..core.settings import read_settings
from ..db.jobs import EXTRACT_JOB_KIND, PLACE_JOB_KIND
from . import image_jobs
from .celery_app import create_celery_app
from .runner import exit_with_parent, get_process_context, run_job
from .training_jobs import TASK_TYPES_BY_KIND


class JobFailed(Exception):
    """Reports a job's failure to Flower, with secrets redacted from the cause."""


def run_celery_worker(
    supervisor_pid: int, name: str, queue_names: str, concurrency: int, niceness: int
) -> None:
    """Consume the comma-separated `queue_names` with `concurrency` child processes, whose priority is `niceness`.

    The worker exits when the process `supervisor_pid` does.
    """
    mark_process_dedicated()
    settings = read_settings()
    app, worker_pid = create_celery_app(settings), os.getpid()

    def run_task(job_id: int) -> str:
        try:
            return run_job(get_process_context(settings), job_id)
        except Exception as error:
            raise JobFailed(settings.redact(describe_error(error))).with_traceback(
                error.__traceback__
            ) from None

    for kind in (PLACE_JOB_KIND, EXTRACT_JOB_KIND, *TASK_TYPES_BY_KIND):
        app.task(name=kind)(run_task)

    @signals.setup_logging.connect(weak=False)
    def configure_logging(**_: Any) -> None:
        configure_json_logging(settings)

    @signals.worker_process_init.connect(weak=False)
    def initialize_child(**_: Any) -> None:
        exit_with_parent(worker_pid)
        os.nice(niceness)

    exit_with_parent(supervisor_pid)
    # Libraries that are imported before the fork are shared, and a replacement child starts without delay.
    preload_modules(image_jobs)
    import_module("scipy.optimize")
    gc.freeze()
    worker_class: Any = app.Worker
    worker_class(
        hostname=f"{name}@{socket.gethostname()}.{supervisor_pid}",
        queues=queue_names,
        concurrency=concurrency,
        pool="prefork",
        quiet=True,
        without_gossip=True,
        without_mingle=True,
    ).start()


if __name__ == "__main__":
    run_celery_worker(int(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
