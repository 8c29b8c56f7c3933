import numpy as np
import pytest
from PIL import Image
from support.sites import extract_matrix, write_csv

from kinspace.core.errors import InputError, NotFoundError

VISUAL_WORDS_RECIPE = """
folds = 2
validation = { folds = 2 }
features = [{ kind = "dense-colour", places = 64 }]
encoders = [{ kind = "words", name = "colours", block = "dense-colour", words = 4 }]
"""


@pytest.fixture(scope="module")
def composite_files(pebbles, tmp_path_factory):
    """The paths of a composite with the darkest pebble on the left and the lightest on the right, and of the two."""
    lightness = extract_matrix(pebbles.truth, [file.name for file in pebbles.files], ["lightness"])
    files = [pebbles.files[lightness.argmin()], pebbles.files[lightness.argmax()]]
    composite = tmp_path_factory.mktemp("pair") / "both.png"
    Image.fromarray(np.hstack([Image.open(file).convert("RGB").resize((300, 300)) for file in files])).save(
        composite
    )
    return composite, *files


def get_box_side(explanation):
    """Return "left" or "right" if the box of `explanation` lies almost entirely in that half, else None."""
    return "right" if explanation.box.left >= 220 else "left" if explanation.box.right <= 380 else None


def test_heat_map_locates_lighter_or_similar_half(trained, composite_files):
    composite, dark, light = composite_files
    lighter = trained.client.explain(composite, dimension="lightness")
    assert (lighter.width, lighter.height) == (600, 300)
    assert get_box_side(lighter) == "right"
    assert lighter.value == pytest.approx(
        trained.client.place(composite).placements[0].coordinates["lightness"]
    )
    assert all(name.endswith(".class") for name in lighter.held)
    assert get_box_side(trained.client.explain(composite, like=dark)) == "left"
    assert get_box_side(trained.client.explain(composite, like=light.name)) == "right"


def test_region_placement_reflects_selected_part(trained, composite_files, tmp_path):
    composite, search = composite_files[0], trained.client.search_region
    left, right, whole = (search(composite, (x, 0, end, 300)) for x, end in [(0, 300), (300, 600), (0, 600)])
    assert left.query.coordinates["lightness"] < whole.query.coordinates["lightness"]
    assert whole.query.coordinates["lightness"] < right.query.coordinates["lightness"]
    assert whole.query.coordinates == pytest.approx(
        trained.client.search(composite).query.coordinates, rel=0.01, abs=0.01
    )
    Image.fromarray(np.tile(np.arange(200) < 100, (100, 1))).save(tmp_path / "mask.png")
    masked = search(composite, tmp_path / "mask.png")
    assert masked.query.coordinates == pytest.approx(left.query.coordinates, rel=0.01, abs=0.01)


def test_explain_and_region_search_commands(deployment, trained, pebbles, tmp_path):
    file = pebbles.files[80]
    explanation = deployment.run_cli_json(
        "explain", file.name, "--out", tmp_path / "map.png", "-c", "trained"
    )
    assert np.array(explanation["cells"]) == pytest.approx(np.array(trained.client.explain(file).cells))
    assert (np.asarray(Image.open(tmp_path / "map.png")) == (255, 255, 0)).all(axis=2).any()
    box = ",".join(map(str, explanation["box"].values()))
    hits = deployment.run_cli_json("search", file.name, "--region", box, "-k", 3, "-c", "trained")[
        "neighbours"
    ]
    assert len({hit["image"] for hit in hits} - {file.name}) == 3


def test_invalid_arguments_are_rejected(trained, pebbles, tmp_path):
    client, file = trained.client, pebbles.files[0]
    (tmp_path / "broken.png").write_text("text")
    for call, cause in [
        (lambda: client.explain(file, dimension="weight"), "They are: lightness, "),
        (lambda: client.explain(file, dimension="grain", like=file), "one thing"),
        (lambda: client.explain(file, out=tmp_path / "map.jpg"), "must end in .png"),
        (lambda: client.explain(file, like=tmp_path / "broken.png"), "broken.png: the file is not an image"),
        (lambda: client.search_region(file, (0, 0, 2, 2)), "only plain background"),
        (lambda: client.search_region(file, "absent.png"), "absent.png: cannot be read"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()
    with pytest.raises(NotFoundError, match="no image is named"):
        client.explain("absent.png")


def test_heat_map_locates_tagged_half(client, pebbles, composite_files, tmp_path):
    files = pebbles.few_files
    lightness = extract_matrix(pebbles.truth, [file.name for file in files], ["lightness"]).ravel()
    tags = np.where(lightness > np.median(lightness), "light", "dark")
    rows = [["image", "tag"], *zip((file.name for file in files), tags, strict=True)]
    (tmp_path / "words.toml").write_text(VISUAL_WORDS_RECIPE)
    client.add(files)
    client.tag(write_csv(tmp_path / "labels.csv", rows), tmp_path / "words.toml")
    assert get_box_side(client.explain(composite_files[0], tag="light")) == "right"
    assert get_box_side(client.explain(composite_files[0], tag="dark")) == "left"
    with pytest.raises(InputError, match="The tags are: dark, light"):
        client.explain(composite_files[0], tag="heavy")
