import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.spatial.distance import cdist
from support.judges import compute_triplet_accuracy, generate_triplets
from support.sites import extract_matrix, write_files

from kinspace.core.errors import InputError

RECIPE = """
folds = 2
features = [{kind = "colour"}]
embedding = {methods = "ste", penalties = 1, offsets = 0.5, dimensions = 2}
"""


def build_triplet_table(names, rows):
    return pd.DataFrame(np.array(names)[rows], columns=["anchor", "near", "far"])


def test_evaluation_uses_only_unseen_images(trained, pebbles):
    names = list(pebbles.truth)
    true_positions, positions = (
        extract_matrix(rows, names, pebbles.dimensions) for rows in (pebbles.truth, trained.rows)
    )
    table = pd.DataFrame(true_positions, pd.Index(names, name="image"), pebbles.dimensions)

    evaluation = trained.client.evaluate(table[pebbles.dimensions[::-1]])
    left_out = [name for exclusion in evaluation.left_out for name in exclusion.images]
    is_unseen = ~np.isin(names, left_out)
    assert set(names[:70]) <= set(left_out) and evaluation.images == is_unseen.sum() > 25
    assert evaluation.score.mee == pytest.approx(
        np.linalg.norm(positions - true_positions, axis=1)[is_unseen].mean()
    )
    assert evaluation.baselines[0].mee == pytest.approx(
        np.linalg.norm(true_positions[:70].mean(axis=0) - true_positions[is_unseen], axis=1).mean()
    )

    rows = generate_triplets(true_positions, 600)
    evaluation = trained.client.evaluate(build_triplet_table(names, rows))
    assert evaluation.score.answer_accuracy == pytest.approx(
        compute_triplet_accuracy(positions, rows[is_unseen[rows[:, 0]]])
    )
    assert [baseline.name for baseline in evaluation.baselines] == ["mean", "rvm", "rnm", "cosine"]

    pairs = np.triu(is_unseen[:, None] | is_unseen, 1)
    matrix = pd.DataFrame(-cdist(true_positions, true_positions), names, names)
    with pytest.raises(InputError, match="--kind"):
        trained.client.evaluate(matrix)
    evaluation = trained.client.evaluate(matrix, kind="similarities")
    expected = np.corrcoef(cdist(true_positions, true_positions)[pairs], cdist(positions, positions)[pairs])[
        0, 1
    ]
    assert evaluation.score.rating_correlation == pytest.approx(expected)

    with pytest.raises(InputError, match="Left out 70: the model trained on"):
        trained.client.evaluate(pebbles.coords)


def test_learned_space_is_evaluated_on_unseen_judgments(shared_embedded, collection, pebbles, tmp_path):
    names = [file.name for file in pebbles.few_files]
    rows = generate_triplets(extract_matrix(pebbles.truth, names, pebbles.dimensions), 900)
    training_questions = {(anchor, frozenset(options)) for anchor, *options in rows[:600].tolist()}
    with shared_embedded.open_client(collection) as client:
        client.add(pebbles.few_files)
        client.import_answers(build_triplet_table(names, rows[:600]))
        client.train(RECIPE)
        # The model records its training questions, so replacing the imports does not affect the evaluation.
        client.import_coords(pebbles.few, replace=True)
        evaluation = client.evaluate(build_triplet_table(names, rows))
        assert "answer_accuracy" in client.report().held_out.intervals

        extra_files = {"same.png": pebbles.files[0], "broken.png": b"\x89PNG\r\n\x1a\nnothing"}
        Image.open(pebbles.files[1]).save(write_files(tmp_path, extra_files) / "near.png", compress_level=1)
        client.add([*pebbles.files[24:44], *tmp_path.glob("*.png")], wait=True)
        judged_names = [file.name for file in pebbles.files[:44]]
        index = pd.Index([*extra_files, "near.png", *judged_names[3:]], name="image")
        table = pd.DataFrame(
            extract_matrix(pebbles.truth, judged_names, pebbles.dimensions), index, pebbles.dimensions
        )
        coordinate_evaluation = client.evaluate(table, kind="coords", model=1)
    excluded_by_reason = {exclusion.reason: exclusion.images for exclusion in coordinate_evaluation.left_out}
    assert (
        excluded_by_reason["same-bytes"],
        excluded_by_reason["failed"],
        len(excluded_by_reason["anchor"]),
    ) == (["same.png"], ["broken.png"], 21)
    assert "near.png" in excluded_by_reason["near-copy"]
    assert coordinate_evaluation.score.r2 is None and coordinate_evaluation.score.rating_correlation > 0.3
    assert not evaluation.new_images and "The images are not new" in evaluation.summary
    assert evaluation.judgments == sum(
        (anchor, frozenset(options)) not in training_questions for anchor, *options in rows.tolist()
    )
