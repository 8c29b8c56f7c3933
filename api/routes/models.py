"""Routes that train, activate, export, import, compare and evaluate models."""

from typing import Annotated

from fastapi import APIRouter, Form, Query, Request, Response, UploadFile
from pydantic import Json

from ...core import limits
from ...core.schemas.base import Id, ModelNumber
from ...core.schemas.imports import ImportKind, ImportOptions
from ...core.schemas.models import (
    Cancelled,
    Comparison,
    ComparisonRequest,
    Evaluation,
    ModelInfo,
    ModelPage,
    RecipeRequest,
    Retraining,
    Status,
    TrainingInfo,
    TrainingRequest,
)
from ...service import comparison as comparison_service
from ...service import evaluation as evaluation_service
from ...service import models as models_service
from ...service import status as status_service
from ...service import training as training_service
from ...service.context import Upload
from ..dependencies import ContextDependency, Uploads, authorize_recipe
from .imports import NamesFile

router = APIRouter(tags=["models"])
evaluation_router = APIRouter(tags=["models"])


@router.get("/status")
def get_status(context: ContextDependency, collection: str) -> Status:
    """Return the collection's status."""
    return status_service.get_status(context, collection)


@router.post("/trainings", status_code=202, name="train")
def start_training(
    context: ContextDependency, request: Request, collection: str, body: TrainingRequest | None = None
) -> TrainingInfo:
    """Start a training in the background. The model becomes active once it has placed the collection."""
    body = body or TrainingRequest()
    authorize_recipe(request, body.recipe)
    return training_service.train_model(context, collection, body)


@router.post("/checks/recipe", status_code=204)
def check_recipe(context: ContextDependency, request: Request, collection: str, body: RecipeRequest) -> None:
    """Validate a recipe for training on the collection. Nothing is stored."""
    authorize_recipe(request, body.recipe)
    training_service.check_recipe(context, collection, body.recipe)


@router.get("/trainings/{id}")
def get_training(context: ContextDependency, collection: str, id: Id) -> TrainingInfo:
    """Return a training's state and progress."""
    return status_service.get_training(context, collection, id)


@router.put("/retraining")
def set_retraining(
    context: ContextDependency, request: Request, collection: str, body: Retraining
) -> Retraining:
    """Set whether the scheduler retrains when the judgments change."""
    authorize_recipe(request, body.recipe)
    return training_service.set_retraining(context, collection, body)


@router.post("/cancel", name="cancel")
def cancel_trainings(context: ContextDependency, collection: str) -> Cancelled:
    """Cancel the unfinished trainings, and any model activation in progress."""
    return training_service.cancel_trainings(context, collection)


@router.get("/models")
def list_models(
    context: ContextDependency,
    collection: str,
    after: Id = 0,
    limit: Annotated[int, Query(ge=1, le=limits.MAX_PAGE_SIZE)] = 100,
) -> ModelPage:
    """List one page of models."""
    return models_service.list_models(context, collection, after, limit)


@router.get("/models/{number}")
def get_model(context: ContextDependency, collection: str, number: ModelNumber) -> ModelInfo:
    """Return one model's details."""
    return models_service.get_model_info(context, collection, number)


@router.post("/models/{number}/activate", status_code=202, name="activate")
def activate_model(context: ContextDependency, collection: str, number: ModelNumber) -> ModelInfo:
    """Activate a model. It becomes active once it has placed the remaining images."""
    return models_service.activate_model(context, collection, number)


@router.get("/models/{number}/file", response_class=Response)
def export_model(context: ContextDependency, collection: str, number: ModelNumber) -> Response:
    """Return the model as one file, for `POST /models` or `POST /v1/place` on another installation."""
    data = models_service.export_model(context, collection, number)
    headers = {"Content-Disposition": f"attachment; filename=model-{number}.kinspace"}
    return Response(data, media_type="application/octet-stream", headers=headers)


@router.post("/models", status_code=202)
def import_model(
    context: ContextDependency,
    request: Request,
    collection: str,
    file: UploadFile,
    activate: Annotated[bool, Form()] = True,
) -> ModelInfo:
    """Add an exported file as the next model, which places the collection. A missing collection is created."""
    upload = Upload(file.filename or "model", file.file)
    return models_service.import_model(context, collection, upload, activate, request.app.state.is_operator)


@router.post("/comparison", name="compare")
def compare_models(context: ContextDependency, collection: str, body: ComparisonRequest) -> Comparison:
    """Return two models' metrics, and some images' neighbours under each. Searches are not affected."""
    return comparison_service.compare_models(context, collection, body)


@evaluation_router.post("/evaluations", name="evaluate")
def evaluate_model(
    context: ContextDependency,
    collection: str,
    uploads: Uploads,
    listing: NamesFile,
    kind: Annotated[ImportKind | None, Form(description="Required if the file's kind is ambiguous.")] = None,
    model: Annotated[ModelNumber | None, Form(description="By default, the active one.")] = None,
    options: Annotated[Json[ImportOptions] | None, Form(description="How to read the file, as JSON.")] = None,
) -> Evaluation:
    """Score a model and the baselines on one file of new judgments. The judgments are not stored."""
    import_options = options or ImportOptions()
    return evaluation_service.evaluate_model(
        context,
        collection,
        uploads,
        kind=kind,
        options=import_options,
        names_file=listing,
        model_number=model,
    )
