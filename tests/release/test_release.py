"""What release 2 stored and promised still holds. These tests use only public interfaces and plain SQL."""

import io
import json
import os
import subprocess
import tarfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import psycopg2
import pytest
from support import release

from kinspace import Client

FIXTURES = Path(__file__).parent
FEATURE_ROWS = "SELECT digest, extractor_id, length(blocks) FROM features ORDER BY digest, extractor_id"
# The quantised network of `coords` rounds differently on another processor.
TOLERANCES = {"coords": 0.1, "thesis": 1e-3, "classic": 1e-3}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    with tarfile.open(FIXTURES / "2.tar.xz") as archive:
        archive.extractall(directory := tmp_path_factory.mktemp("release"))
    return directory


@pytest.fixture(params=["sqlite", "postgres"])
def expected(request, stores, cluster_settings, monkeypatch, tmp_path):
    """Point the environment at the upgraded store, and return what the release served from it."""
    directory = stores / request.param
    settings = cluster_settings | {"KINSPACE_HOME": str(tmp_path), "KINSPACE_LEASE_SECONDS": "3"}
    if request.param == "sqlite":
        del settings["KINSPACE_DATABASE_URL"], settings["KINSPACE_BROKER_URL"]
        settings["KINSPACE_HOME"] = str(directory / "home")
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    upload_directory(stores / "images", release.SOURCE_BUCKET, "new/")
    if request.param == "postgres":
        upload_directory(directory / "objects", settings["KINSPACE_S3_BUCKET"])
        lines = (directory / "database.sql").read_text().splitlines()
        with closing(psycopg2.connect(settings["KINSPACE_DATABASE_URL"])) as connection, connection:
            connection.cursor().execute("\n".join(line for line in lines if not line.startswith("\\")))
        subprocess.run([release.EXECUTABLE, "migrate"], check=True, capture_output=True)
    return json.loads((directory / "expected.json").read_text())


def upload_directory(directory, bucket, prefix=""):
    s3 = release.connect_s3()
    if not s3.bucket_exists(bucket):
        s3.make_bucket(bucket)
    for file in filter(Path.is_file, directory.rglob("*")):
        data = file.read_bytes()
        s3.put_object(bucket, prefix + file.relative_to(directory).as_posix(), io.BytesIO(data), len(data))


@contextmanager
def serve_api():
    command, environment = [release.EXECUTABLE, "serve", "--port", "0"], {"KINSPACE_TOKEN": "operator-token"}
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            with httpx.Client(
                base_url=process.stdout.readline().split()[-1], trust_env=False, timeout=60
            ) as http:
                yield http
        finally:
            process.terminate()


def assert_contains(actual, expected, tolerance, path):
    """Assert that `actual` has every field of `expected`. A later release may add fields and warnings."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if (key, value) != ("warning", None):
                assert_contains(actual[key], value, tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, tolerance, f"{path}[{index}]")
    else:
        assert actual == (
            pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected
        ), path


def assert_same_positions(placements, expected, name):
    positions = [{"image": row["image"], "coordinates": row["coordinates"]} for row in expected["placements"]]
    assert_contains(placements.model_dump()["placements"], positions, TOLERANCES[name], name)


def test_store_serves_the_same_results_and_finishes_its_training(expected, stores):
    feature_rows = release.run_query(FEATURE_ROWS)
    for name, description in expected["collections"].items():
        if name != "unfinished":
            assert_contains(release.describe_collection(name), description, 1e-4, name)
    for name in TOLERANCES:
        with Client(name) as client:
            assert_same_positions(client.place(stores / "images"), expected[f"placed by {name}"], name)

    with release.run_cluster_processes():
        with Client("imported") as client:
            assert client.train("imported").model.anchors == 16
        with Client("unfinished") as client:
            deadline = time.monotonic() + 120
            client.retry()
            while client.status().training.state != "done":
                assert time.monotonic() < deadline, client.status().training
                time.sleep(0.1)
            model = client.status().model
            assert (model.number, model.placed) == (2, 18)
            assert model.held_out.r2 == pytest.approx(expected["finished"], abs=1e-3)
    assert release.run_query(FEATURE_ROWS) == feature_rows

    with serve_api() as http:
        search = expected["collections"]["coords"]["searches"][0]
        headers = {"Authorization": f"Bearer {expected['token']}"}
        response = http.get("/v1/collections/coords/neighbours/00.png", params={"k": 3}, headers=headers)
        assert_contains(response.json(), search, 1e-4, "search with the token")
        query = expected["collections"]["answers"]["studies"][0]["link"].partition("?")[2]
        assert http.post(f"/v1/study/turn?{query}", json={"respondent": "p1"}).json()["number"] == 3
    with Client("in-place") as client:
        assert client.report(stores / "report.html").anchors == 16
    assert (stores / "report.html").read_text().count("data:image/") >= 16


@pytest.mark.parametrize("name", TOLERANCES)
def test_model_file_gives_the_same_positions(stores, tmp_path, name):
    expected = json.loads((stores / "sqlite/expected.json").read_text())[f"placed by {name}"]
    with Client(home=tmp_path) as client:
        placements = client.place(stores / "images", model=stores / f"sqlite/{name}.kinspace")
    assert_same_positions(placements, expected, name)


def test_feature_keys_are_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("KINSPACE_HOME", str(tmp_path))
    assert release.list_feature_keys() == (FIXTURES / "2-feature-keys.txt").read_text().split()


def test_api_keeps_every_path_parameter_and_field(tmp_path, monkeypatch):
    monkeypatch.setenv("KINSPACE_HOME", str(tmp_path))
    with serve_api() as http:
        items = set(release.list_api_items(http.get("/openapi.json").json()))
    released = set((FIXTURES / "2-api.txt").read_text().splitlines())
    assert sorted(item for item in released - items if not item.endswith(" is required")) == []
    routes = tuple(f"{item} " for item in released if item.count(" ") == 1)
    assert (
        sorted(item for item in items - released if item.endswith(" is required") and item.startswith(routes))
        == []
    )
