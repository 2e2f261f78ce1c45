"""What every request passes before its route: CORS, readiness, the key. It also writes the request's log line."""

import hmac
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Final

from fastapi import FastAPI
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manyslot.server.config import Config
from manyslot.server.cors import Cors, Headers
from manyslot.server.errors import ApiError, not_found
from manyslot.server.replies import error_reply
from manyslot.server.service import ARRIVED_AT, GENERATION
from manyslot.server.streams import DIRECT_SEND

_PAGE_PATHS: Final = ("/", "/index.html")
_HEALTH_PATHS: Final = ("/health", "/v1/health")

log = logging.getLogger(__name__)


class Gate:
    """Plain ASGI: the framework's middleware would cost a task and a queue for every token."""

    def __init__(self, routes: FastAPI, config: Config) -> None:
        self.closed_because = "Loading model"
        self.open_requests = 0
        self._routes = routes
        self._prefix = config.api_prefix
        self._cors = Cors(config)
        self._keys = [key.encode(errors="surrogateescape") for key in config.api_keys + config.api_keys_from_file]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[ARRIVED_AT], scope[DIRECT_SEND] = time.monotonic(), send
        headers = dict(scope["headers"])
        added: Headers = []
        status = 0

        async def send_with_cors(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], *added]
            await send(message)

        try:
            handler = self._choose(scope, headers, added)
        except ApiError as error:
            handler = error_reply(scope, error)
        self.open_requests += 1
        try:
            with suppress(Exception):  # the framework raises again what its handler has answered and logged
                await handler(scope, receive, send_with_cors)
        finally:
            self.open_requests -= 1
            self._routes.state.intake.release(scope)
            _log_request(scope, status)

    def _choose(self, scope: Scope, headers: Mapping[bytes, bytes], added: Headers) -> ASGIApp:
        if allowed := self._cors.allows(scope, headers):
            added += self._cors.reply_headers(headers)
        if scope["method"] == "OPTIONS":
            added += self._cors.preflight_headers(headers)
            return Response()
        if not allowed:
            raise ApiError(403, "This origin or host may not call the server. See --cors-origins.")
        path, reads = scope["path"], scope["method"] in ("GET", "HEAD")
        if self._prefix:
            if path == self._prefix and reads:  # the page calls its routes by relative paths
                return Response(status_code=307, headers={"location": f"{self._prefix}/"})
            if not f"{path}/".startswith(f"{self._prefix}/"):
                raise not_found()
            path = scope["path"] = path.removeprefix(self._prefix) or "/"
        if reads and path in _PAGE_PATHS:
            return self._routes
        if self.closed_because:
            raise ApiError(503, self.closed_because)
        if self._keys and not (reads and path in _HEALTH_PATHS) and not self._has_key(headers):
            raise ApiError(401, "Invalid API Key")
        return self._routes

    def _has_key(self, headers: Mapping[bytes, bytes]) -> bool:
        given = headers.get(b"authorization") or headers.get(b"x-api-key", b"")
        given = (given[7:] if given[:7].lower() == b"bearer " else given).strip()
        return any(hmac.compare_digest(given, key) for key in self._keys)


def _log_request(scope: Scope, status: int) -> None:
    """Never the text, nor an error's message, which may quote it. Probes would drown the rest, so they are debug."""
    is_probe = scope["method"] != "POST" and status in (200, 503)
    level = logging.DEBUG if is_probe else logging.INFO
    if log.isEnabledFor(level):
        path = scope["path"][:100].encode("unicode_escape").decode()
        work = f": {generation.summary()}" if (generation := scope.get(GENERATION)) else ""
        elapsed_ms = 1000 * (time.monotonic() - scope[ARRIVED_AT])
        log.log(level, "%s %s %d in %.0f ms%s", scope["method"], path, status, elapsed_ms, work)
