"""Requests share one small pool on a real server: they reuse all that they can, and get the answers they get alone."""

import pytest

from manyslot.slots.runner import PAGE_TOKENS
from tests.faults.answers import GREEDY, answer, at_once, cold_answer, native_server, post, words
from tests.server.chat.toy_chat import template_text
from tests.server.talk import complete, status, stream, wait_until_idle

POOL_TOKENS = 1024
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tiny_model):
    drops_thoughts = ("--chat-template", template_text("hermes"), "--reasoning-format", "none")
    with native_server(tiny_model, "-c", POOL_TOKENS, "-np", 8, "-t", 1, *drops_thoughts) as running:
        yield running


def said(role, content):
    return {"role": role, "content": content}


def chat(server, messages, **fields):
    fields = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": True, "top_logprobs": 2} | fields
    return post(server, CHAT, messages=messages, **fields)


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def reused(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def prompt_tokens(server, messages):
    prompt = post(server, "/apply-template", messages=messages)["prompt"]
    return post(server, "/tokenize", content=prompt)["tokens"]


def shared_tokens(one, other):
    return next(place for place, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)


def prose(server, seed, count):
    return post(server, "/detokenize", tokens=words(seed, count))["content"]


@pytest.mark.parametrize("copies", [2, 3, 7, 8])
def test_copies_of_one_prompt_each_get_its_tokens_and_probabilities(server, copies):
    prompt = words(copies, 70)
    alone = cold_answer(server, prompt, 24)
    assert at_once(lambda _: answer(server, prompt, 24), range(copies)) == [alone] * copies


def test_neighbours_with_other_samplers_change_no_seeded_answer(server):
    prompt = words("samplers", 70)
    samplers = [
        {"repeat_penalty": 1.5},
        {"mirostat": 2},
        {"dry_multiplier": 2, "xtc_probability": 0.5},
        {"grammar": "root ::= [a-m]+"},
        {"logit_bias": [[500, 9]]},
        {},
    ]
    alone = [cold_answer(server, prompt, 24, temperature=1, seed=1, **fields) for fields in samplers]
    assert at_once(lambda fields: answer(server, prompt, 24, temperature=1, seed=1, **fields), samplers) == alone


def test_four_chats_turn_the_pool_over_and_each_reply_is_as_alone(server):
    def converse(client):
        messages, turns = [said("system", prose(server, f"system {client}", 100))], []
        for turn in range(5):
            messages = [*messages, said("user", prose(server, f"{client} {turn}", 30))]
            turns.append((messages, reply := chat(server, messages)))
            messages = [*messages, said("assistant", text_of(reply))]
        return turns

    chats = at_once(converse, range(4))
    assert sum(turns[-1][1]["usage"]["total_tokens"] for turns in chats) > 1.5 * POOL_TOKENS
    for turns in chats:
        for messages, reply in turns:
            assert reply["choices"] == chat(server, messages, cache_prompt=False)["choices"]


def test_a_reply_that_splits_otherwise_as_history_is_reused_up_to_the_first_difference(server):
    question = prose(server, "question", 40) + "\n"
    asked = post(server, "/tokenize", content=question)["tokens"]
    # Digits have one spelling. With its own token banned, "ab" is sampled as two.
    fields = {"grammar": 'root ::= [0-9]{100} "ab" [0-9]{70}', "logit_bias": [["ab", False]], "return_tokens": True}
    first = complete(server, question, temperature=0, **fields)
    history = question + first["content"] + " and then"
    shared = shared_tokens(asked + first["tokens"], post(server, "/tokenize", content=history)["tokens"])
    assert shared == len(asked) + 100
    second = complete(server, history, n_predict=8, **GREEDY)
    assert shared - PAGE_TOKENS < second["timings"]["cache_n"] <= shared
    assert second["completion_probabilities"] == cold_answer(server, history, 8)


def test_all_before_a_stripped_thought_is_reused(server):
    asked = [said("user", prose(server, "riddle", 150))]
    first = chat(server, asked, grammar='root ::= "<think>" [0-9]{70} "</think>so"', max_tokens=200)
    thoughtful, before_thought = text_of(first), first["usage"]["prompt_tokens"]
    assert thoughtful.endswith("</think>so")
    history = [*asked, said("assistant", thoughtful), said("user", "why")]
    assert thoughtful not in post(server, "/apply-template", messages=history)["prompt"]
    second = chat(server, history)
    assert before_thought - PAGE_TOKENS < reused(second) <= before_thought
    assert second["choices"] == chat(server, history, cache_prompt=False)["choices"]


def test_a_prefix_is_reused_across_dialects_and_each_reports_it(server):
    messages = [said("user", prose(server, "dialects", 100))]
    tokens = prompt_tokens(server, messages)
    assert reused(chat(server, messages)) == 0
    anthropic = post(server, "/v1/messages", messages=messages, max_tokens=1)
    sglang = post(server, "/generate", input_ids=tokens, sampling_params={"max_new_tokens": 1})
    assert {
        anthropic["usage"]["cache_read_input_tokens"],
        sglang["meta_info"]["cached_tokens"],
        reused(post(server, "/v1/completions", prompt=tokens, max_tokens=1)),
        complete(server, tokens, n_predict=1)["timings"]["cache_n"],
    } == {(len(tokens) - 1) // PAGE_TOKENS * PAGE_TOKENS}


def test_a_chat_that_grows_to_the_end_of_the_pool_computes_only_its_new_text(server):
    messages, known = [], 0
    while known < 0.95 * POOL_TOKENS:
        messages.append(said("user", "7" * 8))
        reply = chat(server, messages, grammar="root ::= [0-9]{8}")
        # Neither the end token nor the last one before it need have been computed.
        assert reused(reply) >= known - 1 - PAGE_TOKENS
        messages.append(said("assistant", text_of(reply)))
        known = reply["usage"]["total_tokens"]


def test_requests_that_overflow_the_pool_together_end_as_alone_and_make_way_for_a_large_prompt(server):
    prompts, large = [words(f"overflow {user}", 200) for user in range(4)], words("large", POOL_TOKENS - 8)
    alone, large_alone = [cold_answer(server, prompt, 120) for prompt in prompts], cold_answer(server, large, 8)
    preemptions = status(server)["totals"]["preemptions"]
    finals = complete(server, prompts, n_predict=120, **GREEDY)
    assert [final["completion_probabilities"] for final in finals] == alone
    wait_until_idle(server)
    assert status(server)["totals"]["preemptions"] > preemptions
    assert status(server)["pool"]["cached_pages"] * PAGE_TOKENS > POOL_TOKENS / 2
    assert answer(server, large, 8) == large_alone


def test_endless_answers_end_for_length_with_the_context_and_free_their_slots(server):
    prompts = [words(f"endless {user}", POOL_TOKENS - 100) for user in range(2)]
    for *_, final in at_once(lambda prompt: stream(server, prompt, ignore_eos=True), prompts):
        assert (final["tokens_predicted"], final["stop_type"], final["truncated"]) == (100, "limit", True)
    reply = chat(server, [said("user", "7" * 950)], max_tokens=None)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (POOL_TOKENS, "length")
    wait_until_idle(server)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("path", "field", "code"),
    [
        ("/completion", "prompt", 400),
        ("/v1/completions", "prompt", 400),
        (CHAT, "messages", 400),
        ("/v1/messages", "messages", 400),
        ("/generate", "text", 400),
        ("/", "inputs", 422),
    ],
)
def test_every_dialect_refuses_a_long_prompt_with_both_sizes_before_any_stream(server, path, field, code, streamed):
    prompt, size = "7" * 1500, 1500
    if field == "messages":
        prompt = [said("user", prompt)]
        size = len(prompt_tokens(server, prompt))
    reply = server.http.post(path, json={field: prompt, "stream": streamed})
    assert (reply.status_code, reply.headers["content-type"].partition(";")[0]) == (code, "application/json")
    assert str(size) in reply.text.replace(",", "") and str(POOL_TOKENS) in reply.text.replace(",", "")
