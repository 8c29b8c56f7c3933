"""Removing images from a collection, and retrying those that failed."""

from collections.abc import Sequence
from contextlib import suppress

from ..core.errors import UnavailableError
from ..core.schemas.images import Removed, Retried
from ..core.validation import normalize_image_name
from ..db.faults import Operation, clear_faults
from ..db.images import (
    clear_read_errors,
    delete_departed_anchors,
    delete_images,
    get_images_by_name,
    read_departed_anchors,
    reset_failed_images,
)
from ..db.jobs import add_image_jobs
from ..db.models import lock_collection_by_name
from ..db.sources import delete_refused_files
from ..db.tables import Image, QueueName
from .context import AppContext
from .garbage_collection import free_unused_image_data
from .images import find_image


def remove_images(context: AppContext, collection_name: str, names: Sequence[str]) -> Removed:
    """Remove the images in `names` atomically. Their judgments remain, and apply again if the images are re-added."""
    unique_names = list(dict.fromkeys(map(normalize_image_name, names)))
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name)
        images = get_images_by_name(session, collection.id, unique_names)
        departed = read_departed_anchors(session, collection.id)
        for name in unique_names:
            if name not in images and name not in departed:
                find_image(session, collection, name)
        delete_images(session, collection, list(images.values()))
        delete_departed_anchors(session, collection.id, [name for name in unique_names if name in departed])
    # The removal is committed. If the store is unavailable, the scheduler frees the data later.
    with suppress(UnavailableError):
        while free_unused_image_data(context) and not context.settings.is_cluster:
            pass
    return Removed(removed=len(unique_names))


def retry_images(context: AppContext, collection_name: str) -> Retried:
    """Requeue the failed and unreadable images, and clear the collection's faults and rejected source files."""
    with context.database.begin_write() as session:
        collection = lock_collection_by_name(session, collection_name)
        image_ids = [
            *reset_failed_images(session, collection),
            *clear_read_errors(session, Image.collection_id == collection.id),
        ]
        clear_faults(session, collection.id, *Operation)
        delete_refused_files(session, collection.id)
        add_image_jobs(session, collection.id, image_ids, QueueName.BULK)
    context.runtime.wake()
    return Retried(images=len(image_ids), first=min(image_ids, default=0), last=max(image_ids, default=0))
