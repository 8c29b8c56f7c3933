"""Attribution maps: which regions of an image determine its position or tag. They are computed in the API process."""

from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..core import limits
from ..core.arrays import Blocks, Vector
from ..core.digests import compute_digest
from ..core.distances import compute_distances
from ..core.errors import ImageError, InputError
from ..core.schemas.search import Box, Explanation
from ..core.validation import normalize_tag
from ..db.features import find_imported_extractors
from ..db.models import get_collection, get_model, get_tagger
from ..formats.images import regions
from ..formats.images.decoder import decode_image
from ..learning.ensemble import Ensemble
from ..models import attribution, extractor_spec
from ..reports import heatmap
from . import inference
from .context import AppContext, Upload
from .images import find_image
from .tags import get_model_warning


@dataclass(frozen=True)
class QueryImage:
    """The image of an explanation or a region search: an upload or a stored image."""

    name: str
    data: bytes
    is_stored: bool

    @contextmanager
    def prefix_errors(self) -> Iterator[None]:
        """Prefix the message of an ImageError raised in the block with the image's name."""
        try:
            yield
        except ImageError as error:
            raise ImageError(f"{self.name}: {error}") from error


@dataclass(frozen=True)
class AttributionTarget:
    """The scalar function of an image's features that an attribution map explains."""

    kind: Literal["position", "dimension", "tag", "likeness"]
    label: str | None
    model_number: int
    extractor_ids: list[int]
    model: Any
    block_names: list[str]
    """The names of the extracted blocks that the model reads."""
    score: Callable[[Any, Blocks], Vector]
    warning: str | None = None


def explain_image(
    context: AppContext,
    collection_name: str,
    image: Upload | str,
    *,
    dimension: str | None,
    tag: str | None,
    like: Upload | str | None,
    draw: bool,
) -> Explanation:
    """Return the attribution map of `image` for at most one of `dimension`, `tag` and `like`.

    With `draw`, the result includes the map as a base64-encoded PNG.
    """
    if sum(option is not None for option in (dimension, tag, like)) > 1:
        raise InputError(
            "a map shows one thing: give a dimension, a tag or an image to be like, not several."
        )
    target = (
        build_tag_target(context, collection_name, tag)
        if tag
        else build_space_target(context, collection_name, dimension, like)
    )
    query_image = read_query_image(context, collection_name, image)
    region_features = extract_region_features(context, query_image, target.extractor_ids)
    whole_image_blocks = region_features.list_global_blocks(target.block_names)
    attribution_map = attribution.compute_attribution(region_features, target.model, target.score)
    width, height = regions.read_upright_size(query_image.data, region_features.picture.pixels.shape[1::-1])
    left, top, right, bottom = heatmap.convert_box_to_pixels(
        attribution_map.box, attribution_map.cells.shape, (width, height)
    )
    return Explanation(
        image=query_image.name,
        model=target.model_number,
        target=target.kind,
        label=target.label,
        value=attribution_map.value,
        width=width,
        height=height,
        cells=attribution_map.cells.tolist(),
        box=Box(left=left, top=top, right=right, bottom=bottom),
        box_score=float(attribution_map.cells[attribution_map.box].sum()),
        held=whole_image_blocks,
        warning=target.warning,
        png=b64encode(
            heatmap.draw_heatmap(
                decode_image(query_image.data, heatmap.HEATMAP_SIDE),
                attribution_map.cells,
                attribution_map.box,
            )
        ).decode()
        if draw
        else None,
    )


def read_query_image(context: AppContext, collection_name: str, source: Upload | str) -> QueryImage:
    """Read `source`, which is an upload or the name of a stored image."""
    if isinstance(source, Upload):
        return QueryImage(source.name, source.read(limits.MAX_IMAGE_BYTES), is_stored=False)
    with context.database.begin_read() as session:
        image, _ = find_image(session, get_collection(session, collection_name), source)
    return QueryImage(image.name, context.read_image_bytes(image.digest), is_stored=True)


def extract_region_features(
    context: AppContext, query_image: QueryImage, extractor_ids: Sequence[int]
) -> attribution.RegionFeatures:
    """Return the region features of `query_image`. Raise InputError if it lacks a required imported vector."""
    with context.database.begin_read() as session:
        imported = find_imported_extractors(session, extractor_ids)
    digest = compute_digest(query_image.data)
    rows = inference.read_stored_rows(context, [digest], imported)
    for version, name in imported.items():
        if (digest, version) not in rows:
            raise InputError(
                f'{query_image.name}: the model uses the imported features "{name}", and it has none.'
            )
    extractors = [
        (context.get_extractor_spec(extractor_id), context.load_extractor(extractor_id))
        for extractor_id in extractor_ids
        if extractor_id not in imported
    ]
    with query_image.prefix_errors():
        return attribution.RegionFeatures(
            extractor_spec.decode_to_picture(query_image.data),
            extractors,
            inference.build_feature_blocks(context, rows, [digest], imported),
        )


def build_space_target(
    context: AppContext, collection_name: str, dimension: str | None, like: Upload | str | None
) -> AttributionTarget:
    """Return the active model's target: the coordinate on `dimension`, or the negative distance to the image `like`.

    If both are None, the target is the distance from the anchors' centre.
    """
    with context.database.begin_read() as session:
        model = get_model(session, get_collection(session, collection_name))
    space = context.load_model(model.key).space
    if dimension is not None:
        if dimension not in space.dimensions:
            raise InputError(f'there is no dimension "{dimension}". They are: {", ".join(space.dimensions)}.')
        kind, label, point = "dimension", dimension, np.array(space.dimensions) == dimension
    elif like is not None:
        reference_image = read_query_image(context, collection_name, like)
        blocks = extract_region_features(context, reference_image, model.extractors).blocks
        kind, label, point = "likeness", reference_image.name, space.ensemble.predict(blocks)[0]
    else:
        kind, label, point = "position", None, space.ensemble.centre

    def compute_scores(ensemble: Ensemble, blocks: Blocks) -> Vector:
        positions = ensemble.predict(blocks)
        if kind == "dimension":
            return positions @ point
        if kind == "likeness":
            return -compute_distances(positions, point, space.measure)
        return compute_distances(positions, point, "euclidean")

    return AttributionTarget(
        kind,
        label,
        model.number,
        model.extractors,
        space.ensemble,
        space.ensemble.blocks,
        compute_scores,
        get_model_warning(model),
    )


def build_tag_target(context: AppContext, collection_name: str, tag: str) -> AttributionTarget:
    """Return the decision value of `tag` as a target. A probability would saturate near 0 and 1."""
    with context.database.begin_read() as session:
        model = get_tagger(session, get_collection(session, collection_name))
    tagger = context.load_tagger(model.key)
    column = {normalize_tag(name): index for index, name in enumerate(tagger.tags)}.get(normalize_tag(tag))
    if column is None:
        raise InputError(f'there is no tag "{tag}". The tags are: {", ".join(tagger.tags)}.')
    block_names = [source.block for source in tagger.sources.values()]

    def compute_scores(tagger: Any, blocks: Blocks) -> Vector:
        return tagger.decision_function(blocks)[:, column]

    return AttributionTarget(
        "tag", tagger.tags[column], model.number, model.extractors, tagger, block_names, compute_scores
    )
