"""Each feature through each interface, embedded and on the cluster, on 100 and on 3,600 food images.

A fifth of the images are anchors, with generated coordinates, and each interface adds another fifth. Each table cell
has the seconds, and the MB of the largest process, sampled five times a second. A query's time is the median of three
calls after a warm-up call.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from drivers import DRIVERS, Deployment
from harness import (
    compute_colour_coordinates,
    create_temporary_directory,
    measure_median_ms,
    measure_usage,
    parse_data_directory,
    symlink_files,
    write_coordinates,
)

sys.path.insert(0, str(Path(__file__).parents[1] / "deploy"))
from stack import Stack

IMAGE_COUNTS = (100, 3600)
SINGLE_RUN_FEATURES = ("add", "import", "train")


def measure_feature(action: Callable[[], object], is_single_run: bool, include_self: bool) -> str:
    """Return the seconds and peak memory of `action` as the text of a table cell."""
    with measure_usage(include_self=include_self) as usage:
        seconds = action() if is_single_run else measure_median_ms(lambda _: action(), 3) / 1000
    return f"{usage.seconds if is_single_run else seconds:.3g} s, {usage.max_process_mb:.0f}"


def measure_interfaces(deployment: Deployment, files: list[Path], query: Path) -> dict[str, dict[str, str]]:
    """Return the table cells by feature and interface."""
    directory, cells, random = deployment.directory, defaultdict(dict), np.random.default_rng(0)
    anchors, *partitions = (files[start::5] for start in range(5))
    colours = compute_colour_coordinates(anchors)

    def write_random_coordinates() -> Path:
        """Write different coordinates on each call, so that training reuses no cached result."""
        return write_coordinates(
            directory / "coords.csv", [file.name for file in anchors], random.normal(colours)
        )

    def measure_interface(interface: str, arguments: dict[str, list]) -> None:
        with DRIVERS[interface](deployment) as features:
            for name in filter(features.__contains__, arguments):
                cells[name][interface] = measure_feature(
                    partial(features[name], *arguments[name]),
                    name in SINGLE_RUN_FEATURES,
                    interface == "Python",
                )

    with deployment.create_client() as client:
        client.run(
            symlink_files(directory / "anchors", anchors),
            coords=write_random_coordinates(),
            out=directory / "out",
        )
    for interface, partition in zip(DRIVERS, partitions, strict=True):
        measure_interface(interface, {"add": [symlink_files(directory / interface, partition)]})
    with deployment.create_client() as client:
        names = pd.Index([file.name for file in files], name="image")
        client.import_metadata(pd.DataFrame({"shelf": np.arange(len(files)) % 10}, names))
    test_coords = write_coordinates(
        directory / "tests.csv",
        [file.name for file in partitions[0]],
        compute_colour_coordinates(partitions[0]),
    )
    for interface in DRIVERS:
        measure_interface(
            interface,
            {"import": [write_random_coordinates()], "train": [], "status": [], "evaluate": [test_coords]}
            | {name: [query] for name in ("place", "search by file", "explain")}
            | {name: [files[1].name] for name in ("search by name", "filtered search")}
            | {"export": [directory / "all.csv"], "report": [directory / "report.html"]},
        )
    return cells


def main() -> None:
    *files, query = sorted((parse_data_directory(__doc__) / "food/images").iterdir())
    for size in IMAGE_COUNTS:
        with create_temporary_directory() as directory:
            print(
                f"\nEmbedded, {size:,} images",
                _format_table(measure_interfaces(Deployment(directory), files[-size:], query)),
                sep="\n",
            )
        with create_temporary_directory() as directory, Stack(directory / "stack", native=True) as stack:
            deployment = Deployment(directory, stack.url, stack.token)
            print(
                f"\nOn the cluster, {size:,} images",
                _format_table(measure_interfaces(deployment, files[-size:], query)),
                sep="\n",
            )


def _format_table(cells: dict[str, dict[str, str]]) -> str:
    return pd.DataFrame(cells).T.fillna("-").to_string()


if __name__ == "__main__":
    main()
