"""A failing background step stops no other collection, backs off, and is named by `status`."""

import numpy as np
import pytest
from sqlalchemy import select, text
from support.schedulers import COLOUR_RECIPE, TEXTURE_RECIPE
from support.spaces import add_points, create_empty_space

from kinspace.core.errors import NotFoundError, SetupError
from kinspace.db.columns import now
from kinspace.db.faults import Operation
from kinspace.db.models import choose_model, lock_collection_by_name
from kinspace.db.tables import Fault, Job, Model
from kinspace.scheduler.backfill import advance_backfills, maintain_indexes
from kinspace.scheduler.loop import create_shared_task
from kinspace.scheduler.training import start_due_retrainings
from kinspace.service import garbage_collection
from kinspace.service.context import AppContext
from kinspace.storage.object_store import get_image_key

embedded_only = pytest.mark.parametrize("scheduler", ["embedded"], indirect=True)
cluster_only = pytest.mark.parametrize(
    "scheduler", [pytest.param("cluster", marks=pytest.mark.servers)], indirect=True
)


@pytest.fixture
def clients(scheduler, pebbles):
    with (
        scheduler.deployment.open_client("first") as first,
        scheduler.deployment.open_client("second") as second,
    ):
        for client in (first, second):
            client.add(pebbles.few_files, wait=False)
            client.import_coords(pebbles.few)
        yield first, second


def test_missing_weights_stop_only_their_own_retraining(scheduler, clients, tmp_path):
    first, second = clients
    second.retrain(COLOUR_RECIPE)
    with scheduler.context.database.begin_write() as session:
        lock_collection_by_name(session, "first").retrain = "default"
    # A scheduler that lacks the weights.
    (empty_directory := tmp_path / "weights").mkdir()
    context = AppContext(scheduler.context.settings.model_copy(update={"weights": empty_directory}))
    assert start_due_retrainings(context)
    context.database.close()
    assert (second.status().training.state, second.status().warnings) == ("extracting", [])
    (warning,) = first.status().warnings
    assert "automatic retraining" in warning
    assert str(empty_directory) in warning

    scheduler.skip_backoff()
    assert start_due_retrainings(scheduler.context)
    assert (first.status().training.state, first.status().warnings) == ("extracting", [])


@embedded_only
def test_unwritable_store_blocks_a_training_until_it_is_fixed(scheduler, clients):
    client = clients[0]
    # A file in place of the directory makes the write fail with an OSError, as a full disk does.
    (blocking_file := scheduler.context.settings.home / "objects/models").touch()
    training = scheduler.train(client)
    assert (training.state, training.blocked) == ("fitting", True)
    assert "cannot use" in training.cause
    assert client.status().blocked == training.cause
    assert clients[1].status().blocked is None

    blocking_file.unlink()
    scheduler.skip_backoff()
    scheduler.run_until_idle()
    status = client.status()
    assert (status.training.state, status.model.number, status.blocked) == ("done", 1, None)


@cluster_only
def test_store_outage_during_activation_is_shown_and_does_not_block(scheduler, clients, servers):
    client = clients[0]
    scheduler.train(client, activate=False)
    client.activate(1, wait=False)
    servers.kill("minio")
    try:
        scheduler.run_until_idle()
        status = client.status()
    finally:
        servers.start("minio")
    assert (status.model, status.blocked) == (None, None)
    assert "does not answer" in status.warnings[0]
    scheduler.skip_backoff()
    scheduler.run_until_idle()
    assert (client.status().model.number, client.status().warnings) == (1, [])


@cluster_only
def test_failing_index_build_backs_off_and_delays_no_activation(scheduler):
    context = AppContext(scheduler.context.settings.model_copy(update={"index_from": 10}))
    database, model_ids = context.database, {}
    # pgvector indexes at most 2,000 dimensions.
    for name, dimension_count in (("failing", 2001), ("working", 4)):
        model_ids[name] = create_empty_space(database, name, dimension_count)
        points = np.outer(np.arange(20) ** 2, np.ones(dimension_count)).astype("f4")
        add_points(database, name, {str(index): point for index, point in enumerate(points)})
        with database.begin_write() as session:
            collection = lock_collection_by_name(session, name)
            collection.active_model = None
            choose_model(session, collection, session.get_one(Model, model_ids[name]))
    scheduler.context = context
    scheduler.run_until_idle()
    assert maintain_indexes(context)
    assert advance_backfills(context)
    assert {model.id: model.indexed for model in scheduler.get_rows(Model)} == {
        model_ids["failing"]: False,
        model_ids["working"]: True,
    }
    with (
        scheduler.deployment.open_client("failing") as failing,
        scheduler.deployment.open_client("working") as working,
    ):
        assert [hit.image for hit in failing.neighbours("5", 2).neighbours] == ["4", "6"]
        assert "HNSW" in failing.status().warnings[0]
        assert "2000 dimensions" in failing.status().warnings[0]
        assert (working.status().model.number, working.status().warnings) == (1, [])

    for _ in range(9):
        scheduler.skip_backoff()
        maintain_indexes(context)
    assert not maintain_indexes(context)
    with database.begin_read() as session:
        failure_count, delay = session.execute(select(Fault.failure_count, Fault.retry_at - now())).one()
        assert not session.scalar(text("SELECT count(*) FROM pg_index WHERE NOT indisvalid"))
    assert (failure_count, 256 < delay <= 512) == (10, True)
    database.close()


def test_open_training_does_not_stop_result_cleanup_elsewhere(scheduler, clients, monkeypatch):
    first, second = clients
    scheduler.train(first)
    second.train(TEXTURE_RECIPE, wait=False)
    monkeypatch.setattr(garbage_collection, "_TRAININGS_KEPT", 0)
    while garbage_collection.free_expired_results(scheduler.context):
        pass
    assert {job.training_id for job in scheduler.get_rows(Job)} == {2}
    assert len(garbage_collection.list_result_keys(scheduler.context)) == 1
    scheduler.run_until_idle()
    assert second.status().training.state == "done"


@embedded_only
def test_open_training_keeps_only_its_own_anchors_stored(scheduler, clients, pebbles, tmp_path):
    first, second = clients
    anchor, other = pebbles.few_files[0].name, pebbles.files[90].name
    second.add(pebbles.files[90], wait=False)
    digests = [second.image(name).digest for name in (anchor, other)]
    first.train(COLOUR_RECIPE, wait=False)
    first.remove(anchor)
    second.remove([anchor, other])
    garbage_collection.free_unused_image_data(scheduler.context)
    assert scheduler.context.store.get(get_image_key(digests[0])) == pebbles.few_files[0].read_bytes()
    with pytest.raises(NotFoundError):
        scheduler.context.store.get(get_image_key(digests[1]))


def test_failing_shared_step_is_shown_in_every_collection(scheduler, clients):
    errors = [SetupError("permission denied.")]

    def fail_once():
        if errors:
            raise errors.pop()

    periodic_task = create_shared_task(scheduler.context, Operation.CONTENT_CLEANUP, fail_once, 1)
    periodic_task.step()
    expected = "Deleting removed images from the store failed and will be retried. Cause: permission denied."
    assert [client.status().warnings for client in clients] == [[expected], [expected]]
    scheduler.skip_backoff()
    periodic_task.step()
    assert [client.status().warnings for client in clients] == [[], []]
