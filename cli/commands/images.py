"""Commands that add, watch, remove, retry, place and export images."""

import time
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Argument, Option, Typer

from ...core.validation import ExportContent
from ..descriptions import format_image_counts, format_source_errors
from ..options import Collection, Json, Prefix, Replace, Wait
from ..output import exit_on_failures, format_table, open_client, print_message, print_result, print_warnings

app = Typer()

Endpoint = Annotated[str | None, Option(metavar="URL", help="The bucket's S3 server, if it is not AWS.")]
Region = Annotated[str | None, Option(help="The bucket's region.")]
Profile = Annotated[
    str | None, Option(metavar="NAME", help="The server's AWS profile that may read the bucket.")
]

_EXPORT_CONTENT_HELP = (
    "placements: anchors where people put them, and the rest predicted. "
    "held-out: each anchor as predicted without it, beside its given position. "
    "predicted: the model's answer for every image, which for an anchor is in-sample. "
    "distances: the matrix between the placements."
)


@app.command("add")
def add_images(
    paths: Annotated[list[str], Argument(help="Image files, directories, or s3://BUCKET/PREFIX.")],
    prefix: Prefix = "",
    replace: Replace = False,
    wait: Wait = False,
    endpoint: Endpoint = None,
    region: Region = None,
    profile: Profile = None,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Add images. The active model places them, if there is one."""
    with open_client(collection) as client:
        result = client.add(
            paths,
            prefix=prefix,
            replace=replace,
            wait=wait,
            endpoint=endpoint,
            region=region,
            profile=profile,
        )
    counts = result.model_dump(exclude={"warnings"}) | {"failed": len(result.failed)}
    print_result(
        result,
        as_json,
        [
            ", ".join(
                f"{count:,} {outcome}" for outcome, count in counts.items() if count or outcome == "added"
            )
            + "."
        ],
    )
    print_warnings(result.warnings)
    exit_on_failures(result.failed)


@app.command("watch")
def watch_source(
    source: Annotated[str, Argument(metavar="PATH|s3://BUCKET/PREFIX")],
    prefix: Prefix = "",
    stop: Annotated[bool, Option("--stop", help="Stop watching it. Its images are kept.")] = False,
    prune: Annotated[
        bool, Option("--prune", help="Confirm that most or all of its files were deleted.")
    ] = False,
    copy: Annotated[
        bool, Option("--copy", help="Copy a bucket's images. By default they stay in place.")
    ] = False,
    endpoint: Endpoint = None,
    region: Region = None,
    profile: Profile = None,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Keep the collection synchronized with a directory or a bucket. With no server, this runs until Ctrl-C."""
    with open_client(collection) as client:
        if stop:
            client.unwatch(source)
            return print_result({"stopped": source}, as_json, [f"Stopped watching {source}."])
        is_standalone = client.alone
        watched = client.watch(
            source, prefix=prefix, prune=prune, copy=copy, endpoint=endpoint, region=region, profile=profile
        )
        suffix = " Its images stay in place." if watched.in_place else ""
        print_result(watched, as_json, [f"Watching {watched.location}.{suffix}"])
        reported_warnings: set[str] = set()
        counts = None
        with suppress(KeyboardInterrupt):
            while is_standalone:
                status = client.status()
                if status.images != counts:
                    print_message(format_image_counts(status.images))
                counts = status.images
                failures = (
                    [f"{image.image}: {image.cause}" for image in client.images("failed")]
                    if counts.failed
                    else []
                )
                warnings = {*format_source_errors(status), *failures, *status.warnings, status.blocked or ""}
                print_warnings(sorted(warnings - reported_warnings))
                reported_warnings = warnings
                time.sleep(1)


@app.command("remove")
def remove_images(
    names: Annotated[list[str], Argument(help="Stored images' names.")],
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Remove images, and delete the data that nothing else uses."""
    with open_client(collection) as client:
        result = client.remove(names)
    print_result(result, as_json, [f"{result.removed:,} removed."])


@app.command("retry")
def retry_images(wait: Wait = False, collection: Collection = "default", as_json: Json = False) -> None:
    """Retry every failed image."""
    with open_client(collection) as client:
        result = client.retry(wait=wait)
    print_result(result, as_json, [f"{result.images:,} tried again."])
    exit_on_failures(result.failed)


@app.command("place")
def place_images(
    images: Annotated[list[Path], Argument(help="Image files and directories.")],
    model: Annotated[
        Path | None, Option(metavar="FILE", help="An exported model, instead of the collection's.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write them to a .csv, .parquet, .xlsx, .npz or .mat.")
    ] = None,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Print images' coordinates. Nothing is stored."""
    # Placing with a model file needs no stored data, so no home is created in the user's directory.
    with (
        TemporaryDirectory() if model else nullcontext() as home,
        open_client(collection, home=home) as client,
    ):
        result = client.place(images, model=model, out=out)
    placements = result.placements
    rows = [
        (placement.image, *placement.coordinates.values(), placement.radius, placement.novelty)
        for placement in placements
    ]
    lines = format_table([("image", *placements[0].coordinates, "radius", "novelty"), *rows]) if rows else []
    print_result(result, as_json, [f"Wrote {len(rows):,} placements to {out}."] if out and rows else lines)
    print_warnings(dict.fromkeys(placement.warning for placement in placements))
    if novel_count := sum(placement.radius is None for placement in placements):
        print_warnings(
            [f"{novel_count} of {len(placements)} images have no radius: they are unlike every anchor."]
        )
    exit_on_failures(result.failed)


@app.command("export")
def export_file(
    file: Annotated[Path, Argument(help="Ends in .csv, .parquet, .xlsx, .npz or .mat.")],
    what: Annotated[ExportContent, Option(help=_EXPORT_CONTENT_HELP)] = "placements",
    model: Annotated[int | None, Option(help="A model's number. By default, the active one.")] = None,
    images: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this image. It may be repeated.")
    ] = None,
    names: Annotated[
        Path | None, Option(metavar="FILE", help="Only the images that this file lists, in its order.")
    ] = None,
    collection: Collection = "default",
    as_json: Json = False,
) -> None:
    """Write placements, predictions or distances to a file."""
    with open_client(collection) as client:
        result = client.export(file, what, model=model, images=images or None, names=names)
    print_result(result.model_dump(exclude_none=True), as_json, [f"Wrote {file}."])
    print_warnings([result.warning])
