"""Queries for the picture that each judged name referred to, and for the fingerprints that identify its copies.

`JudgedName.digest` is null while no readable image has had the name. It then refers to the current image.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Select, bindparam, delete, exists, or_, select, update
from sqlalchemy.orm import Session

from .engine import build_upsert, iter_batches
from .tables import Fingerprint, Image, Import, JudgedName, SourceFile

LOST_IMAGE_CAUSE = "the image has changed or gone in its source."
"""The cause of an image that failed although its bytes were a valid picture."""


class ReplacedPicture(NamedTuple):
    """A judged name whose image now has different bytes."""

    name: str
    judged_digest: str
    current_digest: str


def read_judged_pictures(session: Session, import_row: Import) -> dict[str, str | None]:
    """Return the digest of the picture that `import_row` judged under each of its names."""
    query = select(JudgedName.name, JudgedName.digest).where(JudgedName.import_id == import_row.id)
    return dict(session.execute(query).all())


def judges_same_pictures(session: Session, import_row: Import, digests: Mapping[str, str | None]) -> bool:
    """Return False if `digests` has another picture under any name that `import_row` judges."""
    judged_digests = read_judged_pictures(session, import_row)
    return all(
        digest is None or digests.get(name) in (digest, None) for name, digest in judged_digests.items()
    )


def find_pictures(session: Session, collection_id: int, names: Sequence[str]) -> dict[str, str | None]:
    """Return the digest that each of `names` refers to now: its image's, or else the latest judged one."""
    select_current = select(Image.name, Image.digest).where(Image.collection_id == collection_id)
    digests: dict[str, str | None] = dict.fromkeys(names)
    for batch in iter_batches(names):
        digests.update(session.execute(select_current.where(Image.name.in_(batch))).all())
    select_judged = (
        select(JudgedName.name, JudgedName.digest).join(Import).where(Import.collection_id == collection_id)
    )
    for batch in iter_batches([name for name, digest in digests.items() if digest is None]):
        digests.update(
            session.execute(select_judged.where(JudgedName.name.in_(batch)).order_by(Import.id)).all()
        )
    return digests


def record_deleted_pictures(session: Session, collection_id: int, images: Sequence[Image]) -> None:
    """Keep the judgments of `images` with their pictures. Those of an unreadable file pass to its successor."""
    query = select(JudgedName.name).join(Import).where(Import.collection_id == collection_id)
    judged_names = {
        name
        for batch in iter_batches([image.name for image in images])
        for name in session.scalars(query.where(JudgedName.name.in_(batch)))
    }
    changes = [
        (image.name, image.digest, None if image.failed and image.cause != LOST_IMAGE_CAUSE else image.digest)
        for image in images
        if image.name in judged_names
    ]
    move_judgments(session, collection_id, changes)


def move_judgments(
    session: Session, collection_id: int, changes: Sequence[tuple[str, str, str | None]]
) -> None:
    """For each (name, old digest, new digest) in `changes`, attach the name's judgments to the new digest."""
    statement = update(JudgedName).where(
        JudgedName.import_id.in_(select(Import.id).where(Import.collection_id == collection_id)),
        JudgedName.name == bindparam("judged_name"),
        or_(JudgedName.digest == bindparam("old_digest"), JudgedName.digest.is_(None)),
    )
    if rows := [
        {"judged_name": name, "old_digest": old_digest, "new_digest": new_digest}
        for name, old_digest, new_digest in changes
    ]:
        session.connection().execute(statement.values(digest=bindparam("new_digest")), rows)


def list_replaced_pictures(
    session: Session, collection_id: int, names: Sequence[str] | None = None
) -> list[ReplacedPicture]:
    """Return the judged pictures whose name, optionally one of `names`, now has other bytes."""
    query = _join_current_images(
        select(JudgedName.name, JudgedName.digest, Image.digest), collection_id
    ).where(JudgedName.digest != Image.digest)
    queries = (
        [query]
        if names is None
        else [query.where(JudgedName.name.in_(batch)) for batch in iter_batches(names)]
    )
    return sorted({ReplacedPicture(*row) for batch_query in queries for row in session.execute(batch_query)})


def find_names_by_digest(
    session: Session, collection_id: int, digests: Sequence[str]
) -> dict[str, list[str]]:
    """Return the sorted names of the collection's images that have each of `digests`."""
    names: dict[str, list[str]] = {digest: [] for digest in digests}
    query = select(Image.digest, Image.name).where(Image.collection_id == collection_id).order_by(Image.name)
    for batch in iter_batches(list(names)):
        for digest, name in session.execute(query.where(Image.digest.in_(batch))):
            names[digest].append(name)
    return names


def list_unjudged_successors(session: Session, collection_id: int) -> list[str]:
    """Return the names that have passed from a judged picture to one that no import judges under that name."""
    query = _join_current_images(select(JudgedName.name), collection_id).where(~Import.replaced)
    names = set(session.scalars(query.where(JudgedName.digest != Image.digest)))
    for batch in iter_batches(sorted(names)):
        names -= set(
            session.scalars(query.where(JudgedName.digest == Image.digest, JudgedName.name.in_(batch)))
        )
    return sorted(names)


def read_fingerprints(session: Session, digests: Sequence[str]) -> dict[str, bytes]:
    """Return the stored fingerprints by digest, for those of `digests` that have one."""
    query = select(Fingerprint.digest, Fingerprint.data)
    return {
        digest: data
        for batch in iter_batches(digests)
        for digest, data in session.execute(query.where(Fingerprint.digest.in_(batch)))
    }


def write_fingerprints(session: Session, fingerprints: Mapping[str, bytes]) -> None:
    """Insert `fingerprints`, by digest. Existing rows are unchanged."""
    if rows := [{"digest": digest, "data": fingerprints[digest]} for digest in sorted(fingerprints)]:
        session.connection().execute(build_upsert(session, Fingerprint).on_conflict_do_nothing(), rows)


def list_missing_fingerprints(session: Session, digests: Sequence[str]) -> Sequence[str]:
    """Return those of `digests` that are judged and have no fingerprint."""
    query = select(JudgedName.digest).where(JudgedName.digest.in_(digests), _lacks_fingerprint())
    return [digest for digest in session.scalars(query.distinct()) if digest]


def list_missing_source_fingerprints(session: Session, source_id: int, limit: int) -> Sequence[str]:
    """Return up to `limit` digests of the source's files that are judged and have no fingerprint."""
    in_source = exists().where(SourceFile.digest == JudgedName.digest, SourceFile.source_id == source_id)
    query = select(JudgedName.digest).where(_lacks_fingerprint(), in_source)
    return [digest for digest in session.scalars(query.distinct().limit(limit)) if digest]


def delete_unused_fingerprints(session: Session) -> None:
    """Delete the fingerprints of pictures that no import judges."""
    session.execute(delete(Fingerprint).where(~exists().where(JudgedName.digest == Fingerprint.digest)))


def _join_current_images[*Columns](query: Select[*Columns], collection_id: int) -> Select[*Columns]:
    """Join the collection's judged names to their imports, and to the images that have those names now."""
    return (
        query.select_from(JudgedName)
        .join(Import)
        .join(Image, (Image.collection_id == collection_id) & (Image.name == JudgedName.name))
        .where(Import.collection_id == collection_id)
    )


def _lacks_fingerprint() -> ColumnElement[bool]:
    return ~exists().where(Fingerprint.digest == JudgedName.digest)
