"""A client that leaves takes its work with it, on the native engine and in every dialect."""

import json

import pytest

from tests.faults.answers import answer, cold_answer, native_server, words
from tests.faults.staged import STAGED
from tests.server.talk import complete, connect, status, wait_until_idle

SLOTS, POOL_TOKENS = 2, 8192
ENDLESS = {"ignore_eos": True}
DIGITS = "[0-9]{8000}"
MESSAGES = [{"role": "user", "content": "go on"}]
ENDLESS_BODIES = {
    "/completion": {"prompt": "go on", "n": SLOTS, **ENDLESS},
    "/v1/completions": {"prompt": ["one", "two", "one that waits"], **ENDLESS},
    "/v1/chat/completions": {"messages": MESSAGES, **ENDLESS},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 8000, "extra_params": ENDLESS},
    "/generate": {"text": "go on", "sampling_params": {"max_new_tokens": 8000, **ENDLESS}},
    "/": {"inputs": "go on", "parameters": {"max_new_tokens": 8000, "grammar": {"type": "regex", "value": DIGITS}}},
}


@pytest.fixture(scope="module")
def pause(tmp_path_factory):
    return tmp_path_factory.mktemp("steps") / "pause"


@pytest.fixture(scope="module")
def server(tiny_model, pause):
    flags = ("-c", POOL_TOKENS, "-np", SLOTS, "-t", 1, "-b", 32, "--embeddings", "--pooling", "mean")
    with native_server(tiny_model, *flags, command=STAGED, env={"STAGED_PAUSE": str(pause)}) as running:
        yield running


def send(server, path, body):
    content, client = json.dumps(body).encode(), connect(server)
    client.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode())
    client.sendall(content)
    return client


def leave_in_mid_step(server, pause, path, body):
    """What the slots were doing, and the steps that followed. The engine is held, so neither depends on speed."""
    reached = pause.with_suffix(".reached")
    reached.unlink(missing_ok=True)
    pause.touch()
    try:
        with send(server, path, body):
            server.wait_for(reached.exists, "a step")
            states = {slot["state"] for slot in status(server)["slots"]}
        server.wait_for(lambda: not status(server)["slots"], "the hang-up to be seen")
        before = status(server)["totals"]["steps"]
    finally:
        pause.unlink()
    wait_until_idle(server)
    return states, status(server)["totals"]["steps"] - before


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("path", ENDLESS_BODIES)
def test_generation_stops_within_two_steps(server, pause, path, streamed):
    states, steps = leave_in_mid_step(server, pause, path, ENDLESS_BODIES[path] | {"stream": streamed})
    assert states == {"generating"} and steps <= 2


@pytest.mark.parametrize(
    ("path", "field", "streamed"),
    [("/completion", "prompt", False), ("/completion", "prompt", True), ("/v1/embeddings", "input", False)],
)
def test_a_prompt_stops_within_two_steps(server, pause, path, field, streamed):
    body = {field: words(f"{path} {streamed}", 8000), "stream": streamed}
    states, steps = leave_in_mid_step(server, pause, path, body)
    assert states == {"prompt"} and steps <= 2


def test_two_hundred_hang_ups_leave_every_slot_and_page_usable(server):
    abandoned = words("abandoned", 600)
    alone = cold_answer(server, abandoned, 4)
    for number in range(200):
        in_prompt, streamed = number % 4 < 2, number % 2 == 0
        prompt = abandoned[: 3 * number] + words(number, 3000) if in_prompt else words(number, 5)
        with send(server, "/completion", {"prompt": prompt, "stream": streamed, **ENDLESS}) as client:
            if streamed:
                client.recv(1)
    wait_until_idle(server)
    assert answer(server, abandoned, 4) == alone
    assert [complete(server, "a", n_predict=1, id_slot=slot)["id_slot"] for slot in range(SLOTS)] == [*range(SLOTS)]
    assert "Traceback" not in server.log()
