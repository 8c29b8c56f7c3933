"""Queries for imported judgments and for studies.

An import stops being current in one of two ways, and `replaced_by` names its successor in both. `--replace` marks it as
`replaced`. One that another import contains is not `replaced`, because containment is recomputed after an undo.
"""

from collections.abc import Mapping, Sequence

from sqlalchemy import delete, distinct, func, insert, select, update
from sqlalchemy.orm import Session

from .columns import now
from .engine import iter_batches
from .images import delete_departed_anchors
from .pictures import delete_unused_fingerprints, find_pictures, read_judged_pictures
from .tables import Collection, DepartedAnchor, Import, JudgedName, Screen, Study


def list_all_imports(session: Session, collection_id: int) -> Sequence[Import]:
    """Return all of the collection's imports, oldest first."""
    query = select(Import).where(Import.collection_id == collection_id)
    return session.scalars(query.order_by(Import.id)).all()


def list_unreplaced_imports(session: Session, collection_id: int) -> list[Import]:
    """Return the current imports and those that they contain, oldest first."""
    return [import_row for import_row in list_all_imports(session, collection_id) if not import_row.replaced]


def list_current_imports(session: Session, collection_id: int) -> Sequence[Import]:
    """Return the imports that training uses, oldest first."""
    return [
        import_row
        for import_row in list_unreplaced_imports(session, collection_id)
        if import_row.replaced_by is None
    ]


def list_imports_by_id(session: Session, collection_id: int, import_ids: Sequence[int]) -> Sequence[Import]:
    """Return the collection's imports that have one of `import_ids`, oldest first."""
    query = select(Import).where(Import.collection_id == collection_id, Import.id.in_(import_ids))
    return session.scalars(query.order_by(Import.id)).all()


def read_serialized_rows(session: Session, import_row: Import) -> bytes:
    """Return the import's serialized rows. Unlike with `import_row.rows`, the session does not keep them in memory."""
    return session.scalar(select(Import.rows).where(Import.id == import_row.id)) or b""


def write_serialized_rows(session: Session, import_row: Import, serialized_rows: bytes) -> None:
    """Replace the import's serialized rows."""
    session.connection().execute(
        update(Import).where(Import.id == import_row.id).values(rows=serialized_rows)
    )


def insert_import(
    session: Session, collection: Collection, import_row: Import, positions: Mapping[str, bytes | None]
) -> Import:
    """Insert and return `import_row`. `positions` has a key for every name that it judges."""
    import_row.collection_id = collection.id
    session.add(import_row)
    session.flush()
    write_positions(session, import_row, positions)
    update_anchor_count(session, collection)
    record_judgment_change(session, collection)
    return import_row


def write_positions(session: Session, import_row: Import, positions: Mapping[str, bytes | None]) -> None:
    """Replace the import's names and positions. A name that it already had keeps its judged picture."""
    digests = read_judged_pictures(session, import_row) or find_pictures(
        session, import_row.collection_id, list(positions)
    )
    rows = [
        {"import_id": import_row.id, "name": name, "position": position, "digest": digests[name]}
        for name, position in positions.items()
    ]
    session.connection().execute(delete(JudgedName).where(JudgedName.import_id == import_row.id))
    session.connection().execute(insert(JudgedName), rows)


def delete_import(session: Session, import_row: Import, successor_id: int | None) -> None:
    """Delete `import_row`. The imports that it replaced or contained now refer to `successor_id`."""
    session.execute(
        update(Import).where(Import.replaced_by == import_row.id).values(replaced_by=successor_id)
    )
    session.delete(import_row)
    session.flush()


def update_anchor_count(session: Session, collection: Collection) -> None:
    """Set `collection.anchors` to the number of distinct names in the imports that are not replaced."""
    query = select(func.count(distinct(JudgedName.name))).join(Import)
    collection.anchors = (
        session.scalar(query.where(Import.collection_id == collection.id, ~Import.replaced)) or 0
    )


def count_images_by_import(session: Session, collection_id: int) -> dict[int, int]:
    """Return the number of judged names by import id."""
    query = select(Import.id, func.count()).join(JudgedName).where(Import.collection_id == collection_id)
    return dict(session.execute(query.group_by(Import.id)).all())


def delete_unjudged_anchors(session: Session, collection_id: int) -> None:
    """Delete the departed anchors and fingerprints that no import references, whether current or replaced."""
    judged_names = select(JudgedName.name).join(Import).where(Import.collection_id == collection_id)
    departed_names = select(DepartedAnchor.name).where(DepartedAnchor.collection_id == collection_id)
    delete_departed_anchors(
        session, collection_id, session.scalars(departed_names.except_(judged_names)).all()
    )
    delete_unused_fingerprints(session)


def read_imported_positions(session: Session, imports: Sequence[Import]) -> dict[str, bytes]:
    """Return the encoded positions in `imports` by name. A later import's position overrides an earlier one's."""
    query = select(JudgedName.name, JudgedName.position).order_by(JudgedName.import_id)
    rows = session.execute(query.where(JudgedName.import_id.in_([import_row.id for import_row in imports])))
    return {name: position for name, position in rows if position}


def find_judged_names(session: Session, collection_id: int, names: Sequence[str]) -> set[str]:
    """Return those of `names` that are judged in an import that is not replaced."""
    query = (
        select(JudgedName.name).join(Import).where(Import.collection_id == collection_id, ~Import.replaced)
    )
    return {
        name
        for batch in iter_batches(names)
        for name in session.scalars(query.where(JudgedName.name.in_(batch)))
    }


def record_judgment_change(session: Session, collection: Collection) -> None:
    """Record the time of the first change to the judgments since the latest training began.

    Later changes keep that time, so that continual changes cannot postpone a retraining indefinitely.
    """
    collection.judgments_changed_at = collection.judgments_changed_at or session.scalar(select(now()))


def list_study_rows(session: Session, collection_id: int, lock: bool = False) -> Sequence[Study]:
    """Return the collection's studies, oldest first.

    With `lock`, their rows are locked, which blocks their respondents. Lock the collection first.
    """
    query = select(Study).where(Study.collection_id == collection_id).order_by(Study.id)
    return session.scalars(query.with_for_update(key_share=True) if lock else query).all()


def format_study_file_name(study: Study) -> str:
    """Return the `Import.file` value of the import that contains the answers of `study`."""
    return f"study {study.id}"


def count_answers_by_respondent(session: Session, study: Study) -> dict[str, int]:
    """Return the number of answers to `study` by respondent, including respondents who have answered nothing."""
    query = select(Screen.respondent, func.count(Screen.milliseconds)).where(Screen.study_id == study.id)
    return dict(session.execute(query.group_by(Screen.respondent)).all())
