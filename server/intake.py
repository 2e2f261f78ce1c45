"""Takes in a request's body as a JSON object, within bounds on its memory and on the time it holds the GIL."""

import asyncio
import json
from typing import Final

import orjson
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Scope

from manyslot.server.errors import ApiError, client_gone
from manyslot.server.fields import Fields, describe
from manyslot.server.json_size import count_values
from manyslot.server.work_line import WorkLine

MAX_BODY_BYTES: Final = 16 << 20
MAX_JSON_DEPTH: Final = 255  # orjson's limit for writing
MAX_HELD_BYTES: Final = 512 << 20  # by the large bodies of all open requests
SMALL_BODY_BYTES: Final = 1 << 16  # parsed on the event loop, and never refused because others fill the memory
VALUE_BYTES: Final = 64  # about what Python needs for a parsed value, beside its text
_HELD: Final = "manyslot.held_bytes"  # a key of a request's ASGI scope


class Intake:
    def __init__(self, stall_s: float) -> None:
        self._stall_s = stall_s
        self._held_bytes = 0
        self._parsing = WorkLine("large bodies", threads=1, most_jobs=MAX_HELD_BYTES // SMALL_BODY_BYTES)

    async def read(self, http: HttpRequest) -> Fields:
        body = await self._receive(http)
        if len(body) <= SMALL_BODY_BYTES:
            return _parse(_as_utf8(body))
        body = await self._parsing.run(lambda: _as_utf8(body))
        values = await self._parsing.run(lambda: count_values(body, "The body"))
        self._hold(http.scope, len(body) + values * VALUE_BYTES)
        return await self._parsing.run(lambda: _parse(body))

    def release(self, scope: Scope) -> None:
        """At the request's end: its route keeps the parsed body until then."""
        self._held_bytes -= scope.pop(_HELD, 0)

    def _hold(self, scope: Scope, size_bytes: int) -> None:
        self.release(scope)
        if self._held_bytes + size_bytes > MAX_HELD_BYTES:
            raise ApiError(
                503, f"The bodies of open requests fill their {MAX_HELD_BYTES >> 20} MiB. Try again shortly."
            )
        self._held_bytes += size_bytes
        scope[_HELD] = size_bytes

    async def _receive(self, http: HttpRequest) -> bytes:
        _check_length(int(http.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(self._stall_s) as deadline:
                async for chunk in http.stream():
                    body += chunk
                    _check_length(len(body))
                    if len(body) > SMALL_BODY_BYTES:
                        self._hold(http.scope, len(body))
                    deadline.reschedule(asyncio.get_running_loop().time() + self._stall_s)
            return bytes(body)
        except TimeoutError:
            raise ApiError(408, f"The body stopped arriving for {self._stall_s} s (--timeout).") from None
        except ClientDisconnect:
            raise client_gone() from None


async def read_body(http: HttpRequest) -> Fields:
    """The body as a JSON object, whatever `Content-Type` says."""
    intake: Intake = http.app.state.intake
    return await intake.read(http)


def _check_length(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less at a time.")


def _as_utf8(body: bytes) -> bytes:
    """Windows tools write byte-order marks and UTF-16."""
    encoding = json.detect_encoding(body)
    try:
        return body if encoding == "utf-8" else body.decode(encoding).encode()
    except UnicodeError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None


def _parse(body: bytes) -> Fields:
    if not body or body.isspace():
        raise ApiError(400, "The request has no body. Send a JSON object.")
    try:
        value = orjson.loads(body)
        if body.count(b"[") + body.count(b"{") > MAX_JSON_DEPTH:
            orjson.dumps(value)
    except orjson.JSONDecodeError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    except orjson.JSONEncodeError:
        raise ApiError(400, f"The body nests more than {MAX_JSON_DEPTH} levels deep.") from None
    if not isinstance(value, dict):
        raise ApiError(400, f"The body must be a JSON object, but is {describe(value)}.")
    return Fields(value, size_bytes=len(body))
