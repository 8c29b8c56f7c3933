"""Deduplicating judgments across repeated and overlapping imports."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinspace.formats.judgments.deduplication import EarlierImport, diff_import
from kinspace.formats.judgments.types import JudgmentSet

ROWS = st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0.1, 1, 1, 3])), min_size=1, max_size=6)
FILES = st.lists(ROWS, min_size=1, max_size=5)
hypothesis_settings = settings(max_examples=60, deadline=None, derandomize=True)


def apply_import(imports, rows, identified=False):
    """Append an import of (key, count) `rows` to `imports`, drop those it supersedes, and return the count added."""
    keys, counts = zip(*rows, strict=True)
    keys = np.array([2**64 - 1 - key for key in keys], np.uint64)
    judgments = JudgmentSet(
        names=[], keys=keys, counts=np.array(counts, float), identified=np.full(len(rows), identified)
    )
    diff = diff_import(judgments, imports)
    assert np.all((diff.contributed_counts >= 0) & (diff.contributed_counts <= judgments.counts))
    imports[:] = [previous for index, previous in enumerate(imports) if index not in diff.superseded]
    imports.append(EarlierImport(judgments, diff.contributed_counts))
    return diff.added_count


def sum_counts(rows):
    return sum((Counter({key: count}) for key, count in rows), Counter())


def count_stored_answers(imports):
    return sum_counts(
        (2**64 - 1 - key, count)
        for previous in imports
        for key, count in zip(previous.judgments.keys.tolist(), previous.contributed_counts, strict=True)
    )


def make_unit_rows(*keys):
    return [(key, 1) for key in keys]


@hypothesis_settings
@given(FILES)
def test_identified_answers_accumulate_as_union_of_files(files):
    imports, union = [], Counter()
    for rows in files:
        apply_import(imports, rows, identified=True)
        union |= sum_counts(rows)
    assert count_stored_answers(imports) == pytest.approx(union)


@hypothesis_settings
@given(FILES, st.booleans())
def test_import_loses_no_answers_and_is_idempotent(files, identified):
    imports = []
    for rows in files:
        before = count_stored_answers(imports)
        added = apply_import(imports, rows, identified)
        assert count_stored_answers(imports).total() == pytest.approx(before.total() + added)
        assert max((before - count_stored_answers(imports)).values(), default=0) < 1e-6
    before = count_stored_answers(imports)
    assert [apply_import(imports, rows[::-1], identified) for rows in files] == [0] * len(files)
    assert count_stored_answers(imports) == pytest.approx(before)


@hypothesis_settings
@given(FILES)
def test_cumulative_exports_supersede_earlier_imports(daily_rows):
    imports, rows = [], []
    for new_rows in daily_rows:
        rows += new_rows
        assert apply_import(imports, rows) == pytest.approx(sum_counts(new_rows).total())
    assert len(imports) == 1
    assert count_stored_answers(imports) == pytest.approx(sum_counts(rows))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (make_unit_rows(1, 2, 3, 5), 4),
        (make_unit_rows(1, 5, 6, 7), 4),
        (make_unit_rows(1, 2), 0),
        ([(1, 3), *make_unit_rows(2, 3, 4)], 2),
    ],
)
def test_anonymous_answers_match_only_within_versions_of_one_file(rows, expected):
    imports = []
    apply_import(imports, make_unit_rows(1, 2, 3, 4))
    assert apply_import(imports, rows) == expected
