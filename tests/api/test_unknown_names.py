import re
from contextlib import closing

import pytest
from fastapi.testclient import TestClient

from kinspace.api.server import create_server_app
from kinspace.core.settings import Settings
from kinspace.scheduler.runtime import create_runtime
from kinspace.service.context import open_context

FILE = {"files": {"file": ("a.png", b"x")}}
TABLE = {"files": {"files": ("a.csv", b"x")}}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with closing(open_context(Settings(home=tmp_path_factory.mktemp("home")), create_runtime)) as context:
        yield TestClient(create_server_app(context), base_url="http://localhost")


@pytest.mark.parametrize(
    ("method", "path", "options", "unknown_name", "closest_name"),
    [
        ("GET", "neighbours/a.png?wehre=price<5", {}, "wehre", "where"),
        ("GET", "neighbours/a.png?filter=price<5", {}, "filter", "where"),
        ("GET", "report?modle=1", {}, "modle", "model"),
        ("POST", "search", FILE | {"data": {"tags": "red"}}, "tags", "tag"),
        ("POST", "search", {"files": {"fiel": ("a.png", b"x")}}, "fiel", "file"),
        ("POST", "explain", {"data": {"nmae": "a.png"}}, "nmae", "name"),
        ("POST", "neighbours", {"json": {"name": ["a.png"]}}, "name", "names"),
        ("POST", "trainings", {"json": {"Recipe": "fast"}}, "Recipe", "recipe"),
        ("POST", "checks/images", {"json": [{"digets": "0"}]}, "0.digets", "digest"),
        (
            "POST",
            "report",
            {"json": {"failed": [{"image": "a", "cause": "b", "imgae": "c"}]}},
            "failed.0.imgae",
            "image",
        ),
        (
            "POST",
            "imports/answers",
            TABLE | {"data": {"options": '{"odrer": null}'}},
            "options.odrer",
            "order",
        ),
    ],
)
def test_unknown_name_is_rejected_with_closest_name(api, method, path, options, unknown_name, closest_name):
    response = api.request(method, f"/v1/collections/default/{path}", **options)
    assert response.status_code == 422
    assert f'"{unknown_name}". The closest valid name is "{closest_name}".' in response.json()["detail"]


def test_every_route_rejects_unknown_names(api):
    operations = [(method, path) for path, item in api.app.openapi()["paths"].items() for method in item]
    assert len(operations) > 60
    for method, path in operations:
        url = re.sub(r"\{\w+\}", "1", path)
        for location in ("params", "json", "data"):
            response = api.request(method, url, **{location: {"bogus": "1"}})
            assert response.status_code == 422, (method, path, location)
        assert '"bogus"' in api.request(method, url, params={"bogus": "1"}).json()["detail"]


def test_name_in_wrong_location_is_rejected(api):
    assert "Send it in the body" in api.post("/v1/collections/default/search?k=3", **FILE).json()["detail"]
    assert api.get("/v1/collections/default/status?collection=other").status_code == 422
    response = api.post("/v1/collections/default/imports/groups", data={"options": '{"order": 1}'}, **TABLE)
    assert 'unknown form field "options"' in response.json()["detail"]


def test_web_pages_accept_appended_parameters(api):
    assert api.get("/ask?study=a&PROLIFIC_PID=b&STUDY_ID=c&SESSION_ID=d&workerId=e").status_code == 200
    assert api.get("/?utm_source=mail").status_code == 200
