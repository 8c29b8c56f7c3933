"""A model's report, as data and as an HTML page."""

import io
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image
from sqlalchemy import select
from sqlalchemy.orm import Session

from ..core.arrays import Tensor
from ..core.errors import ImageError, NotFoundError, SetupError
from ..core.schemas.base import Failure
from ..core.schemas.metrics import Report
from ..core.schemas.models import Selection
from ..db import tables
from ..db.images import get_images_by_name
from ..db.models import get_collection, get_model
from ..db.placements import build_placement_join
from ..db.tables import Collection, Model, Placement
from ..features.extractor import Extractor
from ..features.registry import get_extractor_class
from ..models.artifacts import TrainedModel
from ..models.extractor_spec import decode_to_picture
from ..reports.charts import sample_row_indices
from ..reports.evidence import Drawings, Evidence
from ..reports.methods_text import add_methods_paragraph
from ..reports.render import render_report_page
from .context import AppContext
from .exports import iter_placement_pages
from .images import load_thumbnails

_DRAWING_CANDIDATE_COUNT = 20

_SAMPLE_SIZE = 3000


def get_report(context: AppContext, collection_name: str, selection: Selection) -> Report:
    """Return the report of the model in `selection`."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        return _build_report(
            context, session, collection, get_model(session, collection, selection.model), selection
        )


def render_report(context: AppContext, collection_name: str, selection: Selection) -> str:
    """Return the report of the model in `selection` as an HTML page."""
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        model = get_model(session, collection, selection.model)
        report = _build_report(context, session, collection, model, selection)
        pages = list(iter_placement_pages(session, model, _sample_image_names(session, model, selection)))
    trained = context.load_model(model.key)
    anchors = trained.anchors
    placed_mask = np.array([origin == "placed" for page in pages for origin in page.origins], bool)

    def concatenate_column(name: str, *shape: int) -> np.ndarray:
        return np.concatenate([np.empty((0, *shape)), *(getattr(page, name) for page in pages)])[placed_mask]

    evidence = Evidence(
        anchors=anchors.names,
        true_positions=anchors.positions,
        predicted=anchors.held_out,
        placed=np.array([name for page in pages for name in page.images], object)[placed_mask].tolist(),
        positions=concatenate_column("coordinates", len(report.dimensions)),
        radius=concatenate_column("radius"),
        novelty=concatenate_column("novelty"),
        drawings=draw_features(context, collection.id, trained),
    )
    return render_report_page(report, evidence, lambda names: load_thumbnails(context, collection.id, names))


def _build_report(
    context: AppContext, session: Session, collection: Collection, model: Model, selection: Selection
) -> Report:
    selected_names = None if selection.images is None else set(selection.images)
    query = select(tables.Image.name, tables.Image.cause).where(
        tables.Image.collection_id == collection.id, tables.Image.failed
    )
    failures = [
        Failure(image=name, cause=cause or "")
        for name, cause in session.execute(query.order_by(tables.Image.name))
        if selected_names is None or name in selected_names
    ]
    updates = {"collection": collection.name, "model": model.number, "failed": failures + selection.failed}
    trained = context.load_model(model.key)
    report = add_methods_paragraph(
        trained.report, trained.recipe, [spec.extractor for spec in trained.extractor_specs]
    )
    return report.model_copy(update=updates)


def _sample_image_names(session: Session, model: Model, selection: Selection) -> list[str]:
    """Return about `_SAMPLE_SIZE` image names at most, evenly spaced over `selection`."""
    if selection.images is not None:
        return selection.images[:: 1 + len(selection.images) // _SAMPLE_SIZE]
    query = select(tables.Image.name).join(Placement, build_placement_join(model.id))
    return list(
        session.scalars(
            query.where(Placement.image_id % (1 + model.placed // _SAMPLE_SIZE) == 0).limit(2 * _SAMPLE_SIZE)
        )
    )


def draw_features(context: AppContext, collection_id: int, model: TrainedModel) -> Drawings | None:
    """Return the extractors' visualizations of one of the model's remaining anchors.

    Return None if no extractor draws, or no sampled anchor is readable.
    """
    extractors = _get_drawing_extractors(model.recipe["features"])
    if not extractors:
        return None
    names = [
        model.anchors.names[row]
        for row in sample_row_indices(len(model.anchors.names), _DRAWING_CANDIDATE_COUNT)
    ]
    with context.database.begin_read() as session:
        images = get_images_by_name(session, collection_id, names)
    for name in sorted(images):
        with suppress(NotFoundError, ImageError):
            picture = decode_to_picture(context.read_image_bytes(images[name].digest))
            drawings = {
                label: extractor.draw_visualization(picture) for label, extractor in extractors.items()
            }
            pngs = {label: _encode_png(pixels) for label, pixels in drawings.items() if pixels is not None}
            return Drawings(name, pngs) if pngs else None
    return None


def _get_drawing_extractors(features: Iterable[Mapping[str, Any]]) -> dict[str, Extractor]:
    """Return the first extractor per label, of those that implement `draw`.

    Settings that are part of a block's name, as in hog-3x3, give separate labels.
    """
    extractors: dict[str, Extractor] = {}
    for feature in features:
        # The report must not need the plugins that the model was trained with.
        with suppress(SetupError):
            extractor_type = get_extractor_class(feature["kind"])
            if extractor_type.draw_visualization is not Extractor.draw_visualization:
                extractor = extractor_type.model_validate(feature)
                naming_settings = extractor.model_dump(
                    include=set(extractor_type.name_parameters), exclude_none=True
                )
                label = ", ".join(
                    [feature["kind"], *(f"{name} {value}" for name, value in naming_settings.items())]
                )
                extractors.setdefault(label, extractor)
    return extractors


def _encode_png(pixels: Tensor) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
