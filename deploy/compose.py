"""Access to docker-compose.yml through Compose. That file defines the cluster, with or without Docker."""

import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from env_file import REPOSITORY_ROOT
from programs import DeployError

COMPOSE_FILE = REPOSITORY_ROOT / "docker-compose.yml"


@dataclass(frozen=True)
class ComposeService:
    """The resolved definition of one service. `port` is its container port, and `published_port` its host port."""

    command: list[str]
    environment: dict[str, str]
    health_check: list[str]
    mounts: list[str]
    port: int | None
    published_port: int | None


@dataclass(frozen=True)
class Compose:
    """Runs the Compose `program` on docker-compose.yml, with `env_file` and extra environment `variables`."""

    program: list[str]
    env_file: Path
    variables: dict[str, str] = field(default_factory=dict)

    def build_command(self, *arguments: str) -> list[str]:
        """Return a Compose command line that does not depend on the caller's working directory or environment."""
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        files = ["--file", os.fspath(COMPOSE_FILE), "--env-file", os.fspath(self.env_file)]
        return ["env", *variables, *self.program, *files, *arguments]

    def run(self, *arguments: str) -> str:
        """Run Compose with `arguments` and return its output. Raise DeployError if it fails."""
        result = subprocess.run(self.build_command(*arguments), capture_output=True, text=True)
        if result.returncode:
            raise DeployError(f"Compose failed: {result.stderr.strip()}")
        return result.stdout

    def read_config(self) -> dict[str, Any]:
        """Return the resolved configuration."""
        # Compose escapes "$" in its output, so that the output is a valid Compose file.
        return json.loads(self.run("config", "--format", "json").replace("$$", "$"))

    def read_services(self) -> dict[str, ComposeService]:
        """Return the resolved services by name."""
        return {name: _parse_service(config) for name, config in self.read_config()["services"].items()}


def _parse_service(config: dict[str, Any]) -> ComposeService:
    port_mapping = config.get("ports", [{}])[0]
    port = port_mapping.get("target") or config.get("expose", [None])[0]
    return ComposeService(
        command=config["command"],
        environment={name: value for name, value in config["environment"].items() if value is not None},
        health_check=config.get("healthcheck", {}).get("test", [])[1:],
        mounts=[volume["target"] for volume in config.get("volumes", [])],
        port=int(port) if port else None,
        published_port=int(port_mapping["published"]) if port_mapping else None,
    )
