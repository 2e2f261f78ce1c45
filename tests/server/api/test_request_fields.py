"""A field that changes the answer is obeyed or refused, on every route."""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from tests.server.api.wire import stream_data
from tests.server.talk import complete

CHAT = "/v1/chat/completions"


class Route(NamedTuple):
    path: str
    body: Callable  # of a prompt and the fields that steer the answer
    text: Callable


def with_prompt(prompt, fields):
    return {"prompt": prompt, **fields}


def with_messages(prompt, fields):
    return {"messages": [{"role": "user", "content": prompt}], **fields}


ROUTES = {
    "llama.cpp": Route("/completion", with_prompt, lambda reply: reply["content"]),
    "text": Route("/v1/completions", with_prompt, lambda reply: reply["choices"][0]["text"]),
    "chat": Route(CHAT, with_messages, lambda reply: reply["choices"][0]["message"]["content"]),
    "anthropic": Route("/v1/messages", with_messages, lambda reply: "".join(part["text"] for part in reply["content"])),
    "tgi": Route(
        "/generate",
        lambda prompt, fields: {"inputs": prompt, "parameters": fields},
        lambda reply: reply["generated_text"],
    ),
    "sglang": Route(
        "/generate", lambda prompt, fields: {"text": prompt, "sampling_params": fields}, lambda reply: reply["text"]
    ),
}
each_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
all_but_tgi = pytest.mark.parametrize("route", [route for name, route in ROUTES.items() if name != "tgi"])


def ask(actor, route, wish, prompt="hi", **fields):
    fields = {"cache_salt": wish, "temperature": 0, "max_tokens": 12} | fields
    return actor.http.post(route.path, json=route.body(prompt, fields))


def said(actor, route, wish, **fields):
    reply = ask(actor, route, wish, **fields)
    assert reply.status_code == 200, reply.text
    return route.text(reply.json())


@each_route
def test_a_seed_repeats_its_answer_and_all_its_bits_count(actor, route):
    seeds = [5, 5 + 2**32, 2**63 - 1, 2**64 - 1, 2**33 - 1, -2, -(2**32) - 1]
    at_random = {"temperature": 1000, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True}
    first, again = ([said(actor, route, "", seed=seed, **at_random) for seed in seeds] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(seeds)
    assert said(actor, route, "", seed=-1, **at_random) != said(actor, route, "", seed=-1, **at_random)


def test_the_echoed_seeds_are_those_used(actor):
    finals = complete(actor, "hi", seed=2**64 - 1, n=2, n_predict=1)
    assert [final["generation_settings"]["seed"] for final in finals] == [2**64 - 1, 0]
    at_random = {"temperature": 1000, "top_k": 0, "n_predict": 12, "ignore_eos": True, "seed": 2**32 - 1}
    assert complete(actor, "hi", **at_random)["content"] != complete(actor, "hi", **at_random)["content"]


# The wish, "7", has a logit of 100 and its rival has 50. It was last seen further back than the default window of 64.
FAR_BACK = {"prompt": "7" + "1" * 100, "max_tokens": 1, "logit_bias": {str(ord("8")): 50}}


@each_route
def test_repetition_penalty_counts_the_whole_prompt(actor, route):
    assert [said(actor, route, "7", **FAR_BACK, repetition_penalty=penalty) for penalty in (1, 4)] == ["7", "8"]


def test_a_window_of_minus_one_is_the_whole_context(actor):
    route = ROUTES["llama.cpp"]
    assert [said(actor, route, "7", **FAR_BACK, repeat_penalty=4, repeat_last_n=n) for n in (64, -1)] == ["7", "8"]
    dry = FAR_BACK | {"prompt": "2347" + "1" * 100 + "234", "dry_multiplier": 60, "dry_sequence_breakers": []}
    assert [said(actor, route, "7", **dry, dry_penalty_last_n=n) for n in (64, -1)] == ["7", "8"]


@each_route
@pytest.mark.parametrize("name", ["min_tokens", "min_new_tokens"])
def test_no_answer_ends_before_min_tokens(actor, route, name):
    assert said(actor, route, "12", logit_bias={str(ord("8")): 50}, **{name: 5}) == "12888"


@each_route
def test_a_stop_token_ends_the_answer(actor, route):
    assert said(actor, route, "12345", stop_token_ids=[ord("3")], include_stop_str_in_output=True) == "123"


@all_but_tgi
def test_a_stop_tokens_text_is_left_out(actor, route):
    assert said(actor, route, "12345", stop_token_ids=[ord("3")]) == "12"


@all_but_tgi
@pytest.mark.parametrize("name", ["include_stop_str_in_output", "no_stop_trim"])
def test_a_stop_string_can_be_kept(actor, route, name):
    assert [said(actor, route, "12345", stop=["34"], **{name: keeps}) for keeps in (False, True)] == ["12", "1234"]


@each_route
def test_control_tokens_can_be_shown(actor, route):
    texts = [said(actor, route, "1<|im_start|>2", skip_special_tokens=skips) for skips in (True, False)]
    assert texts == ["12", "1<|im_start|>2"]


@each_route
def test_a_bad_word_is_never_drawn(actor, route):
    assert said(actor, route, "172", bad_words=["7"], logit_bias={str(ord("8")): 50}) == "182"


REFUSED = [
    ("use_beam_search", True),
    ("best_of", 2),
    ("allowed_token_ids", [0]),
    ("bad_words", ["1234"]),
    ("suffix", "}"),
    ("return_token_ids", True),
    ("stop_regex", "a+"),
    ("lora", [{"id": 0, "scale": 1}]),
    ("web_search_options", {}),
    ("modalities", ["text", "audio"]),
    ("thread", {"type": "continue", "previous_message_id": "a"}),
    ("structured_outputs", {"structural_tag": "{}"}),
    ("samplers", ["top_k", "temprature"]),
    ("samplers", "kqt"),
    ("logit_bias", [[5]]),
    ("logit_bias", [5, 1]),
    ("logit_bias", [[5, "1"]]),
    ("logit_bias", {"5": True}),
    ("logit_bias", {"99999": 1}),
    ("stop_token_ids", [99999]),
    ("repetition_penalty", 0),
]
NEUTRAL = {
    **{"use_beam_search": False, "best_of": 1, "allowed_token_ids": None, "bad_words": [], "suffix": "", "lora": []},
    **{"modalities": ["text"], "echo": False, "length_penalty": 1, "min_tokens": 0, "stop_token_ids": [], "top_k": -1},
    **{"logit_bias": {}, "watermark": False, "lora_path": [None], "spaces_between_special_tokens": True},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
}


@each_route
def test_what_cannot_be_obeyed_is_refused_by_name_unless_it_is_neutral(actor, route):
    for name, value in REFUSED:
        reply = ask(actor, route, "12", **{name: value})
        assert reply.status_code == (422 if route is ROUTES["tgi"] else 400) and name in reply.text, (name, value)
    assert said(actor, route, "12", **NEUTRAL) == "12"


@pytest.mark.parametrize(
    ("name", "saved", "meant"),
    [
        ("samplers", ["top_k", "tfs_z", "typical_p", "Top-P"], ["top_k", "typ_p", "top_p"]),
        ("samplers", "top_k;temperature;", ["top_k", "temperature"]),
        ("samplers", "kft", ["top_k", "temperature"]),
        ("dry_sequence_breakers", '["\\n", ":"]', ["\n", ":"]),
        ("dry_sequence_breakers", "[", ["["]),
        ("dry_sequence_breakers", [], []),
    ],
)
def test_values_as_saved_settings_have_them(parrot, name, saved, meant):
    assert complete(parrot, "hi", **{name: saved})["generation_settings"][name] == meant


def test_echoed_settings_can_be_sent_again(parrot):
    fields = {"repeat_last_n": -1, "logit_bias": [[5, False], [6, 1.5]], "preserved_tokens": ["<|im_start|>"]}
    echoed = complete(parrot, "hi", seed=-7, **fields)["generation_settings"]
    assert echoed["repeat_last_n"] == -1
    assert complete(parrot, "hi", **echoed)["generation_settings"] == echoed


def test_a_prompt_is_cut_only_as_asked(parrot):
    def kept(**fields):
        return complete(parrot, "12345", **fields)["prompt"]

    assert [kept(truncate_prompt_tokens=count) for count in (2, 9, -1)] == ["45", "12345", "12345"]
    assert kept(truncate_prompt_tokens=2, truncation_side="right") == "12"
    body = with_messages("1" * 5000, {"truncate_prompt_tokens": -1, "max_tokens": 6})
    assert parrot.http.post(CHAT, json=body).json()["usage"]["prompt_tokens"] == 4096 - 6


@pytest.mark.parametrize(("prompt", "texts"), [("12", ["1212"] * 2), (["1", [ord("2")]], ["11", "11", "22", "22"])])
def test_echo_puts_each_prompt_before_its_answers(parrot, prompt, texts):
    body = {"prompt": prompt, "echo": True, "n": 2}
    assert [choice["text"] for choice in parrot.http.post("/v1/completions", json=body).json()["choices"]] == texts
    *chunks, _ = stream_data(parrot.http.post("/v1/completions", json=body | {"stream": True}))
    pieces = [chunk["choices"][0] for chunk in chunks]
    assert ["".join(piece["text"] for piece in pieces if piece["index"] == at) for at in range(len(texts))] == texts


def whole_and_streamed(actor, body, key):
    *chunks, _ = stream_data(actor.http.post(CHAT, json=body | {"stream": True}))
    whole = actor.http.post(CHAT, json=body).json()["choices"][0]["message"].get(key, "")
    return whole, "".join(chunk["choices"][0]["delta"].get(key) or "" for chunk in chunks)


def test_echo_repeats_a_continued_message(actor):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "12"}]
    body = {"messages": messages, "cache_salt": "34", "echo": True}
    assert whole_and_streamed(actor, body, "content") == ("1234", "1234")


def test_thoughts_can_be_left_out_of_the_reply(actor):
    body = with_messages("hi", {"cache_salt": "<think>1</think>2"})
    assert whole_and_streamed(actor, body, "reasoning_content") == ("1", "1")
    assert whole_and_streamed(actor, body | {"include_reasoning": False}, "reasoning_content") == ("", "")
    assert whole_and_streamed(actor, body | {"include_reasoning": False}, "content") == ("2", "2")
