"""Every result of a model that learned nothing has a warning."""

import httpx
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

WARNING = "Nothing was learned"
RECIPE = 'folds = 2\n[[features]]\nkind = "colour"\n'


def build_random_coordinates(files):
    index = pd.Index([file.name for file in files], name="image")
    return pd.DataFrame(np.random.default_rng(0).normal(size=(len(files), 2)), index, ["x", "y"])


@pytest.fixture(scope="module")
def unlearned_client(served, pebbles):
    with served.open_client("unlearned") as client:
        client.add(pebbles.files[:30])
        client.import_coords(build_random_coordinates(pebbles.few_files))
        assert not client.train(RECIPE).model.learned
        yield client


def list_warnings(client, pebbles, directory):
    file, name = pebbles.files[0], pebbles.files[0].name
    client.export_model(directory / "model.kinspace")
    results = [
        client.neighbours(name),
        *client.neighbours_of([name]).results,
        client.search(file),
        client.search_region(name, "0,0,192,192"),
        *client.place(file).placements,
        *client.place(file, model=directory / "model.kinspace").placements,
        client.image(name).placement,
        next(iter(client.images())).placement,
        client.explain(name),
        *(client.export(directory / "out.csv", what) for what in ("placements", "held-out", "distances")),
    ]
    return [result.warning for result in results]


def test_python_results_have_warning(unlearned_client, pebbles, tmp_path):
    warnings = list_warnings(unlearned_client, pebbles, tmp_path)
    assert [(warning or "").startswith(WARNING) for warning in warnings] == [True] * 12
    evaluation = unlearned_client.evaluate(build_random_coordinates(pebbles.files[24:30]))
    assert evaluation.warnings[0].startswith(WARNING)


def test_results_of_learned_model_have_no_warning(shared_embedded, collection, pebbles, tmp_path):
    with shared_embedded.open_client(collection) as client:
        client.add(pebbles.files[:70])
        client.import_coords(pebbles.coords)
        assert client.train(RECIPE).model.learned
        assert list_warnings(client, pebbles, tmp_path) == [None] * 12


def test_commands_print_warning_once(unlearned_client, served, pebbles):
    first, second = pebbles.files[:2]
    for arguments in (
        ("search", first.name),
        ("search", first.name, second.name),
        ("place", first, second),
        ("explain", first.name),
        ("export", "out.csv"),
        ("models", "export", "model.kinspace"),
    ):
        result = served.run_cli(*arguments, "-c", "unlearned")
        assert (result.stdout + result.stderr).count(WARNING) == 1, arguments


def test_http_export_and_map_page_have_warning(unlearned_client, served, browser):
    url, headers = f"{served.url}/v1/collections/unlearned", {"Authorization": f"Bearer {served.token}"}
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as http:
        for response in (http.get("export"), http.post("export", json={})):
            assert response.headers["Kinspace-Warning"].startswith(WARNING)
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{served.url}/#/unlearned/map")
        page.get_by_label("Token").fill(served.token)
        page.get_by_role("button", name="Sign in", exact=True).click()
        expect(page.get_by_text(WARNING)).to_be_visible(timeout=60_000)
