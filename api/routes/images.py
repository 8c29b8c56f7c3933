"""Routes that add, list, remove and place images, and that serve the map and thumbnails."""

from typing import Annotated

from fastapi import APIRouter, Body, Form, Query, Request, Response, UploadFile

from ...core import limits
from ...core.errors import NotFoundError
from ...core.schemas.base import Id, ModelNumber
from ...core.schemas.images import (
    Backlog,
    ImageInfo,
    ImagePage,
    ImageState,
    MapInfo,
    Offer,
    Placements,
    Receipts,
    Removed,
    Retried,
)
from ...core.validation import normalize_name_prefix
from ...service import images as images_service
from ...service import inference as inference_service
from ...service import ingestion as ingestion_service
from ...service import maps as maps_service
from ...service import models as models_service
from ...service import removal as removal_service
from ...service import status as status_service
from ...service.context import AppContext, Upload
from ..dependencies import ContextDependency, Uploads, authorize_recipe

router = APIRouter(tags=["images"])

placement_router = APIRouter(tags=["queries"])
model_file_router = APIRouter(tags=["queries"])

map_router = APIRouter(tags=["map"])

_Axis = Annotated[int, Query(ge=0, description="From 0: the dimensions, then the projection's axes.")]


@router.post("/images", status_code=202)
def add_images(
    context: ContextDependency,
    request: Request,
    collection: str,
    uploads: Uploads,
    prefix: Annotated[str, Form()] = "",
    replace: Annotated[bool, Form()] = False,
    recipe: Annotated[str | None, Form(description="Extract this recipe's features at ingestion.")] = None,
) -> Receipts:
    """Store the images, which are then placed in the background. The collection is created if it does not exist."""
    authorize_recipe(request, recipe)
    if prefix := normalize_name_prefix(prefix):
        uploads = [Upload(f"{prefix}/{upload.name}", upload.file) for upload in uploads]
    return Receipts(files=ingestion_service.add_images(context, collection, uploads, replace, recipe))


@router.post("/checks/images")
def check_images(
    context: ContextDependency,
    collection: str,
    offers: Annotated[list[Offer], Body(max_length=limits.MAX_PAGE_SIZE)],
    replace: bool = False,
) -> Receipts:
    """Return the receipts that adding these images would give, so that a client uploads only new content."""
    return Receipts(files=ingestion_service.check_offers(context, collection, offers, replace))


@router.get("/images")
def list_images(
    context: ContextDependency,
    collection: str,
    state: ImageState | None = None,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=limits.MAX_PAGE_SIZE)] = 100,
) -> ImagePage:
    """List one page of images, ordered by name."""
    return images_service.list_images(context, collection, state, after, limit)


@router.get("/images/{name:path}")
def get_image(context: ContextDependency, collection: str, name: str) -> ImageInfo:
    """Return one image's details."""
    return images_service.get_image(context, collection, name)


@router.delete("/images/{name:path}")
def remove_image(context: ContextDependency, collection: str, name: str) -> Removed:
    """Remove one image. Its judgments are kept."""
    return removal_service.remove_images(context, collection, [name])


@router.post("/removals")
def remove_images(
    context: ContextDependency,
    collection: str,
    names: Annotated[list[str], Body(max_length=limits.MAX_REMOVALS)],
) -> Removed:
    """Remove these images atomically, and delete the data that nothing else uses. Their judgments are kept."""
    return removal_service.remove_images(context, collection, names)


@router.post("/retry", status_code=202)
def retry_images(context: ContextDependency, collection: str) -> Retried:
    """Retry every failed image, and every rejected file of a source."""
    return removal_service.retry_images(context, collection)


@router.get("/backlog")
def get_backlog(context: ContextDependency, collection: str, first: Id = 0, last: Id = 2**53) -> Backlog:
    """Return the remaining work for the images whose receipt ids are from `first` to `last`."""
    return status_service.get_backlog(context, collection, first, last)


@placement_router.post("/place", name="place")
def place_images(context: ContextDependency, collection: str, uploads: Uploads) -> Placements:
    """Return the images' coordinates under the active model. Nothing is stored."""
    return inference_service.place_images(context, collection, uploads)


@model_file_router.post("/place")
def place_with_file(
    context: ContextDependency, request: Request, model: UploadFile, uploads: Uploads
) -> Placements:
    """Return the images' coordinates under an exported model. No collection is needed, and nothing is stored."""
    model_file = Upload(model.filename or "model", model.file)
    return models_service.place_with_model_file(context, model_file, uploads, request.app.state.is_operator)


@map_router.get("/map")
def get_map(context: ContextDependency, collection: str, model: ModelNumber | None = None) -> MapInfo:
    """Return the map's metadata."""
    return maps_service.get_map(context, collection, model)


@map_router.get("/map/points", response_class=Response)
def get_points(
    context: ContextDependency,
    collection: str,
    x: _Axis,
    y: _Axis,
    model: ModelNumber | None = None,
    after: Id = 0,
    tag: str | None = None,
) -> Response:
    """Return binary columns for the placements with ids above `after`. An inactive model returns its anchors."""
    points = maps_service.get_points(context, collection, model, x, y, after, tag)
    return Response(points, media_type="application/octet-stream")


@map_router.get("/map/images/{id}")
def get_image_of_point(context: ContextDependency, collection: str, id: Id) -> ImageInfo:
    """Return the details of the image at a point of the map."""
    return images_service.get_image(
        context, collection, images_service.get_image_by_key(context, collection, id).name
    )


@map_router.get("/map/thumbnails/{id}", response_class=Response)
def get_thumbnail_of_point(context: ContextDependency, request: Request, collection: str, id: Id) -> Response:
    """Return the JPEG thumbnail of the image at a point of the map."""
    return _build_thumbnail_response(context, request, collection, id)


@map_router.get("/thumbnails/{name:path}", response_class=Response)
def get_thumbnail(context: ContextDependency, request: Request, collection: str, name: str) -> Response:
    """Return an image's JPEG thumbnail."""
    return _build_thumbnail_response(context, request, collection, name)


def _build_thumbnail_response(
    context: AppContext, request: Request, collection: str, id_or_name: int | str
) -> Response:
    image = images_service.get_image_by_key(context, collection, id_or_name)
    # A cached copy is always revalidated, because an image can be replaced and a session can end.
    headers = {"ETag": f'"{image.digest}"', "Cache-Control": "private, no-cache"}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    jpeg = images_service.load_thumbnail(context, image.digest)
    if jpeg is None:
        raise NotFoundError(f"{image.name} cannot be read, so it has no thumbnail.")
    return Response(jpeg, media_type="image/jpeg", headers=headers)
