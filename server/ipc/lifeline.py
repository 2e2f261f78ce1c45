"""A second socket between the two processes, which a thread of the engine attends even in mid-step.

A byte from the server asks whether the engine is well. The socket closes when the server dies, however that happens.
"""

import asyncio
import os
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Final

WELL: Final = b"+"
STUCK: Final = b"-"
PATIENCE_S: Final = 600  # longer than any grammar may take, or a working disk needs for a slot's file


class Lifeline:
    """The engine is well if it waits for commands, or its steps or its pulse have moved since the last question."""

    def __init__(self, descriptor: int) -> None:
        self.idle = False
        self._steps = 0
        self._waiting_since: float | None = None
        self.pulse: Callable[[], bytes] = bytes
        threading.Thread(target=self._answer, args=(socket.socket(fileno=os.dup(descriptor)),), daemon=True).start()

    def note_step(self, *, is_waiting: bool) -> None:
        """A step that ran nothing shows that the engine could serve others, but counts as progress only for a while."""
        if not is_waiting:
            self._waiting_since = None
        elif self._waiting_since is None:
            self._waiting_since = time.monotonic()
        elif time.monotonic() - self._waiting_since > PATIENCE_S:
            return
        self._steps += 1

    def _answer(self, server: socket.socket) -> None:
        before = None
        with suppress(ConnectionError):
            while server.recv(1 << 12):
                now = self._steps, self.pulse()
                server.sendall(WELL if self.idle or now != before else STUCK)
                before = now
        os._exit(0)


async def stalled_seconds(
    lifeline: socket.socket, interval_s: float, has_work: Callable[[], bool]
) -> AsyncIterator[float]:
    """Runs the server's end. It counts questions, not time, so that a suspended machine is not taken for a stall."""
    lifeline.setblocking(False)
    unwell = 0
    while True:
        while not (unwell or has_work()):  # an idle engine is left asleep
            await asyncio.sleep(interval_s)
            yield 0.0
        answers = b""
        with suppress(BlockingIOError, ConnectionError):  # a frozen engine neither reads nor answers
            lifeline.send(b"?")
        await asyncio.sleep(interval_s)
        with suppress(BlockingIOError, ConnectionError):
            answers = lifeline.recv(1 << 12)
        unwell = 0 if WELL in answers else unwell + 1
        yield unwell * interval_s
