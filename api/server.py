"""The HTTP server: the application with authentication, monitoring, the web pages and the OpenAPI documentation."""

import gc
import socket
import threading
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from starlette.staticfiles import StaticFiles
from swagger_ui_bundle import swagger_ui_path

from ..core.process import preload_modules
from ..models import artifacts
from ..service import inference
from ..service.context import AppContext
from ..service.search import by_name
from ..service.studies import screens
from .app import create_app
from .auth import AuthMiddleware, is_public_path
from .errors import ErrorResponse
from .middleware import BodySizeLimitMiddleware, MetricsCollector, RequestLoggingMiddleware
from .routes import monitoring, pages

_ERROR_RESPONSE_SPEC = {
    "description": "An error.",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorResponse"}}},
}

_QUERY_LIBRARIES = ("huggingface_hub.file_download", "numpy.random", "pillow_heif")


def create_server_app(context: AppContext) -> FastAPI:
    """Return the application with the middleware and routes that an in-process caller does not need."""
    app = create_app(context)
    app.state.metrics = MetricsCollector(context)
    app.include_router(monitoring.router)
    app.include_router(pages.router)
    _add_openapi_docs(app)
    # The middleware that is added last receives a request first.
    app.add_middleware(BodySizeLimitMiddleware)
    app.add_middleware(AuthMiddleware, context)
    app.add_middleware(RequestLoggingMiddleware, context.settings, app.state.metrics, app.routes)
    return app


def serve_api(context: AppContext, listener: socket.socket) -> None:
    """Serve on `listener` until SIGINT or SIGTERM, then finish the requests in progress."""
    config = uvicorn.Config(
        create_server_app(context),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        # Exceeds the idle timeouts of clients and load balancers, so no connection is closed as it is reused.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=30,
    )
    context.runtime.start_background_tasks()
    threading.Thread(target=_preload_query_modules).start()
    uvicorn.Server(config).run([listener])


def _add_openapi_docs(app: FastAPI) -> None:
    """Extend the OpenAPI schema of `app`, and serve Swagger UI at /docs."""
    generate_schema = app.openapi
    app.openapi = cache(lambda: _extend_openapi_schema(generate_schema()))
    html = Path(__file__).with_suffix(".html").read_text("utf-8")
    app.add_route("/docs", lambda request: HTMLResponse(html), include_in_schema=False)
    app.mount("/docs", StaticFiles(directory=swagger_ui_path))


def _extend_openapi_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Add the security scheme and the error responses to `schema` in place, and return it."""
    components = schema["components"]
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    components["schemas"]["ErrorResponse"] = ErrorResponse.model_json_schema()
    del components["schemas"]["HTTPValidationError"], components["schemas"]["ValidationError"]
    for path, operations in schema["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if is_public_path(path) else [{"token": []}]
            operation["responses"].pop("422", None)
            operation["responses"] |= {"4XX": _ERROR_RESPONSE_SPEC, "5XX": _ERROR_RESPONSE_SPEC}
    return schema


def _preload_query_modules() -> None:
    preload_modules(inference, artifacts, screens, by_name)
    for library in _QUERY_LIBRARIES:
        import_module(library)
    # A full garbage collection would otherwise traverse every library's objects, and delay requests.
    gc.freeze()
    gc.set_threshold(20_000)
