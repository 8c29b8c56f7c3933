"""Search by the names of stored images, and the search transaction that all kinds of search share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from sqlalchemy import and_, bindparam, select
from sqlalchemy.orm import Session

from ...core.errors import ConflictError, InputError, KinspaceError, NotFoundError
from ...core.metadata import get_metadata_column_index, parse_cells, parse_condition
from ...core.schemas.images import Placement
from ...core.schemas.search import Missed, Neighbour, Neighbours, SearchParams
from ...core.validation import normalize_collection_name as validate_collection_name
from ...core.validation import normalize_image_name
from ...db import tables
from ...db.models import get_model
from ...db.search.searcher import NeighbourQuery, NeighbourSearcher, SearchFilter
from ...db.tables import Collection, Image, Model
from ..context import AppContext
from ..images import describe_placement
from ..status import explain_missing_vectors
from ..tags import build_tag_filter, get_model_warning

_COLLECTION_WITH_MODEL_QUERY = (
    select(Collection, Model)
    .outerjoin(Model, Model.id == Collection.active_model)
    .where(Collection.name == bindparam("name"))
)
_NOVELTY_WARNING = "This image is unlike every anchor, so its position and neighbours cannot be trusted."

_IMAGES_BY_NAME_QUERY = (
    select(
        Image.__table__,
        tables.Placement.position,
        tables.Placement.point,
        tables.Placement.anchor,
        tables.Placement.radius,
        tables.Placement.novelty,
    )
    .outerjoin(
        tables.Placement,
        and_(tables.Placement.image_id == Image.id, tables.Placement.model_id == bindparam("model")),
    )
    .where(Image.collection_id == bindparam("collection"), Image.name.in_(bindparam("names", expanding=True)))
)


@dataclass(frozen=True)
class SearchTransaction:
    """A read transaction on one collection, which holds the lock of its `NeighbourSearcher`."""

    session: Session
    collection: Collection
    model: Model
    """The collection's active model."""
    neighbour_searcher: NeighbourSearcher

    def build_filter(self, params: SearchParams) -> SearchFilter:
        """Return the search filter for `params`, resolved against the collection's metadata columns and tags."""
        columns = self.collection.metadata_columns
        return SearchFilter(
            k=params.k,
            conditions=[parse_condition(text, columns) for text in params.where],
            distinct=None if params.distinct is None else get_metadata_column_index(columns, params.distinct),
            placement_filter=build_tag_filter(self.session, self.collection.id, params.tags),
        )

    def find_neighbours(self, queries: Sequence[tuple[Placement, NeighbourQuery]]) -> list[Neighbours]:
        """Return the neighbours of each of `queries`, with distances in the model's units."""
        model, columns = self.model, self.collection.metadata_columns
        results = self.neighbour_searcher.find_nearest(
            self.session, self.collection, model, [query for _, query in queries]
        )
        unit = model.unit**2 if model.by_dot_product else model.unit
        return [
            build_neighbours_result(
                model,
                placement,
                [
                    Neighbour(image=name, distance=distance * unit, metadata=parse_cells(columns, cells))
                    for distance, name, cells in hits
                ],
            )
            for (placement, _), hits in zip(queries, results, strict=True)
        ]


@contextmanager
def begin_search(context: AppContext, collection_name: str) -> Iterator[SearchTransaction]:
    """Open a SearchTransaction. Searches of one collection are serialized, so the block must do no slow work."""
    neighbour_searcher = context.get_searcher(name := validate_collection_name(collection_name))
    with neighbour_searcher.lock, context.database.begin_read() as session:
        collection, model = session.execute(_COLLECTION_WITH_MODEL_QUERY, {"name": name}).one()
        yield SearchTransaction(
            session, collection, model or get_model(session, collection), neighbour_searcher
        )


def build_neighbours_result(model: Model, query: Placement, neighbours: list[Neighbour]) -> Neighbours:
    """Return the search result for `query`, with the model's warning and a novelty warning where they apply."""
    warnings = [get_model_warning(model), _NOVELTY_WARNING if query.radius is None else None]
    warning = " ".join(filter(None, warnings)) or None
    return Neighbours(model=query.model, query=query, neighbours=neighbours, warning=warning)


def search_by_names(
    context: AppContext, collection_name: str, requests: Sequence[tuple[str, SearchParams]]
) -> list[Neighbours | Missed | KinspaceError]:
    """Run the searches in `requests`, which are (image name, parameters) pairs, in one transaction.

    A search that fails has its error as its outcome, and does not affect the others.
    """
    names, queries, outcomes = [], [], {}
    for name, _ in requests:
        with suppress(InputError):
            names.append(normalize_image_name(name))
    with begin_search(context, collection_name) as searcher:
        bind_values = {"model": searcher.model.id, "collection": searcher.collection.id, "names": names}
        images = {
            row.name: row for row in searcher.session.connection().execute(_IMAGES_BY_NAME_QUERY, bind_values)
        }
        get_filter: Any = cache(searcher.build_filter)
        for index, (name, params) in enumerate(requests):
            search_filter = None
            try:
                search_filter = get_filter(params)
                image = _require_placed_image(searcher, name, images.get(normalize_image_name(name)))
                queries.append(
                    (
                        describe_placement(image.name, searcher.model, image),
                        NeighbourQuery(image.point, search_filter, image.id),
                    )
                )
            except KinspaceError as error:
                outcomes[index] = error if search_filter is None else Missed(error)
        results = iter(searcher.find_neighbours(queries))
    return [outcomes.get(index) or next(results) for index in range(len(requests))]


def _require_placed_image(searcher: SearchTransaction, name: str, image: Any) -> Any:
    """Return the row `image`. Raise an error if it is None, has failed or has no placement."""
    if image is None:
        raise NotFoundError(f'no image is named "{name}".')
    if image.failed:
        raise ConflictError(f"{image.name} failed: {image.cause}")
    if image.position is None:
        cause = explain_missing_vectors(searcher.session, searcher.model, [image.digest]).get(image.digest)
        raise ConflictError(f"{image.name} is not placed yet" + (f": {cause}" if cause else "."))
    return image
