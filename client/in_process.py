"""An HTTP client that calls the application in the caller's process, without a socket."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, cast

import httpx
from a2wsgi import ASGIMiddleware

from ..api.app import create_app
from ..core.settings import Settings
from ..scheduler import runtime
from ..service.context import AppContext, Runtime, open_context


@contextmanager
def open_in_process_client(settings: Settings) -> Iterator[tuple[httpx.Client, Callable[[], bool]]]:
    """Yield an httpx client, and a function that returns True if another process finishes this one's jobs."""
    settings = settings.model_copy(update={"home": settings.home.absolute()})
    with closing(open_context(settings, _create_runtime)) as context, _run_event_loop() as loop:
        application: Any = create_app(context, is_operator=True)
        transport = _StreamingTransport(ASGIMiddleware(application, loop=loop))
        with httpx.Client(transport=transport, base_url="http://localhost/v1", trust_env=False) as client:
            yield client, lambda: context.runtime.has_external_worker()


def _create_runtime(context: AppContext) -> Runtime:
    """Create the runtime. This wrapper defers the scheduler's import, which read-only commands do not need."""
    return runtime.create_runtime(context)


class _StreamingTransport(httpx.BaseTransport):
    """A WSGI transport that streams the request body. httpx's would hold two copies of an upload in memory."""

    def __init__(self, wsgi_app: ASGIMiddleware) -> None:
        self._wsgi_app = wsgi_app

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        def call_app(environ: Any, start_response: Any) -> Any:
            # WSGI requires the path's bytes as Latin-1, but httpx passes it decoded.
            environ["PATH_INFO"] = environ["PATH_INFO"].encode().decode("latin-1")
            environ["wsgi.input"] = _ChunkReader(cast(httpx.SyncByteStream, request.stream))
            return self._wsgi_app(environ, start_response)

        request_without_body = httpx.Request(
            request.method, request.url, headers=request.headers, stream=httpx.ByteStream(b"")
        )
        return httpx.WSGITransport(call_app).handle_request(request_without_body)


class _ChunkReader:
    """A file-like `wsgi.input` that reads from an iterable of chunks."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._buffer = filter(None, chunks), memoryview(b"")

    def read(self, size: int) -> bytes:
        buffer = self._buffer or memoryview(next(self._chunks, b""))
        self._buffer = buffer[size:]
        return bytes(buffer[:size])


@contextmanager
def _run_event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Yield an event loop that runs in a background thread."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
