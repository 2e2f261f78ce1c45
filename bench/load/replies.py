"""Reads what a server sent, after the timing: its own token counts, and when each token arrived."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import httptools
import uvloop

from manyslot.bench.load.client import Endpoint, Exchange


@dataclass
class Reply:
    sent_at: float
    token_times: list[float] = field(default_factory=list)  # one for each generated token
    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: list[int] = field(default_factory=list)  # only with `return_tokens`, unstreamed
    failure: str = ""

    @property
    def first_token_seconds(self) -> float:
        return self.token_times[0] - self.sent_at

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens


class Response:
    """The status and the body of an exchange, each piece of the body with its time of arrival."""

    def __init__(self, exchange: Exchange) -> None:
        self.pieces: list[tuple[float, bytes]] = []
        self.failure = exchange.failure
        parser = httptools.HttpResponseParser(self)
        try:
            for self._now, data in exchange.received:
                parser.feed_data(data)
        except httptools.HttpParserError:
            self.failure = "the reply is not HTTP"
        self.status: int = parser.get_status_code()
        if not self.failure and self.status != 200:
            text = " ".join(self.body.decode(errors="replace").split())
            self.failure = f"status {self.status}: {text[:200]}" if self.status else "closed with no reply"

    def on_body(self, body: bytes) -> None:
        self.pieces.append((self._now, body))

    @property
    def body(self) -> bytes:
        return b"".join(piece for _, piece in self.pieces)

    def events(self) -> Iterator[tuple[float, Any]]:
        """An unstreamed reply counts as one event."""
        if self.pieces and self.pieces[0][1].startswith(b"{"):
            yield self.pieces[-1][0], json.loads(self.body)
            return
        unfinished = b""
        for at, piece in self.pieces:
            *lines, unfinished = (unfinished + piece).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    yield at, json.loads(line[5:])


def read_reply(exchange: Exchange, new_tokens: int) -> Reply:
    """A reply of any other length than `new_tokens` is a failure."""
    response, reply = Response(exchange), Reply(exchange.sent_at)
    read_events = _read_openai if exchange.endpoint.speaks_openai else _read_llama
    try:
        failure = "" if response.failure else read_events(response, reply)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        failure = f"an event cannot be read: {error!r}"
    reply.failure = response.failure or failure
    if not reply.failure and len(reply.token_times) != new_tokens:
        reply.failure = f"{len(reply.token_times)} tokens instead of {new_tokens}"
    return reply


def _read_llama(response: Response, reply: Reply) -> str:
    for at, event in response.events():
        if "error" in event:
            return f"error event: {json.dumps(event['error'])[:200]}"
        # No event is sent while the text ends inside a character, so the next one stands for several tokens.
        so_far = event["tokens_predicted"] if event.get("stop") else event.get("tokens_predicted")
        reply.token_times += [at] * (1 if so_far is None else so_far - len(reply.token_times))
        if event.get("stop"):
            del reply.token_times[so_far:]
            reply.prompt_tokens = event["tokens_evaluated"]
            reply.cached_tokens = reply.prompt_tokens - event.get("timings", {}).get("prompt_n", reply.prompt_tokens)
            reply.tokens = event.get("tokens", [])
            return ""
    return "the stream ended before its final event"


def _read_openai(response: Response, reply: Reply) -> str:
    times: list[float] = []
    usage = None
    for at, event in response.events():
        if "error" in event:
            return f"error event: {json.dumps(event['error'])[:200]}"
        usage = event.get("usage") or usage
        if any(choice.get("text") or not choice.get("finish_reason") or not times for choice in event["choices"]):
            times.append(at)
    if not usage or not times:
        return "the stream ended without its usage"
    # These chunks do not say how many tokens they hold, so the total is spread evenly over them.
    total = usage["completion_tokens"]
    reply.token_times = [times[index * len(times) // total] for index in range(total)]
    reply.prompt_tokens = usage["prompt_tokens"]
    reply.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return ""


def send_all(exchanges: Sequence[Exchange], new_tokens: int, delays_seconds: Sequence[float] = ()) -> list[Reply]:
    """Sends them together, or each after its delay, and waits for all."""

    async def gather() -> None:
        delays = delays_seconds or [0.0] * len(exchanges)
        await asyncio.gather(*(exchange.run(delay) for exchange, delay in zip(exchanges, delays, strict=True)))

    uvloop.run(gather())
    return [read_reply(exchange, new_tokens) for exchange in exchanges]


def send(exchange: Exchange) -> Response:
    uvloop.run(exchange.run())
    return Response(exchange)


def get(endpoint: Endpoint, route: str) -> Response:
    return send(Exchange(endpoint, endpoint.message("GET", endpoint.prefix + route)))
