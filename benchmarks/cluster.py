"""A cluster on one machine, servers included: latency, bulk ingestion, scaling, and resource use per image.

In the scaling runs, each worker has one process for imports and grid searches.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import psycopg2
import redis
from harness import (
    create_http_client,
    create_temporary_directory,
    measure_usage,
    parse_data_directory,
    print_metric,
    write_coordinates,
)

import kinspace

sys.path.insert(0, str(Path(__file__).parents[1] / "deploy"))
from stack import Stack

ANCHOR_COUNT, BULK_IMAGE_COUNT, SCALING_IMAGE_COUNT = 1200, 1500, 800
GRID_RECIPE = """folds = 5
features = [{kind = "colour-histogram", bins = [3, 4, 6, 8]}]
learners = [{kind = "svr", gamma = [0.1, 0.3, 1], C = [0.3, 1, 3]}]
"""
_seeds = itertools.count()


def import_random_coordinates(client: kinspace.Client, directory: Path, anchors: list[Path]) -> None:
    """Import different generated coordinates on each call, so that training reuses no cached result."""
    values = np.random.default_rng(next(_seeds)).normal(size=(len(anchors), 8))
    client.import_coords(write_coordinates(directory / "coords.csv", [file.name for file in anchors], values))


def train_model(client: kinspace.Client, directory: Path, anchors: list[Path]) -> kinspace.Client:
    client.add(anchors)
    import_random_coordinates(client, directory, anchors)
    client.train()
    return client


@contextmanager
def run_cluster(directory: Path, **options: int) -> Iterator[tuple[Stack, kinspace.Client]]:
    with (
        Stack(directory, native=True, **options) as stack,
        kinspace.Client(url=stack.url, token=stack.token) as client,
    ):
        yield stack, client


def measure_latency(stack: Stack, files: Iterator[Path], should_continue: Callable[[int], bool]) -> float:
    """Return the median milliseconds from the start of an upload to the first search that finds the image.

    Uploads continue while `should_continue(upload_count)` is true.
    """
    seconds = []
    with create_http_client(stack.url, stack.token) as http:
        while should_continue(len(seconds)):
            file, start = next(files), time.perf_counter()
            http.post("/images", files={"files": (file.name, file.read_bytes())}).raise_for_status()
            while not http.get(f"/neighbours/{file.name}").is_success:
                time.sleep(0.01)
            seconds.append(time.perf_counter() - start)
            time.sleep(0.2)
    return 1000 * statistics.median(seconds)


def read_usage_counters(stack: Stack) -> dict[str, float]:
    """Return the cumulative CPU time of each service, Postgres's data and WAL sizes, and Redis's command count."""
    totals = {}
    for process in psutil.Process().children(recursive=True):
        name = {"postgres": "Postgres", "redis-server": "Redis", "minio": "MinIO"}.get(process.name())
        command_line = " ".join(process.cmdline())
        name = name or next(
            (role for role in ("serve", "scheduler", "worker") if role in command_line), "others"
        )
        totals[f"{name}, processor ms"] = totals.get(f"{name}, processor ms", 0) + 1000 * sum(
            process.cpu_times()[:4]
        )
    totals.pop("others, processor ms", None)
    settings = stack.servers.create_environment()
    with psycopg2.connect(settings["KINSPACE_DATABASE_URL"]) as connection, connection.cursor() as cursor:
        cursor.execute("SELECT pg_database_size(current_database()), pg_current_wal_lsn() - '0/0'")
        stored_bytes, wal_bytes = cursor.fetchall()[0]
    command_count = redis.Redis.from_url(settings["KINSPACE_BROKER_URL"]).info()["total_commands_processed"]
    return totals | {
        "Postgres, kB stored": stored_bytes / 1000,
        "Postgres, kB of log": float(wal_bytes) / 1000,
        "Redis, commands": command_count,
    }


def benchmark_single_worker(directory: Path, files: list[Path]) -> None:
    anchors, bulk, single_uploads = files[:300], files[300 : 300 + BULK_IMAGE_COUNT], iter(files[3700:])
    with kinspace.Client(home=directory / "home") as client:
        train_model(client, directory, anchors)
        with measure_usage() as embedded:
            client.add(bulk)
    with run_cluster(directory / "stack") as (stack, client):
        train_model(client, directory, anchors)
        print_metric(
            "upload to searchable when idle, ms",
            measure_latency(stack, single_uploads, lambda upload_count: upload_count < 30),
            maximum=250,
        )
        before = read_usage_counters(stack)
        with measure_usage() as cluster:
            client.add(bulk)
        after = read_usage_counters(stack)
        print_metric("bulk ingest embedded, images a second", BULK_IMAGE_COUNT / embedded.seconds)
        print_metric("  on the cluster", BULK_IMAGE_COUNT / cluster.seconds)
        print_metric("  ratio", embedded.seconds / cluster.seconds, minimum=0.7)
        for name, total in after.items():
            print_metric(f"for one image of that: {name}", (total - before[name]) / BULK_IMAGE_COUNT)

        client.add(files[300 + BULK_IMAGE_COUNT : 3000], wait=False)
        import_latency = measure_latency(
            stack, single_uploads, lambda upload_count: client.status().images.waiting > 0
        )
        print_metric("upload to searchable during an import, ms", import_latency, maximum=1000)
        import_random_coordinates(client, directory, files[:ANCHOR_COUNT])
        client.train(wait=False)
        training_latency = measure_latency(
            stack, single_uploads, lambda upload_count: client.status().training.state != "done"
        )
        print_metric("upload to searchable during a grid, ms", training_latency, maximum=1000)


def measure_scaling(directory: Path, files: list[Path], worker_count: int) -> dict[str, float]:
    """Return the seconds that each workload takes on `worker_count` workers."""
    anchors, first_batch, second_batch = (
        files[:300],
        files[300 : 300 + SCALING_IMAGE_COUNT],
        files[300 + SCALING_IMAGE_COUNT : 300 + 2 * SCALING_IMAGE_COUNT],
    )
    with run_cluster(directory / f"stack{worker_count}", workers=worker_count, concurrency=1) as (_, client):
        train_model(client, directory, anchors)
        with measure_usage() as ingest:
            client.add(first_batch)

        with pause_workers():
            client.add(second_batch, wait=False)
        with measure_usage() as backlog:
            while client.status().images.waiting:
                time.sleep(0.2)

        import_random_coordinates(client, directory, anchors)
        client.train(GRID_RECIPE.replace("C = [0.3, 1, 3]", "C = 9"))
        with measure_usage() as grid:
            client.train(GRID_RECIPE)
    return {"ingest": ingest.seconds, "ingest of a stored backlog": backlog.seconds, "a grid": grid.seconds}


@contextmanager
def pause_workers() -> Iterator[None]:
    nodes = [
        process
        for process in psutil.Process().children(recursive=True)
        if "kinspace.worker.celery_worker" in process.cmdline()
    ]
    for node in nodes:
        node.suspend()
    yield
    for node in nodes:
        node.resume()


def main() -> None:
    files = sorted((parse_data_directory(__doc__) / "food/images").iterdir())
    with create_temporary_directory() as directory:
        benchmark_single_worker(directory, files)
        one_worker_seconds, two_worker_seconds = (
            measure_scaling(directory, files, worker_count) for worker_count in (1, 2)
        )
    for workload, seconds in one_worker_seconds.items():
        print_metric(f"{workload} on one worker, seconds", seconds)
        print_metric(
            "  two workers over one",
            seconds / two_worker_seconds[workload],
            minimum=1.8 if workload == "a grid" else 1.5,
        )


if __name__ == "__main__":
    main()
