"""With no flag set, only this machine's pages get an answer, and one key learns nothing of another's work."""

import pytest

from tests.server.talk import parrot_server, streaming

PROMPT = list(range(100))


@pytest.fixture(scope="module")
def open_server(tiny_model):
    with parrot_server(tiny_model, "--no-slots") as running:
        yield running


@pytest.fixture(scope="module")
def slot_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def server(tiny_model, slot_folder):
    flags = ("--api-key", "one,two", "--slot-save-path", slot_folder, "--embeddings")
    with parrot_server(tiny_model, *flags, "--pooling", "last") as running:
        yield running


def post(server, key, path, **body):
    return server.http.post(path, json=body, headers={"x-api-key": key})


def cached(server, key, salt, **fields):
    return post(server, key, "/completion", prompt=PROMPT, n_predict=1, cache_salt=salt, **fields).json()["timings"][
        "cache_n"
    ]


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://site.example"},
        {"origin": "null"},
        {"origin": "http://localhost.site.example"},
        {"origin": "http://192.0.2.1:3000"},
        {"sec-fetch-site": "cross-site"},
        {"host": "site.example"},
        {"host": "site.example", "origin": "http://site.example"},
    ],
)
def test_without_a_key_another_sites_page_is_refused(open_server, headers):
    reply = open_server.http.post("/completion", json={"prompt": "hi"}, headers=headers)
    assert (reply.status_code, "--cors-origins" in reply.text) == (403, True)
    for answer in (reply, open_server.http.options("/completion", headers=headers)):
        assert "access-control-allow-origin" not in answer.headers


@pytest.mark.parametrize(
    "headers",
    [
        *({"origin": f"http://{name}:3000"} for name in ("localhost", "127.0.0.1", "[::1]", "app.localhost")),
        {"origin": "vscode-webview://0a1b"},
        {"host": "host.docker.internal:9931"},
        {"host": "192.0.2.1"},
    ],
)
def test_without_a_key_this_machines_pages_and_containers_are_served(open_server, headers):
    reply = open_server.http.post("/completion", json={"prompt": "hi"}, headers=headers)
    assert (reply.status_code, reply.headers.get("access-control-allow-origin")) == (200, headers.get("origin"))


def test_with_a_key_any_origin_may_call(server):
    headers = {"origin": "https://site.example", "host": "llm.example", "x-api-key": "one"}
    assert server.http.get("/props", headers=headers).headers["access-control-allow-origin"] == "https://site.example"


def test_no_slots_closes_the_status_too(open_server):
    assert [open_server.http.get(path).status_code for path in ("/slots", "/status")] == [501, 501]


def test_the_key_counts_beside_a_proxys_own_authorization(server):
    for headers in (
        {"authorization": "Basic cHJveHk=", "x-api-key": "one"},
        {"authorization": "one", "x-api-key": "a"},
    ):
        assert server.http.get("/props", headers=headers).status_code == 200


def test_keys_find_only_their_own_pages(server):
    assert [cached(server, key, "") for key in ("one", "two", "one", "two")] == [0, 0, 96, 96]


def test_no_salt_reaches_another_keys_pages(server):
    cached(server, "two", "secret")
    assert [cached(server, "one", salt) for salt in ("secret", "1:secret", "twosecret")] == [0, 0, 0]


def test_the_operator_may_let_keys_share(tiny_model):
    with parrot_server(tiny_model, "--api-key", "one,two", "--api-keys-share") as server:
        assert [cached(server, key, "") for key in ("one", "two")] == [0, 96]


def test_a_slot_is_saved_by_its_last_user_and_restored_into_the_callers_scope(server, slot_folder):
    cached(server, "one", "slot", id_slot=3)
    for action in ("save", "erase"):
        assert post(server, "two", f"/slots/3?action={action}", filename="chat").status_code == 403
    assert post(server, "one", "/slots/3?action=save", filename="chat").json()["n_saved"] == 100
    assert post(server, "one", "/slots/3?action=erase").json()["n_erased"] == 100
    assert post(server, "two", "/slots/4?action=restore", filename="chat").status_code == 400
    (saved,) = slot_folder.glob("*/chat")
    saved.rename(slot_folder / "chat")  # where files belong to no key
    assert post(server, "two", "/slots/4?action=restore", filename="chat").json()["n_restored"] == 100
    assert [cached(server, key, "slot") for key in ("one", "two")] == [0, 96]


def test_another_key_sees_only_a_requests_size(server, tmp_path):
    def view(key):
        slots, status = (server.http.get(path, headers={"x-api-key": key}).json() for path in ("/slots", "/status"))
        return slots[5], status["slots"]

    salt = f"hold:{tmp_path}/go"
    cached(server, "one", salt)
    server.http.headers["x-api-key"] = "one"
    with streaming(server, PROMPT, seed=4242, id_slot=5, cache_salt=salt) as events:
        del server.http.headers["x-api-key"]
        next(events)
        (own, (own_activity,)), (others, (others_activity,)) = view("one"), view("two")
    assert (own["params"]["seed"], own["n_prompt_tokens_cache"], own_activity["cached_tokens"]) == (4242, 96, 96)
    assert others.keys() == {"id", "n_ctx", "speculative", "is_processing", "n_prompt_tokens", "next_token"}
    assert (others["n_prompt_tokens"], others_activity["cached_tokens"]) == (100, 0)
    assert "params" not in view("two")[0]
