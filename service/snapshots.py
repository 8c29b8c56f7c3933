"""Training snapshots: the immutable copy of a collection's judgments that one training reads."""

from collections.abc import Sequence

import numpy as np
from sqlalchemy.orm import Session

from ..core.errors import InputError, format_list
from ..core.serialization import ArrayModel, deserialize_model
from ..db.annotations import read_groups
from ..db.columns import decode_vectors
from ..db.features import find_extracted_digests, find_imported_extractors
from ..db.images import get_images_by_name, read_departed_anchors
from ..db.judgments import read_imported_positions
from ..db.pictures import find_names_by_digest, list_replaced_pictures, read_judged_pictures
from ..db.tables import Import
from ..learning.classification import Labels
from ..models.snapshot import (
    CoordinateJudgments,
    Snapshot,
    StoredJudgments,
    TrainingJudgments,
    build_training_judgments,
    reorder_judgments,
)
from ..storage.object_store import get_result_key
from .context import AppContext

type _Aliases = dict[Import, dict[str, str]]

_REPLACED_SUFFIX = " (replaced by a different picture)"


def build_snapshot(session: Session, imports: Sequence[Import], count_in_full: bool) -> Snapshot:
    """Return the snapshot of the judgments in `imports`, with the anchors sorted by digest.

    With `count_in_full`, each import keeps the rows that other imports also contain.
    """
    first_import = imports[0]
    if len({(import_row.kind, import_row.measure, *import_row.dimensions) for import_row in imports}) > 1:
        raise InputError("these imports describe different spaces, so they cannot be trained on together.")
    aliases = _resolve_replaced_pictures(session, imports)
    notes = _describe_aliases(aliases)
    if first_import.kind == "coords":
        positions = {
            aliases[import_row].get(name, name): position
            for import_row in imports
            for name, position in read_imported_positions(session, [import_row]).items()
        }
        digests, names = _sort_by_digest(session, first_import.collection_id, list(positions))
        values = decode_vectors([positions[name] for name in names])
        fields = {"dimensions": first_import.dimensions, "values": values, "measure": first_import.measure}
        judgments = CoordinateJudgments.model_validate(fields)
    else:
        usable_judgments = read_usable_judgments(imports, count_in_full, aliases)
        digests, names = _sort_by_digest(session, first_import.collection_id, usable_judgments.names)
        row_by_name = {name: row for row, name in enumerate(usable_judgments.names)}
        judgments = reorder_judgments(usable_judgments.judgments, [row_by_name[name] for name in names])
        if usable_judgments.excluded:
            notes.append(
                f"Respondents left out for failing their catch trials: {len(usable_judgments.excluded):,}."
            )
    snapshot = Snapshot(names=names, digests=digests, judgments=judgments, notes=notes)
    return _finalize_snapshot(session, first_import.collection_id, snapshot, imports[-1].file)


def build_label_snapshot(
    session: Session, collection_id: int, file_name: str, names: list[str], labels: Labels
) -> Snapshot:
    """Return the snapshot of the tag `labels` of the images in `names`. `file_name` appears in error messages."""
    digests, sorted_names = _sort_by_digest(session, collection_id, names)
    row_by_name = {name: row for row, name in enumerate(names)}
    judgments = labels.select_images(np.array([row_by_name[name] for name in sorted_names]))
    return _finalize_snapshot(
        session, collection_id, Snapshot(names=sorted_names, digests=digests, judgments=judgments), file_name
    )


def drop_anchors_without_vectors(
    session: Session, snapshot: Snapshot, extractor_ids: Sequence[int]
) -> Snapshot:
    """Return `snapshot` without the anchors that lack an imported vector, and with a note that names them."""
    for version, name in find_imported_extractors(session, extractor_ids).items():
        extracted_digests = find_extracted_digests(session, [version], snapshot.digests)
        kept_mask = np.array([digest in extracted_digests for digest in snapshot.digests])
        if kept_mask.all():
            continue
        missing_names = format_list(sorted(snapshot.names[row] for row in np.flatnonzero(~kept_mask)))
        note = f'Judged images with no vector in "{name}" are left out: {missing_names}.'
        updates = {"left_out": snapshot.left_out, "notes": [*snapshot.notes, note]}
        snapshot = snapshot.select_images(kept_mask).model_copy(update=updates)
        snapshot.judgments.check_trainable(
            f'without the images that have no vector in "{name}" ({missing_names})'
        )
    return snapshot


def read_usable_judgments(
    imports: Sequence[Import], count_in_full: bool, aliases: _Aliases | None = None
) -> TrainingJudgments:
    """Return the combined answers or ratings of `imports`, without those of excluded respondents.

    With `count_in_full`, rows are not deduplicated across imports. `aliases` renames each import's images.
    """
    parts = []
    for import_row in imports:
        stored, import_aliases = (
            deserialize_model(StoredJudgments, import_row.rows or b""),
            aliases[import_row] if aliases else {},
        )
        rows = stored.rows if count_in_full else stored.rows.replace_counts(stored.contributed_counts)
        parts.append(
            rows.model_copy(update={"names": [import_aliases.get(name, name) for name in rows.names]})
        )
    return build_training_judgments(parts)


def read_result[B: ArrayModel](context: AppContext, result_type: type[B], key: str) -> B:
    """Read the result object `key` from the store as a `result_type`."""
    return deserialize_model(result_type, context.store.get(get_result_key(key)))


def have_shared_judgments(context: AppContext, first_key: str | None, second_key: str | None) -> bool:
    """Return True if both snapshot keys are set, and the snapshots have mostly the same answers or ratings."""
    if not (first_key and second_key):
        return False
    first, second = (read_result(context, Snapshot, key) for key in (first_key, second_key))
    return first.shares_judgments(second)


def _finalize_snapshot(session: Session, collection_id: int, snapshot: Snapshot, file_name: str) -> Snapshot:
    """Add the user's groups to `snapshot`, drop the failed and removed images, and validate the judgments."""
    group_labels = read_groups(session, collection_id)
    groups = [group_labels.get(name, "") for name in snapshot.names] if group_labels else []
    snapshot = snapshot.model_copy(update={"groups": groups}).select_images(np.array(snapshot.digests) != "")
    snapshot.judgments.check_trainable(file_name)
    return snapshot


def _resolve_replaced_pictures(session: Session, imports: Sequence[Import]) -> _Aliases:
    """For each import, map each name that has passed to another picture to the judged picture's present name.

    A picture that the collection no longer has gets a placeholder name, and so is left out.
    """
    aliases: _Aliases = {import_row: {} for import_row in imports}
    collection_id = imports[0].collection_id
    if not (replaced := list_replaced_pictures(session, collection_id)):
        return aliases
    judged_pictures = {import_row: read_judged_pictures(session, import_row) for import_row in imports}
    pictures = sorted({(name, digest) for name, digest, _ in replaced})
    names_by_digest = find_names_by_digest(session, collection_id, [digest for _, digest in pictures])
    for import_row, digests in judged_pictures.items():
        moved = [(name, digest) for name, digest in pictures if digests.get(name) == digest]
        # Two names of one import never become one anchor, which would compare an image with itself.
        used_names = set(digests) - {name for name, _ in moved}
        for name, digest in moved:
            alias = next(
                (candidate for candidate in names_by_digest[digest] if candidate not in used_names),
                name + _REPLACED_SUFFIX,
            )
            aliases[import_row][name] = alias
            used_names.add(alias)
    return aliases


def _describe_aliases(aliases: _Aliases) -> list[str]:
    pairs = sorted({pair for import_aliases in aliases.values() for pair in import_aliases.items()})
    moved = [f"{name} is now {alias}" for name, alias in pairs if not alias.endswith(_REPLACED_SUFFIX)]
    return [f"Judgments stay with pictures whose names have changed: {format_list(moved)}."] if moved else []


def _sort_by_digest(session: Session, collection_id: int, names: list[str]) -> tuple[list[str], list[str]]:
    """Return the digests and `names`, both sorted by digest. A failed or removed image has an empty digest."""
    images = get_images_by_name(session, collection_id, names)
    digests = read_departed_anchors(session, collection_id)
    digests |= {name: image.digest for name, image in images.items() if not image.failed}
    anchors = sorted((digests.get(name, ""), name) for name in names)
    return [digest for digest, _ in anchors], [name for _, name in anchors]
