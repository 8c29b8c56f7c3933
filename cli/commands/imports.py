"""Commands that import tables, list and undo imports, and list and erase respondents."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from ...core.validation import DEFAULT_VECTOR_SET
from ..descriptions import format_column_kinds, format_exclusions
from ..options import (
    Append,
    Choice,
    Collection,
    Columns,
    FirstIndex,
    Json,
    Measure,
    Names,
    Order,
    Supersede,
    Wait,
    Where,
    build_import_options,
    forward_options,
)
from ..output import format_table, open_client, print_message, print_result, print_warnings

app = Typer(name="import", help="Import judgments, groups, features and metadata.", no_args_is_help=True)

Tables = Annotated[list[Path], Argument(help="CSV, TSV, xlsx, Parquet, npy, npz or MATLAB files.")]
ReplaceAll = Annotated[bool, Option("--replace", help="Set the collection's earlier judgments aside.")]

history_app = Typer()
imports_app = Typer(name="imports", invoke_without_command=True)
respondents_app = Typer(name="respondents", invoke_without_command=True)
history_app.add_typer(imports_app)
history_app.add_typer(respondents_app)


@app.command("coords")
def import_coords(
    files: Tables,
    names: Names = None,
    measure: Measure = None,
    append: Append = False,
    supersede: Supersede = False,
    replace: ReplaceAll = False,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Import coordinates: a column of image names, and one for each dimension."""
    _import_judgments(
        "coords",
        files,
        collection,
        as_json,
        append=append,
        supersede=supersede,
        replace=replace,
        names=names,
        measure=measure,
    )


@app.command("answers")
def import_answers(
    files: Tables,
    order: Order = None,
    choice: Choice = None,
    columns: Columns = None,
    where: Where = None,
    names: Names = None,
    first_index: FirstIndex = None,
    append: Append = False,
    supersede: Supersede = False,
    replace: ReplaceAll = False,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Import triplets, choices, odd ones out or rankings. Only what is new is added."""
    options = build_import_options(
        columns, where, order=order, choice=choice, names=names, first_index=first_index
    )
    _import_judgments(
        "answers", files, collection, as_json, append=append, supersede=supersede, replace=replace, **options
    )


@app.command(
    "similarities", help="Import ratings in which higher is more alike: a matrix, or a list of pairs."
)
@app.command("distances", help="Import ratings in which lower is more alike: a matrix, or a list of pairs.")
def import_ratings(
    context: Context,
    files: Tables,
    columns: Columns = None,
    where: Where = None,
    names: Names = None,
    first_index: FirstIndex = None,
    append: Append = False,
    supersede: Supersede = False,
    replace: ReplaceAll = False,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Import similarities or distances, according to the name that the command was invoked by."""
    options = build_import_options(columns, where, names=names, first_index=first_index)
    _import_judgments(
        context.info_name,
        files,
        collection,
        as_json,
        append=append,
        supersede=supersede,
        replace=replace,
        **options,
    )


@app.command("groups")
def import_groups(
    files: Tables,
    names: Names = None,
    replace: Annotated[bool, Option("--replace", help="Drop the collection's earlier groups.")] = False,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Import groups that validation holds out together: a column of image names, and one of groups."""
    with open_client(collection) as client:
        result = client.import_groups(files, names=names, replace=replace)
    print_result(result, as_json, [f"Imported {result.rows:,} rows. There are {result.groups:,} groups."])


@app.command("features")
def import_features(
    files: Tables,
    name: Annotated[str, Option(help="The name of these features in recipes.")] = DEFAULT_VECTOR_SET,
    names: Names = None,
    replace: Annotated[bool, Option("--replace", help="Drop the earlier vectors of this name.")] = False,
    wait: Wait = False,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Import your own vectors, for `train --recipe imported`: a row for each image."""
    with open_client(collection) as client:
        result = client.import_features(files, name=name, names=names, replace=replace, wait=wait)
    summary = f'Read {result.rows:,} vectors of {result.columns:,} numbers into "{result.name}"'
    print_result(result, as_json, [f"{summary}: {result.added:,} new, {result.corrected:,} corrected."])
    print_warnings(result.warnings)


@app.command("metadata")
def import_metadata(
    files: Tables,
    names: Names = None,
    text: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Keep this column as text. It may be repeated.")
    ] = None,
    skip_missing: Annotated[bool, Option("--skip-missing", help="Skip rows that name no image.")] = False,
    replace: Annotated[bool, Option("--replace", help="Drop the collection's earlier metadata.")] = False,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Attach columns to images, for `search --where` and `--distinct`."""
    with open_client(collection) as client:
        result = client.import_metadata(
            files, names=names, replace=replace, text=text or (), skip_missing=skip_missing
        )
    skipped = f", and skipped {result.skipped:,} that name no image" if result.skipped else ""
    lines = [
        f"Imported {result.rows:,} rows{skipped}.",
        f"The columns are: {format_column_kinds(result.columns)}.",
    ]
    print_result(result, as_json, lines)
    print_warnings(result.warnings)


@imports_app.callback()
def list_imports(context: Context, collection: Collection = "default", as_json: Json = False) -> None:
    """List the imports of coordinates, answers and ratings, or undo one.

    Groups, features and metadata are not listed. To undo one, import what should remain with --replace.
    """
    if forward_options(context, collection, as_json):
        return
    with open_client(collection) as client:
        result = client.imports()
    rows = [
        (
            import_info.id,
            f"{import_info.time.astimezone():%Y-%m-%d %H:%M}",
            import_info.kind,
            import_info.file,
            import_info.rows,
            import_info.images,
            import_info.state if import_info.by is None else f"{import_info.state} by {import_info.by}",
        )
        for import_info in result
    ]
    print_result(
        result, as_json, format_table([("import", "time", "kind", "file", "rows", "images", "state"), *rows])
    )


@imports_app.command("undo")
def undo_import(
    id: Annotated[int, Argument(help="From `kinspace imports`.")],
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Revert the judgments to what they would be without this import. Existing models do not change."""
    with open_client(collection) as client:
        result = client.undo_import(id)
    lines = [f"Undid import {id} ({result.undone.file}). There are {result.anchors:,} anchors."]
    if result.restored:
        lines.append(f"These imports count again: {', '.join(map(str, result.restored))}.")
    print_result(result, as_json, lines)
    print_message(
        "Existing models have not changed. `kinspace train` makes one from the judgments as they are now."
    )


@respondents_app.callback()
def list_respondents(context: Context, collection: Collection = "default", as_json: Json = False) -> None:
    """List the respondents who gave answers or ratings, or erase one."""
    if forward_options(context, collection, as_json):
        return
    with open_client(collection) as client:
        result = client.respondents()
    rows = [
        (respondent.id, respondent.answers, "yes" if respondent.excluded else "no") for respondent in result
    ]
    print_result(result, as_json, format_table([("respondent", "answers", "excluded"), *rows]))


@respondents_app.command("erase")
def erase_respondent(
    id: Annotated[str, Argument(help="From `kinspace respondents`.")],
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Erase one respondent's answers and id from the collection. This cannot be undone."""
    with open_client(collection) as client:
        result = client.erase_respondent(id)
    lines = [f"Erased the respondent and {result.answers:,} answers. There are {result.anchors:,} anchors."]
    lines += [f"Training {training} was cancelled." for training in result.cancelled]
    print_result(result, as_json, lines)
    print_message(
        "Existing models hold no id, but keep what they learned. `kinspace train` makes one without it."
    )
    print_message("Importing a file that has these answers would bring them back.")
    print_warnings(result.warnings)


def _import_judgments(kind: Any, files: list[Path], collection: str, as_json: bool, **options: Any) -> None:
    with open_client(collection) as client:
        result = client.import_table(kind, files, **options)
    if kind == "coords":
        summary = f"Imported {result.rows:,} rows in {len(result.dimensions)} dimensions"
    else:
        summary = f"Read {result.rows:,} {kind}, of which {result.added:,.0f} are new"
    print_result(result, as_json, [f"{summary}. There are {result.anchors:,} anchors."])
    print_warnings([*result.warnings, *format_exclusions(result.excluded)])
