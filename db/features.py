"""Queries for stored features, keyed by image digest and extractor id, and for sets of imported vectors.

Each version of a vector set is an `Extractor` row, so a version id is an extractor id.
"""

from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy import ColumnElement, delete, exists, false, func, insert, literal, or_, select
from sqlalchemy.orm import Session

from .engine import build_upsert, iter_batches
from .jobs import list_open_trainings
from .tables import Extractor, Feature, Image, Model, VectorSet


def read_features(session: Session, extractor_id: int, digests: Sequence[str]) -> dict[str, bytes]:
    """Return the extractor's serialized blocks by digest, for those of `digests` that have any."""
    query = select(Feature.digest, Feature.blocks).where(Feature.extractor_id == extractor_id)
    return {
        digest: blocks
        for batch in iter_batches(digests, 1000)
        for digest, blocks in session.execute(query.where(Feature.digest.in_(batch)))
    }


def find_extracted_digests(
    session: Session, extractor_ids: Sequence[int], digests: Sequence[str]
) -> set[str]:
    """Return those of `digests` that have features from every extractor in `extractor_ids`."""
    query = select(Feature.digest).where(Feature.extractor_id.in_(extractor_ids)).group_by(Feature.digest)
    query = query.having(func.count() == len(set(extractor_ids)))
    return {
        digest
        for batch in iter_batches(digests)
        for digest in session.scalars(query.where(Feature.digest.in_(batch)))
    }


def write_features(session: Session, rows: Mapping[tuple[str, int], bytes]) -> None:
    """Insert the serialized blocks in `rows`, keyed by (digest, extractor id). Existing rows are unchanged."""
    if rows:
        values = [{"digest": key[0], "extractor_id": key[1], "blocks": rows[key]} for key in sorted(rows)]
        session.connection().execute(build_upsert(session, Feature).on_conflict_do_nothing(), values)


def get_vector_sets(session: Session, collection_id: int) -> dict[str, VectorSet]:
    """Return the collection's latest vector set of each name."""
    query = select(VectorSet).where(VectorSet.collection_id == collection_id).order_by(VectorSet.id)
    return {vector_set.name: vector_set for vector_set in session.scalars(query)}


def find_imported_extractors(session: Session, extractor_ids: Iterable[int]) -> dict[int, str]:
    """Return the vector set's name by extractor id, for those of `extractor_ids` that are imported vectors."""
    query = select(Extractor.id, Extractor.vectors).where(Extractor.id.in_(list(extractor_ids)))
    return {extractor_id: name for extractor_id, name in session.execute(query) if name}


def lacks_vector(version_ids: Iterable[int]) -> ColumnElement[bool]:
    """Return the condition that an `Image` has no vector in at least one of `version_ids`."""
    return or_(
        false(),
        *(
            ~exists().where(Feature.digest == Image.digest, Feature.extractor_id == version_id)
            for version_id in version_ids
        ),
    )


def summarize_missing_vectors(session: Session, model: Model, limit: int = 1) -> tuple[int, list[str]]:
    """Return the number of images that `model` cannot place for lack of a vector, and the first `limit` names."""
    if not (version_ids := find_imported_extractors(session, model.extractors)):
        return 0, []
    query = select(Image.name, func.count().over()).where(
        Image.collection_id == model.collection_id, ~Image.failed, lacks_vector(version_ids)
    )
    rows = session.execute(query.order_by(Image.name).limit(limit)).all()
    return rows[0][1] if rows else 0, [name for name, _ in rows]


def count_vectors(session: Session, version_id: int) -> int:
    """Return the number of vectors in one version of a vector set."""
    return session.scalar(select(func.count()).where(Feature.extractor_id == version_id)) or 0


def copy_vectors(session: Session, source_id: int, target_id: int, excluded_digests: Sequence[str]) -> None:
    """Copy the vectors of version `source_id` to version `target_id`, except those of `excluded_digests`."""
    rows = select(Feature.digest, literal(target_id), Feature.blocks).where(Feature.extractor_id == source_id)
    connection = session.connection()
    connection.execute(insert(Feature).from_select(["digest", "extractor_id", "blocks"], rows))
    for batch in iter_batches(excluded_digests):
        connection.execute(
            delete(Feature).where(Feature.extractor_id == target_id, Feature.digest.in_(batch))
        )


def delete_unused_vector_versions(session: Session, collection_id: int, name: str) -> None:
    """Delete the versions of the vector set `name` that no model or open training uses.

    The latest two are kept, because a training may have selected one of them and not yet inserted its row.
    """
    query = select(VectorSet).where(VectorSet.collection_id == collection_id, VectorSet.name == name)
    matching_sets = session.scalars(query.order_by(VectorSet.id)).all()
    models = session.scalars(select(Model).where(Model.collection_id == collection_id))
    used_ids = {
        version_id
        for owner in (*models, *list_open_trainings(session, collection_id))
        for version_id in owner.extractors
    }
    unused_ids = (
        set([version_id for vector_set in matching_sets for version_id in vector_set.versions][:-2])
        - used_ids
    )
    if unused_ids:
        session.connection().execute(delete(Feature).where(Feature.extractor_id.in_(unused_ids)))
        for vector_set in matching_sets:
            vector_set.versions = [
                version_id for version_id in vector_set.versions if version_id not in unused_ids
            ]
