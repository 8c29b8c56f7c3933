import json

import numpy as np
import pytest
from support.sites import extract_matrix, make_noise_image, read_csv, write_csv, write_files


def test_run_places_new_images_near_their_true_positions(trained, pebbles):
    names = [file.name for file in pebbles.files]
    assert list(trained.rows) == names
    assert list(trained.rows[names[0]]) == ["image", *pebbles.dimensions, "origin", "radius", "novelty"]
    assert [row["origin"] for row in trained.rows.values()] == ["anchor"] * 70 + ["placed"] * 30
    positions, true_positions = (
        extract_matrix(rows, names, pebbles.dimensions) for rows in (trained.rows, pebbles.truth)
    )
    np.testing.assert_array_equal(positions[:70], true_positions[:70])
    assert {trained.rows[name]["radius"] for name in names[:70]} == {"0.0"}
    assert (
        np.mean(1 - np.square(positions - true_positions)[70:].mean(axis=0) / true_positions[70:].var(axis=0))
        > 0.8
    )


def test_run_writes_report(trained):
    report = json.loads((trained.out / "report.json").read_text("utf-8"))
    methods = {method["name"]: method for method in report["methods"]}
    assert {"mean", "rvm", "rnm", "hsv", "dinov2.12.class", "mix", "selection", "stacking"} <= set(methods)
    assert (
        report["held_out"]["mee"]
        == methods["stacking"]["mee"]
        < methods["mean"]["mee"]
        < methods["rnm"]["mee"]
    )
    assert report["failed"] == []
    page = (trained.out / "report.html").read_text("utf-8")
    assert "can be trusted" in page and "data:image/jpeg" in page


def test_individual_commands_from_add_to_report(deployment, collection, pebbles, tmp_path):
    def run_command(*arguments):
        return deployment.run_cli(*arguments, "-c", collection).stdout

    assert "30 added" in run_command("add", *pebbles.files[:30], "--wait")
    assert "24 anchors" in run_command("import", "coords", pebbles.few)
    assert "Model 1 is active" in run_command("train", "--wait")
    assert json.loads(run_command("status", "--json"))["images"] == {
        "total": 30,
        "placed": 30,
        "waiting": 0,
        "failed": 0,
    }
    assert run_command("search", pebbles.files[27], "-k", "2").splitlines()[1].startswith("pebble_027.jpg")
    assert len(json.loads(run_command("search", "pebble_027.jpg", "--json"))["neighbours"]) == 5
    assert run_command("place", pebbles.files[50]).split()[:5] == ["image", *pebbles.dimensions]
    run_command("export", tmp_path / "all.npz")
    assert np.load(tmp_path / "all.npz")["coordinates"].shape == (30, 4)
    assert "stacking" in run_command("report", "--out", tmp_path)
    assert (tmp_path / "report.html").stat().st_size
    assert {"name": collection, "images": 30, "model": 1} in deployment.run_cli_json("collections")


def test_corrupt_image_does_not_fail_other_images(deployment, collection, pebbles, tmp_path):
    truncated = pebbles.files[0].read_bytes()[:1500]
    files = {file.name: file for file in pebbles.files[:26]} | {
        "pebble_000.jpg": truncated,
        "empty.png": b"",
        "notes.txt": b"x",
    }
    images = write_files(tmp_path / "images", files)
    arguments = ("run", images, "--coords", pebbles.few, "--out", tmp_path, "-c", collection)
    stderr = deployment.run_cli(*arguments, code=3).stderr
    assert "failed: pebble_000.jpg" in stderr and "failed: empty.png" in stderr
    report = json.loads((tmp_path / "report.json").read_text("utf-8"))
    assert ([failure["image"] for failure in report["failed"]], report["anchors"]) == (
        ["empty.png", "pebble_000.jpg"],
        23,
    )
    assert list(read_csv(tmp_path / "placements.csv")) == [file.name for file in pebbles.files[1:26]]

    write_files(images, {"pebble_000.jpg": pebbles.files[0], "empty.png": make_noise_image(0)})
    assert deployment.run_cli_json(*arguments)["placed"] == 27


def test_invalid_table_error_names_file_line_and_cause(deployment, collection, pebbles, tmp_path):
    table = write_csv(tmp_path / "coords.csv", [*pebbles.few_rows, ["pebble_30.jpg", 1, 2, 3, 4]])
    process = deployment.run_cli("run", pebbles.images, "--coords", table, "-c", collection, code=1)
    assert process.stderr.startswith(
        f'error: {table}, line 26: no image is named "pebble_30.jpg". The closest is'
    )


def test_run_warns_when_nothing_was_learned(deployment, collection, pebbles, tmp_path):
    header, *rows = [line.split(",") for line in pebbles.coords.read_text().splitlines()]
    names = np.random.default_rng(0).permutation([row[0] for row in rows])
    table = write_csv(
        tmp_path / "permuted.csv",
        [header, *([name, *row[1:]] for name, row in zip(names, rows, strict=True))],
    )
    process = deployment.run_cli(
        "run", pebbles.images, "--coords", table, "--out", tmp_path, "-c", collection, "--json"
    )
    assert "Nothing was learned" in process.stderr
    assert json.loads(process.stdout)["model"]["held_out"]["r2"] < 0.05


@pytest.mark.parametrize("arguments", [("run", "images"), ("search", "a.jpg", "-k", "0"), ("nonsense",)])
def test_usage_error_exits_with_code_2(embedded, arguments):
    assert "Usage" in embedded.run_cli(*arguments, code=2).stderr
