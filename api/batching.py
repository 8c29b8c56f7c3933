"""Batching of the requests that arrive while the previous batch is being processed."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

_MAX_BATCH_SIZE = 100
_BLOCKING_WAIT_SECONDS = 0.03


class RequestBatcher[T, R]:
    """Processes concurrent requests that have the same key in batches, on a thread pool.

    A single request is not delayed. Under load, a batch shares one transaction and its round trips. `process_batch`
    takes a key and its items, and returns a result or an exception for each item.
    """

    def __init__(self, process_batch: Callable[[str, Sequence[T]], Sequence[R | Exception]]) -> None:
        self._process_batch, self._executor = process_batch, ThreadPoolExecutor(32)
        self._queues: dict[
            str, tuple[deque[tuple[T, asyncio.Future[R | Exception]]], asyncio.Task[None]]
        ] = {}

    async def submit_items(self, key: str, items: Sequence[T]) -> list[R]:
        """Enqueue `items` under `key` and return their results in order. Raise the first exception among them."""
        if key not in self._queues:
            self._queues[key] = deque(), asyncio.create_task(self._drain_queue(key))
        pending = [(item, asyncio.get_running_loop().create_future()) for item in items]
        self._queues[key][0].extend(pending)
        results = []
        for _, future in pending:
            if isinstance(outcome := await future, Exception):
                raise outcome
            results.append(outcome)
        return results

    async def _drain_queue(self, key: str) -> None:
        queue = self._queues[key][0]
        while batch := [queue.popleft() for _ in range(min(len(queue), _MAX_BATCH_SIZE))]:
            try:
                outcomes = await self._run_batch(key, [item for item, _ in batch])
            except Exception as error:
                outcomes = [error] * len(batch)
            for (_, future), outcome in zip(batch, outcomes, strict=True):
                if not future.cancelled():
                    future.set_result(outcome)
            # Yield to the event loop, so that completed requests respond and new requests join the queue.
            for _ in range(3):
                await asyncio.sleep(0)
        del self._queues[key]

    async def _run_batch(self, key: str, items: Sequence[T]) -> Sequence[R | Exception]:
        future = self._executor.submit(self._process_batch, key, items)
        # Block the event loop briefly first, because two running threads would contend for the GIL.
        wait([future], _BLOCKING_WAIT_SECONDS)
        return future.result() if future.done() else await asyncio.wrap_future(future)
