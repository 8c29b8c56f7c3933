"""ASGI middleware for request logging and body size limits, and the Prometheus metrics."""

import logging
import time
from collections.abc import Iterator, Sequence
from http import HTTPMethod

from fastapi.params import Form
from fastapi.routing import iter_route_contexts
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..core.errors import KinspaceError, UnavailableError
from ..core.limits import MAX_JSON_BYTES, MAX_REQUEST_BYTES, MAX_STUDY_BODY_BYTES
from ..core.settings import Settings
from ..service import status as status_service
from ..service.context import AppContext
from .auth import is_public_path
from .errors import build_error_response

_LATENCY_BUCKETS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

# Operators filter on this name, which docs/http.md documents.
log = logging.getLogger("kinspace.api.journal")


class MetricsCollector(Collector):
    """Prometheus metrics of this process's requests, and of the workload that the database records."""

    def __init__(self, context: AppContext) -> None:
        self._context = context
        self.registry = CollectorRegistry()
        labels = ("method", "route", "status")
        self._request_counter = Counter(
            "kinspace_requests", "Requests answered.", labels, registry=self.registry
        )
        self._latency_histogram = Histogram(
            "kinspace_request_seconds",
            "Time to answer.",
            labels,
            registry=self.registry,
            buckets=_LATENCY_BUCKETS_SECONDS,
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def observe_request(self, method: str, route: str, status: int, duration_seconds: float) -> None:
        """Count one request and record its latency."""
        self._request_counter.labels(method, route, status).inc()
        self._latency_histogram.labels(method, route, status).observe(duration_seconds)

    def collect(self) -> Iterator[Metric]:
        """Yield whether the database is reachable and, if it is, the workload's gauges."""
        try:
            gauges = list(_iter_workload_gauges(status_service.get_workload(self._context)))
        except UnavailableError:
            gauges = []
        yield GaugeMetricFamily("kinspace_database_up", "Whether the database answered.", bool(gauges))
        yield from gauges


def _iter_workload_gauges(workload: status_service.Workload) -> Iterator[Metric]:
    for name, description, labels, counts in (
        ("kinspace_images", "Images.", ("collection", "state"), workload.image_counts),
        ("kinspace_open_jobs", "Jobs that are not done.", ("lane", "state"), workload.job_counts),
    ):
        gauge = GaugeMetricFamily(name, description, labels=labels)
        for label_values, count in counts.items():
            gauge.add_metric(label_values, count)
        yield gauge
    yield GaugeMetricFamily(
        "kinspace_open_trainings", "Trainings that have not ended.", workload.open_training_count
    )


class RequestLoggingMiddleware:
    """Logs and counts every request, and sends an error response if its route raises an unhandled exception."""

    def __init__(
        self, app: ASGIApp, settings: Settings, metrics: MetricsCollector, routes: Sequence[BaseRoute]
    ) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics
        # The route in a request's scope does not include its router's prefix.
        self._path_templates = {
            id(route_context.original_route): route_context.path_format
            for route_context in iter_route_contexts(routes)
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_at, status = time.perf_counter(), 0

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record_status)
        except Exception:
            log.exception("a request failed", extra={"method": scope["method"], "path": scope["path"]})
            if not status:
                error = KinspaceError("the server failed. Its log has the cause.")
                await build_error_response(self._settings, error)(scope, receive, send_and_record_status)
        finally:
            self._record_request(scope, status, time.perf_counter() - started_at)

    def _record_request(self, scope: Scope, status: int, duration_seconds: float) -> None:
        # Label values come from fixed sets, so that a caller cannot increase the metrics' cardinality.
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        route = self._path_templates.get(id(scope.get("route"))) or "none"
        self._metrics.observe_request(method, route, status, duration_seconds)
        if route != "/healthz":
            fields = {"method": method, "route": route, "path": scope["path"], "status": status}
            log.info("request", extra=fields | {"milliseconds": round(duration_seconds * 1000, 1)})


class BodySizeLimitMiddleware:
    """Rejects a request whose body exceeds the limit for its route.

    Starlette's limiter supports only one limit, and responds in plain text.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, received_bytes = Headers(scope=scope), 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            _check_body_size(scope, headers, int(headers.get("content-length", 0)))
            message = await receive()
            received_bytes += len(message.get("body", b""))
            _check_body_size(scope, headers, received_bytes)
            return message

        await self._app(scope, receive_within_limit, send)


def _check_body_size(scope: Scope, headers: Headers, byte_count: int) -> None:
    if byte_count > MAX_STUDY_BODY_BYTES and is_public_path(scope["path"]):
        raise HTTPException(413, f"a respondent's request may be at most {MAX_STUDY_BODY_BYTES // 2**10} kB.")
    if byte_count <= MAX_JSON_BYTES:
        return
    # While FastAPI reads a body, it reports any exception but HTTPException as a parsing error.
    if not _is_upload(scope, headers):
        raise HTTPException(413, f"a body that is not an upload may be at most {MAX_JSON_BYTES // 2**20} MB.")
    if byte_count > MAX_REQUEST_BYTES:
        raise HTTPException(413, f"one request may be at most {MAX_REQUEST_BYTES // 2**20} MB.")


def _is_upload(scope: Scope, headers: Headers) -> bool:
    """Return True if the request is multipart and its route declares a form.

    An upload is streamed to disk. Any other body is held in memory, regardless of its `Content-Type`.
    """
    body_field = getattr(scope.get("route"), "body_field", None)
    is_multipart = headers.get("content-type", "").lower().startswith("multipart/form-data")
    return is_multipart and body_field is not None and isinstance(body_field.field_info, Form)
