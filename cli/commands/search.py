"""Commands that search, explain a placement, and manage search tokens."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Context, FileText, Option, Typer

from ...core import limits
from ...core.schemas import metrics
from ...core.schemas import search as search_schemas
from ...core.validation import is_path
from ..options import Collection, Json, forward_options
from ..output import exit_on_failures, format_table, open_client, print_message, print_result, print_warnings

app = Typer()
tokens_app = Typer(name="tokens")

_TARGET_TEMPLATES = {
    "position": "Its distance from the centre",
    "dimension": "{}",
    "tag": "Its score for the tag {}",
    "likeness": "Its likeness to {}",
}


@app.command("search")
def search_images(
    images: Annotated[
        list[str] | None,
        Argument(metavar="FILE|NAME...", help="An image file, or else one or more stored images' names."),
    ] = None,
    k: Annotated[int, Option("-k", min=1, max=limits.MAX_NEIGHBOURS, help="How many to find.")] = 5,
    where: Annotated[
        list[str] | None,
        Option(metavar="CONDITION", help="On metadata: colour=red,blue or price=10..20. It may be repeated."),
    ] = None,
    distinct: Annotated[
        str | None, Option(metavar="COLUMN", help="Only the nearest image for each value in this column.")
    ] = None,
    tag: Annotated[
        list[str] | None, Option(help="Only images that have this tag. It may be repeated.")
    ] = None,
    region: Annotated[
        str | None,
        Option(metavar="L,T,R,B|MASK", help="Search by a box, in pixels, or by the white of a mask image."),
    ] = None,
    names: Annotated[
        FileText | None, Option(encoding="utf-8-sig", help="A file of stored images' names, one per line.")
    ] = None,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Find the stored images that people would judge most similar."""
    queries, is_batch = images or [], names is not None or len(images or []) > 1
    if not (queries or is_batch) or (is_batch and region is not None):
        raise BadParameter("give one image or, without --region, several stored images' names.")
    filters: dict[str, Any] = {"tags": tag or (), "where": where or (), "distinct": distinct}
    with open_client(collection) as client:
        if is_batch:
            searches = client.neighbours_of([*queries, *_read_names(names)], k, **filters)
            print_result(searches, as_json, _format_hits(searches.results, with_query=True))
            print_warnings(_list_warnings(searches.results))
            return exit_on_failures(searches.failed)
        if region is not None:
            result = client.search_region(queries[0], region, k, **filters)
        else:
            result = (client.search if is_path(queries[0]) else client.neighbours)(queries[0], k, **filters)
    print_result(result, as_json, _format_hits([result], with_query=False))
    print_warnings([result.warning])


@app.command("explain")
def explain_image(
    image: Annotated[
        str, Argument(metavar="FILE|NAME", help="An image file, or else a stored image's name.")
    ],
    out: Annotated[Path | None, Option(metavar="FILE.png", help="Draw the heat map there.")] = None,
    dimension: Annotated[str | None, Option(help="Map what raises this dimension.")] = None,
    tag: Annotated[str | None, Option(help="Map what raises this tag's score.")] = None,
    like: Annotated[
        str | None, Option(metavar="FILE|NAME", help="Map what makes it like this image.")
    ] = None,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Show which regions of an image determine its placement."""
    with open_client(collection) as client:
        result = client.explain(image, dimension=dimension, tag=tag, like=like, out=out)
    lines = [
        f"{_TARGET_TEMPLATES[result.target].format(result.label)} is {result.value:.4g}.",
        f"The best box is {result.box}, whose cells add {result.box_score:.4g}.",
    ]
    print_result(
        result, as_json, [*lines, f"Wrote {out}: red raises it, and blue lowers it."] if out else lines
    )
    print_warnings([result.warning])
    if result.held:
        print_message(
            f"The map leaves out these blocks, which describe only the whole image: {', '.join(result.held)}."
        )


@tokens_app.callback(invoke_without_command=True)
def list_tokens(context: Context, collection: Collection = "default", as_json: Json = False) -> None:
    """List, create and revoke tokens that may only search."""
    if not forward_options(context, collection, as_json):
        with open_client(collection) as client:
            result = client.tokens()
        rows = [
            (
                token.id,
                token.label,
                f"{token.created:%Y-%m-%d %H:%M} UTC",
                "revoked" if token.revoked else "live",
            )
            for token in result
        ]
        print_result(result, as_json, format_table([("token", "label", "created", "state"), *rows]))


@tokens_app.command("create")
def create_token(
    label: Annotated[str, Argument(help="Who gets it.")] = "",
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Print a new token for searching this collection."""
    with open_client(collection) as client:
        result = client.create_token(label)
    print_result(result, as_json, [result.token])
    print_message(f"This is token {result.id}. It is not shown again.")


@tokens_app.command("revoke")
def revoke_token(
    number: Annotated[int, Argument(min=1, help="As `kinspace tokens` lists it.")],
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Revoke a token."""
    with open_client(collection) as client:
        result = client.revoke_token(number)
    print_result(result, as_json, [f"Token {result.id} is revoked."])


def _list_warnings(results: list[search_schemas.Neighbours]) -> Iterator[str]:
    """Yield the model's warning once, then each query's own."""
    warnings = [(result.query.image, result.warning) for result in results if result.warning]
    if any(warning.startswith(metrics.NOT_LEARNED_WARNING) for _, warning in warnings):
        yield metrics.NOT_LEARNED_WARNING
    for image, warning in warnings:
        if query_warning := warning.removeprefix(metrics.NOT_LEARNED_WARNING).strip():
            yield f"{image}: {query_warning}"


def _read_names(file: FileText | None) -> list[str]:
    try:
        return [line.strip() for line in file or () if line.strip()]
    except UnicodeDecodeError as error:
        raise BadParameter("the file is not UTF-8.", param_hint="--names") from error


def _format_hits(results: list[search_schemas.Neighbours], with_query: bool) -> Iterator[str]:
    hits = [(result.query.image, hit) for result in results for hit in result.neighbours]
    columns = list(dict.fromkeys(name for _, hit in hits for name in hit.metadata))
    rows = [
        ("query", "image", "distance", *columns),
        *(
            (query, hit.image, hit.distance, *(str(hit.metadata.get(name, "-")) for name in columns))
            for query, hit in hits
        ),
    ]
    return format_table([row[not with_query :] for row in rows])
