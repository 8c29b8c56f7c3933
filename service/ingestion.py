"""Image ingestion: store the bytes, then insert the image rows and their jobs in one transaction."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from sqlalchemy.orm import Session

from ..core import limits
from ..core.digests import compute_digest
from ..core.errors import InputError
from ..core.schemas.images import Offer, Receipt
from ..core.validation import normalize_image_name
from ..db.images import begin_uploads, delete_images, end_uploads, get_images_by_name, insert_images
from ..db.jobs import JOB_IS_OPEN, add_image_jobs, count_jobs
from ..db.models import find_collection, get_collection, lock_collection_by_name
from ..db.tables import Collection, Image, Job, QueueName
from ..formats.images.discovery import contains_image, is_image_candidate, make_printable
from ..storage.object_store import get_image_key
from .context import AppContext, Upload
from .pictures import transfer_judgments_to_copies
from .studies.answers import import_studies

_MAX_ARRIVALS_IMAGES = 8
_MAX_ARRIVALS_JOBS = 16
_WRITER_THREAD_COUNT = 4


def add_images(
    context: AppContext,
    collection_name: str,
    uploads: Sequence[Upload],
    replace: bool = False,
    recipe: str | None = None,
) -> list[Receipt]:
    """Add `uploads` to the collection, creating it if needed, and return one receipt per upload, in order.

    If `recipe` is given, its features are extracted on ingestion, so that they are ready for training.
    """
    extractor_ids = context.resolve_recipe(collection_name, recipe)[1] if recipe else []
    receipts: dict[int, Receipt] = {}
    offers: dict[int, Offer] = {}
    digests: dict[str, str] = {}
    for index, upload in enumerate(uploads):
        try:
            name = normalize_image_name(upload.name)
            if not (is_image_candidate(name) and contains_image(name, upload.file)):
                receipts[index] = Receipt(image=name, status="skipped")
                continue
            offer = Offer(image=name, digest=compute_digest(upload.read(limits.MAX_IMAGE_BYTES)))
            if digests.setdefault(offer.image, offer.digest) != offer.digest:
                raise InputError("an earlier file in this request has the same name.")
            offers[index] = offer
        except InputError as error:
            receipts[index] = Receipt(image=make_printable(upload.name), status="refused", cause=str(error))

    receipts |= zip(
        offers, check_offers(context, collection_name, list(offers.values()), replace), strict=True
    )
    accepted_offers = {
        index: offer for index, offer in offers.items() if receipts[index].status in ("added", "replaced")
    }
    if accepted_offers:
        store_image_bytes(
            context,
            {
                offer.digest: partial(uploads[index].read, limits.MAX_IMAGE_BYTES)
                for index, offer in accepted_offers.items()
            },
        )
        if any(receipts[index].status == "replaced" for index in accepted_offers):
            # A study's pending answers refer to the pictures that are being replaced, so import them first.
            with context.database.begin_read() as session:
                collection_id = get_collection(session, collection_name).id
            import_studies(context, collection_id)
        with context.database.begin_write() as session:
            collection = lock_collection_by_name(session, collection_name, create=True)
            digests = {offer.image: offer.digest for offer in accepted_offers.values()}
            receipts_by_name = register_images(
                session, collection, digests, lambda existing: replace, extractors=extractor_ids
            )
        receipts |= {index: receipts_by_name[offer.image] for index, offer in accepted_offers.items()}
        context.runtime.wake()
        if collection.anchors:
            transfer_judgments_to_copies(context, collection.id, list(digests))
    return [receipts[index] for index in range(len(uploads))]


def check_offers(
    context: AppContext, collection_name: str, offers: Sequence[Offer], replace: bool
) -> list[Receipt]:
    """Return the receipts that adding `offers` would produce. Nothing is written."""
    with context.database.begin_read() as session:
        collection = find_collection(session, collection_name)
        names = [normalize_image_name(offer.image) for offer in offers]
        existing_images = get_images_by_name(session, collection.id, names) if collection else {}
    return [
        build_receipt(name, offer.digest, existing_images.get(name), replace)
        for name, offer in zip(names, offers, strict=True)
    ]


def reserve_digests(context: AppContext, digests: Iterable[str]) -> None:
    """Protect the features of `digests` from garbage collection until `register_images` has processed them."""
    with context.database.begin_write() as session:
        begin_uploads(session, digests)


def store_image_bytes(context: AppContext, readers: Mapping[str, Callable[[], bytes]]) -> None:
    """Store the bytes that `readers` return, keyed by digest, and reserve them until `register_images` runs."""
    reserve_digests(context, readers)
    with ThreadPoolExecutor(_WRITER_THREAD_COUNT) as executor:
        list(
            executor.map(lambda digest: context.store.put(get_image_key(digest), readers[digest]()), readers)
        )


def build_receipt(name: str, digest: str, existing: Image | None, replace: bool) -> Receipt:
    """Return the receipt for adding `digest` as `name`, where `existing` is the stored image of that name, if any.

    A failed image does not reserve its name, so a repaired file overwrites it without `replace`.
    """
    if existing is None or existing.failed:
        return Receipt(image=name, status="added")
    if existing.digest == digest:
        return Receipt(image=name, status="unchanged", id=existing.id)
    if replace:
        return Receipt(image=name, status="replaced")
    cause = "a different image has this name. Keep both with --prefix, or overwrite it with --replace."
    return Receipt(image=name, status="refused", cause=cause)


def register_images(
    session: Session,
    collection: Collection,
    digests: Mapping[str, str],
    may_replace: Callable[[Image], bool],
    in_place: bool = False,
    **job_columns: Any,
) -> dict[str, Receipt]:
    """Insert the images in `digests` and their jobs, and return the receipts. Both mappings are keyed by name.

    The caller holds the collection's lock, and the bytes are already stored or, with `in_place`, in a source.
    `may_replace` says whether an existing image may be overwritten.
    """
    existing_images = get_images_by_name(session, collection.id, list(digests))
    receipts = {
        name: build_receipt(
            name,
            digest,
            existing_images.get(name),
            name in existing_images and may_replace(existing_images[name]),
        )
        for name, digest in digests.items()
    }
    new_digests = {
        name: digests[name] for name, receipt in receipts.items() if receipt.status in ("added", "replaced")
    }
    end_uploads(session, digests.values(), used_digests=set(new_digests.values()))
    delete_images(
        session, collection, [existing_images[name] for name in new_digests if name in existing_images]
    )
    ids_by_name = insert_images(session, collection, new_digests)
    # Without a model, a job would download each image only to verify that it decodes.
    if collection.live_model_ids or not in_place:
        add_image_jobs(
            session,
            collection.id,
            list(ids_by_name.values()),
            _choose_queue(session, len(ids_by_name)),
            **job_columns,
        )
    return receipts | {
        name: receipts[name].model_copy(update={"id": image_id}) for name, image_id in ids_by_name.items()
    }


def _choose_queue(session: Session, image_count: int) -> QueueName:
    """Return the arrivals queue for a small upload while that queue is short, and otherwise the bulk queue."""
    is_interactive = (
        image_count <= _MAX_ARRIVALS_IMAGES
        and count_jobs(session, JOB_IS_OPEN, Job.queue_name == QueueName.ARRIVALS) < _MAX_ARRIVALS_JOBS
    )
    return QueueName.ARRIVALS if is_interactive else QueueName.BULK
