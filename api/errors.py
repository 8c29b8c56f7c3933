"""Conversion of the application's and the framework's errors to one JSON response format."""

import errno

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from ..core.errors import (
    InputError,
    KinspaceError,
    LimitError,
    NotFoundError,
    UnavailableError,
    format_validation_error,
)
from ..core.limits import MAX_FILES_PER_REQUEST
from ..core.settings import Settings
from ..formats.images.discovery import make_printable

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "60"}}
_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


# The body of every error response. The class's name is that of the OpenAPI component.
class ErrorResponse(BaseModel):
    error: str = Field(description="The kind of error.", examples=["InputError"])
    detail: str = Field(description="The cause and, where it can be said, what would be accepted.")


def build_error_response(settings: Settings, error: KinspaceError) -> JSONResponse:
    """Return the JSON response for `error`, with the secrets in `settings` redacted."""
    detail = make_printable(settings.redact(str(error)))
    body = ErrorResponse(error=type(error).__name__, detail=detail)
    return JSONResponse(body.model_dump(), error.status, _HEADERS_BY_STATUS.get(error.status))


def add_exception_handlers(app: FastAPI, settings: Settings) -> None:
    """Register the handlers that convert exceptions to error responses."""

    @app.exception_handler(KinspaceError)
    async def handle_kinspace_error(request: Request, error: KinspaceError) -> JSONResponse:
        return build_error_response(settings, error)

    @app.exception_handler(OSError)
    async def handle_storage_error(request: Request, error: OSError) -> JSONResponse:
        if error.errno not in _STORAGE_ERRNOS:
            raise error
        return build_error_response(
            settings, UnavailableError(f"cannot write a temporary file: {error.strerror}.")
        )

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
        first_error = error.errors()[0]
        if first_error["type"] == "json_invalid":
            cause = (
                f"the body is not JSON: {first_error['ctx']['error']}, at character {first_error['loc'][1]}."
            )
        else:
            message = format_validation_error(
                error, lambda location: ".".join(location[1:]) or "the request", keep_prefix=True
            )
            cause = f"{message}."
        return build_error_response(settings, InputError(cause))

    @app.exception_handler(HTTPException)
    async def handle_http_exception(request: Request, error: HTTPException) -> JSONResponse:
        if isinstance(error.__cause__, OSError):
            return await handle_storage_error(request, error.__cause__)
        cause = _translate_http_exception(request, error)
        response = build_error_response(settings, cause)
        response.status_code = cause.status if isinstance(cause, LimitError) else error.status_code
        response.headers.update(error.headers or {})
        return response


def _translate_http_exception(request: Request, error: HTTPException) -> KinspaceError:
    if error.status_code == 404:
        return NotFoundError("there is no such route. /openapi.json lists them.")
    if error.status_code == 405:
        return InputError(f"this route does not take {request.method}. /openapi.json lists what it takes.")
    if error.status_code == 413:
        return LimitError(error.detail)
    if error.detail.startswith("Too many files"):
        return LimitError(f"one request takes at most {MAX_FILES_PER_REQUEST} files.")
    if isinstance(error.__cause__, RecursionError):
        return InputError("the body's JSON is nested too deeply.")
    return InputError(f"the body cannot be read: {str(error.__cause__ or error.detail).rstrip('.')}.")
