"""Exact neighbour search over an in-memory copy of one model's points and metadata, which is updated incrementally."""

from collections.abc import Callable, Iterator, Sequence
from collections.abc import Collection as AbstractCollection
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, LargeBinary, Select, func, literal_column, select, true, type_coerce
from sqlalchemy.orm import Session

from ...core.arrays import Indices, Matrix, Vector
from ...core.distances import compute_distances, compute_ranking_offsets, get_measure
from ...core.metadata import Condition, encode_cell
from ...core.schemas.base import Measure
from ..annotations import METADATA_JOIN_CONDITION
from ..tables import Collection, Image, MetadataRow, Model, Placement

_SAMPLE_SIZE = 1024
_RANK_GROWTH_FACTOR = 8
_MIN_SAMPLE_RANK = 10
_DELETED_OFFSET = 1e37

_ROWS_PER_FETCH = 50_000


class PointTable:
    """Search points with their image ids and encoded metadata columns.

    Rows are never removed. A deleted row gets a ranking offset that is too large for any search to reach.
    """

    def __init__(self, n_dimensions: int, by_dot_product: bool, capacity: int) -> None:
        self.size = 0
        self.columns: dict[int, Vector] = {}
        self._measure: Measure = get_measure(by_dot_product)
        self._ids = np.empty(capacity, np.int64)
        self._vectors = np.empty((n_dimensions + 1, capacity), np.float32)
        """One column per point. The last row has the ranking offsets, so that one product ranks all the points."""
        self._order = np.empty(0, np.int32)
        """The row indices, sorted by id."""

    @property
    def ids(self) -> Indices:
        """The image id of each row, including deleted rows."""
        return self._ids[: self.size]

    def find_rows(self, ids: Indices) -> Indices:
        """Return the row index of each of `ids`, or -1 for an id that is absent."""
        if not self.size:
            return np.full(len(ids), -1)
        rows = self._order[np.searchsorted(self.ids, ids, sorter=self._order).clip(max=self.size - 1)]
        return np.where(self._ids[rows] == ids, rows, -1)

    def upsert_points(self, ids: Indices, vectors: Matrix) -> None:
        """Insert or overwrite the points of `ids`. `vectors` is (n_ids, n_dimensions)."""
        rows = self.find_rows(ids)
        new_indices = np.flatnonzero(rows < 0)
        new_indices = new_indices[np.argsort(ids[new_indices])]
        rows[new_indices] = self.size + np.arange(len(new_indices))
        self._order = np.insert(
            self._order, np.searchsorted(self.ids, ids[new_indices], sorter=self._order), rows[new_indices]
        )
        self.size += len(new_indices)
        if self.size > len(self._ids):
            self._grow_capacity(self.size + self.size // 4 - len(self._ids))
        self._ids[rows], self._vectors[:-1, rows] = ids, vectors.T
        self._vectors[-1, rows] = compute_ranking_offsets(vectors, self._measure)

    def delete_points(self, ids: Indices) -> None:
        """Exclude `ids` from searches. Absent ids are ignored."""
        rows = self.find_rows(ids)
        self._vectors[-1, rows[rows >= 0]] = _DELETED_OFFSET

    def add_column(self, column: int) -> None:
        """Allocate the metadata column with index `column`, filled with NaN."""
        self.columns[column] = np.full(len(self._ids), np.nan)

    def find_nearest(
        self,
        point: Vector,
        k: int,
        conditions: Sequence[Condition] = (),
        distinct_column: int | None = None,
        filter_ids: Callable[[Indices], Vector] | None = None,
    ) -> list[tuple[int, float]]:
        """Return the (id, distance) of the `k` points nearest to `point` that meet `conditions`, nearest first.

        Of the points that share a value in `distinct_column`, only the nearest is returned. `filter_ids` maps an array
        of ids to a boolean mask of those that may be returned.
        """
        point, rows, distances = np.asarray(point, np.float32), np.empty(0, int), np.empty(0)
        for rows in self._iter_candidate_rows(point, k):
            for condition in conditions:
                rows = rows[_evaluate_condition(self.columns[condition.column][rows], condition)]
            if filter_ids:
                rows = rows[filter_ids(self._ids[rows])]
            vectors = self._vectors[:-1, rows].T
            distances = compute_distances(vectors, point, self._measure)
            order = np.lexsort((self._ids[rows], distances))
            if distinct_column is not None:
                values = self.columns[distinct_column][rows[order]]
                order = order[np.sort(np.unique(values, return_index=True, equal_nan=False)[1])]
            rows, distances = rows[order[:k]], distances[order[:k]]
            if len(rows) == k:
                break
        return list(zip(self._ids[rows].tolist(), distances.tolist(), strict=True))

    def _iter_candidate_rows(self, point: Vector, k: int) -> Iterator[Indices]:
        """Yield the row indices within increasing radii of `point`, and finally all that are not deleted.

        The radii come from a sample of the scores, so no large array is sorted.
        """
        scores = np.append(-point, np.float32(1)) @ self._vectors[:, : self.size]
        step = max(1, self.size // _SAMPLE_SIZE)
        sample, rank = np.sort(scores[::step]), _MIN_SAMPLE_RANK + 2 * k // step
        tolerance = 1e-6 * (1 + point @ point)
        while rank < len(sample) and sample[rank] < _DELETED_OFFSET / 2:
            yield np.flatnonzero(scores <= sample[rank] + tolerance)
            rank *= _RANK_GROWTH_FACTOR
        yield np.flatnonzero(scores < _DELETED_OFFSET / 2)

    def _grow_capacity(self, extra_capacity: int) -> None:
        self._ids = np.pad(self._ids, (0, extra_capacity))
        self._vectors = np.pad(self._vectors, ((0, 0), (0, extra_capacity)))
        for column, values in self.columns.items():
            self.columns[column] = np.pad(values, (0, extra_capacity), constant_values=np.nan)


def _evaluate_condition(values: Vector, condition: Condition) -> Vector:
    """Return the boolean mask of the encoded cells `values` that pass `condition`."""
    if len(condition.intervals) == 1:
        inside = (condition.intervals[0][0] <= values) & (values <= condition.intervals[0][1])
    else:
        lows, highs = np.array(condition.intervals).T
        interval_indices = np.searchsorted(lows, values, "right") - 1
        inside = (interval_indices >= 0) & (values <= np.maximum.accumulate(highs)[interval_indices])
    return ~(inside | np.isnan(values)) if condition.negated else inside


class InMemoryIndex:
    """One model's points and metadata in memory. It does not detect deleted images: the caller removes them."""

    def __init__(self, model: Model) -> None:
        self.points = PointTable(len(model.summary["dimensions"]), model.by_dot_product, model.placed + 1000)
        self._model_id, self._revision, self._metadata_revision = model.id, -1, -1

    def is_usable_for(self, model: Model) -> bool:
        """Return True if the index can be refreshed for `model`, and does not consist mostly of deleted images."""
        is_same_model = model.id == self._model_id and model.revision >= self._revision
        return is_same_model and self.points.size <= 2 * model.placed + 1000

    def refresh_index(
        self, session: Session, collection: Collection, model: Model, columns: AbstractCollection[int]
    ) -> None:
        """Read the points and metadata that have changed since the last call, and load any missing `columns`."""
        loaded_columns = self.points.columns
        if not collection.metadata_since <= self._metadata_revision <= collection.metadata_revision:
            loaded_columns.clear()
        if model.revision > self._revision:
            self._read_points(session, model)
            self._read_columns(
                session,
                collection,
                list(loaded_columns),
                _is_after_revision(Placement.revision, self._revision),
            )
        if collection.metadata_revision > self._metadata_revision:
            self._read_columns(
                session,
                collection,
                list(loaded_columns),
                _is_after_revision(MetadataRow.revision, self._metadata_revision),
            )
        self._revision, self._metadata_revision = model.revision, collection.metadata_revision
        if new_columns := [column for column in columns if column not in loaded_columns]:
            # If this read is interrupted, the next call reloads all the columns.
            self._metadata_revision = -1
            for column in new_columns:
                self.points.add_column(column)
            self._read_columns(session, collection, new_columns, true())
            self._metadata_revision = collection.metadata_revision

    def read_placed_ids(self, session: Session, condition: ColumnElement[bool]) -> Indices:
        """Return the image ids of the model's placements that meet `condition`, from the database."""
        query = select(Placement.image_id).where(Placement.model_id == self._model_id, condition)
        return np.fromiter(session.connection().scalars(query), np.int64)

    def _read_points(self, session: Session, model: Model) -> None:
        is_postgres = session.get_bind().dialect.name == "postgresql"
        # pgvector's binary form is four bytes of header, then big-endian floats.
        encoded_point = type_coerce(
            func.vector_send(Placement.point) if is_postgres else Placement.point, LargeBinary
        )
        query = select(Placement.image_id, encoded_point).where(
            Placement.model_id == model.id, _is_after_revision(Placement.revision, self._revision)
        )
        for ids, points in _iter_column_batches(session, query, stream=self._revision < 0):
            vectors = np.frombuffer(b"".join(points), ">f4" if is_postgres else "<f4").reshape(len(ids), -1)
            self.points.upsert_points(np.array(ids), vectors[:, int(is_postgres) :])

    def _read_columns(
        self, session: Session, collection: Collection, columns: list[int], condition: ColumnElement[bool]
    ) -> None:
        """Load the metadata `columns` of the placements that meet `condition`."""
        if not columns:
            return
        query = select(Placement.image_id, *(MetadataRow.cells[column].as_string() for column in columns))
        query = query.join_from(Placement, Image).join(MetadataRow, METADATA_JOIN_CONDITION)
        query = query.where(
            Placement.model_id == self._model_id, Image.collection_id == collection.id, condition
        )
        kinds = list(collection.metadata_columns.values())
        for ids, *cells in _iter_column_batches(session, query, stream=condition is true()):
            rows = self.points.find_rows(np.array(ids))
            for column, column_cells in zip(columns, cells, strict=True):
                self.points.columns[column][rows] = [
                    encode_cell(kinds[column], cell) for cell in column_cells
                ]


def _iter_column_batches(
    session: Session, query: Select[*tuple[Any, ...]], stream: bool
) -> Iterator[list[Sequence[Any]]]:
    """Yield the result of `query` in batches, each as a list of columns.

    `stream` uses a server-side cursor, which saves memory but costs round trips.
    """
    result = session.connection().execute(
        query.execution_options(yield_per=_ROWS_PER_FETCH) if stream else query
    )
    return (list(zip(*rows, strict=True)) for rows in result.partitions(_ROWS_PER_FETCH))


def _is_after_revision(column: Any, revision: int) -> ColumnElement[bool]:
    """Return the condition `column > revision`, which every row meets if `revision` is negative.

    The redundant `> 0` is needed because SQLite uses a partial index only if the query contains its condition.
    """
    return true() if revision < 0 else (column > revision) & (column > literal_column("0"))
