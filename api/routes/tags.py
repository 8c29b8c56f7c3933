"""Routes that train a tag model and export its tags."""

from typing import Annotated

from fastapi import APIRouter, Form, Request
from fastapi.responses import StreamingResponse

from ...core.errors import InputError
from ...core.schemas.images import TagFormat, TaggerInfo
from ...core.schemas.models import TrainingInfo
from ...service import tags as tags_service
from ...service import training as training_service
from ..dependencies import ContextDependency, Uploads, authorize_recipe
from .exports import build_attachment_response
from .imports import NamesFile

router = APIRouter(tags=["tags"])


@router.post("/tags", status_code=202)
def train_tags(
    context: ContextDependency,
    request: Request,
    collection: str,
    uploads: Uploads,
    listing: NamesFile,
    recipe: Annotated[str, Form(description="A built-in recipe's name, or a recipe's TOML.")] = "default",
) -> TrainingInfo:
    """Train on one table of labels in the background. The model becomes active once it has tagged the collection."""
    authorize_recipe(request, recipe)
    if len(uploads) != 1:
        raise InputError("give one table of labels.")
    return training_service.train_tags(context, collection, uploads[0], listing, recipe)


@router.get("/tags")
def get_tags(context: ContextDependency, collection: str) -> TaggerInfo:
    """Return the active tag model, with each tag's held-out precision and recall."""
    return tags_service.get_tags(context, collection)


@router.get("/tags/export", response_class=StreamingResponse)
def export_tags(context: ContextDependency, collection: str, format: TagFormat = "csv") -> StreamingResponse:
    """Export every image's tags and probabilities."""
    return build_attachment_response(
        "tags", format, lambda file: training_service.export_tags(context, collection, format, file)
    )
