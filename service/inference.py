"""Feature extraction and inference: from an image's bytes to feature rows, blocks, placements and tags.

API requests and worker jobs share these functions, so that both compute the same results.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sqlalchemy.orm import Session

from ..core import limits
from ..core.arrays import Matrix, Vector
from ..core.digests import compute_digest
from ..core.errors import ImageError, InputError, NotFoundError
from ..core.schemas.base import Failure
from ..core.schemas.images import Placements
from ..core.settings import count_usable_cores
from ..db.features import find_imported_extractors, read_features, write_features
from ..db.images import get_images_by_name, list_valid_images
from ..db.models import get_collection, get_model, lock_collection
from ..db.placements import NewPlacement, NewTagging
from ..db.tables import Image, Model
from ..features.extractor import Loaded
from ..learning.classification import UNKNOWN
from ..models.extractor_spec import ExtractorSpec, decode_to_picture
from .context import AppContext, Upload
from .images import describe_placement

FeatureRows = Mapping[tuple[str, int], bytes]
"""Encoded features, keyed by image digest and extractor id."""

_MISSING_VECTOR_MESSAGE = (
    'the model uses the imported features "{}", and these bytes have no vector there. '
    "Add the image, then import its vector."
)


class ExtractionResult(NamedTuple):
    """The result of `extract_missing_features`."""

    rows: FeatureRows
    """The stored and the newly extracted features."""
    new_rows: FeatureRows
    """The newly extracted features, which the caller stores."""
    causes: dict[str, str]
    """The error message for each digest that cannot be read or decoded."""
    lost_digests: list[str]
    """The digests in `causes` whose bytes were not found."""


@dataclass(frozen=True)
class PresentAnchors:
    """Anchor images with their (n_anchors, n_dimensions) `positions` and (n_anchors,) `radius`."""

    images: list[Image]
    positions: Matrix
    radius: Vector


def extract_rows(data: bytes, extractors: Iterable[tuple[ExtractorSpec, Loaded]]) -> list[bytes]:
    """Return one row per extractor for an encoded image, rounded as stored features are.

    `data` is decoded once, even if `extractors` is empty, so that a corrupt image raises ImageError.
    """
    picture = decode_to_picture(data)
    return [spec.serialize_blocks(extractor.extract(picture)) for spec, extractor in extractors]


def extract_keyed_rows(
    context: AppContext, digest: str, data: bytes, extractor_ids: Sequence[int]
) -> FeatureRows:
    """Return `extract_rows` for the stored extractors in `extractor_ids`, keyed by digest and extractor."""
    rows = extract_rows(
        data,
        (
            (context.get_extractor_spec(extractor_id), context.load_extractor(extractor_id))
            for extractor_id in extractor_ids
        ),
    )
    return {(digest, extractor_id): row for extractor_id, row in zip(extractor_ids, rows, strict=True)}


def extract_missing_features(
    context: AppContext,
    digests: Iterable[str],
    extractor_ids: Sequence[int],
    imported_ids: Collection[int],
    *,
    always_decode: bool = False,
    thread_count: int | None = None,
    progress: Callable[[], None] = lambda: None,
) -> ExtractionResult:
    """Read the stored features of `digests` and extract the missing ones, except those of `imported_ids`.

    `always_decode` also decodes images that lack nothing. Without `thread_count`, the calling thread
    does the work. `progress` is called after each image that is read.
    """
    digests = sorted(set(digests))
    stored = read_stored_rows(context, digests, extractor_ids)
    computed_ids = sorted(set(extractor_ids) - set(imported_ids))
    missing_ids = {
        digest: [extractor_id for extractor_id in computed_ids if (digest, extractor_id) not in stored]
        for digest in digests
    }
    pending_digests = [digest for digest in digests if always_decode or missing_ids[digest]]
    causes, lost_digests = {}, []

    def extract_image(digest: str) -> FeatureRows:
        rows = {}
        try:
            rows = extract_keyed_rows(context, digest, context.read_image_bytes(digest), missing_ids[digest])
        except ImageError as error:
            causes[digest] = str(error)
        except NotFoundError as error:
            causes[digest] = str(error)
            lost_digests.append(digest)
        progress()
        return rows

    if thread_count is None:
        results = [extract_image(digest) for digest in pending_digests]
    else:
        # Loaded before the threads start, so that they share one network.
        for extractor_id in {
            extractor_id
            for digest_extractor_ids in missing_ids.values()
            for extractor_id in digest_extractor_ids
        }:
            context.load_extractor(extractor_id)
        with ThreadPoolExecutor(thread_count) as executor:
            results = list(executor.map(extract_image, pending_digests))
    new_rows = {key: row for rows in results for key, row in rows.items()}
    return ExtractionResult({**stored, **new_rows}, new_rows, causes, lost_digests)


def read_stored_rows(
    context: AppContext, digests: Sequence[str], extractor_ids: Iterable[int]
) -> FeatureRows:
    """Return the stored features of `digests` for `extractor_ids`. Missing rows are omitted."""
    with context.database.begin_read() as session:
        return {
            (digest, extractor_id): row
            for extractor_id in extractor_ids
            for digest, row in read_features(session, extractor_id, digests).items()
        }


def build_feature_blocks(
    context: AppContext, rows: FeatureRows, digests: Sequence[str], extractor_ids: Iterable[int]
) -> dict[str, Matrix]:
    """Decode `rows` into one array per block name, whose first axis follows `digests`."""
    blocks = {}
    for extractor_id in extractor_ids:
        blocks |= context.get_extractor_spec(extractor_id).deserialize_blocks(
            [rows[digest, extractor_id] for digest in digests]
        )
    return blocks


def compute_placements(
    context: AppContext, model: Model, images: Sequence[Image], rows: FeatureRows
) -> list[NewPlacement]:
    """Return the placements of `images` under `model`, from their features in `rows`.

    An anchor gets its judged position instead of the prediction.
    """
    if not images:
        return []
    trained = context.load_model(model.key)
    prediction = trained.space.place(
        build_feature_blocks(context, rows, [image.digest for image in images], model.extractors)
    )
    placements = []
    for index, image in enumerate(images):
        anchor_index = trained.anchors.row_indices.get((image.name, image.digest))
        position = (
            prediction.positions[index] if anchor_index is None else trained.anchors.positions[anchor_index]
        )
        radius = float(
            prediction.radius[index] if anchor_index is None else trained.anchors.radius[anchor_index]
        )
        placements.append(
            NewPlacement(
                image_id=image.id,
                position=position,
                point=prediction.points[index],
                anchor=anchor_index is not None,
                radius=None if math.isnan(radius) else radius,
                novelty=float(prediction.novelty[index]),
            )
        )
    return placements


def compute_taggings(
    context: AppContext, model: Model, images: Sequence[Image], rows: FeatureRows
) -> list[NewTagging]:
    """Return the tag probabilities of `images` under the tag `model`. A known label overrides the prediction."""
    if not images:
        return []
    tagger = context.load_tagger(model.key)
    blocks = build_feature_blocks(context, rows, [image.digest for image in images], model.extractors)
    taggings = []
    for image, probabilities in zip(images, tagger.predict_probabilities(blocks), strict=True):
        label_row = tagger.row_indices.get((image.name, image.digest))
        if label_row is not None:
            probabilities = np.where(
                tagger.labels[label_row] == UNKNOWN, probabilities, tagger.labels[label_row]
            )
        taggings.append(NewTagging(image.id, probabilities.tolist(), label_row is not None))
    return taggings


def place_images(context: AppContext, collection_name: str, uploads: Sequence[Upload]) -> Placements:
    """Place `uploads` under the collection's active model, without storing them."""
    with context.database.begin_read() as session:
        model = get_model(session, get_collection(session, collection_name))
    placements, failures = place_uploads(context, model, uploads)
    return Placements(
        placements=[describe_placement(name, model, placement) for name, placement in placements],
        failed=failures,
    )


def place_uploads(
    context: AppContext, model: Model, uploads: Sequence[Upload]
) -> tuple[list[tuple[str, NewPlacement]], list[Failure]]:
    """Return the name and placement of each readable upload, and the failures of the others. Nothing is stored."""
    with context.database.begin_read() as session:
        imported = find_imported_extractors(session, model.extractors)
    computed_ids = [extractor_id for extractor_id in model.extractors if extractor_id not in imported]

    def extract_features(data: bytes) -> tuple[str, FeatureRows]:
        digest = compute_digest(data)
        rows = {
            **extract_keyed_rows(context, digest, data, computed_ids),
            **read_stored_rows(context, [digest], imported),
        }
        for version, name in imported.items():
            if (digest, version) not in rows:
                raise InputError(_MISSING_VECTOR_MESSAGE.format(name))
        return digest, rows

    extracted, failures = extract_from_uploads(context, uploads, extract_features)
    # An empty name never matches an anchor, so a query always gets the model's prediction.
    images = [Image(id=0, name="", digest=digest) for _, (digest, _) in extracted]
    rows = {key: row for _, (_, image_rows) in extracted for key, row in image_rows.items()}
    return list(
        zip([name for name, _ in extracted], compute_placements(context, model, images, rows), strict=True)
    ), failures


def extract_from_uploads[T](
    context: AppContext, uploads: Sequence[Upload], extract_features: Callable[[bytes], T]
) -> tuple[list[tuple[str, T]], list[Failure]]:
    """Return the name and `extract_features` result of each readable upload, and the failures of the others."""

    def process_upload(upload: Upload) -> tuple[str, T] | Failure:
        try:
            return upload.name, extract_features(upload.read(limits.MAX_IMAGE_BYTES))
        except InputError as error:
            return Failure(image=upload.name, cause=str(error))

    # The first upload runs alone and loads the network, which the threads then share.
    results = [process_upload(upload) for upload in uploads[:1]]
    if len(uploads) > 1:
        with ThreadPoolExecutor(count_usable_cores(context.settings)) as executor:
            results += executor.map(process_upload, uploads[1:])
    failures = [result for result in results if isinstance(result, Failure)]
    return [result for result in results if not isinstance(result, Failure)], failures


def ensure_features(context: AppContext, images: Sequence[Image], extractor_ids: list[int]) -> FeatureRows:
    """Return the features of `images`, extracting and storing the missing ones. Unreadable images are omitted."""
    with context.database.begin_read() as session:
        imported = find_imported_extractors(session, extractor_ids)
    digests = [image.digest for image in images]
    result = extract_missing_features(
        context, digests, extractor_ids, imported, thread_count=count_usable_cores(context.settings)
    )
    if result.new_rows:
        with context.database.begin_write() as session:
            lock_collection(session, images[0].collection_id)
            valid_digests = {
                image.digest for image in list_valid_images(session, [image.id for image in images])
            }
            write_features(
                session, {key: row for key, row in result.new_rows.items() if key[0] in valid_digests}
            )
    return result.rows


def read_present_anchors(context: AppContext, session: Session, model: Model) -> PresentAnchors:
    """Return the anchors of `model` that the collection still has with the same digest, sorted by image id.

    They are the only images whose positions an inactive model is guaranteed to know.
    """
    anchors = context.load_model(model.key).anchors
    named_images = get_images_by_name(session, model.collection_id, anchors.names).values()
    images = sorted(
        (image for image in named_images if (image.name, image.digest) in anchors.row_indices),
        key=lambda image: image.id,
    )
    rows = np.array([anchors.row_indices[image.name, image.digest] for image in images], int)
    return PresentAnchors(images, anchors.positions[rows], anchors.radius[rows])
