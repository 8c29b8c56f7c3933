"""Jobs that the tests run step by step, to reproduce race conditions."""

import io
import subprocess
import sys
from types import SimpleNamespace

import pytest
from sqlalchemy import select
from support.sites import make_noise_image

from kinspace.core.settings import Settings
from kinspace.db.jobs import claim_job, mark_jobs_sent
from kinspace.db.tables import Feature, Job, QueueName
from kinspace.scheduler.runtime import create_runtime
from kinspace.service.context import Upload, open_context
from kinspace.service.images import get_image
from kinspace.service.ingestion import add_images
from kinspace.service.status import get_status
from kinspace.worker.image_jobs import run_image_job
from kinspace.worker.leases import (
    CRASH_CAUSE,
    MAX_ATTEMPTS,
    build_failure_commit,
    build_postponement_commit,
    commit_job_result,
)
from kinspace.worker.runner import run_job


@pytest.fixture
def idle_context(embedded):
    """An `AppContext` with no scheduler or worker."""
    with embedded.patch_environment():
        context = open_context(Settings(), create_runtime)
    context.runtime = SimpleNamespace(wake=lambda: None, close=lambda: None)
    yield context
    context.close()


def upload_images(context, files, **options):
    return add_images(
        context, "default", [Upload(name, io.BytesIO(data)) for name, data in files.items()], **options
    )


def claim_next_job(context):
    with context.database.begin_write() as session:
        ((job_id, _),) = mark_jobs_sent(session, QueueName.ARRIVALS, 1)
        return claim_job(session, job_id, 60)


def get_rows(context, table):
    with context.database.begin_read() as session:
        return session.scalars(select(table)).all()


def test_late_result_for_replaced_image_is_discarded(idle_context):
    (first,) = upload_images(idle_context, {"a.png": b"broken"})
    job = claim_next_job(idle_context)
    commit, _ = run_image_job(idle_context, job, lambda: None)
    (second,) = upload_images(idle_context, {"a.png": make_noise_image(0)}, replace=True)
    commit_job_result(idle_context, job, commit)
    assert second.id > first.id
    assert get_image(idle_context, "default", "a.png").state == "waiting"
    assert get_status(idle_context, "default").images.failed == 0


def test_only_lease_holder_commits_result(idle_context):
    upload_images(idle_context, {"a.png": make_noise_image(0)}, recipe="default")
    stale_job = claim_next_job(idle_context)
    commit, _ = run_image_job(idle_context, stale_job, lambda: None)
    run_job(idle_context, stale_job.id)
    commit_job_result(idle_context, stale_job, build_failure_commit(CRASH_CAUSE))
    current_job = claim_next_job(idle_context)
    commit_job_result(idle_context, stale_job, commit)
    assert not get_rows(idle_context, Feature)
    commit_job_result(idle_context, current_job, commit)
    assert (len(get_rows(idle_context, Feature)), get_rows(idle_context, Job)) == (3, [])


def test_crashed_batch_is_retried_per_image(idle_context):
    _, crashing_image, _ = upload_images(
        idle_context, {f"{number}.png": make_noise_image(number) for number in range(3)}
    )
    crash_count = 0
    while get_rows(idle_context, Job):
        job = claim_next_job(idle_context)
        crash_count += crashing_image.id in job.images
        commit_job_result(
            idle_context,
            job,
            build_failure_commit(CRASH_CAUSE)
            if crashing_image.id in job.images
            else run_image_job(idle_context, job, lambda: None)[0],
        )
    assert crash_count == MAX_ATTEMPTS
    assert [get_image(idle_context, "default", f"{number}.png").state for number in range(3)] == [
        "waiting",
        "failed",
        "waiting",
    ]


def test_postponed_job_uses_no_attempt_and_reports_cause(idle_context):
    upload_images(idle_context, {"a.png": make_noise_image(0)})
    commit_job_result(
        idle_context, claim_next_job(idle_context), build_postponement_commit("the weights are missing")
    )
    assert [(job.state, job.attempts) for job in get_rows(idle_context, Job)] == [("waiting", 0)]
    assert get_status(idle_context, "default").blocked == "the weights are missing"


def test_stalled_job_terminates_its_process(tmp_path):
    code = f"""
import time
from kinspace.core.settings import Settings
from kinspace.db.tables import Job
from kinspace.service.context import AppContext
from kinspace.worker.leases import hold_lease
with hold_lease(AppContext(Settings(home={str(tmp_path)!r}, stall_seconds=1, lease_seconds=600)), Job()) as progress:
    for _ in range(15):
        time.sleep(0.1)
        progress()
    print("alive while it made progress", flush=True)
    time.sleep(60)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.returncode, process.stdout.strip()) == (1, "alive while it made progress")
