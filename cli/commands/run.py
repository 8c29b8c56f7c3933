"""The `run` and `demo` commands, which go from images and judgments to placements and a report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

from ...core.schemas import models
from .. import demo_data
from ..descriptions import format_exclusions
from ..options import (
    Append,
    Choice,
    Collection,
    Columns,
    Dimensions,
    FirstIndex,
    Json,
    Measure,
    Names,
    Order,
    Prefix,
    Recipe,
    Replace,
    Supersede,
    Where,
    build_import_options,
)
from ..output import exit_on_failures, open_client, print_message, print_result, print_warnings

app = Typer()


@app.command("run")
def run_workflow(
    images: Annotated[list[Path], Argument(help="Image files and directories.")],
    coords: Annotated[Path | None, Option(help="A table of coordinates for some of the images.")] = None,
    answers: Annotated[Path | None, Option(help="Or people's answers, such as triplets.")] = None,
    similarities: Annotated[Path | None, Option(help="Or ratings in which higher is more alike.")] = None,
    distances: Annotated[Path | None, Option(help="Or ratings in which lower is more alike.")] = None,
    groups: Annotated[Path | None, Option(help="A table of images and groups to hold out together.")] = None,
    recipe: Recipe = "default",
    dimensions: Dimensions = None,
    out: Annotated[Path, Option(help="The directory for the placements and the report.")] = Path(
        "kinspace-out"
    ),
    prefix: Prefix = "",
    replace: Replace = False,
    append: Append = False,
    supersede: Supersede = False,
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
    """Add images, train on a table of judgments, and write placements and a report."""
    tables = {"coords": coords, "answers": answers, "similarities": similarities, "distances": distances}
    if sum(table is not None for table in tables.values()) != 1:
        raise BadParameter("give exactly one of --coords, --answers, --similarities and --distances.")
    options = tables | build_import_options(
        columns, where, order=order, choice=choice, names=names, first_index=first_index, measure=measure
    )
    with open_client(collection) as client:
        result = client.run(
            images,
            groups=groups,
            recipe=recipe,
            dimensions=dimensions,
            out=out,
            prefix=prefix,
            replace=replace,
            append=append,
            supersede=supersede,
            **options,
        )
    _print_run_result(result, as_json)


@app.command("demo")
def run_demo(
    directory: Annotated[Path, Argument(help="Where the images and results go.")] = Path("kinspace-demo"),
    collection: Collection = "demo",
    as_json: Json = False,
) -> None:
    """Generate sample images and coordinates, and run on them."""
    samples = demo_data.write_samples(directory)
    print_message(f"Generated pebbles in {samples.images}, and coordinates for some in {samples.coords}.")
    with open_client(collection) as client:
        result = client.run(samples.images, coords=samples.coords, out=directory / "out")
    _print_run_result(result, as_json)


def _print_run_result(result: models.RunResult, as_json: bool) -> None:
    model, out = result.model, Path(result.out)
    placements_file = "" if model.state == "kept" else f"{out / 'placements.csv'}, "
    lines = [
        f"Placed {result.placed:,} images with model {model.number}, trained on {model.anchors:,} anchors.",
        model.verdict,
        f"Wrote {placements_file}{out / 'report.json'}, {out / 'report.html'} and {out / 'tables'}.",
    ]
    print_result(result, as_json, lines)
    if result.images.skipped:
        print_message(f"Skipped {result.images.skipped:,} hidden or other files that are not images.")
    print_warnings(
        [*format_exclusions(result.excluded), *model.warnings, None if model.learned else model.verdict]
    )
    print_warnings(result.images.warnings)
    exit_on_failures(result.images.failed)
