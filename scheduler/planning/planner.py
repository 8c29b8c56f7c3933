"""The inputs that every training plan shares, and its access to stored task results."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from ...core.serialization import ArrayModel
from ...db.jobs import find_finished_keys
from ...db.tables import Job, JobState
from ...models.recipe import Recipe
from ...service.context import AppContext
from ...service.snapshots import read_result
from ...worker.tasks.base import Task
from ...worker.tasks.regression import SplitAnchorsTask, SplitResult

type PlanSteps[T] = Generator[Sequence[Task], None, T]
"""A generator of task lists. It is resumed only when every task that it last yielded is done."""


class StoredResults:
    """The stored results that a plan may read, whichever training computed them."""

    def __init__(self, context: AppContext) -> None:
        self._context = context
        self.dependencies: dict[str, str] = {}
        """The task kind, by key, of each result that the plan depends on."""

    def find_missing_tasks(self, tasks: Sequence[Task]) -> list[Task]:
        """Return those of `tasks` that have no result yet, and record the others in `dependencies`."""
        with self._context.database.begin_read() as session:
            stored_keys = find_finished_keys(session, [task.key for task in tasks])
        self.dependencies |= {task.key: task.kind for task in tasks if task.key in stored_keys}
        return [task for task in tasks if task.key not in stored_keys]

    def find_keys_with_prefix(self, prefix: str) -> list[str]:
        """Return the sorted keys of the results that start with `prefix`, and record them in `dependencies`."""
        query = select(Job.key, Job.kind).where(
            Job.key > prefix, Job.key < f"{prefix}~", Job.state == JobState.DONE
        )
        with self._context.database.begin_read() as session:
            kinds = {key: kind for key, kind in session.execute(query) if key}
        self.dependencies |= kinds
        return sorted(kinds)

    def are_still_stored(self, session: Session) -> bool:
        """Return True if no result in `dependencies` has been deleted since it was recorded."""
        return find_finished_keys(session, list(self.dependencies)) == self.dependencies.keys()

    def read[B: ArrayModel](self, result_class: type[B], key: str) -> B:
        """Return the result at `key` as a `result_class`."""
        return read_result(self._context, result_class, key)


@dataclass(frozen=True)
class Planner:
    """A training's recipe, snapshot key, extractor ids and stored results."""

    recipe: Recipe
    snapshot: str
    extractors: tuple[int, ...]
    results: StoredResults

    @property
    def task_fields(self) -> dict[str, Any]:
        """The fields that every task of the training has."""
        return {"snapshot": self.snapshot, "extractors": self.extractors}

    def get_split_fields(self, split_result: SplitResult) -> dict[str, Any]:
        """Return the fields of a task that uses the cross-validation splits in `split_result`."""
        return self.task_fields | {"splits": split_result.splits.digest, "derived": split_result.splits}

    def plan_splits(self, fold_count: int | None) -> PlanSteps[tuple[str, SplitResult]]:
        """Yield the task that splits the anchors into `fold_count` folds, then return its key and its result."""
        task = SplitAnchorsTask(**self.task_fields, folds=fold_count, seed=self.recipe.seed)
        yield [task]
        return task.key, self.results.read(SplitResult, task.key)
