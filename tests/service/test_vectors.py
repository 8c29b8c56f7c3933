import numpy as np
import pandas as pd
import pytest
from support.sites import extract_matrix, get_positions, write_csv, write_files

from kinspace.core.errors import ConflictError, InputError
from kinspace.db.features import get_vector_sets
from kinspace.db.models import get_collection, get_model
from kinspace.scheduler.backfill import backfill_missing_placements

RECIPE = 'name = "own"\nfolds = 2\n[[features]]\nkind = "imported"\n'


@pytest.fixture(scope="module")
def vectors(pebbles):
    """The true coordinates, scaled and shifted beyond what float16 can represent."""
    names = [file.name for file in pebbles.files[:30]]
    values = extract_matrix(pebbles.truth, names, pebbles.dimensions) * [1e9, 1e-12, 1e-3, 1] + [0, 0, 1e6, 0]
    return pd.DataFrame(values, pd.Index(names, name="image"), list("abcd"))


def get_vector_versions(deployment, collection):
    """Return the versions of the vector set that trainings use."""
    with deployment.open_context() as context, context.database.begin_read() as session:
        return get_vector_sets(session, get_collection(session, collection).id)["imported"].versions


def test_image_waits_until_its_vector_is_imported(deployment, collection, client, pebbles, vectors):
    anchor, late_file = pebbles.files[0], pebbles.files[24]
    client.add(pebbles.files[:26])
    client.import_coords(pebbles.few)
    client.import_features(vectors[:26].drop([anchor.name, late_file.name]))

    training = client.train(RECIPE)
    assert training.model.held_out.r2 > 0.3
    assert (training.model.state, training.model.anchors) == ("active", 23)
    assert any(anchor.name in warning and "no vector" in warning for warning in training.model.warnings)
    assert training.warnings[0].startswith("2 images wait")
    assert client.add(pebbles.files[26]).warnings[0].startswith("3 images wait")
    assert client.image(late_file.name).state == "waiting"
    assert 'no vector in "imported"' in client.image(late_file.name).cause
    with pytest.raises(ConflictError, match="no vector"):
        client.neighbours(late_file.name)
    place_result = client.place(pebbles.files[24:26])
    assert [placement.image for placement in place_result.placements] == [pebbles.files[25].name]
    assert "no vector" in place_result.failed[0].cause

    initial_positions = get_positions(client)
    corrected = vectors[:27].copy()
    corrected.iloc[[1, 25]] = corrected.iloc[[25, 1]].to_numpy()
    imported = client.import_features(corrected[list("dcba")])
    assert (imported.added, imported.corrected, imported.images) == (3, 2, 3)
    status = client.status()
    assert (status.images.placed, status.warnings) == (27, [])
    assert get_positions(client).items() >= initial_positions.items()
    assert client.place(pebbles.files[25]).placements == place_result.placements
    assert len(get_vector_versions(deployment, collection)) == 2


def test_vector_sets_are_never_mixed(shared_embedded, collection, pebbles, vectors):
    with (
        shared_embedded.open_client(collection) as client,
        shared_embedded.open_client(f"{collection}-other") as other,
    ):
        for target_client in (client, other):
            target_client.add(pebbles.files[:26])
        client.import_coords(pebbles.few)
        client.import_features(vectors[:25])
        with pytest.raises(InputError, match='no imported features named "imported"'):
            other.retrain("imported")
        assert other.import_features(vectors[:26] * 2).added == 26
        client.train(RECIPE)
        first_positions = get_positions(client)
        assert len(first_positions) == 25

        with shared_embedded.open_context() as context:
            backfill_missing_placements(context)
            with context.database.begin_read() as session:
                assert get_model(session, get_collection(session, collection)).backfill_until_id is None

        assert client.import_features(vectors[:25].astype(float)).corrected == 0
        with pytest.raises(InputError, match="--replace"):
            client.import_features(vectors[:25][["a", "b"]])
        shuffled = vectors[:26].set_axis(vectors.index[:26][::-1])
        assert "take the place of them all" in client.import_features(shuffled).warnings[0]
        assert "replaced" in client.image(pebbles.files[25].name).cause
        assert client.train(RECIPE).model.held_out.r2 < 0.3
        client.activate(2)
        assert len(get_positions(client)) == 26
        client.activate(1)
        assert get_positions(client) == first_positions


def test_re_added_anchor_does_not_reuse_results(shared_embedded, collection, pebbles, vectors, tmp_path):
    name = vectors.index[0]
    # Unique bytes, which no other collection references.
    unique_file = write_files(tmp_path, {name: pebbles.files[0].read_bytes() + b"\0"}) / name
    with shared_embedded.open_client(collection) as client:
        client.add([unique_file, *pebbles.few_files[1:]])
        client.import_coords(pebbles.few)
        client.import_features(vectors[:24])
        client.remove(name)
        client.add(unique_file)
        client.import_features(vectors[1:2].set_axis([name]))
    assert len(get_vector_versions(shared_embedded, collection)) == 2


def test_commands_accept_npy_features_and_groups(shared_embedded, collection, pebbles, vectors, tmp_path):
    names = vectors.index[:24]
    np.save(tmp_path / "own.npy", vectors[:24].to_numpy())
    names_file = write_csv(tmp_path / "names.txt", [[name] for name in names])
    groups = write_csv(tmp_path / "groups.csv", [[name, row // 2] for row, name in enumerate(names)])
    (recipe := tmp_path / "mine.toml").write_text(RECIPE + 'name = "clip"\n')
    with shared_embedded.open_client(collection) as client:
        client.add(pebbles.few_files)
    arguments = ("import", "features", tmp_path / "own.npy", "--names", names_file, "--name", "clip")
    assert shared_embedded.run_cli_json(*arguments, "-c", collection)["added"] == 24

    options = ("--coords", pebbles.few, "--groups", groups, "--recipe", recipe, "--out", tmp_path / "out")
    process = shared_embedded.run_cli("run", *pebbles.files[:25], *options, "-c", collection)
    assert "Placed 24 images" in process.stdout
    assert "plans up to" in process.stderr
    assert "1 image waits" in process.stderr
    assert "clip" in (tmp_path / "out/tables/methods.csv").read_text("utf-8")


def test_correcting_most_vectors_keeps_the_omitted_ones(shared_embedded, collection, pebbles, vectors):
    with shared_embedded.open_client(collection) as client:
        client.add(pebbles.few_files)
        client.import_coords(pebbles.few)
        client.import_features(vectors[:24])
        result = client.import_features(vectors[:13] + vectors.std() / 10)
        assert result.corrected == 13
        assert "omits (11) are kept" in result.warnings[0]
        assert client.train(RECIPE).model.anchors == 24

        client.import_features(vectors[:13], replace=True)
        assert client.train(RECIPE).model.anchors == 13
