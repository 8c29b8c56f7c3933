"""Answers and ratings, from the file to the placements."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat
from scipy.spatial.distance import cdist
from support.judges import compute_triplet_accuracy, generate_triplets
from support.sites import extract_matrix, get_positions, write_csv

from kinspace.core.errors import InputError

JUDGED_COUNT = 50


@pytest.fixture(scope="module")
def truth(pebbles):
    names = [file.name for file in pebbles.files]
    return np.array(names), extract_matrix(pebbles.truth, names, pebbles.dimensions)


def write_answers(path, truth, count):
    rows = truth[0][generate_triplets(truth[1][:JUDGED_COUNT], 1500)[:count]]
    return write_csv(path, [["anchor", "near", "far"], *rows])


def get_position_matrix(client, truth):
    positions = get_positions(client)
    return np.array([positions[name] for name in truth[0]])


def test_space_is_learned_from_answers(deployment, collection, client, pebbles, truth, tmp_path):
    table = write_answers(tmp_path / "answers.csv", truth, 1200)
    deployment.run_cli("run", pebbles.images, "--answers", table, "--out", tmp_path, "-c", collection)
    report = json.loads((tmp_path / "report.json").read_text("utf-8"))
    scores = {method["name"]: method["answer_accuracy"] for method in report["methods"]}
    assert report["learned"] and report["held_out"]["mee"] is None
    assert report["held_out"]["answer_accuracy"] == scores["joint"] > scores["cosine"] > scores["rnm"]
    assert [curve["values"][-1] for curve in report["curves"]] == [20, 1200]
    assert "Would more help?" in (tmp_path / "report.html").read_text("utf-8")

    test_triplets = generate_triplets(truth[1], 6000, seed=1)
    new_anchor_triplets = test_triplets[
        (test_triplets[:, 0] >= JUDGED_COUNT) & (test_triplets[:, 1:] < JUDGED_COUNT).all(axis=1)
    ]
    assert compute_triplet_accuracy(get_position_matrix(client, truth), new_anchor_triplets) == pytest.approx(
        scores["joint"], abs=0.06
    )
    assert client.image("pebble_000.jpg").placement.origin == "anchor"


def test_two_step_space_stays_aligned_after_retraining(shared_embedded, collection, pebbles, truth, tmp_path):
    with shared_embedded.open_client(collection) as client:
        client.add(pebbles.images)
        client.import_answers(write_answers(tmp_path / "answers.csv", truth, 1000))
        assert client.train("two-step", dimensions=4).model.held_out.answer_accuracy > 0.75
        assert {"hsv", "mix", "stacking"} < {method.name for method in client.report().methods}
        first_positions = get_position_matrix(client, truth)
        client.import_answers(write_answers(tmp_path / "answers.csv", truth, 1500))
        client.train("two-step", dimensions=5)
        retrained_positions = get_position_matrix(client, truth)
    assert np.linalg.norm(retrained_positions[:, :4] - first_positions) < 0.4 * np.linalg.norm(
        first_positions
    )


def test_import_adds_only_new_answers(client, pebbles, truth, tmp_path):
    client.add(pebbles.files[:JUDGED_COUNT])
    added_counts = [
        client.import_answers(write_answers(tmp_path / "a.csv", truth, n)).added for n in (100, 100, 160)
    ]
    assert added_counts == [100, 0, 60]
    assert client.import_answers(write_answers(tmp_path / "part.csv", truth, 120)).added == 0
    invalid_table = write_csv(
        tmp_path / "b.csv", [["anchor", "near", "far"], truth[0][:3], truth[0][[4, 5, 5]]]
    )
    with pytest.raises(InputError, match=r"b\.csv, line 3"):
        client.import_answers([write_answers(tmp_path / "a.csv", truth, 200), invalid_table])
    assert client.import_answers(tmp_path / "a.csv").added == 40
    with pytest.raises(InputError, match=r"another kind.*--replace"):
        client.import_coords(pebbles.few)
    with pytest.raises(InputError, match="order does not apply to coords"):
        client.import_coords(pebbles.few, order="odd-last")


def test_raw_export_is_mapped_and_failing_respondent_is_excluded(
    shared_embedded, collection, pebbles, truth, tmp_path
):
    urls = np.char.add("https://example.org/stimuli/", truth[0])
    rows = [["good", "Approved", *urls[[a, c, b, b]]] for a, b, c in generate_triplets(truth[1][:12], 40)]
    rows += [["good", "Approved", *urls[[0, 0, 1, 0]]], ["lazy", "Approved", *urls[[0, 0, 1, 1]]]]
    rows += [["lazy", "Approved", *urls[[20, 21, 22, 21]]], ["other", "Rejected", *urls[[30, 31, 32, 31]]]]
    table = write_csv(tmp_path / "batch.csv", [["WorkerId", "Status", "In.p", "In.a", "In.b", "Ans"], *rows])
    with shared_embedded.open_client(collection) as client:
        client.add(pebbles.files[:JUDGED_COUNT])
        roles = ["respondent=WorkerId", "anchor=In.p", "shown=In.a,In.b", "chosen=Ans"]
        mapping = [argument for role in roles for argument in ("--column", role)]
        process = shared_embedded.run_cli(
            "import", "answers", table, *mapping, "--where", "Status=Approved", "-c", collection
        )
        assert "lazy is left out of training. Passed 0 of 1" in process.stderr
        assert client.status().anchors == 15
        assert client.train("two-step", dimensions=2).model.anchors == 12


def test_ratings_give_distances_in_rating_units(shared_embedded, collection, pebbles, truth, tmp_path):
    names, true_positions = truth[0][:JUDGED_COUNT], truth[1]
    table = pd.DataFrame(cdist(true_positions[:JUDGED_COUNT], true_positions[:JUDGED_COUNT]), names, names)
    table = table.where(
        np.triu(np.random.default_rng(0).random(table.shape) < 0.8, 1) | np.eye(JUDGED_COUNT, dtype=bool)
    )
    with shared_embedded.open_client(collection) as client:
        with pytest.raises(InputError, match="look like distances"):
            client.run(pebbles.images, similarities=table, out=tmp_path)
        model = client.run(pebbles.images, distances=table, out=tmp_path).model
        positions = get_position_matrix(client, truth)
    assert (len(model.dimensions), model.learned) == (4, True)
    predicted, expected = (
        cdist(points[JUDGED_COUNT:], points[:JUDGED_COUNT]).ravel() for points in (positions, true_positions)
    )
    assert np.corrcoef(predicted, expected)[0, 1] == pytest.approx(
        model.held_out.rating_correlation, abs=0.06
    )
    assert predicted.mean() == pytest.approx(expected.mean(), rel=0.1)


def test_dot_product_space_is_searched_by_dot_product(client, pebbles, truth):
    client.add(pebbles.files[:40])
    client.import_coords(pebbles.few, measure="dot")
    client.train()
    positions = {name: np.array(position) for name, position in list(get_positions(client).items())[24:]}
    hits = [hit for hit in client.neighbours("pebble_030.jpg", 100).neighbours if hit.image in positions]
    expected = sorted(-positions[hit.image] @ positions["pebble_030.jpg"] for hit in hits)
    np.testing.assert_allclose([hit.distance for hit in hits], expected, atol=1e-3)


def test_unlabelled_arrays_are_imported_with_names_file(
    shared_embedded, collection, pebbles, truth, tmp_path
):
    (names_file := tmp_path / "names.txt").write_text("\n".join(truth[0][:12]))
    savemat(tmp_path / "points.mat", {"Y": truth[1][:12]})
    np.save(tmp_path / "groups.npy", np.arange(12) // 3)
    with shared_embedded.open_client(collection) as client:
        client.add(pebbles.files[:12])
        client.import_coords(tmp_path / "points.mat", names=names_file)
        assert client.import_groups(tmp_path / "groups.npy", names=names_file).groups == 4
        assert client.status().anchors == 12
