"""The cluster of docker-compose.yml, with Kinspace's services as local processes on 127.0.0.1."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from compose import ComposeService
from ports import LOOPBACK
from processes import Process, stop_processes, wait_until
from servers import SERVER_NAMES, Servers

# These replace the weights volume, so that a network is downloaded and built only once per machine.
_INHERITED_VARIABLES = ("KINSPACE_CACHE", "KINSPACE_WEIGHTS")


class Stack:
    """A context manager that starts the cluster, and waits until every service passes its health check.

    Each service has a subdirectory and a log in `directory`. `variables` are set for all services, and override those
    of the Compose file. `env_file` and `native` are as for `Servers`.
    """

    def __init__(
        self,
        directory: Path,
        workers: int = 1,
        concurrency: int | None = None,
        variables: Mapping[str, str] | None = None,
        env_file: Path | None = None,
        native: bool = False,
    ) -> None:
        self.servers = Servers(directory, env_file, native)
        self.url = f"http://{LOOPBACK}:{self.servers.ports['api']}"
        self.token = self.servers.services["api"].environment["KINSPACE_TOKEN"]
        self.processes: dict[str, Process] = {}
        self._variables = {
            **({"KINSPACE_WORKERS": str(concurrency)} if concurrency else {}),
            **(variables or {}),
        }
        singleton_services = [
            name for name in self.servers.services if name not in (*SERVER_NAMES, "migrate", "worker")
        ]
        self._service_names = [*singleton_services, *(f"worker-{number + 1}" for number in range(workers))]

    def __enter__(self) -> Self:
        with ExitStack() as exit_stack:
            exit_stack.enter_context(self.servers)
            exit_stack.callback(lambda: stop_processes(list(self.processes.values())))
            # Under Compose, the Postgres image creates the database.
            self.servers.create_environment()
            self._launch_service("migrate").wait_for_success()
            del self.processes["migrate"]
            self.start(*self._service_names)
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def start(self, *names: str) -> None:
        """Start the services `names`, such as `api` or `worker-2`, and wait until they are healthy."""
        for name in names:
            self._launch_service(name)
        for name in names:
            timeout_message = f"{name} did not become healthy. See {self.processes[name].log_path}."
            wait_until(lambda name=name: self._is_ready(name), timeout_message, interval_seconds=0.5)

    def restart_exited(self) -> None:
        """Restart the servers and services that have exited, as Compose's restart policy does."""
        self.servers.start(*SERVER_NAMES)
        self.start(*(name for name, process in self.processes.items() if not process.is_running()))

    def is_healthy(self, name: str) -> bool:
        """Return True if the service `name` passes its health check."""
        command = self._localize_command(name, self._get_service(name).health_check)
        result = subprocess.run(
            command, cwd=self._get_directory(name), env=self._build_environment(name), capture_output=True
        )
        return result.returncode == 0

    def _is_ready(self, name: str) -> bool:
        self.processes[name].check_running()
        return self.is_healthy(name)

    def _launch_service(self, name: str) -> Process:
        directory, command = (
            self._get_directory(name),
            self._localize_command(name, self._get_service(name).command),
        )
        directory.mkdir(exist_ok=True)
        # A heartbeat file from an earlier run would satisfy the health check.
        (directory / "heartbeat").unlink(missing_ok=True)
        self.processes[name] = Process(
            command, directory, self._build_environment(name), directory.with_suffix(".log")
        )
        return self.processes[name]

    def _get_service(self, name: str) -> ComposeService:
        return self.servers.services[name.partition("-")[0]]

    def _get_directory(self, name: str) -> Path:
        return self.servers.directory / name

    def _localize_command(self, name: str, command: list[str]) -> list[str]:
        """Replace the container port and the wildcard address in `command` with the local port and loopback."""
        if port := self._get_service(name).port:
            command = [
                re.sub(rf"\b{port}\b", str(self.servers.ports[name]), argument) for argument in command
            ]
        return [LOOPBACK if argument == "0.0.0.0" else argument for argument in command]

    def _build_environment(self, name: str) -> dict[str, str]:
        service = self._get_service(name)
        inherited_variables = {
            key: value
            for key, value in os.environ.items()
            if key in _INHERITED_VARIABLES or not key.startswith("KINSPACE_")
        }
        volumes = tuple(f"{mount}/" for mount in service.mounts)
        service_variables = {
            key: self.servers.localize_addresses(value)
            for key, value in service.environment.items()
            if not value.startswith(volumes)
        }
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        return (
            inherited_variables
            | service_variables
            | {"PATH": path, "KINSPACE_HOME": str(self._get_directory(name) / "home")}
            | self._variables
        )
