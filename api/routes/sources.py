"""Routes for the buckets and directories that the server reads directly."""

from fastapi import APIRouter, Request

from ...core.schemas.images import Copied
from ...core.schemas.sources import CopyRequest, SourceInfo, SourceRequest, WatchRequest
from ...service import sources as sources_service
from ..dependencies import ContextDependency

router = APIRouter(tags=["sources"])


@router.post("/sources", status_code=201, name="watch")
def watch_source(
    context: ContextDependency, request: Request, collection: str, body: WatchRequest
) -> SourceInfo:
    """Keep the collection synchronized with a source. `/status` lists the sources."""
    body = sources_service.apply_stored_access(context, collection, body)
    is_restricted = not request.app.state.is_operator
    return sources_service.watch_source(context, collection, _authorize_source(request, body), is_restricted)


@router.delete("/sources", status_code=204)
def stop_watching(context: ContextDependency, collection: str, location: str) -> None:
    """Stop watching a source. Its images are kept."""
    sources_service.stop_watching(context, collection, sources_service.canonicalize_location(location))


@router.post("/copies", status_code=202)
def copy_objects(context: ContextDependency, request: Request, collection: str, body: CopyRequest) -> Copied:
    """Add the next batch of objects under a bucket's prefix."""
    return sources_service.copy_objects(context, collection, _authorize_source(request, body))


def _authorize_source[S: SourceRequest](request: Request, source_request: S) -> S:
    """Return `source_request` with its location resolved. Raise unless the caller may read that location."""
    state = request.app.state
    return source_request.model_copy(
        update={
            "location": sources_service.authorize_location(
                state.context.settings, source_request.location, state.is_operator, source_request.access
            )
        }
    )
