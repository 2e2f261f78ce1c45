"""What every request passes before its route: CORS, readiness, the key. It also writes the request's log line."""

import asyncio
import hmac
import logging
import time
from contextlib import suppress
from typing import Final

from fastapi import FastAPI
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manyslot.server.errors import CLIENT_GONE, ApiError, not_found
from manyslot.server.flags.config import Config
from manyslot.server.generation.api_key import ApiKey
from manyslot.server.generation.memory import RequestMemory
from manyslot.server.http.context import RequestContext
from manyslot.server.http.cors import Cors
from manyslot.server.http.responses import error_reply
from manyslot.server.http.streams import DIRECT_SEND

_PAGE_PATHS: Final = ("/", "/index.html")
_HEALTH_PATHS: Final = ("/health", "/v1/health")

log = logging.getLogger(__name__)


class Middleware:
    """Plain ASGI: the framework's middleware would cost a task and a queue for every token."""

    def __init__(self, routes: FastAPI, config: Config) -> None:
        self.closed_because = "Loading model"
        self.open_requests = 0
        self.memory = RequestMemory()
        self._routes = routes
        self._prefix = config.api_prefix
        self._cors = Cors(config)
        self._keys_share = config.keys_share
        self._keys = [key.encode(errors="surrogateescape") for key in config.api_keys + config.api_keys_from_file]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context, scope[DIRECT_SEND] = RequestContext(scope, self.memory), send
        status = 0

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], *context.reply_headers]
            await send(message)

        try:
            handler = self._choose(scope, context)
        except ApiError as error:
            handler = error_reply(scope, error)
        self.open_requests += 1
        try:
            with suppress(Exception):  # the framework raises again what its handler has answered and logged
                await handler(scope, receive, send_with_headers)
        except asyncio.CancelledError:
            if not context.hung_up:
                raise
        finally:
            self.open_requests -= 1
            _log_request(scope, context, status or CLIENT_GONE)
            context.close()

    def _choose(self, scope: Scope, context: RequestContext) -> ASGIApp:
        headers = dict(scope["headers"])
        if allowed := self._cors.allows(scope, headers):
            context.reply_headers += self._cors.reply_headers(headers)
        if scope["method"] == "OPTIONS":
            context.reply_headers += self._cors.preflight_headers(headers)
            return Response()
        if not allowed:
            raise ApiError(
                403,
                "The server does not answer this Origin or Host, which may be another site's. "
                "List it in --cors-origins, as in https://chat.example.com.",
            )
        path, reads = scope["path"], scope["method"] in ("GET", "HEAD")
        if self._prefix:
            if path == self._prefix and reads:  # the page calls its routes by relative paths
                return Response(status_code=307, headers={"location": f"{self._prefix}/"})
            if not f"{path}/".startswith(f"{self._prefix}/"):
                raise not_found()
            path = scope["path"] = path.removeprefix(self._prefix) or "/"
        if reads and (path in _PAGE_PATHS or path.startswith("/page/")):
            return self._routes
        if self.closed_because:
            raise ApiError(503, self.closed_because)
        if self._keys and not (reads and path in _HEALTH_PATHS):
            context.key = self._key(scope)
        return self._routes

    def _key(self, scope: Scope) -> ApiKey:
        """Any of the headers may hold the key: a proxy can add an `Authorization` of its own."""
        for name, value in scope["headers"]:
            if name in (b"x-api-key", b"authorization"):
                given = (value[7:] if value[:7].lower() == b"bearer " else value).strip()
                for index, key in enumerate(self._keys):
                    if hmac.compare_digest(given, key):
                        return ApiKey(f"key{index + 1}", 0 if self._keys_share else index)
        raise ApiError(401, "Invalid API Key")


def _log_request(scope: Scope, context: RequestContext, status: int) -> None:
    """Never the text, nor an error's message, which may quote it. Probes would drown the rest, so they are debug."""
    is_probe = (scope["method"] != "POST" or scope["path"] == "/page/markdown") and status in (200, 503)
    level = logging.DEBUG if is_probe else logging.INFO
    if log.isEnabledFor(level):
        path = scope["path"][:100].encode("unicode_escape").decode()
        work = f": {context.generation.summary()}" if context.generation else ""
        elapsed_ms = 1000 * (time.monotonic() - context.arrived_at)
        log.log(level, "%s %s %d in %.0f ms%s", scope["method"], path, status, elapsed_ms, work)
