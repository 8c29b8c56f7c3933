"""The supervisor behind `kinspace worker`, which runs two Celery workers and restarts them if they exit.

Celery cannot pre-empt a task, so one worker consumes only the arrivals queue, and bulk imports and grid searches
never occupy it. The other worker's processes have a lower CPU priority.
"""

import logging
import os
import subprocess
import sys
from collections.abc import Callable

from ..core.process import SINGLE_THREAD_ENVIRONMENT
from ..db.tables import QueueName

log = logging.getLogger(__name__)

_BULK_NICENESS = 10


def supervise_workers(concurrency: int, wait_for_shutdown: Callable[[], bool]) -> None:
    """Run the workers until `wait_for_shutdown` returns True, then wait for their running jobs to finish."""
    arguments_by_name = {
        "arrivals": (QueueName.ARRIVALS.value, 1, 0),
        "bulk": (f"{QueueName.TRAINING},{QueueName.BULK}", concurrency, _BULK_NICENESS),
    }

    def start_worker(name: str) -> subprocess.Popen[bytes]:
        arguments = map(str, (os.getpid(), name, *arguments_by_name[name]))
        # With -P, a package in the working directory cannot shadow a library.
        command = [sys.executable, "-P", "-m", f"{__package__}.celery_worker", *arguments]
        return subprocess.Popen(command, env=os.environ | SINGLE_THREAD_ENVIRONMENT)

    processes = {name: start_worker(name) for name in arguments_by_name}
    while not wait_for_shutdown():
        for name, process in processes.items():
            if process.poll() is not None:
                log.warning(
                    "a worker exited and is being restarted",
                    extra={"worker": name, "code": process.returncode},
                )
                processes[name] = start_worker(name)
    for process in processes.values():
        process.terminate()
    for process in processes.values():
        process.wait()
