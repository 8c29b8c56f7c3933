"""Undoing imports, compared with importing only the remaining ones."""

import random
from collections import Counter

import pytest
from sqlalchemy import select
from support.sites import write_csv, write_noise_images

from kinspace.core.errors import ConflictError, NotFoundError
from kinspace.db.judgments import list_current_imports, read_imported_positions
from kinspace.db.models import get_collection
from kinspace.db.tables import DepartedAnchor, Image
from kinspace.service.imports.deduplication import read_stored_judgments

NAMES = [f"{seed}.png" for seed in range(6)]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_noise_images(tmp_path_factory.mktemp("undoing"), range(6))


def read_training_input(context, collection):
    """Return the anchor count, the dimensions or file names, and the judgments that a training would use."""
    with context.database.begin_read() as session:
        collection_row = get_collection(session, collection)
        imports = list_current_imports(session, collection_row.id)
        if imports and imports[0].kind == "coords":
            return collection_row.anchors, imports[0].dimensions, read_imported_positions(session, imports)
        answer_counts = Counter()
        for stored in (read_stored_judgments(session, import_row) for import_row in imports):
            for key, count in zip(stored.rows.keys.tolist(), stored.contributed_counts, strict=True):
                answer_counts[key] += count
        return collection_row.anchors, [import_row.file for import_row in imports], +answer_counts


def generate_table(kind, generator):
    if kind == "coords":
        return [["image", "x", "y"], *([name, generator.random(), 1] for name in generator.sample(NAMES, 3))]
    # Use few distinct answers, so that files often overlap, contain each other or are equal.
    rows = [
        ["ann", *NAMES[start : start + 3]] for start in generator.choices(range(4), k=generator.randint(1, 4))
    ]
    rows = [["respondent", "anchor", "near", "far"], *rows]
    return rows if generator.random() < 0.5 else [row[1:] for row in rows]


@pytest.mark.parametrize(("kind", "seed"), [("coords", 0), ("answers", 1), ("answers", 2)])
def test_undo_equals_importing_only_remaining_files(
    shared_embedded, collection, images, tmp_path, kind, seed
):
    generator, remaining = random.Random(seed), {}
    with (
        shared_embedded.open_client(collection) as client,
        shared_embedded.open_client(f"{collection}-plain") as reference_client,
        shared_embedded.open_context() as context,
    ):
        client.add(images)
        reference_client.add(images)

        def send_import(target_client, name, rows, replace):
            return target_client.import_table(
                kind, write_csv(tmp_path / name, rows), replace=replace
            ).imports[0]

        for step in range(24):
            if len(remaining) < 4 or generator.random() < 0.4:
                table = f"{step}.csv", generate_table(kind, generator), generator.random() < 0.2
                remaining.setdefault(send_import(client, *table), table)
                continue
            client.undo_import(undone_id := generator.choice(list(remaining)))
            del remaining[undone_id]
            for index, (name, rows, replace) in enumerate(remaining.values()):
                send_import(reference_client, name, rows, replace or not index)
            assert read_training_input(context, collection) == read_training_input(
                context, f"{collection}-plain"
            )
        assert [import_info.id for import_info in client.imports()] == list(remaining)


def test_undo_restores_replaced_and_contained_imports(deployment, client, collection, images, tmp_path):
    client.add(images)
    rows = [["anchor", "near", "far"], NAMES[:3], NAMES[1:4], NAMES[2:5]]
    (short_id,) = client.import_answers(write_csv(tmp_path / "a.csv", rows[:2])).imports
    (extended_id,) = client.import_answers(write_csv(tmp_path / "a.csv", rows)).imports
    tables = [write_csv(tmp_path / f"{n}.csv", [["image", "x"], [NAMES[n], n]]) for n in range(3)]
    first_id, second_id = client.import_coords(tables[:2], replace=True).imports
    (later_id,) = client.import_coords(tables[2]).imports
    summaries = [
        (import_info.state, import_info.by, import_info.rows, import_info.images)
        for import_info in client.imports()
    ]
    assert summaries == [
        ("replaced", first_id, 1, 3),
        ("replaced", first_id, 3, 5),
        *[("current", None, 1, 1)] * 3,
    ]

    assert client.undo_import(first_id).restored == []
    with pytest.raises(ConflictError, match=f"another space than import {later_id}"):
        client.undo_import(second_id)
    assert (len(client.imports()), client.status().anchors) == (4, 2)
    client.undo_import(later_id)
    assert client.undo_import(second_id).restored == [extended_id]
    assert [(import_info.state, import_info.by) for import_info in client.imports()] == [
        ("contained", extended_id),
        ("current", None),
    ]

    with deployment.open_context() as context, context.database.begin_write() as session:
        collection_row = get_collection(session, collection)
        collection_row.judgments_changed_at = None
        digest = session.scalar(select(Image.digest).where(Image.collection_id == collection_row.id))
        session.add_all(
            DepartedAnchor(collection_id=collection_row.id, name=NAMES[n], digest=digest) for n in (0, 4)
        )
    undone = client.undo_import(extended_id)
    assert (undone.restored, undone.anchors) == ([short_id], 3)
    with deployment.open_context() as context, context.database.begin_read() as session:
        query = select(DepartedAnchor.name).where(DepartedAnchor.collection_id == collection_row.id)
        assert session.scalars(query).all() == NAMES[:1]
        assert get_collection(session, collection).judgments_changed_at is not None
    with pytest.raises(NotFoundError, match=f"no import {extended_id}"):
        client.undo_import(extended_id)


def test_undo_restores_dimension_order(shared_embedded, collection, images, tmp_path):
    with shared_embedded.open_client(collection) as client, shared_embedded.open_context() as context:
        client.add(images)
        first = write_csv(tmp_path / "a.csv", [["image", "x", "y"], ["0.png", 1, 2]])
        reordered = write_csv(tmp_path / "b.csv", [["image", "y", "x"], ["1.png", 3, 4]])
        client.import_coords([first, reordered])
        expected = read_training_input(context, collection)
        client.import_coords(first, replace=True)
        (wrong_id,) = client.import_coords(reordered, replace=True).imports
        client.import_coords(reordered)
        # `-c` precedes the subcommand, which must not fall back to the default collection.
        assert shared_embedded.run_cli_json("imports", "-c", collection, "undo", wrong_id)["anchors"] == 2
        assert read_training_input(context, collection) == expected
