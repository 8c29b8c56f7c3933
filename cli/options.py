"""The options that several commands share, and their parsing."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Context, Option

Collection = Annotated[str, Option("--collection", "-c", help="The collection to work on.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Recipe = Annotated[
    str, Option(metavar="NAME|FILE.toml", help="What training tries. `kinspace recipes` lists the names.")
]
Prefix = Annotated[str, Option(help="Prepend this directory to each image's name.")]
Replace = Annotated[bool, Option("--replace", help="Overwrite a different image that has the same name.")]
Append = Annotated[
    bool, Option("--append", help="The judgments are independent of an earlier import's. All of them count.")
]
Supersede = Annotated[
    bool, Option("--supersede", help="The file corrects an earlier import, which no longer counts.")
]
Wait = Annotated[
    bool, Option("--wait", help="Wait for a server to finish the work. Embedded, it always waits.")
]
Dimensions = Annotated[
    int | None,
    Option(min=1, max=1000, help="For answers and ratings. By default, held-out judgments choose."),
]

# The options that say how to read a table.
Order = Annotated[
    Literal["anchor-near-far", "odd-last", "odd-first", "central-first"] | None,
    Option(help="Answers: what three unnamed columns mean."),
]
Choice = Annotated[
    Literal["item", "from-0", "from-1"] | None,
    Option(help="Answers: whether a choice is an image, or its position counted from 0 or 1."),
]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="ROLE=HEADING",
        help="The column that plays a role. Separate several headings with commas.",
    ),
]
Where = Annotated[
    list[str] | None, Option(metavar="COLUMN=VALUE", help="Read only the rows that have this value.")
]
Names = Annotated[
    Path | None, Option(help="A file that lists the images, if tables identify them by index or row.")
]
FirstIndex = Annotated[int | None, Option(min=0, max=1, help="The index of that file's first name.")]
Measure = Annotated[
    Literal["euclidean", "dot"] | None,
    Option(help="Coordinates: whether distance or the dot product measures similarity."),
]


def forward_options(context: Context, collection: str, as_json: bool) -> bool:
    """Forward `collection` and `as_json` to the subcommand as its defaults. Return True if there is a subcommand.

    Otherwise a `--collection` before the subcommand would be ignored, and a different collection modified.
    """
    context.default_map = {context.invoked_subcommand or "": {"collection": collection, "as_json": as_json}}
    return context.invoked_subcommand is not None


def build_import_options(
    columns: list[str] | None, where: list[str] | None, **other_options: Any
) -> dict[str, Any]:
    """Return the table options as keyword arguments for the client."""
    return {
        "columns": _parse_assignments("--column", columns),
        "where": _parse_assignments("--where", where),
    } | other_options


def _parse_assignments(option_name: str, assignments: list[str] | None) -> dict[str, str]:
    """Parse the NAME=VALUE arguments of `option_name`. Raise `BadParameter` for a malformed or repeated one."""
    values = {}
    for text in assignments or []:
        name, separator, value = text.partition("=")
        if not separator or name in values:
            raise BadParameter(f"{text!r}: give NAME=VALUE, and each name once.", param_hint=option_name)
        values[name] = value
    return values
