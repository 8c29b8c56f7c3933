"""Model activation, retraining and image removal, embedded and on the cluster."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from support.sites import get_positions, make_noise_image, wait_until, write_files

from kinspace.core.errors import NotFoundError
from kinspace.db.images import begin_uploads, end_uploads
from kinspace.db.tables import Content
from kinspace.service.garbage_collection import free_unused_image_data
from kinspace.storage.object_store import get_image_key

_factors = itertools.count(2)


def read_scaled_coordinates(pebbles, factor=1):
    return pd.read_csv(pebbles.few, index_col="image") * factor


def test_rollback_places_images_added_since(deployment, collection, modelled, pebbles):
    expected = modelled.place(pebbles.files[60]).placements[0].coordinates
    for factor in (2, 3):
        modelled.import_coords(read_scaled_coordinates(pebbles, factor))
        modelled.train()
    modelled.add(pebbles.files[60])
    assert "Model 1 is active" in deployment.run_cli("activate", 1, "--wait", "-c", collection).stdout
    assert modelled.image("pebble_060.jpg").placement.coordinates == pytest.approx(expected, abs=1e-5)
    assert [model_info["state"] for model_info in deployment.run_cli_json("models", "-c", collection)] == [
        "active",
        "kept",
        "previous",
    ]
    assert modelled.status().images.placed == 25
    with pytest.raises(NotFoundError, match="no model 9"):
        modelled.activate(9)


def test_searches_during_activation_never_fail_or_mix_models(modelled, pebbles):
    modelled.add(pebbles.files[24:60])
    modelled.import_coords(read_scaled_coordinates(pebbles, 1000))
    modelled.train()
    expected, stopped = {}, threading.Event()

    def run_search(by_file):
        result = modelled.search(pebbles.files[30]) if by_file else modelled.neighbours("pebble_030.jpg")
        return result.model, [(hit.image, round(hit.distance, 1)) for hit in result.neighbours]

    for number in (1, 2):
        modelled.activate(number)
        expected |= {(number, by_file): run_search(by_file)[1] for by_file in (True, False)}

    def search_until_stopped(by_file):
        models = set()
        while not stopped.is_set():
            model, hits = run_search(by_file)
            assert hits == expected[model, by_file]
            models.add(model)
        return models

    with ThreadPoolExecutor() as executor:
        model_sets = executor.map(search_until_stopped, (True, False))
        try:
            for number in (1, 2, 1, 2):
                modelled.activate(number)
        finally:
            stopped.set()
        assert set().union(*model_sets) == {1, 2}


def start_training(client, pebbles):
    """Start a training on new coordinates, so that no cached result applies, and return without waiting."""
    client.import_coords(read_scaled_coordinates(pebbles, 7 * next(_factors)))
    return client._api.send("POST", "trainings")


def test_older_training_does_not_override_rollback(modelled, pebbles):
    start_training(modelled, pebbles)
    modelled.activate(1)
    wait_until(lambda: modelled.status().training.state == "done")
    assert [model.state for model in modelled.models()] == ["active", "kept"]


def test_cancel_keeps_active_model(deployment, collection, modelled, pebbles):
    start_training(modelled, pebbles)
    assert len(modelled.cancel().trainings) == 1
    assert (modelled.status().training.state, len(modelled.models())) == ("cancelled", 1)
    assert "Nothing was under way" in deployment.run_cli("cancel", "-c", collection).stdout
    assert modelled.train().model.number == 2


def test_retraining_activates_only_model_that_is_no_worse(modelled, pebbles, tmp_path):
    def import_and_await_retraining(table):
        previous_id = modelled.status().training.id
        modelled.import_coords(table)
        wait_until(
            lambda: (training := modelled.status().training).id > previous_id and training.state == "done"
        )

    # In an embedded deployment, the process that watches a source also runs automatic retraining.
    modelled.watch(tmp_path)
    assert modelled.status().retrain is None
    modelled.retrain()
    import_and_await_retraining(read_scaled_coordinates(pebbles, 2))
    table = read_scaled_coordinates(pebbles)
    import_and_await_retraining(table.set_axis(table.sample(frac=1, random_state=0).index))
    assert [model.state for model in modelled.models()] == ["previous", "active", "kept"]
    assert "model 3 is kept but not active, because it learned nothing" in modelled.status().training.cause


def test_run_that_learned_nothing_writes_only_its_report(shared_embedded, collection, pebbles, tmp_path):
    table = read_scaled_coordinates(pebbles)
    shuffled_table = table.set_axis(table.sample(frac=1, random_state=0).index)
    with shared_embedded.open_client(collection) as client:
        client.run(pebbles.few_files, coords=table, out=tmp_path)
        result = client.run(pebbles.few_files, coords=shuffled_table, out=tmp_path)
        assert (result.model.state, result.placed, client.status().model.number) == ("kept", 0, 1)
    assert "model 2 is kept but not active, because it learned nothing" in result.model.warnings[0]
    assert "Nothing was learned" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "placements.csv").exists()


def is_stored(context, digest):
    try:
        return bool(context.store.get(get_image_key(digest)))
    except NotFoundError:
        return False


def test_remove_deletes_only_unreferenced_content(deployment, collection, modelled, tmp_path):
    seed = 5000 + next(_factors)
    modelled.add(write_files(tmp_path, {"a.png": make_noise_image(seed), "twin.png": make_noise_image(seed)}))
    digest, initial_positions = modelled.image("a.png").digest, get_positions(modelled)
    with pytest.raises(NotFoundError, match=r"b\.png"):
        modelled.remove(["a.png", "b.png"])
    assert get_positions(modelled) == initial_positions
    with deployment.open_context() as context:
        assert deployment.run_cli_json("remove", "a.png", "-c", collection) == {"removed": 1}
        assert is_stored(context, digest)
        # Simulate a concurrent upload of the same bytes to another collection.
        with context.database.begin_write() as session:
            begin_uploads(session, [digest])
        modelled.remove("twin.png")
        assert is_stored(context, digest)
        with context.database.begin_write() as session:
            end_uploads(session, [digest], used_digests=set())
        wait_until(lambda: not free_unused_image_data(context) and not is_stored(context, digest))
        with context.database.begin_read() as session:
            assert session.get(Content, digest) is None
    assert modelled.status().images.model_dump() == {"total": 24, "placed": 24, "waiting": 0, "failed": 0}


def test_retry_reprocesses_failed_images(deployment, collection, modelled, tmp_path):
    modelled.add(write_files(tmp_path, {"bad.jpg": b"broken"}))
    assert "failed: bad.jpg" in deployment.run_cli("retry", "--wait", "-c", collection, code=3).stderr
    assert modelled.status().images.failed == 1
