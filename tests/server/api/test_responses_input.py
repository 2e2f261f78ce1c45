"""The items of a Responses request, as the conversation that a template gets."""

import pytest

from manyslot.server.api.openai.responses.conversation import packed_thoughts, read_conversation, read_items
from manyslot.server.api.openai.responses.tools import read_toolbox
from manyslot.server.chat.conversation import Message, ToolCall, ToolChoice
from manyslot.server.http.fields import Fields

ASKED = {"role": "user", "content": "Rain?"}
READ, WRITE = ({"type": "function", "name": name} for name in ("read", "write"))
FILES = {"type": "namespace", "name": "files", "description": "Local only.", "tools": [READ, WRITE]}


def read(*items, rejected=(), **fields):
    body = Fields({"input": [ASKED, *items], **fields})
    return read_conversation(body, read_toolbox(body, read_items(body)), rejected)


def said(text, **fields):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}], **fields}


@pytest.mark.parametrize(
    "given", ["Rain?", ["Rain?"], ASKED, [ASKED | {"content": [{"type": "input_text", "text": "Rain?"}]}]]
)
def test_instructions_come_before_the_input_in_any_form(given):
    assert read(input=given, instructions="Hi").messages == (Message("system", "Hi"), Message("user", "Rain?"))


def test_the_items_of_one_reply_are_one_message():
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        said("Looking."),
        {"type": "function_call", "call_id": "a", "namespace": "files", "name": "read", "arguments": '{"x":1}'},
        {"type": "custom_tool_call", "call_id": "b", "namespace": "functions", "name": "patch", "input": "é\n"},
        {"type": "function_call_output", "call_id": "a", "output": "wet"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "done"}]},
    ]
    calls = (ToolCall("a", "files__read", '{"x":1}'), ToolCall("b", "patch", '{"input": "é\\n"}'))
    assert read(*items).messages[1:] == (
        Message("assistant", "Looking.", "Hm", calls),
        Message("tool", "wet", tool_call_id="a"),
        Message("tool", "done", tool_call_id="b"),
    )


@pytest.mark.parametrize(
    ("fields", "thoughts"),
    [
        ({"content": [{"type": "reasoning_text", "text": "Hm"}], "summary": [{"text": "Short"}]}, "Hm"),
        ({"content": None, "encrypted_content": packed_thoughts("Hm 公园"), "summary": [{"text": "Short"}]}, "Hm 公园"),
        ({"encrypted_content": "gAAAAB", "summary": [{"type": "summary_text", "text": "Short"}]}, "Short"),
        ({"encrypted_content": packed_thoughts("Hm")[:-1], "summary": []}, ""),
    ],
)
def test_thoughts_are_read_from_the_fullest_form(fields, thoughts):
    assert read({"type": "reasoning", **fields}, said("Wet.")).messages[1] == Message("assistant", "Wet.", thoughts)


def test_calls_of_another_servers_tools_stay_in_the_history():
    _, searched, _, ran, result = read(
        {"type": "web_search_call", "id": "w", "action": {"query": "rain"}},
        ASKED,
        {"type": "shell_call", "id": "s", "call_id": "a", "status": "completed", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "notes"}]},
    ).messages
    assert searched == Message("assistant", '{"type": "web_search_call", "action": {"query": "rain"}}')
    assert ran.tool_calls == (ToolCall("a", "shell", '{"action": {"commands": ["ls"]}}'),)
    assert result == Message("tool", '[{"stdout": "notes"}]', tool_call_id="a")


@pytest.mark.parametrize(
    ("last", "may_continue"),
    [(said("Wet"), False), (said("Wet", status="incomplete"), True), ({"type": "reasoning", "content": "Hm"}, True)],
)
def test_only_an_unfinished_reply_is_continued(last, may_continue):
    assert read(last).continue_last is (None if may_continue else False)


def test_tools_may_come_in_the_input_and_in_chats_form():
    added = {"type": "additional_tools", "role": "developer", "tools": [FILES | {"name": "functions"}, FILES]}
    conversation = read(added, tools=[{"type": "function", "function": {"name": "clock"}}, READ])
    assert [tool.name for tool in conversation.tools] == ["clock", "read", "write", "files__read", "files__write"]
    assert ["Local only." in tool.description for tool in conversation.tools[3:]] == [True, False]
    assert len(conversation.messages) == 1


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        (READ, ["read"]),
        (WRITE, ["files__write"]),
        (READ | {"namespace": "files"}, ["files__read"]),
        (READ | {"name": "files.read"}, ["files__read"]),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [FILES, {"type": "web_search"}]},
            ["files__read", "files__write"],
        ),
    ],
)
def test_tool_choice_finds_a_tool_in_its_namespace(choice, names):
    conversation = read(tools=[READ, FILES], tool_choice=choice)
    assert ([tool.name for tool in conversation.callable_tools], conversation.tool_choice) == (
        names,
        ToolChoice.REQUIRED,
    )


def test_effort_and_verbosity_reach_the_template():
    conversation = read(reasoning={"effort": "xhigh"}, text={"verbosity": "low"}, rejected=("xhigh", "max"))
    assert conversation.variables == {"reasoning_effort": "high", "verbosity": "low"}
    assert read(reasoning={"effort": "none"}).thinking is False


@pytest.mark.parametrize("kind", ["tool_search_output", "additional_tools"])
def test_a_tool_that_comes_after_a_reply_is_defined_in_its_place_and_not_listed(kind):
    conversation = read(said("Wait."), {"type": kind, "tools": [READ, WRITE | {"description": "Saves."}]}, tools=[READ])
    assert [tool.name for tool in conversation.listed_tools] == ["read"]
    assert [tool.name for tool in conversation.callable_tools] == ["read", "write"]
    assert '"name": "write", "description": "Saves."' in conversation.messages[-1].content
