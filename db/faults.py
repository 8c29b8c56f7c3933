"""Failures of background operations: recording them, their retry times, and the text that `status` shows."""

from enum import StrEnum

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from ..core.errors import UnavailableError, describe_error
from ..core.settings import Settings
from .columns import now
from .engine import build_upsert
from .tables import Fault

OUTAGE_PREFIX = "Waiting for a server: "
"""Starts a stored cause (`Fault.cause`, `Job.blocked`) that needs no intervention, so clients keep waiting."""


class Operation(StrEnum):
    """A background operation that can fail. The values are stored in `Fault.operation`."""

    TRAINING = "training"
    PLACEMENT = "placement"
    RETRAINING = "retraining"
    INDEX_BUILD = "index-build"
    INDEX_DROP = "index-drop"
    STUDY_UPDATE = "study-update"
    GAP_SEARCH = "gap-search"
    LEASE_RECOVERY = "lease-recovery"
    MESSAGE_RECOVERY = "message-recovery"
    STATISTICS = "statistics"
    PLACEMENT_CLEANUP = "placement-cleanup"
    CONTENT_CLEANUP = "content-cleanup"
    RESULT_CLEANUP = "result-cleanup"
    ORPHAN_CLEANUP = "orphan-cleanup"


BLOCKING_OPERATIONS = (Operation.TRAINING, Operation.PLACEMENT)
"""Clients wait for these, so `status` reports their faults as `blocked`, not as warnings."""

_DESCRIPTIONS = {
    Operation.TRAINING: "Advancing the training",
    Operation.PLACEMENT: "Placing the collection under a model",
    Operation.RETRAINING: "Starting the automatic retraining",
    Operation.INDEX_BUILD: "Building the HNSW index (searches are exact without it, and slower)",
    Operation.INDEX_DROP: "Dropping an old model's HNSW index",
    Operation.STUDY_UPDATE: "Importing a study's answers and refitting its questions",
    Operation.GAP_SEARCH: "Scheduling missing placements",
    Operation.LEASE_RECOVERY: "Recovering the jobs of a dead worker",
    Operation.MESSAGE_RECOVERY: "Delivering jobs to the workers",
    Operation.STATISTICS: "Refreshing the database's statistics",
    Operation.PLACEMENT_CLEANUP: "Deleting an old model's placements",
    Operation.CONTENT_CLEANUP: "Deleting removed images from the store",
    Operation.RESULT_CLEANUP: "Deleting old trainings' results",
    Operation.ORPHAN_CLEANUP: "Deleting unreferenced results from the store",
}
_DEFAULT_MAX_DELAY_SECONDS = 60
_MAX_DELAY_SECONDS = {
    # A user may be waiting for these, and an attempt is cheap.
    Operation.TRAINING: 4,
    Operation.PLACEMENT: 4,
    Operation.LEASE_RECOVERY: 4,
    Operation.MESSAGE_RECOVERY: 2,
    # An attempt can take hours.
    Operation.INDEX_BUILD: 3600,
}


def format_cause(settings: Settings, error: Exception) -> str:
    """Return the redacted cause to store for `error`. Only a cluster has servers, so only it can have an outage."""
    is_outage = settings.is_cluster and isinstance(error, UnavailableError)
    return (OUTAGE_PREFIX if is_outage else "") + settings.redact(describe_error(error))


def is_blocking(cause: str | None) -> bool:
    """Return True if `cause` persists until somebody intervenes."""
    return cause is not None and not cause.startswith(OUTAGE_PREFIX)


def record_fault(session: Session, collection_id: int, operation: Operation, cause: str) -> None:
    """Count a failure. The delay before the next attempt starts at one second and doubles up to a limit."""
    previous = session.get(Fault, (collection_id, operation))
    failure_count = 1 + (previous.failure_count if previous else 0)
    max_delay = _MAX_DELAY_SECONDS.get(operation, _DEFAULT_MAX_DELAY_SECONDS)
    delay = min(2 ** (failure_count - 1), max_delay)
    values = {"cause": cause, "failure_count": failure_count, "retry_at": now() + float(delay)}
    statement = build_upsert(session, Fault).values(
        collection_id=collection_id, operation=operation, **values
    )
    session.execute(
        statement.on_conflict_do_update(index_elements=[Fault.collection_id, Fault.operation], set_=values)
    )


def clear_faults(session: Session, collection_id: int, *operations: Operation) -> None:
    """Delete the collection's faults of `operations`, which are then retried without delay."""
    session.execute(
        delete(Fault).where(Fault.collection_id == collection_id, Fault.operation.in_(operations))
    )


def get_fault_cause(session: Session, collection_id: int, operation: Operation) -> str | None:
    """Return the cause of the collection's recorded fault in `operation`, or None."""
    fault = session.get(Fault, (collection_id, operation))
    return fault.cause if fault else None


def describe_faults(session: Session, collection_id: int, excluded_cause: str | None) -> list[str]:
    """Return one warning for each of the collection's faults whose cause is not `excluded_cause`."""
    query = select(Fault).where(Fault.collection_id == collection_id).order_by(Fault.operation)
    return [
        f"{_DESCRIPTIONS[Operation(fault.operation)]} failed and will be retried. Cause: {fault.cause}"
        for fault in session.scalars(query)
        if fault.cause != excluded_cause
    ]
