"""Runs every command of the two how-to guides in order."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from support.manuals import read_shell_steps, run_shell_commands
from support.sites import get_positions, wait_until, write_files

from kinspace.core.digests import compute_digest
from kinspace.core.errors import NotFoundError
from kinspace.storage.object_store import get_image_key


def read_table(path):
    return pd.read_csv(path, index_col=0)


def test_publish_a_model_guide(pebbles, tmp_path):
    train, check, undo, export, import_model = read_shell_steps("how-to/publish-a-model.md").values()
    truth, dimensions = read_table(pebbles.coords), pebbles.dimensions
    author_directory = write_files(
        tmp_path / "author", {f"stimuli/{file.name}": file for file in pebbles.files[:40]}
    )
    truth[:30].to_csv(author_directory / "coords.csv")
    truth[25:40].to_csv(author_directory / "later.csv")
    chosen_names = list(truth.index[[35, 2, 31]])
    (author_directory / "chosen.txt").write_text("\n".join(chosen_names))

    run_shell_commands(train, author_directory, {})
    report, placements = (
        json.loads((author_directory / "out/report.json").read_text()),
        read_table(author_directory / "out/placements.csv")[dimensions],
    )
    low, high = report["held_out"]["intervals"]["r2"]
    assert low < report["held_out"]["r2"] < high and "of 30 images" in report["methods_paragraph"]
    assert f"{np.linalg.norm(placements[30:] - truth[30:40], axis=1).mean():.4g}" in run_shell_commands(
        check, author_directory, {}
    )
    assert "30 anchors" in run_shell_commands(undo, author_directory, {}).splitlines()[-1]

    run_shell_commands(export, author_directory, {})
    assert read_table(author_directory / "held-out.csv").error.mean() == pytest.approx(
        report["held_out"]["mee"]
    )
    np.testing.assert_allclose(
        read_table(author_directory / "distances.csv"),
        cdist(placements.loc[chosen_names], placements.loc[chosen_names]),
        atol=1e-9,
    )

    files = {f"their-images/{file.name}": file for file in pebbles.files[35:40]}
    recipient_directory = write_files(
        tmp_path / "lab", files | {"stimuli.kinspace": author_directory / "stimuli.kinspace"}
    )
    run_shell_commands(import_model, recipient_directory, {})
    for file in (
        recipient_directory / "theirs.csv",
        recipient_directory / "all.csv",
        author_directory / "predicted.csv",
    ):
        np.testing.assert_allclose(read_table(file)[dimensions][-5:], placements[35:], atol=1e-9)


def test_serve_a_catalogue_guide(cluster, customer, pebbles, tmp_path):
    index, train, search, change, revoke = read_shell_steps("how-to/serve-a-catalogue.md").values()
    names, bucket = [f"{number:04}.jpg" for number in range(40)], customer.create_bucket("photos")
    # Bytes that no other test has uploaded.
    photos = {name: file.read_bytes() + b"shop" for name, file in zip(names, pebbles.files, strict=False)}
    for name, photo in photos.items():
        bucket.put(name, photo)
    truth = read_table(pebbles.coords)[:40].set_axis(pd.Index(names, name="image"))
    truth[:20].to_csv(tmp_path / "coords.csv")
    truth[20:30].to_csv(tmp_path / "more.csv")
    columns = {"product": np.arange(40) // 4, "colour": ["red", "blue"] * 20, "price": 2 * np.arange(40)}
    (products := pd.DataFrame(columns, truth.index)).to_csv(tmp_path / "products.csv")

    run_shell_commands(index, tmp_path, cluster.variables)
    with cluster.open_client("shop") as client:
        wait_until(lambda: client.status().images.total == 40)
        run_shell_commands(train + search, tmp_path, cluster.variables)
        result = json.loads((tmp_path / "similar.json").read_text())
        ranked = products.loc[[hit.image for hit in client.neighbours("0001.jpg", 39).neighbours]]
        expected = ranked[(ranked.colour == "red") & ranked.price.between(10, 60)].drop_duplicates("product")[
            :3
        ]
        assert {hit["image"]: hit["metadata"] for hit in result["neighbours"]} == expected.to_dict("index")

        run_shell_commands(
            change + revoke.replace(" 1 ", f" {client.tokens()[0].id} "), tmp_path, cluster.variables
        )
        assert (result["model"], client.neighbours("0001.jpg").model) == (1, 2)
        assert "data:image/jpeg" in (tmp_path / "comparison.html").read_text()
        assert [token.revoked for token in client.tokens()] == [True] and len(get_positions(client)) == 40
        client.unwatch(bucket.location)
    with cluster.open_context() as context:
        for photo in photos.values():
            with pytest.raises(NotFoundError):
                context.store.get(get_image_key(compute_digest(photo)))
