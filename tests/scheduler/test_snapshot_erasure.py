"""After an erasure, no stored object contains the answers. Each test scans the whole store."""

from pathlib import Path

import numpy as np
import pytest
from support.judges import generate_triplets
from support.schedulers import COLOUR_RECIPE
from support.sites import extract_matrix, write_csv

from kinspace.core.errors import InputError
from kinspace.core.serialization import deserialize_model
from kinspace.db.tables import Job, Training
from kinspace.models import recipe_files
from kinspace.models.snapshot import Snapshot
from kinspace.scheduler.planning import plans, stages
from kinspace.scheduler.training import advance_trainings
from kinspace.service import snapshots, training
from kinspace.service.garbage_collection import free_orphaned_results
from kinspace.storage.object_store import get_image_key, get_result_key
from kinspace.worker.runner import run_job
from kinspace.worker.tasks.regression import SplitAnchorsTask

ANSWER_COUNT = 150


@pytest.fixture
def open_collection(scheduler, pebbles, tmp_path):
    """Return a function that creates a collection with one import from ann and one from bob."""
    names = np.array([file.name for file in pebbles.files[:16]])
    positions = extract_matrix(pebbles.truth, names, pebbles.dimensions)
    clients = []

    def create_collection(name):
        clients.append(client := scheduler.deployment.open_client(name))
        client.add(pebbles.files[:16], wait=False)
        scheduler.run_until_idle()
        for seed, respondent in enumerate(("ann", "bob")):
            rows = [[respondent, *row] for row in names[generate_triplets(positions, ANSWER_COUNT, seed)]]
            header = ["respondent", "anchor", "near", "far"]
            client.import_answers(write_csv(tmp_path / f"batch{seed}.csv", [header, *rows]))
        return client

    yield create_collection
    for client in clients:
        client.close()


def scan_store(context):
    """Return the keys of everything but images and models, without using `Store.list_keys`."""
    if context.settings.is_cluster:
        keys = [entry.key for entry in context.s3.iter_objects(context.settings.s3_bucket, "")]
    else:
        root = context.settings.home / "objects"
        keys = [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]
    return {key for key in keys if Path(key).parts[0] not in ("images", "models")}


def start_fitting(scheduler, client):
    client.train(COLOUR_RECIPE, dimensions=2, wait=False)
    scheduler.run_jobs()
    advance_trainings(scheduler.context)
    advance_trainings(scheduler.context)
    assert client.status().training.state == "fitting"


def test_erasure_deletes_superseded_cancelled_and_orphaned_objects(scheduler, open_collection, pebbles):
    client, context = open_collection("study"), scheduler.context
    context.store.delete(get_image_key(client.image(pebbles.files[0].name).digest))
    start_fitting(scheduler, client)
    scheduler.run_jobs()
    client.cancel()
    # Two snapshots, with and without the failed anchor, and one job's result.
    assert len(scan_store(context)) == 3
    snapshot = context.store.get(get_result_key(scheduler.get_rows(Training)[0].snapshot))
    for orphan_key in ("0" * 64, ".interrupted.partial"):
        context.store.put(get_result_key(orphan_key), snapshot)
    client.erase_respondent("ann")
    assert scan_store(context) == set()


def test_refused_training_stores_nothing(scheduler, open_collection):
    with pytest.raises(InputError):
        open_collection("study").train("no-such-recipe", wait=False)
    assert scan_store(scheduler.context) == set()


def test_job_running_during_erasure_stores_no_result(scheduler, open_collection, monkeypatch):
    client, run_task = open_collection("study"), SplitAnchorsTask.run
    start_fitting(scheduler, client)

    def run_then_erase(task, context):
        result = run_task(task, context)
        assert client.erase_respondent("ann").cancelled == [1]
        return result

    monkeypatch.setattr(SplitAnchorsTask, "run", run_then_erase)
    (job_id,) = scheduler.send_jobs()
    run_job(scheduler.context, job_id)
    assert scan_store(scheduler.context) == set()


def test_erasure_before_fitting_starts_leaves_no_snapshot(scheduler, open_collection, monkeypatch):
    client, read_result = open_collection("study"), snapshots.read_result
    client.train(COLOUR_RECIPE, wait=False)
    scheduler.run_jobs()

    def read_then_erase(*arguments):
        snapshot = read_result(*arguments)
        client.erase_respondent("ann")
        return snapshot

    monkeypatch.setattr(stages, "read_result", read_then_erase)
    advance_trainings(scheduler.context)
    assert (client.status().training.state, scan_store(scheduler.context)) == ("cancelled", set())


def test_training_excludes_an_import_erased_while_it_starts(scheduler, open_collection, monkeypatch):
    client, recipe_for = open_collection("study"), recipe_files.resolve_default_recipe

    def erase_then_get_recipe(*arguments):
        client.erase_respondent("ann")
        return recipe_for(*arguments)

    monkeypatch.setattr(training, "resolve_default_recipe", erase_then_get_recipe)
    client.train(COLOUR_RECIPE, wait=False)
    (key,) = scan_store(scheduler.context)
    assert (
        deserialize_model(Snapshot, scheduler.context.store.get(key)).judgments.weights.sum() == ANSWER_COUNT
    )


def test_erasure_spares_another_collection_with_the_same_keys(scheduler, open_collection, monkeypatch):
    erased, other, plan = open_collection("erased"), open_collection("other"), plans.plan_next_tasks
    start_fitting(scheduler, erased)
    scheduler.run_jobs()
    other.train(COLOUR_RECIPE, dimensions=2, wait=False)
    advance_trainings(scheduler.context)

    def plan_then_erase(*arguments):
        """The plan relies on a result that only the erased collection references."""
        monkeypatch.setattr(stages, "plan_next_tasks", plan)
        step = plan(*arguments)
        erased.erase_respondent("ann")
        return step

    monkeypatch.setattr(stages, "plan_next_tasks", plan_then_erase)
    scheduler.run_until_idle()
    assert (erased.status().training.state, other.status().training.state) == ("cancelled", "done")
    keys = [job.key for job in scheduler.get_rows(Job)] + [
        row.snapshot for row in scheduler.get_rows(Training)
    ]
    expected_keys = {get_result_key(key) for key in keys if key}
    assert scan_store(scheduler.context) == expected_keys

    scheduler.context.store.put(get_result_key("0" * 64), b"orphan")
    free_orphaned_results(scheduler.context)
    assert scan_store(scheduler.context) == expected_keys
    other.erase_respondent("ann")
    assert scan_store(scheduler.context) == set()
