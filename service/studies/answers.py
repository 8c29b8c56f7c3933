"""Conversion of a study's answered screens to a table of answers, and its import into the collection."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from ...core.schemas.imports import AnswerOptions
from ...core.schemas.studies import CHOSEN_COUNT_BY_LAYOUT, SHOWN_COUNT_BY_LAYOUT, StudyRequest
from ...db.judgments import (
    count_answers_by_respondent,
    delete_import,
    format_study_file_name,
    list_all_imports,
    list_current_imports,
    list_unreplaced_imports,
)
from ...db.models import lock_collection
from ...db.tables import Import, Screen, ScreenPurpose, Study
from ...formats import image_names
from ...formats.judgments import answers, types
from ...formats.tables.cells import escape_formula
from ..context import AppContext
from ..imports import deduplication


@dataclass(frozen=True)
class StudyState:
    """A study, its answers and its answer count per respondent, as read in one transaction."""

    study: Study
    answers: types.Answers
    counts: dict[str, int]

    def is_still_valid(self, session: Session) -> bool:
        """Return True if no respondent was erased after this state was read. The caller holds the collection's lock."""
        counts = count_answers_by_respondent(session, self.study)
        return all(counts.get(respondent, 0) >= count for respondent, count in self.counts.items())


def write_answers_csv(session: Session, study: Study, respondents: Sequence[str] | None = None) -> bytes:
    """Return the answers of `respondents`, or of all if it is None, as CSV that `kinspace import answers` reads."""
    layout = StudyRequest(**study.settings).layout
    names, has_probe = list(map(escape_formula, study.images)), layout != "2-of-3"
    options = [f"option{number + 1}" for number in range(SHOWN_COUNT_BY_LAYOUT[layout] - has_probe)]
    answer_columns = (
        ["anchor", *options, *(f"chosen{number + 1}" for number in range(CHOSEN_COUNT_BY_LAYOUT[layout]))]
        if has_probe
        else [*options, "odd"]
    )
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["respondent", "answer_id", *answer_columns, "catch", "adaptive", "milliseconds"])
    query = select(Screen.__table__).where(Screen.study_id == study.id, Screen.milliseconds.is_not(None))
    if respondents is not None:
        query = query.where(Screen.respondent.in_(respondents))
    for screen in session.execute(query.order_by(Screen.respondent, Screen.number)):
        shown_names = [names[image_index] for image_index in screen.shown]
        chosen_names = [shown_names[has_probe + index] for index in screen.chosen]
        passed = shown_names[0] in chosen_names if has_probe else len(set(chosen_names)) == 1
        if not has_probe:
            chosen_names = [shown_names[3 - sum(screen.chosen)] if chosen_names else ""]
        catch = ("passed" if passed else "failed") if screen.purpose == ScreenPurpose.CATCH else ""
        answer_id, is_adaptive = (
            f"study{study.id}-{screen.number + 1}",
            screen.purpose == ScreenPurpose.ADAPTIVE,
        )
        writer.writerow(
            [
                escape_formula(screen.respondent),
                answer_id,
                *shown_names,
                *chosen_names,
                catch,
                is_adaptive,
                round(screen.milliseconds),
            ]
        )
    return text.getvalue().encode()


def parse_study_answers(study: Study, data: bytes) -> types.Answers:
    """Parse `data` from `write_answers_csv`, so that the answers have the same keys as an import of the export."""
    return answers.read_answers(
        format_study_file_name(study), data, image_names.NameIndex(study.images), AnswerOptions(choice="item")
    )


def accepts_answers(session: Session, collection_id: int) -> bool:
    """Return True if the collection has no current import of a kind other than answers."""
    return all(import_row.kind == "answers" for import_row in list_current_imports(session, collection_id))


def import_studies(context: AppContext, collection_id: int) -> None:
    """Import the answers of each of the collection's studies that has unimported ones."""
    with context.database.begin_read() as session:
        query = select(Study.id).where(Study.collection_id == collection_id, Study.answers > Study.imported)
        study_ids = session.scalars(query).all()
    for study_id in study_ids:
        if state := read_study_state(context, study_id):
            import_study_answers(context, state)


def read_study_state(context: AppContext, study_id: int) -> StudyState | None:
    """Return the current state of study `study_id`, or None if it has no answers."""
    with context.database.begin_read() as session:
        study = session.get_one(Study, study_id)
        data, counts = write_answers_csv(session, study), count_answers_by_respondent(session, study)
    return StudyState(study, parse_study_answers(study, data), counts) if study.answers else None


def import_study_answers(context: AppContext, state: StudyState) -> None:
    """Import the answers in `state`, except those that `--replace` or `--supersede` has replaced."""
    import numpy as np

    with context.database.begin_write() as session:
        collection = lock_collection(session, state.study.collection_id)
        study = session.get_one(Study, state.study.id)
        has_new_answers = study.imported < state.study.answers
        if not (
            has_new_answers and accepts_answers(session, collection.id) and state.is_still_valid(session)
        ):
            return
        study.imported, answers = state.study.answers, state.answers
        for existing in list_all_imports(session, collection.id):
            if existing.replaced and (existing.kind, existing.file) == (
                "answers",
                format_study_file_name(study),
            ):
                answers = answers.select_rows(
                    ~np.isin(answers.keys, deduplication.read_stored_judgments(session, existing).rows.keys)
                ).drop_unused_names()
        if not len(answers):
            return
        import_row = Import(kind="answers", file=format_study_file_name(study), dimensions=[])
        import_row, _ = deduplication.add_new_judgments(session, collection, import_row, answers)
        # A study imports every few seconds, so its earlier versions are not kept for an undo.
        for existing in list_unreplaced_imports(session, collection.id):
            if existing.file == format_study_file_name(study) and existing.replaced_by is not None:
                delete_import(session, existing, import_row.id)
