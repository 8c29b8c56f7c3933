"""Search for the placements nearest to a point: with the HNSW index where it applies, or else exactly in memory."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from sqlalchemy import ColumnElement, bindparam, select, true
from sqlalchemy.orm import Session

from ...core.arrays import Vector
from ...core.metadata import Condition
from ..annotations import METADATA_JOIN_CONDITION
from ..columns import POINT_JITTER, in_id_list
from ..tables import Collection, Image, MetadataRow, Model
from .memory_index import InMemoryIndex
from .pgvector_index import search_hnsw_index

_ATTEMPTS_BEFORE_FULL_CHECK = 3
_SELECT_IMAGE_DETAILS = (
    select(Image.id, Image.name, MetadataRow.cells)
    .outerjoin(MetadataRow, METADATA_JOIN_CONDITION)
    .where(in_id_list(Image.id, bindparam("ids")), ~Image.failed)
)


@dataclass(frozen=True)
class SearchFilter:
    """The number of neighbours to find, and the filters on them."""

    k: int
    conditions: Sequence[Condition] = ()
    distinct: int | None = None
    """The index of a metadata column. Of the images that share a value in it, only the nearest is returned."""
    placement_filter: ColumnElement[bool] | None = None
    """An SQL condition on `Placement`."""

    @property
    def columns(self) -> set[int]:
        """The indices of the metadata columns that the search reads."""
        return {condition.column for condition in self.conditions} | (
            {self.distinct} if self.distinct is not None else set()
        )


class NeighbourQuery(NamedTuple):
    """A point to search around, with its filter."""

    point: Vector
    search_filter: SearchFilter
    excluded_id: int | None = None
    """The id of an image to exclude from the results."""


class SearchHit(NamedTuple):
    """An image that a search found, with its metadata cells."""

    distance: float
    """The distance between search points, not in the user's units."""
    name: str
    cells: Sequence[str]


class NeighbourSearcher:
    """Neighbour search in one collection.

    Acquire `lock` before the transaction begins, so that the in-memory index is never newer than the transaction.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._index: InMemoryIndex | None = None

    def find_nearest(
        self, session: Session, collection: Collection, model: Model, queries: Sequence[NeighbourQuery]
    ) -> list[list[SearchHit]]:
        """Return the hits of each of `queries`, nearest first.

        If an exact search finds images that have been deleted, they are removed from the index and it is repeated.
        """
        results = [_search_approximately(session, model, query) for query in queries]
        exact_indices = [query_index for query_index, neighbours in enumerate(results) if neighbours is None]
        if exact_indices:
            if self._index is None or not self._index.is_usable_for(model):
                self._index = InMemoryIndex(model)
            columns = {
                column
                for query_index in exact_indices
                for column in queries[query_index].search_filter.columns
            }
            self._index.refresh_index(session, collection, model, columns)
        index, details = self._index, {}
        read_filtered_ids = cache(partial(index.read_placed_ids, session)) if index else None
        for attempt in itertools.count():
            for query_index in exact_indices:
                assert index and read_filtered_ids
                query = queries[query_index]
                allowed_ids = (
                    None
                    if query.search_filter.placement_filter is None
                    else read_filtered_ids(query.search_filter.placement_filter)
                )
                results[query_index] = _search_exactly(index, query, allowed_ids)
            result_ids = {image_id for neighbours in results for image_id, _ in neighbours or ()}
            details |= _read_image_details(session, result_ids - details.keys())
            if not (deleted_ids := result_ids - details.keys()):
                break
            assert index
            should_check_all = attempt >= _ATTEMPTS_BEFORE_FULL_CHECK
            index.points.delete_points(
                np.setdiff1d(index.points.ids, index.read_placed_ids(session, true()))
                if should_check_all
                else np.array(list(deleted_ids))
            )
            exact_indices = [
                query_index
                for query_index in exact_indices
                if any(image_id in deleted_ids for image_id, _ in results[query_index] or ())
            ]
        zero_tolerance = 3 * POINT_JITTER * len(model.summary["dimensions"]) ** 0.5
        return [
            sorted(
                SearchHit(distance if abs(distance) > zero_tolerance else 0.0, *details[image_id])
                for image_id, distance in neighbours or ()
            )
            for neighbours in results
        ]


def _search_approximately(
    session: Session, model: Model, query: NeighbourQuery
) -> list[tuple[int, float]] | None:
    """Return the (image id, distance) pairs from the HNSW index, or None if `query` needs an exact search."""
    if not model.indexed or query.search_filter.columns:
        return None

    neighbours = search_hnsw_index(
        session, model, query.point, query.search_filter.k + 1, query.search_filter.placement_filter
    )
    return neighbours and [hit for hit in neighbours if hit[0] != query.excluded_id][: query.search_filter.k]


def _search_exactly(
    index: InMemoryIndex, query: NeighbourQuery, allowed_ids: Vector | None
) -> list[tuple[int, float]]:
    """Return the (image id, distance) pairs from `index`, restricted to `allowed_ids` if that is not None."""

    def filter_ids(ids: Vector) -> Vector:
        is_other_image = ids != (query.excluded_id or -1)
        return is_other_image if allowed_ids is None else is_other_image & np.isin(ids, allowed_ids)

    return index.points.find_nearest(
        query.point,
        query.search_filter.k,
        query.search_filter.conditions,
        query.search_filter.distinct,
        filter_ids,
    )


def _read_image_details(session: Session, ids: Iterable[int]) -> dict[int, tuple[str, Sequence[str]]]:
    """Return the (name, metadata cells) by image id, for those of `ids` that still exist and have not failed."""
    rows = session.connection().execute(_SELECT_IMAGE_DETAILS, {"ids": ",".join(map(str, ids))})
    return {image_id: (name, cells or ()) for image_id, name, cells in rows.all()}
