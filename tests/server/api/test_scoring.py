"""A prompt's log-probabilities, in each dialect. Their values are those that generating the tokens reported."""

import asyncio
import tracemalloc

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient

from manyslot.server.model.backend import scored_rows
from tests.server.api.wire import QUESTION, stream_data
from tests.server.in_process import in_process
from tests.server.talk import speaking_to
from tests.support.references import llama_cpp_logits, log_softmax
from tests.support.server import running_server

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
ARRAYS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
ECHO = {"echo": True, "logprobs": 2, "max_tokens": 0}


def post(http, path, **body):
    reply = http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.fixture(scope="module")
def generated(chat_http):
    """A prompt that the model wrote, but for its first token, and what it reported of each token. It fills a page."""
    sampling = {"temperature": 1.5, "seed": 1, "ignore_eos": True}
    scores = post(chat_http, TEXT, prompt=[504], max_tokens=40, logprobs=2, **sampling)["choices"][0]["logprobs"]
    return [504, *(entry["id"] for entry in scores["content"])], scores


def test_echoed_scores_equal_the_generated_ones_though_the_prompt_is_cached(chat_http, generated):
    prompt, expected = generated
    assert post(chat_http, TEXT, prompt=prompt, max_tokens=0)["timings"]["cache_n"] == 32
    batch = post(chat_http, TEXT, prompt=[prompt, prompt[:9], prompt[:1]], **ECHO)["choices"]
    for choice, length in zip(batch, (41, 9, 1), strict=True):
        scores = choice["logprobs"]
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0], scores["content"][0]["logprob"]) == (None,) * 3
        for key in ("content", "tokens", "token_logprobs", "top_logprobs"):
            assert scores[key][1:] == expected[key][: length - 1]
    (last,) = post(chat_http, TEXT, prompt=prompt[:-1], **ECHO | {"max_tokens": 1})["choices"]
    assert last["logprobs"]["token_logprobs"][1:-1] == expected["token_logprobs"][:-1]
    assert last["logprobs"]["content"][-1]["top_logprobs"] == expected["content"][-1]["top_logprobs"]


def test_prompt_logprobs_have_the_prompts_token_first_and_ranks(chat_http, generated):
    prompt, expected = generated
    (choice,) = post(chat_http, TEXT, prompt=prompt, prompt_logprobs=2, max_tokens=1)["choices"]
    first, *positions = choice["prompt_logprobs"]
    assert first is None and choice["logprobs"] is None and {len(position) for position in positions} == {2, 3}
    for position, entry in zip(positions, expected["content"], strict=True):
        assert next(iter(position)) == str(entry["id"])
        by_rank = sorted(position.items(), key=lambda item: item[1]["rank"])
        listed = {each["id"]: each["logprob"] for each in (*entry["top_logprobs"], entry)}
        assert [(int(token), score["logprob"]) for token, score in by_rank] == list(listed.items())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, of text completions
def test_offsets_point_into_the_text_and_cut_characters_are_spelled_in_bytes(chat_server):
    client = openai.OpenAI(base_url=f"{chat_server.url}/v1", api_key="none", max_retries=0)
    prompt = "<|im_start|>Café 🦦 1 2 3"
    (choice,) = client.completions.create(model="any", prompt=prompt, echo=True, logprobs=0, max_tokens=2).choices
    scores = choice.logprobs
    assert choice.text == f"{prompt} 4" and scores.text_offset == sorted(scores.text_offset)
    cut = [token for token in scores.tokens if token.startswith("bytes:")]
    assert bytes.fromhex("".join(cut).replace("bytes:", "").replace("\\x", "")).decode().strip() == "🦦"
    assert scores.text_offset[scores.tokens.index(cut[-1])] == prompt.index("🦦")
    for token, at in zip(scores.tokens, scores.text_offset, strict=True):
        assert token in cut or choice.text.startswith(token, at)
    own = zip(scores.tokens, scores.token_logprobs, strict=True)
    assert scores.top_logprobs[1:] == [{token: logprob} for token, logprob in own][1:]


def test_offsets_leave_out_the_bos(tiny_model):
    async def scenario():
        async with in_process(tiny_model, "--override-kv", "tokenizer.ggml.add_bos_token=bool:true") as server:
            return (await server.http.post(TEXT, json={"prompt": "123", **ECHO})).json()["choices"][0]

    choice = asyncio.run(scenario())
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("123", [0, 0, 1, 2])


def test_a_stream_of_several_answers_joins_to_the_whole_reply(chat_http, generated):
    """The prompt is cached, so second answers begin while the first ones still score it."""
    body = ECHO | {"prompt": [generated[0] * 4, "1 2"], "max_tokens": 2, "n": 2, "prompt_logprobs": 1}
    whole = post(chat_http, TEXT, **body)["choices"]
    *chunks, _ = stream_data(chat_http.post(TEXT, json=body | {"stream": True, "return_progress": True}))
    pieces = [chunk["choices"][0] for chunk in chunks if "prompt_progress" not in chunk]
    assert whole[0] | {"index": 1} == whole[1] and len(whole[0]["prompt_logprobs"]) == 164
    for choice in whole:
        own = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert own[0]["prompt_logprobs"] == choice["prompt_logprobs"]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        for key in ("content", *ARRAYS):
            assert [entry for piece in own[:-1] for entry in piece["logprobs"][key]] == choice["logprobs"][key]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_a_chat_scores_its_rendered_prompt(chat_http, max_tokens):
    body = {"messages": QUESTION, "prompt_logprobs": 1, "max_tokens": max_tokens, "n": 2}
    tokens = post(chat_http, f"{CHAT}/render", **body)["token_ids"]
    expected = post(chat_http, TEXT, prompt=tokens, prompt_logprobs=1, max_tokens=0)["choices"][0]["prompt_logprobs"]
    *chunks, _ = stream_data(chat_http.post(CHAT, json=body | {"stream": True}))
    assert [chunk["prompt_logprobs"] for chunk in chunks if "prompt_logprobs" in chunk] == [expected]
    assert post(chat_http, CHAT, **body)["prompt_logprobs"] == expected and len(expected) == len(tokens)


def test_tgi_lists_the_prefill(chat_server, chat_http):
    expected = post(chat_http, TEXT, prompt="1 2 3", **ECHO)["choices"][0]["logprobs"]["content"]
    request = {"max_new_tokens": 1, "details": True, "decoder_input_details": True}
    prefill = InferenceClient(chat_server.url, token="none").text_generation("1 2 3", **request).details.prefill
    assert [(each.id, each.text, each.logprob) for each in prefill] == [
        (entry["id"], entry["token"], entry["logprob"]) for entry in expected
    ]
    reply = chat_http.post("/generate_stream", json={"inputs": "1", "parameters": request})
    assert reply.status_code == 422 and "decoder_input_details" in reply.text


def test_sglang_scores_from_a_position_and_reuses_the_pages_before_it(chat_http, generated):
    prompt, expected = generated
    body = {"return_logprob": True, "top_logprobs_num": 2, "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
    replies = post(chat_http, "/generate", input_ids=[prompt[:-1]] * 3, logprob_start_len=[35, -1, 99], **body)
    scored, unscored, beyond = (reply["meta_info"] for reply in replies)
    entries = expected["content"][35:]
    own = [[entry["logprob"], entry["id"], None] for entry in entries[:-1]]
    top = [[[each["logprob"], each["id"], None] for each in entry["top_logprobs"]] for entry in entries]
    assert scored["input_token_logprobs"] == [[None, prompt[35], None], *own] and scored["cached_tokens"] == 32
    assert scored["input_top_logprobs"] + scored["output_top_logprobs"] == [None, *top]
    assert scored["output_token_logprobs"] == top[-1][:1]
    assert (unscored["input_token_logprobs"], beyond["input_token_logprobs"]) == ([[None, prompt[-2], None]], [])


def test_llama_cpps_engine_scores_as_its_library_does(tiny_model):
    prompt = np.random.default_rng(0).integers(256, size=300).tolist()
    expected = log_softmax(llama_cpp_logits(tiny_model, prompt))[range(299), prompt[1:]]
    with running_server("-m", tiny_model, "--engine", "llama.cpp", "-c", 1024, "-t", 1) as server, speaking_to(server):
        for choice in post(server.http, TEXT, prompt=[prompt] * 2, **ECHO)["choices"]:
            assert np.abs(choice["logprobs"]["token_logprobs"][1:] - expected).max() < 0.1 * expected.std()


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (TEXT, {"prompt_logprobs": -2}, "'prompt_logprobs'"),
        (CHAT, {"prompt_logprobs": "1"}, "'prompt_logprobs'"),
        (TEXT, ECHO | {"post_sampling_probs": True}, "'post_sampling_probs'"),
        (TEXT, {"prompt_logprobs": -1}, "log-probabilities of its prompts"),
        ("/completion", {"prompt_logprobs": 0}, "Use /v1/completions"),
    ],
)
def test_what_cannot_be_scored_is_refused(chat_http, path, fields, words):
    reply = chat_http.post(path, json={"prompt": [5] * 1000, "messages": QUESTION, **fields})
    assert reply.status_code == 400 and words in reply.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompts_scores_take_no_more_memory_than_is_set_aside(tiny_model, stream):
    async def scenario():
        async with in_process(tiny_model) as server:
            body = ECHO | {"prompt": [100] * 2000, "logprobs": 1, "stream": stream}
            await server.http.post(TEXT, json=body | {"prompt": "a"})
            tracemalloc.start()
            try:
                assert (await server.http.post(TEXT, json=body)).status_code == 200
                peak_bytes = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
            server.middleware.memory.limit_bytes = peak_bytes * 4 // 3
            assert (await server.http.post(TEXT, json=body)).status_code == 400
            assert (await server.http.post(TEXT, json=body | {"echo": False})).status_code == 200
            assert server.middleware.memory.held_bytes == 0

    asyncio.run(scenario())


def test_a_steps_logits_follow_the_spare_memory():
    assert [scored_rows(spare_mib << 20, 1 << 18) for spare_mib in (-5, 100, 100_000)] == [4, 25, 64]
