"""Takes in a request's body as a JSON object, within bounds on its memory and on the time it holds the GIL."""

import asyncio
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import orjson
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from manyslot.server.errors import ApiError, client_gone
from manyslot.server.generation.memory import MOST_BYTES
from manyslot.server.http.context import context_of
from manyslot.server.http.fields import Fields, describe
from manyslot.server.json_size import count_values
from manyslot.server.threads import WorkQueue

MAX_BODY_BYTES: Final = 16 << 20
MAX_JSON_DEPTH: Final = 255  # orjson's limit for writing
SMALL_BODY_BYTES: Final = 1 << 16  # parsed on the event loop
VALUE_BYTES: Final = 64  # about what Python needs for a parsed value, beside its text
_HIGH, _LOW = rb"\\ud[89ab][0-9a-f]{2}", rb"\\ud[c-f][0-9a-f]{2}"
_LONE_SURROGATE: Final = re.compile(rb"%b(?!%b)|%b(?<!%b.{6})" % (_HIGH, _LOW, _LOW, _HIGH), re.IGNORECASE)


class BodyReader:
    def __init__(self, stall_s: float) -> None:
        self._stall_s = stall_s
        self._parsing = WorkQueue("large bodies", threads=1, most_tasks=MOST_BYTES // SMALL_BODY_BYTES)

    async def read(self, http: HttpRequest) -> Fields:
        context = context_of(http)
        hold = partial(context.account.hold, what="its body", status=413)
        body = await self._receive(http, hold)
        context.end_with_connection(http.receive)
        if len(body) <= SMALL_BODY_BYTES:
            hold(sum(map(body.count, b",[{")) * VALUE_BYTES)
            return _parse(_as_utf8(body))
        body = await self._parsing.run(lambda: _as_utf8(body))
        hold(await self._parsing.run(lambda: count_values(body, "The body")) * VALUE_BYTES)
        return await self._parsing.run(lambda: _parse(body))

    async def _receive(self, http: HttpRequest, hold: Callable[[int], None]) -> bytes:
        _check_length(int(http.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(self._stall_s) as deadline:
                async for chunk in http.stream():
                    body += chunk
                    _check_length(len(body))
                    hold(len(chunk))
                    deadline.reschedule(asyncio.get_running_loop().time() + self._stall_s)
            return bytes(body)
        except TimeoutError:
            raise ApiError(408, f"The body stopped arriving for {self._stall_s} s (--timeout).") from None
        except ClientDisconnect:
            raise client_gone() from None


async def read_body(http: HttpRequest) -> Fields:
    """The body as a JSON object, whatever `Content-Type` says."""
    reader: BodyReader = http.app.state.body_reader
    return await reader.read(http)


def _check_length(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less at a time.")


def _not_json(error: Exception) -> ApiError:
    return ApiError(400, f"The body is not valid JSON: {error}", reason="invalid_json")


def _as_utf8(body: bytes) -> bytes:
    """Windows tools write byte-order marks and UTF-16."""
    try:
        return body.decode(json.detect_encoding(body)).encode()
    except UnicodeError as error:
        raise _not_json(error) from None


def _loads(body: bytes) -> Any:
    """Half of a surrogate pair becomes U+FFFD: JavaScript clients cut text inside emoji, and keep it in a history."""
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    masked = body.replace(b"\\\\", b"\xff")  # an escaped backslash begins no escape, and UTF-8 never has this byte
    return orjson.loads(_LONE_SURROGATE.sub("\ufffd".encode(), masked).replace(b"\xff", b"\\\\"))


def _parse(body: bytes) -> Fields:
    if not body or body.isspace():
        raise ApiError(400, "The request has no body. Send a JSON object.", reason="no_body")
    try:
        value = _loads(body)
        if body.count(b"[") + body.count(b"{") > MAX_JSON_DEPTH:
            orjson.dumps(value)
    except orjson.JSONDecodeError as error:
        raise _not_json(error) from None
    except orjson.JSONEncodeError:
        raise ApiError(400, f"The body nests more than {MAX_JSON_DEPTH} levels deep.") from None
    if not isinstance(value, dict):
        raise ApiError(400, f"The body must be a JSON object, but is {describe(value)}.")
    return Fields(value, size_bytes=len(body))
