"""Two replicas behind vllm-router, unmodified, with the flags that docs/deployment.md gives."""

import os
import re
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from manyslot.slots.runner import PAGE_TOKENS
from tests.server.talk import ROOT, speaking_to
from tests.support.ports import free_port
from tests.support.programs import installed_apart
from tests.support.server import Server, running_server

pytestmark = pytest.mark.slow

MANUAL = (ROOT / "docs" / "deployment.md").read_text()


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    pinned = re.search(r"vllm-router==[\d.]+", MANUAL)[0]
    return installed_apart("vllm-router", "VLLM_ROUTER", [pinned], tmp_path_factory)


@contextmanager
def running_router(command, replicas, log_path):
    port = free_port()
    flags = [
        *re.search(r"--policy [^`]*", MANUAL)[0].replace("\\", "").split(),
        *("--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
        *("--worker-urls", *(replica.url for replica in replicas)),
    ]
    with log_path.open("w") as log:
        process = subprocess.Popen([command, *map(str, flags)], stdout=log, stderr=log, start_new_session=True)
    router = Server(process, log_path, f"http://127.0.0.1:{port}")
    try:
        router.wait_for(router.is_healthy, "the router")
        with speaking_to(router):
            yield router
    finally:
        router.stop()


def take_turn(router, messages, text):
    """Returns the replica's name, the prompt's tokens, and how many of those were cached."""
    messages.append({"role": "user", "content": text})
    body = {"model": "any", "messages": messages, "max_tokens": 6, "temperature": 0}
    reply = router.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text + router.log()
    answer = reply.json()
    messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
    return answer["model"], answer["usage"]["prompt_tokens"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_turns_find_their_pages_and_service_outlives_a_replica(command, smollm_q4_0, tmp_path):
    with ExitStack() as stack:
        replicas = {
            name: stack.enter_context(running_server("-m", smollm_q4_0, "-c", 4096, "-t", 1, "--alias", name))
            for name in ("east", "west")
        }
        router = stack.enter_context(running_router(command, replicas.values(), tmp_path / "router.log"))

        # A router that sent everything to one replica would find the pages too. A new chat avoids a busy replica.
        chats = [[], [], []]
        turns = [take_turn(router, chats[0], "Bees keep their hive warm by shivering. " * 8)]
        endless = {"model": "any", "messages": chats[0][:1], "stream": True, "ignore_eos": True}
        with router.http.stream("POST", "/v1/chat/completions", json=endless):
            turns.append(take_turn(router, chats[1], "Sourdough rises slowly in a cold kitchen. " * 8))
        turns.append(take_turn(router, chats[2], "Jupiter has a storm wider than the Earth. " * 8))
        assert {name for name, _, _ in turns} == set(replicas), "One replica gets every chat."
        print(f"\nFirst turns (replica, prompt tokens, cached tokens): {turns}")
        for question in ("Why is that?", "Say more.", "Are you sure?"):
            before, turns = turns, [take_turn(router, chat, question) for chat in chats]
            print(f"Next turns: {turns}")
            for (home, known_tokens, _), (name, _, cached_tokens) in zip(before, turns, strict=True):
                assert name == home
                assert cached_tokens >= known_tokens // PAGE_TOKENS * PAGE_TOKENS > 0

        lost = replicas.pop(turns[0][0])
        os.killpg(lost.process.pid, signal.SIGKILL)
        lost.process.wait()
        turns = [take_turn(router, chat, "Go on.") for chat in [*chats, [], [], *chats]]
        print(f"After a replica is killed: {turns}")
        assert {name for name, _, _ in turns} == set(replicas)

        body = {"model": "any", "messages": chats[0][:1], "max_tokens": 6, "stream": True}
        assert router.http.post("/v1/chat/completions", json=body).text.rstrip().endswith("data: [DONE]")


@pytest.fixture(scope="module")
def lone_replicas_router(command, tiny_model, tmp_path_factory):
    with (
        running_server("-m", tiny_model, "-c", 1024, "-t", 1) as replica,
        running_router(command, [replica], tmp_path_factory.mktemp("router") / "router.log") as router,
    ):
        yield router


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
    ],
)
def test_a_client_that_sends_media_does_not_trip_the_circuit_breaker(lone_replicas_router, part):
    body = {"model": "any", "messages": [{"role": "user", "content": [part]}], "max_tokens": 2}
    for _ in range(6):
        reply = lone_replicas_router.http.post("/v1/chat/completions", json=body)
        assert reply.is_client_error, reply.text
    take_turn(lone_replicas_router, [], "Hello")


def test_clients_may_call_the_router_by_any_name(lone_replicas_router):
    body = {"model": "any", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
    for stream in (False, True):
        reply = lone_replicas_router.http.post(
            "/v1/chat/completions", json=body | {"stream": stream}, headers={"Host": "llm.example.com"}
        )
        assert reply.status_code == 200, reply.text
