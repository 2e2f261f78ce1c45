"""/v1/responses, as the openai SDK reads it. Every reply and event is checked against the SDK's own types."""

import json
import re
from itertools import groupby

import openai
import pydantic
import pytest

from tests.server.api.wire import CITY, NOTHING, stream_data
from tests.server.talk import parrot_server, streaming

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*"'}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": CITY}
MAPS = {"type": "namespace", "name": "maps", "description": "Places.", "tools": [WEATHER, PATCH]}
OSLO = {"city": "Oslo"}


def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def saying(line, **request):
    return {"model": "any", "input": "Rain?", "extra_body": {"cache_salt": line}, **request}


def output_of(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output]


def respond(server, line, **request):
    """Returns the response and its events, having seen that the stream and the whole reply agree."""
    whole = sdk(server).responses.create(**saying(line, **request))
    events = list(sdk(server).responses.create(**saying(line, **request), stream=True))
    last = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type == "response.output_item.done"] == last.output
    assert (output_of(whole), whole.status) == (output_of(last), last.status)
    return last, events


def joined(events, kind):
    return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")


def test_events_come_in_the_documented_order(actor):
    line = f"<think>Hm, 公园</think>\n\nLet me see.{call('weather', OSLO)}"
    response, events = respond(actor, line, tools=[WEATHER])
    assert [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("reasoning_text.delta", "reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]
    thoughts, _, called = response.output
    assert joined(events, "reasoning_text") == thoughts.content[0].text == "Hm, 公园"
    assert joined(events, "output_text") == response.output_text == "Let me see."
    assert joined(events, "function_call_arguments") == called.arguments == json.dumps(OSLO)
    assert all(response.output[one.output_index].id == one.item_id for one in events if hasattr(one, "item_id"))
    assert events[0].response.output == [] and events[2].item.status == "in_progress"


def test_the_stream_helper_parses_an_answer_that_the_schema_holds(actor):
    class Sum(pydantic.BaseModel):
        total: int

    with sdk(actor).responses.stream(**saying('<think>so</think>{"total": 12} or so'), text_format=Sum) as stream:
        assert stream.get_final_response().output_parsed == Sum(total=12)
    any_object = {"format": {"type": "json_object"}}
    assert respond(actor, '{"a": 1} or so', text=any_object)[0].output_text.strip() == '{"a": 1}'


def test_usage_counts_the_prompt_its_cached_part_and_the_thoughts(actor):
    asked = {"instructions": "Be brief. " * 20, "tools": [WEATHER]}
    usage = respond(actor, "<think>123</think>45", **asked)[0].usage
    counted = sdk(actor).responses.input_tokens.count(input="Rain?", **asked).input_tokens
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (counted, (counted - 1) // 32 * 32)
    thoughts, reply = (
        len(actor.http.post("/tokenize", json={"content": text}).json()["tokens"])
        for text in ("<think>123", "<think>123</think>45")
    )
    assert (usage.output_tokens_details.reasoning_tokens, usage.output_tokens) == (thoughts, reply + 1)
    assert usage.total_tokens == counted + reply + 1


def test_a_call_comes_back_with_its_namespace(actor):
    response, _ = respond(actor, call("maps__weather", OSLO) + call("weather", OSLO), tools=[WEATHER, MAPS])
    assert [(item.namespace, item.name) for item in response.output] == [("maps", "weather"), (None, "weather")]
    assert len({item.call_id for item in response.output}) == 2


def test_a_custom_tool_gets_plain_text_and_a_search_its_object(actor):
    text = '*** "a"\n\\ 🙂\n'
    line = call("maps__patch", {"input": text}) + call("tool_search", OSLO)
    response, events = respond(actor, line, tools=[MAPS, SEARCH])
    patch, search = response.output
    assert (patch.type, patch.namespace, patch.name, patch.input) == ("custom_tool_call", "maps", "patch", text)
    assert joined(events, "custom_tool_call_input") == text
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", OSLO)
    assert actor.log().count("The grammar of the tool 'patch' is shown to the model, but not enforced") == 1


def test_a_custom_tools_regex_is_enforced(actor):
    tool = {"type": "custom", "name": "pin", "format": {"type": "grammar", "syntax": "regex", "definition": "7|77"}}
    request = saying(call("pin", {"input": "777"}), tools=[tool], max_output_tokens=200)
    assert sdk(actor).responses.create(**request).output[0].input == "77"


def test_a_tool_that_the_server_cannot_run_is_left_out_and_logged_once(actor):
    response, _ = respond(actor, "Dry.", tools=[{"type": "web_search"}, WEATHER])
    assert ([tool.type for tool in response.tools], response.output_text) == (["function"], "Dry.")
    assert actor.log().count("'web_search' are left out") == 1


def test_a_named_tool_is_called_whatever_the_model_wants(actor):
    tools = [WEATHER, MAPS | {"tools": [{"type": "function", "name": "clock", "parameters": NOTHING}]}]
    choice = {"type": "function", "name": "clock"}
    request = saying(call("weather", OSLO), tools=tools, tool_choice=choice, max_output_tokens=300)
    called = sdk(actor).responses.create(**request).output[0]
    assert (called.namespace, called.name) == ("maps", "clock")


@pytest.mark.parametrize("line", ["<think>" + "1" * 200, "1" * 200, call("weather", {"city": "1" * 200})])
def test_a_token_limit_leaves_the_response_and_its_last_item_incomplete(actor, line):
    response, events = respond(actor, line, tools=[WEATHER | {"parameters": {}}], max_output_tokens=80)
    assert (events[-1].type, response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (response.status, response.output[-1].status, response.usage.output_tokens) == ("incomplete",) * 2 + (80,)


def test_logprobs_cover_the_message_and_no_more(actor):
    asked = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    response, events = respond(actor, "<think>Hm</think>\n\nA <b 公园", **asked)
    scores = response.output[1].content[0].logprobs
    assert bytes(byte for score in scores for byte in score.bytes).decode() == "A <b 公园"
    assert {len(score.top_logprobs) for score in scores} == {2}
    assert sum(len(event.logprobs) for event in events if event.type == "response.output_text.delta") == len(scores)


def test_a_failure_in_a_stream_raises_in_the_sdk_and_fails_the_response(parrot):
    with pytest.raises(openai.APIError, match="planted fault"):
        list(sdk(parrot).responses.create(**saying("fail"), stream=True))
    events = stream_data(parrot.http.post("/responses", json={"input": "a", "cache_salt": "fail", "stream": True}))
    openai.types.responses.ResponseErrorEvent.model_validate(events[-2])
    failed = openai.types.responses.ResponseFailedEvent.model_validate(events[-1])
    assert (failed.response.status, failed.response.error.code) == ("failed", "server_error")
    assert failed.sequence_number == len(events) - 1


def test_a_waiting_stream_hears_events_since_codex_ignores_comments(tiny_model, tmp_path):
    with (
        parrot_server(tiny_model, "-np", 1, "--sse-ping-interval", 0.05) as server,
        streaming(server, "a b", cache_salt=f"hold:{tmp_path}/go"),
        sdk(server).responses.stream(model="any", input="Rain?") as stream,
    ):
        assert [next(stream).type for _ in range(4)] == ["response.created", *["response.in_progress"] * 3]
        (tmp_path / "go").touch()
        assert "response.created" not in [event.type for event in stream]
        assert "Rain?" in stream.get_final_response().output_text


def test_a_long_prompt_has_openais_code(parrot):
    with pytest.raises(openai.BadRequestError) as raised:
        sdk(parrot).responses.create(model="any", input="1" * 5000)
    assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "'previous_response_id': .* stores nothing.* whole conversation"),
        ({"conversation": "conv_1"}, "'conversation': .* whole conversation"),
        ({"background": True}, "'background': .* 'stream'"),
        ({"prompt": {"id": "pmpt_1"}}, "'prompt': .* 'instructions'"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, r"'input\[0\].type': .* 'store' to false"),
        ({"input": [{"type": "mesage", "role": "user", "content": "a"}]}, "'mesage' is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, r"input\[0\].content\[0\].* text only"),
        ({"input": [{"type": "function_call_output", "call_id": "a"}]}, r"'input\[0\].output': is required"),
        ({"input": []}, "'input': is empty"),
        ({"input": None}, "'input': is required"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "clock"}}, "'clock', which is not among"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "cannot run a 'web_search'"),
        ({"tools": [MAPS, WEATHER | {"name": "maps__weather"}]}, "'maps__weather'.* Rename one"),
        ({"text": {"format": {"type": "yaml"}}}, "'text.format.type'"),
        ({"n": 2}, "'n': a response is one completion"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(parrot, fields, words):
    with pytest.raises(openai.BadRequestError) as raised:
        sdk(parrot).responses.create(model="any", input="a", extra_body=fields)
    assert re.search(words, raised.value.body["message"]), raised.value.body
