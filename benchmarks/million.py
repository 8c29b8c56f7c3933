"""A million generated images on the cluster, compared with 10,000.

It measures search and its recall, FAISS, status, paging, adding one image, export, and placing every image under a
new model. The features are the 149 of `colour`, so that it takes minutes and a gigabyte. The images have no bytes to
decode.
"""

import os
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import faiss
import httpx
import numpy as np
import psutil
from generated import add_generated_images, format_image_name, parse_settings, wait_for_index
from harness import (
    create_http_client,
    create_temporary_directory,
    measure_median_ms,
    measure_usage,
    parse_data_directory,
    print_metric,
)
from sqlalchemy import text

import kinspace
from kinspace.core.settings import Settings
from kinspace.db.engine import Database

sys.path.insert(0, str(Path(__file__).parents[1] / "deploy"))
from stack import Stack

SMALL_COUNT, LARGE_COUNT, K, QUERY_COUNT = 10_000, int(os.environ.get("IMAGES", 1_000_000)), 10, 200
RECIPE = 'features = [{kind = "colour"}]\n'


def measure_common_operations(
    client: kinspace.Client, http: httpx.Client, image_count: int, files: list[Path]
) -> dict[str, float]:
    """Return the median milliseconds of each operation."""

    def fetch_page(page_index: int) -> None:
        http.get(
            "images", params={"after": format_image_name(page_index * image_count // 60)}
        ).raise_for_status()

    return {
        "status": measure_median_ms(lambda _: client.status(), 50),
        "a page of 100": measure_median_ms(fetch_page, 50),
        "adding one image, until it is placed": measure_median_ms(lambda index: client.add(files[index]), 20),
    }


def benchmark_search(client: kinspace.Client, positions: np.ndarray) -> None:
    queries, exact_index = (
        np.random.default_rng(1).integers(len(positions), size=QUERY_COUNT + 1),
        faiss.IndexFlatL2(8),
    )
    exact_index.add(positions)
    neighbours, max_squared_distances = {}, {}
    kinspace_ms = measure_median_ms(
        lambda index: neighbours.update(
            {index: client.neighbours(format_image_name(queries[index]), K).neighbours}
        ),
        QUERY_COUNT,
    )
    faiss_ms = measure_median_ms(
        lambda index: max_squared_distances.update(
            {index: exact_index.search(positions[queries[index], None], K + 1)[0][0, -1]}
        ),
        QUERY_COUNT,
    )
    print_metric("search by name over HTTP, ms", kinspace_ms, maximum=20)
    recall = np.mean(
        [
            hit.distance <= max_squared_distances[index] ** 0.5 * 1.0001
            for index in neighbours
            for hit in neighbours[index]
        ]
    )
    print_metric("  recall", recall, minimum=0.99)
    print_metric("  FAISS's exact index in this process, ms", faiss_ms)
    print_metric("  ratio", faiss_ms / kinspace_ms)


def get_database_size(settings: Settings) -> int:
    with closing(Database(settings)) as database, database.begin_read() as session:
        return session.scalar(text("SELECT pg_database_size(current_database())"))


def benchmark_action(label: str, stack: Stack, action: Callable[[], object]) -> None:
    """Print the duration of `action`, and the peak memory of Kinspace's largest process, excluding the servers."""
    roots = [psutil.Process(child.pid) for child in stack.processes.values()]
    with measure_usage(
        [process for root in roots for process in (root, *root.children(recursive=True))]
    ) as usage:
        action()
    print_metric(f"{label}, seconds", usage.seconds)
    print_metric("  largest process, MB", usage.max_process_mb)


def main() -> None:
    data_directory = parse_data_directory(__doc__)
    food_files = sorted((data_directory / "food/images").iterdir())
    with (
        create_temporary_directory() as directory,
        Stack(directory, native=True) as stack,
        kinspace.Client(url=stack.url, token=stack.token) as client,
        create_http_client(stack.url, stack.token) as http,
    ):
        settings = parse_settings(stack.servers.create_environment())
        client.run(
            data_directory / "rocks/images",
            coords=data_directory / "rocks/coords_train.csv",
            recipe=RECIPE,
            out=directory / "out",
        )
        positions = add_generated_images(settings, range(SMALL_COUNT), features=True)
        small_timings, small_database_size = (
            measure_common_operations(client, http, SMALL_COUNT, food_files[:30]),
            get_database_size(settings),
        )
        benchmark_action(f"export of {SMALL_COUNT:,}", stack, lambda: client.export(directory / "few.csv"))

        # Suspend the scheduler so that the index is built once, as for a new model, not updated for each image.
        scheduler = psutil.Process(stack.processes["scheduler"].pid)
        scheduler.suspend()
        positions = np.concatenate(
            [positions, add_generated_images(settings, range(SMALL_COUNT, LARGE_COUNT), features=True)]
        ).astype("f4")
        scheduler.resume()
        with measure_usage() as index_build:
            wait_for_index(settings)
        print_metric(f"building the index of {LARGE_COUNT:,}, seconds", index_build.seconds)
        print_metric(
            "bytes in Postgres for an image, 298 of them features",
            (get_database_size(settings) - small_database_size) / (LARGE_COUNT - SMALL_COUNT),
        )

        benchmark_search(client, positions)
        for label, milliseconds in measure_common_operations(
            client, http, LARGE_COUNT, food_files[30:60]
        ).items():
            print_metric(f"{label}, ms", milliseconds)
            print_metric(f"  over that at {SMALL_COUNT:,}", milliseconds / small_timings[label], maximum=2)
        benchmark_action(f"export of {LARGE_COUNT:,}", stack, lambda: client.export(directory / "many.csv"))
        benchmark_action(
            "training, placing all again and indexing", stack, lambda: client.train(f"seed = 1\n{RECIPE}")
        )
        images = client.status().images
        print_metric("  images that had to be decoded", images.total - images.placed, maximum=0)


if __name__ == "__main__":
    main()
