"""What OpenAI's and Anthropic's documentation promises to their clients."""

import json
import re
from itertools import groupby

import anthropic
import openai
import pytest

from tests.server.api.wire import CITY, QUESTION, stream_data

ASK = {"model": "any", "messages": QUESTION, "max_tokens": 300}
FUNCTIONS = [{"name": name, "parameters": CITY} for name in ("weather", "clock")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def openai_sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def anthropic_sdk(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def call_of(name):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "Oslo"}}}}\n</tool_call>'


def test_each_anthropic_block_stops_before_the_next_starts(actor):
    request = ASK | {
        "tools": [{"name": function["name"], "input_schema": CITY} for function in FUNCTIONS],
        "tool_choice": {"type": "auto"},
        "extra_body": {"cache_salt": f"<think>Hm</think>So{call_of('weather')}\n{call_of('clock')}"},
    }
    steps = [
        (event.type, getattr(event, "index", None), getattr(getattr(event, "delta", None), "type", None))
        for event in anthropic_sdk(actor).messages.create(**request, stream=True)
    ]
    expected = [("message_start", None, None)]
    for index, kinds in enumerate([("thinking", "signature"), ("text",), ("input_json",), ("input_json",)]):
        deltas = [("content_block_delta", index, f"{kind}_delta") for kind in kinds]
        expected += [("content_block_start", index, None), *deltas, ("content_block_stop", index, None)]
    assert [step for step, _ in groupby(steps)] == [
        *expected,
        ("message_delta", None, None),
        ("message_stop", None, None),
    ]
    with anthropic_sdk(actor).messages.stream(**request) as stream:
        inputs = [
            event.content_block.input
            for event in stream
            if event.type == "content_block_stop" and event.content_block.type == "tool_use"
        ]
    whole = anthropic_sdk(actor).messages.create(**request)
    assert inputs == [block.input for block in whole.content[2:]] == [{"city": "Oslo"}] * 2
    assert (whole.content[0].thinking, whole.content[1].text, whole.stop_reason) == ("Hm", "So", "tool_use")


def test_an_error_in_an_anthropic_stream_is_raised(parrot):
    with pytest.raises(anthropic.APIStatusError) as raised:
        list(anthropic_sdk(parrot).messages.create(**ASK, stream=True, extra_body={"cache_salt": "fail"}))
    assert raised.value.body.keys() == {"code", "type", "message"}


def test_a_text_streams_usage_comes_in_a_last_chunk_of_its_own(parrot):
    body = {"prompt": "12", "stream": True, "stream_options": {"include_usage": True}}
    *chunks, totals, _ = stream_data(parrot.http.post("/v1/completions", json=body))
    assert (totals["choices"], totals["usage"]["total_tokens"]) == ([], 5)
    assert not any("usage" in chunk for chunk in chunks)


def test_only_the_allowed_tools_are_called_but_all_are_shown(actor):
    def choose(mode, *names):
        tools = [{"type": "function", "function": {"name": name}} for name in names]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
        return ASK | {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}

    def reply(request, wish):
        return openai_sdk(actor).chat.completions.create(**request, extra_body={"cache_salt": wish}).choices[0].message

    for mode in ("auto", "required"):
        assert [call.function.name for call in reply(choose(mode, "clock"), call_of("weather")).tool_calls] == ["clock"]
    assert reply(choose("auto", "clock"), "Hello").content == "Hello"
    assert "weather" in actor.http.post("/apply-template", json=choose("auto", "clock")).json()["prompt"]
    with pytest.raises(openai.BadRequestError, match="'clok'"):
        reply(choose("auto", "clok"), "")


def test_the_older_functions_get_a_function_call(actor):
    request = ASK | {"functions": FUNCTIONS, "extra_body": {"cache_salt": call_of("clock")}}
    (whole,) = openai_sdk(actor).chat.completions.create(**request, function_call={"name": "clock"}).choices
    with openai_sdk(actor).chat.completions.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        call = choice.message.function_call
        assert (choice.finish_reason, call.name, json.loads(call.arguments)) == (
            "function_call",
            "clock",
            {"city": "Oslo"},
        )


def test_a_long_prompts_error_has_the_words_that_clients_look_for(parrot):
    """LangChain searches for each API's own words, and LiteLLM for llama-server's too."""
    request = ASK | {"messages": [{"role": "user", "content": "1" * 5000}]}
    with pytest.raises(
        openai.BadRequestError, match=r"exceeds the available context size.*context_length_exceeded"
    ) as one:
        openai_sdk(parrot).chat.completions.create(**request)
    with pytest.raises(anthropic.BadRequestError) as other:
        anthropic_sdk(parrot).messages.create(**request)
    assert re.search(r"prompt is too long: 50\d\d tokens > 4095 maximum", other.value.message)
    for error in (one.value.body, other.value.body["error"]):
        assert (error["code"], error["type"], error["n_ctx"]) == (400, "exceed_context_size_error", 4096)


@pytest.mark.parametrize(("library", "sdk"), [(openai, openai_sdk), (anthropic, anthropic_sdk)])
def test_a_model_is_retrieved_by_any_of_its_names(parrot, library, sdk):
    models = sdk(parrot).models
    (listed,) = models.list()
    assert models.retrieve(listed.id) == models.retrieve("z/y:Q4") == listed
    assert parrot.http.get(f"/v1/models/{listed.id}").json()["id"] == "/models/a b/parrot.gguf"
    with pytest.raises(library.NotFoundError, match=r"parrot\.gguf"):
        models.retrieve("z/other")


def test_anthropics_client_gets_its_own_fields_of_a_model(parrot):
    model = anthropic_sdk(parrot).models.retrieve("z/y:Q4")
    assert (model.type, model.display_name, model.created_at.timestamp()) == ("model", model.id, model.created)
