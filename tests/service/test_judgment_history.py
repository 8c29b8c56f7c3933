"""Random histories of imports, corrections, undos, erasures and trainings, against an in-memory model."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.sites import make_noise_image, write_csv, write_noise_images

from kinspace.core.errors import InputError
from kinspace.db.judgments import list_current_imports
from kinspace.db.models import get_collection
from kinspace.service.snapshots import build_snapshot

NAMES = [f"{seed}.png" for seed in range(16)]
RECIPE = 'folds = 2\nfeatures = [{kind = "colour"}]\nembedding = {methods = "ste", penalties = 1, dimensions = 2}\n'
CHOICES = st.integers(0, 99)


@dataclass(frozen=True)
class LoggedImport:
    """`series` identifies the versions of one file. A row is (respondent, anchor, near, far)."""

    id: int
    series: int
    mode: str | None
    rows: tuple
    pictures: dict


def replay_log(log):
    """Return the versions of each series that count after the imports in `log`, oldest first."""
    series = {}
    for entry in log:
        if entry.mode == "replace":
            series.clear()
        series[entry.series] = [*([] if entry.mode == "supersede" else series.get(entry.series, [])), entry]
    return series


def reverse_first_row(rows):
    (respondent, anchor, near, far), *rest = rows
    return ((respondent, anchor, far, near), *rest)


class JudgmentHistory(RuleBasedStateMachine):
    """Every file is called answers.csv. Its first row is anonymous, so that no erasure empties an import."""

    def __init__(self, deployment, collection, images, directory):
        super().__init__()
        self.collection, self.directory = collection, directory
        self.client, self.context_manager = deployment.open_client(collection), deployment.open_context()
        self.context = self.context_manager.__enter__()
        self.client.add(images)
        self.log, self.appended_series, self.counter = [], set(), itertools.count(100)
        self.pictures = dict.fromkeys(NAMES, 0)
        self.questions = [(a, b, c) for a, b, c in itertools.permutations(NAMES, 3) if b < c]
        random.Random(0).shuffle(self.questions)

    def teardown(self):
        self.client.close()
        self.context_manager.__exit__(None, None, None)

    def make_rows(self, count):
        return tuple((("", "ann", "bob")[index % 3], *self.questions.pop()) for index in range(count))

    def send_import(self, rows, mode=None):
        file = write_csv(self.directory / "answers.csv", [["respondent", "anchor", "near", "far"], *rows])
        return self.client.import_answers(file, **({mode: True} if mode else {}))

    def record_import(self, series, rows, mode=None):
        (import_id,) = self.send_import(rows, mode).imports
        self.log.append(LoggedImport(import_id, series, mode, rows, dict(self.pictures)))

    def list_latest_versions(self, without_siblings=False):
        """Return the latest version of each series whose pictures are all unchanged."""
        return [
            versions[-1]
            for series, versions in replay_log(self.log).items()
            if all(version.pictures == self.pictures for version in versions)
            and not (without_siblings and series in self.appended_series)
        ]

    def count_expected_triplets(self):
        expected = Counter()
        for versions in replay_log(self.log).values():
            for row in versions[-1].rows:
                judged = next(version.pictures for version in versions if row in version.rows)
                expected[row[1:]] += all(judged[name] == self.pictures[name] for name in row[1:])
        return +expected

    @rule(mode=st.sampled_from([None, None, "replace"]))
    def import_other_questions(self, mode):
        self.record_import(next(self.counter), self.make_rows(45), mode)

    @precondition(lambda self: self.list_latest_versions())
    @rule(choice=CHOICES)
    def import_identical_file(self, choice):
        latest = random.Random(choice).choice(self.list_latest_versions())
        imported = self.send_import(latest.rows)
        assert (imported.added, imported.imports) == (0, [latest.id])

    @precondition(lambda self: self.list_latest_versions())
    @rule(choice=CHOICES)
    def import_extended_file(self, choice):
        latest = random.Random(choice).choice(self.list_latest_versions())
        self.record_import(latest.series, latest.rows + self.make_rows(3))

    @precondition(lambda self: self.list_latest_versions(without_siblings=True))
    @rule(choice=CHOICES, mode=st.sampled_from(["append", "supersede"]))
    def import_changed_file(self, choice, mode):
        latest = random.Random(choice).choice(self.list_latest_versions(without_siblings=True))
        rows, series = reverse_first_row(latest.rows), latest.series
        with pytest.raises(InputError, match=rf"import {latest.id} \(.*--append.*--supersede"):
            self.send_import(rows)
        if mode == "append":
            series = next(self.counter)
            self.appended_series |= {latest.series, series}
        self.record_import(series, rows, mode)

    @precondition(lambda self: self.log)
    @rule(choice=CHOICES)
    def undo_import(self, choice):
        undone = self.log.pop(choice % len(self.log))
        self.client.undo_import(undone.id)
        later = [entry for entry in self.log if entry.series == undone.series and entry.id > undone.id]
        if undone.mode == "supersede" and later:
            self.log[self.log.index(later[0])] = replace(later[0], mode="supersede")

    @rule(respondent=st.sampled_from(["ann", "bob"]))
    def erase_respondent(self, respondent):
        if any(row[0] == respondent for entry in self.log for row in entry.rows):
            self.client.erase_respondent(respondent)
        for index, entry in enumerate(self.log):
            self.log[index] = replace(entry, rows=tuple(row for row in entry.rows if row[0] != respondent))

    @precondition(lambda self: self.log and sum(map(bool, self.pictures.values())) < 2)
    @rule(name=st.sampled_from(NAMES[:2]))
    def replace_picture(self, name):
        self.pictures[name] = next(self.counter)
        (self.directory / name).write_bytes(make_noise_image(self.pictures[name]))
        self.client.add(self.directory / name, replace=True)

    @precondition(lambda self: self.count_expected_triplets().total() > 40)
    @rule()
    def train(self):
        model = self.client.train(RECIPE, activate=False).model
        assert model.anchors == len({name for triplet in self.count_expected_triplets() for name in triplet})

    @invariant()
    def check_training_input(self):
        assert [table.id for table in self.client.imports()] == [entry.id for entry in self.log]
        expected = self.count_expected_triplets()
        with self.context.database.begin_read() as session:
            imports = list_current_imports(session, get_collection(session, self.collection).id)
            assert bool(imports) == bool(self.log)
            if expected.total() < 20:
                return
            snapshot = build_snapshot(session, imports, count_in_full=False)
        actual = Counter()
        for row, weight in zip(snapshot.judgments.rows, snapshot.judgments.weights, strict=True):
            actual[tuple(snapshot.names[index] for index in row)] += weight
        assert actual == expected


def test_training_input_matches_reference_model(shared_embedded, collection, tmp_path):
    images, counter = write_noise_images(tmp_path / "images", range(len(NAMES))), itertools.count()
    run_state_machine_as_test(
        lambda: JudgmentHistory(shared_embedded, f"{collection}-{next(counter)}", images, tmp_path),
        settings=settings(
            max_examples=8, stateful_step_count=25, deadline=None, derandomize=True, phases=[Phase.generate]
        ),
    )
