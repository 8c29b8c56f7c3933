"""Listing of respondents, and erasure of one respondent from imports, studies and training snapshots."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from ...core.arrays import Vector
from ...core.errors import KinspaceError, NotFoundError
from ...core.schemas.imports import Erased, RespondentInfo
from ...core.schemas.models import TrainingState
from ...core.serialization import read_model_json, serialize_model
from ...db import judgments
from ...db.jobs import end_training, find_unreferenced_keys
from ...db.judgments import count_answers_by_respondent, list_study_rows
from ...db.models import get_collection, lock_collection_by_name
from ...db.tables import Import, Job, ModelKind, Screen, Study, Training
from ...formats.judgments.columns import normalize_identifier
from ...formats.judgments.ratings import Ratings
from ...formats.judgments.types import Answers, screen_respondents
from ...formats.tables.cells import escape_formula, unescape_formula
from ...models.snapshot import StoredJudgments
from ...storage.object_store import get_result_key
from ..context import AppContext
from ..garbage_collection import delete_unreferenced_results, free_unreferenced_results, list_result_keys
from ..studies.answers import parse_study_answers, write_answers_csv
from .deduplication import read_stored_judgments
from .judgments import reconcile_imports


def list_respondents(context: AppContext, collection_name: str) -> list[RespondentInfo]:
    """Return every respondent whose id is stored, even if only in a study or a replaced import."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        studies = list_study_rows(session, collection.id)
        study_answers = [
            parse_study_answers(study, write_answers_csv(session, study))
            for study in studies
            if study.answers
        ]
        imported_rows = (
            read_stored_judgments(session, import_row).rows
            for import_row in _list_relation_imports(session, collection.id)
        )
        imported_counts = _count_judgments(part for parts in (study_answers, imported_rows) for part in parts)
        study_counts = Counter[str]()
        for study in studies:
            for respondent, count in count_answers_by_respondent(session, study).items():
                study_counts[_normalize_respondent_id(respondent)] += count
        current = [
            import_row
            for import_row in judgments.list_current_imports(session, collection.id)
            if import_row.kind == "answers"
        ]
        stored_imports = [read_stored_judgments(session, import_row) for import_row in current]
    parts = [
        stored.answers.replace_counts(stored.contributed_counts)
        for stored in stored_imports
        if stored.answers is not None
    ]
    excluded = (
        set(map(unescape_formula, screen_respondents(Answers.concatenate(parts))[1])) if parts else set()
    )
    return [
        RespondentInfo(
            id=respondent_id,
            answers=max(imported_counts.get(respondent_id, 0), study_counts[respondent_id]),
            excluded=respondent_id in excluded,
        )
        for respondent_id in sorted({*imported_counts, *study_counts})
    ]


def erase_respondent(context: AppContext, collection_name: str, respondent: str) -> Erased:
    """Atomically erase `respondent` from the collection's imports, studies and trainings. Models are unchanged."""
    respondent_id = unicodedata.normalize("NFC", respondent)
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name)
        import_rows = _list_relation_imports(session, collection.id)
        counts_by_study = {
            study: {
                name: count
                for name, count in count_answers_by_respondent(session, study).items()
                if _normalize_respondent_id(name) == respondent_id
            }
            for study in list_study_rows(session, collection.id, lock=True)
        }
        counts_by_study = {
            study: answer_counts for study, answer_counts in counts_by_study.items() if answer_counts
        }
        respondent_rows: list[Answers | Ratings] = list(_iter_study_answers(session, counts_by_study))
        is_known = bool(counts_by_study)
        for import_row in import_rows:
            rows = read_stored_judgments(session, import_row).rows
            labels = [name for name in rows.respondents if unescape_formula(name) == respondent_id]
            respondent_rows.append(rows.select_rows(rows.match_respondents([respondent_id, *labels])))
            is_known |= bool(labels) or len(respondent_rows[-1]) > 0
        if not is_known:
            raise NotFoundError(
                f'the collection "{collection.name}" has no respondent with that id. `kinspace respondents` lists them.'
            )
        keys = np.concatenate([np.empty(0, np.uint64), *(part.keys for part in respondent_rows)])
        changed_imports = [
            import_row
            for import_row in import_rows
            if _erase_from_import(session, import_row, keys, respondent_id)
        ]
        reconcile_imports(
            session, collection, changed=any(not import_row.replaced for import_row in changed_imports)
        )
        for study, answer_counts in counts_by_study.items():
            _erase_from_study(session, study, answer_counts)
        cancelled_ids, result_keys = erase_training_snapshots(context, session, collection.id)
    warnings = [free_erased_results(context, result_keys), context.database.purge_deleted_rows()]
    return Erased(
        answers=sum(_count_judgments(respondent_rows, anonymous=True).values()),
        imports=[import_row.id for import_row in changed_imports],
        studies=[study.id for study in counts_by_study],
        cancelled=cancelled_ids,
        anchors=collection.anchors,
        warnings=list(filter(None, warnings)),
    )


def erase_training_snapshots(
    context: AppContext, session: Session, collection_id: int
) -> tuple[list[int], list[str]]:
    """Delete the collection's snapshots of answers or ratings, and the job rows of the results computed from them.

    Return the ids of the cancelled trainings, and the result keys to pass to `free_erased_results`. A snapshot does not
    record respondents, so all of this collection's are deleted; other collections' are kept. The caller holds the
    collection's lock.
    """
    query = select(Training).where(
        Training.collection_id == collection_id, Training.kind == ModelKind.SPACE, Training.snapshot != ""
    )
    trainings = session.scalars(query.order_by(Training.id)).all()
    snapshot_keys = {
        key for key in {training.snapshot for training in trainings} if _has_relations(context, key)
    }
    cancelled_ids, result_keys = [], []
    for training in trainings:
        if training.snapshot not in snapshot_keys:
            continue
        if training.state in (TrainingState.EXTRACTING, TrainingState.FITTING):
            end_training(session, training, TrainingState.CANCELLED, "a respondent was erased meanwhile.")
            cancelled_ids.append(training.id)
        delete_jobs = delete(Job).where(Job.training_id == training.id, Job.key.is_not(None))
        result_keys += filter(None, session.scalars(delete_jobs.returning(Job.key)))
        training.snapshot = ""
    # Delete before the commit, so that an unavailable store aborts the erasure. The listing also finds
    # unreferenced snapshots. It runs last, because deleting a job's row waits for the job's result write.
    unreferenced_keys = find_unreferenced_keys(
        session, sorted(set(list_result_keys(context)) - set(result_keys))
    )
    delete_unreferenced_results(context, session, unreferenced_keys)
    return cancelled_ids, result_keys


def free_erased_results(context: AppContext, keys: list[str]) -> str | None:
    """Delete the result objects in `keys`, and return a warning if that fails.

    Call this after the commit, because no row may reference a deleted result.
    """
    try:
        free_unreferenced_results(context, keys)
    except KinspaceError as error:
        return (
            f"Some results of trainings, which hold no id, stay until the scheduler can delete them: {error}"
        )
    return None


def _has_relations(context: AppContext, snapshot_key: str) -> bool:
    """Return True if the snapshot holds answers or ratings, or is missing."""
    with suppress(NotFoundError):
        return (
            read_model_json(context.store.get(get_result_key(snapshot_key)))["judgments"]["kind"] != "coords"
        )
    return True


def _list_relation_imports(session: Session, collection_id: int) -> list[Import]:
    """Return all of the collection's imports of answers or ratings, including replaced ones."""
    return [
        import_row
        for import_row in judgments.list_all_imports(session, collection_id)
        if import_row.kind != "coords"
    ]


def _normalize_respondent_id(respondent: str) -> str:
    """Return a study respondent's id as it appears in the import of the study's answers."""
    return unescape_formula(normalize_identifier(escape_formula(respondent))) or respondent


def _count_judgments(parts: Iterable[Answers | Ratings], anonymous: bool = False) -> dict[str, int]:
    """Return the judgment count per respondent, or under one key if `anonymous`. Rows in several `parts` count once."""
    counts = []
    for part in parts:
        respondent_ids = [*map(unescape_formula, part.respondents), None]
        row_respondents = (
            np.full(len(part), "") if anonymous else np.array(respondent_ids, object)[part.respondent_indices]
        )
        counts.append(pd.Series(part.counts).groupby([row_respondents, part.keys]).sum())
    if not (counts := [series for series in counts if len(series)]):
        return {}
    distinct_counts = pd.Series(pd.concat(counts).groupby(level=[0, 1]).max())
    sums = pd.Series(distinct_counts.groupby(level=0).sum())
    return dict(zip(map(str, sums.index), map(round, sums.tolist()), strict=True))


def _iter_study_answers(session: Session, counts_by_study: dict[Study, dict[str, int]]) -> Iterator[Answers]:
    """Yield the answers of the respondents in `counts_by_study`, study by study.

    Their keys identify the rows in the study's import, even if an id such as "null" was parsed as a blank.
    """
    for study, answer_counts in counts_by_study.items():
        if any(answer_counts.values()):
            yield parse_study_answers(study, write_answers_csv(session, study, list(answer_counts)))


def _erase_from_import(session: Session, import_row: Import, keys: Vector, respondent_id: str) -> bool:
    """Delete the rows with `keys` and the id `respondent_id` from `import_row`. Return True if it had either."""
    stored = read_stored_judgments(session, import_row)
    kept_mask = ~np.isin(stored.rows.keys, keys)
    if kept_mask.all() and respondent_id not in map(unescape_formula, stored.rows.respondents):
        return False
    if kept_mask.any():
        rows = stored.rows.select_rows(kept_mask).drop_unused_names()
        judgments.write_serialized_rows(
            session,
            import_row,
            serialize_model(StoredJudgments.from_rows(rows, stored.contributed_counts[kept_mask])),
        )
        judgments.write_positions(session, import_row, dict.fromkeys(rows.names))
    else:
        # An erasure must not restore imports, so the next import inherits the ones that this one replaced.
        all_import_rows = judgments.list_all_imports(session, import_row.collection_id)
        judgments.delete_import(
            session,
            import_row,
            next((other.id for other in all_import_rows if other.id > import_row.id), None),
        )
    return True


def _erase_from_study(session: Session, study: Study, answer_counts: dict[str, int]) -> None:
    """Delete the screens of the respondents in `answer_counts`, update the counters and discard the posterior."""
    session.execute(delete(Screen).where(Screen.study_id == study.id, Screen.respondent.in_(answer_counts)))
    has_unimported_answers = study.answers > study.imported
    study.respondents -= len(answer_counts)
    study.answers -= sum(answer_counts.values())
    study.imported = 0 if has_unimported_answers else study.answers
    study.fitted, study.serialized_posterior, study.accuracy = 0, None, None
