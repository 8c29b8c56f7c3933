"""Postgres, Redis and MinIO as containers of a temporary Compose project."""

import json
import secrets
from pathlib import Path

from compose import Compose, ComposeService
from ports import LOOPBACK
from processes import Watchdog
from programs import DeployError

_DOWN_ARGUMENTS = ("down", "--volumes", "--timeout", "0")


class ContainerServers:
    """Runs the servers in a Compose project that is removed, with its volumes, on `close` or process exit."""

    def __init__(
        self, directory: Path, compose: Compose, services: dict[str, ComposeService], ports: dict[str, int]
    ) -> None:
        service_overrides = {
            server: {
                "restart": "no",
                "command": services[server].command,
                "ports": []
                if services[server].published_port
                else [f"{LOOPBACK}:{port}:{services[server].port}"],
            }
            for server, port in ports.items()
        }
        override_path = directory / "override.json"
        override_path.touch(0o600)
        override_path.write_text(json.dumps({"services": service_overrides}).replace("$", "$$"))
        self._compose = compose
        self._project_arguments = (
            "--file",
            str(override_path),
            "--project-name",
            f"kinspace-{secrets.token_hex(4)}",
        )
        self._watchdog = Watchdog(*compose.build_command(*self._project_arguments, *_DOWN_ARGUMENTS))

    def start(self, server: str) -> None:
        """Start the container of `server`, unless it is running."""
        self._run_compose("up", "--detach", "--no-recreate", server)

    def check_running(self, server: str) -> None:
        """Raise DeployError with the end of its log if `server` is not running."""
        if not self._run_compose("ps", "--quiet", "--status", "running", server).strip():
            raise DeployError(
                f"{server} exited. Its last log lines:\n{self._run_compose('logs', '--tail', '20', server)}"
            )

    def kill(self, server: str) -> None:
        """Send SIGKILL to the container of `server`."""
        self._run_compose("kill", "--signal", "SIGKILL", server)

    def close(self) -> None:
        """Remove the containers and their volumes."""
        self._run_compose(*_DOWN_ARGUMENTS)
        self._watchdog.cancel()

    def _run_compose(self, *arguments: str) -> str:
        return self._compose.run(*self._project_arguments, *arguments)
