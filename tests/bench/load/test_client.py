"""The load client counts what a server says, and calls everything else a failure."""

import socket

import pytest

from manyslot.bench.errors import BenchError
from manyslot.bench.load.client import Endpoint, Exchange, completion
from manyslot.bench.load.replies import read_reply, send_all
from manyslot.bench.load.workload import Prompts, Workload


def endpoint_of(url, timeout_seconds=60):
    return Endpoint.from_url(url, "", timeout_seconds)


@pytest.mark.parametrize("route", ["", "/v1"])
@pytest.mark.parametrize("new_tokens", [1, 3, 20])
def test_tokens_are_counted_whatever_the_events_and_chunks(mock, route, new_tokens):
    replies = Workload(9, new_tokens).send(endpoint_of(mock.url + route), 5, Prompts("a", 1000))
    assert [(r.failure, r.prompt_tokens, len(r.token_times)) for r in replies] == [("", 9, new_tokens)] * 5
    assert all([r.sent_at, *r.token_times] == sorted([r.sent_at, *r.token_times]) for r in replies)
    assert all(body["ignore_eos"] for body in mock.bodies)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("short", "7 tokens instead of 8"),
        ("cut", "ended before its final event"),
        ("error", "full"),
        ("garble", "cannot be read"),
        ("refuse", "status 400"),
        ("hang", "no end within"),
    ],
)
def test_a_bad_reply_is_a_failure_with_its_reason(mock, fault, reason):
    endpoint = endpoint_of(mock.url, 0.05 if fault == "hang" else 60)
    [reply] = send_all([completion(endpoint, [1, 2], 8, {"fault": fault})], 8)
    assert reason in reply.failure


def test_a_closed_port_is_a_failure():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        [reply] = send_all([completion(Endpoint(*unheard.getsockname()), [1], 2)], 2)
    assert "cannot connect" in reply.failure


def test_a_token_arrives_with_the_last_byte_of_its_event():
    exchange = Exchange(Endpoint("127.0.0.1", 0), b"")
    exchange.received = [
        (1.0, b'HTTP/1.1 200 OK\r\n\r\ndata: {"tokens_predicted": 1, '),
        (2.0, b'"stop": false}\n\n'),
        (5.0, b'data: {"tokens_predicted": 3}\n\n'),
        (6.0, b'data: {"stop": true, "tokens_predicted": 3, "tokens_evaluated": 7, "timings": {"prompt_n": 2}}\n\n'),
    ]
    reply = read_reply(exchange, 3)
    assert (reply.token_times, reply.cached_tokens, reply.failure) == ([2.0, 5.0, 5.0], 5, "")


@pytest.mark.parametrize(
    ("given", "path", "openai"),
    [
        ("/", "/completion", False),
        ("/llm/completions", "/llm/completions", False),
        ("/llm/v1/", "/llm/v1/completions", True),
        ("/v1/completions", "/v1/completions", True),
    ],
)
def test_the_url_chooses_the_dialect(given, path, openai):
    endpoint = endpoint_of(f"http://127.0.0.1:1{given}")
    assert (endpoint.path, endpoint.speaks_openai) == (path, openai)


@pytest.mark.parametrize("url", ["127.0.0.1:80", "http://127.0.0.1:port", "http://127.0.0.1/v1/chat/completions"])
def test_an_unusable_url_is_refused(url):
    with pytest.raises(BenchError):
        endpoint_of(url)
