"""What a client gets at and past the limits of docs/limits.md."""

import json
import resource
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse
from random import Random

import pytest

from manyslot.server import json_size
from manyslot.server.errors import ApiError
from manyslot.server.json_size import MAX_JSON_PARTS, MAX_JSON_VALUES, count_values
from tests.server.talk import PARROT, ROOT, connect, parrot_server, send_and_leave_unread, status
from tests.support.server import running_server

HEAD = b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def server(tiny_model):
    with parrot_server(tiny_model, "-np", 4, "--max-queue", 96) as running:
        yield running


@pytest.fixture(scope="module")
def cramped_server(tiny_model):
    """Has room for 8 connections."""
    shrink = "from manyslot.server.http import web_server; web_server.SPARE_CONNECTIONS = 0"
    command = (sys.executable, "-c", f"{shrink}; {PARROT[-1]}")
    with running_server("-m", tiny_model, "-np", 8, "--max-queue", 0, command=command, cwd=ROOT) as running:
        yield running


def reply_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return reply.status, reply.getheader("retry-after"), json.loads(reply.read())


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


LIMITS = {  # a body's fields for an amount, the most that is served, then the status and the words of the refusal
    "depth": (lambda n: {"x": nested(n - 1)}, 255, 400, "levels deep"),
    "values": (lambda n: {"x": [0] * n}, MAX_JSON_VALUES, 413, "JSON values"),
    "lists": (lambda n: {"x": [[]] * (n - 5)}, MAX_JSON_PARTS, 413, "lists and objects"),
    "prompts": (lambda n: {"prompt": ["a"] * n}, 100, 400, "Send fewer"),
    "choices": (lambda n: {"n": n}, 4, 400, "from 1 to 4"),
    "stop strings": (lambda n: {"stop": ["z"] * n}, 256, 400, "256 strings"),
    "stop text": (lambda n: {"stop": "z" * n}, 65_536, 400, "65,536 characters"),
    "biases": (lambda n: {"logit_bias": [[5, 1]] * n}, 65_536, 400, "more entries"),
    "bias text": (lambda n: {"logit_bias": [["z" * n, 1]]}, 65_536, 400, "65,536 characters"),
    "grammar": (lambda n: {"grammar": 'root ::= "a" #'.ljust(n, "z")}, 262_144, 400, "the most is 262,144"),
    "salt": (lambda n: {"cache_salt": "z" * n}, 65_536, 400, "65,536 characters"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_is_served_and_one_more_is_refused(server, name):
    fields_for, most, refused_with, words = LIMITS[name]
    assert server.http.post("/completion", json={"prompt": "a"} | fields_for(most)).status_code == 200
    refusal = server.http.post("/completion", json={"prompt": "a"} | fields_for(most + 1))
    assert (refusal.status_code, words in refusal.text) == (refused_with, True), refusal.text


@pytest.mark.parametrize("bound", [{"const": -(2**63)}, {"enum": [[-1e19]]}, {"minimum": -1e19, "maximum": -1e19}])
def test_a_number_too_low_for_llguidance_is_refused_only_in_a_lark_grammar(server, bound):
    schema = {"properties": {"a": {"type": "integer", **bound}}}
    for more in ({"json_schema": schema}, {"tools": [{"function": {"name": "f", "parameters": schema}}]}):
        reply = server.http.post("/chat/completions", json={"messages": [{"role": "user", "content": "a"}], **more})
        assert reply.status_code == 200, reply.text
    lark = f"%llguidance {{}}\nstart: %json {json.dumps(schema)}"
    refusal = server.http.post("/completion", json={"prompt": "a", "grammar": lark})
    assert (refusal.status_code, "the lowest it may hold" in refusal.text) == (400, True)


def test_what_lies_inside_strings_is_not_counted(monkeypatch):
    monkeypatch.setattr(json_size, "_COUNTED_BYTES", 5)
    for seed in range(300):
        random = Random(seed)
        strings = ["".join(random.choices('\\"[{,a', k=random.randrange(9))) for _ in range(4)]
        assert count_values(json.dumps(strings).encode(), "It") == 1 + 4 + 3, seed
    monkeypatch.setattr(json_size, "MAX_JSON_PARTS", 2)
    with pytest.raises(ApiError, match="It may hold"):
        count_values(b'["a", "b"]', "It")


def test_json_inside_tool_calls_is_bounded_too(server):
    call = {"function": {"name": "f", "arguments": json.dumps([[]] * (MAX_JSON_PARTS // 2))}}
    messages = [{"role": "assistant", "tool_calls": [call, call]}, {"role": "user", "content": "a"}]
    assert server.http.post("/apply-template", json={"messages": messages}).status_code == 413


def test_a_body_is_refused_by_its_stated_length_or_else_as_it_arrives(server):
    with connect(server) as client:
        client.sendall(HEAD % (17 << 20))
        assert reply_on(client)[0] == 413
    assert server.http.post("/completion", content=iter([b" " * (1 << 20)] * 17)).status_code == 413


def test_a_reply_written_in_slices_is_whole(server):
    text = "a bc " * 2000
    entries = server.http.post("/tokenize", json={"content": text, "with_pieces": True}).json()["tokens"]
    assert "".join(entry["piece"] for entry in entries) == text


def test_a_thousand_connections_each_get_an_answer_or_a_503(server, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    body = {"prompt": "a b", "cache_salt": f"hold:{tmp_path}/go"}
    with ExitStack() as stack:
        clients = [stack.enter_context(send_and_leave_unread(server, **body)) for _ in range(1000)]
        server.wait_for(lambda: status(server)["totals"]["refused_requests"] == 900, "the refusals")
        assert server.is_healthy()
        (tmp_path / "go").touch()
        outcomes = Counter(
            (code, retry, content.get("content") or content["error"]["type"])
            for code, retry, content in map(reply_on, clients)
        )
    assert outcomes == {(200, None, "a b"): 100, (503, "1", "unavailable_error"): 900}


@contextmanager
def held_stream(server, folder, **more):
    with send_and_leave_unread(server, prompt="a b", stream=True, cache_salt=f"hold:{folder}/go", **more) as client:
        reply = HTTPResponse(client)
        reply.begin()
        assert reply.status == 200
        with reply:
            yield reply


def test_past_the_connection_limit_the_longest_idle_goes_or_else_the_newcomer(cramped_server, tmp_path):
    with ExitStack() as stack:
        idle = stack.enter_context(connect(cramped_server))
        busy = [stack.enter_context(held_stream(cramped_server, tmp_path)) for _ in range(8)]
        newcomer = stack.enter_context(send_and_leave_unread(cramped_server, prompt="a"))
        for client in (idle, newcomer):
            code, retry, content = reply_on(client)
            assert (code, retry, "8 connections" in content["error"]["message"]) == (503, "1", True)
        assert idle.recv(1) == b""
        (tmp_path / "go").touch()
        assert all(b'"stop":true' in reply.read() for reply in busy)
        assert cramped_server.is_healthy()  # in the place of one that has become idle
