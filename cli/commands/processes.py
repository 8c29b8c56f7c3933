"""Commands that run a deployment's processes: the migration, workers, the scheduler, the API server and Flower."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from ...api import auth, server
from ...core import logging, process, retry
from ...core import settings as settings_module
from ...core.errors import InputError, SetupError, UnavailableError
from ...db import schema
from ...scheduler import runtime
from ...service import context as app_context
from ...service import faults, sources
from ...worker import celery_app, flower, supervisor
from ..options import Collection, Json
from ..output import print_result

app = Typer()

Heartbeat = Annotated[Path | None, Option(help="Touch this file twice a second, for a health check.")]

Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="With 0, any free port.")]


@app.command("migrate")
def migrate_database(collection: Collection = "default", as_json: Json = False) -> None:
    """Migrate the database to this version, create the buckets, and watch the inbox."""
    previous_version = sources.install_deployment(settings_module.read_settings(), runtime.create_runtime)
    print_result(
        {"found": previous_version, "schema": schema.SCHEMA_VERSION},
        as_json,
        [f"The database has schema {schema.SCHEMA_VERSION}."],
    )


@app.command("worker")
def run_worker(
    concurrency: Annotated[
        int | None,
        Option(min=1, max=1024, help="Processes for bulk and training jobs. By default, one per core."),
    ] = None,
    heartbeat: Heartbeat = None,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Run the cluster's jobs, for every collection."""
    settings = settings_module.read_settings()
    celery_app.create_celery_app(settings).close()
    _start_context().close()
    supervisor.supervise_workers(
        concurrency or settings_module.count_usable_cores(settings), _create_shutdown_waiter(heartbeat)
    )


@app.command("scheduler")
def run_scheduler(
    heartbeat: Heartbeat = None, collection: Collection = "default", as_json: Json = False
) -> None:
    """Plan trainings, activate models, re-send lost jobs and watch sources, for every collection."""
    with closing(_start_context()) as context:
        wait_for_shutdown = _create_shutdown_waiter(heartbeat)
        if context.settings.is_cluster:
            return runtime.run_cluster_scheduler(context, wait_for_shutdown)
        context.runtime.start_background_tasks()
        while not wait_for_shutdown():
            pass


@app.command("serve")
def serve_api(
    host: Host = "127.0.0.1", port: Port = 8000, collection: Collection = "default", as_json: Json = False
) -> None:
    """Serve the HTTP API, for every collection. Embedded, also run the jobs and watch the sources."""
    _exit_on_signals()

    # This must precede NumPy's import. Requests have their own threads, which BLAS threads would compete with.
    os.environ.update(process.SINGLE_THREAD_ENVIRONMENT | dict(os.environ))

    address = _resolve_host(host)
    if settings_module.read_settings().token is None and not auth.is_loopback(address):
        raise SetupError(
            f"other machines could reach {address}. Set KINSPACE_TOKEN, or use --host 127.0.0.1."
        )
    with closing(_start_context()) as context, _open_listener(address, port, as_json) as listener:
        server.serve_api(context, listener)


@app.command("flower")
def serve_flower(
    host: Host = "127.0.0.1", port: Port = 5555, collection: Collection = "default", as_json: Json = False
) -> None:
    """Show the cluster's workers, queues and tasks, to the user kinspace with KINSPACE_FLOWER_PASSWORD."""
    _exit_on_signals()

    settings = settings_module.read_settings()
    password, celery = settings.get_required("flower_password"), celery_app.create_celery_app(settings)
    logging.configure_json_logging(settings)
    with _open_listener(_resolve_host(host), port, as_json) as listener:
        flower.serve_flower(celery, password, listener)


def _start_context() -> app_context.AppContext:
    """Configure logging and return an open context. On a cluster, retry until the database is reachable."""
    settings = settings_module.read_settings()
    logging.configure_json_logging(settings)

    def should_retry(error: UnavailableError) -> bool:
        if settings.is_cluster:
            faults.log_failure(error)
        return settings.is_cluster

    # A long-running command may start before Postgres does.
    context = retry.retry_during_outage(
        lambda: app_context.open_context(settings, runtime.create_runtime), should_retry, interval_seconds=1
    )
    # Open the store now, so that a missing setting is reported at start-up and not by the first job.
    assert context.store
    return context


def _create_shutdown_waiter(heartbeat: Path | None) -> Callable[[], bool]:
    """Return a function that touches `heartbeat`, waits up to 0.5 s, and returns True after SIGINT or SIGTERM."""
    shutdown_requested = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: shutdown_requested.set())

    def wait_for_shutdown() -> bool:
        if heartbeat:
            heartbeat.touch()
        return shutdown_requested.wait(0.5)

    return wait_for_shutdown


def _exit_on_signals() -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: sys.exit(0))


def _resolve_host(host: str) -> str:
    try:
        address_infos = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host: {host!a} is neither an address nor a known name.") from error
    # Prefer IPv4, which more clients can reach.
    return str(min(address_infos, key=lambda address_info: address_info[0] != socket.AF_INET)[4][0])


def _open_listener(address: str, port: int, as_json: bool) -> socket.socket:
    """Return a socket that listens on `address` and `port`, and print its URL."""
    family, url_host = (socket.AF_INET6, f"[{address}]") if ":" in address else (socket.AF_INET, address)
    try:
        listener = socket.create_server((address, port), family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise SetupError(
            f"cannot listen on {url_host}:{port}: {cause}. Give another --port or --host."
        ) from error
    # Connections inherit TCP_NODELAY. Without it, a response body waits 40 ms for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://{url_host}:{listener.getsockname()[1]}"
    print_result({"url": url}, as_json, [f"Listening at {url}"])
    return listener
