"""The Celery application, and the cluster's job queue, which has one Redis list for each `QueueName`.

A message holds a job's id as JSON, and its task name is the job's kind.
"""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, urlencode

import kombu.exceptions
import redis
from celery import Celery
from celery.loaders.base import BaseLoader

from ..core.errors import SetupError, UnavailableError
from ..core.settings import Settings
from ..db.tables import QueueName

_TLS_FILE_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


def create_celery_app(settings: Settings) -> Celery:
    """Return a Celery application for the Redis broker in `settings`."""
    url = settings.get_required("broker_url")
    if not url.startswith(("redis://", "rediss://")):
        raise SetupError("KINSPACE_BROKER_URL must look like redis://:PASSWORD@HOST:6379/0.")
    url, tls_options = _split_tls_options(url)
    app = _IsolatedCelery(url)
    app.conf.update(
        broker_use_ssl=tls_options,
        accept_content=["json"],
        task_ignore_result=True,
        task_send_sent_event=False,
        task_publish_retry_policy={"max_retries": 1, "interval_start": 0},
        # A process reserves only the job that it is running, so no prefetched job waits for a long one.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_send_task_events=True,
        worker_redirect_stdouts=False,
        worker_proc_alive_timeout=30,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_transport_options={
            "socket_timeout": 10,
            "socket_connect_timeout": 2,
            "socket_keepalive": True,
            "priority_steps": [0],
            "max_retries": 0,
        },
    )
    return app


class BrokerQueue:
    """The job queue that publishes to Celery workers through Redis."""

    window = 256
    """The maximum number of jobs in one queue that are sent and not yet claimed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._app = create_celery_app(settings)

    def send(self, job_id: int, kind: str, queue_name: QueueName) -> None:
        """Publish a message for `job_id` to `queue_name`."""
        with self._translate_broker_errors():
            self._app.send_task(kind, (job_id,), queue=queue_name.value, argsrepr=f"job {job_id}")

    def count_messages(self, queue_name: QueueName) -> int:
        """Return the number of messages in `queue_name` that no worker has received."""
        with self._translate_broker_errors(), self._app.producer_or_acquire() as producer:
            return producer.channel.client.llen(queue_name.value)

    def close(self) -> None:
        """Close the connections to the broker."""
        self._app.close()

    @contextmanager
    def _translate_broker_errors(self) -> Iterator[None]:
        try:
            yield
        except (kombu.exceptions.OperationalError, redis.RedisError, OSError) as error:
            raise UnavailableError(self._settings.redact(f"cannot use Redis: {error}")) from None


class _IsolatedLoader(BaseLoader):
    def read_configuration(self, env: str = "") -> Any:
        """Ignore CELERY_CONFIG_MODULE."""
        return {}


class _IsolatedCelery(Celery):
    """Ignores the CELERY_* environment variables, which belong to other applications and stay set for them."""

    backend_cls = "disabled"

    def __init__(self, broker_url: str) -> None:
        self._broker_url = broker_url
        super().__init__(
            "kinspace", broker=broker_url, loader=_IsolatedLoader, fixups=[], set_as_current=False
        )

    def connection_for_read(self, url: str | None = None, **kwargs: Any) -> Any:
        return super().connection_for_read(self._broker_url, **kwargs)

    def connection_for_write(self, url: str | None = None, **kwargs: Any) -> Any:
        return super().connection_for_write(self._broker_url, **kwargs)


def _split_tls_options(url: str) -> tuple[str, dict[str, Any] | None]:
    """Return `url` without its `ssl_*` parameters, and `broker_use_ssl`, which is None without TLS.

    kombu would let the URL's parameters replace `broker_use_ssl`, and Flower reads only the latter.
    """
    base_url, _, query = url.partition("?")
    parameters = dict(parse_qsl(query))
    options = {name: parameters.pop(name) for name in list(parameters) if name.startswith("ssl_")}
    if not options and not url.startswith("rediss://"):
        return url, None
    for name, value in (("ssl_cert_reqs", "required"), ("ssl_check_hostname", "true")):
        if options.get(name, value).lower().removeprefix("cert_") != value:
            raise SetupError(
                f"KINSPACE_BROKER_URL has {name}={options[name]}, but the server's certificate is always "
                "verified. To trust a private CA, replace that parameter with ssl_ca_certs=/path/to/ca.pem."
            )
    for name in _TLS_FILE_OPTIONS:
        if name in options and not os.path.isfile(options[name]):
            raise SetupError(f"KINSPACE_BROKER_URL has {name}={options[name]}, which is not a file.")
    return (
        f"{base_url}?{urlencode(parameters)}" if parameters else base_url,
        options | {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True},
    )
