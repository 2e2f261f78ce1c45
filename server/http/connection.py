"""uvicorn's HTTP connection, taught to bound what a client can make it hold, and to close so that the reply is heard.

It parses one request at a time. What follows waits as bytes until that request's reply has left.
"""

import asyncio
import math
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Final, Protocol

import httptools
import orjson
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from manyslot.server.errors import ApiError
from manyslot.server.http.reply_transport import ReplyTransport
from manyslot.server.http.responses import REPLY_BYTES, RETRY_AFTER_S, llamacpp_error, note_error

MAX_UNREAD_BYTES: Final = 512 << 20


class Member(Protocol):
    def turn_away(self, reason: str) -> None: ...

    def drop(self) -> None: ...


class Connections:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._members: set[Member] = set()
        self._idle: dict[Member, None] = {}  # those with no request open, longest idle first
        self._unread: dict[Member, int] = {}  # the bytes of each stalled reply, longest stalled first
        self._unread_bytes = 0

    def join(self, newcomer: Member) -> None:
        """Past the limit the longest idle must go, which is the newcomer if all others are busy."""
        self._members.add(newcomer)
        self._idle[newcomer] = None
        if len(self._members) > self._limit:
            surplus = next(member for member in self._idle if member not in self._unread)
            self.leave(surplus)
            surplus.turn_away(
                f"The server has {self._limit:,} connections open, which is its limit. Try again shortly."
            )

    def leave(self, member: Member) -> None:
        self._members.discard(member)
        self.note_busy(member)
        self.note_reading(member)

    def note_idle(self, member: Member) -> None:
        self._idle[member] = None

    def note_busy(self, member: Member) -> None:
        self._idle.pop(member, None)

    def note_unread(self, member: Member, size_bytes: int) -> None:
        """Past the bound, the others that have read nothing for longest are dropped."""
        self.note_reading(member)
        while self._unread and self._unread_bytes + size_bytes > MAX_UNREAD_BYTES:
            laggard = next(iter(self._unread))
            self.leave(laggard)
            laggard.drop()
        self._unread[member] = size_bytes
        self._unread_bytes += size_bytes

    def note_reading(self, member: Member) -> None:
        self._unread_bytes -= self._unread.pop(member, 0)


MAX_HEADER_BYTES: Final = 1 << 16
MAX_PIPELINED_BYTES: Final = 1 << 16  # reading goes on up to here, since only a read shows that the client has left
LINGER_S: Final = 30  # for the rest of a request that is refused already
LINGER_SILENCE_S: Final = 2
LAST_REQUEST_S: Final = 6  # httpx and Node, for two, do not reuse a connection that was idle for 5 s
_TOO_LARGE: Final = f"The request's headers are larger than {MAX_HEADER_BYTES >> 10} KiB."
_BLANK_LINE: Final = b"\r\n\r\n"
_RESET: Final = struct.pack("ii", 1, 0)  # linger, for no time


class _Expecting(Enum):
    REQUEST = auto()
    HEADERS = auto()
    BODY = auto()
    NOTHING = auto()  # whatever still comes is discarded


class _Flow(FlowControl):
    """uvicorn resumes reading for every request, however much already waits."""

    is_full = False

    def resume_reading(self) -> None:
        if not self.is_full:
            super().resume_reading()


class HttpConnection(HttpToolsProtocol):
    """Times the headers and the writes. `read_body` times the body."""

    stall_s: float
    all_connections: Connections
    record_refusal: Callable[[str, ApiError], None]
    cycle: Any  # None between requests
    flow: _Flow
    _timer: asyncio.TimerHandle | None = None
    _expecting = _Expecting.REQUEST
    _unparsed = b""
    _header_bytes = 0  # since the last request or piece of a body, so trailers count too
    _body_bytes_left = 0  # if the request states its length
    _has_served = False
    _is_closing = False
    _linger_until = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        self._set_timer(self.stall_s, self.drop)
        self.all_connections.join(self)
        if self.server_state.lame_duck:
            self.retire(LAST_REQUEST_S)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        self._unset_keepalive_if_required()
        self._is_closing, self._expecting, self._unparsed = True, _Expecting.NOTHING, b""
        self.all_connections.leave(self)
        super().connection_lost(exc)

    def _set_timer(self, delay_s: float, action: Callable[[], None]) -> None:
        self._cancel_timer()
        self._timer = self.loop.call_later(delay_s, action)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def data_received(self, data: bytes) -> None:
        if self._is_closing:
            self._linger()
        self._unparsed += data
        self._parse()

    def _parse(self) -> None:
        data, start = self._unparsed, 0
        while start < len(data) and self._wants_more():
            end = self._end_of_piece(data, start)
            self._feed(data[start:end])
            start = end
        self._unparsed = b"" if self._expecting is _Expecting.NOTHING else data[start:]
        self.flow.is_full = len(self._unparsed) > MAX_PIPELINED_BYTES
        if self.flow.is_full:
            self.flow.pause_reading()
        elif not self.cycle or self._is_closing:
            self.flow.resume_reading()

    def _wants_more(self) -> bool:
        if self._expecting is _Expecting.REQUEST:
            return not (self.cycle or self.flow.write_paused)
        return self._expecting is not _Expecting.NOTHING

    def _end_of_piece(self, data: bytes, start: int) -> int:
        """The parser neither stops nor says where it is, so a piece ends wherever the headers or the request may."""
        if self._body_bytes_left:
            return start + self._body_bytes_left
        if (found := data.find(b"\n", start, len(_BLANK_LINE) - 1)) >= 0:  # a blank line that began in the last packet
            return found + 1
        found = data.find(_BLANK_LINE, max(start - len(_BLANK_LINE) + 1, 0))
        return found + len(_BLANK_LINE) if found >= 0 else len(data)

    def _feed(self, piece: bytes) -> None:
        self._header_bytes += len(piece)
        try:
            if self._expecting is _Expecting.BODY or self._header_bytes <= MAX_HEADER_BYTES:
                self.parser.feed_data(piece)
        except httptools.HttpParserError:
            self._refuse("This is not a valid HTTP request.")
        except httptools.HttpParserUpgrade:
            self._decline_upgrade()
        else:
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse(_TOO_LARGE)

    def _decline_upgrade(self) -> None:
        """Java's client offers HTTP/2 with every request. The parser then skips the body, so it must start again."""
        if self.parser.get_method() == b"CONNECT":
            return self._refuse("This server is not a proxy.")
        first = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b:%b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser, self._header_bytes = httptools.HttpRequestParser(self), 0
        self._feed(b"\r\n".join([first, *headers, b"", b""]))

    def on_message_begin(self) -> None:
        self._expecting = _Expecting.HEADERS
        if not self._is_closing:
            self._unset_keepalive_if_required()
            self._set_timer(self.stall_s, self.drop)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._expecting, self._header_bytes = _Expecting.BODY, 0
        self._body_bytes_left = int(dict(self.headers).get(b"content-length", 0))
        if not self._is_closing:
            self._cancel_timer()
            self.all_connections.note_busy(self)
            super().on_headers_complete()
            self.cycle.transport = ReplyTransport(self.transport, self._close)
        self.headers = []  # trailers land here, and must not pass for headers

    def on_body(self, body: bytes) -> None:
        self._header_bytes, self._body_bytes_left = 0, max(self._body_bytes_left - len(body), 0)
        if self.cycle and not self._is_closing:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._expecting, self._header_bytes = _Expecting.REQUEST, 0
        if self._is_closing:
            self._close_now()
        elif self.cycle:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        """The keep-alive timer starts here, and so also bounds the rest of a body that was refused early."""
        self._flush()
        self.cycle, self.scope = None, {}  # type: ignore[typeddict-item]  # or an idle connection would keep its request
        self._has_served = True
        if not self._is_closing:
            self.all_connections.note_idle(self)
            super().on_response_complete()
            self._parse()

    def _flush(self) -> None:
        if self.cycle:
            self.cycle.transport.flush()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._set_timer(self.stall_s, self.drop)
        reply_bytes: Any = self.scope.get(REPLY_BYTES, 0) if self.scope else 0
        self.all_connections.note_unread(self, reply_bytes + self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        self.all_connections.note_reading(self)
        if not self._is_closing:
            self._cancel_timer()
            self._parse()

    def retire(self, within: float) -> None:
        """The next reply says that it is the last. Closing unannounced would race with a request on its way."""
        super().retire(within)
        self.timeout_keep_alive = min(self.timeout_keep_alive, math.ceil(within))
        if self._expecting is _Expecting.REQUEST and not self.cycle:
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self._close_now)

    def timeout_keep_alive_handler(self) -> None:
        self._close_now()

    def turn_away(self, reason: str) -> None:
        self._say_last(ApiError(503, reason, reason="too_many_connections"), b"retry-after: %d\r\n" % RETRY_AFTER_S)

    def _refuse(self, reason: str) -> None:
        self._expecting = _Expecting.NOTHING
        self._say_last(ApiError(400, reason, reason="invalid_http"))

    def _say_last(self, error: ApiError, more_headers: bytes = b"") -> None:
        if not (self._is_closing or self.transport.is_closing() or (self.cycle and self.cycle.response_started)):
            if self.cycle:
                self._flush()  # a "100 Continue"
                note_error(self.cycle.scope, error)
            else:
                self.record_refusal(self.client[0] if self.client else "", error)
            body = orjson.dumps(llamacpp_error(error)[1])
            self.transport.write(
                b"%bcontent-type: application/json; charset=utf-8\r\ncontent-length: %d\r\n%b"
                b"connection: close\r\n\r\n%b" % (STATUS_LINE[error.status], len(body), more_headers, body)
            )
        self._close()

    def _close(self) -> None:
        """A socket that closes while data arrives is reset, and the client then loses the reply. So this reads on."""
        if self._is_closing:
            return
        if cycle := self.cycle:
            self._flush()
            cycle.disconnected, cycle.waiting_for_100_continue = True, False
            cycle.message_event.set()
        is_between_requests = self._expecting is _Expecting.REQUEST and bool(self.cycle or self._has_served)
        if self.transport.is_closing() or (is_between_requests and not self._unparsed):
            return self._close_now()
        if is_between_requests:
            self._expecting, self._unparsed = _Expecting.NOTHING, b""
        self._is_closing, self._linger_until = True, self.loop.time() + min(LINGER_S, self.stall_s)
        self.all_connections.note_busy(self)
        self._unset_keepalive_if_required()
        if self.transport.can_write_eof():  # TLS cannot
            self.transport.write_eof()
        self.flow.is_full = False
        self.flow.resume_reading()
        self._linger()

    def _linger(self) -> None:
        if (left_s := self._linger_until - self.loop.time()) > 0:
            self._set_timer(min(left_s, LINGER_SILENCE_S), self._close_now)
        else:
            self._close_now()

    def _close_now(self) -> None:
        """The transport first sends what it holds, for which it would wait for ever."""
        self._is_closing, self._expecting = True, _Expecting.NOTHING
        self.all_connections.note_busy(self)
        self._set_timer(self.stall_s, self.drop)
        self.transport.close()

    def drop(self) -> None:
        """With a reset: after a plain close, the kernel would keep the unread megabytes for the client."""
        with suppress(AttributeError, OSError):
            if self.transport.get_write_buffer_size():
                self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
        self._is_closing, self._expecting = True, _Expecting.NOTHING
        self.transport.abort()
