from contextlib import closing
from types import SimpleNamespace

import httpx
import psutil
import pytest
from support.sites import make_noise_image, wait_until, write_files

from kinspace.db.jobs import PLACE_JOB_KIND
from kinspace.db.tables import QueueName
from kinspace.worker.celery_app import BrokerQueue

PASSWORD = "one,two:drei-ü"


@pytest.fixture(scope="module")
def flower(cluster):
    """A Flower server that has registered the cluster's workers, so it records every later task."""
    process = cluster.start_cli("flower", "--port", 0, **cluster.secrets, KINSPACE_FLOWER_PASSWORD=PASSWORD)
    secrets = [
        PASSWORD,
        cluster.secrets["KINSPACE_TOKEN"],
        cluster.secrets["KINSPACE_S3_SECRET_KEY"],
        *(httpx.URL(cluster.secrets[f"KINSPACE_{name}_URL"]).password for name in ("BROKER", "DATABASE")),
    ]
    try:
        url = process.stdout.readline().rpartition(" ")[2].strip()
        with httpx.Client(base_url=url, auth=("kinspace", PASSWORD), trust_env=False, timeout=60) as http:
            wait_until(lambda: len(list_workers(http)) >= 2)
            yield SimpleNamespace(http=http, secrets=secrets, pid=process.pid)
    finally:
        process.terminate()
        log = process.communicate(timeout=60)[1]
    assert process.returncode == 0, log
    assert [secret for secret in secrets if secret in log] == []


def list_workers(http):
    return [worker["hostname"] for worker in http.get("/workers?json=1").json()["data"]]


def find_task(http, field, substring):
    tasks = http.get("/api/tasks").json().values()
    return next((task for task in tasks if substring in (task[field] or "")), None)


def test_flower_requires_password_to_start(embedded):
    assert "KINSPACE_FLOWER_PASSWORD is not set" in embedded.run_cli("flower", "--port", 0, code=1).stderr


@pytest.mark.parametrize("auth", [None, ("kinspace", "one"), ("kinspace", "ü"), ("admin", PASSWORD)])
def test_all_routes_except_health_check_require_password(flower, auth):
    for path in ("/", "/broker", "/tasks", "/api/workers", "/metrics", "/unknown"):
        response = flower.http.get(path, auth=auth)
        assert response.status_code == 401
        assert response.headers["WWW-Authenticate"].startswith("Basic")
    assert flower.http.post("/tasks/datatable", auth=auth).status_code == 401
    assert flower.http.get("/healthcheck", auth=auth).text == "OK"


def test_flower_lists_workers_and_queues(flower):
    assert {name.partition("@")[0] for name in list_workers(flower.http)} == {"arrivals", "bulk"}
    queues = flower.http.get("/api/queues/length").json()["active_queues"]
    assert [queue["name"] for queue in queues] == list(QueueName)
    page = flower.http.get("/broker").text
    assert [queue_name for queue_name in QueueName if f"<td>{queue_name}</td>" in page] == list(QueueName)


def test_task_shows_readable_name_and_result(flower, cluster, collection, tmp_path):
    with cluster.open_client(collection) as client:
        client.add(write_files(tmp_path, {"torn.png": make_noise_image(404)[:200]}))
    task = wait_until(lambda: find_task(flower.http, "result", "torn.png: "))
    assert (task["name"], task["state"]) == ("place-images", "SUCCESS")
    assert task["args"].startswith("job ")


def test_failed_task_shows_cause_without_secrets(flower, cluster):
    with cluster.open_context() as context, closing(BrokerQueue(context.settings)) as queue:
        # Postgres includes the invalid job id in its error message.
        queue._app.send_task(
            PLACE_JOB_KIND, (cluster.secrets["KINSPACE_TOKEN"],), queue=QueueName.BULK.value, argsrepr="job"
        )
    task = wait_until(lambda: find_task(flower.http, "exception", "invalid input syntax"))
    assert task["state"] == "FAILURE"
    page = flower.http.get(f"/task/{task['uuid']}").text
    assert "invalid input syntax" in page
    assert [secret for secret in flower.secrets if secret in page] == []


def test_pages_and_command_line_contain_no_secrets(flower):
    paths = ["/", "/broker", "/tasks", "/metrics", "/api/tasks", "/api/workers?refresh=1"]
    paths += [f"/worker/{name}" for name in list_workers(flower.http)]
    wait_until(lambda: "broker_url" in flower.http.get(paths[-1]).text)
    texts = [flower.http.get(path).text for path in paths] + psutil.Process(flower.pid).cmdline()
    assert [secret for secret in flower.secrets if secret in " ".join(texts)] == []


def test_flower_is_read_only(flower):
    response = flower.http.post(f"/api/worker/pool/grow/{list_workers(flower.http)[0]}")
    assert response.status_code == 403
