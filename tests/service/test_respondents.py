"""Erasing a respondent."""

import subprocess

import numpy as np
import pytest
from support.judges import generate_triplets
from support.sites import extract_matrix, write_csv

from kinspace.core.errors import ConflictError, NotFoundError
from kinspace.core.schemas.studies import Reply
from kinspace.core.serialization import serialize_model
from kinspace.db.judgments import list_current_imports, write_serialized_rows
from kinspace.db.models import get_collection
from kinspace.db.tables import Training
from kinspace.models.snapshot import StoredJudgments
from kinspace.scheduler import studies
from kinspace.service.imports.deduplication import read_stored_judgments
from kinspace.service.snapshots import build_snapshot
from kinspace.service.studies import answers, screens
from kinspace.storage.object_store import get_result_key

ERASED_RESPONDENT = "+withdrew@example.org"
HEADER = ["respondent", "anchor", "near", "far"]


def answer_screens(context, study, respondent, screen_count):
    token = study.link.partition("=")[2]
    screens.join_study(context, token, respondent)
    for number in range(screen_count):
        screens.submit_answer(
            context, token, Reply(respondent=respondent, number=number, chosen=[0, 1], milliseconds=9)
        )


def serialize_snapshot(context, collection):
    with context.database.begin_read() as session:
        return serialize_model(
            build_snapshot(
                session, list_current_imports(session, get_collection(session, collection).id), False
            )
        )


def test_erase_respondent_deletes_answers_and_training_snapshots(
    deployment, client, collection, pebbles, tmp_path
):
    names = np.array([file.name for file in pebbles.files[:16]])
    triplets = names[generate_triplets(extract_matrix(pebbles.truth, names[:15], pebbles.dimensions), 200)]
    other_rows = [["ann", *row] for row in triplets[:180]]
    erased_rows = [[ERASED_RESPONDENT, *row] for row in [*triplets[180:], names[13:]]]
    client.add(pebbles.files[:16])
    client.import_answers(write_csv(tmp_path / "a.csv", [HEADER, *other_rows]))
    with deployment.open_context() as context:
        expected_snapshot = serialize_snapshot(context, collection)
        client.import_answers(write_csv(tmp_path / "own.csv", [HEADER, *erased_rows[:5]]), replace=True)
        client.import_answers(
            write_csv(tmp_path / "a.csv", [HEADER, *erased_rows[:9], *other_rows[:9]]), replace=True
        )
        client.import_answers(write_csv(tmp_path / "a.csv", [HEADER, *erased_rows, *other_rows]))
        study = client.ask("Which?", catch_share=0)
        answer_screens(context, study, ERASED_RESPONDENT, 2)
        assert [(person.id, person.answers) for person in client.respondents()] == [
            (ERASED_RESPONDENT, 23),
            ("ann", 180),
        ]
        training = client.train("two-step", dimensions=2, wait=not context.settings.is_cluster)
        with context.database.begin_read() as session:
            snapshot = session.get_one(Training, training.id).snapshot

        erased = client.erase_respondent(ERASED_RESPONDENT)
        assert (erased.answers, len(erased.imports), erased.studies, erased.anchors) == (
            23,
            4,
            [study.id],
            15,
        )
        assert erased.cancelled == ([] if training.model else [training.id])
        assert serialize_snapshot(context, collection) == expected_snapshot
        with pytest.raises(NotFoundError):
            context.store.get(get_result_key(snapshot))
        if not context.settings.is_cluster:
            assert erased.warnings == []
            # Use a subprocess: closing the database file here would release this process's locks on it.
            command = ["grep", "-rlaF", "-e", ERASED_RESPONDENT[1:], context.settings.home]
            assert subprocess.run(command, capture_output=True, check=False).returncode == 1
            assert client.train("two-step", dimensions=2).model.anchors == 15
    assert [person.id for person in client.respondents()] == ["ann"]
    assert [(study_info.respondents, study_info.answers) for study_info in client.studies()] == [(0, 0)]
    with pytest.raises(NotFoundError, match="no respondent with that id"):
        client.erase_respondent(ERASED_RESPONDENT)


def test_study_import_does_not_restore_erased_answers(embedded, pebbles, tmp_path):
    """Uses its own home directory, so that no scheduler imports the study's answers."""
    with embedded.open_client() as client:
        client.add(pebbles.files[:13])
    with embedded.open_client() as client, embedded.open_context() as context:
        study = client.ask("Which?", catch_share=0)
        for respondent in ("ann", "null", "7.0"):
            answer_screens(context, study, respondent, 3)
            answers.import_studies(context, 1)
        assert [(import_info.rows, import_info.state) for import_info in client.imports()] == [(9, "current")]
        assert [person.id for person in client.respondents()] == ["7", "ann", "null"]

        answer_screens(context, study, "bob", 4)
        stale_state = answers.read_study_state(context, study.id)
        assert [client.erase_respondent(name).answers for name in ("null", "7")] == [3, 3]
        answers.import_study_answers(context, stale_state)
        assert [import_info.rows for import_info in client.imports()] == [3]
        answers.import_studies(context, 1)
        (study_import,) = client.imports()
        assert study_import.rows == 7

        with pytest.raises(ConflictError, match="--revoke"):
            client.undo_import(study_import.id)
        client.revoke(study.id)
        client.undo_import(study_import.id)
        client.erase_respondent("ann")
        studies.update_studies(context)
        assert (client.imports(), client.studies()[0].answers) == ([], 4)


@pytest.mark.parametrize("raters_are_stored", [True, False])
def test_erase_respondent_deletes_ratings(shared_embedded, collection, pebbles, tmp_path, raters_are_stored):
    a, b, c = (file.name for file in pebbles.files[:3])
    rows = [["rater", "image1", "image2", "distance"], ["ann", a, b, 1], ["bob", a, b, 3], ["bob", a, c, 2]]
    with shared_embedded.open_client(collection) as client, shared_embedded.open_context() as context:
        client.add(pebbles.files[:3])
        client.import_distances(write_csv(tmp_path / "r.csv", rows))
        with context.database.begin_write() as session:
            (import_row,) = list_current_imports(session, get_collection(session, collection).id)
            if not raters_are_stored:
                stored = read_stored_judgments(session, import_row)
                anonymous_rows = stored.rows.model_copy(update={"respondents": [], "respondent": None})
                write_serialized_rows(
                    session,
                    import_row,
                    serialize_model(StoredJudgments.from_rows(anonymous_rows, stored.contributed_counts)),
                )
        assert [person.answers for person in client.respondents()] == [1, 2] * raters_are_stored
        erased = client.erase_respondent("bob")
        assert (erased.answers, erased.anchors) == (2, 2)
        with context.database.begin_read() as session:
            remaining_rows = read_stored_judgments(session, import_row).rows
    assert (remaining_rows.names, remaining_rows.pairs.tolist(), remaining_rows.values.tolist()) == (
        [a, b],
        [[0, 1]],
        [1],
    )
