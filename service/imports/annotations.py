"""Import of validation groups and metadata columns, which are not judgments. Each request is atomic."""

from collections.abc import Sequence

from ...core import limits
from ...core.errors import ConflictError, LimitError
from ...core.metadata import ImportedMetadata, get_metadata_column_index
from ...core.schemas.imports import ImportedGroups
from ...db.annotations import count_groups, delete_metadata, write_groups, write_metadata
from ...db.models import get_collection, lock_collection_by_name
from ...formats.annotations import read_groups, read_metadata
from ...formats.image_names import NameIndex
from ..context import AppContext, Upload
from .readers import build_name_index, read_names_file, read_table_bytes


def read_group_labels(
    files: Sequence[Upload], names_file: Upload | None, name_index: NameIndex
) -> dict[str, str]:
    """Return each image's group label, keyed by image name. A later file overrides an earlier one."""
    names_content = read_names_file(names_file)
    return {
        name: label
        for file in files
        for name, label in read_groups(file.name, read_table_bytes(file), name_index, names_content).items()
    }


def import_groups(
    context: AppContext,
    collection_name: str,
    files: Sequence[Upload],
    names_file: Upload | None,
    replace: bool,
    image_names: Sequence[str] | None,
) -> ImportedGroups:
    """Import the groups that cross-validation keeps in one fold. With `replace`, delete the existing groups.

    `image_names` lists the images of a run, whose groups then come from `files` only.
    """
    name_index = build_name_index(context, collection_name, image_names)
    labels = read_group_labels(files, names_file, name_index)
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name)
        write_groups(
            session, collection.id, dict.fromkeys(name_index if image_names else [], "") | labels, replace
        )
        return ImportedGroups(rows=len(labels), groups=count_groups(session, collection.id))


def import_metadata(
    context: AppContext,
    collection_name: str,
    files: Sequence[Upload],
    names_file: Upload | None,
    *,
    replace: bool,
    text_columns: Sequence[str],
    skip_missing: bool,
) -> ImportedMetadata:
    """Import metadata columns from `files`. With `replace`, delete the existing columns.

    `text_columns` are read as text. With `skip_missing`, rows that match no image are skipped.
    """
    with context.database.begin_read() as session:
        existing_columns = get_collection(session, collection_name).metadata_columns
    name_index, names_content = build_name_index(context, collection_name, None), read_names_file(names_file)
    kinds, tables = {} if replace else dict(existing_columns), []
    for file in files:
        table = read_metadata(
            file.name,
            read_table_bytes(file),
            name_index,
            names_content,
            known_kinds=kinds,
            text_headings=text_columns,
            skip_missing=skip_missing,
        )
        tables.append(table)
        kinds |= table.kinds
        if len(kinds) > limits.MAX_METADATA_COLUMNS:
            raise LimitError(
                f"{file.name}: a collection takes at most {limits.MAX_METADATA_COLUMNS} columns."
            )
    for heading in text_columns:
        get_metadata_column_index(
            {name: kind for table in tables for name, kind in table.kinds.items()}, heading
        )
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name)
        if replace:
            delete_metadata(session, collection)
        elif collection.metadata_columns != existing_columns:
            raise ConflictError(
                "another import changed the columns concurrently. Nothing was changed: try again."
            )
        for table in tables:
            write_metadata(session, collection, table.names, table.cells, table.kinds)
    return ImportedMetadata(
        rows=sum(len(table.names) for table in tables),
        skipped=sum(table.skipped for table in tables),
        columns=collection.metadata_columns,
        warnings=[warning for table in tables for warning in table.warnings],
    )
