"""A bounded line of work for threads, beside the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from manyslot.server.errors import ApiError

Value = TypeVar("Value")


class WorkLine:
    def __init__(self, subject: str, *, threads: int, most_jobs: int) -> None:
        self._subject = subject
        self._threads = ThreadPoolExecutor(threads, subject)
        # Work waits here and not in the executor's queue, so that a cancelled request leaves nothing behind.
        self._free_threads = asyncio.Semaphore(threads)
        self._most_jobs = most_jobs
        self._jobs = 0

    async def run(self, work: Callable[[], Value]) -> Value:
        if self._jobs >= self._most_jobs:
            raise ApiError(503, f"The server is already working on {self._jobs:,} {self._subject}. Try again shortly.")
        self._jobs += 1
        try:
            await self._free_threads.acquire()
            running = asyncio.get_running_loop().run_in_executor(self._threads, work)
            running.add_done_callback(lambda _: self._free_threads.release())
            return await asyncio.shield(running)
        finally:
            self._jobs -= 1
