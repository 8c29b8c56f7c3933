"""Import, listing and undo of judgment tables. Each request is atomic."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from ...core.errors import ConflictError, InputError, NotFoundError
from ...core.schemas.imports import Imported, ImportInfo, Undone
from ...db import judgments
from ...db.columns import decode_vectors, encode_vectors, now
from ...db.judgments import (
    format_study_file_name,
    insert_import,
    list_current_imports,
    list_imports_by_id,
    list_study_rows,
    list_unreplaced_imports,
    record_judgment_change,
    update_anchor_count,
)
from ...db.models import get_collection, lock_collection_by_name
from ...db.tables import Collection, Import
from ...formats.coordinates import Coordinates
from ...formats.image_names import NameIndex
from ...formats.judgments.deduplication import FileContent, FileDiff
from ...formats.judgments.ratings import Ratings
from ...formats.judgments.types import Answers
from ...models.snapshot import CoordinateJudgments, build_training_judgments
from ..context import AppContext
from ..snapshots import read_usable_judgments
from ..studies.answers import import_studies
from .deduplication import (
    ImportMode,
    ImportPlan,
    add_new_judgments,
    mark_superseded_imports,
    plan_import,
    read_import_content,
    read_stored_judgments,
    replay_imports,
)
from .readers import JudgmentTables, build_name_index


def validate_judgment_tables(tables: JudgmentTables, image_names: Sequence[str]) -> None:
    """Raise InputError unless `tables` alone suffice to train on the images in `image_names`. Nothing is written."""
    parsed_files = tables.read(NameIndex(image_names))
    for file, parsed in zip(tables.files, parsed_files, strict=True):
        if isinstance(parsed, Coordinates):
            coordinates = CoordinateJudgments(dimensions=parsed.dimensions, values=parsed.values)
            coordinates.check_trainable(f"{file.name}, line {parsed.lines[-1]}")
    if relations := [parsed for parsed in parsed_files if not isinstance(parsed, Coordinates)]:
        build_training_judgments(relations).judgments.check_trainable(tables.files[-1].name)


def import_judgment_tables(
    context: AppContext,
    collection_name: str,
    tables: JudgmentTables,
    replace: bool,
    image_names: Sequence[str] | None = None,
    *,
    append: bool = False,
    supersede: bool = False,
) -> Imported:
    """Import the judgments in `tables`, matching their rows to the collection's images.

    `image_names` lists the images of a run. Rows then match only those images, and earlier judgments that the tables
    are incompatible with, or that they correct, are replaced instead of causing an error.
    """
    if replace + append + supersede > 1:
        raise InputError("give only one of --append, --supersede and --replace.")
    mode = "append" if append else "supersede" if supersede else "refuse" if image_names is None else "run"
    parsed_files = tables.read(build_name_index(context, collection_name, image_names))
    if replace or image_names is not None:
        with context.database.begin_read() as session:
            collection_id = get_collection(session, collection_name).id
        # A study's pending answers count as earlier judgments, so import them first.
        import_studies(context, collection_id)
    dimensions = parsed_files[0].dimensions if isinstance(parsed_files[0], Coordinates) else []
    warnings, import_ids, row_count, added_count = [], [], 0, 0.0
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name)
        existing_imports = list_current_imports(session, collection.id)
        if existing_imports and not replace:
            is_same_kind = (existing_imports[0].kind, existing_imports[0].measure) == (
                tables.kind,
                tables.options.measure,
            )
            if image_names is not None and not (
                is_same_kind and existing_imports[0].dimensions == dimensions
            ):
                replace = True
                warnings.append(
                    f"The judgments from {existing_imports[-1].file} describe another space, and are set aside."
                )
            elif not is_same_kind:
                raise InputError(
                    f"{tables.files[0].name}: the collection has judgments of another kind or measure "
                    f"({existing_imports[0].kind}, from {existing_imports[-1].file}). "
                    "Drop those with --replace, or use another collection."
                )
            else:
                dimensions = existing_imports[0].dimensions
        replaced_imports = list_unreplaced_imports(session, collection.id) if replace else []
        for import_row in replaced_imports:
            import_row.replaced = True
        # An undo identifies the files of one request by their shared timestamp.
        created = session.scalar(select(now()))
        importer = _FileImporter(session, collection, mode, standalone=image_names is not None)

        for file, parsed in zip(tables.files, parsed_files, strict=True):
            import_row = Import(
                kind=tables.kind,
                file=file.name,
                dimensions=dimensions,
                measure=tables.options.measure,
                created=created,
            )
            if isinstance(parsed, Coordinates):
                warnings += parsed.list_warnings(file.name)
                parsed = _reorder_dimensions(file.name, parsed, dimensions)
            import_row, new_count = importer.add(import_row, parsed)
            row_count += len(parsed.names) if isinstance(parsed, Coordinates) else round(parsed.counts.sum())
            added_count += new_count
            import_ids.append(import_row.id)
        for import_row in replaced_imports:
            import_row.replaced_by = import_ids[0]
        # A later file of the request may have superseded an earlier one.
        request_imports = [
            import_row
            for import_row in list_imports_by_id(session, collection.id, import_ids)
            if import_row.replaced_by is None
        ]
        screened_imports = (
            list_current_imports(session, collection.id) if image_names is None else request_imports
        )
        excluded = (
            read_usable_judgments(screened_imports, image_names is not None).excluded
            if tables.kind == "answers"
            else []
        )
    return Imported(
        imports=[import_row.id for import_row in request_imports],
        kind=tables.kind,
        rows=row_count,
        added=added_count,
        dimensions=dimensions,
        anchors=collection.anchors,
        excluded=excluded,
        superseded=importer.superseded_ids,
        warnings=warnings + importer.warnings,
    )


class _FileImporter:
    """Adds the files of one request to a locked collection, setting aside the imports that they correct."""

    def __init__(self, session: Session, collection: Collection, mode: ImportMode, standalone: bool) -> None:
        self._session, self._collection, self._standalone = session, collection, standalone
        self._mode: ImportMode = mode
        self._read_content = cache(partial(read_import_content, session))
        self.superseded_ids: list[int] = []
        self.warnings: list[str] = []

    def add(self, import_row: Import, rows: Coordinates | Answers | Ratings) -> tuple[Import, float]:
        """Return the import that holds `rows`, and the number of rows by which the collection grew."""
        session, collection = self._session, self._collection
        positions = {}
        if isinstance(rows, Coordinates):
            positions = dict(zip(rows.names, encode_vectors(rows.values), strict=True))
        plan = ImportPlan(independent=self._mode == "append")
        if current := {
            other: self._read_content(other) for other in list_current_imports(session, collection.id)
        }:
            content = (
                FileContent.from_positions(import_row.file, positions)
                if isinstance(rows, Coordinates)
                else FileContent.from_rows(import_row.file, rows)
            )
            plan = plan_import(session, current, content, self._mode)
        replaced_imports = mark_superseded_imports(session, collection.id, plan.superseded)
        import_row.independent = plan.independent
        if isinstance(rows, Coordinates):
            import_row, added_count = (
                insert_import(session, collection, import_row, positions),
                len(positions),
            )
        else:
            import_row, added_count = add_new_judgments(
                session, collection, import_row, rows, standalone=self._standalone
            )
        if replaced_imports:
            import_row.supersedes = True
            for other in replaced_imports:
                other.replaced_by = import_row.id
            update_anchor_count(session, collection)
            record_judgment_change(session, collection)
        self.superseded_ids += [other.id for other in plan.superseded]
        self.warnings += plan.warnings
        return import_row, added_count


def _reorder_dimensions(file_name: str, coordinates: Coordinates, dimensions: list[str]) -> Coordinates:
    """Return `coordinates` in the order of `dimensions`. Raise InputError if it has other dimensions."""
    ordered = coordinates.reorder_dimensions(dimensions)
    if ordered is None:
        raise InputError(
            f"{file_name}: its dimensions ({', '.join(coordinates.dimensions)}) are not those of the earlier "
            f"coordinates ({', '.join(dimensions)}). Drop those with --replace, or use another collection."
        )
    return ordered


def list_imports(context: AppContext, collection_name: str) -> list[ImportInfo]:
    """Return all of the collection's imports, including replaced ones."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        image_counts = judgments.count_images_by_import(session, collection.id)
        return [
            _describe_import(session, import_row, image_counts[import_row.id])
            for import_row in judgments.list_all_imports(session, collection.id)
        ]


def undo_import(context: AppContext, collection_name: str, import_id: int) -> Undone:
    """Delete import `import_id`, and restore the judgments to their state without it. Models are unchanged."""
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name)
        others = {
            import_row.id: import_row for import_row in judgments.list_all_imports(session, collection.id)
        }
        if (import_row := others.pop(import_id, None)) is None:
            raise NotFoundError(f'the collection "{collection.name}" has no import {import_id}.')
        _prevent_study_reimport(session, import_row)
        undone = _describe_import(
            session, import_row, judgments.count_images_by_import(session, collection.id)[import_row.id]
        )
        previous_ids = {other.id for other in judgments.list_current_imports(session, collection.id)}
        _keep_successor_independent(session, import_row, others)
        successor_id = _find_successor(import_row, others)
        if successor_id is None and (not import_row.replaced or import_row.replaced_by is not None):
            for other in others.values():
                other.replaced &= other.replaced_by != import_row.id
        judgments.delete_import(session, import_row, successor_id)
        changed = not import_row.replaced or successor_id is None
        reconcile_imports(session, collection, changed)
        restored_ids = [
            other.id
            for other in judgments.list_current_imports(session, collection.id)
            if other.id not in previous_ids
        ]
    return Undone(undone=undone, restored=restored_ids, anchors=collection.anchors)


def _find_successor(import_row: Import, others: dict[int, Import]) -> int | None:
    """Return the id of the import that inherits the imports which `import_row` replaced, or None to restore them."""
    if import_row.supersedes:
        # A correction remains in effect while an extended version of its file exists.
        if successor := _find_extended_version(import_row, others):
            successor.supersedes = True
            return successor.id
        return import_row.replaced_by
    # `--replace` applies to a request, whose files share a timestamp, and lasts while one of them exists.
    if sibling := next((other for other in others.values() if other.created == import_row.created), None):
        return sibling.id
    while import_row.replaced and import_row.replaced_by in others:
        import_row = others[import_row.replaced_by]
        if not import_row.supersedes:
            return import_row.id
    return None


def _find_extended_version(import_row: Import, others: dict[int, Import]) -> Import | None:
    """Return the import that contains `import_row`, or the next version of its file that was replaced with it."""
    if not import_row.replaced:
        return None if import_row.replaced_by is None else others.get(import_row.replaced_by)
    later_versions = (
        other
        for other in others.values()
        if other.id > import_row.id
        and other.replaced
        and (other.replaced_by, other.file) == (import_row.replaced_by, import_row.file)
    )
    return next(later_versions, None)


def _keep_successor_independent(session: Session, import_row: Import, others: dict[int, Import]) -> None:
    """Mark the extended version of `import_row` as independent of the batches that `import_row` was appended to."""
    if import_row.kind == "coords" or not any(row.independent for row in (import_row, *others.values())):
        return
    content = read_import_content(session, import_row)
    for other in (other for other in others.values() if other.kind == import_row.kind):
        diff = FileDiff(content, read_import_content(session, other))
        if other.id < import_row.id and FileDiff(diff.new, content).is_contained:
            return
        if other.id > import_row.id and diff.is_contained:
            stored = read_stored_judgments(session, other)
            other.independent |= np.array_equal(stored.contributed_counts, stored.rows.counts)
            return


def reconcile_imports(session: Session, collection: Collection, changed: bool) -> None:
    """Recompute the state that is derived from the imports, after imports were deleted or lost rows.

    `changed` is True if one of the affected imports was not a replaced one.
    """
    judgments.delete_unjudged_anchors(session, collection.id)
    if not changed:
        return
    remaining_imports = judgments.list_unreplaced_imports(session, collection.id)
    for import_row in remaining_imports[1:]:
        _align_import(session, import_row, remaining_imports[0])
    if remaining_imports and remaining_imports[0].kind != "coords":
        replay_imports(session, remaining_imports)
    judgments.update_anchor_count(session, collection)
    judgments.record_judgment_change(session, collection)


def _align_import(session: Session, import_row: Import, first_import: Import) -> None:
    """Reorder the dimensions of `import_row` like those of `first_import`. Raise ConflictError if the spaces differ."""
    if _get_space_key(import_row) != _get_space_key(first_import):
        raise ConflictError(
            f"that would bring back import {first_import.id} ({first_import.file}), which describes another space than "
            f"import {import_row.id} ({import_row.file}). Undo one of those first."
        )
    if import_row.dimensions != first_import.dimensions:
        order = [import_row.dimensions.index(name) for name in first_import.dimensions]
        positions = judgments.read_imported_positions(session, [import_row])
        reordered = decode_vectors(list(positions.values()))[:, order]
        reordered_positions = dict(zip(positions, encode_vectors(reordered), strict=True))
        judgments.write_positions(session, import_row, reordered_positions)
        import_row.dimensions = first_import.dimensions


def _get_space_key(import_row: Import) -> Sequence[str]:
    """Return a key that is equal for imports with the same kind, measure and set of dimensions."""
    return import_row.kind, import_row.measure, *sorted(import_row.dimensions)


def _prevent_study_reimport(session: Session, import_row: Import) -> None:
    """Mark the answers of the study behind `import_row` as imported. Raise ConflictError if the study is open."""
    for study in list_study_rows(session, import_row.collection_id):
        if (import_row.kind, import_row.file) == ("answers", format_study_file_name(study)):
            if not study.revoked:
                raise ConflictError(
                    f"import {import_row.id} holds the answers of study {study.id}, which is open and would import "
                    f"them again. Close it first, with `kinspace studies --revoke {study.id}`."
                )
            study.imported = study.answers


def _describe_import(session: Session, import_row: Import, image_count: int) -> ImportInfo:
    row_count = (
        image_count
        if import_row.kind == "coords"
        else round(read_stored_judgments(session, import_row).rows.counts.sum())
    )
    state = (
        "replaced" if import_row.replaced else "current" if import_row.replaced_by is None else "contained"
    )
    fields = {
        "id": import_row.id,
        "time": round(import_row.created),
        "kind": import_row.kind,
        "file": import_row.file,
    }
    return ImportInfo.model_validate(
        fields | {"rows": row_count, "images": image_count, "state": state, "by": import_row.replaced_by}
    )
