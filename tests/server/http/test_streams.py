"""A stream is heard while it waits, and reads the same in every common client."""

import asyncio
import json
import socket
import sys
from types import SimpleNamespace

import httpx
import pytest
import requests

from manyslot.server.http.reply_transport import MOST_GATHERED_BYTES, ReplyTransport
from manyslot.server.http.streams import sse
from tests.server.talk import events_of, joined, parrot_server, streaming, wait_until_idle

LINE_BREAKS = "".join(letter for letter in map(chr, range(sys.maxunicode + 1)) if letter.splitlines() != [letter])
MESSAGES = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}


@pytest.fixture(scope="module")
def server(tiny_model):
    with parrot_server(tiny_model, "-np", 1, "--sse-ping-interval", 0.05) as running:
        yield running


@pytest.mark.parametrize(
    ("path", "body", "ending"),
    [
        ("/completion", {"prompt": "a"}, '"stop":true'),
        ("/v1/completions", {"prompt": "a"}, "[DONE]"),
        ("/v1/chat/completions", MESSAGES, "[DONE]"),
        ("/v1/messages", MESSAGES, "message_stop"),
        ("/generate_stream", {"inputs": "a"}, '"generated_text":"a"'),
        ("/generate", {"text": "a"}, "[DONE]"),
    ],
)
def test_a_queued_stream_gets_pings_and_then_its_answer(server, tmp_path, path, body, ending):
    with (
        streaming(server, "a b", cache_salt=f"hold:{tmp_path}/go", sse_ping_interval=-1),
        server.http.stream("POST", path, json=body | {"stream": True}, timeout=30) as queued,
    ):
        lines = filter(None, queued.iter_lines())
        assert (queued.status_code, [next(lines) for _ in range(3)]) == (200, [":"] * 3)
        (tmp_path / "go").touch()
        assert ending in list(lines)[-1]


def test_a_queued_stream_that_leaves_gives_up_its_place(server, tmp_path):
    with streaming(server, "a b", cache_salt=f"hold:{tmp_path}/never"), streaming(server, "queued"):
        assert server.http.get("/status").json()["queue"]["length"] == 1
    wait_until_idle(server)


def test_no_character_breaks_an_events_line():
    line, blank = sse({LINE_BREAKS: LINE_BREAKS}).decode().splitlines()
    assert (json.loads(line.removeprefix("data: ")), blank) == ({LINE_BREAKS: LINE_BREAKS}, "")


def test_common_clients_read_the_same_text(server):
    text = f"Grüße 公园 {LINE_BREAKS} \\\u2028 end"
    url, body = f"{server.url}/completion", {"prompt": text, "stream": True}
    with httpx.stream("POST", url, json=body, trust_env=False) as reply:
        assert joined(events_of(reply.iter_lines())) == text
    with requests.Session() as session:
        session.trust_env = False
        for as_text in (True, False):
            lines = session.post(url, json=body, stream=True).iter_lines(decode_unicode=as_text)
            assert joined(events_of(line if as_text else line.decode() for line in lines)) == text


def test_each_event_is_one_chunk_however_many_leave_together(server):
    """Some of llama.cpp's clients parse each chunk by itself."""
    body = {"prompt": "a b", "stream": True, "ignore_eos": True, "n_predict": 1000, "sse_ping_interval": -1}
    with requests.Session() as session:
        session.trust_env = False
        chunks = session.post(f"{server.url}/completion", json=body, stream=True).raw.read_chunked()
        counts = [json.loads(chunk.removeprefix(b"data: "))["tokens_predicted"] for chunk in chunks]
    assert counts == [*range(1, 1001), 1000]


def test_the_writes_of_one_turn_leave_together_and_wait_for_no_more():
    async def packets():
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)  # which keeps each write apart
        with ours, theirs:
            reply = ReplyTransport(SimpleNamespace(write=ours.send, is_closing=lambda: False), ours.close)
            for turn in ([b"a", b"b"], [b"c"], [bytes(MOST_GATHERED_BYTES), b"d", b"e"]):
                for data in turn:
                    reply.write(data)
                await asyncio.sleep(0)
            reply.close()
            return list(iter(lambda: theirs.recv(1 << 20), b""))

    assert asyncio.run(packets()) == [b"ab", b"c", bytes(MOST_GATHERED_BYTES) + b"d", b"e"]
