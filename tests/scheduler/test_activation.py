"""A training that fails or learns nothing does not change what is served."""

import pandas as pd
import pytest
from support.schedulers import COLOUR_RECIPE, TEXTURE_RECIPE
from support.sites import get_positions

from kinspace.db.tables import Model
from kinspace.scheduler.backfill import backfill_missing_placements
from kinspace.storage.object_store import get_image_key


@pytest.fixture
def client(scheduler, pebbles):
    with scheduler.deployment.open_client() as client:
        client.add(pebbles.files[:29], wait=False)
        yield client


def read_coordinates(pebbles, shuffled=False):
    table = pd.read_csv(pebbles.few, index_col="image")
    return table.set_axis(table.sample(frac=1, random_state=0).index) if shuffled else table


def delete_stored_images(scheduler, client, files):
    for file in files:
        scheduler.context.store.delete(get_image_key(client.image(file.name).digest))


def test_model_that_learned_nothing_does_not_replace_learned_model(scheduler, client, pebbles, tmp_path):
    client.import_coords(read_coordinates(pebbles, shuffled=True))
    only_model = scheduler.train(client).model
    assert (only_model.learned, only_model.state) == (False, "active")
    client.import_coords(read_coordinates(pebbles), replace=True)
    assert scheduler.train(client, "default").model.learned
    expected_positions = get_positions(client)

    client.import_coords(read_coordinates(pebbles, shuffled=True), replace=True)
    training = scheduler.train(client)
    assert (training.state, training.model.state, client.status().model.number) == ("done", "kept", 2)
    assert "learned nothing and model 2 did. `kinspace activate 3`" in training.cause
    client.export_model(tmp_path / "model.kinspace", 3)
    imported = client.import_model(tmp_path / "model.kinspace")
    assert (imported.state, "`kinspace activate 4`" in imported.warnings[0]) == ("kept", True)
    assert get_positions(client) == expected_positions

    client.activate(3, wait=False)
    scheduler.run_until_idle()
    assert client.status().model.number == 3


def test_failed_training_keeps_the_active_placements(scheduler, client, pebbles):
    client.import_coords(pebbles.few)
    scheduler.train(client)
    expected_positions = get_positions(client)
    delete_stored_images(scheduler, client, pebbles.files[:20])
    training = scheduler.train(client, TEXTURE_RECIPE)
    assert (training.state, "stored bytes are missing" in training.cause) == ("failed", True)
    assert client.status().images.model_dump() == {"total": 29, "placed": 29, "waiting": 0, "failed": 0}
    assert get_positions(client) == expected_positions


def test_new_model_that_cannot_read_an_image_leaves_the_old_placement(scheduler, client, pebbles):
    client.import_coords(pebbles.few)
    scheduler.train(client)
    expected_positions, lost_file = get_positions(client), pebbles.files[28]
    delete_stored_images(scheduler, client, [lost_file])
    scheduler.train(client, COLOUR_RECIPE + '[[features]]\nkind = "texture"\n')
    status = client.status()
    assert (status.model.number, status.images.placed, status.images.waiting) == (2, 28, 1)
    assert f"{lost_file.name}: the image's stored bytes are missing" in status.warnings[0]
    backfill_missing_placements(scheduler.context)
    assert all(model.backfill_until_id is None for model in scheduler.get_rows(Model))

    client.activate(1, wait=False)
    scheduler.run_until_idle()
    assert get_positions(client) == expected_positions

    client.activate(2, wait=False)
    scheduler.run_until_idle()
    scheduler.context.store.put(get_image_key(client.image(lost_file.name).digest), lost_file.read_bytes())
    client.retry(wait=False)
    scheduler.run_until_idle()
    image = client.image(lost_file.name)
    assert (image.state, image.cause, client.status().warnings) == ("placed", None, [])


def test_tag_training_keeps_the_active_placements(scheduler, client, pebbles):
    client.import_coords(pebbles.few)
    scheduler.train(client)
    expected_positions = get_positions(client)
    delete_stored_images(scheduler, client, pebbles.files[26:29])
    lightness = read_coordinates(pebbles)["lightness"]
    client.tag((lightness > lightness.median()).astype(int).to_frame("light"), wait=False)
    scheduler.run_until_idle()
    assert client.status().tagger.tagged == 26
    assert get_positions(client) == expected_positions
