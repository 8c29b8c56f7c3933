"""Routes that search by image, region or name, and that explain a placement."""

from collections.abc import Sequence
from functools import partial
from itertools import batched
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Form, Query, Request, UploadFile
from starlette.concurrency import run_in_threadpool

from ...core import limits
from ...core.errors import LimitError, NotFoundError
from ...core.schemas.base import Failure, ModelNumber
from ...core.schemas.search import (
    ConditionText,
    Explanation,
    Missed,
    Neighbours,
    Searches,
    SearchParams,
    SearchRequest,
)
from ...formats.images.discovery import make_printable
from ...service import explanation as explanation_service
from ...service import images as images_service
from ...service.context import AppContext, Upload
from ...service.search import by_image as by_image_service
from ...service.search import by_name as by_name_service
from ..batching import RequestBatcher
from ..dependencies import ContextDependency, select_file_or_text

router = APIRouter(tags=["queries"])
explanation_router = APIRouter(tags=["queries"])

_NAME_BATCH_SIZE = 25
_K_OPTIONS: dict[str, Any] = {"ge": 1, "le": limits.MAX_NEIGHBOURS}
_TAG_OPTIONS: dict[str, Any] = {
    "description": "Only images that have all of these tags.",
    "max_length": limits.MAX_FILTER_TAGS,
}
_WHERE_OPTIONS: dict[str, Any] = {
    "description": "Conditions on metadata, such as colour=red,blue or price=10..20.",
    "max_length": limits.MAX_CONDITIONS,
}
_DISTINCT_DESCRIPTION = "Of the images that share a value in this column, only the nearest."
_CLOSER_DESCRIPTION = "A stored image to move the query towards. It may be repeated."


_OptionalText = Annotated[str | None, Form()]
_StoredImageName = Annotated[str | None, Form(description="A stored image, instead of the file.")]


async def _parse_search_params(
    k: Annotated[int, Form(**_K_OPTIONS)] = 5,
    tag: Annotated[list[str] | None, Form(**_TAG_OPTIONS)] = None,
    where: Annotated[list[ConditionText] | None, Form(**_WHERE_OPTIONS)] = None,
    distinct: Annotated[str | None, Form(description=_DISTINCT_DESCRIPTION)] = None,
) -> SearchParams:
    return SearchParams(k=k, tags=tuple(tag or ()), where=tuple(where or ()), distinct=distinct)


SearchForm = Annotated[SearchParams, Depends(_parse_search_params)]


@router.get("/neighbours/{name:path}", name="neighbours")
async def search_by_name(
    request: Request,
    collection: str,
    name: str,
    k: Annotated[int, Query(**_K_OPTIONS)] = 5,
    tag: Annotated[list[str] | None, Query(**_TAG_OPTIONS)] = None,
    where: Annotated[list[ConditionText] | None, Query(**_WHERE_OPTIONS)] = None,
    distinct: Annotated[str | None, Query(description=_DISTINCT_DESCRIPTION)] = None,
) -> Neighbours:
    """Return the stored images nearest to a stored image."""
    state = request.app.state
    (result,) = await state.search_batcher.submit_items(
        collection, [(name, await _parse_search_params(k, tag, where, distinct))]
    )
    if isinstance(result, Missed):
        if isinstance(result.error, NotFoundError):
            # The error from `get_image` suggests the closest name, which is too slow to compute in a batch.
            async with state.thread_quotas.get_semaphore(request):
                await run_in_threadpool(images_service.get_image, state.context, collection, name)
        raise result.error
    return result


@router.post("/neighbours", name="neighbours_of_many")
async def search_by_names(request: Request, collection: str, body: SearchRequest) -> Searches:
    """Return the neighbours of each of several stored images. An unknown or unplaced name is listed in `failed`."""
    if body.k * len(body.names) > limits.MAX_SEARCH_HITS:
        raise LimitError(f"one request finds at most {limits.MAX_SEARCH_HITS:,} images. Send fewer names.")
    params, results, failures = SearchParams(**body.model_dump(exclude={"names"})), [], []
    # Submit in small batches, so that other callers' searches are interleaved.
    for names in batched(body.names, _NAME_BATCH_SIZE, strict=False):
        outcomes = await request.app.state.search_batcher.submit_items(
            collection, [(name, params) for name in names]
        )
        for name, outcome in zip(names, outcomes, strict=True):
            if isinstance(outcome, Missed):
                failures.append(Failure(image=make_printable(name), cause=make_printable(str(outcome.error))))
            else:
                results.append(outcome)
    return Searches(results=results, failed=failures)


@router.post("/search", name="search")
def search_by_file(
    context: ContextDependency,
    collection: str,
    file: UploadFile,
    params: SearchForm,
    model: Annotated[ModelNumber | None, Form(description="An inactive model searches its anchors.")] = None,
    closer: Annotated[
        list[str] | None, Form(description=_CLOSER_DESCRIPTION, max_length=limits.MAX_NEIGHBOURS)
    ] = None,
) -> Neighbours:
    """Return the stored images nearest to the uploaded image, which is not stored."""
    upload = Upload(file.filename or "image", file.file)
    return by_image_service.search_by_image(context, collection, upload, params, model, closer or ())


@router.post("/search/region")
def search_by_region(
    context: ContextDependency,
    collection: str,
    params: SearchForm,
    file: UploadFile | None = None,
    name: Annotated[str | None, Form(description="A stored image, instead of the file.")] = None,
    box: Annotated[
        str | None, Form(description="LEFT,TOP,RIGHT,BOTTOM in the upright image's pixels.")
    ] = None,
    mask: UploadFile | None = None,
) -> Neighbours:
    """Return the stored images nearest to a region of an image."""
    image, region = (
        select_file_or_text("file or name", file, name),
        select_file_or_text("mask or box", mask, box),
    )
    return by_image_service.search_by_region(context, collection, image, region, params)


@explanation_router.post("/explain", name="explain")
def explain_image(
    context: ContextDependency,
    collection: str,
    file: UploadFile | None = None,
    name: _StoredImageName = None,
    dimension: _OptionalText = None,
    tag: _OptionalText = None,
    like_file: UploadFile | None = None,
    like_name: _StoredImageName = None,
    draw: Annotated[bool, Form(description="Whether to return the map as a PNG too.")] = False,
) -> Explanation:
    """Return each cell's contribution to a dimension, a tag, the similarity to another image, or the position."""
    like = (
        select_file_or_text("like_file or like_name", like_file, like_name)
        if like_file or like_name
        else None
    )
    image = select_file_or_text("file or name", file, name)
    return explanation_service.explain_image(
        context, collection, image, dimension=dimension, tag=tag, like=like, draw=draw
    )


def create_search_batcher(
    context: AppContext,
) -> RequestBatcher[tuple[str, SearchParams], Neighbours | Missed]:
    """Return the batcher for searches by name, whose keys are collection names."""
    return RequestBatcher(partial(_search_by_names, context))


def _search_by_names(
    context: AppContext, collection: str, queries: Sequence[tuple[str, SearchParams]]
) -> Sequence[Any]:
    return by_name_service.search_by_names(context, collection, queries)
