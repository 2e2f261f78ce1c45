"""Replies that are one JSON value, errors included."""

import io
import logging
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, Final

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from manyslot.server.errors import ApiError, error_shape
from manyslot.slots.errors import RequestError

RETRY_AFTER_S: Final = 1
REPLY_BYTES: Final = "manyslot.reply_bytes"  # a key of a request's ASGI scope
_SLICE_BYTES: Final = 1 << 18

Json = dict[str, Any]

log = logging.getLogger(__name__)


def json_reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """`content` may hold contiguous numpy arrays."""
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    kind = Response if len(body) <= _SLICE_BYTES else _LongReply
    return kind(body, status, headers, "application/json; charset=utf-8")


class _LongReply(Response):
    """Leaves in slices, so its request stays open, and its size counted, until the client has read it."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[REPLY_BYTES] = len(self.body)
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for end in range(_SLICE_BYTES, len(self.body) + _SLICE_BYTES, _SLICE_BYTES):
            piece = self.body[end - _SLICE_BYTES : end]
            await send({"type": "http.response.body", "body": piece, "more_body": end < len(self.body)})


class SpelledName(bytes):
    """A name in a reply's `raw_headers` that reaches the wire as it is spelled. uvicorn calls `lower` on each."""

    def lower(self) -> bytes:
        return self


def json_list(items: Iterable[Any], at_a_time: int = 1024) -> orjson.Fragment:
    """A list, written in slices: orjson holds the GIL throughout a call, and text is smaller than objects."""
    remaining, text = iter(items), io.BytesIO()
    text.write(b"[")
    while some := list(islice(remaining, at_a_time)):
        if text.tell() > 1:
            text.write(b",")
        text.write(orjson.dumps(some, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1])
    text.write(b"]")
    return orjson.Fragment(text.getvalue())


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error))
    log.error("A request met a bug in the server", exc_info=error)
    return ApiError(500, f"The server failed on this request ({type(error).__name__}). Its log has the details.")


def error_reply(scope: Scope, error: ApiError) -> Response:
    status, content = error_shape(scope)(error)
    return json_reply(content, status, {"Retry-After": str(RETRY_AFTER_S)} if error.status == 503 else None)
