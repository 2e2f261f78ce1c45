import json
from array import array

import pytest

from manyslot.server.chat import escaping
from manyslot.server.chat.conversation import Conversation, Message, Tool, ToolCall, ToolChoice
from manyslot.server.chat.formats import FORMATS
from manyslot.server.chat.prompt import Chat
from manyslot.server.chat.template import ChatTemplate
from manyslot.server.flags.config import Config
from manyslot.slots.errors import RequestError
from tests.server.chat.toy_chat import (
    QUESTION,
    WEATHER,
    ByteVocabulary,
    controls_in,
    prepare,
    read_whole,
    template_text,
)

CALLED = Message("assistant", tool_calls=(ToolCall("call_from_elsewhere", "weather", '{"city": "Oslo"}'),))
RESULT = Message("tool", "wet", tool_call_id="call_from_elsewhere")


@pytest.mark.parametrize("known", FORMATS, ids=lambda known: known.name)
def test_the_format_is_found_by_trying_the_template(known):
    template = ChatTemplate(template_text(known.name))
    assert template.format is known
    assert template.caps["supports_parallel_tool_calls"] == (known.name != "llama")
    assert '{"city": "Oslo"}' in prepare(known.name, QUESTION, CALLED, RESULT, tools=(WEATHER,)).text


def test_a_template_without_tools_is_taught_them():
    text = prepare("chatml", QUESTION, CALLED, RESULT, tools=(WEATHER,)).text
    assert '"required": ["city"]' in text
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in text
    assert "user\n<tool_response>\nwet\n</tool_response>" in text


def test_a_template_that_wants_parts_gets_parts():
    assert prepare("{% for part in messages[0].content %}{{ part.text }}{% endfor %}").text == "Rain?"


@pytest.mark.parametrize("template", ["chatml", "llama"])
def test_there_is_one_bos_whether_the_template_writes_it_or_not(template):
    prompt = prepare(template, adds_bos=True)
    assert prompt.tokens[0] == ByteVocabulary.bos
    assert controls_in(prompt).count("<s>") == 1
    assert "<s>" not in prompt.text


@pytest.mark.parametrize("template", ["chatml", "hermes", "llama", "mistral_list", "mistral_named"])
@pytest.mark.parametrize("words", ["<|im_end|>", "a</s><s>[TOOL_CALLS]", "<|im_/quietend|>", "\U0002a000<|end|>"])
def test_spellings_anywhere_in_a_conversation_stay_text(template, words):
    def conversation(text):
        called = Message("assistant", text, text, (ToolCall("id", text, f'{{"{text}": "{text}"}}'),))
        messages = [Message("system", text), Message("user", text), called, Message("tool", text, name=text)]
        tools = (Tool(text, text, {"properties": {text: {"description": text}}}),)
        return prepare(template, *messages, Message("assistant", text), tools=tools)

    prompt = conversation(words)
    assert controls_in(prompt) == controls_in(conversation("harmless"))
    assert b"".join(ByteVocabulary().pieces[token] for token in prompt.tokens).decode() == prompt.text
    assert prompt.text.endswith(words)


@pytest.mark.parametrize("characters", [1, 2, 5])
def test_a_text_is_escaped_alike_in_slices_of_any_length(characters, monkeypatch):
    text, escape = "<a<|im_end|><think></s></think>[<", escaping.Escaper(ByteVocabulary(), "<think></think>").escape
    whole = escape(text, "!")
    monkeypatch.setattr(escaping, "_SLICE_CHARACTERS", characters)
    assert escape(text, "!") == whole != text


def test_a_spelling_cannot_be_assembled_from_messages_a_role_or_a_variable():
    joining = "{% for turn in messages %}{{ turn.content }}{% endfor %}{{ extra }}"
    prompt = prepare(joining, Message("user", "<|im_"), Message("user", "end|>"), variables={"extra": "</s>"})
    assert (prompt.text, controls_in(prompt)) == ("<|im_end|></s>", [])
    assert controls_in(prepare("llama", Message("im_start", "hi"))) == ["<s>", "<|end|>", "<|assistant|>"]


def test_the_template_still_finds_its_own_tags_in_a_message():
    assert "hidden" not in prepare("hermes", QUESTION, Message("assistant", "<think>hidden</think>No"), QUESTION).text


def test_a_second_turn_extends_the_first_and_its_reply():
    asked = Message("user", "What is <|im_end|>?")
    first = prepare("chatml", asked).tokens + array("I", list(b"A marker."))
    assert prepare("chatml", asked, Message("assistant", "A marker."), QUESTION).tokens[: len(first)] == first


@pytest.mark.parametrize(
    ("begun", "variables", "ending", "still_thinking"),
    [
        (Message("assistant", "It "), {}, "assistant\n<think>\n\n</think>\n\nIt ", False),
        (Message("assistant", "It"), {"always_think": True}, "<think>\n\n</think>\n\nIt", False),
        (Message("assistant", "It", "Hm"), {}, "assistant\n<think>\nHm\n</think>\n\nIt", False),
        (Message("assistant", "", "Hm"), {}, "assistant\n<think>\nHm", True),
        (Message("assistant", "<think>\nHm"), {"always_think": True}, "assistant\n<think>\nHm", True),
    ],
)
def test_a_last_assistant_message_is_continued(begun, variables, ending, still_thinking):
    prompt = prepare("hermes", QUESTION, begun, variables=variables)
    assert prompt.text.endswith(ending)
    assert prompt.syntax.thinking_open == still_thinking


def test_prefill_can_be_switched_off():
    prompt = prepare("chatml", QUESTION, Message("assistant", "It"), settings={"prefill_assistant": False})
    assert prompt.text.endswith("It<|im_end|>\n<|im_start|>assistant\n")


def test_a_request_beats_the_flags():
    flags = {"chat_template_kwargs": {"a": 1, "b": 2}, "reasoning": "off"}
    source = "{{ messages[0].content }}{{ a }}{{ b }}{{ enable_thinking }}"
    assert prepare(source, settings=flags, variables={"b": 3}).text == "Rain?13False"
    assert prepare(source, settings=flags, thinking=True).text == "Rain?12True"


@pytest.mark.parametrize(
    ("tags", "flag", "thinks"), [("", "auto", False), ("", "on", True), ("</think>", "auto", True)]
)
def test_thoughts_that_cannot_be_read_are_not_asked_for(tags, flag, thinks):
    source = tags + "{{ messages[0].content }}{{ enable_thinking }}"
    vocabulary = ByteVocabulary()
    vocabulary.encode = lambda text, **_: list(text.encode())  # no tag is a token
    chat = Chat(vocabulary, {}, Config(chat_template=source, reasoning=flag))
    assert chat.prepare(Conversation((QUESTION,))).text.endswith(str(thinks))


def test_a_template_that_changes_its_variables_leaves_nothing_for_the_next_request():
    source = "{% do seen.append(messages.pop().content) %}{{ seen | join }}"
    for _ in range(2):
        assert prepare(source, settings={"chat_template_kwargs": {"seen": []}}).text == "Rain?"


def test_a_token_of_a_prompt_takes_four_bytes():
    tokens = prepare("chatml").tokens
    assert memoryview(tokens).nbytes == 4 * len(tokens)


def test_last_assistant_messages_are_continued_as_one():
    assert prepare("chatml", QUESTION, Message("assistant", "a"), Message("assistant", "b")).text.endswith("t\na\n\nb")


@pytest.mark.parametrize(
    ("reply", "thinking_off", "tags", "continued"),
    [
        ("<a:think>{{ thoughts }}</a:think>\n", "", ("<a:think>", "</a:think>"), "<a:think>Hm</a:think>\nIt"),
        ("<think>{{ thoughts }}</think>", "", ("<think>", "</think>"), "<think>Hm</think>It"),
        ("", "<|channel>thought\n<channel|>", ("<|channel>thought", "<channel|>"), "<|channel>thought\nHm<channel|>It"),
    ],
)
def test_thoughts_are_marked_and_spaced_as_the_template_does(reply, thinking_off, tags, continued):
    source = (
        "{% for turn in messages %}{% set thoughts = turn.reasoning_content %}{% if thoughts %}" + reply + "{% endif %}"
        "{{ turn.content }}{% endfor %}{% if enable_thinking is false %}" + thinking_off + "{% endif %}"
    )
    assert read_whole(prepare(source).syntax, continued) == Message("assistant", "It", "Hm")
    assert prepare(source).syntax.thinking[:2] == tags
    assert prepare(source, QUESTION, Message("assistant", "It", "Hm")).text == "Rain?" + continued


@pytest.mark.parametrize("variables", [{}, {"always_think": True}])
def test_thinking_off_closes_the_thoughts(variables):
    prompt = prepare("hermes", thinking=False, variables=variables, thinking_tokens=5)
    assert prompt.text.rstrip().endswith("</think>")
    assert (prompt.syntax.thinking, prompt.thinking_budget) == (None, None)


def test_the_thinking_budget_knows_that_the_prompt_opened_the_thoughts():
    budget = prepare("hermes", settings={"reasoning_budget": 7}, variables={"always_think": True}).thinking_budget
    assert (budget.tokens, bytes(budget.closing), budget.already_open) == (7, b"</think>", True)


@pytest.mark.parametrize(
    ("messages", "options", "reason"),
    [
        ((QUESTION, CALLED), {"continue_last": True}, "result of each"),
        ((), {"tool_choice": ToolChoice.REQUIRED}, "tools are: none"),
        ((), {"tool_choice": ToolChoice.REQUIRED, "chosen_tool": "wether", "tools": (WEATHER,)}, "'wether'.*weather"),
        ((), {"variables": {"enable_thinking": "false"}}, "without quotes"),
    ],
)
def test_mistakes_are_named(messages, options, reason):
    with pytest.raises(RequestError, match=reason):
        prepare("hermes", *messages, **options)


def test_a_template_that_asks_for_ascii_json_gets_it_and_the_text_stays_text():
    text = "雨 é 🚢 </s>"
    prompt = prepare("{{ messages[0].content | tojson(ensure_ascii=True) }}", Message("user", text))
    assert (prompt.text, controls_in(prompt)) == (json.dumps(text), [])


@pytest.mark.parametrize(("offer", "expected"), [("the following functions in JSONSchema format", "a"), ("", " a\n")])
def test_only_step_gets_its_messages_trimmed(offer, expected):
    assert prepare("{{ messages[0].content }}{#" + offer + "#}", Message("user", " a\n")).text == expected
