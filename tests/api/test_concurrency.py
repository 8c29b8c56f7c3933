import asyncio
import threading
from contextlib import closing
from unittest.mock import patch

import httpx
import pytest

from kinspace.api import dependencies
from kinspace.api.server import create_server_app
from kinspace.core.settings import Settings
from kinspace.scheduler.runtime import create_runtime
from kinspace.service import inference
from kinspace.service.context import open_context
from kinspace.service.search import by_image

REQUEST_COUNT = 45


@pytest.mark.parametrize(
    ("route", "field", "module", "collections"),
    [
        ("search", "file", by_image, ["slow"]),
        ("place", "files", inference, ["slow"]),
        ("search", "file", by_image, [f"slow{index}" for index in range(9)]),
    ],
    ids=["search", "place", "several-collections"],
)
def test_blocked_collection_does_not_block_other_requests(tmp_path, route, field, module, collections):
    unblocked, get_collection = threading.Event(), module.get_collection

    def get_collection_after_unblocking(session, name):
        if name in collections:
            unblocked.wait()
        return get_collection(session, name)

    async def send_requests(http):
        def post_file(collection):
            return http.post(f"/v1/collections/{collection}/{route}", files={field: ("a.png", b"x")})

        blocked = [
            asyncio.create_task(post_file(collections[index % len(collections)]))
            for index in range(REQUEST_COUNT)
        ]
        try:
            # The timeout only turns a deadlock into a failure.
            async with asyncio.timeout(60):
                # Each pass of the event loop advances every request, until it waits for a thread.
                for _ in range(200):
                    await asyncio.sleep(0)
                assert (await http.get("/healthz")).status_code == 200
                assert (await post_file("other")).status_code == 404
                assert (await http.get(f"/v1/collections/{collections[0]}/status")).status_code == 404
            assert not any(task.done() for task in blocked)
        finally:
            unblocked.set()
        assert {response.status_code for response in await asyncio.gather(*blocked)} == {404}

    with (
        closing(open_context(Settings(home=tmp_path), create_runtime)) as context,
        patch.object(module, "get_collection", get_collection_after_unblocking),
        # One collection must not exhaust even a pool of 40 threads.
        patch.object(
            dependencies, "_MAX_THREADS", 40 if len(collections) == 1 else dependencies._MAX_THREADS
        ),
        patch.object(dependencies, "THREAD_QUOTA", 8),
    ):
        transport = httpx.ASGITransport(create_server_app(context))
        asyncio.run(send_requests(httpx.AsyncClient(transport=transport, base_url="http://localhost")))
