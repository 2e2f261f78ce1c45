"""Small things that scripts written for llama-server rely on."""

import pytest

from manyslot.bench.random_model import write_random_model
from tests.server.api.wire import NOTHING, QUESTION, stream_data
from tests.server.talk import parrot_server, stream

CHAT = "/v1/chat/completions"
ASK = {"messages": QUESTION, "max_tokens": 2}


@pytest.mark.parametrize("path", [CHAT, "/chat/completions"])
def test_input_tokens_are_those_that_the_chat_uses(parrot, path):
    used = parrot.http.post(path, json=ASK).json()["usage"]["prompt_tokens"]
    counted = parrot.http.post(f"{path}/input_tokens", json=ASK).json()
    assert counted == {"object": "response.input_tokens", "input_tokens": used}


@pytest.mark.parametrize(("path", "body"), [(CHAT, ASK), ("/v1/completions", {"prompt": QUESTION[0]["content"]})])
def test_verbose_shows_the_prompt(parrot, path, body):
    whole = parrot.http.post(path, json=body | {"verbose": True}).json()
    *_, last, _ = stream_data(parrot.http.post(path, json=body | {"verbose": True, "stream": True}))
    assert QUESTION[0]["content"] in whole["__verbose"]["prompt"] == last["__verbose"]["prompt"]
    assert "__verbose" not in parrot.http.post(path, json=body).json()


def test_the_start_times_header_has_its_capitals(parrot):
    started = parrot.http.get("/v1/models").json()["data"][0]["created"]
    assert (b"Process-Start-Time-Unix", b"%d" % started) in parrot.http.get("/metrics").headers.raw


def test_progress_counts_what_is_computed_so_far(parrot):
    events = stream(parrot, [300] * 50, n_predict=1, cache_prompt=False, return_progress=True, timings_per_token=True)
    assert [event["timings"]["prompt_n"] for event in events if "prompt_progress" in event] == [0, 50]


def test_the_formats_in_use_are_named(actor):
    def formats(settings):
        return settings["chat_format"], settings["reasoning_format"]

    def of_chat(**fields):
        reply = actor.http.post(CHAT, json=ASK | {"verbose": True} | fields).json()
        return formats(reply["__verbose"]["generation_settings"])

    tools = [{"function": {"name": "clock", "parameters": NOTHING}}]
    properties = actor.http.get("/props").json()
    assert (
        formats(properties["default_generation_settings"]["params"]) == of_chat(tools=tools) == ("hermes", "deepseek")
    )
    assert of_chat(reasoning_format="none") == ("Content-only", "none")
    assert properties["guesses"] == []


def test_props_show_what_was_guessed_about_the_model(tmp_path):
    model = write_random_model(tmp_path / "model.gguf")
    model.write_bytes(
        model.read_bytes().replace(b".ggml.pre", b".ggml.xxx").replace(b".chat_template", b".xxxx_template")
    )
    with parrot_server(model) as server:
        guesses = " ".join(server.http.get("/props").json()["guesses"])
    assert "pre-tokenizer" in guesses and "ChatML" in guesses


def test_an_embedding_names_the_model_that_was_asked_for(chat_http):
    names = [
        chat_http.post("/v1/embeddings", json={"input": "a", "model": name}).json()["model"] for name in ("b", None)
    ]
    assert names == ["b", "smol"]
