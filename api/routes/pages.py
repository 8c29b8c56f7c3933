"""Routes for the web pages' static files, and for the session cookie that the pages use instead of the token."""

from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePath

from fastapi import APIRouter, Depends, Request, Response

from ...core.errors import NotFoundError
from ...service import tokens as tokens_service
from ...service.context import AppContext
from ..auth import SESSION_COOKIE
from ..dependencies import ContextDependency, reject_session_cookie

router = APIRouter(tags=["page"])

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATIC_HEADERS = {
    "Cache-Control": "no-cache",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'"


@router.get("/", include_in_schema=False)
def get_owner_page() -> Response:
    """Return the owner's page."""
    return get_static_file("index.html")


@router.get("/ask", include_in_schema=False)
def get_respondent_page() -> Response:
    """Return the page on which respondents answer a study."""
    return get_static_file("ask.html")


@router.get("/page/{name:path}", include_in_schema=False)
def get_static_file(name: str) -> Response:
    """Return a static file of the web pages."""
    file = _find_static_file(name)
    if file is None or PurePath(name).suffix not in _MEDIA_TYPES:
        raise NotFoundError("the page has no such file.")
    # Crowdsourcing platforms may embed a study in a frame.
    policy = (
        _CONTENT_SECURITY_POLICY
        if name == "ask.html"
        else f"{_CONTENT_SECURITY_POLICY}; frame-ancestors 'none'"
    )
    headers = _STATIC_HEADERS | {"Content-Security-Policy": policy}
    return Response(file.read_bytes(), media_type=_MEDIA_TYPES[PurePath(name).suffix], headers=headers)


@router.post("/v1/session", status_code=204, dependencies=[Depends(reject_session_cookie)])
def sign_in(context: ContextDependency, request: Request, response: Response) -> None:
    """Exchange the token for a session cookie, which expires and is valid only for same-origin requests."""
    if context.settings.token:
        _delete_current_session(context, request)
        is_https = request.headers.get("origin", "").startswith("https:")
        response.set_cookie(
            SESSION_COOKIE,
            tokens_service.create_session(context),
            httponly=True,
            samesite="strict",
            secure=is_https,
        )


@router.delete("/v1/session", status_code=204)
def sign_out(context: ContextDependency, request: Request, response: Response) -> None:
    """End the cookie's session on the server."""
    _delete_current_session(context, request)
    response.delete_cookie(SESSION_COOKIE)


def _find_static_file(path: str) -> Traversable | None:
    """Return the file at `path` in the static directory, or None.

    Each segment is matched against a directory listing, so `..` and absolute paths match nothing.
    """
    entry = files("kinspace.api.static")
    for segment in path.split("/"):
        children = {child.name: child for child in entry.iterdir()} if entry.is_dir() else {}
        if segment not in children:
            return None
        entry = children[segment]
    return entry if entry.is_file() else None


def _delete_current_session(context: AppContext, request: Request) -> None:
    if context.settings.token and (cookie := request.cookies.get(SESSION_COOKIE)):
        tokens_service.delete_session(context, cookie)
