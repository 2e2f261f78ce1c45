"""Formats that are learned from the template: its own calls are the reference."""

import json
import sys
from random import Random

import jsonschema
import pytest

from manyslot.server.chat.conversation import Message, Tool, ToolCall, ToolChoice
from manyslot.server.chat.parser import Part
from manyslot.server.chat.scanner import WINDOW_CHARACTERS
from tests.native.grammar.spelling import Speller
from tests.server.chat.layouts import RAW, TEMPLATES, Way, each
from tests.server.chat.round_trip import (
    ANSWER,
    ARGUMENTS,
    QUESTION,
    TEXT,
    THOUGHT,
    TOOLS,
    assert_taken,
    calls_of,
    read,
    written_reply,
)
from tests.server.chat.toy_chat import chat_for, controls_in, prepare, template_text

FEW = {"path": "a", "text": "b"}
REQUIRED = {"thinking": False, "tool_choice": ToolChoice.REQUIRED}
SOURCES = TEMPLATES | {"harmony": template_text("harmony")}


def written(name, *calls, content="", thoughts=""):
    reply = Message("assistant", content, thoughts, calls)
    return *written_reply(chat_for(SOURCES[name], False, "{}"), reply, bool(thoughts), ["</s>"]), reply


def call_text(name, arguments, tool="write_file"):
    return written(name, ToolCall("id", tool, json.dumps(arguments)))[1]


def allows(name, text, tools=TOOLS, thinking=False, **conversation):
    return Speller(prepare(SOURCES[name], tools=tools, thinking=thinking, **conversation).constraint.text).allows(text)


def parsed(name, text, tools=TOOLS, thinking=False, **conversation):
    syntax = prepare(SOURCES[name], tools=tools, thinking=thinking, **conversation).syntax
    assert read(syntax, text) == read(syntax, [text])
    return read(syntax, [text])


def tool_of(**properties):
    return (Tool("f", "", {"type": "object", "properties": properties}),)


@pytest.mark.parametrize("name", [*TEMPLATES, "harmony"])
def test_what_the_template_writes_is_read_back(name):
    assert assert_taken(*written(name, *calls_of(ARGUMENTS), thoughts=THOUGHT), cuts=False) == 2
    assert assert_taken(*written(name, content=ANSWER, thoughts=THOUGHT)) == 0
    assert assert_taken(*written(name, *calls_of(FEW), content=ANSWER * (name != "unmarked"))) == 2


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_grammar_enforces_the_choice_the_count_and_the_schema(name):
    prompt, two, _ = written(name, *calls_of(FEW))
    one, speller = call_text(name, FEW), Speller(prompt.constraint.text)
    assert allows(name, one, **REQUIRED)
    assert not allows(name, written(name, content=ANSWER)[1], **REQUIRED)
    assert not allows(name, one, **REQUIRED, chosen_tool="write")
    assert not allows(name, two, parallel_calls=False)
    assert not speller.allows(call_text(name, {"path": "a"}))
    for wrong in ({"count": -6}, {"count": "x"}, {"mode": "old"}, {"edits": [{}]}, {"force": 1}, {"other": 1}):
        assert not speller.allows(call_text(name, FEW | wrong)), wrong


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_the_grammar_allows_is_a_valid_call(name):
    word = {"type": "string", "pattern": "^[a-c' \"]{0,3}$"}
    listed = {"enum": ["no", "it's", None, 3]}
    nested = {"type": "array", "maxItems": 2, "items": {"properties": {"k:1": word, "n": listed}, "type": "object"}}
    tools = tool_of(word=word, listed=listed, nested=nested, flag={"type": "boolean"})
    prompt = prepare(TEMPLATES[name], tools=tools, parallel_calls=True, **REQUIRED)
    speller, random = Speller(prompt.constraint.text), Random(name)
    texts = [text for _ in range(12) if (text := speller.random_text(random, 700))]
    assert texts
    for text in texts:
        _, content, calls = read(prompt.syntax, [text])
        assert calls and not content.strip(), text
        for _, arguments in calls:
            jsonschema.validate(arguments, tools[0].parameters)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_garbled_reply_reads_the_same_wherever_it_is_cut(name):
    random, (prompt, whole, _) = Random(name), written(name, *calls_of(ARGUMENTS), content=ANSWER, thoughts=THOUGHT)
    for _ in range(20):
        places = sorted(random.choices(range(len(whole)), k=3))
        text = whole[: places[0]] + random.choice(["", "\n ", "\\", whole]) + whole[places[1] : places[2]]
        assert read(prompt.syntax, text) == read(prompt.syntax, [text]), text


@pytest.mark.parametrize("name", TEMPLATES)
def test_arguments_stream_and_a_call_that_was_cut_short_is_not_finished(name):
    prompt, text, _ = written(name, calls_of({"path": "a", "text": "so far, and more"})[0])
    parser = prompt.syntax.parser()
    deltas = parser.read(text.partition(" and more")[0])
    assert [delta.part for delta in deltas] == [Part.CALL, Part.ARGUMENTS]
    assert json.loads(deltas[1].text + '"}') == {"path": "a", "text": "so far,"}
    assert (parser.read("", last=True), parser.calls) == ([], 0)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT, "true", "true"),
        (TEXT, '{"a": 1}', '{"a": 1}'),
        (TEXT, "\n a \n", "\n a \n"),
        (TEXT, "<parameter>a</parameter>", "<parameter>a</parameter>"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, '["\\n</parameter>"]', ["\n</parameter>"]),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12 apples", "12 apples"),
        ({"anyOf": [TEXT, {"type": "array"}]}, "[1]", [1]),
        ({"anyOf": [TEXT, {"type": "array"}]}, "[1] is a note", "[1] is a note"),
        ({"enum": ["normal", None]}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/text"}, "12", "12"),
        ({"type": "string", "nullable": True}, "None", None),
        ({}, "1.5", 1.5),
        ({}, "007", "007"),
    ],
)
def test_the_schema_gives_an_unquoted_value_its_type(schema, text, value):
    reply, tools = call_text("qwen", {"v": text}, "f"), tool_of(v=schema, text=TEXT)
    assert parsed("qwen", reply, tools)[2] == [("f", {"v": value})]
    assert allows("qwen", reply, tools)


@pytest.mark.parametrize("name", ["qwen", "gemma", "lfm", "cdata"])
def test_a_string_keeps_its_limits_and_an_open_schema_takes_anything(name):
    tools = tool_of(
        day=TEXT | {"format": "date"}, short=TEXT | {"minLength": 1, "maxLength": 2}, long=TEXT | {"maxLength": 2000}
    )
    assert allows(name, call_text(name, {"long": "é" * 1500, "day": "2024-02-29", "short": "雨<"}, "f"), tools)
    for wrong in ({"day": "2023-02-29"}, {"short": "abc"}, {"short": ""}):
        assert not allows(name, call_text(name, wrong, "f"), tools)
    anything = {"a": {"b c": [1, {"d": "e"}, []], "f": {}}, "g": "h"}
    text, tools = call_text(name, anything, "f"), (Tool("f", "", {}),)
    assert allows(name, text, tools) and parsed(name, text, tools)[2] == [("f", anything)]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array"}, []),
        ({"type": "object"}, {}),
        ({"type": "object"}, {"li": 1}),
        ({"type": "array", "items": {"$ref": "#/properties/text"}}, ["12", "", "</li>"]),
        ({"type": "array", "prefixItems": [TEXT], "items": {"type": ["number", "null"]}}, ["1", 1.5, None]),
        ({"anyOf": [TEXT, {"type": "array"}]}, "[1]"),
        ({"anyOf": [TEXT, {"type": "array"}]}, ["a"]),
        ({}, {"list": [[1, True], {"b c": "d"}], "line": ""}),
    ],
)
def test_the_schema_gives_nested_elements_their_types(schema, value):
    reply, tools = call_text("elements", {"v": value}, "f"), tool_of(v=schema, text=TEXT)
    assert parsed("elements", reply, tools)[2] == [("f", {"v": value})]
    assert allows("elements", reply, tools)


def test_a_closing_tag_alone_stands_for_no_thoughts():
    assert parsed("elements", "</think>\nYes.", thinking=True) == ("", "Yes.", [])


BODY = "<function=f>\n<parameter=v>%s</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content", "value"),
    [
        ("qwen", "Hm\n<tool_call>\n" + BODY % "\na\n", "Hm", "", "a"),
        ("qwen", "</think>#include <functional>\n" + BODY % "\na\n", "", "#include <functional>", "a"),
        ("qwen", "</think><tool_call>" + BODY % "a", "", "", "a"),
        ("qwen", "</think><tool_call>" + BODY % "\n", "", "", ""),
        ("gemma", '<|channel>thought\nHm<|tool_call>call:f{ v: <|"|>a<|"|> }<tool_call|>', "Hm", "", "a"),
        ("gemma", 'A <|channel>thought\nHm<channel|>B<channel|><|tool_call>call:f{v:<|"|><|"|>}', "Hm", "A B", ""),
        ("lfm", r"""<|tool_call_start|>[f(v='it's \'\x41\u00e9\d')]""", "", "", "it's 'Aé\\d"),
    ],
)
def test_models_stray_from_their_templates(name, text, reasoning, content, value):
    options = {"tools": tool_of(v=TEXT), "thinking": True}
    assert parsed(name, text, **options) == (reasoning, content, [("f", {"v": value})])
    assert allows(name, text, **options)


@pytest.mark.parametrize(
    ("name", "text"),
    [("qwen", "a <tool_call>\n<function=g>"), ("glm", "<tool_call>write_f"), ("unmarked", "[1] [write()]")],
)
def test_what_is_no_call_stays_text(name, text):
    assert parsed(name, text) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "heading"), [("harmony", "<|channel|>final<|message|>"), ("headed", " for you<|sep|>")]
)
def test_a_heading_is_left_out_of_any_answer_and_precedes_a_prefill(name, heading):
    thoughtful = written(name, content='{"a": 1}', thoughts=THOUGHT)[1]
    assert parsed(name, thoughtful, (), True) == (THOUGHT, '{"a": 1}', [])
    options = {"tools": (), "thinking": True, "answer_schema": {"required": ["a"], "type": "object"}}
    assert allows(name, thoughtful, **options) and not allows(name, thoughtful.replace('"a"', "a"), **options)
    for thoughts in ("", THOUGHT):
        prompt = prepare(SOURCES[name], QUESTION, Message("assistant", "It", thoughts), tools=TOOLS)
        assert prompt.text.endswith(written(name, content="It", thoughts=thoughts)[1].lstrip())
        assert prompt.text.endswith(heading + "It")
        assert read(prompt.syntax, " is.") == ("", " is.", []) and Speller(prompt.constraint.text).allows(" is.")


def test_tools_that_the_template_leaves_out_are_described_in_its_own_format():
    text = prepare(TEMPLATES["deepseek"], tools=TOOLS).text
    assert json.dumps(TOOLS[0].definition()) in text
    assert '<|calls|><|call|>NAME<|sep|>{"PARAMETER": "VALUE"}<|done|><|all_done|></s><|user|>' in text


@pytest.mark.parametrize(
    ("offer", "expected"),
    [
        ("List of tools: [", '<|tool_call_start|>[write_file(path="</s>", force=True), write()]<|tool_call_end|>'),
        ("Write <|tool_call|> followed by a JSON list", '<|tool_call|>[{"name": "write_file", "arguments": {"path"'),
    ],
)
def test_calls_that_the_template_leaves_out_are_written(offer, expected):
    source = offer + "{{ tools | tojson }}{% for turn in messages %}{{ turn.content }}<|end|>{% endfor %}"
    calls = calls_of({"path": "</s>", "force": True})
    prompt = prepare(source, QUESTION, Message("assistant", tool_calls=calls), Message("tool", "ok"), tools=TOOLS)
    assert expected in prompt.text and "</s>" not in controls_in(prompt)
    called = prompt.text.partition(QUESTION.content + "<|end|>")[2].partition("<|end|>")[0]
    assert read(prompt.syntax, called)[2] == [(call.name, call.parsed_arguments()) for call in calls]


def test_the_hermes_format_may_have_its_arguments_first():
    chat = chat_for(Way("<tool_call>{{ call.function | tojson(sort_keys=True) }}</tool_call>").template(), False, "{}")
    reply = Message("assistant", tool_calls=calls_of(ARGUMENTS))
    assert chat.template.format.name == "hermes"
    assert assert_taken(*written_reply(chat, reply, False, ["</s>"]), reply, cuts=False) == 2


def test_a_code_block_is_no_call():
    text = 'Like this:\n```json\n{"a": 1}\n```'
    assert allows("fenced", text) and parsed("fenced", text) == ("", text, [])


def test_a_turn_that_the_template_ends_after_results_is_opened_again():
    source = TEMPLATES["gemma"].replace(
        "if add_generation_prompt", "if add_generation_prompt and messages[-1].role != 'tool'"
    )
    messages = QUESTION, Message("assistant", tool_calls=calls_of(FEW)), Message("tool", "ok")
    assert prepare(source, *messages, tools=TOOLS).text.endswith("ok</s><|assistant|>")


def parameters_as(parameter):
    return Way('<do name="{{ name }}">' + each(parameter) + "</do>")


UNREADABLE = {
    "no keys": Way("<call>{{ name }} {{ arguments.values() | join(' ') }}"),
    "only the last call is closed": Way("- {{ name }}:\n" + each("  {{ key }}: {{ value | tojson }}\n"), "<y>%s</y>"),
    "entities": parameters_as('<p name="{{ key }}">{% filter replace("&", "&amp;") %}' + RAW + "{% endfilter %}</p>"),
    "indented lines": parameters_as('<p name="{{ key }}">{% filter indent(2) %}' + RAW + "{% endfilter %}</p>"),
    "fractions apart": parameters_as('<p name="{{ key }}" as="{{ "a" if value is float else "b" }}">' + RAW + "</p>"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_format_that_cannot_be_read_back_is_not_used(name):
    assert prepare(UNREADABLE[name].template(), tools=TOOLS).syntax.format.name == "hermes"


@pytest.mark.parametrize("name", ["optional", "terse"])
def test_arguments_may_be_left_out_only_if_none_is_required(name):
    assert allows(name, call_text(name, {}, "write")) and not allows(name, call_text(name, {}))


@pytest.mark.parametrize("name", ["nemotron", "qwen", "gemma", "lfm", "elements"])
@pytest.mark.parametrize("unit", ['"a"\\\n<', " "])
def test_no_step_of_parsing_handles_more_than_a_window_of_text(name, unit):
    """Then the time is in proportion to the length, whether the text comes at once or token by token."""
    long, longest = unit * (10_000 // len(unit)), 0
    prompt, text, reply = written(name, calls_of({"path": "a", "text": long})[0], content=f"a{long}b")
    parser = prompt.syntax.parser()

    def watch(frame, event, argument):
        nonlocal longest
        longest = max(longest, len(parser._window))

    sys.setprofile(watch)
    try:
        deltas = parser.read(text, last=True)
    finally:
        sys.setprofile(None)
    assert [deltas[0].text, json.loads(deltas[2].text)["text"]] == [reply.content, long]
    assert longest < 2 * WINDOW_CHARACTERS
