"""Whatever goes wrong with one request ends that request, and its work ends with it."""

import asyncio
import json
import threading

import pytest

from manyslot.server.generation import choice
from manyslot.server.generation.choice import Choice
from manyslot.server.generation.metrics import Metrics
from tests.server.in_process import in_process, until


async def call(server, path, body, *, hang_up, reads=True):
    """As a client that leaves when `hang_up` is set."""
    messages = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        return messages.pop() if messages else (await hang_up.wait()) and {"type": "http.disconnect"}

    async def send(message):
        if not reads and message.get("body"):
            await hang_up.wait()

    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    await server.middleware(scope, receive, send)


@pytest.mark.parametrize("unread_tokens", range(5, 11))
def test_a_stop_string_may_come_with_the_event_that_overflows_an_unread_stream(tiny_model, monkeypatch, unread_tokens):
    monkeypatch.setattr(choice, "MAX_UNREAD_UPDATES", 6)

    async def scenario():
        async with in_process(tiny_model) as server:
            body = {"prompt": [*b"a" * unread_tokens, *b"!a"], "stop": ["!"], "stream": True}
            stalled = asyncio.create_task(
                call(server, "/completion", body, hang_up=(go := asyncio.Event()), reads=False)
            )
            await until(lambda: server.open_requests.last_in_slot and not server.open_requests.open)
            assert (await server.http.post("/completion", json={"prompt": "hi"})).json()["content"] == "hi"
            go.set()
            await stalled

    asyncio.run(scenario())


@pytest.mark.parametrize("method", [Choice.start, Choice.add, Choice.result, Metrics.count_start, Metrics.count_end])
def test_a_bug_in_handling_one_request_ends_that_request(tiny_model, monkeypatch, method):
    def planted(self, *arguments, **options):
        if (self if isinstance(self, Choice) else arguments[0]).request.cache_salt == "bug":
            raise KeyError("planted")
        return method(self, *arguments, **options)

    monkeypatch.setattr(f"{method.__module__}.{method.__qualname__}", planted)

    async def scenario():
        async with in_process(tiny_model) as server:
            bodies = [{"prompt": "a b c", "cache_salt": salt} for salt in ("", "bug", "")]
            replies = await asyncio.gather(*(server.http.post("/completion", json=body) for body in bodies))
            await until(lambda: not server.engine.busy)
            assert [reply.json().get("content", reply.status_code) for reply in replies] == ["a b c", 500, "a b c"]
            assert not server.open_requests.open

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("path", "field"),
    [("/completion", "prompt"), ("/tokenize", "content"), ("/generate", "inputs"), ("/v1/messages", "")],
)
def test_the_work_of_clients_that_have_left_is_dropped(tiny_model, monkeypatch, path, field):
    text, begun, release = "a " * 150_000, [], threading.Event()
    body = {field: text} if field else {"messages": [{"role": "user", "content": text}]}

    def slow_encode(text, **options):
        if len(text) > 1000:
            begun.append(text)
            release.wait(120)
        return [1]

    async def scenario():
        async with in_process(tiny_model) as server:
            monkeypatch.setattr(server.service.vocabulary, "encode", slow_encode)
            clients = [asyncio.create_task(call(server, path, body, hang_up=leave)) for _ in range(20)]
            await until(lambda: begun and server.service.threads._huge._tasks == 20)
            leave.set()
            await asyncio.gather(*clients)
            release.set()
            await server.http.post("/tokenize", json={"content": text})
            assert (len(begun), server.middleware.memory.held_bytes) == (2, 0)

    leave = asyncio.Event()
    asyncio.run(scenario())
