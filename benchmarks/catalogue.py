"""500 filtered searches a second over 100,000 images, while a cluster on the same cores imports photos.

The worker has one process for imports, which leaves a core for the API. Requests carry a search token. The load is
open-loop: requests are scheduled at random times, and latency is measured from the scheduled time.
"""

import asyncio
import json
import sys
import time
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import numpy as np
import pandas as pd
from generated import add_generated_images, format_image_name, parse_settings, wait_for_index
from harness import create_temporary_directory, measure_usage, parse_data_directory, print_metric

import kinspace
from kinspace.core.settings import Settings
from kinspace.storage.s3 import BucketStore, S3Client

sys.path.insert(0, str(Path(__file__).parents[1] / "deploy"))
from stack import Stack

IMAGE_COUNT, SEARCHES_PER_SECOND, DURATION_SECONDS, K, CONNECTION_COUNT = 100_000, 500, 15, 10, 64
CATEGORY_COUNT = 20
ROUTE = "/v1/collections/default/neighbours"


def draw_filters(random: np.random.Generator) -> list[str]:
    """Return random metadata filters that match one image in forty."""
    price = random.integers(100)
    return [f"category=c{random.integers(CATEGORY_COUNT)}", f"price={price}..{price + 100}"]


def build_request(random: np.random.Generator, name_count: int) -> tuple[str, bytes]:
    """Return the method and target, and the body, of a search request for `name_count` random images."""
    params = {"k": K, "distinct": "product", "where": draw_filters(random)}
    names = list(map(format_image_name, random.integers(IMAGE_COUNT, size=name_count)))
    if name_count == 1:
        return f"GET {ROUTE}/{names[0]}?{urlencode(params, doseq=True)}", b""
    return f"POST {ROUTE}", json.dumps(params | {"names": names}).encode()


async def generate_load(url: str, token: str, rate: float, seconds: float, name_count: int = 1) -> np.ndarray:
    """Send `rate` searches a second for `seconds`, and return each request's latency in milliseconds.

    It writes HTTP to the sockets directly, because a client library would use more CPU than the server.
    """
    address, random, connection_pool = urlsplit(url), np.random.default_rng(0), asyncio.Queue()
    headers = f"Host: {address.netloc}\r\nAuthorization: Bearer {token}\r\nContent-Type: application/json"
    for _ in range(CONNECTION_COUNT):
        connection_pool.put_nowait(await asyncio.open_connection(address.hostname, address.port))

    async def send_search(scheduled_time: float, request_line: str, body: bytes) -> float:
        reader, writer = await connection_pool.get()
        writer.write(
            f"{request_line} HTTP/1.1\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        response_head = await reader.readuntil(b"\r\n\r\n")
        response_body = await reader.readexactly(
            int(response_head.partition(b"content-length:")[2].split()[0])
        )
        connection_pool.put_nowait((reader, writer))
        assert response_body.count(b'"distance"') == K * name_count, response_body
        return 1000 * (time.perf_counter() - scheduled_time)

    requests, searches = (
        [build_request(random, name_count) for _ in range(round(rate * seconds / name_count))],
        [],
    )
    scheduled_times = time.perf_counter() + random.exponential(name_count / rate, len(requests)).cumsum()
    for scheduled_time, request in zip(scheduled_times.tolist(), requests, strict=True):
        await asyncio.sleep(scheduled_time - time.perf_counter())
        searches.append(asyncio.create_task(send_search(scheduled_time, *request)))
    return np.array(await asyncio.gather(*searches))


def fill_bucket(settings: Settings, files: list[Path]) -> str:
    """Upload `files` to a bucket, and return their prefix's URL."""
    bucket = BucketStore(S3Client(settings), "catalogue")
    for file in files:
        bucket.put(f"photos/{file.name}", file.read_bytes())
    return "s3://catalogue/photos"


def main() -> None:
    data_directory, random = parse_data_directory(__doc__), np.random.default_rng(1)
    names = list(map(format_image_name, range(IMAGE_COUNT)))
    table = pd.DataFrame(
        {
            "product": [f"p{index // 4}" for index in range(IMAGE_COUNT)],
            "category": [f"c{index}" for index in random.integers(CATEGORY_COUNT, size=IMAGE_COUNT)],
            "price": random.integers(20_000, size=IMAGE_COUNT) / 100,
        },
        index=pd.Index(names, name="image"),
    )
    with (
        create_temporary_directory() as directory,
        Stack(
            directory, concurrency=1, native=True, variables={"KINSPACE_ALLOWED_SOURCES": "s3://catalogue"}
        ) as stack,
        kinspace.Client(url=stack.url, token=stack.token) as client,
    ):
        client.run(
            data_directory / "rocks/images",
            coords=data_directory / "rocks/coords_train.csv",
            out=directory / "out",
        )
        add_generated_images(
            settings := parse_settings(stack.servers.create_environment()), range(IMAGE_COUNT)
        )
        with measure_usage() as metadata_import:
            client.import_metadata(table)
        print_metric("Seconds to import the metadata", metadata_import.seconds)
        token = client.create_token().token
        with measure_usage() as first_search:
            client.neighbours(names[0], where=draw_filters(random), distinct="product")
        print_metric("Seconds for a process's first filtered search", first_search.seconds)
        wait_for_index(settings)

        with measure_usage() as batch_search:
            client.neighbours_of(names[:5000], K, where=draw_filters(random), distinct="product")
        print_metric("Searches a second, 1,000 names a request", 5000 / batch_search.seconds)
        print_metric(
            "One at a time: median, ms", np.median(asyncio.run(generate_load(stack.url, token, 20, 3)))
        )
        idle_latencies = asyncio.run(
            generate_load(stack.url, token, SEARCHES_PER_SECOND, DURATION_SECONDS / 2)
        )
        print_metric(
            f"{SEARCHES_PER_SECOND} a second, one a request, with no import: 95th percentile, ms",
            np.percentile(idle_latencies, 95),
        )

        client.watch(fill_bucket(settings, sorted((data_directory / "food/images").iterdir())))
        while client.status().images.placed < IMAGE_COUNT + 400:
            time.sleep(0.2)
        print("During an import from a bucket")
        for rate, names_per_request in (
            (SEARCHES_PER_SECOND, 5),
            (SEARCHES_PER_SECOND, 1),
            (SEARCHES_PER_SECOND / 2, 1),
        ):
            before = client.status().images
            busy_latencies = asyncio.run(
                generate_load(stack.url, token, rate, DURATION_SECONDS, names_per_request)
            )
            after = client.status().images
            assert after.waiting, "the import finished before the load test did"
            print_metric(
                f"{rate:g} a second, {names_per_request} a request: median, ms", np.median(busy_latencies)
            )
            print_metric("  95th percentile, ms", np.percentile(busy_latencies, 95), maximum=50)
            print_metric(
                "  images placed a second meanwhile", (after.placed - before.placed) / DURATION_SECONDS
            )


if __name__ == "__main__":
    main()
