"""Queries for images and for the `Content` rows that track their stored bytes.

Functions that change images expect the collection to be locked. Uploads and garbage collection both lock the `Content`
rows, so bytes are never deleted during an upload.

An image that cannot be read for new features keeps any placement or tags that it has: it gets `Image.cause`, but not
`Image.failed`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Select, case, delete, exists, func, insert, or_, select, update
from sqlalchemy.orm import Session

from ..core.errors import UnavailableError
from .columns import now
from .engine import build_upsert, iter_batches
from .features import find_imported_extractors, lacks_vector
from .pictures import record_deleted_pictures
from .placements import delete_placements, find_placed_ids, is_placed
from .tables import Collection, Content, DepartedAnchor, Image, Model

UPLOAD_TIMEOUT_SECONDS = 3600
"""An upload that began longer ago than this is treated as abandoned."""

_HAS_READ_ERROR = ~Image.failed & Image.cause.is_not(None)


def begin_uploads(session: Session, digests: Iterable[str]) -> None:
    """Record an upload in progress for each of `digests`, which protects its bytes from garbage collection."""
    statement = build_upsert(session, Content).values(unused_since=now(), uploads=1)
    statement = statement.on_conflict_do_update(
        index_elements=[Content.digest], set_={"unused_since": now(), "uploads": Content.uploads + 1}
    )
    # Collections share these rows, so they are always locked in digest order to avoid deadlocks.
    if rows := [{"digest": digest} for digest in sorted(set(digests))]:
        session.connection().execute(statement.returning(Content.digest), rows)


def end_uploads(session: Session, digests: Iterable[str], used_digests: set[str]) -> None:
    """Record that the uploads of `digests` have ended. `used_digests` are those that an image now references.

    Raise UnavailableError if garbage collection has deleted any of them.
    """
    for batch in iter_batches(sorted(set(digests))):
        is_retained = (Content.uploads <= 1) & Content.digest.in_(used_digests.intersection(batch))
        upload_count = case((Content.uploads > 0, Content.uploads - 1), else_=0)
        if _update_contents(
            session, batch, uploads=upload_count, unused_since=case((is_retained, None), else_=now())
        ) < len(batch):
            raise UnavailableError("the upload timed out and its bytes were deleted. Send it again.")


def release_digests(session: Session, digests: Iterable[str]) -> None:
    """Mark `digests` as candidates for garbage collection, because a reference to each was deleted."""
    for batch in iter_batches(sorted(set(digests))):
        _update_contents(session, batch, unused_since=now())


def _update_contents(session: Session, digests: Sequence[str], **values: Any) -> int:
    """Lock the `Content` rows of `digests` in order, set `values`, and return the number of rows updated."""
    select_digests = select(Content.digest).where(Content.digest.in_(digests)).order_by(Content.digest)
    statement = update(Content).where(Content.digest.in_(select_digests.with_for_update(key_share=True)))
    return session.connection().execute(statement.values(values)).rowcount


def list_released_digests(session: Session, limit: int) -> Sequence[str]:
    """Return up to `limit` digests that may be unused now."""
    return session.scalars(_select_released().limit(limit)).all()


def lock_released_digests(session: Session, digests: Sequence[str]) -> Sequence[str]:
    """Lock and return those of `digests` that may still be unused, skipping rows that an upload has locked."""
    query = _select_released().where(Content.digest.in_(digests))
    return session.scalars(query.with_for_update(skip_locked=True)).all()


def _select_released() -> Select[str]:
    return select(Content.digest).where(
        Content.unused_since <= now(),
        or_(Content.uploads == 0, Content.unused_since < now() - UPLOAD_TIMEOUT_SECONDS),
    )


def delete_unused_contents(session: Session, digests: Sequence[str]) -> Sequence[str]:
    """Delete and return those of the locked `digests` that nothing references. Their features are deleted too."""
    is_candidate = Content.digest.in_(digests)
    unreferenced_conditions = (
        ~exists().where(table.digest == Content.digest) for table in (Image, DepartedAnchor)
    )
    connection = session.connection()
    deleted_digests = connection.scalars(
        delete(Content).where(is_candidate, *unreferenced_conditions).returning(Content.digest)
    ).all()
    connection.execute(update(Content).where(is_candidate).values(unused_since=None, uploads=0))
    return deleted_digests


def get_images_by_name(session: Session, collection_id: int, names: Sequence[str]) -> dict[str, Image]:
    """Return the collection's images by name, for those of `names` that exist."""
    query = select(Image).where(Image.collection_id == collection_id)
    return {
        image.name: image
        for batch in iter_batches(names)
        for image in session.scalars(query.where(Image.name.in_(batch)))
    }


def read_image_names(session: Session, collection_id: int) -> Sequence[str]:
    """Return the names of all the collection's images."""
    return session.scalars(select(Image.name).where(Image.collection_id == collection_id)).all()


def list_valid_images(session: Session, image_ids: Sequence[int]) -> Sequence[Image]:
    """Return the images of `image_ids` that still exist and have not failed, in id order."""
    return session.scalars(
        select(Image).where(Image.id.in_(image_ids), ~Image.failed).order_by(Image.id)
    ).all()


def list_valid_image_ids_by_digest(session: Session, collection_id: int, digests: Sequence[str]) -> list[int]:
    """Return the ids of the collection's images that have one of `digests` and have not failed."""
    query = select(Image.id).where(Image.collection_id == collection_id, ~Image.failed)
    return [
        image_id
        for batch in iter_batches(digests)
        for image_id in session.scalars(query.where(Image.digest.in_(batch)))
    ]


def insert_images(session: Session, collection: Collection, digests: Mapping[str, str]) -> dict[str, int]:
    """Insert an image for each name in `digests`, which maps names to digests, and return the ids by name."""
    if not digests:
        return {}
    delete_departed_anchors(session, collection.id, list(digests))
    rows = [
        {"collection_id": collection.id, "name": name, "digest": digest} for name, digest in digests.items()
    ]
    collection.images += len(rows)
    return dict(session.execute(insert(Image).returning(Image.name, Image.id), rows).all())


def delete_images(session: Session, collection: Collection, images: Sequence[Image]) -> None:
    """Delete `images` with their placements and tags, release their bytes, and update the collection's counts."""
    record_deleted_pictures(session, collection.id, images)
    for batch in iter_batches([image.id for image in images]):
        delete_placements(session, batch)
        session.execute(delete(Image).where(Image.id.in_(batch)))
    release_digests(session, (image.digest for image in images))
    collection.images -= len(images)
    collection.failed -= sum(image.failed for image in images)


def mark_images_failed(session: Session, collection: Collection, causes: Mapping[int, str]) -> None:
    """Mark images as failed with `causes`, by image id, and delete their placements and tags."""
    if not causes:
        return
    image_ids = [image.id for image in list_valid_images(session, list(causes))]
    delete_placements(session, image_ids)
    for image_id in image_ids:
        session.execute(update(Image).where(Image.id == image_id).values(failed=True, cause=causes[image_id]))
    collection.failed += len(image_ids)


def reset_failed_images(session: Session, collection: Collection) -> Sequence[int]:
    """Return every failed image of the collection to the waiting state, and return their ids."""
    statement = update(Image).where(Image.collection_id == collection.id, Image.failed)
    collection.failed = 0
    return session.connection().scalars(statement.values(failed=False, cause=None).returning(Image.id)).all()


def read_departed_anchors(session: Session, collection_id: int) -> dict[str, str]:
    """Return the digests, by name, of the collection's judged images that were deleted from their source."""
    query = select(DepartedAnchor.name, DepartedAnchor.digest)
    return dict(session.execute(query.where(DepartedAnchor.collection_id == collection_id)).all())


def delete_departed_anchors(session: Session, collection_id: int, names: Sequence[str]) -> None:
    """Delete the departed anchors called `names`, and release their bytes."""
    delete_anchors = delete(DepartedAnchor).where(DepartedAnchor.collection_id == collection_id)
    for batch in iter_batches(names):
        statement = delete_anchors.where(DepartedAnchor.name.in_(batch)).returning(DepartedAnchor.digest)
        release_digests(session, session.connection().scalars(statement).all())


def record_read_errors(session: Session, collection: Collection, causes: Mapping[int, str]) -> None:
    """Store `causes`, by image id. Only an image that no model serves is marked as failed."""
    if not causes:
        return
    served_ids: set[int] = set()
    for model_id in filter(
        None, (collection.active_model, collection.previous_model, collection.active_tagger)
    ):
        served_ids |= find_placed_ids(session, session.get_one(Model, model_id), list(causes))
    for image_id in served_ids:
        session.execute(update(Image).where(Image.id == image_id).values(cause=causes[image_id]))
    mark_images_failed(
        session,
        collection,
        {image_id: cause for image_id, cause in causes.items() if image_id not in served_ids},
    )


def clear_read_errors(session: Session, *conditions: ColumnElement[bool]) -> Sequence[int]:
    """Clear the cause of the matching images that have not failed, and return their ids."""
    statement = update(Image).where(_HAS_READ_ERROR, *conditions).values(cause=None)
    return session.connection().scalars(statement.returning(Image.id)).all()


def summarize_unreadable_images(session: Session, model: Model) -> tuple[int, str]:
    """Return the count of images that `model` lacks because of a read error, and the first one's name and cause."""
    query = select(Image.name, Image.cause, func.count().over()).where(
        Image.collection_id == model.collection_id,
        _HAS_READ_ERROR,
        ~is_placed(model),
        ~lacks_vector(find_imported_extractors(session, model.extractors)),
    )
    row = session.execute(query.order_by(Image.name).limit(1)).first()
    return (row[2], f"{row.name}: {row.cause}") if row else (0, "")
