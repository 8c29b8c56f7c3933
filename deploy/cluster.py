"""`make up`, `make down` and `make cluster`."""

import argparse
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from compose import Compose
from env_file import ENV_FILE, REPOSITORY_ROOT, write_secrets
from programs import DeployError, get_compose_program, is_docker_available

USAGE = """
Kinspace is up. To use it from this directory:

    export KINSPACE_URL=http://127.0.0.1:{api}
    export KINSPACE_TOKEN=$(sed -n 's/^KINSPACE_TOKEN=//p' .env)
    kinspace status

Flower  http://127.0.0.1:{flower}  user `kinspace`, with KINSPACE_FLOWER_PASSWORD from .env
S3      http://127.0.0.1:{minio}  bucket `inbox`, with KINSPACE_S3_ACCESS_KEY and KINSPACE_S3_SECRET_KEY from .env

{stop} stops it and keeps the data."""


def start_compose(worker_count: int) -> None:
    """Build and start the cluster under Compose, with `worker_count` workers."""
    compose = _create_compose()
    write_secrets(ENV_FILE)
    _run_compose_command(
        compose.build_command("up", "--build", "--wait", "--scale", f"worker={worker_count}")
    )
    _print_usage(
        {name: service.published_port for name, service in compose.read_services().items()}, "`make down`"
    )


def stop_compose() -> None:
    """Stop the Compose cluster and keep its data."""
    _run_compose_command(_create_compose().build_command("down"))


def run_native(worker_count: int) -> None:
    """Run the cluster as local processes, and restart those that exit, until a signal interrupts it."""
    # Imported here because `start_compose` and `stop_compose` must run without third-party packages.
    from stack import Stack

    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, _raise_keyboard_interrupt)
    with (
        suppress(KeyboardInterrupt),
        Stack(REPOSITORY_ROOT / ".cluster", worker_count, env_file=ENV_FILE, native=True) as stack,
    ):
        _print_usage(stack.servers.ports, "Logs are in .cluster/. Ctrl-C")
        while True:
            time.sleep(2)
            stack.restart_exited()


def _raise_keyboard_interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def _create_compose() -> Compose:
    if not is_docker_available():
        raise DeployError(
            "no Docker engine with Compose is running. Start one, or use `make cluster`, which does not need Docker."
        )
    return Compose(get_compose_program(native=False), ENV_FILE)


def _run_compose_command(command: list[str]) -> None:
    """Run the Compose `command` with its output on the terminal. Raise DeployError if it fails."""
    if subprocess.run(command).returncode:
        raise DeployError("Compose failed. `docker compose logs` may show the cause.")


def _print_usage(ports: Mapping[str, int | None], stop_hint: str) -> None:
    print(USAGE.format(**ports, stop=stop_hint), flush=True)


def main() -> None:
    """Run the action that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["up", "down", "native"])
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.workers < 0:
        parser.error("--workers cannot be negative")
    try:
        if arguments.action == "down":
            stop_compose()
        else:
            {"up": start_compose, "native": run_native}[arguments.action](arguments.workers)
    except DeployError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
