"""Postgres, Redis and MinIO as local processes, with the options from docker-compose.yml."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

from compose import ComposeService
from ports import LOOPBACK
from processes import Process, stop_processes
from programs import find_program


class NativeServers:
    """Runs the servers as local processes, with their data and logs in `directory`."""

    def __init__(self, directory: Path, services: dict[str, ComposeService], ports: dict[str, int]) -> None:
        self._directory, self._services, self._ports = directory, services, ports
        self._processes: dict[str, Process] = {}

    def start(self, server: str) -> None:
        """Start `server`, unless it is running."""
        if server not in self._processes or not self._processes[server].is_running():
            build_command = {
                "postgres": self._build_postgres_command,
                "redis": self._build_redis_command,
                "minio": self._build_minio_command,
            }[server]
            self._processes[server] = self._start_process(
                server, build_command(self._directory / server, self._ports[server])
            )

    def check_running(self, server: str) -> None:
        """Raise DeployError with the end of its log if `server` is not running."""
        self._processes[server].check_running()

    def kill(self, server: str) -> None:
        """Send SIGKILL to `server` and its descendants."""
        self._processes[server].kill()

    def close(self) -> None:
        """Stop all servers."""
        stop_processes(list(self._processes.values()))

    def _start_process(self, server: str, command: list[str | Path]) -> Process:
        environment = {"PATH": os.environ["PATH"], "HOME": str(self._directory), "LC_ALL": "C"}
        environment |= self._services[server].environment
        # On SIGTERM, Postgres would wait for its clients to disconnect.
        stop_signal = signal.SIGINT if server == "postgres" else signal.SIGTERM
        return Process(command, self._directory, environment, self._directory / f"{server}.log", stop_signal)

    def _build_postgres_command(self, data_directory: Path, port: int) -> list[str | Path]:
        if not (data_directory / "PG_VERSION").exists():
            self._run_initdb(data_directory)
        # A container's /dev/shm is too small for an index build, hence mmap.
        local_options = [
            f"--listen_addresses={LOOPBACK}",
            "--unix_socket_directories=",
            "--dynamic_shared_memory_type=mmap",
        ]
        options = self._services["postgres"].command[1:]
        return [
            *_build_setpriv_prefix(),
            find_program("postgres"),
            "-D",
            data_directory,
            "-p",
            str(port),
            *options,
            *local_options,
        ]

    def _run_initdb(self, data_directory: Path) -> None:
        data_directory.mkdir(mode=0o700, exist_ok=True)
        if os.geteuid() == 0:
            shutil.chown(data_directory, "nobody")
        settings = self._services["postgres"].environment
        password_path = self._directory / "postgres.password"
        password_path.touch(0o600)
        password_path.write_text(settings["POSTGRES_PASSWORD"])
        auth_options = [
            "--auth=scram-sha-256",
            f"--username={settings['POSTGRES_USER']}",
            f"--pwfile={password_path}",
        ]
        command = [
            *_build_setpriv_prefix(),
            find_program("initdb"),
            "--encoding=UTF8",
            "--no-sync",
            *auth_options,
            data_directory,
        ]
        try:
            self._start_process("postgres", command).wait_for_success()
        finally:
            password_path.unlink()

    def _build_redis_command(self, data_directory: Path, port: int) -> list[str | Path]:
        options = self._services["redis"].command[1:]
        return [find_program("redis-server"), *options, "--bind", LOOPBACK, "--port", str(port)]

    def _build_minio_command(self, data_directory: Path, port: int) -> list[str | Path]:
        return [find_program("minio"), "server", "--quiet", "--address", f"{LOOPBACK}:{port}", data_directory]


def _build_setpriv_prefix() -> list[str]:
    """Return the command prefix that drops root privileges, or [] if the current user is not root.

    Postgres refuses to run as root, so it runs as `nobody`, with one capability to access root's directories.
    """
    if os.geteuid() != 0:
        return []
    # Containers rarely have the narrower capability, CAP_DAC_READ_SEARCH.
    has_read_search = "dac_read_search" in subprocess.check_output(["setpriv", "--dump"], text=True)
    capability = "dac_read_search" if has_read_search else "dac_override"
    return [
        "setpriv",
        "--reuid=nobody",
        "--regid=65534",
        "--clear-groups",
        # Without it, access(2) ignores the capability.
        "--securebits=+no_setuid_fixup",
        f"--inh-caps=-all,+{capability}",
        f"--ambient-caps=+{capability}",
    ]
