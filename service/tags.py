"""Queries on the active tag model, and the warning for a model that has learned nothing."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement
from sqlalchemy.orm import Session

from ..core.errors import InputError
from ..core.schemas.images import TAG_THRESHOLD, ImageTags, TaggerInfo
from ..core.schemas.metrics import NOT_LEARNED_WARNING
from ..core.validation import normalize_tag
from ..db.models import get_collection, get_tagger
from ..db.placements import has_all_tags, read_probabilities
from ..db.tables import Collection, Model
from .context import AppContext


def get_tags(context: AppContext, collection_name: str) -> TaggerInfo:
    """Return the description of the collection's active tag model."""
    with context.database.begin_read() as session:
        return describe_tagger(get_tagger(session, get_collection(session, collection_name)))


def describe_tagger(model: Model) -> TaggerInfo:
    """Return the API representation of the tag `model`."""
    return TaggerInfo.model_validate(model.summary | {"number": model.number, "tagged": model.placed})


def read_image_tags(
    session: Session, collection: Collection, image_ids: Sequence[int]
) -> dict[int, ImageTags]:
    """Return the tags of those of `image_ids` that the active tag model has tagged, keyed by image id."""
    if collection.active_tagger is None:
        return {}
    model, tags_by_image = get_tagger(session, collection), {}
    for image_id, values in read_probabilities(session, model.id, image_ids).items():
        probabilities = dict(zip(model.tags, values, strict=True))
        tags = [tag for tag, probability in probabilities.items() if probability > TAG_THRESHOLD]
        tags_by_image[image_id] = ImageTags(model=model.number, tags=tags, probabilities=probabilities)
    return tags_by_image


def build_tag_filter(session: Session, collection_id: int, tags: Sequence[str]) -> ColumnElement[bool] | None:
    """Return a SQL condition that selects the placements of images with all of `tags`, or None if `tags` is empty."""
    if not tags:
        return None
    model = get_tagger(session, session.get_one(Collection, collection_id))
    index_by_key = {normalize_tag(tag): index for index, tag in enumerate(model.tags)}
    if unknown_tags := [tag for tag in tags if normalize_tag(tag) not in index_by_key]:
        raise InputError(f'there is no tag "{unknown_tags[0]}". The tags are: {", ".join(model.tags)}.')
    return has_all_tags(model.id, sorted({index_by_key[normalize_tag(tag)] for tag in tags}))


def get_model_warning(model: Model) -> str | None:
    """Return the warning that accompanies every result of `model` if it has learned nothing, or None."""
    return None if model.summary["learned"] else NOT_LEARNED_WARNING
