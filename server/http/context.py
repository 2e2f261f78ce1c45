"""What belongs to one HTTP request, from the middleware to its last byte."""

import asyncio
import re
import secrets
import time
from typing import Final

from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope

from manyslot.server.generation.api_key import NO_KEY
from manyslot.server.generation.choice import Generation
from manyslot.server.generation.memory import Account, RequestMemory

_KEY: Final = "manyslot.context"
_ID_HEADER: Final = b"x-request-id"
_USABLE_ID: Final = re.compile(rb"[!#-&(-\[\]-~]{1,128}")  # visible ASCII but quotes and backslashes


class RequestContext:
    def __init__(self, scope: Scope, memory: RequestMemory) -> None:
        scope[_KEY] = self
        self.arrived_at = time.monotonic()
        self.key = NO_KEY
        self.peer: str = (scope.get("client") or ("",))[0]  # its IP address; empty on a Unix socket
        given = next((value for name, value in scope["headers"] if name == _ID_HEADER), b"")
        self.is_id_given = bool(_USABLE_ID.fullmatch(given))
        self.id: str = given.decode() if self.is_id_given else secrets.token_hex(12)
        self.reply_headers: list[tuple[bytes, bytes]] = [(_ID_HEADER, self.id.encode())]
        self.account = Account(memory)
        self.generation: Generation | None = None
        self.hung_up = False
        self._watcher: asyncio.Task[None] | None = None

    @property
    def owner(self) -> int:
        return self.key.owner

    def end_with_connection(self, receive: Receive) -> None:
        """From now on a hang-up cancels the route, whatever it waits for. The body must have been read."""
        route = asyncio.current_task()

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            assert route
            self.hung_up = route.cancel()

        self._watcher = asyncio.create_task(watch())

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if self.generation:
            self.generation.close()
        self.account.close()


def context_of(http: HttpRequest) -> RequestContext:
    context: RequestContext = http.scope[_KEY]
    return context
