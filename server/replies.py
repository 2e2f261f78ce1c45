"""Replies that are one JSON value, errors included."""

import io
import logging
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, Final

import orjson
from starlette.responses import Response
from starlette.types import Scope

from manyslot.server.errors import ApiError, error_shape
from manyslot.slots.errors import RequestError

RETRY_AFTER_S: Final = 1

Json = dict[str, Any]

log = logging.getLogger(__name__)


def json_reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """`content` may hold contiguous numpy arrays."""
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, headers, "application/json; charset=utf-8")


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
