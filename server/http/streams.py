"""Replies that are streams of server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, Final

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from manyslot.server.errors import ApiError, as_api_error
from manyslot.server.generation.choice import Generation
from manyslot.server.http.responses import error_format, note_error

DONE: Final = b"data: [DONE]\n\n"
_PING: Final = b":\n\n"
DIRECT_SEND: Final = "manyslot.direct_send"  # the web server's own `send`, past the framework's wrappers
_SHORTEST_SILENCE_S: Final = 0.05
_STREAM_HEADERS: Final = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)

ErrorEvent = Callable[[ApiError], bytes]


def sse(content: Any, event: str = "") -> bytes:
    """One server-sent event, with an `event:` line if one is named."""
    data = b"data: %b\n\n" % orjson.dumps(content)
    if not data.isascii():  # httpx and requests also break lines at these three, which JSON leaves as they are
        data = data.replace(b"\xc2\x85", rb"\u0085")
        data = data.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
    return b"event: %b\n%b" % (event.encode(), data) if event else data


async def event_stream(
    generation: Generation,
    events: AsyncIterator[bytes],
    error_event: ErrorEvent | None = None,
    ping: Callable[[], bytes] = lambda: _PING,
) -> Response:
    """Waits for a slot or for the first ping to be due, so that an earlier error is a plain reply.

    `events` is read once there is a slot, and each of its items is one HTTP chunk. A later error ends the stream with
    `error_event`: by default, `sse` of the request's error shape. `ping` gives what fills a silence.
    """
    interval_s = generation.choices[0].options.ping_interval_s
    until_ping_s = max(generation.arrived_at + interval_s - time.monotonic(), _SHORTEST_SILENCE_S)
    with suppress(TimeoutError):
        async with asyncio.timeout(until_ping_s if interval_s > 0 else None):
            await generation.started()
            return _EventStream(events, error_event, ping, interval_s)
    return _EventStream(_once_started(generation, events, ping), error_event, ping, interval_s)


async def _once_started(
    generation: Generation, events: AsyncIterator[bytes], ping: Callable[[], bytes]
) -> AsyncIterator[bytes]:
    yield ping()
    await generation.started()
    async for event in events:
        yield event


class _EventStream(Response):
    def __init__(
        self,
        events: AsyncIterator[bytes],
        error_event: ErrorEvent | None,
        ping: Callable[[], bytes],
        ping_interval_s: float,
    ) -> None:
        self.status_code = 200
        self.background = None
        self.raw_headers = list(_STREAM_HEADERS)
        self._events = events
        self._error_event = error_event
        self._ping_event = ping
        self._ping_interval_s = ping_interval_s
        self._written_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        write, self._written_at = scope.get(DIRECT_SEND, send), asyncio.get_running_loop().time()
        pings = asyncio.create_task(self._ping(write)) if self._ping_interval_s > 0 else None
        ending = b""
        try:
            # In a task of its own: waking this one resumes some twenty of the framework's coroutines, for every token.
            await asyncio.create_task(self._write_events(write))
        except Exception as cause:
            note_error(scope, error := as_api_error(cause))
            ending = self._error_event(error) if self._error_event else sse(error_format(scope)(error)[1])
        finally:
            if pings:
                pings.cancel()
        await send({"type": "http.response.body", "body": ending})

    async def _write_events(self, write: Send) -> None:
        now = asyncio.get_running_loop().time
        async for event in self._events:
            await write({"type": "http.response.body", "body": event, "more_body": True})
            self._written_at = now()

    async def _ping(self, write: Send) -> None:
        now, interval_s = asyncio.get_running_loop().time, max(self._ping_interval_s, _SHORTEST_SILENCE_S)
        while True:
            if (wait_s := self._written_at + interval_s - now()) > 0.001:
                await asyncio.sleep(wait_s)
            else:
                await write({"type": "http.response.body", "body": self._ping_event(), "more_body": True})
                self._written_at = now()
