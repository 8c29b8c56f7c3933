"""Queries for collections and their numbered models, including which model is active.

Functions that change models expect the collection to be locked.
"""

from typing import Any

from sqlalchemy import ColumnElement, delete, func, select
from sqlalchemy.orm import Session

from ..core.errors import ConflictError, NotFoundError
from ..core.validation import normalize_collection_name
from .engine import build_upsert
from .tables import Collection, Image, Job, Model, ModelKind


def find_collection(session: Session, name: str) -> Collection | None:
    """Return the collection called `name`, or None."""
    return session.scalar(select(Collection).where(Collection.name == normalize_collection_name(name)))


def get_collection(session: Session, name: str) -> Collection:
    """Return the collection called `name`. Raise NotFoundError if there is none."""
    collection = find_collection(session, name)
    if collection is None:
        raise NotFoundError(f'no collection is named "{name}". Adding images to it creates it.')
    return collection


def lock_collection(session: Session, collection_id: int) -> Collection:
    """Lock the collection's row until the transaction ends, and return it with reloaded attributes."""
    query = select(Collection).where(Collection.id == collection_id).with_for_update(key_share=True)
    return session.scalars(query.execution_options(populate_existing=True)).one()


def lock_collection_by_name(session: Session, name: str, create: bool = False) -> Collection:
    """Lock and return the collection called `name`. With `create`, insert it first if it does not exist."""
    if create and find_collection(session, name) is None:
        session.execute(
            build_upsert(session, Collection)
            .values(name=normalize_collection_name(name))
            .on_conflict_do_nothing()
        )
    return lock_collection(session, get_collection(session, name).id)


def is_model_of_kind(collection: Collection, kind: str) -> ColumnElement[bool]:
    """Return the condition that a `Model` belongs to `collection` and has `kind`."""
    return (Model.collection_id == collection.id) & (Model.kind == kind)


def get_model(session: Session, collection: Collection, number: int | None = None) -> Model:
    """Return the collection's space model with `number`, or by default the active one."""
    if number is not None:
        model = session.scalar(
            select(Model).where(is_model_of_kind(collection, ModelKind.SPACE), Model.number == number)
        )
        if model is None:
            raise NotFoundError(f'the collection "{collection.name}" has no model {number}.')
        return model
    if collection.active_model is None:
        raise ConflictError(
            f'the collection "{collection.name}" has no model yet. Import judgments and run `kinspace train`.'
        )
    return session.get_one(Model, collection.active_model)


def get_tagger(session: Session, collection: Collection) -> Model:
    """Return the collection's active tag model. Raise ConflictError if there is none."""
    if collection.active_tagger is None:
        raise ConflictError(
            f'the collection "{collection.name}" has no tags yet. Run `kinspace tag` with a table of labels.'
        )
    return session.get_one(Model, collection.active_tagger)


def create_model(
    session: Session,
    collection: Collection,
    kind: str,
    *,
    key: str,
    extractor_ids: list[int],
    summary: dict[str, Any],
    unit: float,
) -> Model:
    """Insert and return an inactive model with the collection's next number for `kind`."""
    last_number = (
        session.scalar(select(func.max(Model.number)).where(is_model_of_kind(collection, kind))) or 0
    )
    model = Model(
        collection_id=collection.id,
        kind=kind,
        number=last_number + 1,
        key=key,
        extractors=extractor_ids,
        summary=summary,
        unit=unit,
    )
    session.add(model)
    session.flush()
    return model


def explain_withheld_activation(session: Session, collection: Collection, model: Model) -> str | None:
    """Return why `model` must not be activated by default: it learned nothing, and would replace one that did."""
    if model.kind != ModelKind.SPACE or model.summary["learned"]:
        return None
    for model_id in filter(None, (collection.next_model, collection.active_model)):
        if (incumbent := session.get_one(Model, model_id)).summary["learned"]:
            return (
                f"model {model.number} is kept but not active, because it learned nothing and model "
                f"{incumbent.number} did. `kinspace activate {model.number}` activates it anyway."
            )
    return None


def start_backfill(session: Session, model: Model) -> None:
    """Start a backfill of `model` over every existing image. Later images get jobs that already include the model."""
    last_image_id = session.scalar(
        select(func.max(Image.id)).where(Image.collection_id == model.collection_id)
    )
    model.backfill_after_id, model.backfill_until_id = 0, last_image_id or 0


def choose_model(session: Session, collection: Collection, model: Model) -> None:
    """Make `model` the one of its kind that becomes active once it has processed the collection's images.

    If it is active already, only the pending activation is cancelled.
    """
    is_active = model.id in (collection.active_model, collection.active_tagger)
    _set_next_model(session, collection, model.kind, None if is_active else model.id)
    if not is_active:
        start_backfill(session, model)


def cancel_activations(session: Session, collection: Collection) -> None:
    """Cancel the pending activation of each kind of model. The active models stay."""
    for kind in ModelKind:
        _set_next_model(session, collection, kind, None)


def activate_if_next(collection: Collection, model: Model) -> bool:
    """Activate `model` if it is the collection's pending model of its kind. Return True if it was activated."""
    if model.id == collection.next_model:
        collection.previous_model = collection.active_model
        collection.active_model, collection.next_model = model.id, None
    elif model.id == collection.next_tagger:
        collection.active_tagger, collection.next_tagger = model.id, None
    else:
        return False
    return True


def _set_next_model(session: Session, collection: Collection, kind: str, model_id: int | None) -> None:
    """Replace the pending model of `kind` with `model_id`, and stop the replaced model's backfill."""
    if kind == ModelKind.TAGS:
        replaced_id, collection.next_tagger = collection.next_tagger, model_id
    else:
        replaced_id, collection.next_model = collection.next_model, model_id
    if replaced_id is not None:
        session.get_one(Model, replaced_id).backfill_until_id = None
        session.execute(delete(Job).where(Job.model_id == replaced_id))
