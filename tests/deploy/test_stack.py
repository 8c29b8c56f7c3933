import io
import os

import httpx
import psutil
import pytest
from minio import Minio
from processes import has_exited
from stack import Stack
from support.sites import make_noise_image, wait_until

pytestmark = pytest.mark.servers


def test_stack_runs_compose_services_and_ingests_inbox_image(tmp_path):
    with Stack(tmp_path, concurrency=1) as stack:
        assert {name for name in stack.processes if stack.is_healthy(name)} == {
            "api",
            "scheduler",
            "worker-1",
            "flower",
        }

        settings, image = stack.servers.create_environment(), make_noise_image(0)
        keys = settings["KINSPACE_S3_ACCESS_KEY"], settings["KINSPACE_S3_SECRET_KEY"]
        s3 = Minio(f"127.0.0.1:{stack.servers.ports['minio']}", *keys, secure=False)
        s3.put_object("inbox", "dropped.png", io.BytesIO(image), len(image))
        status_url, auth_headers = (
            f"{stack.url}/v1/collections/default/status",
            {"Authorization": f"Bearer {stack.token}"},
        )
        wait_until(
            lambda: httpx.get(status_url, headers=auth_headers, timeout=60).json()["images"]["total"] == 1
        )
        assert httpx.get(status_url).status_code == 401

        processes = [psutil.Process(process.pid) for process in stack.processes.values()]
        listen_addresses = [
            connection.laddr.ip
            for process in processes
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        ]
        assert listen_addresses == ["127.0.0.1"] * 2
        processes += [child for process in processes for child in process.children(recursive=True)]

        for name in ("api", "scheduler", "flower"):
            stack.processes[name].kill()
        os.utime(tmp_path / "scheduler/heartbeat", (0, 0))
        assert {name for name in stack.processes if stack.is_healthy(name)} == {"worker-1"}
    wait_until(lambda: all(map(has_exited, processes)))
