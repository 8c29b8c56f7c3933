"""Postgres, Redis and MinIO on 127.0.0.1, run through Compose if Docker is available and natively otherwise."""

import re
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import httpx
import psycopg2
import redis
from compose import Compose
from containers import ContainerServers
from env_file import write_secrets
from native import NativeServers
from ports import LOOPBACK, find_free_port, is_port_free
from processes import wait_until
from programs import DeployError, get_compose_program, is_docker_available
from psycopg2 import sql

SERVER_NAMES = ("postgres", "redis", "minio")
MAX_INSTALLATIONS = 1024


class Servers:
    """A context manager that starts and stops the servers. Native servers keep their data and logs in `directory`.

    By default, secrets are random and free ports are allocated. If `env_file` is set, both are as under Compose.
    `native` avoids Docker even if it is available. `only` lists the servers to start.
    """

    def __init__(
        self,
        directory: Path,
        env_file: Path | None = None,
        native: bool = False,
        only: tuple[str, ...] = SERVER_NAMES,
    ) -> None:
        self._server_names = only
        self.directory = directory.resolve()
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.native = native or not is_docker_available()
        ports = (
            {}
            if env_file
            else {name: str(find_free_port()) for name in ("API_PORT", "FLOWER_PORT", "S3_PORT")}
        )
        env_file = write_secrets(env_file or self.directory / ".env")
        self.compose = Compose(get_compose_program(self.native), env_file, ports)
        self.services = self.compose.read_services()
        self.ports = {
            name: service.published_port or find_free_port()
            for name, service in self.services.items()
            if service.port
        }
        self._settings = {
            name: self.localize_addresses(value) for name, value in self.services["api"].environment.items()
        }
        self._installations: list[str] = []

    def __enter__(self) -> Self:
        for name, port in self.ports.items():
            if not is_port_free(port):
                raise DeployError(
                    f"port {port}, for {name}, is in use. docs/cluster.md says how to choose another."
                )
        with ExitStack() as exit_stack:
            self._runner = exit_stack.enter_context(closing(self._create_runner()))
            self.start(*self._server_names)
            exit_stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.close()

    def start(self, *servers: str) -> None:
        """Start any stopped `servers` with their previous ports and data, and wait until all are ready."""
        for server in servers:
            self._runner.start(server)
        for server in servers:
            wait_until(lambda server=server: self._is_ready(server), f"{server} did not become ready.")

    def kill(self, server: str) -> None:
        """Send SIGKILL to `server`."""
        self._runner.kill(server)

    def create_environment(self, name: str = "kinspace") -> dict[str, str]:
        """Return the environment variables of the installation `name`, and create its database if it is new.

        Each installation has its own Postgres database, bucket name and Redis database.
        """
        bucket = name if name == "kinspace" else f"kinspace-{name.lower().replace('_', '-')}"
        if not re.fullmatch(r"[a-z0-9-]{2,62}[a-z0-9]", bucket):
            raise ValueError(
                f"{name!r} cannot name a bucket. Use up to 54 letters, digits and inner hyphens."
            )
        if bucket not in self._installations:
            self._create_database(bucket)
            self._installations.append(bucket)
        shared_settings = ("KINSPACE_S3_ENDPOINT", "KINSPACE_S3_ACCESS_KEY", "KINSPACE_S3_SECRET_KEY")
        return {setting: self._settings[setting] for setting in shared_settings} | {
            "KINSPACE_DATABASE_URL": self._build_url("DATABASE", bucket),
            "KINSPACE_BROKER_URL": self._build_url("BROKER", self._installations.index(bucket)),
            "KINSPACE_S3_BUCKET": bucket,
        }

    def localize_addresses(self, text: str) -> str:
        """Replace each server's Compose network address in `text` with its loopback address."""
        for server in SERVER_NAMES:
            text = text.replace(f"{server}:{self.services[server].port}", f"{LOOPBACK}:{self.ports[server]}")
        return text

    def _create_runner(self) -> NativeServers | ContainerServers:
        broker, ports = self.services["redis"], {server: self.ports[server] for server in SERVER_NAMES}
        broker = replace(broker, command=[*broker.command, "--databases", str(MAX_INSTALLATIONS)])
        services = self.services | {"redis": broker}
        if self.native:
            return NativeServers(self.directory, services, ports)
        return ContainerServers(self.directory, self.compose, services, ports)

    def _build_url(self, kind: str, database: str | int) -> str:
        return urlsplit(self._settings[f"KINSPACE_{kind}_URL"])._replace(path=f"/{database}").geturl()

    def _connect_postgres(self) -> closing[psycopg2.extensions.connection]:
        return closing(psycopg2.connect(self._build_url("DATABASE", "postgres"), connect_timeout=5))

    def _create_database(self, name: str) -> None:
        with self._connect_postgres() as connection:
            connection.autocommit = True
            cursor = connection.cursor()
            cursor.execute("SELECT 1 FROM pg_database WHERE datname = %s", [name])
            if not cursor.fetchone():
                cursor.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))

    def _is_ready(self, server: str) -> bool:
        """Return True if `server` accepts requests. Raise DeployError if it exited or rejects the Postgres password."""
        try:
            if server == "postgres":
                with self._connect_postgres():
                    return True
            if server == "redis":
                with redis.Redis.from_url(self._build_url("BROKER", 0), socket_timeout=5) as broker:
                    return bool(broker.ping())
            health_url = f"{self._settings['KINSPACE_S3_ENDPOINT']}/minio/health/cluster"
            return httpx.get(health_url, trust_env=False).is_success
        except (psycopg2.OperationalError, redis.RedisError, httpx.TransportError) as error:
            if "password authentication failed" in str(error):
                raise DeployError(
                    f"the database in {self.directory} was created with a different POSTGRES_PASSWORD. "
                    f"Set that password in {self.compose.env_file}, or delete the directory to start again."
                ) from None
            self._runner.check_running(server)
            return False
