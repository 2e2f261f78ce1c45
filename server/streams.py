"""Replies that are streams of server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, Final

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from manyslot.server.errors import ApiError, error_shape
from manyslot.server.generation import Generation
from manyslot.server.replies import as_api_error

DONE: Final = b"data: [DONE]\n\n"
DIRECT_SEND: Final = "manyslot.direct_send"  # the web server's own `send`, past the framework's wrappers
_STREAM_HEADERS: Final = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


def sse(content: Any, event: str = "") -> bytes:
    """One server-sent event, with an `event:` line if one is named."""
    data = b"data: %b\n\n" % orjson.dumps(content)
    return b"event: %b\n%b" % (event.encode(), data) if event else data


async def event_stream(
    generation: Generation, events: AsyncIterator[bytes], error_event: Callable[[ApiError], bytes] | None = None
) -> Response:
    """Waits for a slot, so that an earlier error is a plain reply. Each item of `events` is then one HTTP chunk.

    An error raised by `events` ends the stream with `error_event`: by default, `sse` of the request's error shape.
    """
    await generation.started()
    return _EventStream(events, error_event, generation.choices[0].job.settings.ping_interval_s)


class _EventStream(Response):
    def __init__(
        self, events: AsyncIterator[bytes], error_event: Callable[[ApiError], bytes] | None, ping_interval_s: float
    ) -> None:
        self.status_code = 200
        self.background = None
        self.raw_headers = list(_STREAM_HEADERS)
        self._events = events
        self._error_event = error_event
        self._ping_interval_s = ping_interval_s
        self._written_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        write, now = scope.get(DIRECT_SEND, send), asyncio.get_running_loop().time
        self._written_at = now()
        pings = asyncio.create_task(self._ping(write)) if self._ping_interval_s > 0 else None
        ending = b""
        try:
            async for event in self._events:
                await write({"type": "http.response.body", "body": event, "more_body": True})
                self._written_at = now()
        except Exception as cause:
            error = as_api_error(cause)
            ending = self._error_event(error) if self._error_event else sse(error_shape(scope)(error)[1])
        finally:
            if pings:
                pings.cancel()
        await send({"type": "http.response.body", "body": ending})

    async def _ping(self, write: Send) -> None:
        now, interval_s = asyncio.get_running_loop().time, max(self._ping_interval_s, 0.05)
        while True:
            if (wait_s := self._written_at + interval_s - now()) > 0.001:
                await asyncio.sleep(wait_s)
            else:
                await write({"type": "http.response.body", "body": b":\n\n", "more_body": True})
                self._written_at = now()
