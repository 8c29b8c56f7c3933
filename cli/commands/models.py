"""Commands that train, manage and evaluate models, tag images, and show the status of collections."""

from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option, Typer

from ...client import workflows
from ...core.errors import NotFoundError, format_list
from ...core.schemas import models as model_schemas
from ..descriptions import (
    format_comparison,
    format_metric,
    format_score_columns,
    format_score_table,
    format_status,
)
from ..options import (
    Choice,
    Collection,
    Columns,
    Dimensions,
    FirstIndex,
    Json,
    Measure,
    Names,
    Order,
    Recipe,
    Wait,
    Where,
    build_import_options,
    forward_options,
)
from ..output import format_table, open_client, print_message, print_result, print_warnings

app = Typer()
models_app = Typer(name="models")
app.add_typer(models_app)

Activate = Annotated[
    bool, Option(help="With --no-activate the model is only kept, for `models compare` and `activate`.")
]
Number = Annotated[int, Argument(min=1, help="As `kinspace models` lists it.")]

_MAX_LISTED_IMAGES = 5


class Switch(StrEnum):
    """The argument of `kinspace retrain`."""

    ON = "on"
    OFF = "off"


@app.command("train")
def train_model(
    recipe: Recipe = "default",
    dimensions: Dimensions = None,
    activate: Activate = True,
    wait: Wait = False,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Train a model on the collection's judgments, and make it active."""
    with open_client(collection) as client:
        training = client.train(recipe, dimensions=dimensions, activate=activate, wait=wait)
    model = training.model
    if model is None:
        print_result(
            training, as_json, [f"Training {training.id} has started. `kinspace status` follows it."]
        )
    else:
        print_result(training, as_json, [f"Model {model.number} is {model.state}.", model.verdict])
        print_warnings(
            [training.cause, *model.warnings, *training.warnings, None if model.learned else model.verdict]
        )


@app.command("recipes")
def list_recipes(
    name: Annotated[str | None, Argument(help="Print this one, to start your own from.")] = None,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """List the built-in recipes, or print one."""
    with open_client(collection) as client:
        recipes_by_name = {recipe.name: recipe for recipe in client.recipes()}
    if name is None:
        rows = [(recipe.name, recipe.description) for recipe in recipes_by_name.values()]
        return print_result(
            list(recipes_by_name.values()), as_json, format_table([("recipe", "description"), *rows])
        )
    if name not in recipes_by_name:
        raise NotFoundError(f'no recipe is named "{name}". The recipes are: {", ".join(recipes_by_name)}.')
    print_result(recipes_by_name[name], as_json, recipes_by_name[name].text.splitlines())


@app.command("retrain")
def set_retraining(
    switch: Switch, recipe: Recipe = "default", collection: Collection = "default", as_json: Json = False
) -> None:
    """Have the scheduler train again whenever the judgments change."""
    with open_client(collection) as client:
        result = client.retrain(recipe if switch == Switch.ON else None)
    print_result(result, as_json, [f"Retraining is {switch}."])


@app.command("cancel")
def cancel_trainings(collection: Collection = "default", as_json: Json = False) -> None:
    """Cancel the unfinished trainings and any model activation. The active model does not change."""
    with open_client(collection) as client:
        result = client.cancel()
    lines = [f"Training {id} is cancelled." for id in result.trainings]
    lines += ["The change of model is cancelled."] if result.activation else []
    print_result(result, as_json, lines or ["Nothing was under way."])


@models_app.callback(invoke_without_command=True)
def list_models(context: Context, collection: Collection = "default", as_json: Json = False) -> None:
    """List the collection's models, or export, import or compare them."""
    if not forward_options(context, collection, as_json):
        with open_client(collection) as client:
            result = client.models()
        scores = format_score_columns([model.held_out for model in result])
        attribute_rows = [
            (model.number, model.state, model.recipe, model.anchors, len(model.dimensions))
            for model in result
        ]
        rows = [
            (*attributes, *metrics)
            for attributes, *metrics in zip(attribute_rows, *scores.values(), strict=True)
        ]
        print_result(
            result,
            as_json,
            format_table([("model", "state", "recipe", "anchors", "dimensions", *scores), *rows]),
        )


@models_app.command("export")
def export_model(
    file: Annotated[Path, Argument(help="Such as rocks.kinspace.")],
    model: Annotated[int | None, Option(min=1, help="Its number. By default, the active one.")] = None,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Write a model as one file, with no image and no respondent's id in it."""
    with open_client(collection) as client:
        card = client.export_model(file, model)
    weight_lines = dict.fromkeys(
        f"It needs the weights of {requirement.repository}, with the SHA-256 {requirement.sha256}."
        for requirement in card.needs
        if requirement.repository
    )
    print_result(card, as_json, [f"Wrote {file}.", card.verdict, *weight_lines])
    files = dict.fromkeys(name for requirement in card.needs for name in requirement.files)
    print_warnings(f"it needs {name}, which is not in it. Publish that file beside it." for name in files)


@models_app.command("import")
def import_model(
    file: Annotated[Path, Argument(help="What `kinspace models export` wrote.")],
    activate: Activate = True,
    wait: Wait = False,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Add an exported model to the collection, and make it active."""
    with open_client(collection) as client:
        model = client.import_model(file, activate=activate, wait=wait)
    print_result(model, as_json, [f"Model {model.number} is {model.state}.", model.verdict])
    print_warnings(model.warnings)


@models_app.command("compare")
def compare_models(
    first: Number,
    second: Number,
    images: Annotated[list[str] | None, Argument(help="Names of images whose neighbours to show.")] = None,
    sample: Annotated[int, Option(min=0, help="How many images to show if none is named.")] = 8,
    k: Annotated[int, Option("-k", min=1, help="How many neighbours of each.")] = 5,
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page with thumbnails.")] = None,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Show two models side by side: their metrics, and the neighbours of some images."""
    with open_client(collection) as client:
        result = client.compare(first, second, images or [], sample=sample, k=k, html=out)
    print_result(result, as_json, format_comparison(result))
    print_warnings(result.warnings)
    if out:
        print_message(f"Wrote {out}.")


@app.command("activate")
def activate_model(
    number: Number,
    wait: Wait = False,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Activate a model. It first places the images that it has not placed yet."""
    with open_client(collection) as client:
        model = client.activate(number, wait=wait)
    print_result(model, as_json, [f"Model {model.number} is {model.state}."])


@app.command("report")
def write_report(
    out: Annotated[Path, Option(help="The page's file, or a directory for it.")] = Path("report.html"),
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Print the active model's held-out metrics, and write its report."""
    html_path = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    with open_client(collection) as client:
        result = client.report(html=html_path)
    print_result(
        result,
        as_json,
        [result.verdict, "", *format_score_table({score.name: score for score in result.methods})],
    )
    print_message(f"Wrote {html_path}, and its tables in {html_path.with_name('tables')}.")


@app.command("status")
def show_status(collection: Collection = "default", as_json: Json = False) -> None:
    """Count the collection's images, and show its model and training."""
    with open_client(collection) as client:
        result = client.status()
    print_result(result, as_json, format_status(result))


@app.command("collections")
def list_collections(collection: Collection = "default", as_json: Json = False) -> None:
    """List the collections."""
    with open_client(collection) as client:
        result = client.collections()
    print_result(
        result,
        as_json,
        format_table(
            [("collection", "images", "model"), *((info.name, info.images, info.model) for info in result)]
        ),
    )


@app.command("tag")
def tag_images(
    labels: Annotated[
        Path | None, Argument(help="A table of images and their tags. Without it, nothing is learned.")
    ] = None,
    names: Names = None,
    recipe: Recipe = "default",
    out: Annotated[
        Path | None, Option(help="Write every image's tags to this .csv, .parquet or .xlsx.")
    ] = None,
    wait: Wait = False,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Learn tags from a few labelled images, tag all the others, and print held-out precision and recall."""
    if out:
        workflows.get_tag_format(out)
    with open_client(collection) as client:
        training = labels and client.tag(labels, recipe, names=names, wait=wait or out is not None)
        if training and training.state != "done":
            return print_result(
                training, as_json, [f"Training {training.id} has started. `kinspace status` follows it."]
            )
        model = (training and training.tagger) or client.tags()
        if out:
            client.export_tags(out)
    metrics_by_heading = {
        "precision": "precision",
        "recall": "recall",
        "average precision": "average_precision",
    }
    rows = [
        (
            score.tag,
            score.positives,
            score.negatives,
            *(format_metric(score, name) for name in metrics_by_heading.values()),
        )
        for score in model.held_out
    ]
    headline = (
        f"Tag model {model.number} ({model.kernel}, C = {model.C:g}) has tagged {model.tagged:,} images. "
        f"Held out, among {model.labelled:,} labelled ones:"
    )
    print_result(
        model, as_json, [headline, *format_table([("tag", "with", "without", *metrics_by_heading), *rows])]
    )
    print_warnings(model.warnings)
    if out:
        print_message(f"Wrote {out}.")


@app.command("evaluate")
def evaluate_model(
    file: Annotated[Path, Argument(help="New coordinates, answers or ratings of the collection's images.")],
    kind: Annotated[
        Literal["coords", "answers", "similarities", "distances"] | None,
        Option(help="What the file holds, if that is ambiguous. Ratings always need it."),
    ] = None,
    model: Annotated[int | None, Option(min=1, help="By default, the active one.")] = None,
    order: Order = None,
    choice: Choice = None,
    columns: Columns = None,
    where: Where = None,
    names: Names = None,
    first_index: FirstIndex = None,
    measure: Measure = None,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Score a model and the baselines on new judgments. Judgments that it trained on are excluded."""
    options = build_import_options(
        columns, where, order=order, choice=choice, names=names, first_index=first_index, measure=measure
    )
    with open_client(collection) as client:
        result = client.evaluate(file, kind=kind, model=model, **options)
    print_result(result, as_json, _format_evaluation(result))
    print_warnings(result.warnings)


def _format_evaluation(result: model_schemas.Evaluation) -> Iterator[str]:
    for scored in filter(None, (result, result.on_trained_images)):
        yield from _format_scores(scored, result.model)
    yield "Brackets hold 95% confidence intervals, from resampling the images."
    noun = {"coords": "Rows", "answers": "Triplets"}.get(result.kind, "Pairs")
    for exclusion in result.left_out:
        images = f" ({format_list(exclusion.images, _MAX_LISTED_IMAGES)})" if exclusion.images else ""
        yield f"{noun} left out: {exclusion.judgments:,}, as {exclusion.cause}{images}."
    if not result.left_out:
        yield "Nothing was left out."


def _format_scores(scored: model_schemas.Scored, model_number: int) -> Iterator[str]:
    scores = {f"model {model_number}": scored.score} | {score.name: score for score in scored.baselines}
    yield from (scored.summary, "", *format_score_table(scores), "")
    if dimension_rows := [
        (score.dimension, format_metric(score, "mae"), format_metric(score, "r2"))
        for score in scored.score.per_dimension
    ]:
        yield from (*format_table([("dimension", "MAE", "R²"), *dimension_rows]), "")
