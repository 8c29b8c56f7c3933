"""The scheduler's loop. Each periodic task runs on its own thread, so that a slow one delays no other."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ..db.faults import Operation
from ..service.context import AppContext
from ..service.faults import run_shared_step


@dataclass(frozen=True)
class PeriodicTask:
    """A function that a `Scheduler` calls repeatedly."""

    step: Callable[[], bool | None]
    """Returns True if it changed something. It then runs again immediately, and the eager tasks are woken."""
    interval_seconds: float
    eager: bool = True
    """Whether `Scheduler.wake` runs it before its interval has passed."""
    wake_event: threading.Event = field(default_factory=threading.Event)


class Scheduler:
    """Runs `tasks` on daemon threads, and passes their exceptions to `on_error`."""

    def __init__(self, tasks: list[PeriodicTask], on_error: Callable[[Exception], None]) -> None:
        self._tasks, self._on_error = tasks, on_error
        self._is_stopping = False
        self._threads = [threading.Thread(target=self._run_task, args=(task,), daemon=True) for task in tasks]

    def start(self) -> None:
        """Start the thread of every task."""
        for thread in self._threads:
            thread.start()

    def wake(self) -> None:
        """Run the eager tasks without waiting for their intervals."""
        for task in self._tasks:
            if task.eager:
                task.wake_event.set()

    def stop(self) -> None:
        """Stop every task, and wait for the steps in progress to finish."""
        self._is_stopping = True
        for task in self._tasks:
            task.wake_event.set()
        for thread in self._threads:
            thread.join()

    def _run_task(self, task: PeriodicTask) -> None:
        while True:
            task.wake_event.clear()
            if self._is_stopping:
                return
            try:
                if task.step():
                    self.wake()
                    continue
            except Exception as error:
                self._on_error(error)
            task.wake_event.wait(task.interval_seconds)


def create_shared_task(
    context: AppContext, operation: Operation, step: Callable[[], bool | None], interval_seconds: float
) -> PeriodicTask:
    """Return a task for a `step` that serves all collections, so that its failure is recorded for each of them."""
    return PeriodicTask(lambda: run_shared_step(context, operation, step), interval_seconds, eager=False)
