"""Export of a model's placements, predictions and pairwise distances."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from sqlalchemy import Row, Select, select
from sqlalchemy.orm import Session

from ..core.errors import ConflictError
from ..core.schemas.models import ExportFormat, Selection
from ..core.validation import ExportContent, normalize_image_name
from ..db.columns import decode_vectors, select_encoded
from ..db.engine import iter_batches
from ..db.features import read_features
from ..db.images import get_images_by_name
from ..db.models import get_collection, get_model
from ..db.placements import build_placement_join
from ..db.tables import Collection, Image, Model, Placement
from ..formats.exports import (
    PlacementPage,
    check_distance_matrix_size,
    write_distances,
    write_held_out,
    write_placements,
)
from .context import AppContext
from .imports.readers import ImageSubset
from .inference import build_feature_blocks
from .tags import get_model_warning

_PAGE_SIZE = 5000
_PREDICTION_BATCH_SIZE = 64


def export_placements(
    context: AppContext,
    collection_name: str,
    selection: Selection,
    format: ExportFormat,
    output_file: BinaryIO,
) -> str | None:
    """Write the placements of the selected images, skipping unplaced ones. Return the model's warning, if any."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        model = get_model(session, collection, selection.model)
        _require_placements(collection, model)
        write_placements(
            output_file,
            format,
            model.summary["dimensions"],
            iter_placement_pages(session, model, selection.images),
        )
    return get_model_warning(model)


def export_subset(
    context: AppContext,
    collection_name: str,
    content: ExportContent,
    model_number: int | None,
    subset: ImageSubset,
    format: ExportFormat,
    output_file: BinaryIO,
) -> str | None:
    """Write `content` for the images in `subset` to `output_file`. Return the model's warning, if any."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        model = get_model(session, collection, model_number)
        dimensions = model.summary["dimensions"]
        if content == "held-out":
            anchors = context.load_model(model.key).anchors
            names = subset.resolve_anchors(anchors.names, model.number)
            row_by_name = {name: row for row, name in enumerate(anchors.names)}
            rows = [row_by_name[name] for name in names]
            write_held_out(
                output_file, format, dimensions, names, anchors.positions[rows], anchors.held_out[rows]
            )
            return get_model_warning(model)
        _require_placements(collection, model)
        if content == "distances":
            check_distance_matrix_size(subset.estimate_size(model.placed), format)
        selected_names = subset.resolve_images(session, collection)
        pages = (
            iter_placement_pages(session, model, None)
            if selected_names is None
            else _iter_pages_in_order(session, model, selected_names)
        )
        if content == "distances":
            write_distances(output_file, format, pages, model.by_dot_product)
        elif content == "predicted":
            write_placements(
                output_file,
                format,
                dimensions,
                (_predict_anchors(context, session, model, page) for page in pages),
            )
        else:
            write_placements(output_file, format, dimensions, pages)
    return get_model_warning(model)


def _require_placements(collection: Collection, model: Model) -> None:
    """Raise ConflictError unless `model` is the active or the previous model."""
    if model.id not in (collection.active_model, collection.previous_model):
        raise ConflictError(
            f"model {model.number} is neither active nor the previous one, so it has no placements."
        )


def iter_placement_pages(
    session: Session, model: Model, names: Sequence[str] | None
) -> Iterator[PlacementPage]:
    """Yield the placements of the images in `names`, or of all images if it is None, sorted by name."""
    query, connection = _select_placements(model).order_by(Image.name), session.connection()
    if names is None:
        row_batches = connection.execute(query.execution_options(yield_per=_PAGE_SIZE)).partitions()
    else:
        sorted_names = sorted(set(map(normalize_image_name, names)))
        row_batches = (
            connection.execute(query.where(Image.name.in_(batch))).all()
            for batch in iter_batches(sorted_names, _PAGE_SIZE)
        )
    yield from map(_build_page, filter(None, row_batches))


def _iter_pages_in_order(session: Session, model: Model, names: Sequence[str]) -> Iterator[PlacementPage]:
    """Yield the placements in the order of `names`. Raise ConflictError if one of the images has no placement."""
    for batch in iter_batches(names, _PAGE_SIZE):
        rows = {
            row.name: row for row in session.execute(_select_placements(model).where(Image.name.in_(batch)))
        }
        if unplaced_names := [name for name in batch if name not in rows]:
            raise ConflictError(
                f'model {model.number} has not placed "{unplaced_names[0]}". '
                "The image is waiting or has failed; `kinspace status` counts both."
            )
        yield _build_page([rows[name] for name in batch])


def _select_placements(model: Model) -> Select:
    query = select(
        Image.name, select_encoded(Placement.position), Placement.anchor, Placement.radius, Placement.novelty
    )
    return query.join(Placement, build_placement_join(model.id)).where(
        Image.collection_id == model.collection_id
    )


def _build_page(rows: Sequence[Row]) -> PlacementPage:
    images, positions, anchors, radius, novelty = zip(*rows, strict=True)
    return PlacementPage(
        images=list(images),
        coordinates=decode_vectors(positions),
        origins=["anchor" if anchor else "placed" for anchor in anchors],
        radius=np.array(radius, float),
        novelty=np.array(novelty, float),
    )


def _predict_anchors(
    context: AppContext, session: Session, model: Model, page: PlacementPage
) -> PlacementPage:
    """Return `page` with the model's prediction for each anchor, whose stored placement is its judged position."""
    coordinates, radius = page.coordinates.copy(), page.radius.copy()
    anchor_rows = [row for row, origin in enumerate(page.origins) if origin == "anchor"]
    for rows in map(list, iter_batches(anchor_rows, _PREDICTION_BATCH_SIZE)):
        names = [page.images[row] for row in rows]
        images = get_images_by_name(session, model.collection_id, names)
        digests = [images[name].digest for name in names]
        features = {
            (digest, extractor_id): blocks
            for extractor_id in model.extractors
            for digest, blocks in read_features(session, extractor_id, digests).items()
        }
        prediction = context.load_model(model.key).space.place(
            build_feature_blocks(context, features, digests, model.extractors)
        )
        coordinates[rows], radius[rows] = prediction.positions, prediction.radius
    return replace(page, coordinates=coordinates, radius=radius)
