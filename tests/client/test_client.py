import io
import unicodedata

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.sites import extract_matrix, make_noise_image, read_csv, write_csv, write_files

from kinspace.core.errors import ConflictError, ImageError, InputError, NotFoundError, TrainingError


@pytest.mark.parametrize(
    ("modify_rows", "message"),
    [
        (lambda rows: [*rows, ["nobody.jpg", 1, 2, 3, 4]], "line 26: no image is named"),
        (lambda rows: [*rows, rows[3]], r"line 26: .*line 4"),
        (lambda rows: [*rows[:12], [rows[12][0], 1, "high", 3, 4]], r"line 13: .*high"),
        (lambda rows: rows[:6], r"line 6: too few anchors \(5\)"),
        (lambda rows: [rows[0], *([row[0], 1, 1, 1, 1] for row in rows[1:])], "line 25: .*same coordinates"),
    ],
)
def test_invalid_table_changes_nothing(client, collection, pebbles, tmp_path, modify_rows, message):
    table = write_csv(tmp_path / "coords.csv", modify_rows(pebbles.few_rows))
    with pytest.raises(InputError, match=rf"coords\.csv, {message}"):
        client.run(pebbles.images, coords=table, out=tmp_path / "out")
    assert collection not in [info.name for info in client.collections()]
    assert not (tmp_path / "out").exists()


def test_imports_are_atomic_and_later_rows_take_precedence(modelled, pebbles, tmp_path):
    updated_table = write_csv(
        tmp_path / "moved.csv",
        [["image", "Grain", "lightness", "warmth", "spikiness"], ["pebble_001", 3, 1, 2, 4]],
    )
    incompatible_table = write_csv(tmp_path / "other.csv", [["image", "x"], ["pebble_002.jpg", 0]])
    original_coordinates = modelled.image("pebble_001.jpg").placement.coordinates
    with pytest.raises(InputError, match=r"other\.csv: its dimensions.*--replace"):
        modelled.import_coords([updated_table, incompatible_table])
    modelled.train()
    assert modelled.image("pebble_001.jpg").placement.coordinates == original_coordinates
    assert modelled.import_coords(updated_table).anchors == 24
    assert modelled.train().model.number == 3
    assert list(modelled.image("pebble_001.jpg").placement.coordinates.values()) == [1, 2, 3, 4]
    assert modelled.import_coords(incompatible_table, replace=True).anchors == 1
    with pytest.raises(InputError, match="too few anchors"):
        modelled.train()


def test_run_uses_only_its_own_table_and_images(modelled, pebbles, tmp_path):
    table = pd.read_csv(pebbles.coords, index_col="image")[40:60]
    result = modelled.run(pebbles.files[40:65], coords=table, out=tmp_path)
    assert result.model.anchors == 20
    assert list(read_csv(tmp_path / "placements.csv")) == [file.name for file in pebbles.files[40:65]]
    assert modelled.status().anchors == 44


def test_run_handles_constant_tiny_and_huge_dimensions(client, pebbles, tmp_path):
    table = pd.read_csv(pebbles.coords, index_col="image")
    table = pd.DataFrame({"tiny": table.lightness * 1e-9, "huge": table.warmth * 1e40, "flat": 0.3})
    result = client.run(pebbles.images, coords=table, out=tmp_path)
    names = [file.name for file in pebbles.files[70:]]
    positions = extract_matrix(read_csv(tmp_path / "placements.csv"), names, table.columns)
    errors = positions[:, :2] / [1e-9, 1e40] - extract_matrix(pebbles.truth, names, ["lightness", "warmth"])
    assert np.abs(errors).mean(axis=0).max() < 0.7
    assert (positions[:, 2] == 0.3).all() and result.model.learned
    assert 0 < client.neighbours(names[0]).neighbours[0].distance < 1e41


def test_training_fails_when_all_anchors_are_one_image(client, tmp_path):
    images = write_files(tmp_path / "images", {f"{number}.png": make_noise_image(1) for number in range(12)})
    table = write_csv(
        tmp_path / "coords.csv", [["image", "x"], *([f"{number}.png", number] for number in range(12))]
    )
    with pytest.raises(TrainingError, match="copies of 1"):
        client.run(images, coords=table, out=tmp_path)


def test_name_conflict_rejects_whole_add(modelled, pebbles, tmp_path):
    images = write_files(tmp_path, {"new.jpg": pebbles.files[80], "pebble_003.jpg": pebbles.files[81]})
    with pytest.raises(ConflictError, match=r"pebble_003\.jpg: .*--prefix.*--replace"):
        modelled.add(images)
    assert modelled.status().images.total == 24
    assert modelled.add(images, prefix="more").added == 2
    assert modelled.add(images, replace=True).replaced == 1
    replaced, duplicate = (
        modelled.image(name).placement for name in ("pebble_003.jpg", "more/pebble_003.jpg")
    )
    assert replaced.origin == "placed"
    assert replaced.coordinates == pytest.approx(duplicate.coordinates)
    assert modelled.status().images.model_dump() == {"total": 27, "placed": 27, "waiting": 0, "failed": 0}


def test_special_characters_in_names_round_trip(modelled, tmp_path):
    names = ["a b/50% + #1?.png", unicodedata.normalize("NFD", "é.png"), 'say "石".png', "a%2Fb.png"]
    modelled.add(write_files(tmp_path, {name: make_noise_image(seed) for seed, name in enumerate(names)}))
    for name in names:
        assert (
            modelled.image(name).image
            == modelled.neighbours(name).query.image
            == unicodedata.normalize("NFC", name)
        )


def test_search_matches_brute_force_ranking(modelled, pebbles):
    modelled.add(pebbles.files[70:])
    positions = {
        image.image: np.array(list(image.placement.coordinates.values()))
        for image in modelled.images("placed")
    }
    placed_names = [file.name for file in pebbles.files[71:]]
    expected = sorted(
        (np.linalg.norm(positions[name] - positions["pebble_070.jpg"]), name) for name in placed_names
    )
    neighbours = modelled.neighbours("pebble_070.jpg", k=1000).neighbours
    assert len(neighbours) == 53
    hits = [hit for hit in neighbours if hit.image in placed_names]
    assert [hit.image for hit in hits] == [name for _, name in expected]
    np.testing.assert_allclose(
        [hit.distance for hit in hits], [distance for distance, _ in expected], rtol=1e-4
    )


def test_search_with_copy_of_anchor_returns_anchor(trained, pebbles, tmp_path):
    for file in pebbles.files[:8]:
        Image.open(file).save(tmp_path / "copy.jpg", quality=90)
        assert trained.client.search(tmp_path / "copy.jpg").neighbours[0].image == file.name


def test_search_flags_image_unlike_every_anchor(trained, tmp_path):
    result = trained.client.search(write_files(tmp_path, {"a.png": make_noise_image(5)}) / "a.png")
    assert (result.query.radius, result.query.novelty) == (None, 1)
    assert "unlike every anchor" in result.warning


def test_place_stores_nothing_and_lists_failures(trained, pebbles, tmp_path):
    result = trained.client.place(write_files(tmp_path, {"good.jpg": pebbles.files[90], "bad.jpg": b"no"}))
    assert [failure.image for failure in result.failed] == ["bad.jpg"]
    expected = extract_matrix(trained.rows, ["pebble_090.jpg"], pebbles.dimensions)[0]
    np.testing.assert_allclose(list(result.placements[0].coordinates.values()), expected, atol=1e-6)
    assert trained.client.status().images.total == 100
    with pytest.raises(ImageError, match=r"bad\.jpg"):
        trained.client.search(tmp_path / "bad.jpg")


def test_csv_and_parquet_exports_match(trained, tmp_path):
    for name in ("all.csv", "all.parquet"):
        trained.client.export(tmp_path / name)
    assert (tmp_path / "all.csv").read_bytes() == (trained.out / "placements.csv").read_bytes()
    from_csv = pd.read_csv(io.BytesIO((tmp_path / "all.csv").read_bytes()))
    pd.testing.assert_frame_equal(from_csv, pd.read_parquet(tmp_path / "all.parquet"), check_exact=True)


def test_errors_name_missing_collection_model_judgments_recipe_and_image(client, trained, pebbles):
    with pytest.raises(NotFoundError, match="no collection"):
        client.status()
    client.add(pebbles.files[0])
    with pytest.raises(ConflictError, match="no model yet"):
        client.search(pebbles.files[0])
    with pytest.raises(InputError, match="no judgments"):
        client.train()
    with pytest.raises(InputError, match=r"The recipes are: .*default"):
        trained.client.train("fastest")
    with pytest.raises(NotFoundError, match=r'closest is "pebble_007\.jpg"'):
        trained.client.neighbours("pebble_007")
