"""Sources in a customer's S3 bucket that are read in place, without a copy in the store."""

import hashlib
import http.client
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from sqlalchemy import select
from support.sites import get_positions, make_noise_image, train_on_few_anchors, wait_until, write_files

from kinspace.core.errors import ForbiddenError, InputError, NotFoundError, SetupError
from kinspace.core.schemas.sources import Access
from kinspace.core.settings import Settings
from kinspace.db.tables import Source
from kinspace.service.sources import authorize_location
from kinspace.storage.object_store import get_image_key

RECIPE = 'folds = 2\n[[features]]\nkind = "{}"\n[[learners]]\nkind = "block-ridge"\n'


def compute_sha256(data):
    return hashlib.sha256(data).hexdigest()


def is_stored(deployment, data):
    with deployment.open_context() as context:
        try:
            return bool(context.store.get(get_image_key(compute_sha256(data))))
        except NotFoundError:
            return False


class S3Proxy(ThreadingHTTPServer):
    """A proxy for the customer's MinIO that counts the GET requests for each object.

    `override_response(name, count)` may return a (status, body) pair that replaces MinIO's response.
    """

    def __init__(self, endpoint):
        self.get_counts, self.override_response = Counter(), lambda name, count: None
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                name = urlsplit(self.path).path.rpartition("/")[2]
                proxy.get_counts[name] += 1
                upstream = http.client.HTTPConnection(urlsplit(endpoint).netloc)
                upstream.request("GET", self.path, headers=dict(self.headers))
                response = upstream.getresponse()
                status, body = proxy.override_response(name, proxy.get_counts[name]) or (
                    response.status,
                    response.read(),
                )
                upstream.close()
                self.send_response(status)
                self.send_header("ETag", response.getheader("ETag", ""))
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.access = {"endpoint": f"http://127.0.0.1:{self.server_port}", "profile": "reader"}


@pytest.fixture
def proxy(customer):
    with S3Proxy(customer.endpoint) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,)).start()
        yield proxy
        proxy.shutdown()


def test_in_place_source_is_served_without_stored_copy(cluster, customer, collection, pebbles, tmp_path):
    bucket = customer.create_bucket(collection)
    # Trailing bytes make these JPEG files differ from those that other tests upload.
    photos = {file.name: file.read_bytes() + collection.encode() for file in pebbles.few_files}
    for name, data in photos.items():
        bucket.put(name, data)
    deleted_name, kept_name = list(photos)[:2]
    with cluster.open_client(collection) as client:
        assert client.watch(bucket.location, profile=customer.profile).in_place
        wait_until(lambda: client.status().images.total == 24)
        client.import_coords(pebbles.few)
        client.train(RECIPE.format("colour"))
        bucket.delete(deleted_name)
        wait_until(lambda: client.status().images.total == 23)
        assert client.watch(bucket.location, prune=True).profile == customer.profile
        client.unwatch(bucket.location)
        versions = bucket.list_versions()

        assert client.train(RECIPE.format("colour")).model.anchors == 24
        assert client.train(RECIPE.format("texture")).model.anchors == 23
        assert deleted_name in client.report().model_dump_json()
        assert len(client.neighbours(kept_name, 5).neighbours) == 5
        assert client._api.send("GET", f"thumbnails/{kept_name}")[:2] == b"\xff\xd8"
        client.explain(kept_name, out=tmp_path / "heat.png")
        assert not any(is_stored(cluster, data) for data in photos.values())
        client.remove([deleted_name, kept_name])
        assert (bucket.list_versions(), client.status().sources) == (versions, [])
    with cluster.open_context() as context, context.database.begin_read() as session:
        stored_access = str(session.scalars(select(Source.access)).all())
    assert customer.secret not in stored_access + "".join(map(cluster.read_log, cluster.processes))


def test_changed_bytes_and_outages_never_give_wrong_position(
    shared_embedded, customer, proxy, collection, pebbles
):
    bucket, photo = customer.create_bucket(collection), pebbles.files[80].read_bytes()
    expired_response = 400, b"<Error><Code>ExpiredToken</Code><Message>It has expired.</Message></Error>"
    with shared_embedded.open_client(collection) as client:
        train_on_few_anchors(client, pebbles).add(pebbles.files[80])
        bucket.put("plain.png", make_noise_image(9100))
        bucket.put("swapped.jpg", photo + b"swapped")
        bucket.put("private/denied.png", make_noise_image(9101))
        # The first GET is the scheduler's, and the second a job's.
        proxy.override_response = lambda *request: (
            (200, make_noise_image(9102)) if request == ("swapped.jpg", 2) else None
        )
        client.watch(bucket.location, **proxy.access)
        placed_positions = wait_until(
            lambda: {"plain.png", "swapped.jpg"} <= (positions := get_positions(client)).keys() and positions
        )
        assert placed_positions["swapped.jpg"] == pytest.approx(
            placed_positions[pebbles.files[80].name], abs=1e-4
        )
        assert (proxy.get_counts["plain.png"], proxy.get_counts["swapped.jpg"]) == (2, 4)
        assert "private/denied.png: cannot use" in wait_until(lambda: client.status().sources[0].cause)

        proxy.override_response = lambda name, count: (
            expired_response if name == "late.png" and count > 1 else None
        )
        bucket.put("late.png", make_noise_image(9103))
        assert "ExpiredToken" in wait_until(lambda: client.status().blocked)
        assert client.image("late.png").state == "waiting"
        proxy.override_response = lambda *_: None
        wait_until(lambda: client.image("late.png").state == "placed")
        client.unwatch(bucket.location)


def test_unwatched_source_stays_readable_and_can_be_copied_under_new_prefix(
    shared_embedded, customer, collection, tmp_path
):
    bucket, unique, duplicate = (
        customer.create_bucket(collection),
        make_noise_image(9110),
        make_noise_image(9111),
    )
    bucket.put("own.png", unique)
    bucket.put("twin.png", duplicate)
    with shared_embedded.open_client(collection) as client, shared_embedded.open_context() as context:
        client.add(write_files(tmp_path, {"uploaded.png": duplicate}))
        client.watch(bucket.location, profile="reader")
        wait_until(lambda: client.status().images.total == 3)
        client.remove("uploaded.png")
        client.unwatch(bucket.location)
        assert [context.read_image_bytes(compute_sha256(data)) for data in (unique, duplicate)] == [
            unique,
            duplicate,
        ]
        assert not is_stored(shared_embedded, unique)

        assert not client.watch(bucket.location, prefix="new", copy=True, profile="reader").in_place
        wait_until(lambda: client.status().images.total == 4)
        assert is_stored(shared_embedded, unique)
        assert not client.watch(bucket.location).in_place
        client.unwatch(bucket.location)


def test_invalid_access_is_rejected_and_stores_nothing(shared_embedded, customer, collection, tmp_path):
    location = customer.create_bucket(collection).location
    with shared_embedded.open_client(collection) as client:
        for source, access, error, cause in [
            (location, {"profile": "nobody"}, SetupError, r"profile \(nobody\) could not be found"),
            (location, {"endpoint": customer.endpoint}, SetupError, "no AWS credentials"),
            ("s3://absent", {"profile": "reader"}, SetupError, "NoSuchBucket"),
            (location, {"endpoint": "http://me:word@127.0.0.1"}, InputError, "no user, password or path"),
            (tmp_path, {"profile": "reader"}, InputError, "s3:// sources only"),
        ]:
            for method in (client.watch, client.add):
                with pytest.raises(error, match=cause):
                    method(source, **access)
        assert collection not in [info.name for info in client.collections()]


def test_caller_cannot_choose_unlisted_endpoint_or_profile():
    settings = Settings(
        allowed_sources="s3://plain, s3://shop/new?profile=shop, s3://kinspace?endpoint=http://127.0.0.1:2",
        broker_url="redis://127.0.0.1:1",
        s3_endpoint="http://127.0.0.1:1",
    )
    other_access = Access(endpoint="http://127.0.0.1:2/")
    assert authorize_location(settings, "s3://shop/new/a", False, Access(profile="shop"))
    assert authorize_location(settings, "s3://kinspace", False, other_access)
    for location, access in [
        ("s3://plain", other_access),
        ("s3://plain", Access(region="eu-west-1")),
        ("s3://shop/new", Access()),
        ("s3://shop/new", Access(profile="admin")),
        ("s3://shop/new", Access(profile="shop", endpoint=other_access.endpoint)),
        ("s3://shop/old", Access(profile="shop")),
    ]:
        with pytest.raises(ForbiddenError, match="KINSPACE_ALLOWED_SOURCES"):
            authorize_location(settings, location, False, access)
    with pytest.raises(ForbiddenError, match="own bucket"):
        authorize_location(settings, "s3://kinspace/images", True, Access(endpoint="http://127.0.0.1:1"))
