"""Sends completion requests at the least cost: while a server is being timed, bytes are only stamped and kept."""

import asyncio
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast
from urllib.parse import urlsplit

from manyslot.bench.errors import BenchError

LAST_CHUNK = b"\r\n0\r\n\r\n"


@dataclass(frozen=True)
class Endpoint:
    """Where requests go: llama.cpp's `/completion`, or OpenAI's `/v1/completions`."""

    host: str
    port: int
    path: str = "/completion"
    tls: bool = False
    api_key: str = field(default="", repr=False)
    timeout_seconds: float = 1800.0

    @classmethod
    def from_url(cls, url: str, api_key: str, timeout_seconds: float) -> "Endpoint":
        try:
            parts = urlsplit(url)
            port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError as error:
            raise BenchError(f"{url} is not a URL: {error}.") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise BenchError(f"{url} is not an HTTP URL. Write it like http://127.0.0.1:9931.")
        path = parts.path.rstrip("/")
        if path.endswith("/chat/completions"):
            raise BenchError("A chat route takes no token ids, so lengths would be inexact. Use /v1/completions.")
        if not path.endswith(("/completion", "/completions")):
            path += "/completions" if path.endswith("/v1") else "/completion"
        return cls(parts.hostname, port, path, parts.scheme == "https", api_key, timeout_seconds)

    @property
    def speaks_openai(self) -> bool:
        return self.path.endswith("/v1/completions")

    @property
    def prefix(self) -> str:
        return self.path.rpartition("/")[0].removesuffix("/v1")

    def message(self, method: str, path: str, body: bytes = b"") -> bytes:
        host = f"[{self.host}]" if ":" in self.host else self.host
        lines = [f"{method} {path} HTTP/1.1", f"Host: {host}:{self.port}", "Connection: close"]
        if body:
            lines += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
        if self.api_key:
            lines.append(f"Authorization: Bearer {self.api_key}")
        return "\r\n".join([*lines, "", ""]).encode() + body


class Exchange(asyncio.Protocol):
    """One request on a connection of its own. `replies.read_reply` makes sense of it once the timing is over."""

    def __init__(self, endpoint: Endpoint, message: bytes) -> None:
        self.endpoint = endpoint
        self.message = message
        self.sent_at = 0.0
        self.received: list[tuple[float, bytes]] = []
        self.failure = ""
        self.unread_seconds = 0.0  # how long it leaves the reply in the socket
        self.streaming = asyncio.Event()  # set at the first event, or at the end if none comes
        self._ended = asyncio.Event()
        self._transport: asyncio.Transport | None = None

    async def run(self, delay_seconds: float = 0.0) -> None:
        if delay_seconds > 0:
            await asyncio.sleep(delay_seconds)
        endpoint, loop = self.endpoint, asyncio.get_running_loop()
        self.sent_at = time.perf_counter()
        try:
            async with asyncio.timeout(endpoint.timeout_seconds):
                await loop.create_connection(lambda: self, endpoint.host, endpoint.port, ssl=endpoint.tls or None)
                await self._ended.wait()
        except TimeoutError:
            self.failure = f"no end within {endpoint.timeout_seconds:g} s"
        except OSError as error:
            self.failure = f"cannot connect: {error.strerror or error}"
        finally:
            self.hang_up()
            self.streaming.set()

    def hang_up(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(self.message)
        if self.unread_seconds:
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(self.unread_seconds, self._transport.resume_reading)

    def data_received(self, data: bytes) -> None:
        self.received.append((time.perf_counter(), data))
        if data.endswith(LAST_CHUNK):
            self._ended.set()
        elif not self.streaming.is_set() and b"data:" in data:
            self.streaming.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended.set()


def post(endpoint: Endpoint, route: str, body: Any) -> Exchange:
    """Returns a JSON request that is not sent yet."""
    return Exchange(endpoint, endpoint.message("POST", route, json.dumps(body).encode()))


def completion(
    endpoint: Endpoint, prompt: Sequence[int], new_tokens: int, fields: Mapping[str, Any] | None = None
) -> Exchange:
    """Returns a streamed request for exactly `new_tokens` tokens."""
    body: dict[str, Any] = {"prompt": list(prompt), "stream": True, "ignore_eos": True, **(fields or {})}
    if endpoint.speaks_openai:
        body |= {"max_tokens": new_tokens, "stream_options": {"include_usage": True}}
    else:
        body["n_predict"] = new_tokens
    return post(endpoint, endpoint.path, body)
