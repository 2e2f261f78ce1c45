"""POST /completion on a real socket, over a model that says its prompt back."""

import codecs
import json
from http.client import HTTPResponse

import pytest

from tests.server.talk import (
    complete,
    connect,
    events_of,
    joined,
    parrot_server,
    send_and_leave_unread,
    status,
    stream,
    streaming,
    wait_until_idle,
)

SLOTS, QUEUE, CONTEXT = 4, 3, 8192


@pytest.fixture(scope="module")
def server(tiny_model):
    with parrot_server(tiny_model, "-np", SLOTS, "--max-queue", QUEUE, "-a", "z,parrot", "--top-k", 7) as running:
        yield running


def tokens_of(server, text):
    return server.http.post("/tokenize", json={"content": text}).json()["tokens"]


def letters(server, text):
    return [token for letter in text for token in tokens_of(server, letter)]


def test_the_final_object(server):
    prompt = letters(server, "a\nb")
    final = complete(server, prompt, return_tokens=True, top_p=7)
    assert final.items() >= {"content": "a\nb", "prompt": "a\nb", "stop_type": "eos", "model": "parrot"}.items()
    assert final.items() >= {"tokens_predicted": 4, "tokens_evaluated": 3, "tokens_cached": 6}.items()
    assert (final["tokens"][:3], final["has_new_line"], final["truncated"]) == (prompt, True, False)
    assert final["generation_settings"].items() >= {"top_k": 7, "top_p": 1, "seed": 2**32 - 1}.items()
    timings = final["timings"]
    assert timings["predicted_per_token_ms"] == pytest.approx(timings["predicted_ms"] / 3)


@pytest.mark.parametrize("limit", range(1, 12))
def test_a_stream_joins_to_the_unstreamed_reply_wherever_the_limit_falls(server, limit):
    text = "中文🙂!"
    *pieces, final = stream(server, text, n_predict=limit, n_probs=2)
    whole = complete(server, text, n_predict=limit, n_probs=2)
    assert joined(pieces) == whole["content"] == text.encode()[:limit].decode(errors="replace")
    assert [entry for piece in pieces for entry in piece["completion_probabilities"]] == whole[
        "completion_probabilities"
    ]
    assert bytes(entry["bytes"][0] for entry in whole["completion_probabilities"]) == text.encode()[:limit]
    assert whole["completion_probabilities"][0]["top_logprobs"][1]["logprob"] == -3.4028235e38
    assert (final["content"], final["stop"], final["stop_type"]) == ("", True, "limit")


def test_a_stop_string_across_three_tokens_is_never_sent(server):
    prompt, fields = letters(server, "ab<x>cd"), {"stop": ["", "<x>"], "n_probs": 1, "ignore_eos": True}
    events, whole = stream(server, prompt, **fields), complete(server, prompt, **fields)
    assert joined(events) == whole["content"] == "ab"
    assert (whole["stop_type"], whole["stopping_word"], whole["tokens_predicted"]) == ("word", "<x>", 5)
    assert [entry["token"] for entry in whole["completion_probabilities"]] == ["a", "b"]
    wait_until_idle(server)


def test_control_tokens_are_hidden_unless_preserved(server):
    assert complete(server, "a<|im_start|>b")["content"] == "ab"
    assert complete(server, "a<|im_start|>b", preserved_tokens=["<|im_start|>"])["content"] == "a<|im_start|>b"


def test_limits_that_look_at_lines(server):
    assert complete(server, letters(server, "a\n  b\nc"), n_indent=2)["content"] == "a\n  b\n"
    final = complete(server, letters(server, "ab\nc"), t_max_predict_ms=1e-9)
    assert (final["content"], final["stop_type"]) == ("ab\n", "limit")


def test_several_prompts_and_completions_come_in_index_order(server):
    prompts = ["one", [*tokens_of(server, "t"), "wo"], {"prompt_string": "three"}]
    finals = complete(server, prompts, n_cmpl=2, seed=10)
    assert [final["content"] for final in finals] == ["one", "one", "two", "two", "three", "three"]
    assert [final["generation_settings"]["seed"] for final in finals] == [10, 11] * 3
    events = stream(server, prompts, n=2)
    for final in finals:
        own = [event for event in events if event["index"] == final["index"]]
        assert joined(own) == final["content"]
        assert [event["stop"] for event in own] == [False] * (len(own) - 1) + [True]


def test_no_tokens_only_fills_the_cache_and_progress_says_so(server):
    prompt = list(range(300, 400))
    assert complete(server, prompt, n_predict=0).items() >= {"content": "", "tokens_predicted": 0}.items()
    events = stream(server, prompt, n_predict=2, return_progress=True, timings_per_token=True)
    progress = [event["prompt_progress"] for event in events if "prompt_progress" in event]
    assert [(step["cache"], step["processed"], step["total"]) for step in progress] == [(96, 96, 100), (96, 100, 100)]
    assert [event["timings"]["predicted_n"] for event in events if event["tokens"]][-1] == 2
    assert complete(server, prompt, n_predict=1, cache_salt="other")["timings"]["cache_n"] == 0


def test_response_fields(server):
    final = complete(server, "hi", response_fields=["content", "generation_settings/top_k", "content/x", "none"])
    assert final == {"content": "hi", "generation_settings/top_k": 7}


def test_a_full_context_ends_the_answer_and_a_longer_prompt_is_refused(server):
    final = complete(server, [300] * (CONTEXT - 3), ignore_eos=True)
    assert (final["tokens_predicted"], final["truncated"], final["stop_type"]) == (3, True, "limit")
    for streamed in (False, True):
        error = server.http.post("/completion", json={"prompt": [300] * CONTEXT, "stream": streamed}).json()["error"]
        assert error.items() >= {"code": 400, "type": "exceed_context_size_error", "n_ctx": CONTEXT}.items()
        assert error["n_prompt_tokens"] == CONTEXT


@pytest.mark.parametrize("limit", ["n_predict", "max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize(("mark", "encoding"), [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (b"", "utf-16")])
def test_bodies_as_people_send_them(server, limit, mark, encoding):
    body = {"prompt": letters(server, "abc"), "n_predict": None, "stop": None, "novel": {}, limit: 2.0}
    headers = {"content-type": "application/x-www-form-urlencoded"}
    reply = server.http.post("/completions", content=mark + json.dumps(body).encode(encoding), headers=headers)
    assert reply.json()["content"] == "ab"


BAD_BODIES = {
    b"": "no body",
    b'{"prompt": ': "not valid JSON",
    b'{"prompt": "\xff"}': "not valid JSON",
    b"[1]": "must be a JSON object",
    b'{"prompt": "a", "x": ' + b"[" * 500 + b"]" * 500 + b"}": "levels deep",
    b"{}": "Field 'prompt': is required",
    b'{"prompt": []}': "Field 'prompt': ",
    b'{"prompt": ""}': "no tokens",
    b'{"prompt": 5}': "Field 'prompt': ",
    b'{"prompt": [1, true]}': "Field 'prompt': ",
    b'{"prompt": [1, 99999]}': "99999 is outside the vocabulary",
    b'{"prompt": [-1]}': "-1 is outside the vocabulary",
    b'{"prompt": "a", "n_predict": "5"}': "Field 'n_predict': ",
    b'{"prompt": "a", "max_tokens": -2}': "Field 'max_tokens': ",
    b'{"prompt": "a", "stream": 1}': "Field 'stream': ",
    b'{"prompt": "a", "stop": [1]}': "Field 'stop': ",
    b'{"prompt": "a", "n": 5}': "Field 'n': ",
    b'{"prompt": ["a", "b"], "n": 4}': "Send fewer",
    b'{"prompt": "a", "n_probs": 1000}': "Field 'n_probs': ",
    b'{"prompt": "a", "repeat_last_n": -2}': "Field 'repeat_last_n': ",
    b'{"prompt": "a", "dry_sequence_breakers": [1]}': "Field 'dry_sequence_breakers': ",
    b'{"prompt": "a", "grammar": "root ::= ("}': "grammar",
    b'{"prompt": "a", "grammar": "root ::= [a]", "grammar_lazy": true}': "Field 'grammar_triggers': ",
}


def test_bad_bodies_get_a_400_and_no_other_stream_notices(server, tmp_path):
    with streaming(server, "undisturbed", cache_salt=f"hold:{tmp_path}/go") as events:
        for body, message in BAD_BODIES.items():
            reply = server.http.post("/completion", content=body)
            error = reply.json()["error"]
            assert (reply.status_code, error["code"], error["type"]) == (400, 400, "invalid_request_error"), body
            assert message in error["message"], body
        assert server.http.post("/completion", content=b" " * (17 << 20)).status_code == 413
        (tmp_path / "go").touch()
        assert joined(events) == "undisturbed"


def test_a_failure_in_the_engine_ends_only_its_request(server):
    assert server.http.post("/completion", json={"prompt": "a b c", "cache_salt": "fail"}).status_code == 500
    first, last = stream(server, "a b c", cache_salt="fail")
    assert (first["content"], last["error"]["type"]) == ("a", "server_error")
    assert complete(server, "fine")["content"] == "fine"


def test_silence_is_filled_with_pings(server, tmp_path):
    body = {"prompt": "a b", "stream": True, "sse_ping_interval": 0.05, "cache_salt": f"hold:{tmp_path}/never"}
    with server.http.stream("POST", "/completion", json=body) as reply:
        assert reply.headers["content-type"] == "text/event-stream; charset=utf-8"
        assert reply.headers["x-accel-buffering"] == "no"
        assert ":" in reply.iter_lines()
    wait_until_idle(server)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_full_queue_is_refused_at_once_and_clients_that_leave_make_room(server, tmp_path, streamed):
    fields = {"prompt": "a b", "stream": streamed, "cache_salt": f"hold:{tmp_path}/never"}
    clients = [send_and_leave_unread(server, **fields) for _ in range(SLOTS + QUEUE)]
    server.wait_for(lambda: (now := status(server))["queue"]["length"] == QUEUE and len(now["slots"]) == SLOTS, "a jam")
    reply = server.http.post("/completion", json=fields)
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert reply.json()["error"]["type"] == "unavailable_error"
    assert server.http.get("/slots?fail_on_no_slot=1").status_code == 503
    assert server.http.get("/health").json() == {"status": "ok"}
    for client in clients:
        client.close()
    wait_until_idle(server)


def test_two_hundred_hang_ups_lose_no_slot_or_page(server, tmp_path):
    for number in range(200):
        fields = {"prompt": [300 + number] * 70, "stream": number % 2 == 0, "cache_salt": f"hold:{tmp_path}/never"}
        with send_and_leave_unread(server, **fields) as client:
            if number % 4 == 0:
                client.recv(1)
    wait_until_idle(server)
    assert {final["content"] for final in complete(server, "all free", n=SLOTS)} == {"all free"}


def test_a_stalled_reader_is_stopped_holds_up_nobody_and_misses_nothing(server):
    fields = {"n_probs": 2, "timings_per_token": True, "ignore_eos": True, "stream": True, "n_cmpl": 3}
    with send_and_leave_unread(server, prompt="a b", **fields) as client:
        reply = HTTPResponse(client)
        reply.begin()
        assert complete(server, "meanwhile")["content"] == "meanwhile"
        wait_until_idle(server)
        *pieces, last = events_of(reply.read().decode().splitlines())
    assert last["error"]["code"] == 408
    counts = [piece["tokens_predicted"] for piece in pieces if piece["index"] == 0]
    assert counts == list(range(1, len(counts) + 1))
    assert len(counts) < CONTEXT - 3


def test_the_log_has_one_line_a_request_and_no_text(server):
    before = len(server.log())
    complete(server, letters(server, "confidential"))
    server.wait_for(lambda: "12 prompt tokens" in server.log()[before:], "the log line")
    assert server.log()[before:].count("12 prompt tokens (0 cached), 13 generated") == 1
    assert "confidential" not in server.log() + server.http.get("/slots").text


def test_tokenize_and_detokenize(server):
    text = "é <|im_start|>"
    assert server.http.post("/detokenize", json={"tokens": tokens_of(server, text)}).json() == {"content": text}
    entries = server.http.post("/tokenize", json={"content": text, "with_pieces": True}).json()["tokens"]
    assert [entry["piece"] for entry in entries] == [[0xC3], [0xA9], " ", "<|im_start|>"]
    assert len(server.http.post("/tokenize", json={"content": text, "parse_special": False}).json()["tokens"]) > 4
    assert server.http.post("/tokenize", json={}).json() == {"tokens": []}
    assert server.http.post("/detokenize", json={"tokens": [1 << 40]}).status_code == 400


@pytest.mark.parametrize(
    ("method", "path", "words"),
    [
        ("GET", "/metrics", "--metrics"),
        ("POST", "/props", "--props"),
        ("POST", "/slots/0?action=erase", "--slot-save-path"),
        ("POST", "/embedding", "--embeddings"),
        ("POST", "/v1/audio/speech", "text only"),
        ("POST", "/lora-adapters", "LoRA"),
        ("GET", "/v1/responses/resp_1", "not stored"),
    ],
)
def test_what_is_off_or_absent_says_so(server, method, path, words):
    error = server.http.request(method, path, json={}).json()["error"]
    assert (error["code"], error["type"]) == (501, "not_supported_error")
    assert words in error["message"]


def test_unknown_routes_and_methods_are_404(server):
    for path in ("/nothing", "/completion", "/docs", "/openapi.json"):
        assert server.http.get(path).json()["error"]["message"] == "File Not Found"


def test_an_offer_to_upgrade_to_http2_is_declined_and_the_body_still_read(server):
    # Java's HttpClient and `curl --http2` make it with every request.
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABkAAQAAP__"}
    for content in (b'{"prompt": "hi"}', iter([b'{"prompt"', b': "hi"}'])):
        assert server.http.post("/completion", content=content, headers=offer).json().get("content") == "hi"


def test_endless_headers_are_refused(server):
    with connect(server) as client, client.makefile("rb") as reply:
        client.sendall(b"GET /health HTTP/1.1\r\nCookie: " + b"x" * (64 << 20))
        assert reply.read().startswith(b"HTTP/1.1 400")
    assert server.http.get("/health").status_code == 200
