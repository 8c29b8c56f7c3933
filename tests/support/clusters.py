"""A test cluster: real servers, and API, scheduler and worker processes that share no directory."""

import io
import itertools
import os
import secrets
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from kinspace.core.settings import Settings
from kinspace.service.context import AppContext

from .sites import KINSPACE_EXECUTABLE, Deployment, wait_until

_home_counter = itertools.count()


class Cluster(Deployment):
    """A cluster deployment. `variables` is a client's environment, and `secrets` that of the cluster's processes."""

    def __init__(self, directory, servers):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        token = secrets.token_hex(16)
        super().__init__(directory, KINSPACE_URL=f"http://127.0.0.1:{port}", KINSPACE_TOKEN=token)
        self.servers, self.processes = servers, {}
        self.secrets = servers.create_environment("tests") | {
            "KINSPACE_TOKEN": token,
            "KINSPACE_INBOX": "inbox",
            "KINSPACE_ALLOWED_SOURCES": f"s3://photos, s3://catalogue?profile=shop, {directory.parent}",
            "KINSPACE_LEASE_SECONDS": "3",
            "KINSPACE_RETRAIN_SECONDS": "0",
            "KINSPACE_INDEX_FROM": "1500",
        }
        self._commands = {"api": ["serve", "--port", str(port)], "worker": ["worker", "--concurrency", "2"]}

    def __enter__(self):
        assert self.start_process("migrate").wait() == 0, self.read_log("migrate")
        for name in ("api", "scheduler", "worker"):
            self.start_process(name)
        self.wait_for_api()
        return self

    def __exit__(self, *exception_info):
        for name in list(self.processes):
            self.kill(name)

    def start_process(self, name):
        """Start the process `name`: a `kinspace` command with an optional numeric suffix, such as `scheduler2`."""
        home = self.directory / f"{name}-{next(_home_counter)}"
        home.mkdir()
        fault_variables = {
            "PYTHONPATH": str(Path(__file__).with_name("hazards")),
            "SLOW_LOG": str(self.directory / "slow"),
        }
        command = name.rstrip("0123456789")
        with open(self.directory / f"{name}.log", "a") as log_file:
            self.processes[name] = subprocess.Popen(
                [KINSPACE_EXECUTABLE, *self._commands.get(command, [command])],
                cwd=home,
                env=os.environ | self.secrets | (fault_variables if command == "worker" else {}),
                stdout=log_file,
                stderr=log_file,
            )
        return self.processes[name]

    def kill(self, name):
        """Kill the process `name` and all its descendants."""
        process = self.processes.pop(name)
        if process.poll() is None:
            for member in [
                psutil.Process(process.pid),
                *psutil.Process(process.pid).children(recursive=True),
            ]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def wait_for_api(self):
        def is_healthy():
            with suppress(httpx.TransportError), self.open_http_client() as http:
                return http.get("/healthz").is_success

        wait_until(is_healthy)

    def open_http_client(self):
        token = {"Authorization": f"Bearer {self.variables['KINSPACE_TOKEN']}"}
        return httpx.Client(
            base_url=self.variables["KINSPACE_URL"], headers=token, trust_env=False, timeout=60
        )

    @contextmanager
    def open_context(self):
        settings = {name.removeprefix("KINSPACE_").lower(): value for name, value in self.secrets.items()}
        context = AppContext(Settings(**settings))
        yield context
        context.database.close()


class Bucket:
    """A user's objects under `prefix` in the S3 bucket `name`."""

    def __init__(self, s3, prefix, name="photos"):
        s3.make_bucket(name)
        with s3.use_client(name) as self._client:
            self._name, self._prefix, self.location = name, prefix, f"s3://{name}/{prefix}"

    def put(self, name, data):
        self._client.put_object(self._name, f"{self._prefix}/{name}", io.BytesIO(data), len(data))

    def delete(self, name):
        self._client.remove_object(self._name, f"{self._prefix}/{name}")

    def list_versions(self):
        """Return the ETag and modification time of each object, by key."""
        entries = self._client.list_objects(self._name, f"{self._prefix}/", recursive=True)
        return {entry.object_name: (entry.etag, entry.last_modified) for entry in entries}
