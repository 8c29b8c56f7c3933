"""Judgments stay attached to the judged picture when its name is reused for different bytes."""

import io

import pytest
from PIL import Image
from support.sites import wait_until, write_csv, write_files

from kinspace.db.pictures import read_fingerprints

RECIPE = 'folds = 2\nfeatures = [{kind = "colour"}]\nembedding = {methods = "ste", penalties = 1, dimensions = 2}\n'


def make_resized_copy(path):
    with Image.open(path) as image:
        image.resize((image.width * 3 // 4, image.height * 3 // 4), Image.Resampling.LANCZOS).save(
            file := io.BytesIO(), "JPEG", quality=80
        )
    return file.getvalue()


def assert_anchor(client, name, pebbles, judged_name=None):
    placement = client.image(name).placement
    expected = [float(pebbles.truth[judged_name or name][dimension]) for dimension in pebbles.dimensions]
    assert (placement.origin, list(placement.coordinates.values())) == ("anchor", pytest.approx(expected))


@pytest.mark.parametrize("remove_first", [False, True])
def test_copy_keeps_the_judgments_and_another_picture_does_not(client, pebbles, tmp_path, remove_first):
    different, resized = (file.name for file in pebbles.few_files[:2])
    client.add(pebbles.few_files)
    client.import_coords(pebbles.few)
    if remove_first:
        client.remove([different, resized])
    files = {different: pebbles.files[50], resized: make_resized_copy(pebbles.few_files[1])}
    (warning,) = client.add(write_files(tmp_path / "new", files), replace=True).warnings
    assert different in warning and resized not in warning

    model = client.train(RECIPE).model
    assert model.anchors == 23
    assert any(f"{different} (replaced by a different picture)" in warning for warning in model.warnings)
    assert client.image(different).placement.origin == "placed"
    assert_anchor(client, resized, pebbles)

    assert client.add(pebbles.few_files[0], replace=True).warnings == []
    assert client.train(RECIPE).model.anchors == 24


def test_judgments_follow_two_pictures_whose_names_are_swapped(embedded, pebbles, tmp_path):
    first, second = pebbles.few_files[:2]
    directory = write_files(tmp_path / "photos", {file.name: file for file in pebbles.few_files})
    with embedded.open_client() as client:
        client.watch(directory)
        wait_until(lambda: client.status().images.total == 24)
        client.import_coords(pebbles.few)
        digests = [client.image(file.name).digest for file in (first, second)]
        write_files(directory, {first.name: second, second.name: first})
        wait_until(lambda: [client.image(file.name).digest for file in (second, first)] == digests)
        model = client.train(RECIPE).model
        assert any(f"{first.name} is now {second.name}" in warning for warning in model.warnings)
        assert_anchor(client, second.name, pebbles, judged_name=first.name)
        assert_anchor(client, first.name, pebbles, judged_name=second.name)


def test_resized_copy_of_an_in_place_anchor_keeps_the_judgments(cluster, customer, collection, pebbles):
    bucket, (different, resized) = customer.create_bucket(collection), pebbles.few_files[:2]
    for file in pebbles.few_files:
        bucket.put(file.name, file.read_bytes())
    with cluster.open_client(collection) as client, cluster.open_context() as context:
        client.watch(bucket.location, profile=customer.profile)
        wait_until(lambda: client.status().images.total == 24)
        client.import_coords(pebbles.few)
        digests = [client.image(file.name).digest for file in (different, resized)]

        def count_fingerprints():
            with context.database.begin_read() as session:
                return len(read_fingerprints(session, digests))

        wait_until(lambda: count_fingerprints() == 2)
        bucket.put(different.name, pebbles.files[50].read_bytes())
        bucket.put(resized.name, make_resized_copy(resized))
        wait_until(
            lambda: not {client.image(file.name).digest for file in (different, resized)} & set(digests)
        )
        assert client.train(RECIPE).model.anchors == 23
        assert_anchor(client, resized.name, pebbles)
        client.unwatch(bucket.location)


def test_repaired_file_inherits_judgments_of_corrupt_file(client, pebbles, tmp_path):
    corrupt_file = pebbles.few_files[0]
    files = {file.name: file for file in pebbles.few_files} | {
        corrupt_file.name: corrupt_file.read_bytes()[:700]
    }
    assert len(client.add(write_files(tmp_path / "photos", files)).failed) == 1
    client.import_coords(pebbles.few)
    assert client.add(corrupt_file).warnings == []
    client.train(RECIPE)
    assert_anchor(client, corrupt_file.name, pebbles)


def test_superseding_attaches_answers_to_the_new_picture(shared_embedded, collection, pebbles, tmp_path):
    names = [file.name for file in pebbles.few_files]
    rows = [
        [names[index], names[index - step], names[index - 9]] for index in range(24) for step in (1, 2, 3)
    ]
    table = write_csv(tmp_path / "answers.csv", [["anchor", "near", "far"], *rows])
    with shared_embedded.open_client(collection) as client:
        client.add(pebbles.few_files)
        client.import_answers(table)
        client.add(write_files(tmp_path / "new", {names[0]: pebbles.files[50]}), replace=True)
        assert client.import_answers(table).added == 0
        assert client.train(RECIPE).model.anchors == 23
        assert len(client.imports()) == len(client.status().warnings) == 1
        assert client.import_answers(table, supersede=True).added == 72
        assert client.train(RECIPE).model.anchors == 24
        assert client.status().warnings == []
