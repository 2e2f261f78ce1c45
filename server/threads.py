"""Bounded queues of work for threads, so that the event loop never waits for a long text."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Final, TypeVar

from manyslot.server.errors import ApiError

INLINE_CHARACTERS: Final = 1024  # shorter work costs less than the hop to a thread
ORDINARY_CHARACTERS: Final = 1 << 18  # longer work waits in a queue of its own

Value = TypeVar("Value")


class WorkQueue:
    def __init__(self, subject: str, *, threads: int, most_tasks: int) -> None:
        self._subject = subject
        self._threads = ThreadPoolExecutor(threads, subject)
        # Work waits here and not in the executor's queue, so that a cancelled request leaves nothing behind.
        self._free_threads = asyncio.Semaphore(threads)
        self._most_tasks = most_tasks
        self._tasks = 0

    async def run(self, work: Callable[[], Value]) -> Value:
        if self._tasks >= self._most_tasks:
            raise ApiError(503, f"The server is already working on {self._tasks:,} {self._subject}. Try again shortly.")
        self._tasks += 1
        try:
            await self._free_threads.acquire()
            running = asyncio.get_running_loop().run_in_executor(self._threads, work)
            running.add_done_callback(lambda _: self._free_threads.release())
            return await asyncio.shield(running)
        finally:
            self._tasks -= 1


class Threads:
    """Work on text, whose `size` is in characters or tokens."""

    def __init__(self, most_requests: int) -> None:
        self._ordinary = WorkQueue("texts", threads=2, most_tasks=2 * most_requests)
        self._huge = WorkQueue("very long texts", threads=1, most_tasks=most_requests)
        self.grammars = WorkQueue("grammars", threads=4, most_tasks=most_requests)

    async def run(self, size: int, work: Callable[[], Value]) -> Value:
        return await (self._ordinary if size <= ORDINARY_CHARACTERS else self._huge).run(work)

    async def run_if_long(self, size: int, work: Callable[[], Value]) -> Value:
        return work() if size <= INLINE_CHARACTERS else await self.run(size, work)
