import json
from random import Random

import pytest

from manyslot.server.chat.conversation import Tool, ToolChoice
from manyslot.server.chat.formats import FORMATS
from manyslot.server.chat.parser import Part, whole_message
from tests.native.grammar.spelling import Speller
from tests.server.chat.toy_chat import CLOCK, WEATHER, prepare

TOOLS = (WEATHER, CLOCK)
OSLO = r'{"city": "Os}lo \"雨\" </tool_call> \\"}'
BOTH = [("weather", OSLO), ("clock", "{}")]
HERMES_ONE = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
HERMES_TWO = HERMES_ONE + '\n<tool_call>{"name":"clock","arguments":{}}</tool_call>'
LLAMA_ONE = f'{{"name": "weather", "parameters": {OSLO}}}'
LLAMA_TWO = LLAMA_ONE + '; {"type": "function", "name": "clock", "parameters": {}}'
LIST_ONE = f'[TOOL_CALLS][{{"name": "weather", "arguments": {OSLO}, "id": "abcDEF123"}}]'
LIST_TWO = LIST_ONE[:-1] + ', {"name": "clock", "arguments": {}}]'
NAMED_ONE = f"[TOOL_CALLS]weather[CALL_ID]abcDEF123[ARGS]{OSLO}"
NAMED_TWO = NAMED_ONE + "[TOOL_CALLS]clock[ARGS]{}"
HARMONY_ONE = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}"
HARMONY_TWO = HARMONY_ONE + "<|end|><|start|>assistant to=functions.clock<|channel|>commentary json<|message|>{}"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>%s<|end|><|start|>assistant", "<|channel|>final<|message|>"
CALLS = {
    "harmony": (HARMONY_ONE, HARMONY_TWO),
    "hermes": (HERMES_ONE, HERMES_TWO),
    "llama": (LLAMA_ONE, LLAMA_TWO),
    "mistral_list": (LIST_ONE, LIST_TWO),
    "mistral_named": (NAMED_ONE, NAMED_TWO),
}
assert CALLS.keys() == {known.name for known in FORMATS}, "each format needs one call and two, as its models write them"
WELL_FORMED = [
    *((template, two, "", "", BOTH) for template, (_, two) in CALLS.items()),
    *(
        (template, FINAL * (template == "harmony") + " a < b [c] {d} \n", "", " a < b [c] {d} \n", [])
        for template in CALLS
    ),
    ("harmony", ANALYSIS % "Hm" + ANALYSIS % "Ah" + FINAL + "Yes", "Hm\n\nAh", "Yes", []),
    ("harmony", "<|channel|>commentary to=assistant" + ANALYSIS % "Hm" + FINAL + "Yes", "Hm", "Yes", []),
    ("harmony", (ANALYSIS % "Looking.").replace("analysis", "commentary") + HARMONY_ONE, "", "Looking.", BOTH[:1]),
    ("harmony", "<|channel|> analysis to=functions.clock code<|message|> {}", "", "", BOTH[1:]),
    (
        "hermes",
        f"<think>\nUse <tool_call>?\n</think>\n\nLooking.\n{HERMES_ONE}",
        "Use <tool_call>?",
        "Looking.",
        BOTH[:1],
    ),
    ("hermes", "No <think> here", "", "No <think> here", []),
    ("llama", "<|python_tag|>" + LLAMA_ONE, "", "", BOTH[:1]),
    ("llama", '{"name": "Oslo", "rain": true}', "", '{"name": "Oslo", "rain": true}', []),
    ("mistral_named", f"[THINK]Hm[/THINK]Looking.{NAMED_ONE}", "Hm", "Looking.", BOTH[:1]),
]
ODD = [
    ("harmony", "<|channel|>analysis to=python<|message|>1 + 1", "1 + 1", "", []),
    ("harmony", ANALYSIS % "Hm" + "<|channel|>fin", "Hm", "", []),
    ("harmony", "No header", "", "No header", []),
    ("hermes", f'<tool_call>{{"arguments": {OSLO}, "name": "weather"}}</tool_call>', "", "", BOTH[:1]),
    ("hermes", '<tool_call>{"name": "clock"}</tool_call>\nDone', "", "Done", BOTH[1:]),
    ("hermes", 'a <tool_call>{"name": "other"}</tool_call>', "", 'a <tool_call>{"name": "other"}</tool_call>', []),
    ("hermes", '<tool_call>{"name": "weather", "arguments": {"ci', "", "", [("weather", '{"ci')]),
    ("hermes", HERMES_ONE[:-4], "", "", BOTH[:1]),
    ("hermes", "<think>cut short", "cut short", "", []),
    ("hermes", "<thi", "", "<thi", []),
    ("mistral_named", "[TOOL_CALLS]wea", "", "[TOOL_CALLS]wea", []),
]


def read(syntax, pieces):
    parser = syntax.parser()
    deltas = [delta for piece in pieces for delta in parser.read(piece)] + parser.read("", last=True)
    assert all(delta.text for delta in deltas)
    message = whole_message(deltas)
    return message.reasoning, message.content, [(call.name, call.arguments) for call in message.tool_calls]


@pytest.mark.parametrize(("template", "text", "reasoning", "content", "calls"), WELL_FORMED + ODD)
def test_a_reply_reads_the_same_wherever_it_is_cut(template, text, reasoning, content, calls):
    syntax = prepare(template, tools=TOOLS).syntax
    for pieces in [[text], text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert read(syntax, pieces) == (reasoning, content, calls)


@pytest.mark.parametrize("template", CALLS)
def test_so_does_a_garbled_one(template):
    random = Random(template)
    scraps = [*CALLS[template], "<think>", "</think>", "[THINK]", "[/THINK]", " ", "\n", "text", ",", ";", "\\", '"']
    plain = prepare(template, tools=TOOLS).syntax
    for _ in range(400):
        syntax = plain._replace(thinking_open=random.random() < 0.2, thoughts_in_content=random.random() < 0.2)
        chosen = random.choices(scraps, k=random.randint(1, 6))
        text = "".join(scrap[: random.randint(1, 2 * len(scrap))] for scrap in chosen)
        cuts = sorted(random.choices(range(len(text)), k=8))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(syntax, pieces) == read(syntax, text) == read(syntax, [text]), text


def test_arguments_stream_before_their_call_ends():
    deltas = prepare("hermes", tools=TOOLS).syntax.parser().read('<tool_call>{"name": "weather", "arguments": {"c')
    assert [delta[:2] for delta in deltas] == [(Part.CALL, "weather"), (Part.ARGUMENTS, '{"c')]


def test_thoughts_that_the_prompt_opened():
    opened = {"variables": {"always_think": True}}
    assert read(prepare("hermes", **opened).syntax, "Hm\n</think>\nYes") == ("Hm", "Yes", [])
    kept = prepare("hermes", **opened, reasoning_format="none").syntax
    assert read(kept, "Hm\n</think>\nYes") == ("", "<think>Hm\n</think>\nYes", [])


def allows(text, template, **conversation):
    return Speller(prepare(template, **conversation).constraint.text).allows(text)


@pytest.mark.parametrize(("template", "text"), [case[:2] for case in WELL_FORMED])
def test_the_grammar_allows_what_models_write(template, text):
    assert allows(text, template, tools=TOOLS, parallel_calls=True)


@pytest.mark.parametrize("template", CALLS)
def test_the_grammar_enforces_the_choice_the_count_and_the_schema(template):
    one, two = CALLS[template]
    required = {"tools": TOOLS, "tool_choice": ToolChoice.REQUIRED}
    assert allows(one, template, **required, chosen_tool="weather")
    assert not allows(one, template, **required, chosen_tool="clock")
    assert not allows("Sunny.", template, **required)
    assert not allows("", template, **required)
    assert not allows(" " * 50 + one, template, **required)
    assert not allows(one.replace('"city":', '"city":' + " " * 99), template, **required)
    assert not allows(one.replace(OSLO, OSLO + "\n" * 99), template, **required)
    assert not allows(two, template, tools=TOOLS, parallel_calls=False)
    assert not allows(one.replace(OSLO, '{"city": 3}'), template, tools=TOOLS)


@pytest.mark.parametrize(
    ("template", "thoughts"), [("hermes", "<think>{</think>\n"), ("mistral_named", "[THINK]{[/THINK]")]
)
def test_a_schema_binds_the_answer_and_leaves_thoughts_free(template, thoughts):
    options = {"answer_schema": WEATHER.parameters}
    answer = json.dumps({"city": "Oslo"})
    assert allows(thoughts + answer, template, **options)
    assert allows(answer, template, **options)
    assert allows(thoughts + CALLS[template][0], template, **options, tools=TOOLS)
    assert not allows(thoughts + "Oslo", template, **options, tools=TOOLS)
    assert not allows(thoughts, template, **options)


def calling(template, name, arguments):
    return CALLS[template][0].replace(OSLO, json.dumps(arguments)).replace("weather", name)


@pytest.mark.parametrize(
    "text",
    [
        '{"name":"weather","parameters":{"city": "Paris"%s}}',
        '\n{\n  "type":"function",\n  "name" : "weather", "arguments": {"city": "Paris"%s}\n}',
        '<|python_tag|>{"parameters": {"city": "Paris"%s}, "name": "weather"}',
        '{"parameters": {"city": "Paris"%s}, "name": "weather"}',
    ],
)
def test_a_bare_call_is_held_however_it_is_spelled(text):
    assert allows(text % "", "llama", tools=TOOLS)
    assert read(prepare("llama", tools=TOOLS).syntax, text % "") == ("", "", [("weather", '{"city": "Paris"}')])
    assert not allows(text % ", oops", "llama", tools=TOOLS)


@pytest.mark.parametrize(
    ("template", "tags"), [("hermes", "<think>%s</think>"), ("mistral_named", "[THINK]%s[/THINK]")]
)
@pytest.mark.parametrize("reasoning_format", ["auto", "none"])
def test_a_call_inside_thoughts_is_no_call(template, tags, reasoning_format):
    options = {"tools": TOOLS, "reasoning_format": reasoning_format}
    text = tags % f"Perhaps {CALLS[template][0]}, or {calling(template, 'weather', 3)}" + "No."
    assert allows(text, template, **options) == (template == "hermes")  # a control token waits for the thoughts' end
    assert not allows(text, template, **options, tool_choice=ToolChoice.REQUIRED)
    assert not read(prepare(template, **options).syntax, text)[2]


def test_a_call_that_was_cut_short_is_not_finished():
    for text, calls in ((HERMES_TWO, 2), (HERMES_TWO[:-14], 0)):
        parser = prepare("hermes", tools=TOOLS).syntax.parser()
        parser.read(text, last=True)
        assert parser.calls == calls


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "^(?!-)[a-z]+$"},
        {"type": "string", "pattern": "["},
        {"type": "str"},
        {"type": "string", "required": True},
        {"type": "string", "enum": [1, 2]},
        {"$ref": "#/$defs/Missing"},
        "string",
    ],
)
def test_a_tool_is_loosened_alone_and_logged_once(schema, caplog, request):
    name = request.node.callspec.id
    odd = Tool(name, "", {"type": "object", "properties": {"v": schema, "n": {"type": "integer"}}})
    for template in CALLS:
        assert allows(calling(template, name, {"n": 1, "v": "abc"}), template, tools=(odd, WEATHER))
        assert not allows(calling(template, name, {"n": "1"}), template, tools=(odd, WEATHER))
        assert not allows(calling(template, "weather", {"city": 3}), template, tools=(odd, WEATHER))
    assert sum(repr(name) in record.getMessage() for record in caplog.records) == 1


def test_what_mcp_servers_list():
    """Shapes from GitHub's, the file system's and Notion's servers."""
    edit = {"type": "object", "properties": {"oldText": {"type": "string"}, "newText": {"type": "string"}}}
    parent = {"type": "object", "properties": {"page_id": {"type": "string", "format": "uuid"}}}
    members = {
        "perPage": {"type": "number", "minimum": 1, "maximum": 100},
        "edits": {"type": "array", "items": edit | {"required": ["oldText", "newText"], "additionalProperties": False}},
        "dryRun": {"type": "boolean", "default": False},
        "parent": {"anyOf": [{"$ref": "#/$defs/parent"}, {"type": "string"}]},
        "icon": {"type": "string", "format": "json"},
    }
    draft = {"$schema": "http://json-schema.org/draft-07/schema#", "$defs": {"parent": parent}}
    tools = (Tool("a.b/c-d", "", draft | {"type": "object", "properties": members, "required": ["edits"]}), CLOCK)
    good = {"icon": "{}", "parent": {}, "edits": [{"newText": "é\n", "oldText": ""}], "perPage": 30}
    for template in CALLS:
        assert allows(calling(template, "a.b/c-d", good), template, tools=tools)
        for wrong in ({"perPage": 0}, {"edits": [{}]}, {"parent": {"page_id": "1"}}):
            assert not allows(calling(template, "a.b/c-d", good | wrong), template, tools=tools)


def test_many_described_tools_are_all_enforced():
    def tool(number):
        members = {f"p{number}_{index}": {"type": "integer", "description": "Words. " * 40} for index in range(8)}
        return Tool(f"tool{number}", "", {"type": "object", "properties": members})

    tools = tuple(map(tool, range(150)))
    assert allows(calling("hermes", "tool149", {"p149_7": 1, "p149_0": 2}), "hermes", tools=tools)
    assert not allows(calling("hermes", "tool149", {"p148_7": 1}), "hermes", tools=tools)


def test_the_largest_tools_give_way_when_all_do_not_fit(monkeypatch):
    monkeypatch.setattr("manyslot.native.grammar.schema.to_grammar.MAX_TOOLS_CHARACTERS", 2000)
    tools = (Tool("large", "", {"properties": {f"p{index}": {"const": index} for index in range(50)}}), WEATHER)
    assert allows(calling("hermes", "large", {"other": 1}), "hermes", tools=tools)
    assert not allows(calling("hermes", "large", []), "hermes", tools=tools)
    assert not allows(calling("hermes", "weather", {"city": 3}), "hermes", tools=tools)


@pytest.mark.parametrize("template", ["hermes", "llama"])
def test_only_the_answers_schema_is_reported_to_the_client(template):
    unique = Tool("unique", "", {"properties": {"v": {"uniqueItems": True}}})
    assert prepare(template, tools=(unique,), answer_schema={"not": {"const": 1}}).constraint.unenforced == ("not",)
