"""Failure isolation for the scheduler's periodic steps: a failure is recorded for `status` and retried with backoff."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from operator import attrgetter

from sqlalchemy import select

from ..core.errors import KinspaceError
from ..db.columns import now
from ..db.faults import Operation, clear_faults, format_cause, record_fault
from ..db.tables import Collection, Fault
from .context import AppContext

log = logging.getLogger(__name__)


def log_failure(error: Exception) -> None:
    """Log `error` without raising it. A repeated KinspaceError message is logged once per 30-second window."""
    if isinstance(error, KinspaceError):
        _log_once(str(error), time.monotonic() // 30)
    else:
        log.error("a periodic task failed", exc_info=error)


@lru_cache(maxsize=64)
def _log_once(cause: str, time_window: float) -> None:
    """Log `cause` as a warning. The cache suppresses repeats with the same `time_window`."""
    log.warning(cause)


def run_per_item[T](
    context: AppContext,
    operation: Operation,
    items: Iterable[T],
    step: Callable[[T], object],
    get_collection_id: Callable[[T], int] = attrgetter("collection_id"),
) -> bool:
    """Call `step` on each item whose collection is not in backoff. A failure stops no other item.

    `items` must be all the pending work of `operation`: the fault of a collection without an item is deleted.
    Return True if a step succeeded.
    """
    items_by_collection: dict[int, list[T]] = defaultdict(list)
    for item in items:
        items_by_collection[get_collection_id(item)].append(item)
    in_backoff = _read_backoff(context, operation)
    _store_outcome(context, operation, in_backoff.keys() - items_by_collection.keys(), None)
    any_succeeded = False
    for collection_id, collection_items in items_by_collection.items():
        if in_backoff.get(collection_id):
            continue
        last_error = None
        for item in collection_items:
            try:
                step(item)
                any_succeeded = True
            except Exception as error:
                log_failure(last_error := error)
        if last_error or collection_id in in_backoff:
            _store_outcome(context, operation, [collection_id], last_error)
    return any_succeeded


def run_shared_step(context: AppContext, operation: Operation, step: Callable[[], bool | None]) -> bool:
    """Call `step`, which serves all collections, unless `operation` is in backoff.

    A failure is recorded for every collection. Return True if `step` reported a change.
    """
    in_backoff = _read_backoff(context, operation)
    if any(in_backoff.values()):
        return False
    try:
        changed = step()
    except Exception as error:
        log_failure(error)
        with context.database.begin_read() as session:
            collection_ids = session.scalars(select(Collection.id)).all()
        _store_outcome(context, operation, collection_ids, error)
        return False
    _store_outcome(context, operation, in_backoff, None)
    return bool(changed)


def _read_backoff(context: AppContext, operation: Operation) -> dict[int, bool]:
    """Map each collection id with a fault to whether its retry time is still in the future."""
    query = select(Fault.collection_id, Fault.retry_at > now()).where(Fault.operation == operation)
    with context.database.begin_read() as session:
        return dict(session.execute(query).all())


def _store_outcome(
    context: AppContext, operation: Operation, collection_ids: Iterable[int], error: Exception | None
) -> None:
    """Record `error` as each collection's fault for `operation`, or clear the fault if `error` is None."""
    for collection_id in collection_ids:
        with context.database.begin_write() as session:
            if error is None:
                clear_faults(session, collection_id, operation)
            else:
                record_fault(session, collection_id, operation, format_cause(context.settings, error))
