"""Import of user-supplied feature vectors. Each request is atomic, and writes under the collection's lock.

Vectors are standardized so that they fit float16. A stored row never changes: a correction creates a new version.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_fields

import numpy as np
from sqlalchemy.orm import Session

from ...core.arrays import Matrix, Vector
from ...core.errors import ConflictError, InputError, format_list
from ...core.schemas.imports import ImportedFeatures
from ...core.serialization import serialize_model
from ...core.validation import normalize_vector_set_name
from ...db import tables
from ...db.features import (
    copy_vectors,
    count_vectors,
    delete_unused_vector_versions,
    find_imported_extractors,
    get_vector_sets,
    read_features,
    write_features,
)
from ...db.images import get_images_by_name, list_valid_image_ids_by_digest
from ...db.jobs import add_image_jobs
from ...db.judgments import find_judged_names, record_judgment_change
from ...db.models import lock_collection_by_name
from ...db.tables import Extractor, Model, ModelKind, QueueName, VectorSet
from ...features.imported import Imported
from ...formats.coordinates import Coordinates, make_dimension_names, read_vectors
from ...models.extractor_spec import ExtractorSpec
from ..context import AppContext, Upload
from .readers import build_name_index, read_names_file, read_table_bytes

_MAX_STANDARDIZED_VALUE = 60_000


@dataclass(frozen=True)
class _VectorSetChange:
    """The effect that importing a table would have on a vector set. `rows` and `names` are keyed by digest."""

    vector_set: VectorSet
    spread: Vector
    rows: dict[str, bytes]
    names: dict[str, str]
    new_digests: list[str]
    corrected_digests: list[str]
    warnings: list[str]


def import_features(
    context: AppContext,
    collection_name: str,
    files: Sequence[Upload],
    name: str,
    names_file: Upload | None,
    replace: bool,
) -> ImportedFeatures:
    """Import the vectors in `files` into the set `name`, and enqueue the images that become placeable.

    With `replace`, the set's existing vectors are discarded.
    """
    name, name_index = normalize_vector_set_name(name), build_name_index(context, collection_name, None)
    names_content = read_names_file(names_file)
    parsed_files = [
        (file.name, read_vectors(file.name, read_table_bytes(file), name_index, names_content))
        for file in files
    ]
    warnings = [warning for file, table in parsed_files for warning in table.list_warnings(file)]
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name)
        existing_set = get_vector_sets(session, collection.id).get(name)
        table = _concatenate_tables(
            parsed_files,
            existing_set.columns if existing_set and not replace else parsed_files[0][1].dimensions,
        )
        change = _compute_change(session, existing_set, table) if existing_set and not replace else None
        if change:
            stored_count = count_vectors(session, change.vector_set.versions[-1])
            omitted_count = stored_count - (len(change.rows) - len(change.new_digests))
            if not stored_count or 2 * len(change.corrected_digests) > stored_count:
                warnings.append(_describe_majority_change(name, omitted_count))
                # A new set is rescaled and never mixed with the earlier one, but would lose the omitted vectors.
                change = change if omitted_count else None
        change = change or _compute_change(
            session, create_vector_set(collection.id, name, table.dimensions, table.values), table
        )
        judged_anchors = find_judged_names(
            session, collection.id, [change.names[digest] for digest in change.new_digests]
        )
        vector_set, needs_new_version = (
            change.vector_set,
            bool(change.corrected_digests or not change.vector_set.versions),
        )
        if needs_new_version or (judged_anchors and has_lost_vectors(session, vector_set)):
            add_vector_version(
                session, vector_set, {digest: change.rows[digest] for digest in change.corrected_digests}
            )
        vector_set.spread = change.spread
        append_vectors(session, vector_set, change.rows, change.new_digests)

        used_versions = [
            version
            for version, set_name in _find_used_vector_sets(session, collection, *ModelKind).items()
            if set_name == name
        ]
        if name in _find_used_vector_sets(session, collection, ModelKind.SPACE).values() and (
            needs_new_version or judged_anchors
        ):
            record_judgment_change(session, collection)
            if needs_new_version:
                warnings.append(
                    "The active model keeps the earlier vectors. Run `kinspace train` to use these."
                )
        if name in _find_used_vector_sets(session, collection, ModelKind.TAGS).values() and needs_new_version:
            warnings.append("The tag model keeps the earlier vectors. Run `kinspace tag` to use these.")
        image_ids = (
            list_valid_image_ids_by_digest(session, collection.id, change.new_digests)
            if set(used_versions) & set(vector_set.versions)
            else []
        )
        add_image_jobs(session, collection.id, image_ids, QueueName.BULK)
    if image_ids:
        context.runtime.wake()
    return ImportedFeatures(
        name=name,
        rows=len(table.names),
        columns=len(table.dimensions),
        added=len(change.new_digests),
        corrected=len(change.corrected_digests),
        images=len(image_ids),
        first=min(image_ids, default=0),
        last=max(image_ids, default=0),
        warnings=warnings + change.warnings,
    )


def create_vector_set(collection_id: int, name: str, columns: list[str], values: Matrix) -> VectorSet:
    """Return an unsaved vector set that is centred on the column medians of `values`, (n_images, n_columns)."""
    centre, spread = np.median(values, axis=0).astype(float), np.zeros(len(columns))
    return VectorSet(
        collection_id=collection_id,
        name=name,
        columns=columns,
        centre=centre,
        spread=spread,
        versions=[],
        written=0,
    )


def standardize_vectors(vector_set: VectorSet, values: Matrix) -> tuple[Matrix, Vector, Vector]:
    """Return `values` standardized as float16, the (n_images,) mask of clipped rows, and the set's updated spread.

    `values` is (n_images, n_columns). A column that has been constant is stored as 0 for any spread, so the first rows
    in which it varies determine its spread.
    """
    offsets = values - vector_set.centre
    spread = vector_set.spread
    spread = np.where(spread > 0, spread, np.hypot.reduce(offsets, axis=0, initial=0) / len(offsets) ** 0.5)
    with np.errstate(over="ignore"):
        offsets /= np.where(spread > 0, spread, 1)
    clipped_mask = np.abs(offsets).max(axis=1) > _MAX_STANDARDIZED_VALUE
    # Adding 0 makes -0 the same bytes as 0.
    rows = offsets.clip(-_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE, out=offsets).astype("<f2") + 0
    return rows, clipped_mask, spread


def has_vector_changed(row: bytes, other: bytes) -> bool:
    """Return True if two float16 rows differ by more than rounding, so that a format conversion is not a correction."""
    first, second = (np.frombuffer(data, "<f2").astype(np.float32) for data in (row, other))
    return row != other and not np.allclose(first, second, rtol=2e-3, atol=1e-3)


def has_lost_vectors(session: Session, vector_set: VectorSet) -> bool:
    """Return True if vectors were deleted with their images. A stored result may still depend on them."""
    return bool(vector_set.versions) and count_vectors(session, vector_set.versions[-1]) < vector_set.written


def add_vector_version(session: Session, vector_set: VectorSet, corrected_rows: Mapping[str, bytes]) -> None:
    """Add a copy of the latest version with `corrected_rows`, keyed by digest, applied. Later trainings use it."""
    probe = {vector_set.name: np.zeros(len(vector_set.columns), np.float16)}
    spec = ExtractorSpec(extractor=Imported(name=vector_set.name), version=secrets.token_hex(16), probe=probe)
    version = Extractor(
        identity=spec.identity, serialized_spec=serialize_model(spec), vectors=vector_set.name
    )
    session.add_all([vector_set, version])
    session.flush()
    if vector_set.versions:
        copy_vectors(session, vector_set.versions[-1], version.id, excluded_digests=list(corrected_rows))
    write_features(session, {(digest, version.id): row for digest, row in corrected_rows.items()})
    vector_set.versions, vector_set.written = (
        [*vector_set.versions, version.id],
        count_vectors(session, version.id),
    )
    delete_unused_vector_versions(session, vector_set.collection_id, vector_set.name)


def append_vectors(
    session: Session, vector_set: VectorSet, rows: Mapping[str, bytes], new_digests: Collection[str]
) -> None:
    """Write the `rows` of `new_digests` to every version, so that every model can place those images."""
    for version in vector_set.versions:
        write_features(session, {(digest, version): rows[digest] for digest in new_digests})
    vector_set.written += len(new_digests)


def _describe_majority_change(name: str, omitted_count: int) -> str:
    if not omitted_count:
        return f'Most vectors of "{name}" have changed, so these take the place of them all.'
    return (
        f'Most vectors of "{name}" have changed. Those that this import omits ({omitted_count:,}) are kept. '
        "If the new vectors were computed in another way, import them again with --replace."
    )


def _find_used_vector_sets(session: Session, collection: tables.Collection, *kinds: str) -> dict[int, str]:
    """Return the vector set name, keyed by extractor id, of each version that a live model of `kinds` uses."""
    models = [session.get_one(Model, model_id) for model_id in collection.live_model_ids]
    return find_imported_extractors(
        session,
        (extractor_id for model in models if model.kind in kinds for extractor_id in model.extractors),
    )


def _concatenate_tables(parsed_files: Sequence[tuple[str, Coordinates]], columns: list[str]) -> Coordinates:
    """Concatenate the tables' rows, matching `columns` by heading, or by position if either side has no headings."""
    parts = []
    for file, table in parsed_files:
        is_unnamed = make_dimension_names(len(columns)) in (columns, table.dimensions)
        part = (
            table
            if is_unnamed and len(table.dimensions) == len(columns)
            else table.reorder_dimensions(columns)
        )
        if part is None:
            raise InputError(
                f"{file}: its {len(table.dimensions):,} columns ({format_list(table.dimensions, 3)}) are not the "
                f"{len(columns):,} of the earlier vectors ({format_list(columns, 3)}). "
                "Drop those with --replace, or give these another --name."
            )
        parts.append(part)
    names = [name for part in parts for name in part.names]
    return replace_fields(
        parts[0], names=names, dimensions=columns, values=np.vstack([part.values for part in parts])
    )


def _compute_change(session: Session, vector_set: VectorSet, table: Coordinates) -> _VectorSetChange:
    """Return the change that importing `table` would make to `vector_set`."""
    images = get_images_by_name(session, vector_set.collection_id, table.names)
    if removed_names := [name for name in table.names if name not in images]:
        raise ConflictError(f"{removed_names[0]} was removed during the import. Nothing was changed.")
    matrix, clipped_mask, spread = standardize_vectors(vector_set, table.values)
    rows, names, conflicts = {}, {}, []
    for name, row in zip(table.names, matrix, strict=True):
        digest = images[name].digest
        if names.get(digest, name) != name and has_vector_changed(rows[digest], row.tobytes()):
            conflicts.append(f"{names[digest]} and {name}")
        rows[digest], names[digest] = row.tobytes(), name
    stored_rows = read_features(session, vector_set.versions[-1], list(rows)) if vector_set.versions else {}
    names_by_problem = {
        "Images with the same bytes share the later of their vectors": conflicts,
        "Values are clipped that lie far beyond those of the first import (--replace rescales)": [
            table.names[row] for row in np.flatnonzero(clipped_mask)
        ],
    }
    return _VectorSetChange(
        vector_set=vector_set,
        spread=spread,
        rows=rows,
        names=names,
        new_digests=[digest for digest in rows if digest not in stored_rows],
        corrected_digests=[
            digest for digest, row in stored_rows.items() if has_vector_changed(row, rows[digest])
        ],
        warnings=[
            f"{problem}: {format_list(affected_names)}."
            for problem, affected_names in names_by_problem.items()
            if affected_names
        ],
    )
