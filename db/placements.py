"""Queries for placements and taggings. Functions that change them expect the collection to be locked.

A tag model's taggings are counted, backfilled and deleted in the same way as a space model's placements.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, and_, delete, exists, insert, select, update
from sqlalchemy.orm import Session

from ..core.schemas.images import TAG_THRESHOLD
from .engine import build_upsert, iter_batches
from .features import find_imported_extractors, lacks_vector
from .tables import Image, Model, ModelKind, Placement, Tagging, TagMatch

_TABLE_BY_MODEL_KIND: dict[str, type[Placement | Tagging]] = {
    ModelKind.SPACE: Placement,
    ModelKind.TAGS: Tagging,
}


class NewPlacement(NamedTuple):
    """The column values of a `Placement` to insert."""

    image_id: int
    position: Any
    point: Any
    anchor: bool
    radius: float | None
    novelty: float


class NewTagging(NamedTuple):
    """The column values of a `Tagging` to insert."""

    image_id: int
    probabilities: list[float]
    labelled: bool


def build_placement_join(model_id: int | None) -> ColumnElement[bool]:
    """Return the join condition between an `Image` and its placement under `model_id`. None matches no row."""
    return and_(Placement.image_id == Image.id, Placement.model_id == (model_id or 0))


def write_placements(session: Session, model_id: int, placements: Sequence[NewPlacement]) -> None:
    """Insert `placements` and update the model's count. An image that is already placed keeps its placement."""
    if placements:
        statement = build_upsert(session, Placement).on_conflict_do_nothing().returning(Placement.image_id)
        revision = session.scalar(select(Model.revision + 1).where(Model.id == model_id))
        rows = [
            placement._asdict() | {"model_id": model_id, "revision": revision} for placement in placements
        ]
        update_placed_count(session, model_id, len(session.connection().execute(statement, rows).all()))


def delete_placements(session: Session, image_ids: Sequence[int]) -> None:
    """Delete the placements and tags of `image_ids` under every model."""
    for table in _TABLE_BY_MODEL_KIND.values():
        model_ids = session.scalars(
            delete(table).where(table.image_id.in_(image_ids)).returning(table.model_id)
        )
        for model_id, deleted_count in Counter(model_ids).items():
            update_placed_count(session, model_id, -deleted_count)


def delete_placement_batch(session: Session, model: Model, limit: int) -> None:
    """Delete up to `limit` of the placements or taggings of `model`."""
    table = _TABLE_BY_MODEL_KIND[model.kind]
    belongs_to_model = table.model_id == model.id
    select_batch = select(table.image_id).where(belongs_to_model).limit(limit)
    deleted_ids = session.scalars(
        delete(table).where(belongs_to_model, table.image_id.in_(select_batch)).returning(table.image_id)
    )
    update_placed_count(session, model.id, -len(deleted_ids.all()))


def find_placed_ids(session: Session, model: Model, image_ids: Sequence[int]) -> set[int]:
    """Return those of `image_ids` that `model` has placed or tagged."""
    table = _TABLE_BY_MODEL_KIND[model.kind]
    query = select(table.image_id).where(table.model_id == model.id, table.image_id.in_(image_ids))
    return set(session.scalars(query))


def is_placed(model: Model) -> ColumnElement[bool]:
    """Return the condition that `model` has a placement or tagging of the `Image`."""
    table = _TABLE_BY_MODEL_KIND[model.kind]
    return exists().where(table.model_id == model.id, table.image_id == Image.id)


def list_unplaced_ids(session: Session, model: Model, limit: int) -> Sequence[int]:
    """Return the first `limit` ids in the backfill range of `model` whose images it can place and has not placed."""
    query = select(Image.id).where(
        Image.collection_id == model.collection_id,
        Image.id > model.backfill_after_id,
        Image.id <= model.backfill_until_id,
        ~Image.failed,
        ~is_placed(model),
        ~lacks_vector(find_imported_extractors(session, model.extractors)),
    )
    return session.scalars(query.order_by(Image.id).limit(limit)).all()


def update_placed_count(session: Session, model_id: int, delta: int) -> None:
    """Add `delta` to the model's count of placed images, and increment its revision."""
    values = {"placed": Model.placed + delta, "revision": Model.revision + 1}
    session.execute(update(Model).where(Model.id == model_id).values(values))


def write_taggings(session: Session, model_id: int, taggings: Sequence[NewTagging]) -> None:
    """Insert `taggings` and their `TagMatch` rows. An image that is already tagged keeps its tags."""
    if not taggings:
        return
    rows = [tagging._asdict() | {"model_id": model_id} for tagging in taggings]
    statement = build_upsert(session, Tagging).on_conflict_do_nothing().returning(Tagging.image_id)
    inserted_ids = set(session.connection().scalars(statement, rows))
    matches = [
        {"model_id": model_id, "image_id": tagging.image_id, "tag": tag_index}
        for tagging in taggings
        for tag_index, probability in enumerate(tagging.probabilities)
        if tagging.image_id in inserted_ids and probability > TAG_THRESHOLD
    ]
    if matches:
        session.connection().execute(insert(TagMatch), matches)
    update_placed_count(session, model_id, len(inserted_ids))


def read_probabilities(
    session: Session, model_id: int, image_ids: Sequence[int]
) -> dict[int, Sequence[float]]:
    """Return the tag probabilities by image id, for those of `image_ids` that the model has tagged."""
    query = select(Tagging.image_id, Tagging.probabilities).where(Tagging.model_id == model_id)
    return {
        image_id: probabilities.tolist()
        for batch in iter_batches(image_ids)
        for image_id, probabilities in session.execute(query.where(Tagging.image_id.in_(batch)))
    }


def has_all_tags(model_id: int, tag_indices: Sequence[int]) -> ColumnElement[bool]:
    """Return the condition that a `Placement`'s image has every one of `tag_indices` under the tag model `model_id`."""
    same_image = TagMatch.model_id == model_id, TagMatch.image_id == Placement.image_id
    return and_(*(exists().where(*same_image, TagMatch.tag == tag_index) for tag_index in tag_indices))
