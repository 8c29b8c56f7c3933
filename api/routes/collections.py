"""Routes that belong to no single collection: the collections, the job queues and the built-in recipes."""

from fastapi import APIRouter

from ...core.schemas.images import Queues
from ...core.schemas.models import CollectionInfo, RecipeInfo
from ...service import recipes as recipes_service
from ...service import status as status_service
from ..dependencies import ContextDependency

router = APIRouter(tags=["collections"])
queue_router = APIRouter(tags=["monitoring"])
recipe_router = APIRouter(tags=["recipes"])


@router.get("/collections")
def list_collections(context: ContextDependency) -> list[CollectionInfo]:
    """List the collections."""
    return status_service.list_collections(context)


@queue_router.get("/queues")
def get_queues(context: ContextDependency) -> Queues:
    """Return the state of the job queues."""
    return status_service.get_queues(context)


@recipe_router.get("/recipes")
def list_recipes() -> list[RecipeInfo]:
    """List the built-in recipes."""
    return recipes_service.list_recipes()
