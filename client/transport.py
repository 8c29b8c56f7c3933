"""The connection to the API, which converts error responses back to exceptions."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import BaseModel

from ..core.errors import KinspaceError, UnavailableError, get_error_class
from ..core.retry import retry_during_outage
from ..core.schemas.images import ImageInfo, ImagePage, ImageState
from ..core.settings import Settings
from . import in_process

ProgressCallback = Callable[[str, int, int], None]
NotifyCallback = Callable[[str], None]

_RETRY_TIMEOUT_SECONDS = 60


class Connection:
    """A connection to one collection. Without KINSPACE_URL, the application runs in this process.

    A request's `path` is relative to the collection, unless it starts with a slash.
    """

    def __init__(
        self,
        settings: Settings,
        collection: str,
        progress: ProgressCallback | None,
        notify: NotifyCallback | None,
    ) -> None:
        self.notify: NotifyCallback = notify or (lambda message: None)
        self.report_progress: ProgressCallback = progress or (lambda stage, done, total: None)
        self._settings = settings
        self._collection_path = f"/collections/{quote(collection)}/"
        self._exit_stack = ExitStack()
        self._has_responded = False
        if settings.url:
            auth_headers = (
                {"Authorization": f"Bearer {settings.get_required('token')}"} if settings.token else {}
            )
            client = httpx.Client(
                base_url=f"{settings.url}/v1", headers=auth_headers, timeout=httpx.Timeout(900, connect=5)
            )
            self._http, self._has_external_worker = self._exit_stack.enter_context(client), lambda: True
        else:
            self._http, self._has_external_worker = self._exit_stack.enter_context(
                in_process.open_in_process_client(settings)
            )

    @property
    def is_standalone(self) -> bool:
        """Whether work stops when this process exits."""
        return not self._has_external_worker()

    def close(self) -> None:
        """Close the HTTP client and any in-process application."""
        self._exit_stack.close()

    @contextmanager
    def stream(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        """Yield a streaming response. Raise a `KinspaceError` for an error status or a transport failure."""
        try:
            with self._http.stream(
                method, path if path.startswith("/") else self._collection_path + path, **request
            ) as response:
                if not response.is_success:
                    response.read()
                    raise _parse_error_response(response)
                self._has_responded = True
                yield response
        except httpx.TransportError as error:
            raise UnavailableError(
                f"{self._settings.url} does not answer: {error or 'the request timed out'}."
            ) from error

    def send(self, method: str, path: str, **request: Any) -> bytes:
        """Send a request and return the response body."""
        with self.stream(method, path, **request) as response:
            return response.read()

    def send_request[R: BaseModel](self, response_type: type[R], method: str, path: str, **request: Any) -> R:
        """Send a request and parse the response as `response_type`."""
        return response_type.model_validate_json(self.send(method, path, **request))

    def send_with_retry[R: BaseModel](
        self, response_type: type[R], method: str, path: str, **request: Any
    ) -> R:
        """Send an idempotent request, retrying during an outage so that work in progress survives a restart.

        Nothing is retried before the first successful response, or in an embedded deployment.
        """
        has_servers = bool(self._settings.url or self._settings.is_cluster)
        return retry_during_outage(
            lambda: self.send_request(response_type, method, path, **request),
            lambda error: has_servers and self._has_responded,
            interval_seconds=1,
            timeout_seconds=_RETRY_TIMEOUT_SECONDS,
        )

    def poll[R: BaseModel](self, response_type: type[R], path: str, **params: Any) -> Iterator[R]:
        """Yield responses to GET `path` indefinitely, at an interval that grows with the elapsed time."""
        started_at = time.monotonic()
        while True:
            yield self.send_with_retry(response_type, "GET", path, params=params)
            time.sleep(min(max((time.monotonic() - started_at) / 40, 0.03), 1))

    def iter_images(self, state: ImageState | None) -> Iterator[ImageInfo]:
        """Yield every image, or those in `state`, fetching one page at a time."""
        after: str | None = ""
        while after is not None:
            params = {"after": after, "limit": 1000} | ({"state": state} if state else {})
            page = self.send_with_retry(ImagePage, "GET", "images", params=params)
            yield from page.images
            after = page.next


def _parse_error_response(response: httpx.Response) -> Exception:
    try:
        body = response.json()
        return get_error_class(body.get("error", ""))(body["detail"])
    except ValueError, KeyError, AttributeError:
        error_type = UnavailableError if response.status_code in (502, 503, 504) else KinspaceError
        return error_type(f"the server answered {response.status_code} {response.reason_phrase}.")
