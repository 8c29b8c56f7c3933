"""Locating the server programs: a Docker engine, or conda-forge builds installed in `.services`."""

import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from env_file import REPOSITORY_ROOT

SERVICES_DIRECTORY = REPOSITORY_ROOT / ".services"
PACKAGES = {
    "postgresql=18": "bin/postgres",
    "pgvector": "share/extension/vector.control",
    "redis-server": "bin/redis-server",
    "minio-server": "bin/minio",
    "docker-compose": "bin/docker-compose",
}
"""The conda-forge packages, each with a file whose presence shows that it is installed."""


class DeployError(Exception):
    """A program is missing or failed to start. The message states the remedy."""


@cache
def is_docker_available() -> bool:
    """Return True if a Docker engine responds and the Compose plugin is installed."""
    try:
        for command in (["docker", "info"], ["docker", "compose", "version"]):
            subprocess.run(command, capture_output=True, check=True, timeout=30)
    except OSError, subprocess.SubprocessError:
        return False
    return True


def find_program(name: str) -> Path:
    """Return the path of the conda-forge program `name`. Install all packages first if any is missing."""
    if not all((SERVICES_DIRECTORY / file).exists() for file in PACKAGES.values()):
        _install_packages()
    return SERVICES_DIRECTORY / "bin" / name


def get_compose_program(native: bool) -> list[str]:
    """Return the command that runs Compose: conda-forge's build if `native` is True, otherwise Docker's plugin."""
    return [str(find_program("docker-compose"))] if native else ["docker", "compose"]


def _install_packages() -> None:
    if not shutil.which("micromamba"):
        raise DeployError(
            "Postgres, Redis and MinIO are missing. Install micromamba and put it on PATH to install them from "
            "conda-forge. For `make test` and `make up`, a running Docker engine with Compose also works."
        )
    print(f"Installing Postgres, Redis and MinIO in {SERVICES_DIRECTORY}", file=sys.stderr)
    channel = ["--override-channels", "--channel", "conda-forge"]
    command = [
        "micromamba",
        "create",
        "--yes",
        "--quiet",
        "--prefix",
        SERVICES_DIRECTORY,
        *channel,
        *PACKAGES,
    ]
    if subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
        raise DeployError(
            f"micromamba could not install the servers. Delete {SERVICES_DIRECTORY} and try again."
        )


if __name__ == "__main__":
    try:
        get_compose_program(native=not is_docker_available())
    except DeployError as error:
        sys.exit(f"error: {error}")
