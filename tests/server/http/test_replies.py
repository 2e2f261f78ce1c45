"""What the log and the metrics say of each request, and what a key may do with slot files."""

import json
import re
import shutil
import uuid

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.talk import connect, parrot_server, streaming

ALICE, BOB, UNNAMED, ALSO_UNNAMED = (f"sk-secret-of-{letter}" for letter in "abcd")
PROMPT = list(range(100))


@pytest.fixture(scope="module")
def slot_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory, slot_folder):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(f"{ALICE} name=alice\n{BOB} name=bob\n{UNNAMED}\n{ALSO_UNNAMED}\n")
    flags = ("--api-key-file", keys, "--log-jsonl", "--metrics", "--slot-save-path", slot_folder, "-np", 1, "-v")
    with parrot_server(tiny_model, *flags, "-c", 1024, "--embeddings", "--pooling", "last") as running:
        running.http.headers["x-api-key"] = ALICE
        yield running
        assert "secret" not in running.log() + running.http.get("/metrics").text


def post(server, key, path="/completion", **body):
    return server.http.post(path, json=body, headers={"x-api-key": key})


def entry_with(server, **wanted):
    """Every line must be JSON, those of the start and of the engine too."""

    def found():
        entries = map(json.loads, server.log().split("\n")[:-1])
        return [entry for entry in entries if wanted.items() <= entry.items()]

    (entry,) = server.wait_for(found, f"a line with {wanted}")
    return entry


def entry_of(server, reply):
    return entry_with(server, id=reply.headers["x-request-id"])


def metric(server, name, **labels):
    samples = (
        each for family in text_string_to_metric_families(server.http.get("/metrics").text) for each in family.samples
    )
    return sum(
        each.value for each in samples if each.name == f"manyslot:{name}" and labels.items() <= each.labels.items()
    )


def test_a_requests_line_agrees_with_its_reply(server):
    reply = [post(server, BOB, prompt=PROMPT, n_predict=7, cache_salt="line") for _ in range(2)][-1]
    entry, timings = entry_of(server, reply), reply.json()["timings"]
    assert (entry["type"], entry["key"], entry["peer"], entry["status"]) == ("request", "bob", "127.0.0.1", 200)
    assert [entry[f"{kind}_tokens"] for kind in ("prompt", "cached", "generated")] == [100, timings["cache_n"], 7]
    assert entry["finish"] == reply.json()["stop_type"] == "limit"
    assert 0 < entry["queued_ms"] <= entry["first_token_ms"] <= entry["elapsed_ms"]
    assert re.fullmatch(
        rf"POST /completion 200 .* ended by limit; id={entry['id']} key=bob peer=127.0.0.1", entry["msg"]
    )


def test_an_embedding_is_not_logged_as_cut_short(server):
    entry = entry_of(server, post(server, BOB, "/embedding", content=[PROMPT, PROMPT[:5]]))
    assert (entry["prompt_tokens"], entry["generated_tokens"], entry["finish"]) == (105, 0, "done")


def test_openais_client_gets_its_own_id_back(server):
    client, given = openai.OpenAI(base_url=f"{server.url}/v1", api_key=ALICE), f"Root=1-{uuid.uuid4()};Sampled=1"
    answer = client.chat.completions.create(
        model="m", messages=[{"role": "user", "content": "hi"}], extra_headers={"X-Request-Id": given}
    )
    assert answer._request_id == entry_with(server, id=given)["id"]


@pytest.mark.parametrize("given", [b"", b"a key=bob", b"x" * 129, b"\xff\xfe", b'a"b'])
def test_an_id_that_could_forge_a_line_is_replaced(server, given):
    reply = server.http.post("/tokenize", json={"content": "a"}, headers={"x-request-id": given})
    assert re.fullmatch("[0-9a-f]{24}", entry_of(server, reply)["id"])


def test_a_misplaced_key_is_hidden(server):
    server.http.post(f"/v1/{BOB}/chat?key={BOB}", headers={"x-request-id": f"for-{BOB}"})
    assert entry_with(server, id="for-[key]")["path"] == "/v1/[key]/chat"


@pytest.mark.parametrize(
    ("key", "path", "body", "status", "reason", "route"),
    [
        ("wrong-secret", "/v1/messages", {}, 401, "invalid_key", "/v1/messages"),
        (BOB, "/completion", {"prompt": "a secret", "top_k": "secret"}, 400, "invalid_field:top_k", "/completion"),
        (BOB, "/completion", {"prompt": PROMPT * 20}, 400, "context_exceeded", "/completion"),
        (BOB, "/completion", {"prompt": "a", "grammar": "root ::= secret"}, 400, "invalid_request", "/completion"),
        (BOB, "/slots/7", {}, 400, "invalid_request", "/slots/{number}"),
        (BOB, "/no/such/path", {}, 404, "not_found", "other"),
        (
            BOB,
            "/completion",
            {"prompt": "a b", "cache_salt": "fail", "stream": True},
            500,
            "server_error",
            "/completion",
        ),
    ],
)
def test_an_error_is_logged_with_its_reason_and_counted(server, key, path, body, status, reason, route):
    before = metric(server, "replies_total", route=route, status=str(status))
    entry = entry_of(server, post(server, key, path, **body))
    assert (entry["error_status"], entry["error"], entry["finish"]) == (status, reason, None)
    assert entry["status"] == (200 if "stream" in body else status)
    assert metric(server, "replies_total", route=route, status=str(status)) == before + 1


def test_what_is_not_http_is_logged_and_counted(server):
    with connect(server) as client:
        client.sendall(b"a secret\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 400")
    assert entry_with(server, error="invalid_http")["status"] == 400
    assert metric(server, "replies_total", route="other", status="400") == 1


def test_a_client_that_gives_up_in_the_queue_shows_its_wait(server, tmp_path):
    body = json.dumps({"prompt": "a"}).encode()
    head = f"POST /completion HTTP/1.1\r\nX-Api-Key: {BOB}\r\nX-Request-Id: left\r\nContent-Length: {len(body)}\r\n\r\n"
    waits = metric(server, "key_queue_seconds_count", key="bob")
    with streaming(server, "a b", cache_salt=f"hold:{tmp_path}/never"):
        with connect(server) as client:
            client.sendall(head.encode() + body)
            server.wait_for(lambda: server.http.get("/status").json()["queue"]["length"], "it to queue")
        entry = entry_with(server, id="left")
    assert (entry["status"], entry["error"], entry["slot"], entry["first_token_ms"]) == (499, "hang_up", -1, None)
    assert entry["queued_ms"] >= entry["elapsed_ms"] > 0
    assert metric(server, "key_queue_seconds_count", key="bob") == waits + 1


def test_metrics_by_key_add_up_to_the_replies(server):
    names = [f"key_{name}" for name in ("prompt_tokens_total", "cached_tokens_total", "generated_tokens_total")]
    names += ["key_queue_seconds_count", "key_first_token_seconds_count"]

    def counts():
        return [[metric(server, name, key=key) for name in names] for key in ("alice", "#3", "bob")]

    before = counts()
    for key, tokens in ((ALICE, 3), (ALICE, 4), (UNNAMED, 5)):
        post(server, key, prompt=PROMPT, n_predict=tokens, cache_salt="metrics")
    added = [[new - old for new, old in zip(*rows, strict=True)] for rows in zip(counts(), before, strict=True)]
    assert added == [[200, 96, 7, 2, 2], [100, 0, 5, 1, 1], [0] * 5]


def test_a_keys_slot_files_are_its_own_and_older_ones_still_open(server, slot_folder):
    def save(key, name, tokens):
        post(server, key, prompt=PROMPT[:tokens], n_predict=1)
        return post(server, key, "/slots/0?action=save", filename=name).status_code

    def restore(key, name):
        return post(server, key, "/slots/0?action=restore", filename=name).json().get("n_restored")

    keys = ALICE, UNNAMED, BOB, ALSO_UNNAMED
    assert [save(ALICE, "chat", 10), save(UNNAMED, "chat", 20)] == [200] * 2
    assert [restore(key, "chat") for key in keys] == [10, 20, None, None]
    assert [save(BOB, "chat", 30), save(ALSO_UNNAMED, "chat", 40)] == [200] * 2
    for name in ("key:alice", "key:alice/chat", "../key:alice/chat", str(slot_folder / "key:alice" / "chat")):
        assert (save(BOB, name, 50), restore(BOB, name)) == (400, None)
    assert [restore(key, "chat") for key in keys] == [10, 20, 30, 40]
    assert [path.is_dir() and "secret" not in path.name for path in slot_folder.iterdir()] == [True] * 4

    shutil.copy(slot_folder / "key:alice" / "chat", slot_folder / "older")
    assert save(UNNAMED, "older", 60) == 200
    assert [restore(key, "older") for key in keys] == [10, 60, 10, 10]
