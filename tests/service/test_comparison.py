import numpy as np
import pandas as pd
import pytest
from support.judges import generate_triplets
from support.sites import extract_matrix, get_positions, write_files

from kinspace.core import limits
from kinspace.core.digests import compute_digest
from kinspace.core.errors import InputError, NotFoundError
from kinspace.core.serialization import serialize_model
from kinspace.db.models import get_collection, get_model
from kinspace.storage.object_store import get_model_key

COLOUR_RECIPE, TEXTURE_RECIPE = (
    f'folds = 2\n[[features]]\nkind = "{kind}"\n' for kind in ("colour", "texture")
)


def test_inactive_model_is_compared_then_activated(deployment, client, pebbles, tmp_path, monkeypatch):
    # Unique bytes, for which no other test has stored features.
    client.add(
        write_files(
            tmp_path / "unique", {file.name: file.read_bytes() + b"kept" for file in pebbles.files[:30]}
        )
    )
    client.import_coords(pebbles.few)
    client.train(COLOUR_RECIPE)
    initial_positions = get_positions(client)
    training = client.train(TEXTURE_RECIPE, activate=False)
    assert (training.model.state, training.model.placed, training.cause) == ("kept", 0, None)

    if "KINSPACE_URL" not in deployment.variables:
        with monkeypatch.context() as patch:
            patch.setattr(limits, "MAX_COMPARISON_EXTRACTIONS", 2)
            limited_result = client.compare(1, 2)
        assert (
            limited_result.searched < limited_result.images
            and "comparing again" in limited_result.warnings[-1]
        )

    def get_neighbour_names(name):
        return [hit.image for hit in client.neighbours(name, 4).neighbours]

    names = [pebbles.files[0].name, pebbles.files[29].name]
    result = client.compare(1, 2, names, k=4, html=tmp_path / "page.html")
    assert (result.searched, result.images, result.paired.anchors) == (30, 30, 24)
    assert [figure.value for figure in result.figures["mee"]] == [
        model_info.held_out.mee for model_info in client.models()
    ]
    assert client.compare(2, 1, sample=0).paired.difference == pytest.approx(-result.paired.difference)
    assert (tmp_path / "page.html").read_text("utf-8").count("data:image/jpeg") == 2 * 9
    assert get_positions(client) == initial_positions
    assert [pair.first for pair in result.neighbours] == list(map(get_neighbour_names, names))
    client.activate(2)
    assert [pair.second for pair in result.neighbours] == list(map(get_neighbour_names, names))

    with pytest.raises(InputError, match="two different"):
        client.compare(1, 1)
    with pytest.raises(NotFoundError, match="no model 3"):
        client.compare(1, 3)
    with pytest.raises(NotFoundError, match="absent"):
        client.compare(1, 2, "absent.png")


def load_models(deployment, collection, *model_numbers):
    with deployment.open_context() as context, context.database.begin_read() as session:
        row = get_collection(session, collection)
        return [context.load_model(get_model(session, row, number).key) for number in model_numbers]


def remove_judgments_digest(deployment, collection, *model_numbers):
    """Store the models again as a version without `judgments_digest` did."""
    with deployment.open_context() as context, context.database.begin_write() as session:
        for number in model_numbers:
            row = get_model(session, get_collection(session, collection), number)
            data = serialize_model(context.load_model(row.key).model_copy(update={"judgments_digest": None}))
            row.key = compute_digest(data)
            context.store.put(get_model_key(row.key), data)


def test_coordinate_errors_are_paired_only_on_equal_coordinates(shared_embedded, collection, pebbles):
    names = [file.name for file in pebbles.files[:48]]
    columns = ["lightness", "warmth"]
    table = pd.DataFrame(
        extract_matrix(pebbles.truth, names, columns), pd.Index(names, name="image"), columns
    )
    noisy = table + np.random.default_rng(0).normal(0, 1.2, table.shape)
    tables = [table, noisy, noisy[["warmth"]], pd.concat([table[:30], noisy[30:]]), table[columns[::-1]]]
    with shared_embedded.open_client(collection) as client:
        client.add(pebbles.files[:48])
        for coordinates in tables:
            client.import_coords(coordinates, replace=True)
            assert client.train(COLOUR_RECIPE, activate=False).model.learned
        different, fewer_dimensions, partly_equal, reordered = (
            client.compare(1, number, sample=0) for number in range(2, 6)
        )
    for comparison in (different, fewer_dimensions):
        assert comparison.paired is None
        assert "different coordinates" in comparison.verdict
    assert partly_equal.paired.anchors == 30
    assert (reordered.paired.anchors, reordered.paired.better) == (48, None)
    assert reordered.paired.difference == pytest.approx(0, abs=1e-4)
    first, second = load_models(shared_embedded, collection, 1, 2)
    assert second.anchors.errors.mean() > 1.5 * first.anchors.errors.mean()
    assert not second.is_significantly_worse(first)


def test_answer_errors_are_paired_only_on_equal_answers(shared_embedded, collection, pebbles):
    names = np.array([file.name for file in pebbles.few_files])
    truth = extract_matrix(pebbles.truth, names, ["lightness", "warmth"])
    grid = '[embedding]\nmethods = ["ste"]\ndimensions = [2]\npenalties = [0.7]\noffsets = [0.5]\n'

    def import_answers(noise):
        rows = generate_triplets(truth, 600, noise=noise)
        client.import_answers(pd.DataFrame(names[rows], columns=["anchor", "near", "far"]), replace=True)

    with shared_embedded.open_client(collection) as client:
        client.add(pebbles.few_files)
        import_answers(noise=0.01)
        client.train(COLOUR_RECIPE + grid, activate=False)
        client.train(TEXTURE_RECIPE + grid, activate=False)
        import_answers(noise=1)
        client.train(COLOUR_RECIPE + grid, activate=False)
        client.import_coords(pebbles.few, replace=True)
        client.train(COLOUR_RECIPE, activate=False)
        first, second = load_models(shared_embedded, collection, 1, 2)
        assert len(first.compute_paired_errors(second)[0]) == 24
        assert "different answers" in client.compare(1, 3, sample=0).verdict
        for is_older_model in (False, True):
            if is_older_model:
                remove_judgments_digest(shared_embedded, collection, 1, 2, 3)
            assert client.compare(1, 2, sample=0).paired.anchors == 24
            assert [client.compare(1, number, sample=0).paired for number in (3, 4)] == [None, None]


def test_extended_answers_are_paired_with_earlier_version(shared_embedded, collection, pebbles):
    names = np.array([file.name for file in pebbles.few_files])
    rows = generate_triplets(extract_matrix(pebbles.truth, names, ["lightness", "warmth"]), 600)
    grid = '[embedding]\nmethods = ["ste"]\ndimensions = [2]\npenalties = [0.7]\noffsets = [0.5]\n'
    with shared_embedded.open_client(collection) as client:
        client.add(pebbles.few_files)
        for count in (300, 600):
            client.import_answers(pd.DataFrame(names[rows[:count]], columns=["anchor", "near", "far"]))
            client.train(COLOUR_RECIPE + grid, activate=False)
        assert client.compare(1, 2, sample=0).paired.anchors == 24
