"""Map data: a model's placements projected on two axes, in an encoding compact enough for a whole collection."""

from dataclasses import dataclass

import numpy as np
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from ..core.arrays import Matrix, Vector
from ..core.errors import InputError
from ..core.schemas.images import MapAxis, MapInfo
from ..db.columns import decode_vectors, select_encoded
from ..db.jobs import JOB_IS_OPEN
from ..db.models import get_collection, get_model
from ..db.tables import Collection, Job, Model, Placement
from ..reports.projection import ProjectionAxis, compute_plot_axes
from .context import AppContext
from .inference import read_present_anchors
from .tags import build_tag_filter, get_model_warning

ANCHOR_FLAG, TAGGED_FLAG = 1, 2
_PAGE_SIZE = 2000


@dataclass(frozen=True)
class _MapPoints:
    """The points of a map. `coordinates` is (n_points, 2), and the other arrays are (n_points,)."""

    ids: Vector
    coordinates: Matrix
    radius: Vector
    novelty: Vector
    anchor_mask: Vector


def get_map(context: AppContext, collection_name: str, model_number: int | None) -> MapInfo:
    """Return the axes of the map of model `model_number`, or of the active model if it is None."""
    with context.database.begin_read() as session:
        model = get_model(session, get_collection(session, collection_name), model_number)
    dimensions = model.summary["dimensions"]
    axes, default_axes = _list_axes(context, model)
    projection = [
        MapAxis(label=axis.label, origin=axis.origin.tolist(), direction=axis.direction.tolist())
        for axis in axes[len(dimensions) :]
    ]
    return MapInfo(
        model=model.number,
        dimensions=dimensions,
        projection=projection,
        axes=default_axes,
        warning=get_model_warning(model),
    )


def get_points(
    context: AppContext,
    collection_name: str,
    model_number: int | None,
    x: int,
    y: int,
    after_id: int,
    tag: str | None,
) -> bytes:
    """Return the points with ids above `after_id` on axes `x` and `y`, in the binary layout of docs/page.md.

    For an inactive model, return all of its anchors, regardless of `after_id`.
    """
    with context.database.begin_read() as session:
        collection = get_collection(session, collection_name)
        model = get_model(session, collection, model_number)
        axes, _ = _list_axes(context, model)
        if max(x, y) >= len(axes):
            raise InputError(f"model {model.number} has the axes 0 to {len(axes) - 1}.")
        selected_axes = [axes[x], axes[y]]
        if model.id == collection.active_model:
            points = _read_placed_points(session, model, selected_axes, after_id)
            total_count, last_complete_id = (
                model.placed,
                _find_last_complete_id(session, collection, int(points.ids.max(initial=after_id))),
            )
        else:
            points = _read_anchor_points(context, session, model, selected_axes)
            total_count, last_complete_id = len(points.ids), 0
        flags = ANCHOR_FLAG * points.anchor_mask + TAGGED_FLAG * np.isin(
            points.ids, _list_tagged_ids(session, collection, tag, after_id)
        )
    doubles = np.concatenate([[len(flags), total_count, last_complete_id], points.ids, *points.coordinates.T])
    singles = np.concatenate([points.radius, points.novelty])
    return doubles.astype("<f8").tobytes() + singles.astype("<f4").tobytes() + flags.astype("u1").tobytes()


def _list_axes(context: AppContext, model: Model) -> tuple[list[ProjectionAxis], list[int]]:
    """Return all axes of `model`, and the indices of those that its report plots."""
    dimensions = model.summary["dimensions"]
    origin = np.zeros(len(dimensions))
    axes = [
        ProjectionAxis(name, origin, row) for name, row in zip(dimensions, np.eye(len(origin)), strict=True)
    ]
    report_axes = compute_plot_axes(context.load_model(model.key).anchors.positions, dimensions)
    axes += [axis for axis in report_axes if axis.label not in dimensions]
    labels = [axis.label for axis in axes]
    return axes, [labels.index(axis.label) for axis in report_axes]


def _project_positions(axes: list[ProjectionAxis], positions: Matrix) -> Matrix:
    """Project (n_points, n_dimensions) `positions` on `axes`. The result is (n_points, n_axes)."""
    return np.column_stack([axis.project_coordinates(positions) for axis in axes])


def _read_placed_points(
    session: Session, model: Model, axes: list[ProjectionAxis], after_id: int
) -> _MapPoints:
    query = select(
        Placement.image_id,
        select_encoded(Placement.position),
        Placement.radius,
        Placement.novelty,
        Placement.anchor,
    ).where(Placement.model_id == model.id, Placement.image_id > after_id)
    query = query.order_by(Placement.image_id).execution_options(yield_per=_PAGE_SIZE)
    parts = [np.empty((6, 0))]
    for rows in session.connection().execute(query).partitions():
        ids, positions, *other_columns = zip(*rows, strict=True)
        coordinates = _project_positions(axes, decode_vectors(positions))
        parts.append(np.vstack([coordinates.T, np.array([ids, *other_columns], float)]))
    table = np.hstack(parts)
    return _MapPoints(table[2], table[:2].T, *table[3:])


def _read_anchor_points(
    context: AppContext, session: Session, model: Model, axes: list[ProjectionAxis]
) -> _MapPoints:
    anchors = read_present_anchors(context, session, model)
    ids = np.array([image.id for image in anchors.images], float)
    novelty = np.full(len(ids), np.nan)
    return _MapPoints(
        ids, _project_positions(axes, anchors.positions), anchors.radius, novelty, np.ones(len(ids))
    )


def _find_last_complete_id(session: Session, collection: Collection, last_id: int) -> int:
    """Return the highest image id, at most `last_id`, up to which no job for the active model is open.

    Jobs finish in any order, so images with ids below the last placed one may still be unplaced.
    """
    query = select(func.min(Job.first_image)).where(Job.collection_id == collection.id, JOB_IS_OPEN)
    is_for_active_model = func.coalesce(Job.model_id, collection.active_model) == collection.active_model
    first_pending_id = session.scalar(query.where(is_for_active_model, Job.training_id.is_(None)))
    return last_id if first_pending_id is None else min(last_id, first_pending_id - 1)


def _list_tagged_ids(session: Session, collection: Collection, tag: str | None, after_id: int) -> list[int]:
    tag_condition = build_tag_filter(session, collection.id, [tag] if tag else [])
    if tag_condition is None:
        return []
    query = select(Placement.image_id).where(Placement.model_id == collection.active_model, tag_condition)
    return list(session.connection().scalars(query.where(Placement.image_id > after_id)))
