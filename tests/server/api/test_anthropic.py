import anthropic
import pytest

from manyslot.server.api.anthropic_conversation import read_conversation
from manyslot.server.chat.conversation import Message, ToolCall
from manyslot.server.http.fields import Fields
from tests.server.api.wire import CITY, QUESTION

SEARCH = {"type": "web_search_20250305", "name": "web_search"}
ASK = {"model": "any", "messages": QUESTION, "max_tokens": 16}


def sdk(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def whole_and_streamed(server, **request):
    with sdk(server).messages.stream(**request) as stream:
        return sdk(server).messages.create(**request), stream.get_final_message()


def test_a_message_and_its_token_count(chat_server):
    counted = sdk(chat_server).messages.count_tokens(model="any", messages=QUESTION, system="Be brief.")
    for reply in whole_and_streamed(chat_server, **ASK, system="Be brief.", stop_sequences=[" Paris"]):
        assert [block.text for block in reply.content] == ["The capital of France is"]
        assert (reply.stop_reason, reply.stop_sequence) == ("end_turn", " Paris")
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted.input_tokens


def test_thoughts_then_a_tool_call(thinking_server):
    request = ASK | {
        "max_tokens": 80,
        "tools": [{"name": "weather", "input_schema": CITY}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 2},
    }
    whole, streamed = whole_and_streamed(thinking_server, **request)
    for reply in whole, streamed:
        assert ([block.type for block in reply.content], reply.stop_reason) == (["thinking", "tool_use"], "tool_use")
    assert 0 < len(whole.content[0].thinking.split()) <= 2
    assert whole.content[0].thinking == streamed.content[0].thinking
    assert whole.content[1].input == streamed.content[1].input
    assert whole.content[1].input["city"] in CITY["properties"]["city"]["enum"]


def test_anthropics_own_tools_are_left_out_and_logged_once(chat_server):
    messages = sdk(chat_server).messages
    plain = messages.create(**ASK)
    assert messages.create(**ASK, tools=[SEARCH]).content == plain.content
    counted = messages.count_tokens(model="m", messages=ASK["messages"], tools=[SEARCH])
    assert counted == messages.count_tokens(model="m", messages=ASK["messages"])
    assert chat_server.log().count("'web_search_20250305' are left out") == 1


def test_errors_have_its_shape(chat_server):
    with pytest.raises(anthropic.BadRequestError, match="asks for 'web_search'") as raised:
        sdk(chat_server).messages.create(**ASK, tools=[SEARCH], tool_choice={"type": "tool", "name": "web_search"})
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_blocks_become_messages_and_the_billing_header_is_dropped():
    used = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "wet"}]}
    body = {
        "system": [{"type": "text", "text": "x-anthropic-billing-header: cch=1a2b3;"}, {"type": "text", "text": " Hi"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": ""}, used]},
            {"role": "user", "content": [result, {"type": "text", "text": "And?", "cache_control": {}}]},
        ],
    }
    assert read_conversation(Fields(body)).messages == (
        Message("system", " Hi"),
        Message("assistant", "", "Hm", (ToolCall("a", "weather", '{"city": "Oslo"}'),)),
        Message("tool", "wet", tool_call_id="a"),
        Message("user", "And?"),
    )
