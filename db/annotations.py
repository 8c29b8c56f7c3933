"""Queries for images' groups, which cross-validation holds out together, and for their metadata.

Functions that change metadata expect the collection to be locked.
"""

from collections.abc import Mapping, Sequence

from sqlalchemy import and_, delete, distinct, func, insert, select
from sqlalchemy.orm import Session

from .engine import build_upsert, iter_batches
from .tables import Collection, GroupedName, Image, MetadataRow

METADATA_JOIN_CONDITION = and_(
    MetadataRow.collection_id == Image.collection_id, MetadataRow.name == Image.name
)
"""The join condition between an `Image` and its `MetadataRow`."""


def read_groups(session: Session, collection_id: int) -> dict[str, str]:
    """Return the collection's group labels by image name."""
    query = select(GroupedName.name, GroupedName.label).where(GroupedName.collection_id == collection_id)
    return dict(session.execute(query).all())


def write_groups(session: Session, collection_id: int, labels: Mapping[str, str], replace: bool) -> None:
    """Store `labels`, by image name. An empty label removes the image from its group.

    If `replace` is true, all of the collection's existing groups are deleted first.
    """
    delete_groups = delete(GroupedName).where(GroupedName.collection_id == collection_id)
    if replace:
        session.execute(delete_groups)
    for batch in iter_batches(list(labels)):
        session.execute(delete_groups.where(GroupedName.name.in_(batch)))
    if rows := [{"name": name, "label": label} for name, label in labels.items() if label]:
        session.connection().execute(insert(GroupedName).values(collection_id=collection_id), rows)


def count_groups(session: Session, collection_id: int) -> int:
    """Return the number of distinct group labels in the collection."""
    query = select(func.count(distinct(GroupedName.label)))
    return session.scalar(query.where(GroupedName.collection_id == collection_id)) or 0


def read_metadata_cells(
    session: Session, collection: Collection, names: Sequence[str]
) -> dict[str, list[str]]:
    """Return the metadata cells by image name, for those of `names` that have any."""
    query = select(MetadataRow.name, MetadataRow.cells).where(MetadataRow.collection_id == collection.id)
    return {
        name: cells
        for batch in iter_batches(names if collection.metadata_columns else [])
        for name, cells in session.connection().execute(query.where(MetadataRow.name.in_(batch)))
    }


def delete_metadata(session: Session, collection: Collection) -> None:
    """Delete all of the collection's metadata rows and columns."""
    session.execute(delete(MetadataRow).where(MetadataRow.collection_id == collection.id))
    collection.metadata_columns = {}
    collection.metadata_since = collection.metadata_revision = collection.metadata_revision + 1


def write_metadata(
    session: Session,
    collection: Collection,
    names: Sequence[str],
    cells: Mapping[str, Sequence[str]],
    kinds: Mapping[str, str],
) -> None:
    """Store the metadata of the images `names`, keeping the values of their other columns.

    `cells` and `kinds` are keyed by column name, and each sequence in `cells` is parallel to `names`.
    """
    columns = collection.metadata_columns | dict(kinds)
    collection.metadata_revision += 1
    if not collection.metadata_columns.items() <= columns.items():
        collection.metadata_since = collection.metadata_revision
    imported_columns = [
        (column_index, cells[name]) for column_index, name in enumerate(columns) if name in cells
    ]
    statement = build_upsert(session, MetadataRow)
    statement = statement.on_conflict_do_update(
        index_elements=[MetadataRow.collection_id, MetadataRow.name],
        set_={"cells": statement.excluded.cells, "revision": statement.excluded.revision},
    )
    common_values = {"collection_id": collection.id, "revision": collection.metadata_revision}
    for batch in iter_batches(range(len(names))):
        stored_cells, changed_rows = (
            read_metadata_cells(session, collection, names[batch[0] : batch[-1] + 1]),
            [],
        )
        for row_index in batch:
            old_cells = stored_cells.get(names[row_index], [])
            new_cells = old_cells + [""] * (len(columns) - len(old_cells))
            for column_index, column in imported_columns:
                new_cells[column_index] = column[row_index]
            if new_cells != old_cells:
                changed_rows.append(common_values | {"name": names[row_index], "cells": new_cells})
        if changed_rows:
            # RETURNING makes SQLAlchemy send many rows to Postgres in one statement.
            session.connection().execute(statement.returning(MetadataRow.revision), changed_rows)
    collection.metadata_columns = columns
