"""Logging for the long-running commands: one line of JSON per event on stderr, with secrets redacted."""

import logging
from typing import Any

import structlog

from .settings import Settings


def configure_json_logging(settings: Settings) -> None:
    """Format every log record, including other libraries', as JSON. A record's `extra` items become fields."""

    def redact_event(logger: Any, level: str, event: Any) -> Any:
        return {
            key: settings.redact(value) if isinstance(value, str) else value for key, value in event.items()
        }

    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[
                structlog.processors.TimeStamper(fmt="iso", key="time"),
                structlog.stdlib.add_log_level,
                structlog.stdlib.add_logger_name,
                structlog.stdlib.ExtraAdder(),
                structlog.processors.format_exc_info,
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                redact_event,
                structlog.processors.JSONRenderer(default=lambda value: settings.redact(str(value))),
            ]
        )
    )
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.getLogger("alembic").setLevel(logging.WARNING)
    # botocore's warnings quote the responses of credential providers. The relevant errors are raised anyway.
    logging.getLogger("botocore").setLevel(logging.CRITICAL)
    logging.captureWarnings(True)
