import pandas as pd
import pytest
from fastapi.testclient import TestClient

from kinspace.api.app import create_app
from kinspace.core import limits
from kinspace.core.errors import InputError, LimitError
from kinspace.core.settings import Settings
from kinspace.db.judgments import list_current_imports
from kinspace.db.models import get_collection
from kinspace.scheduler.runtime import create_runtime
from kinspace.service.context import open_context
from kinspace.service.snapshots import build_snapshot

COLOUR_RECIPE = 'name = "mine"\nfolds = 2\n[[features]]\nkind = "colour"\n'


def test_recipe_file_trains_with_planned_step_count(shared_embedded, collection, pebbles, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text(COLOUR_RECIPE)
    steps = []
    with shared_embedded.open_client(collection, progress=lambda *step: steps.append(step)) as client:
        client.add(pebbles.few_files)
        client.import_coords(pebbles.few)
        training = client.train(recipe)
        assert training.model.recipe == "mine"
        assert client.retrain(recipe).recipe == client.status().retrain == "mine"
        assert {"default", "imported"} <= {
            recipe_info.name for recipe_info in client.recipes() if recipe_info.description
        }
    assert {total for stage, _, total in steps if stage == "Training"} == {training.planned}


@pytest.mark.parametrize(
    ("text", "error", "cause"),
    [
        (COLOUR_RECIPE + "bogus = 1\n", InputError, r"recipe\.toml, line 5"),
        (COLOUR_RECIPE + '[[learners]]\nkind = "ridge"\nblocks = ["bogus"]\n', InputError, "bogus"),
        (COLOUR_RECIPE + "#" * limits.MAX_RECIPE_BYTES, LimitError, "64 KiB"),
    ],
    ids=["key", "block", "size"],
)
def test_invalid_recipe_changes_nothing(shared_embedded, collection, pebbles, tmp_path, text, error, cause):
    (recipe := tmp_path / "recipe.toml").write_text(text)
    with shared_embedded.open_client(collection) as client:
        with pytest.raises(error, match=cause):
            client.run(pebbles.few_files, coords=pebbles.few, recipe=recipe, out=tmp_path / "out")
        assert collection not in [info.name for info in client.collections()]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("has_weights_directory", [True, False])
def test_recipe_cannot_reference_file_outside_weights_directory(tmp_path, has_weights_directory):
    context = open_context(
        Settings(home=tmp_path, weights=tmp_path / "weights" if has_weights_directory else None),
        create_runtime,
    )
    http = TestClient(create_app(context), base_url="http://localhost/v1/collections/default")

    def get_status_codes(file):
        body = {"recipe": f"[[features]]\nkind = 'onnx'\nname = 'net'\nfile = '{file}'\n"}
        responses = [http.post(route, json=body) for route in ("trainings", "checks/recipe")]
        responses += [
            http.put("retraining", json=body),
            http.post("images", data=body, files={"files": b"x"}),
        ]
        return {response.status_code for response in responses}

    for file in (tmp_path / "net.onnx", "../net.onnx", r"a\..\..\net.onnx"):
        assert get_status_codes(file) == {403}
    assert (403 in get_status_codes("net.onnx")) != has_weights_directory
    context.close()


def test_groups_reach_snapshot_and_keep_judgments(deployment, collection, client, pebbles):
    def read_snapshot_groups():
        with deployment.open_context() as context, context.database.begin_read() as session:
            snapshot = build_snapshot(
                session, list_current_imports(session, get_collection(session, collection).id), False
            )
        assert len(snapshot.names) == 24
        return {name: label for name, label in zip(snapshot.names, snapshot.groups, strict=True) if label}

    def build_groups(labels):
        return pd.Series(labels, name="group").rename_axis("image")

    first, second, third = (file.name for file in pebbles.few_files[:3])
    client.add(pebbles.few_files)
    client.import_coords(pebbles.few)
    assert client.import_groups(build_groups({first: "a", second: "a", third: "b"})).groups == 2
    client.import_groups(build_groups({second: "b", third: ""}))
    assert read_snapshot_groups() == {first: "a", second: "b"}
    client.import_groups(build_groups({third: "c"}), replace=True)
    assert read_snapshot_groups() == {third: "c"}
