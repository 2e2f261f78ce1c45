"""Requests with different salts share no page, on any route and wherever the salt stands."""

import pytest

from tests.server.talk import status


def at_top(path, make_body, name="cache_salt"):
    return path, lambda text, salt: make_body(text) | {name: salt}


def inside(path, make_body, holder):
    return path, lambda text, salt: (body := make_body(text)) | {holder: body.get(holder, {}) | {"cache_salt": salt}}


def plain(text):
    return {"prompt": text, "max_tokens": 1}


def chat(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


def tgi(text):
    return {"inputs": text, "parameters": {"max_new_tokens": 1}}


def sglang(text):
    return {"text": text, "sampling_params": {"max_new_tokens": 1}}


PLACES = {
    "completion": at_top("/completion", plain),
    "text": at_top("/v1/completions", plain),
    "chat": at_top("/v1/chat/completions", chat),
    "chat, extra_key": at_top("/v1/chat/completions", chat, "extra_key"),
    "anthropic": at_top("/v1/messages", chat),
    "anthropic, extra_params": inside("/v1/messages", chat, "extra_params"),
    "anthropic, both": inside("/v1/messages", lambda text: chat(text) | {"cache_salt": "same"}, "extra_params"),
    "tgi": at_top("/generate", tgi),
    "tgi, root": at_top("/", tgi),
    "tgi, stream": inside("/generate_stream", tgi, "parameters"),
    "sglang": at_top("/generate", sglang),
    "sglang, sampling_params": inside("/generate", sglang, "sampling_params"),
    "sglang, extra_key": at_top("/generate", lambda text: sglang(text) | {"cache_salt": "same"}, "extra_key"),
    "sglang, batch": ("/generate", lambda text, salt: sglang([text]) | {"extra_key": [salt]}),
}


@pytest.mark.parametrize("place", PLACES)
def test_only_the_same_salt_finds_the_pages(parrot, place):
    path, make_body = PLACES[place]

    def cached_tokens(salt):
        before = status(parrot)["totals"]["cached_tokens"]
        reply = parrot.http.post(path, json=make_body(f"{place}: 0123456789" * 12, salt))
        assert reply.status_code == 200, reply.text
        return status(parrot)["totals"]["cached_tokens"] - before

    found = [cached_tokens(f"{place} {salt}") > 0 for salt in ("one", "two", "one")]
    assert found == [False, False, True]
