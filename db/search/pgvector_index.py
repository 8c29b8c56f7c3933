"""Approximate neighbour search with pgvector. Each large model has its own partial HNSW index."""

from contextlib import suppress
from typing import Any

from pgvector.sqlalchemy import VECTOR
from sqlalchemy import ColumnElement, Float, cast, func, literal, select, text, true
from sqlalchemy.orm import Session

from ..engine import Database
from ..tables import Model, Placement

_MIN_CANDIDATES, _MAX_CANDIDATES = 100, 1000
_MIN_FILTERED_ROWS = 10_000


def search_hnsw_index(
    session: Session, model: Model, point: Any, k: int, placement_filter: ColumnElement[bool] | None = None
) -> list[tuple[int, float]] | None:
    """Return the (image id, distance) of the `k` points nearest to `point`, nearest first.

    Return None if the index cannot find them reliably: `placement_filter` is too selective, or fewer than `k` are
    found.
    """
    is_candidate = (Placement.model_id == model.id) & (
        true() if placement_filter is None else placement_filter
    )
    # The index misses neighbours under a highly selective filter.
    if placement_filter is not None and not session.scalar(
        select(Placement.image_id).where(is_candidate).offset(_MIN_FILTERED_ROWS).limit(1)
    ):
        return None
    # Without statistics for a new model, the planner would expect few rows and sort all of them.
    options = {
        "hnsw.ef_search": str(min(max(_MIN_CANDIDATES, 2 * k), _MAX_CANDIDATES)),
        "hnsw.iterative_scan": "strict_order",
        "enable_sort": "off",
    }
    connection = session.connection()
    connection.execute(select(*(func.set_config(name, value, True) for name, value in options.items())))
    # The index is used only if the query casts the column exactly as the index definition does.
    distance_to = cast(Placement.point, VECTOR(len(point))).op(
        "<#>" if model.by_dot_product else "<->", return_type=Float
    )
    distance = distance_to(literal(point, VECTOR())).label("distance")
    rows = connection.execute(
        select(Placement.image_id, distance).where(is_candidate).order_by(distance).limit(k)
    ).all()
    return [(image_id, image_distance) for image_id, image_distance in rows] if len(rows) == k else None


def build_index(database: Database, model: Model) -> None:
    """Build the HNSW index of `model` without blocking writes to the placements."""
    # An interrupted build leaves an invalid index, which is never used.
    drop_index(database, model)
    operators = "vector_ip_ops" if model.by_dot_product else "vector_l2_ops"
    column = f"(point::vector({len(model.summary['dimensions'])})) {operators}"
    statement = (
        f"CREATE INDEX CONCURRENTLY {_get_index_name(model)} ON placements "
        f"USING hnsw ({column}) WHERE model_id = {model.id}"
    )
    try:
        with database.connect_autocommit() as connection:
            connection.execute(text(statement))
    except Exception:
        # The invalid index of a failed build takes disk space, and Postgres may update it on every insert.
        with suppress(Exception):
            drop_index(database, model)
        raise


def drop_index(database: Database, model: Model) -> None:
    """Drop the HNSW index of `model`, if it exists."""
    with database.connect_autocommit() as connection:
        connection.execute(text(f"DROP INDEX CONCURRENTLY IF EXISTS {_get_index_name(model)}"))


def _get_index_name(model: Model) -> str:
    return f"placements_near_{model.id}"
