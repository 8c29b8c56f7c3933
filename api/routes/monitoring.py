"""The routes for health checks and for Prometheus."""

from typing import Literal

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from ...service.status import check_database
from ..dependencies import ContextDependency

router = APIRouter(tags=["monitoring"])


@router.get("/healthz")
def get_health(context: ContextDependency) -> dict[str, Literal["ok"]]:
    """Check the database. The status is 503, with the cause, if it is unreachable."""
    check_database(context)
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(request: Request) -> PlainTextResponse:
    """Return the metrics in Prometheus's text format."""
    text = generate_latest(request.app.state.metrics.registry)
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")
