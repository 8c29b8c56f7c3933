"""Parsing recipes, and training with them."""

import pytest
from sqlalchemy import select

from kinspace.core.errors import InputError
from kinspace.db.tables import Job, Model
from kinspace.models.recipe import Recipe, read_recipe
from kinspace.models.recipe_files import read_builtin_recipes, read_recipe_text
from kinspace.service.snapshots import read_result
from kinspace.worker.tasks.regression import GridSearchResult

SMALL_RECIPE = """folds = 2
combination = "selection"

[validation]
folds = 3

[[features]]
kind = "colour-histogram"
bins = [4]

[[features]]
kind = "lbp"

[[learners]]
kind = "svr"
name = "colour"
blocks = "chg"
C = [1, 3]

[[learners]]
kind = "ridge"
blocks = "lbp*"
combine = false
"""


@pytest.mark.parametrize("name", read_builtin_recipes())
def test_built_in_recipe_round_trips_through_json(name):
    recipe = read_recipe(name)
    assert recipe.name == name and read_builtin_recipes()[name].startswith("# ")
    assert (
        Recipe.model_validate(recipe.model_dump(mode="json"))
        == recipe
        == read_recipe(read_builtin_recipes()[name])
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("C = ", "c = ", r'line 18: there is no key "c" here. Did you mean "C"\? The keys are: .*epsilon'),
        ("[1, 3]", "[1, -3]", "line 18: C = -3: input should be greater than 0"),
        ("[1, 3]", '[1, "x"]', "line 18: C = 'x'"),
        ("[1, 3]", "[]", "line 18: a grid needs at least 1"),
        ("[1, 3]", f"{[*range(1, 99)]}\ngamma = {[*range(1, 99)]}", "line 1.: .*takes at most 5,000"),
        ("[1, 3]", f"{[*range(1, 300)]}\npca = {[*range(300)]}", "line 14: .*past the limit of 50,000"),
        ('"ridge"', '"forest"', "line 21: there is no kind 'forest' here. The kinds are: .*lasso"),
        ("combine = false", "C = 1", 'line 23: there is no key "C"'),
        ("folds = 3", 'method = "loo"', "line 5: .*'leave-one-out'"),
        ('"selection"', '"weighting"', r"line 2: .*selection, stacking, colour, ridge.*\[weighting\]"),
        ("[[learners]]", "[[learner]]", 'line 14: there is no key "learner" here. Did you mean "learners"'),
        ("bins = [4]", "bins = [4", "not valid TOML.*line 11"),
    ],
)
def test_invalid_recipe_error_names_line_and_accepted_values(old, new, message, tmp_path):
    (tmp_path / "mine.toml").write_bytes(
        SMALL_RECIPE.replace(old, new, 1).replace("\n", "\r\n").encode("utf-8-sig")
    )
    with pytest.raises(InputError, match=rf"mine\.toml.*{message}"):
        read_recipe(read_recipe_text(tmp_path / "mine.toml"))


def test_unknown_block_is_rejected_before_collection_is_created(client, collection, pebbles, tmp_path):
    with pytest.raises(InputError, match=r'block "hog".*chg, lbp-1-8'):
        client.run(
            pebbles.images, coords=pebbles.few, recipe=SMALL_RECIPE.replace('"chg"', '"hog"'), out=tmp_path
        )
    assert collection not in [existing.name for existing in client.collections()]


def test_extended_grid_computes_only_new_grid_points(deployment, client, pebbles):
    def count_grid_points(recipe):
        training_id = client.train(recipe).id
        with deployment.open_context() as context, context.database.begin_read() as session:
            keys = session.scalars(select(Job.key).filter_by(training_id=training_id, kind="try-cells"))
            return {key: len(read_result(context, GridSearchResult, key).by_regressor) for key in keys}

    client.add(pebbles.few_files)
    client.import_coords(pebbles.few)
    first = count_grid_points(SMALL_RECIPE)
    extended = count_grid_points(SMALL_RECIPE.replace("[1, 3]", "[1, 3, 9]").replace("[4]", "[4, 3]"))
    # On each of three splits: 2 + 1 grid points, then 2 × 3 + 1.
    assert (sum(first.values()), sum(extended.values())) == (3 * 3, 3 * 7) and first.keys() < extended.keys()


def test_model_keeps_only_extractors_that_it_uses(shared_embedded, collection, pebbles):
    with shared_embedded.open_client(collection) as client, shared_embedded.open_context() as context:
        client.add(pebbles.few_files)
        client.import_coords(pebbles.few)
        for combination, kind in (("selection", "colour-histogram"), ("ridge", "lbp")):
            client.train(SMALL_RECIPE.replace('"selection"', f'"{combination}"'))
            with context.database.begin_read() as session:
                model = session.scalar(select(Model).order_by(Model.id.desc()))
            assert [
                context.get_extractor_spec(extractor_id).extractor.kind for extractor_id in model.extractors
            ] == [kind]


def test_thesis_recipe_reports_all_methods(shared_embedded, collection, pebbles, tmp_path):
    recipe = (
        read_builtin_recipes()["thesis-flags"]
        .replace("folds = 5", "folds = 2")
        .replace("block = 10", "block = 64")
    )
    with shared_embedded.open_client(collection) as client:
        assert client.run(
            pebbles.files[:72], coords=pebbles.coords, recipe=recipe, out=tmp_path
        ).model.learned
        report = client.report()
    method_names = "mean rvm rnm chg chl hog-2x2 hog-3x3 lbp-1-8 lbp-2-16 lbp-3-24 sift selection concatenation weighting"
    assert {method.name for method in report.methods} == {*method_names.split(), "stacking"}
    assert report.tuned[-1].parameters["C"] == "0.5"
