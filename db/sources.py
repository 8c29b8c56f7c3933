"""Queries for watched sources and the last ingested version of each of their files.

Functions that change them expect the collection to be locked.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from .engine import iter_batches
from .images import delete_images, get_images_by_name
from .judgments import find_judged_names
from .pictures import LOST_IMAGE_CAUSE
from .tables import Collection, DepartedAnchor, Source, SourceFile

RESTRICTED_ACCESS_KEY = "restricted"
"""A key of `Source.access`, set on a directory that an API caller registered, not the operator."""
_STALE_VERSION = "stale"
"""The stored version of a file that the next listing must ingest again."""
_MAX_OBJECTS_PER_DIGEST = 16


def find_source(session: Session, collection_id: int, location: str) -> Source | None:
    """Return the collection's source at `location`, whether or not it is watched, or None."""
    return session.scalar(select(Source).filter_by(collection_id=collection_id, location=location))


def get_source_configuration(source: Source) -> tuple[object, ...]:
    """Return a hashable summary of the source's configuration. Work that began under another one is discarded."""
    return source.id, source.watched, source.in_place, source.prefix, *sorted(source.access.items())


def list_watched_sources(session: Session, collection_id: int) -> Sequence[Source]:
    """Return the collection's watched sources, oldest first."""
    return session.scalars(
        select(Source).where(Source.collection_id == collection_id, Source.watched).order_by(Source.id)
    ).all()


def read_file_versions(session: Session, source_id: int, paths: Sequence[str]) -> dict[str, tuple[int, str]]:
    """Return the (id, file version) by path, for those of `paths` that are recorded for the source."""
    query = select(SourceFile.path, SourceFile.id, SourceFile.file_version)
    rows = session.connection().execute(
        query.where(SourceFile.source_id == source_id, SourceFile.path.in_(paths))
    )
    return {path: (file_id, version) for path, file_id, version in rows}


def get_last_file_id(session: Session, source_id: int) -> int:
    """Return the largest id of the source's recorded files, or 0 if it has none."""
    return session.scalar(select(func.max(SourceFile.id)).where(SourceFile.source_id == source_id)) or 0


def list_refused_files(session: Session, source_id: int, limit: int) -> Sequence[SourceFile]:
    """Return up to `limit` of the source's files that were refused."""
    query = select(SourceFile).where(SourceFile.source_id == source_id, SourceFile.cause > "")
    return session.scalars(query.limit(limit)).all()


def count_skipped_files(session: Session, source_id: int) -> int:
    """Return the number of the source's files that have no image and were not refused.

    It subtracts two counts, because each has an index that avoids scanning the images' rows.
    """
    count_files = select(func.count()).select_from(SourceFile).filter_by(source_id=source_id)
    without_digest_count = count_files.filter_by(digest=None).scalar_subquery()
    return (
        session.scalar(
            select(without_digest_count - count_files.where(SourceFile.cause > "").scalar_subquery())
        )
        or 0
    )


def iter_file_versions(
    session: Session, source_id: int, after_id: int, last_id: int, limit: int
) -> Iterator[tuple[int, str]]:
    """Yield the (id, file version) of up to `limit` of the source's files in (`after_id`, `last_id`], in id order."""
    query = select(SourceFile.id, SourceFile.file_version).filter_by(source_id=source_id)
    query = query.where(SourceFile.id > after_id, SourceFile.id <= last_id).order_by(SourceFile.id)
    return ((file_id, version) for file_id, version in session.connection().execute(query.limit(limit)))


def list_objects_with_digest(session: Session, digest: str) -> list[tuple[str, dict[str, Any], str]]:
    """Return the (location, access, path) of the S3 objects that had `digest`, most recently ingested first."""
    query = select(Source.location, Source.access, SourceFile.path).join(Source)
    query = query.where(SourceFile.digest == digest, Source.location.startswith("s3://"))
    rows = session.execute(query.order_by(SourceFile.id.desc()).limit(_MAX_OBJECTS_PER_DIGEST))
    return [(location, access, path) for location, access, path in rows]


def invalidate_files_by_digest(session: Session, collection_id: int, digests: Sequence[str]) -> None:
    """Make the next listing ingest the collection's source files that have one of `digests` again.

    An object that changes and changes back between two listings would otherwise leave its image failed.
    """
    source_ids = select(Source.id).where(Source.collection_id == collection_id)
    statement = update(SourceFile).where(SourceFile.digest.in_(digests), SourceFile.source_id.in_(source_ids))
    session.connection().execute(statement.values(file_version=_STALE_VERSION))


def invalidate_source_files(session: Session, source_id: int, detach_images: bool) -> None:
    """Make the next listing ingest all of the source's files again. Their images stay readable meanwhile.

    With `detach_images`, the images stay in the collection even if their files are changed or deleted.
    """
    statement = update(SourceFile).filter_by(source_id=source_id)
    session.connection().execute(
        statement.values({"file_version": _STALE_VERSION} | ({"name": None} if detach_images else {}))
    )


def may_have_only_copy(session: Session, source: Source) -> bool:
    """Return True if `source` may have the only copy of an image's bytes."""
    query = select(SourceFile.id).filter_by(source_id=source.id).where(SourceFile.digest > "")
    return (
        session.scalar((query if source.in_place else query.filter_by(file_version=_STALE_VERSION)).limit(1))
        is not None
    )


def delete_refused_files(session: Session, collection_id: int) -> None:
    """Delete the records of the collection's refused source files, so that the next listing retries them."""
    source_ids = select(Source.id).where(Source.collection_id == collection_id)
    session.execute(delete(SourceFile).where(SourceFile.source_id.in_(source_ids), SourceFile.cause > ""))


def delete_source_files(session: Session, file_ids: Sequence[int]) -> set[tuple[str, str]]:
    """Delete the records of `file_ids`, and return the (name, digest) of their images."""
    statement = delete(SourceFile).returning(SourceFile.name, SourceFile.digest)
    rows = (
        row
        for batch in iter_batches(file_ids)
        for row in session.connection().execute(statement.where(SourceFile.id.in_(batch)))
    )
    return {(name, digest) for name, digest in rows if name and digest}


def delete_orphaned_images(
    session: Session, collection: Collection, candidates: set[tuple[str, str]]
) -> None:
    """Delete the images of `candidates`, given as (name, digest), that no watched source contains any more.

    The judged ones become departed anchors, which training continues to use.
    """
    names = sorted({name for name, _ in candidates})
    select_source_files = (
        select(SourceFile.name, SourceFile.digest)
        .join(Source)
        .where(Source.collection_id == collection.id, Source.watched)
    )
    for batch in iter_batches(names):
        candidates = candidates - {
            tuple(row) for row in session.execute(select_source_files.where(SourceFile.name.in_(batch)))
        }
    stored_images = get_images_by_name(session, collection.id, names).values()
    orphans = [image for image in stored_images if (image.name, image.digest) in candidates]
    # A job may detect a deleted object before a listing does. The image's features are then still valid.
    valid_names = [image.name for image in orphans if not image.failed or image.cause == LOST_IMAGE_CAUSE]
    judged_names = find_judged_names(session, collection.id, valid_names)
    session.add_all(
        DepartedAnchor(collection_id=collection.id, name=image.name, digest=image.digest)
        for image in orphans
        if image.name in judged_names
    )
    delete_images(session, collection, orphans)
