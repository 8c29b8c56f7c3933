"""Synchronization of collections with watched directories and buckets."""

import hashlib
import shutil
import time

import pytest
from support.clusters import Bucket
from support.sites import (
    get_positions,
    make_noise_image,
    train_on_few_anchors,
    wait_until,
    write_files,
    write_noise_images,
)

from kinspace.core.errors import ForbiddenError, InputError


class Directory:
    """A local directory with the interface of `Bucket`."""

    def __init__(self, root):
        root.mkdir()
        self.location = root

    def put(self, name, data):
        write_files(self.location, {name: data})

    def delete(self, name):
        (self.location / name).unlink()

    def list_versions(self):
        return {path: path.stat().st_mtime_ns for path in self.location.rglob("*")}


@pytest.fixture
def bucket(cluster, collection):
    with cluster.open_context() as context:
        return Bucket(context.s3, collection)


@pytest.fixture(
    params=[
        "shared_embedded directory",
        pytest.param("cluster directory", marks=pytest.mark.servers),
        pytest.param("cluster bucket", marks=pytest.mark.servers),
    ]
)
def client_and_source(request, collection, pebbles, tmp_path):
    deployment, kind = request.param.split()
    source = request.getfixturevalue("bucket") if kind == "bucket" else Directory(tmp_path / "source")
    with request.getfixturevalue(deployment).open_client(collection) as client:
        yield train_on_few_anchors(client, pebbles), source


def get_placed_digests(client):
    return {
        image.image: image.digest for image in client.images("placed") if not image.image.startswith("pebble")
    }


def compute_digests(files):
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


def test_collection_tracks_added_changed_and_deleted_files(client_and_source):
    client, source = client_and_source
    initial_positions = get_positions(client)
    files = {
        "early.png": make_noise_image(1),
        "a b/50% + é.png": make_noise_image(2),
        "bare": make_noise_image(3),
    }
    ignored_files = {
        "notes.txt": b"x",
        ".hidden/a.png": make_noise_image(4),
        "pebble_001.jpg": make_noise_image(5),
    }
    source.put("early.png", files["early.png"])
    client.watch(source.location)
    for name, data in (files | ignored_files).items():
        source.put(name, data)
    wait_until(lambda: get_placed_digests(client) == compute_digests(files))

    first_placement = client.image("early.png").placement
    source.put("early.png", make_noise_image(6))
    source.delete("bare")
    versions = source.list_versions()
    wait_until(
        lambda: (
            get_placed_digests(client)
            == compute_digests({"early.png": make_noise_image(6), "a b/50% + é.png": make_noise_image(2)})
        )
    )
    assert client.image("early.png").placement.coordinates != first_placement.coordinates
    assert "bare" not in [hit.image for hit in client.neighbours("early.png", 100).neighbours]

    status = client.status()
    assert (status.model.number, [failure.image for failure in status.sources[0].refused]) == (
        1,
        ["pebble_001.jpg"],
    )
    assert get_positions(client) | initial_positions == get_positions(client)
    client.remove("early.png")
    client.unwatch(source.location)
    assert source.list_versions() == versions
    assert client.status().sources == []


def test_partially_written_file_waits_until_complete(shared_embedded, collection, pebbles, tmp_path):
    data = pebbles.files[50].read_bytes()
    with shared_embedded.open_client(collection) as client:
        train_on_few_anchors(client, pebbles).watch(write_files(tmp_path, {"slow.jpg": data[:2000]}))
        wait_until(lambda: client.status().images.total == 25)
        time.sleep(0.7)
        assert client.image("slow.jpg").state == "waiting"
        (tmp_path / "slow.jpg").write_bytes(data)
        wait_until(lambda: get_placed_digests(client) == compute_digests({"slow.jpg": data}))
        assert client.status().images.failed == 0


def test_empty_listing_deletes_nothing_without_prune(shared_embedded, collection, pebbles, tmp_path):
    directory = write_files(
        tmp_path / "disk", {file.name: file for file in pebbles.few_files} | {".DS_Store": b""}
    )
    (directory / "loop.jpg").symlink_to("loop.jpg")
    with shared_embedded.open_client(collection) as client:
        client.watch(directory)
        wait_until(lambda: client.status().images.total == 24)
        client.import_coords(pebbles.few)
        (directory / "pebble_000.jpg").unlink()
        wait_until(lambda: client.status().images.total == 23)
        assert client.train().model.anchors == 24

        shutil.move(directory, tmp_path / "elsewhere")
        assert "cannot be read" in wait_until(lambda: client.status().sources[0].cause)
        write_files(directory, {".DS_Store": b""})
        wait_until(lambda: "23 of its 23 files are missing" in client.status().sources[0].cause)
        assert client.status().images.total == 23
        client.watch(directory, prune=True)
        wait_until(lambda: client.status().images.total == 0)


def test_changes_during_downtime_are_detected(embedded, tmp_path):
    def watch_until(names):
        process = embedded.start_cli("watch", directory)
        with embedded.open_client() as client:
            wait_until(lambda: [image.image for image in client.images()] == names)
        process.kill()
        process.communicate()

    directory = write_noise_images(tmp_path / "source", [1, 2])
    watch_until(["1.png", "2.png"])
    write_noise_images(directory, [3, 4])
    (directory / "1.png").unlink()
    watch_until(["2.png", "3.png", "4.png"])


def test_add_copies_s3_prefix_or_single_object(cluster, collection, bucket):
    for number in range(130):
        bucket.put(f"deep/{number}.png", make_noise_image(number % 3))
    bucket.put("deep/readme", b"words")
    bucket.put("deeper/other.png", make_noise_image(0))
    with cluster.open_client(collection) as client:
        added = client.add(f"{bucket.location}/deep/", prefix="p")
        assert (added.added, added.skipped, client.image("p/129.png").state) == (130, 1, "waiting")
        assert client.add(f"{bucket.location}/deeper/other.png").added == 1
        assert client.image("other.png").digest == client.image("p/0.png").digest
        with pytest.raises(InputError, match="no images"):
            client.add(f"{bucket.location}/dee")


@pytest.mark.parametrize("location", ["s3://photos-private/a", "s3://others", "/var/empty", "own", "up"])
def test_caller_reads_only_allowed_sources(cluster, collection, location):
    named_locations = {
        "own": f"s3://{cluster.secrets['KINSPACE_S3_BUCKET']}/images",
        "up": f"{cluster.directory}/../..",
    }
    request = {"location": named_locations.get(location, location)}
    with cluster.open_http_client() as http:
        for route in ("sources", "copies"):
            response = http.post(f"/v1/collections/{collection}/{route}", json=request)
            assert response.json()["error"] == ForbiddenError.__name__


def test_inbox_is_watched_at_startup(cluster):
    with cluster.open_context() as context, cluster.open_client() as client:
        Bucket(context.s3, "new", "inbox").put("a.png", make_noise_image(0))
        wait_until(lambda: [image.image for image in client.images()] == ["new/a.png"])
