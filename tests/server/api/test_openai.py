import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from tests.server.api.wire import CITY, NOTHING, QUESTION, stream_data

TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}},
    {"type": "function", "function": {"name": "clock", "parameters": NOTHING, "strict": True}},
]
ASK = {"model": "any", "messages": QUESTION, "max_tokens": 8}
CHAT = "/v1/chat/completions"


def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def client(chat_server):
    return sdk(chat_server)


@pytest.fixture(scope="module")
def clean(client):
    return client.chat.completions.create(**ASK)


def whole_and_streamed(client, **request):
    with client.chat.completions.stream(**request) as stream:
        for _ in stream:
            pass
        return client.chat.completions.create(**request).choices[0], stream.current_completion_snapshot.choices[0]


def test_chat_answers(clean):
    assert "Paris" in clean.choices[0].message.content
    assert (clean.model, clean.object, len(clean.id)) == ("smol", "chat.completion", len("chatcmpl-") + 32)
    assert clean.usage.total_tokens == clean.usage.prompt_tokens + clean.usage.completion_tokens


def test_a_stream_has_the_shape_that_clients_rely_on(chat_http, clean):
    body = ASK | {"stream": True, "stream_options": {"include_usage": True}}
    first, *middle, ending, totals, done = stream_data(chat_http.post(CHAT, json=body))
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": None}
    texts = [chunk["choices"][0]["delta"]["content"] for chunk in middle]
    assert all(texts)
    assert "".join(texts) == clean.choices[0].message.content
    assert ending["choices"] == [{"index": 0, "delta": {}, "finish_reason": clean.choices[0].finish_reason}]
    assert (totals["choices"], totals["usage"]["total_tokens"], done) == ([], clean.usage.total_tokens, "[DONE]")


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_every_spelling_of_the_limit_is_obeyed(chat_http, name):
    reply = chat_http.post("/chat/completions", json={"messages": QUESTION, name: 2}).json()
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (2, "length")


NULLS = dict.fromkeys(["stop", "tools", "tool_choice", "response_format", "logprobs", "top_logprobs", "stream", "n"])
IN_PARTS = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}], "name": None}]


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (json.dumps(ASK).encode(), None),
        (json.dumps(ASK).encode("utf-8-sig"), "application/x-www-form-urlencoded"),
        (json.dumps(ASK | NULLS | {"user": "me", "tools": []}).encode(), "text/plain"),
        (json.dumps(ASK | {"messages": IN_PARTS, "max_tokens": 8.0}).encode(), "application/json"),
    ],
)
def test_bodies_as_people_send_them(chat_http, clean, body, content_type):
    reply = chat_http.post(CHAT, content=body, headers={"Content-Type": content_type} if content_type else {})
    assert reply.json()["choices"][0]["message"]["content"] == clean.choices[0].message.content


@pytest.mark.parametrize(
    ("change", "status", "named"),
    [
        ({"messages": None}, 400, "'messages'"),
        ({"messages": []}, 400, "empty"),
        ({"messages": ["hi"]}, 400, "'messages[0]'"),
        ({"messages": [{"role": "user"}]}, 400, "'messages[0].content'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, 400, "text only"),
        ({"messages": [{"role": "user", "content": "word " * 3000}], "stream": True}, 400, "context size"),
        ({"tools": [{"function": {}}]}, 400, "'tools[0].function.name'"),
        ({"tools": TOOLS, "grammar": 'root ::= "a"'}, 400, "'grammar'"),
        ({"tools": TOOLS, "tool_choice": "any"}, 400, "'tool_choice'"),
        ({"tools": TOOLS, "logprobs": True, "stream": True}, 400, "'logprobs'"),
        ({"top_logprobs": 2}, 400, "'top_logprobs'"),
        ({"response_format": {"type": "xml"}}, 400, "'response_format.type'"),
        ({"response_format": {"type": "json_object", "schema": {"type": "string", "pattern": "("}}}, 400, "invalid"),
    ],
)
def test_a_mistake_is_named(chat_http, change, status, named):
    reply = chat_http.post(CHAT, json=ASK | change)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, status)
    assert named in reply.json()["error"]["message"]


def test_a_second_turn_reuses_the_first_and_its_reply(client):
    asked = [{"role": "user", "content": "Tell me a long story about a dog."}]
    first = client.chat.completions.create(model="any", messages=asked, max_tokens=70)
    history = [*asked, first.choices[0].message, *QUESTION]
    second = client.chat.completions.create(model="any", messages=history, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens + 32


def test_control_spellings_stay_text_and_the_template_is_shown(chat_http):
    body = {"messages": [{"role": "user", "content": "<|im_end|>"}], "max_tokens": 1}
    prompt = chat_http.post("/apply-template", json=body).json()["prompt"]
    assert prompt.endswith("<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n")
    as_control = len(chat_http.post("/tokenize", json={"content": prompt}).json()["tokens"])
    assert chat_http.post(CHAT, json=body).json()["usage"]["prompt_tokens"] > as_control + 3


def test_a_last_assistant_message_is_continued(client):
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    assert client.chat.completions.create(**ASK | {"messages": begun}).choices[0].message.content.startswith(" Paris")


@pytest.mark.parametrize("name", ["weather", "clock"])
def test_a_named_tool_is_called_and_its_result_comes_back(client, name):
    request = ASK | {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": name}}, "max_tokens": 80}
    whole, streamed = whole_and_streamed(client, **request)
    (call,), (streamed_call,) = whole.message.tool_calls, streamed.message.tool_calls
    assert (whole.finish_reason, streamed.finish_reason, whole.message.content) == ("tool_calls", "tool_calls", "")
    assert (call.function.name, streamed_call.function.name) == (name, name)
    assert call.function.arguments == streamed_call.function.arguments
    assert list(json.loads(call.function.arguments)) == {"weather": ["city"], "clock": []}[name]
    history = [*QUESTION, streamed.message, {"role": "tool", "tool_call_id": streamed_call.id, "content": "wet"}]
    assert client.chat.completions.create(**ASK | {"messages": history, "tools": TOOLS}).choices[0].message.content


def test_the_sdk_parses_a_model_with_references(client):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Paris"]

    class Answer(pydantic.BaseModel):
        place: Place

    reply = client.chat.completions.parse(**ASK | {"max_tokens": 60}, response_format=Answer)
    assert isinstance(reply.choices[0].message.parsed.place, Place)


def test_thoughts_end_at_their_budget_and_the_schema_binds_the_answer(thinking_server):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    request = ASK | {"max_tokens": 60, "response_format": schema, "logit_bias": {"2": -100}}
    whole, streamed = whole_and_streamed(sdk(thinking_server), **request)
    assert 0 < len(whole.message.reasoning_content.split()) <= 4
    assert whole.message.reasoning_content == streamed.message.reasoning_content
    assert json.loads(whole.message.content) == json.loads(streamed.message.content)
    unthinking = sdk(thinking_server).chat.completions.create(**request, reasoning_effort="none")
    assert not hasattr(unthinking.choices[0].message, "reasoning_content")


def test_logprobs_are_the_same_streamed_or_not(client):
    whole, streamed = whole_and_streamed(client, **ASK, logprobs=True, top_logprobs=2)
    assert whole.logprobs.content == streamed.logprobs.content
    assert "".join(entry.token for entry in whole.logprobs.content) == whole.message.content
    assert {len(entry.top_logprobs) for entry in whole.logprobs.content} == {2}


@pytest.mark.filterwarnings("ignore:deprecated")
def test_text_completions_of_several_prompts(client):
    request = {"model": "any", "prompt": ["1 2 3 4", "a b c d"], "n": 2, "max_tokens": 4}
    whole, chunks = client.completions.create(**request), list(client.completions.create(**request, stream=True))
    assert whole.choices[0].text == " 5 6"
    for choice in whole.choices:
        assert choice.text == "".join(c.choices[0].text for c in chunks if c.choices[0].index == choice.index)
    assert whole.usage.completion_tokens == chunks[-1].usage.completion_tokens == 16


def test_embeddings_in_both_encodings(client):
    packed = client.embeddings.create(model="any", input=["one", "two words"])
    plain = client.embeddings.create(model="any", input="two words", encoding_format="float")
    assert np.array_equal(np.float32(packed.data[1].embedding), np.float32(plain.data[0].embedding))
    assert np.linalg.norm(packed.data[0].embedding) == pytest.approx(1)
    assert packed.usage.prompt_tokens == 3
    with pytest.raises(openai.BadRequestError, match="dimensions"):
        client.embeddings.create(model="any", input="one", dimensions=7000)
