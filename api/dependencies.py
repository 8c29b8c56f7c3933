"""FastAPI dependencies that several routes share: the context, uploads, permission checks and thread quotas."""

import asyncio
import inspect
import os
import unicodedata
from collections.abc import AsyncIterator
from typing import Annotated
from weakref import WeakValueDictionary

from anyio.to_thread import current_default_thread_limiter
from fastapi import Depends, File, Form, Request, UploadFile

from ..core import limits
from ..core.errors import ForbiddenError, InputError, LimitError
from ..service import recipes as recipes_service
from ..service.context import AppContext, Upload

USES_COOKIE = "kinspace.uses_cookie"
"""The key of the ASGI scope that marks a request authenticated by the page's cookie."""

THREAD_QUOTA = max(8, os.process_cpu_count() or 1)
"""The maximum number of concurrent requests for one collection or study, among the routes that share an OpenAPI tag."""
_MAX_THREADS = 64 * THREAD_QUOTA


async def _get_context(request: Request) -> AppContext:
    return request.app.state.context


async def _parse_uploads(
    files: Annotated[list[UploadFile], File()],
    names: Annotated[
        list[str] | None,
        Form(description="A name for each file, for names that a multipart file name cannot hold."),
    ] = None,
) -> list[Upload]:
    if len(files) > limits.MAX_FILES_PER_REQUEST:
        raise LimitError(f"one request takes at most {limits.MAX_FILES_PER_REQUEST} files.")
    if names and len(names) != len(files):
        raise InputError(f"there are {len(files)} files but {len(names)} names.")
    names = names or [file.filename or "" for file in files]
    return [Upload(name, file.file) for name, file in zip(names, files, strict=True)]


def select_file_or_text(field_names: str, file: UploadFile | None, text: str | None) -> Upload | str:
    """Return whichever of `file` and `text` is set. Raise `InputError`, naming `field_names`, unless exactly one is."""
    if file is not None and text is None:
        return Upload(file.filename or "image", file.file)
    if file is None and text is not None:
        return text
    raise InputError(f"give exactly one of {field_names}.")


async def reject_session_cookie(request: Request) -> None:
    """Raise `ForbiddenError` if the request was authenticated by the session cookie.

    The routes that manage credentials depend on this, because a new credential could outlive the session.
    """
    if request.scope.get(USES_COOKIE):
        raise ForbiddenError(
            'the page\'s cookie cannot manage tokens or sessions. Send "Authorization: Bearer TOKEN".'
        )


def authorize_recipe(request: Request, recipe: str | None) -> None:
    """Raise unless the caller may use `recipe`. Every route that takes a recipe calls this first."""
    if recipe is not None:
        recipes_service.authorize_recipe(
            request.app.state.context.settings, recipe, request.app.state.is_operator
        )


ContextDependency = Annotated[AppContext, Depends(_get_context)]
Uploads = Annotated[list[Upload], Depends(_parse_uploads)]


class ThreadQuotas:
    """Semaphores that keep slow requests for one collection from occupying the threads that others need.

    A request over its quota waits in the event loop, where it holds no thread and no database connection.
    """

    def __init__(self) -> None:
        self._semaphores: WeakValueDictionary[tuple[str, ...], asyncio.Semaphore] = WeakValueDictionary()

    def get_semaphore(self, request: Request) -> asyncio.Semaphore:
        """Return the semaphore of the request's quota. It exists only while a request refers to it."""
        owner = request.path_params.get("collection") or request.query_params.get("study", "")
        key = (unicodedata.normalize("NFC", owner), *request.scope["route"].tags)
        if (semaphore := self._semaphores.get(key)) is None:
            semaphore = self._semaphores[key] = asyncio.Semaphore(THREAD_QUOTA)
            # The limiter belongs to the running event loop, so it cannot be set when the app is created.
            current_default_thread_limiter().total_tokens = _MAX_THREADS
        return semaphore


async def hold_thread_quota(request: Request) -> AsyncIterator[None]:
    """Hold the request's quota semaphore while a synchronous route runs.

    Every route depends on this. An async route acquires the semaphore itself if it needs a thread.
    """
    if inspect.iscoroutinefunction(request.scope["route"].endpoint):
        yield
    else:
        async with request.app.state.thread_quotas.get_semaphore(request):
            yield
