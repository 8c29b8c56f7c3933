"""The FastAPI application. `server.py` adds the middleware and routes that are needed to listen on a port."""

from fastapi import Depends, FastAPI

from ..service.context import AppContext
from .dependencies import ThreadQuotas, hold_thread_quota
from .errors import add_exception_handlers
from .routes import collections, exports, images, imports, models, search, sources, studies, tags, tokens
from .validation import reject_unknown_names

# Routes are matched in order, so the most frequently requested come first.
_COLLECTION_ROUTERS = [
    search.router,
    studies.router,
    models.router,
    tags.router,
    images.router,
    sources.router,
    imports.router,
    images.placement_router,
    search.explanation_router,
    models.evaluation_router,
    images.map_router,
    exports.router,
    tokens.router,
]


def create_app(context: AppContext, is_operator: bool = False) -> FastAPI:
    """Return the application, without authentication or monitoring.

    If `is_operator` is true, every caller is the user who owns the process, and may name any source.
    """
    app = FastAPI(
        title="Kinspace",
        version="1",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        dependencies=[Depends(reject_unknown_names), Depends(hold_thread_quota, scope="function")],
    )
    app.state.context, app.state.is_operator = context, is_operator
    app.state.search_batcher = search.create_search_batcher(context)
    app.state.thread_quotas = ThreadQuotas()
    add_routes(app)
    add_exception_handlers(app, context.settings)
    return app


def add_routes(app: FastAPI) -> None:
    """Include the router of every resource in `app`."""
    for router in (
        collections.router,
        collections.recipe_router,
        collections.queue_router,
        images.model_file_router,
    ):
        app.include_router(router, prefix="/v1")
    app.include_router(studies.respondent_router)
    for router in _COLLECTION_ROUTERS:
        app.include_router(router, prefix="/v1/collections/{collection}")
