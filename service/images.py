"""Lookup and listing of stored images, and their thumbnails."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from ..core.errors import ImageError, InputError, NotFoundError
from ..core.metadata import parse_cells
from ..core.schemas import images as images_module
from ..core.schemas.images import ImageInfo, ImagePage, ImageState
from ..core.validation import normalize_image_name
from ..db.annotations import read_metadata_cells
from ..db.images import get_images_by_name, read_image_names
from ..db.models import get_collection
from ..db.placements import NewPlacement, build_placement_join
from ..db.tables import Collection, Image, Model, Placement
from ..formats import image_names as image_names_module
from ..formats.images.decoder import make_thumbnail
from ..storage.object_store import get_thumbnail_key
from .context import AppContext
from .status import explain_missing_vectors
from .tags import get_model_warning, read_image_tags

_MAX_IMAGES_FOR_SUGGESTION = 50_000

_THUMBNAIL_THREAD_COUNT = 2
_LARGE_IMAGE_BYTES = 16 * 2**20
_LARGE_IMAGE_LOCK = threading.Lock()


def describe_placement(
    name: str, model: Model, placement: Placement | NewPlacement
) -> images_module.Placement:
    """Return the API representation of the placement of image `name` under `model`."""
    dimensions = model.summary["dimensions"]
    return images_module.Placement(
        image=name,
        model=model.number,
        coordinates=dict(zip(dimensions, placement.position.tolist(), strict=True)),
        origin="anchor" if placement.anchor else "placed",
        radius=placement.radius,
        novelty=placement.novelty,
        warning=get_model_warning(model),
    )


def find_image(session: Session, collection: Collection, name: str) -> tuple[Image, Placement | None]:
    """Return the image `name` and its placement under the active model, if it has one.

    Raise NotFoundError if there is no such image; the message suggests the closest name unless the collection is large.
    """
    row = session.execute(
        _select_with_placements(collection).where(Image.name == normalize_image_name(name))
    ).first()
    if row is not None:
        return row[0], row[1]
    cause = f'no image is named "{name}".'
    if collection.images <= _MAX_IMAGES_FOR_SUGGESTION:
        try:
            name_index = image_names_module.NameIndex(read_image_names(session, collection.id))
            cause += f' The closest is "{name_index.resolve(name)}".'
        except InputError as error:
            cause = str(error)
    raise NotFoundError(cause)


def get_image(context: AppContext, collection_name: str, name: str) -> ImageInfo:
    """Return the state, placement, tags and metadata of the image `name`."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        return _describe_images(session, collection, [find_image(session, collection, name)])[0]


def list_images(
    context: AppContext, collection_name: str, state: ImageState | None, after: str, limit: int
) -> ImagePage:
    """Return up to `limit` images whose names sort after `after`, in name order, optionally filtered by `state`."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        query = _select_with_placements(collection).order_by(Image.name).limit(limit + 1)
        if after:
            query = query.where(Image.name > normalize_image_name(after))
        if state == "waiting" and not _has_waiting_images(session, collection):
            return ImagePage(images=[], next=None)
        if state is not None:
            query = query.where(Image.failed == (state == "failed"))
            query = query.where(
                Placement.image_id.is_not(None) if state == "placed" else Placement.image_id.is_(None)
            )
        images = _describe_images(session, collection, session.execute(query).all())
    return ImagePage(images=images[:limit], next=images[limit - 1].image if len(images) > limit else None)


def _has_waiting_images(session: Session, collection: Collection) -> bool:
    """Return True if an image awaits placement. This uses the counters, because no index covers unplaced images."""
    model = session.get(Model, collection.active_model or 0)
    return collection.count_waiting_images(model.placed if model else 0) > 0


def _select_with_placements(collection: Collection) -> Select[Any, Any]:
    """Return a query for the collection's images, outer-joined with their placements under the active model."""
    query = select(Image, Placement).outerjoin(Placement, build_placement_join(collection.active_model))
    return query.where(Image.collection_id == collection.id)


def _describe_images(session: Session, collection: Collection, rows: Sequence[Any]) -> list[ImageInfo]:
    """Return an ImageInfo for each (image, placement or None) pair in `rows`."""
    model = session.get(Model, collection.active_model or 0)
    unplaced_digests = [image.digest for image, placement in rows if placement is None]
    causes = explain_missing_vectors(session, model, unplaced_digests) if model and unplaced_digests else {}
    tags = read_image_tags(session, collection, [image.id for image, _ in rows])
    cells = read_metadata_cells(session, collection, [image.name for image, _ in rows])
    return [
        ImageInfo(
            image=image.name,
            digest=image.digest,
            state="failed" if image.failed else "placed" if placement else "waiting",
            cause=image.cause or causes.get(image.digest),
            placement=describe_placement(image.name, model, placement) if model and placement else None,
            tags=tags.get(image.id),
            metadata=parse_cells(collection.metadata_columns, cells.get(image.name, ())),
        )
        for image, placement in rows
    ]


def get_image_by_key(context: AppContext, collection_name: str, key: int | str) -> Image:
    """Return the image whose id (as the map sends it) or name is `key`. Raise NotFoundError if there is none."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        if isinstance(key, int):
            image = session.get(Image, key)
        else:
            image = next(
                iter(get_images_by_name(session, collection.id, [normalize_image_name(key)]).values()), None
            )
    if image is None or image.collection_id != collection.id:
        raise NotFoundError(f'the collection "{collection.name}" has no image {key}.')
    return image


def load_thumbnail(context: AppContext, digest: str) -> bytes | None:
    """Return an image's JPEG thumbnail, which is stored on first use, or None if the image is missing or unreadable."""
    with suppress(NotFoundError):
        return context.store.get(get_thumbnail_key(digest))
    with suppress(NotFoundError, ImageError), ExitStack() as lock_stack:

        def lock_if_large(size: int) -> None:
            lock_stack.close()
            if size >= _LARGE_IMAGE_BYTES:
                lock_stack.enter_context(_LARGE_IMAGE_LOCK)

        # A page requests dozens concurrently, but only one image of hundreds of megabytes may be in memory.
        lock_stack.enter_context(_LARGE_IMAGE_LOCK)
        data = context.read_image_bytes(digest, lock_if_large)
        if len(data) < _LARGE_IMAGE_BYTES:
            lock_stack.close()
        jpeg = make_thumbnail(data)
        del data
        context.store.put(get_thumbnail_key(digest), jpeg)
        return jpeg


def load_thumbnails(context: AppContext, collection_id: int, names: Sequence[str]) -> dict[str, bytes]:
    """Return the JPEG thumbnails of the images in `names`, keyed by name. Images without one are omitted."""
    with context.database.begin_read() as session:
        images = get_images_by_name(session, collection_id, names)
    with ThreadPoolExecutor(_THUMBNAIL_THREAD_COUNT) as executor:
        jpegs = executor.map(lambda image: load_thumbnail(context, image.digest), images.values())
        return {name: jpeg for name, jpeg in zip(images, jpegs, strict=True) if jpeg}
