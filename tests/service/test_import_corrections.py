"""Files that may be either a correction of an earlier import or an independent batch."""

import itertools
import random

import httpx
import numpy as np
import pytest
from support.sites import write_csv, write_noise_images

from kinspace.core.errors import InputError
from kinspace.db.judgments import list_current_imports
from kinspace.db.models import get_collection
from kinspace.service.snapshots import build_snapshot

NAMES = [f"{seed}.png" for seed in range(14)]
QUESTIONS = random.Random(0).sample([row for row in itertools.permutations(NAMES, 3) if row[1] < row[2]], 400)
HEADER = ("anchor", "near", "far")
RECIPE = 'folds = 2\nfeatures = [{kind = "colour"}]\nembedding = {methods = "ste", penalties = 1, dimensions = 2}\n'


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_noise_images(tmp_path_factory.mktemp("superseding"), range(len(NAMES)))


@pytest.fixture
def client(client, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client.add(images)
    return client


@pytest.fixture
def read_snapshot(deployment, collection):
    def read():
        with deployment.open_context() as context, context.database.begin_read() as session:
            return build_snapshot(
                session,
                list_current_imports(session, get_collection(session, collection).id),
                count_in_full=False,
            )

    return read


def generate_batch(seed, questions=QUESTIONS[:200], reversed_fraction=0.15):
    generator = random.Random(seed)
    return [
        HEADER,
        *((a, c, b) if generator.random() < reversed_fraction else (a, b, c) for a, b, c in questions),
    ]


def test_batches_with_same_file_name_require_append(client, read_snapshot):
    (first_id,) = client.import_answers(write_csv("answers.csv", generate_batch(0))).imports
    for seed in range(1, 5):
        with pytest.raises(InputError, match=rf"import {first_id} \(answers.csv\).*--append.*--supersede"):
            client.import_answers(write_csv("answers.csv", generate_batch(seed)))
        assert client.import_answers("answers.csv", append=True).added == 200
    assert read_snapshot().judgments.weights.sum() == 1000

    assert client.import_answers(write_csv("answers.csv", generate_batch(2))).added == 0
    assert client.import_answers(write_csv("answers.csv", generate_batch(2, QUESTIONS[:250]))).added == 50
    with pytest.raises(InputError, match="--supersede could mean any of"):
        client.import_answers(write_csv("answers.csv", generate_batch(9)), supersede=True)
    corrected = client.import_answers(write_csv("answers.csv", generate_batch(0)[:-1]), supersede=True)
    assert corrected.superseded == [first_id]
    assert read_snapshot().judgments.weights.sum() == 1049


@pytest.mark.parametrize("name", ["answers.csv", "./data/../answers.csv", "fixed.csv"])
def test_swapped_file_is_superseded_and_restored_on_undo(client, read_snapshot, tmp_path, name):
    (tmp_path / "data").mkdir()
    (wrong_id,) = client.import_answers(
        write_csv("answers.csv", generate_batch(0, reversed_fraction=1))
    ).imports
    with pytest.raises(InputError, match="changes or drops 200 of that import's 200 rows"):
        client.import_answers(write_csv(name, generate_batch(0, reversed_fraction=0)))
    (corrected_id,) = client.import_answers(name, supersede=True).imports
    snapshot = read_snapshot()
    assert sorted(map(tuple, np.array(snapshot.names)[snapshot.judgments.rows])) == sorted(QUESTIONS[:200])
    assert [(import_info.state, import_info.by) for import_info in client.imports()] == [
        ("replaced", corrected_id),
        ("current", None),
    ]
    assert client.undo_import(corrected_id).restored == [wrong_id]


def test_other_questions_respondents_and_names_need_no_option(client, tmp_path):
    def add_respondent(respondent, rows):
        return [("respondent", *HEADER), *((respondent, *row) for row in rows[1:])]

    (tmp_path / "a").mkdir()
    (tmp_path / "b").mkdir()
    files = [
        ("a/answers.csv", generate_batch(0)),
        ("a/answers.csv", generate_batch(1, QUESTIONS[190:390])),
        ("b/answers.csv", generate_batch(2)),
        ("a/answers.csv", add_respondent("ann", generate_batch(0))),
        ("a/answers.csv", add_respondent("bob", generate_batch(3))),
    ]
    assert [client.import_answers(write_csv(name, rows)).added for name, rows in files] == [200] * 5


@pytest.mark.parametrize("rater", [[], ["ann"]])
def test_corrected_rating_replaces_the_wrong_one(client, read_snapshot, rater):
    header = ["image1", "image2", "rating", *["rater"] * len(rater)]
    rows = [[*pair, 1 + index % 7, *rater] for index, pair in enumerate(itertools.combinations(NAMES, 2))]
    client.import_distances(write_csv("ratings.csv", [header, *rows]))
    rows[0][2] = 9
    with pytest.raises(InputError, match="changes or drops 1 of that import's 91 rows"):
        client.import_distances(write_csv("ratings (2).csv", [header, *rows]))
    client.import_distances("ratings (2).csv", supersede=True)
    ratings = read_snapshot().judgments
    assert (ratings.values.max(), ratings.weights.sum()) == (9, 91)


def test_row_deleted_from_coordinates_stops_being_an_anchor(
    deployment, collection, client, read_snapshot, tmp_path
):
    def write_coordinates(count, offset):
        return write_csv(
            tmp_path / "coords.csv", [["image", "x"], *([NAMES[n], n + offset] for n in range(count))]
        )

    client.import_coords(write_coordinates(13, 0))
    client.import_coords(write_coordinates(14, 100))
    assert read_snapshot().judgments.values.min() == 100
    arguments = "import", "coords", write_coordinates(12, 100), "-c", collection
    assert "drops 2 of that import's 14 rows" in deployment.run_cli(*arguments, code=1).stderr
    assert deployment.run_cli_json(*arguments, "--supersede")["anchors"] == 12
    assert sorted(read_snapshot().names) == sorted(NAMES[:12])
    with pytest.raises(InputError, match="only one of"):
        client.import_coords(tmp_path / "coords.csv", append=True, replace=True)


def test_run_supersedes_the_earlier_version_of_its_table(shared_embedded, collection, images, tmp_path):
    with shared_embedded.open_client(collection) as client:
        for seed, options in enumerate([{}, {}, {"append": True}]):
            table = write_csv(tmp_path / "answers.csv", generate_batch(seed))
            result = client.run(images, answers=table, recipe=RECIPE, out=tmp_path / "out", **options)
            assert any("supersedes import" in warning for warning in result.model.warnings) == (seed == 1)
        assert [table.state for table in client.imports()] == ["replaced", "current", "current"]


def test_study_that_was_replaced_contributes_only_later_answers(served, collection, images, tmp_path):
    with served.open_client(collection) as client:
        client.add(images)
        query = client.ask("Which two are most alike?", catch_share=0).link.partition("?")[2]

        def answer_screens(respondent, count):
            with httpx.Client(base_url=served.url, trust_env=False, timeout=60) as http:
                http.post(f"/v1/study/turn?{query}", json={"respondent": respondent})
                for number in range(count):
                    reply = {
                        "respondent": respondent,
                        "number": number,
                        "chosen": [0, 1],
                        "milliseconds": 900,
                    }
                    http.post(f"/v1/study/answers?{query}", json=reply).raise_for_status()

        def count_current_rows():
            client.train(RECIPE)
            return {table.file: table.rows for table in client.imports() if table.state == "current"}

        answer_screens("ann", 30)
        table = write_csv(tmp_path / "answers.csv", generate_batch(0))
        (replacement,) = client.import_answers(table, replace=True).imports
        answer_screens("bob", 2)
        assert count_current_rows() == {str(table): 200, "study " + str(client.studies()[0].id): 2}
        client.undo_import(replacement)
        answer_screens("eve", 1)
        assert list(count_current_rows().values()) == [33]
