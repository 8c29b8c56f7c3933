"""Search by an uploaded image or by a region of an image, with relevance feedback (Rocchio's method).

The query's features are extracted in the API process.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from ...core import limits
from ...core.arrays import Vector
from ...core.digests import compute_digest
from ...core.distances import compute_distances, get_measure
from ...core.errors import ConflictError, ImageError, InputError
from ...core.schemas.images import Placement
from ...core.schemas.search import Neighbour, Neighbours, SearchParams
from ...core.validation import normalize_image_name
from ...db import tables
from ...db.images import get_images_by_name
from ...db.models import get_collection, get_model
from ...db.placements import NewPlacement, build_placement_join
from ...db.search.searcher import NeighbourQuery
from ...db.tables import Collection, Image, Model
from ...features.image import resample_regions
from ...formats.images import regions
from ..context import AppContext, Upload
from ..explanation import QueryImage, extract_region_features, read_query_image
from ..images import describe_placement, find_image
from ..inference import compute_placements, place_uploads, read_present_anchors
from ..tags import build_tag_filter
from .by_name import begin_search, build_neighbours_result


def search_by_image(
    context: AppContext,
    collection_name: str,
    upload: Upload,
    params: SearchParams,
    model_number: int | None,
    closer: Sequence[str],
) -> Neighbours:
    """Return the neighbours of `upload` under model `model_number`, or under the active model if it is None.

    The query is first moved towards the stored images named in `closer`.
    """
    closer = list(dict.fromkeys(map(normalize_image_name, closer)))
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        model = get_model(session, collection, model_number)
    placements, failures = place_uploads(context, model, [upload])
    if failures:
        raise ImageError(f"{failures[0].image}: {failures[0].cause}")
    name, placement = placements[0]
    query = describe_placement(name, model, placement)
    if model.id != collection.active_model:
        if params.where or params.distinct:
            raise InputError(f"model {model.number} is not active, so its search takes no where or distinct.")
        with context.database.begin_read() as session:
            return build_neighbours_result(
                model, *find_nearest_anchors(context, session, model, query, params.k, params.tags, closer)
            )
    with begin_search(context, collection_name) as searcher:
        if searcher.model.id == model.id:
            query, point = refine_query(searcher.session, searcher.collection, query, placement.point, closer)
            return searcher.find_neighbours([(query, NeighbourQuery(point, searcher.build_filter(params)))])[
                0
            ]
    # Another model became active while the image was placed.
    return search_by_image(context, collection_name, upload, params, model_number, closer)


def search_by_region(
    context: AppContext, collection_name: str, image: Upload | str, region: Upload | str, params: SearchParams
) -> Neighbours:
    """Return the neighbours of a `region` of `image` under the active model.

    `image` is an upload or a stored image's name. `region` is an uploaded mask or a box specification.
    """
    with context.database.begin_read() as session:
        model = get_model(session, get_collection(session, collection_name))
    query_image = read_query_image(context, collection_name, image)
    placement, whole_image_blocks = _place_region(context, model, query_image, region)
    with begin_search(context, collection_name) as searcher:
        if searcher.model.id == model.id:
            stored_images = get_images_by_name(
                searcher.session, model.collection_id, [query_image.name] if query_image.is_stored else []
            )
            query = NeighbourQuery(
                placement.point,
                searcher.build_filter(params),
                stored_images[query_image.name].id if stored_images else None,
            )
            (neighbours,) = searcher.find_neighbours(
                [(describe_placement(query_image.name, model, placement), query)]
            )
            note = (
                f"These blocks describe the whole image, not the region: {', '.join(whole_image_blocks)}."
                if whole_image_blocks
                else None
            )
            return neighbours.model_copy(
                update={"warning": " ".join(filter(None, [neighbours.warning, note])) or None}
            )
    # Another model became active while the region was placed.
    return search_by_region(context, collection_name, image, region, params)


def _place_region(
    context: AppContext, model: Model, query_image: QueryImage, region: Upload | str
) -> tuple[NewPlacement, list[str]]:
    """Return the placement of `region`, and the names of the blocks that describe the whole image instead."""
    region_features = extract_region_features(context, query_image, model.extractors)
    whole_image_blocks = region_features.list_global_blocks(
        context.load_model(model.key).space.ensemble.blocks
    )
    size = regions.read_upright_size(query_image.data, region_features.picture.pixels.shape[1::-1])
    mask_or_box = region.read(limits.MAX_IMAGE_BYTES) if isinstance(region, Upload) else region
    region_mask = (
        regions.parse_box_region(mask_or_box, size)
        if isinstance(mask_or_box, str)
        else regions.decode_mask_region(mask_or_box, size)
    )
    foreground = region_features.picture.foreground
    if not (resample_regions(region_mask, foreground.shape) * foreground).any():
        raise InputError(
            f"{query_image.name}: the region holds only plain background, which the model does not see."
        )
    blocks = {name: block[0] for name, block in region_features.compute_region_blocks(region_mask).items()}
    digest = compute_digest(query_image.data)
    rows = {
        (digest, extractor_id): context.get_extractor_spec(extractor_id).serialize_blocks(blocks)
        for extractor_id in model.extractors
    }
    return compute_placements(context, model, [Image(id=0, name="", digest=digest)], rows)[
        0
    ], whole_image_blocks


def apply_relevance_feedback(query: Any, relevant: Sequence[Any]) -> Vector:
    """Return the mean of `query` and the `relevant` vectors, so each added vector reduces the query's weight."""
    return np.mean([query, *relevant], axis=0)


def replace_coordinates(query: Placement, position: Vector) -> Placement:
    """Return a copy of `query` whose coordinates are `position`, (n_dimensions,)."""
    return query.model_copy(
        update={"coordinates": dict(zip(query.coordinates, position.tolist(), strict=True))}
    )


def refine_query(
    session: Session, collection: Collection, query: Placement, point: Any, closer: Sequence[str]
) -> tuple[Placement, Vector]:
    """Return `query` and its search `point`, both moved towards the images in `closer` under the active model."""
    positions, points = [], []
    for name in closer:
        image, placement = find_image(session, collection, name)
        if placement is None:
            raise ConflictError(f"{image.name} is not placed, so it cannot refine a search.")
        positions.append(placement.position)
        points.append(placement.point)
    return replace_coordinates(
        query, apply_relevance_feedback(list(query.coordinates.values()), positions)
    ), apply_relevance_feedback(point, points)


def find_nearest_anchors(
    context: AppContext,
    session: Session,
    model: Model,
    query: Placement,
    k: int,
    tags: Sequence[str],
    closer: Sequence[str],
) -> tuple[Placement, list[Neighbour]]:
    """Return `query` moved towards the anchors in `closer`, and its `k` nearest anchors that have all `tags`.

    This is the search under an inactive model, which may have no stored placements.
    """
    anchors = read_present_anchors(context, session, model)
    row_by_name = {image.name: row for row, image in enumerate(anchors.images)}
    if unknown_names := [name for name in closer if name not in row_by_name]:
        raise InputError(f"{unknown_names[0]} is not an anchor of model {model.number}.")
    position = apply_relevance_feedback(
        list(query.coordinates.values()), [anchors.positions[row_by_name[name]] for name in closer]
    )
    distances = compute_distances(anchors.positions, position, get_measure(model.by_dot_product))
    names = set(row_by_name)
    if (tag_condition := build_tag_filter(session, model.collection_id, tags)) is not None:
        active_model_id = session.get_one(Collection, model.collection_id).active_model
        names &= set(
            session.scalars(
                select(Image.name)
                .join(tables.Placement, build_placement_join(active_model_id))
                .where(tag_condition)
            )
        )
    hits = sorted((float(distances[row_by_name[name]]), name) for name in names)[:k]
    return replace_coordinates(query, position), [
        Neighbour(image=name, distance=distance) for distance, name in hits
    ]
