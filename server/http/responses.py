"""Replies that are one JSON value, errors included."""

import io
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, Final

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from manyslot.server.errors import CONTEXT_EXCEEDED, ApiError

RETRY_AFTER_S: Final = 1
REPLY_BYTES: Final = "manyslot.reply_bytes"  # a key of a request's ASGI scope
ERROR_SENT: Final = "manyslot.error_sent"  # another
_ERROR_FORMAT: Final = "manyslot.error_format"
_SLICE_BYTES: Final = 1 << 18

Json = dict[str, Any]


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


ErrorFormat = Callable[[ApiError], tuple[int, Any]]  # gives the status and the JSON body


def llamacpp_error(error: ApiError) -> tuple[int, Json]:
    # LangChain trims a conversation when it finds OpenAI's code anywhere in the error. Our `code` is the status.
    message = f"{error.message} (context_length_exceeded)" if error.kind == CONTEXT_EXCEEDED else error.message
    return error.status, {"error": {"code": error.status, "message": message, "type": error.kind, **error.details}}


def use_error_format(scope: Scope, formatter: ErrorFormat) -> None:
    """Later errors of this request (`http.scope`), plain or in a stream, take this format instead of llama.cpp's."""
    scope[_ERROR_FORMAT] = formatter


def error_format(scope: Scope) -> ErrorFormat:
    formatter: ErrorFormat = scope.get(_ERROR_FORMAT, llamacpp_error)
    return formatter


def note_error(scope: Scope, error: ApiError) -> None:
    """Keeps a copy for the log: the error's own traceback would tie the request's frames into a cycle."""
    scope[ERROR_SENT] = ApiError(error.status, "", reason=error.reason)


def error_reply(scope: Scope, error: ApiError) -> Response:
    note_error(scope, error)
    status, content = error_format(scope)(error)
    return json_reply(content, status, {"Retry-After": str(RETRY_AFTER_S)} if error.status == 503 else None)
