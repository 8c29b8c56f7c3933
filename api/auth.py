"""Authentication and authorization of requests, which happen before any of the body is read."""

import asyncio
import hmac
import math
import re
import time
import unicodedata
from contextlib import suppress
from ipaddress import ip_address

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import cookie_parser
from starlette.types import ASGIApp, Receive, Scope, Send

from ..core.digests import compute_digest
from ..core.errors import ForbiddenError, KinspaceError, UnauthorizedError
from ..core.schemas.search import SEARCH_TOKEN_PREFIX, TOKEN_CACHE_SECONDS
from ..service import tokens as tokens_service
from ..service.context import AppContext
from .dependencies import USES_COOKIE
from .errors import build_error_response

_SEARCH_PATH_PATTERN = re.compile(
    r"/v1/collections/([^/]+)/(?:search|search/region|neighbours|neighbours/.*)", re.DOTALL
)

_PUBLIC_PATH_PATTERN = re.compile(
    r"/|/ask|/healthz|/openapi\.json|/docs|/(docs|page(/\w+)?)/[\w.-]+|/v1/study(/.*)?"
)
SESSION_COOKIE = "kinspace"


class AuthMiddleware:
    """ASGI middleware that checks the server's token, a search token or the session cookie."""

    def __init__(self, app: ASGIApp, context: AppContext) -> None:
        self._app, self._settings, self._search_tokens = app, context.settings, SearchTokenCache(context)
        self._context = context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._authorize_request(scope)
        except KinspaceError as error:
            return await build_error_response(self._settings, error)(scope, receive, send)
        await self._app(scope, receive, send)

    async def _authorize_request(self, scope: Scope) -> None:
        path, headers = scope["path"], Headers(scope=scope)
        if self._settings.token is None:
            _check_loopback_headers(headers)
        if is_public_path(path):
            return
        if (bearer_token := _get_bearer_token(headers)) and bearer_token.startswith(SEARCH_TOKEN_PREFIX):
            await self._search_tokens.authorize(bearer_token, path)
        elif self._settings.token is not None:
            if "authorization" not in headers and (
                cookie := cookie_parser(headers.get("cookie", "")).get(SESSION_COOKIE)
            ):
                await _check_session(self._context, headers, cookie)
                scope[USES_COOKIE] = True
            else:
                _check_server_token(headers, self._settings.token.get_secret_value())


class SearchTokenCache:
    """A cache of the active search tokens. All are read at once, so an unknown token causes no database query."""

    def __init__(self, context: AppContext) -> None:
        self._context = context
        self._refresh_task: asyncio.Task[None] | None = None
        self._collections_by_digest: dict[str, str] = {}
        self._refreshed_at = -math.inf

    async def authorize(self, token: str, path: str) -> None:
        """Raise `UnauthorizedError` if `token` is not active, or `ForbiddenError` if it does not permit `path`."""
        requested_at = time.monotonic()
        while requested_at - self._refreshed_at >= TOKEN_CACHE_SECONDS:
            if self._refresh_task is None or self._refresh_task.done():
                self._refresh_task = asyncio.create_task(self._refresh())
            await asyncio.shield(self._refresh_task)
        collection = self._collections_by_digest.get(compute_digest(token.encode()))
        if collection is None:
            raise UnauthorizedError("this search token is unknown, or has been revoked.")
        match = _SEARCH_PATH_PATTERN.fullmatch(path)
        if match is None or unicodedata.normalize("NFC", match[1]) != collection:
            raise ForbiddenError(f'this token may only search the collection "{collection}".')

    async def _refresh(self) -> None:
        started_at = time.monotonic()
        self._collections_by_digest, self._refreshed_at = (
            await run_in_threadpool(tokens_service.read_valid_tokens, self._context),
            started_at,
        )


def is_public_path(path: str) -> bool:
    """Return True if a request for `path` needs no token."""
    return _PUBLIC_PATH_PATTERN.fullmatch(path) is not None


def is_loopback(host: str) -> bool:
    """Return True if `host` is "localhost" or a loopback address."""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


def _get_bearer_token(headers: Headers) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


async def _check_session(context: AppContext, headers: Headers, cookie: str) -> None:
    """Raise unless `cookie` belongs to an active session and the request is same-origin."""
    if not (
        tokens_service.has_valid_signature(context, cookie)
        and await run_in_threadpool(tokens_service.is_session_active, context, cookie)
    ):
        raise UnauthorizedError("the cookie's session has expired or ended. Sign in with KINSPACE_TOKEN.")
    # SameSite counts another port, or a sibling host, as the same site.
    is_cross_origin = any(
        origin.partition("://")[2] != headers.get("host") for origin in headers.getlist("origin")
    )
    if is_cross_origin or headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise ForbiddenError("only this server's own page may use its cookie.")


def _check_server_token(headers: Headers, expected_token: str) -> None:
    if (bearer_token := _get_bearer_token(headers)) is None:
        raise UnauthorizedError('this server needs its KINSPACE_TOKEN, as "Authorization: Bearer TOKEN".')
    if not hmac.compare_digest(bearer_token.encode(), expected_token.encode()):
        raise UnauthorizedError("the token is not this server's KINSPACE_TOKEN.")


def _check_loopback_headers(headers: Headers) -> None:
    """Raise `ForbiddenError` unless `Host` is a loopback host and any `Origin` matches it.

    Any web page can make a browser send a request to a loopback address, but it cannot set these two headers.
    """
    host = headers.get("host", "")
    if not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
        raise ForbiddenError("with no KINSPACE_TOKEN, the Host must be localhost or a loopback address.")
    if any(origin != f"http://{host}" for origin in headers.getlist("origin")):
        raise ForbiddenError("with no KINSPACE_TOKEN, a page of another Origin may not call this server.")
