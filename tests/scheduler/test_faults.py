"""Recovery from processes and servers that are killed while the cluster runs jobs."""

import itertools
import time

import numpy as np
import pandas as pd
import psutil
import pytest
from sqlalchemy import func, select
from support.sites import (
    get_positions,
    make_noise_image,
    train_on_few_anchors,
    wait_until,
    write_files,
    write_noise_images,
)

from kinspace.db.jobs import JOB_IS_OPEN, has_jobs
from kinspace.db.models import get_collection
from kinspace.db.tables import Job, JobState, Placement

_seeds = itertools.count(100_000)


def kill_children(cluster):
    for node in psutil.Process(cluster.processes["worker"].pid).children():
        for child in node.children():
            child.kill()


def make_process_restart(name):
    def inject_fault(cluster):
        cluster.kill(name)
        cluster.start_process(name)

    return inject_fault


def make_server_restart(server):
    def inject_fault(cluster):
        cluster.servers.kill(server)
        time.sleep(1)
        cluster.servers.start(server)

    return inject_fault


FAULTS = {
    "children": kill_children,
    "worker": make_process_restart("worker"),
    "scheduler": make_process_restart("scheduler"),
    "redis": make_server_restart("redis"),
    "postgres": make_server_restart("postgres"),
    "minio": make_server_restart("minio"),
}


@pytest.fixture
def context(cluster):
    with cluster.open_context() as context:
        yield context


@pytest.fixture
def cluster_client(cluster, collection, pebbles):
    with cluster.open_client(collection) as client:
        yield train_on_few_anchors(client, pebbles)


def has_job(context, *conditions):
    with context.database.begin_read() as session:
        return has_jobs(session, *conditions)


def wait_with_progress(client, is_finished):
    """Wait until `is_finished(status)` is true, and assert that the status changes at least every 30 s."""
    while not is_finished(previous_status := client.status()):
        wait_until(
            lambda: is_finished(current_status := client.status()) or current_status != previous_status,
            timeout_seconds=30,
        )


@pytest.mark.parametrize("fault", FAULTS)
def test_ingestion_and_training_recover_from_fault(
    fault, cluster, context, cluster_client, shared_embedded, collection, pebbles, tmp_path
):
    # New images and new coordinates, so that no cached feature or result is reused.
    images = write_noise_images(tmp_path, itertools.islice(_seeds, 130))
    table = pd.read_csv(pebbles.few, index_col="image") * next(_seeds)

    cluster_client.add(images, wait=False)
    wait_until(lambda: has_job(context, Job.state == JobState.RUNNING))
    FAULTS[fault](cluster)
    wait_with_progress(cluster_client, lambda status: not has_job(context, JOB_IS_OPEN))

    cluster_client.import_coords(table)
    cluster_client.train(wait=False)
    wait_until(lambda: has_job(context, JOB_IS_OPEN, Job.kind == "cross-validate"))
    FAULTS[fault](cluster)
    wait_with_progress(cluster_client, lambda status: status.model.number == 2)

    assert cluster_client.status().images.model_dump() == {
        "total": 154,
        "placed": 154,
        "waiting": 0,
        "failed": 0,
    }
    with context.database.begin_read() as session:
        model = get_collection(session, collection).active_model
        assert session.scalar(select(func.count()).where(Placement.model_id == model)) == 154
    with shared_embedded.open_client(collection) as reference_client:
        reference_client.run([images, *pebbles.few_files], coords=table, out=tmp_path / "out")
        expected, actual = (
            pd.DataFrame(get_positions(client)).T for client in (reference_client, cluster_client)
        )
        assert cluster_client.report().held_out == reference_client.report().held_out
    assert np.abs((actual - expected) / expected.std()).to_numpy().max() < 1e-5


def test_crashing_image_fails_alone_and_slow_image_is_decoded_once(
    cluster, cluster_client, pebbles, tmp_path
):
    cluster_client.add(
        write_files(tmp_path / "slow", {"slow.jpg": pebbles.files[0].read_bytes() + b"slow"}), wait=False
    )
    images = write_noise_images(tmp_path / "batch", itertools.islice(_seeds, 12))
    added = cluster_client.add(write_files(images, {"crash.png": make_noise_image(0) + b"crash"}))
    assert [(failure.image, failure.cause) for failure in added.failed] == [
        ("crash.png", "the process that worked on it died or stalled (4 attempts).")
    ]
    assert added.added == 12
    wait_until(lambda: cluster_client.image("slow.jpg").placement)
    assert (cluster.directory / "slow").read_text() == "decoded\n"


@pytest.mark.parametrize(
    ("server", "cause"), [("postgres", "database"), ("minio", "bucket"), ("redis", None)]
)
def test_upload_during_outage_is_rejected_or_processed(server, cause, cluster, cluster_client, collection):
    cluster.servers.kill(server)
    try:
        with cluster.open_http_client() as http:
            files = {"files": ("a.png", make_noise_image(next(_seeds)))}
            response = http.post(f"/v1/collections/{collection}/images", files=files)
    finally:
        cluster.servers.start(server)
    if cause:
        assert (response.status_code, cause in response.json()["detail"]) == (503, True)
        assert cluster_client.status().images.total == 24
    else:
        assert response.status_code == 202
        wait_until(lambda: cluster_client.image("a.png").placement, timeout_seconds=30)


def test_second_scheduler_runs_safely_and_takes_over(cluster, cluster_client, pebbles):
    cluster.start_process("scheduler2")
    cluster_client.import_coords(pd.read_csv(pebbles.few, index_col="image") * next(_seeds))
    assert cluster_client.train().model.number == 2
    cluster.kill("scheduler")
    cluster.processes["scheduler"] = cluster.processes.pop("scheduler2")
    assert cluster_client.train().model.number == 3
    assert [model.state for model in cluster_client.models()] == ["kept", "previous", "active"]


def test_logs_contain_no_secrets(cluster, context):
    logs = "".join(cluster.read_log(name) for name in ("api", "scheduler", "worker", "migrate"))
    assert "/v1/" in logs or "ready" in logs
    assert context.settings.redact(logs) == logs
