"""uvicorn's HTTP connection, taught to drop stalled or surplus clients and to decline upgrades but keep the body."""

import asyncio
import socket
import struct
from contextlib import suppress
from typing import Final

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from manyslot.server.errors import ApiError, llamacpp_shape
from manyslot.server.replies import RETRY_AFTER_S

MAX_HEADER_BYTES: Final = 1 << 16
FAREWELL_S: Final = 1  # closing at once would reset a client that is still sending, before it reads its 503
_RESET: Final = struct.pack("ii", 1, 0)  # linger, for no time


class Crowd:
    """The connections that count against the limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.members: set[HttpConnection] = set()
        self.idle: dict[HttpConnection, None] = {}  # those with no request open, longest idle first

    def join(self, newcomer: "HttpConnection") -> None:
        """Past the limit the longest idle must go, which is the newcomer if all others are busy."""
        self.members.add(newcomer)
        self.idle[newcomer] = None
        if len(self.members) > self.limit:
            surplus = next(member for member in self.idle if not member.transport.get_write_buffer_size())
            self.leave(surplus)
            surplus.turn_away(f"The server has {self.limit:,} connections open, which is its limit. Try again shortly.")

    def leave(self, member: "HttpConnection") -> None:
        self.members.discard(member)
        self.idle.pop(member, None)


class HttpConnection(HttpToolsProtocol):
    """Times the headers and the writes. `read_body` times the body."""

    stall_s: float
    crowd: Crowd
    _timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None  # counted while they arrive

    def _wait_for_client(self, waiting: bool) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(self.stall_s, self._drop) if waiting else None

    def _drop(self) -> None:
        """With a reset: after a plain close, the kernel would keep the unread megabytes for the client."""
        with suppress(AttributeError, OSError):
            if self.transport.get_write_buffer_size():
                self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait_for_client(True)
        self.crowd.join(self)

    def turn_away(self, reason: str) -> None:
        body = orjson.dumps(llamacpp_shape(ApiError(503, reason))[1])
        if not self.transport.is_closing():
            self.transport.write(
                b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json; charset=utf-8\r\n"
                b"content-length: %d\r\nretry-after: %d\r\nconnection: close\r\n\r\n%b"
                % (len(body), RETRY_AFTER_S, body)
            )
        self.loop.call_later(FAREWELL_S, self._drop)

    def data_received(self, data: bytes) -> None:
        if self not in self.crowd.members:
            return
        self._unset_keepalive_if_required()
        if self._header_bytes is not None:
            if self._header_bytes > MAX_HEADER_BYTES:
                return self.send_400_response("The request's headers are too large.")
            self._header_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                data = b""
            except httptools.HttpParserError:
                return self.send_400_response("This is not a valid HTTP request.")
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self.send_400_response("This server is not a proxy.")
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def _head_without_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 with every request. The parser then skips the body, so it must start again."""
        first = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([first, *headers, b"", b""])

    def on_message_begin(self) -> None:
        self._wait_for_client(True)
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._wait_for_client(False)
            self._header_bytes = None
            self.crowd.idle.pop(self, None)
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if self in self.crowd.members and not self.pipeline:
            self.crowd.idle[self] = None
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._wait_for_client(True)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._wait_for_client(False)
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._wait_for_client(False)
        self.crowd.leave(self)
        super().connection_lost(exc)
