"""`kinspace serve`: authentication, request limits, error responses, logs and metrics."""

import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.sites import KINSPACE_EXECUTABLE, Deployment, make_noise_image, wait_until, write_files

from kinspace.core.limits import MAX_JSON_BYTES, MAX_REQUEST_BYTES

TOKEN = "open-sesame-7f3a"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
JSON = {"Content-Type": "application/json"}
MULTIPART = {"Content-Type": "multipart/form-data; boundary=x"}
COLLECTION_PATH = "/v1/collections/pebbles"


@contextmanager
def run_server(deployment, headers, stop_signal):
    log_path = deployment.directory / "log"
    with open(log_path, "w") as log_file, deployment.patch_environment():
        command = [KINSPACE_EXECUTABLE, "serve", "--port", "0"]
        process = subprocess.Popen(
            command, cwd=deployment.directory, stdout=subprocess.PIPE, stderr=log_file, text=True
        )
    try:
        url = process.stdout.readline().rpartition(" ")[2].strip()
        assert url, log_path.read_text()
        with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as http:
            yield SimpleNamespace(
                deployment=deployment, http=http, url=url, port=http.base_url.port, log=log_path
            )
    finally:
        process.send_signal(stop_signal)
        process.communicate(timeout=60)
    assert process.returncode == 0, log_path.read_text()
    assert read_log_events(log_path)
    assert TOKEN not in log_path.read_text()


@pytest.fixture(scope="module")
def token_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guarded")
    allowed = f"s3://photos/new, {directory / 'allowed'}"
    deployment = Deployment(directory, KINSPACE_TOKEN=TOKEN, KINSPACE_ALLOWED_SOURCES=allowed)
    with run_server(deployment, BEARER, signal.SIGTERM) as server:
        yield server


@pytest.fixture(scope="module")
def local_server(tmp_path_factory):
    with run_server(Deployment(tmp_path_factory.mktemp("local")), {}, signal.SIGINT) as server:
        yield server


@pytest.fixture(scope="module")
def http(token_server, pebbles):
    """An HTTP client of a server that has trained the collection `pebbles` on images whose names contain a slash."""
    http = token_server.http
    files = [("files", (f"shore/{file.name}", file.read_bytes())) for file in pebbles.few_files]
    assert http.post(f"{COLLECTION_PATH}/images", files=files).status_code == 202
    assert http.post(
        f"{COLLECTION_PATH}/imports/coords", files={"files": ("few.csv", pebbles.few.read_bytes())}
    ).is_success
    assert http.post(f"{COLLECTION_PATH}/trainings").status_code == 202
    wait_until(lambda: http.get(f"{COLLECTION_PATH}/status").json()["model"], 180)
    return http


def read_log_events(log_path):
    return [json.loads(line) for line in log_path.read_text().split("\n")[:-1]]


def assert_error_response(response, status, error):
    """Assert that `response` has the code `status` and the error class `error`. Return its detail."""
    assert (response.status_code, set(response.json())) == (status, {"error", "detail"}), response.text
    assert response.json()["error"] == error
    return response.json()["detail"]


def scrape_metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def send_headers_only(server, path, size, headers):
    """Send a POST request that declares a body of `size` bytes but omits it. Return the response."""
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("POST", path, headers=headers | {"Content-Length": str(size)})
        response = connection.getresponse()
        return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


def test_upload_image_search_neighbours_and_status_routes(http, pebbles):
    image = pebbles.files[50].read_bytes()
    files = [("files", ("new/é 1.png", image)), ("files", ("../out.png", image))]
    response = http.post(f"{COLLECTION_PATH}/images", files=files)
    assert response.status_code == 202
    assert [receipt["status"] for receipt in response.json()["files"]] == ["added", "refused"]

    placement = wait_until(lambda: http.get(f"{COLLECTION_PATH}/images/new/é 1.png").json()["placement"])
    assert list(placement["coordinates"]) == pebbles.dimensions
    hits = http.post(f"{COLLECTION_PATH}/search", files={"file": image}, data={"k": 3}).json()["neighbours"]
    neighbours = http.get(f"{COLLECTION_PATH}/neighbours/new/é 1.png", params={"k": 2}).json()["neighbours"]
    assert [hit["image"] for hit in hits] == ["new/é 1.png", neighbours[0]["image"], neighbours[1]["image"]]
    counts = http.get(f"{COLLECTION_PATH}/status").json()["images"]
    assert counts == {"total": 25, "placed": 25, "waiting": 0, "failed": 0}


def test_routes_require_token_as_openapi_schema_declares(token_server):
    with httpx.Client(base_url=token_server.url, trust_env=False) as anonymous_client:
        schema = anonymous_client.get("/openapi.json").json()
        assert schema["components"]["securitySchemes"]["token"] == {"type": "http", "scheme": "bearer"}
        assert "ValidationError" not in json.dumps(schema)
        public_paths = []
        for path, operations in schema["paths"].items():
            for method, operation in operations.items():
                assert "ErrorResponse" in json.dumps(operation["responses"]["4XX"])
                response = anonymous_client.request(method, path)
                assert (response.status_code == 401) == bool(operation["security"])
                public_paths += [path] if response.status_code != 401 else []
    assert [path for path in public_paths if not path.startswith("/v1/study")] == ["/healthz"]


@pytest.mark.parametrize(
    "authorization", ["", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN, "Bearer é"]
)
def test_wrong_token_is_rejected_before_reading_body(token_server, authorization):
    response = send_headers_only(
        token_server, f"{COLLECTION_PATH}/images", 1000, MULTIPART | {"Authorization": authorization}
    )
    assert "KINSPACE_TOKEN" in assert_error_response(response, 401, "UnauthorizedError")
    assert response.headers["WWW-Authenticate"] == "Bearer"


def test_api_docs_page_is_public_and_self_hosted(token_server):
    with httpx.Client(base_url=token_server.url, trust_env=False) as anonymous_client:
        page = anonymous_client.get("/docs").raise_for_status().text
        assert "//" not in page.replace("// ", "")
        for file in ("docs/swagger-ui-bundle.js", "docs/swagger-ui.css"):
            assert file in page
            assert anonymous_client.get(file).status_code == 200
        assert anonymous_client.get("/docs/..%2Fmetrics").status_code == 401


def test_any_host_is_accepted_with_token(token_server):
    assert token_server.http.get("/v1/collections", headers={"Host": "kinspace.example"}).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "foreign.example"}, 403),
        ({"Host": "127.0.0.1.foreign.example:8000"}, 403),
        ({"Host": "foreign.example", "Origin": "http://foreign.example"}, 403),
        ({"Origin": "http://foreign.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_only_loopback_hosts_and_origins_are_accepted_without_token(local_server, headers, status):
    response = local_server.http.get("/v1/collections", headers=headers)
    assert response.status_code == status
    assert status == 200 or "KINSPACE_TOKEN" in assert_error_response(response, 403, "ForbiddenError")


def test_binding_public_address_requires_token(embedded):
    assert "KINSPACE_TOKEN" in embedded.run_cli("serve", "--host", "0.0.0.0", "--port", 0, code=1).stderr


def test_port_in_use_error_names_address(local_server):
    error = local_server.deployment.run_cli("serve", "--port", local_server.port, code=1).stderr
    assert f"cannot listen on 127.0.0.1:{local_server.port}: Address already in use" in error


@pytest.mark.parametrize(
    ("route", "size", "headers", "limit"),
    [
        ("images", MAX_REQUEST_BYTES + 1, MULTIPART, "1024 MB"),
        ("removals", MAX_JSON_BYTES + 1, JSON, "64 MB"),
        ("removals", MAX_JSON_BYTES + 1, MULTIPART, "64 MB"),
    ],
)
def test_oversized_body_is_rejected_before_reading(local_server, route, size, headers, limit):
    assert limit in assert_error_response(
        send_headers_only(local_server, f"{COLLECTION_PATH}/{route}", size, headers), 413, "LimitError"
    )


def test_chunked_body_has_same_size_limit(local_server):
    chunks = (b" " * 2**20 for _ in range(MAX_JSON_BYTES // 2**20 + 1))
    response = local_server.http.post(f"{COLLECTION_PATH}/removals", content=chunks, headers=JSON)
    assert "64 MB" in assert_error_response(response, 413, "LimitError")


def test_upload_may_exceed_json_size_limit(local_server):
    response = local_server.http.post(
        "/v1/collections/default/search", files={"file": bytes(MAX_JSON_BYTES + 1)}
    )
    assert "no model" in assert_error_response(response, 409, "ConflictError")


@pytest.mark.parametrize(
    ("route", "body", "headers", "status", "cause"),
    [
        pytest.param("removals", b"[" * 100_000, JSON, 400, "nested too deeply", id="deep"),
        pytest.param("removals", b"[" * 500 + b"]" * 500, JSON, 422, "valid string", id="nested"),
        ("removals", b"[1,", JSON, 422, "not JSON"),
        ("removals", b'["\xff"]', JSON, 400, "cannot be read"),
        ("images", b"rubbish", MULTIPART, 400, "cannot be read"),
        ("images", b"rubbish", {"Content-Type": "multipart/form-data"}, 400, "boundary"),
        ("images", b"--x\r\nContent-Disposition: form-data\r\n\r\n1\r\n--x--", MULTIPART, 400, "name"),
        ("status", b"", {}, 405, "does not take POST"),
    ],
)
def test_malformed_request_error_names_cause(local_server, route, body, headers, status, cause):
    response = local_server.http.post(f"{COLLECTION_PATH}/{route}", content=body, headers=headers)
    assert cause in assert_error_response(response, status, "InputError")


def test_unknown_route_returns_standard_error_response(local_server):
    assert "/openapi.json" in assert_error_response(local_server.http.get("/v2"), 404, "NotFoundError")


def test_unexpected_error_cause_appears_only_in_log(token_server, http):
    with closing(
        sqlite3.connect(token_server.deployment.directory / "home/kinspace.db", isolation_level=None)
    ) as database:
        (summary,) = database.execute("SELECT summary FROM models").fetchone()
        database.execute("UPDATE models SET summary = json_set(summary, '$.anchors', ?)", [TOKEN])
        response = http.get(f"{COLLECTION_PATH}/status")
        database.execute("UPDATE models SET summary = ?", [summary])
    assert (
        assert_error_response(response, 500, "KinspaceError") == "the server failed. Its log has the cause."
    )
    (failure,) = [
        event for event in read_log_events(token_server.log) if event["event"] == "a request failed"
    ]
    assert "input_value='***'" in failure["exception"]


def test_request_is_logged_once_with_secrets_redacted(token_server):
    token_server.http.get("/healthz")
    response = token_server.http.get(f"/v1/collections/{TOKEN}/images/a/b.png", params={"private": "matter"})
    assert "private" in assert_error_response(response, 422, "InputError")
    assert "***" in assert_error_response(
        token_server.http.get(f"/v1/collections/{TOKEN}/status"), 404, "NotFoundError"
    )
    path = "/v1/collections/***/images/a/b.png"
    (line,) = wait_until(
        lambda: [event for event in read_log_events(token_server.log) if event.get("path") == path]
    )
    assert (line["method"], line["status"]) == ("GET", 422)
    assert line["route"] == "/v1/collections/{collection}/images/{name}"
    assert line["milliseconds"] > 0
    assert not any(word in token_server.log.read_text() for word in (TOKEN, "private", "/healthz"))


def test_metrics_have_bounded_labels_and_report_images_and_jobs(http):
    for name in ("one", "two"):
        http.get(f"/v1/collections/{name}/models")
        http.request("PURGE", f"/{name}")
    metrics = scrape_metrics(http)
    labels = ("GET", "/v1/collections/{collection}/models", "404")
    assert metrics["kinspace_requests_total", *labels] == 2
    assert metrics["kinspace_request_seconds_count", *labels] == 2
    assert metrics["kinspace_requests_total", "other", "none", "404"] == 2
    counts = http.get(f"{COLLECTION_PATH}/status").json()["images"]
    for state in ("placed", "waiting", "failed"):
        assert metrics["kinspace_images", "pebbles", state] == counts[state]
    assert metrics["kinspace_open_jobs", "training", "running"] == metrics["kinspace_open_trainings",] == 0


def test_only_allowed_sources_are_read(token_server):
    directory, route = token_server.deployment.directory, "/v1/collections/watching"
    inside = write_files(directory / "allowed/inside", {"a.png": make_noise_image(1)})
    outside = write_files(directory / "allowed-not", {"b.png": make_noise_image(2)})
    (directory / "allowed/link").symlink_to(outside)
    for location in (
        outside,
        directory / "allowed/../allowed-not",
        directory / "allowed/link",
        "s3://photos/newer",
    ):
        response = token_server.http.post(f"{route}/sources", json={"location": str(location)})
        assert "KINSPACE_ALLOWED_SOURCES" in assert_error_response(response, 403, "ForbiddenError")
    assert token_server.http.post(f"{route}/sources", json={"location": str(inside)}).status_code == 201
    images = wait_until(lambda: token_server.http.get(f"{route}/images").json()["images"])
    assert [image["image"] for image in images] == ["a.png"]


def test_health_and_metrics_respond_while_postgres_is_down(cluster, servers):
    with cluster.open_http_client() as http:
        assert scrape_metrics(http)["kinspace_database_up",] == 1
        servers.kill("postgres")
        try:
            assert "cannot use the database" in assert_error_response(
                http.get("/healthz"), 503, "UnavailableError"
            )
            metrics = scrape_metrics(http)
        finally:
            servers.start("postgres")
        wait_until(lambda: http.get("/healthz").is_success)
    assert metrics["kinspace_database_up",] == 0
    assert metrics["kinspace_requests_total", "GET", "/healthz", "503"] >= 1
    assert httpx.URL(cluster.secrets["KINSPACE_DATABASE_URL"]).password not in cluster.read_log("api")


def test_every_route_is_documented(local_server):
    page = (Path(__file__).parents[2] / "docs/http.md").read_text("utf-8")
    routes = [
        f"`{method.upper()} {path.removeprefix('/v1/collections/{collection}')}`"
        for path, methods in local_server.http.get("/openapi.json").json()["paths"].items()
        for method in methods
    ]
    assert "`POST /search`" in routes
    assert [route for route in routes if route not in page] == []


def test_in_process_client_imports_no_server_modules():
    server_modules = "{'uvicorn', 'prometheus_client', 'kinspace.api.auth'}"
    code = f"import sys, kinspace.client.in_process; print(sorted({server_modules} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
