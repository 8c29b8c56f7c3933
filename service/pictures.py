"""Perceptual fingerprints, which keep judgments attached to the judged picture when an image's bytes change."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ..core.errors import ImageError, NotFoundError, SetupError
from ..db import pictures
from ..db.models import lock_collection
from ..features import fingerprints as fingerprinting
from .context import AppContext

_FINGERPRINT_BATCH_SIZE = 100


def compute_fingerprints(
    read_bytes: Callable[[str], bytes],
    digests: Iterable[str],
    ignored_errors: tuple[type[Exception], ...] = (),
) -> dict[str, bytes]:
    """Return each digest's fingerprint.

    It is empty if the bytes are gone, cannot be decoded, or reading them raises one of `ignored_errors`.
    """
    fingerprints = {}
    for digest in digests:
        try:
            fingerprints[digest] = fingerprinting.compute_fingerprint(read_bytes(digest))
        except (ImageError, NotFoundError, *ignored_errors):
            fingerprints[digest] = b""
    return fingerprints


def store_source_fingerprints(context: AppContext, source_id: int) -> bool:
    """Fingerprint some judged images of an in-place source, whose bytes may vanish. Return True if there were any."""
    with context.database.begin_read() as session:
        digests = pictures.list_missing_source_fingerprints(session, source_id, _FINGERPRINT_BATCH_SIZE)
    if fingerprints := compute_fingerprints(context.read_image_bytes, digests):
        with context.database.begin_write() as session:
            pictures.write_fingerprints(session, fingerprints)
    return bool(fingerprints)


def transfer_judgments_to_copies(
    context: AppContext, collection_id: int, names: Sequence[str] | None = None
) -> None:
    """Attach a judged picture's judgments to the re-saved or resized copy that now has its name.

    `names` limits the work to those images.
    """
    with context.database.begin_read() as session:
        replaced = pictures.list_replaced_pictures(session, collection_id, names)
        digests = sorted({digest for _, *pair in replaced for digest in pair})
        fingerprints = pictures.read_fingerprints(session, digests)
    if not replaced:
        return

    fingerprints |= compute_fingerprints(context.read_image_bytes, set(digests) - fingerprints.keys())
    copies = [
        (name, old_digest, new_digest)
        for name, old_digest, new_digest in replaced
        if fingerprints[old_digest]
        and fingerprints[new_digest]
        and fingerprinting.is_same_picture(fingerprints[old_digest], fingerprints[new_digest])
    ]
    if copies:
        with context.database.begin_write() as session:
            lock_collection(session, collection_id)
            pictures.move_judgments(session, collection_id, copies)
            pictures.write_fingerprints(
                session, {new_digest: fingerprints[new_digest] for _, _, new_digest in copies}
            )
            pictures.delete_unused_fingerprints(session)


def group_copies(context: AppContext, digests: Sequence[str]) -> list[list[int]]:
    """Return the groups of two or more indices into `digests` that show the same picture.

    An image whose bytes cannot be read is a copy only of an image with the same digest.
    """
    unique_digests = list(dict.fromkeys(digests))
    computed = compute_fingerprints(
        context.read_image_bytes, unique_digests if len(unique_digests) > 1 else (), (SetupError,)
    )
    fingerprints = {digest: fingerprint for digest, fingerprint in computed.items() if fingerprint}
    labels = dict(
        zip(fingerprints, fingerprinting.group_same_pictures(list(fingerprints.values())), strict=True)
    )
    groups = defaultdict(list)
    for index, digest in enumerate(digests):
        groups[labels.get(digest, digest)].append(index)
    return [indices for indices in groups.values() if len(indices) > 1]
