import pandas as pd
import pytest
from support.sites import get_positions, read_csv, write_csv, write_files

from kinspace.core.errors import ConflictError, InputError

RECIPE = """
folds = 3
[[features]]
kind = "colour"
[validation]
folds = 3
[tags]
blocks = "lab"
kernel = "linear"
C = [1, 10]
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "quick.toml").write_text(RECIPE)
    return tmp_path / "quick.toml"


def is_above_median(pebbles, dimension):
    values = pd.Series({name: float(row[dimension]) for name, row in pebbles.truth.items()})
    return values > values.median()


def test_collection_without_model_tags_existing_and_new_images(client, pebbles, recipe, tmp_path):
    is_light, names = is_above_median(pebbles, "lightness"), [file.name for file in pebbles.files]
    client.add(pebbles.files[:40])
    with pytest.raises(ConflictError, match="no tags yet"):
        client.tags()
    rows = [[name, "=light" if is_light[name] else "dark"] for name in names[:30]]
    labels = write_csv(tmp_path / "labels.csv", [["image", "tag"], *rows, [names[0], "rare"]])
    model = client.tag(labels, recipe).tagger
    assert (model.tagged, model.labelled) == (40, 30)
    assert [score.tag for score in model.held_out] == ["=light", "dark"]
    assert min(min(score.precision, score.recall) for score in model.held_out) > 0.7
    assert '"rare" (1 with,' in model.warnings[0]
    assert (client.status().model, client.models()) == (None, [])

    client.add(pebbles.files[40:50])
    assert sum(("=light" in client.image(name).tags.tags) == is_light[name] for name in names[30:50]) >= 16
    client.remove(names[1])
    other = next(file for file in pebbles.files[50:] if is_light[file.name] != is_light[names[0]])
    client.add(write_files(tmp_path / "new", {names[0]: other}), replace=True)
    client.export_tags(tmp_path / "tags.csv")
    client.export_tags(tmp_path / "tags.parquet")
    exported = read_csv(tmp_path / "tags.csv")
    assert list(exported) == [names[0], *names[2:50]]
    assert client.tags().tagged == 49
    assert [exported[name]["origin"] for name in (names[0], names[2])] == ["predicted", "labelled"]
    assert 0 < float(exported[names[0]]["p(dark)"]) < 1
    assert {row["tags"] for row in exported.values()} >= {"'=light", "dark"}
    assert pd.read_parquet(tmp_path / "tags.parquet")["p(dark)"].tolist() == [
        float(row["p(dark)"]) for row in exported.values()
    ]


def test_tags_filter_search_and_leave_model_unchanged(client, pebbles, recipe, deployment, collection):
    client.add(pebbles.files[:36])
    client.import_coords(pebbles.few)
    client.train(recipe)
    initial_positions, query = get_positions(client), pebbles.files[0]
    table = pd.DataFrame({tag: is_above_median(pebbles, tag) for tag in ("lightness", "warmth")})
    table = table.loc[[file.name for file in pebbles.files[:30]]]
    client.tag(table, recipe)
    tags = {image.image: set(image.tags.tags) for image in client.images()}
    ranked = [hit.image for hit in client.neighbours(query.name, 100).neighbours]
    for required_tags, k in (({"warmth"}, 5), ({"warmth", "lightness"}, 100)):
        names = [hit.image for hit in client.neighbours(query.name, k, tags=required_tags).neighbours]
        assert names == [name for name in ranked if required_tags <= tags[name]][:k] != []
    assert ["warmth" in tags[hit.image] for hit in client.search(query, 4, tags="WARMTH").neighbours] == [
        True
    ] * 4
    assert deployment.run_cli_json("tag", "-c", collection)["tagged"] == 36

    client.tag(table[["warmth"]].rename(columns={"warmth": "red"}), recipe)
    assert {(image.tags.model, *image.tags.probabilities) for image in client.images()} == {(2, "red")}
    with pytest.raises(InputError, match=r'no tag "warmth"\. The tags are: red'):
        client.neighbours(query.name, tags="warmth")
    with pytest.raises(InputError, match="no tag has enough examples"):
        client.tag(table[:6], recipe)
    assert get_positions(client) == initial_positions
    assert [(model_info.number, model_info.state) for model_info in client.models()] == [(1, "active")]
