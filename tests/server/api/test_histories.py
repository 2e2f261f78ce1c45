"""Whatever a client keeps in its history is read, and none of its words is lost."""

import json

import pytest

from manyslot.server.api import anthropic_conversation
from manyslot.server.api.openai import conversation as openai_conversation
from manyslot.server.chat.conversation import Message, ToolCall
from manyslot.server.errors import ApiError
from manyslot.server.http.fields import Fields
from manyslot.slots.runner import PAGE_TOKENS

READERS = {"/v1/chat/completions": openai_conversation, "/v1/messages": anthropic_conversation}
in_both = pytest.mark.parametrize("path", READERS)


def read(path, *messages, **fields):
    return READERS[path].read_conversation(Fields({"messages": list(messages), **fields})).messages


def user(*content):
    return {"role": "user", "content": list(content)}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def text(words):
    return {"type": "text", "text": words}


def use(kind, name):
    return {"type": kind, "id": "a", "name": name, "input": {"query": "otters"}}


def result(kind, content, **more):
    return {"type": kind, "tool_use_id": "a", "content": content, **more}


PLAIN = {"type": "document", "title": "T1", "context": "T2", "source": {"type": "text", "data": "T3"}}
IN_BLOCKS = {"type": "document", "source": {"type": "content", "content": [text("T4"), text("T5")]}}
FOUND = {"type": "search_result", "title": "T6", "source": "T7", "content": [text("T8")]}
PAGE = {"type": "web_search_result", "url": "U1", "title": "U2", "encrypted_content": "OPAQUE"}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "OPAQUE"}}
FETCHED = {"type": "web_fetch_result", "url": "V1", "content": PDF}
RAN = {"type": "bash_code_execution_result", "stdout": "W1", "stderr": "", "return_code": 0, "content": []}
HISTORY = [
    user({"type": "compaction", "content": "S1"}, PLAIN, IN_BLOCKS, FOUND),
    assistant(
        {"type": "redacted_thinking", "data": "OPAQUE"},
        *(use("server_tool_use", "web_search"), result("web_search_tool_result", [PAGE]), text("U3")),
        *(use("server_tool_use", "web_fetch"), result("web_fetch_tool_result", FETCHED)),
        *(use("server_tool_use", "bash"), result("bash_code_execution_tool_result", RAN)),
        *(use("mcp_tool_use", "lookup"), result("mcp_tool_result", [text("X1")]), use("tool_use", "ToolSearch")),
    ),
    user(result("tool_result", [{"type": "tool_reference", "tool_name": "Y1"}]), text("Z1")),
]
WORDS = ["S1", *(f"T{number}" for number in range(1, 9)), "U1", "U2", "U3", "V1", "W1", "X1", "Y1", "Z1"]


@in_both
def test_every_block_reaches_the_prompt_in_its_order(actor, path):
    reply = actor.http.post(path, json={"messages": HISTORY, "max_tokens": 1})
    assert reply.status_code == 200, reply.text
    prompt = actor.http.post("/apply-template", json={"messages": HISTORY}).json()["prompt"]
    assert sorted(WORDS, key=prompt.index) == WORDS
    assert "OPAQUE" not in prompt


@in_both
def test_a_tool_that_the_service_ran_is_a_call_and_its_result(path):
    turn = assistant(text("One"), use("server_tool_use", "find"), result("web_search_tool_result", [PAGE]), text("Two"))
    before, found, after = read(path, turn)
    assert before == Message("assistant", "One", tool_calls=(ToolCall("a", "find", '{"query": "otters"}'),))
    assert (found.role, found.tool_call_id, json.loads(found.content)["url"]) == ("tool", "a", "U1")
    assert after == Message("assistant", "Two")


@in_both
@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"role": "assistant"}, Message("assistant")),
        ({"role": "user", "content": None}, Message("user")),
        (assistant({"type": "refusal", "refusal": "No"}), Message("assistant", "No")),
        (assistant({"type": "thinking", "thinking": [text("Hm")]}, "So"), Message("assistant", "So", "Hm")),
        (assistant({"type": "reasoning", "reasoning": "Hm"}, "So"), Message("assistant", "So", "Hm")),
        (assistant({"type": "reasoning", "summary": [text("Hm")]}), Message("assistant", "", "Hm")),
        (assistant({"type": "novel", "words": "So"}), Message("assistant", '{"type": "novel", "words": "So"}')),
        (user(result("tool_result", "No file", is_error=True)), Message("tool", "Error: No file", tool_call_id="a")),
    ],
)
def test_odd_messages(path, message, expected):
    assert read(path, message) == (expected,)


def test_openais_other_spellings():
    custom = {"id": "b", "type": "custom", "custom": {"name": "patch", "input": "+1"}}
    call = {"id": "a", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    old_call, old_result, *others = read(
        "/v1/chat/completions",
        {"role": "assistant", "content": None, "function_call": call["function"]},
        {"role": "function", "name": "find", "content": "wet"},
        {"role": "assistant", "tool_calls": [custom]},
        {"role": "tool", "tool_call_id": "b", "content": [{"done": True}]},
        assistant(use("tool_use", "find")) | {"tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a"},
        {"role": "assistant", "content": None, "refusal": "No"},
    )
    assert old_result.tool_call_id
    assert old_call.tool_calls == (ToolCall(old_result.tool_call_id, "find", "{}"),)
    assert (old_result.role, old_result.content, old_result.name) == ("tool", "wet", "find")
    assert others == [
        Message("assistant", tool_calls=(ToolCall("b", "patch", '{"input": "+1"}'),)),
        Message("tool", '[{"done": true}]', tool_call_id="b"),
        Message("assistant", tool_calls=(ToolCall("a", "find", "{}"),)),
        Message("tool", tool_call_id="a"),
        Message("assistant", "No"),
    ]


HEADER = "x-anthropic-billing-header: cc_version=2.1.358.eac;"


@pytest.mark.parametrize(
    "system",
    [
        [text(HEADER), text("Be brief.")],
        [text("Be brief."), text(f"{HEADER} cc_entrypoint=cli; cch=1a2b3")],
        f"{HEADER} cc_entrypoint=cli; cch=1a2b3;Be brief.",
        f"{HEADER}\r\n\r\nBe brief.",
        " X-Anthropic-Billing-Header: 1a2b3 4c\nBe brief.",
    ],
)
def test_the_billing_header_never_reaches_the_prompt(system):
    expected = (Message("system", "Be brief."), Message("user", HEADER))
    assert read("/v1/messages", user(HEADER), system=system) == expected
    for path in READERS:
        assert read(path, {"role": "system", "content": system}, user(HEADER)) == expected
        assert read(path, {"role": "system", "content": HEADER}, user(HEADER)) == expected[1:]


@in_both
def test_a_new_billing_header_finds_the_cache(parrot, path):
    def cached_tokens(version):
        system = [text(f"x-anthropic-billing-header: cc_version=2.1.358.{version};"), text(path + "1" * 500)]
        body = {"messages": [{"role": "system", "content": system}, user("hi")], "max_tokens": 1}
        usage = parrot.http.post(path, json=body).json()["usage"]
        return usage.get("cache_read_input_tokens") or usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)

    assert cached_tokens("eac") < 500 - PAGE_TOKENS < cached_tokens("f15")


SCREENSHOT = {"type": "image", "source": {"type": "base64", "data": "OPAQUE"}}
ILLUSTRATED = {"type": "document", "source": {"type": "content", "content": [SCREENSHOT]}}
each_medium = pytest.mark.parametrize(
    "part", [{"type": "image_url"}, {"type": "input_audio"}, {"type": "file"}, PDF, SCREENSHOT, ILLUSTRATED]
)


@in_both
@each_medium
def test_media_from_a_tool_or_the_model_becomes_a_note(path, part):
    content = [text("before"), part, text("after")]
    as_tool = [{"role": "tool", "content": content}] if "chat" in path else []
    for message in (user(result("tool_result", content)), assistant(*content), *as_tool):
        before, note, after = read(path, message)[0].content.split("\n")
        assert (before, after) == ("before", "after")
        assert "cannot be shown" in note and "OPAQUE" not in note


@in_both
@pytest.mark.parametrize(
    "data",
    [
        {"type": "text", "value": "KEPT"},
        {"type": "text", "text": {"a": "KEPT"}},
        {"type": "document", "id": "KEPT"},
        {"type": "search_result", "title": 5, "content": "KEPT"},
        {"type": "file", "name": "KEPT", "file_data": "OPAQUE" * 100},
    ],
)
def test_a_tools_data_is_kept_though_its_type_names_a_block(path, data):
    for content in (data, [text("first"), data]):
        (message,) = read(path, user(result("tool_result", content)))
        assert "KEPT" in message.content and "OPAQUE" not in message.content


@pytest.mark.parametrize("thoughts", ["KEPT", {"text": "KEPT"}, [{"type": "reasoning.text", "text": "KEPT"}]])
def test_thoughts_are_read_in_any_providers_form(thoughts):
    (message,) = read("/v1/chat/completions", {"role": "assistant", "content": "a", "reasoning": thoughts})
    assert "KEPT" in message.reasoning


@in_both
@pytest.mark.parametrize("schema", [True, [], "", None])
def test_a_tool_whose_schema_is_no_object_takes_any(path, schema):
    tool = {"name": "f", "input_schema": schema, "function": {"name": "f", "parameters": schema}}
    conversation = READERS[path].read_conversation(Fields({"messages": [user("hi")], "tools": [tool]}))
    assert [tool.parameters for tool in conversation.tools] == [{}]


@in_both
def test_an_mcp_resource_is_shown_without_its_bytes(path):
    resource = {"type": "resource", "resource": {"uri": "file:///a.png", "mimeType": "image/png", "blob": "OPAQUE"}}
    (message,) = read(path, user(result("tool_result", [resource])))
    assert "file:///a.png" in message.content and "OPAQUE" not in message.content


@in_both
@each_medium
def test_the_users_own_media_is_the_clients_mistake(path, part):
    for message in (user(part), {"role": "system", "content": [part]}):
        with pytest.raises(ApiError, match="text only") as raised:
            read(path, message)
        assert raised.value.status == 400


def test_a_tool_search_is_not_needed_since_every_tool_is_shown():
    tools = [{"type": "tool_search_tool_regex_20251119", "name": "search"}, {"name": "find", "defer_loading": True}]
    conversation = anthropic_conversation.read_conversation(Fields({"messages": [user("hi")], "tools": tools}))
    assert [tool.name for tool in conversation.callable_tools] == ["find"]


@pytest.mark.parametrize(("rejected", "effort"), [((), "max"), (("xhigh", "max"), "high")])
def test_anthropics_effort_becomes_the_nearest_that_the_template_takes(rejected, effort):
    body = Fields({"messages": [user("hi")], "output_config": {"effort": "max"}})
    assert anthropic_conversation.read_conversation(body, rejected).variables == {"reasoning_effort": effort}


@pytest.mark.parametrize("cut", ["a\ud83d", "\ude00b", "\ud83d😀\ude00\ude00", "\\ud83d \\\ud83d\n", "\ud83dé"])
@pytest.mark.parametrize("padding", [0, 70_000])
def test_text_that_was_cut_inside_an_emoji_is_served(parrot, cut, padding):
    reply = parrot.http.post("/apply-template", content=json.dumps({"messages": [user(cut)]}) + " " * padding)
    assert cut.encode("utf-16", "surrogatepass").decode("utf-16", "replace") in reply.json()["prompt"]


def test_arguments_that_were_cut_inside_an_emoji_are_served(actor):
    call = {"id": "a", "function": {"name": "f", "arguments": json.dumps({"text": "cut\ud83d"})}}
    body = {"messages": [user("hi"), {"role": "assistant", "tool_calls": [call]}, user("on")], "verbose": True}
    for path in ("/apply-template", "/v1/chat/completions"):
        assert actor.http.post(path, json=body).status_code == 200
