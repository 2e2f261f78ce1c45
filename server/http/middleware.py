"""What every request passes before its route: CORS, readiness, the key."""

import asyncio
from contextlib import suppress
from typing import Final

from fastapi import FastAPI
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manyslot.server.errors import ApiError, not_found
from manyslot.server.flags.config import Config
from manyslot.server.generation.api_key import client_name
from manyslot.server.generation.memory import RequestMemory
from manyslot.server.http.context import RequestContext
from manyslot.server.http.cors import Cors
from manyslot.server.http.keys import Keys
from manyslot.server.http.replies import Replies
from manyslot.server.http.responses import error_reply
from manyslot.server.http.streams import DIRECT_SEND

_PAGE_PATHS: Final = ("/", "/index.html")
_HEALTH_PATHS: Final = ("/health", "/v1/health")


class Middleware:
    """Plain ASGI: the framework's middleware would cost a task and a queue for every token."""

    def __init__(self, routes: FastAPI, config: Config) -> None:
        self.closed_because: ApiError | None = ApiError(503, "Loading model", reason="loading")
        self.open_requests = 0
        self.memory = RequestMemory()
        self.keys = Keys(config)
        self.replies = routes.state.replies = Replies(routes, self.keys)
        routes.state.has_reload_failed = False
        self._routes = routes
        self._prefix = config.api_prefix
        self._cors = Cors(config)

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
            self.replies.record(scope, context, status)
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
                reason="foreign_origin",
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
        if closed := self.closed_because:
            with suppress(ApiError):  # the log names who was turned away
                context.key = self.keys.identify(scope["headers"])
            return error_reply(scope, closed)
        if self.keys and not (reads and path in _HEALTH_PATHS):
            context.key = self.keys.identify(scope["headers"])
        context.account.client = client_name(context.key, context.peer)
        return self._routes
