"""Templates as people give them, and what the server says when it has to guess."""

import json
from datetime import date

import pytest

from manyslot.native.errors import StartupError
from manyslot.server.chat.conversation import Conversation, Message
from manyslot.server.chat.prompt import Chat
from manyslot.server.chat.template_source import CHATML, built_in_names
from manyslot.server.flags.config import Config
from manyslot.slots.errors import RequestError
from tests.server.chat.toy_chat import QUESTION, WEATHER, ByteVocabulary, prepare, template_text

KEY = "tokenizer.chat_template"
PLAIN = "{% for turn in messages %}\nü {{ turn.content }}\n{% endfor %}"


def chat_of(template=None, metadata=None):
    return Chat(ByteVocabulary(), metadata or {}, Config(chat_template=template))


def test_chatml_serves_a_model_without_a_template():
    assert chat_of().template.source == chat_of("chatml", {KEY: PLAIN}).template.source == CHATML
    assert prepare("chatml").text == "<|im_start|>user\nRain?<|im_end|>\n<|im_start|>assistant\n"


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(StartupError, match=r"'chatlm'.*chatml.*command-r"):
        chat_of("chatlm")


@pytest.mark.parametrize("name", built_in_names())
def test_built_in_templates_keep_every_message_in_order(name):
    words = ["first", "sec\0nd", "thïrd", "fourth"]
    text = prepare(name, *map(Message, ["developer", "user", "assistant", "user"], words)).text
    assert sorted(words, key=text.index) == words


def test_a_built_in_name_gives_its_familys_format():
    turn = "<|START_OF_TURN_TOKEN|>"
    assert prepare("command-r").text == f"{turn}<|USER_TOKEN|>Rain?<|END_OF_TURN_TOKEN|>{turn}<|CHATBOT_TOKEN|>"


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        json.dumps({"chat_template": PLAIN}),
        "\ufeff" + json.dumps({"bos_token": "<s>", "chat_template": PLAIN}, indent=2),
        json.dumps({"chat_template": [{"name": "rag", "template": "x"}, {"name": "default", "template": PLAIN}]}),
    ],
)
def test_a_file_gives_the_same_prompt_in_every_form(text):
    assert chat_of(text).prepare(Conversation((QUESTION,))).text == "ü Rain?\n"


def test_a_checkpoints_template_for_tools_serves_requests_with_tools():
    named = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": template_text("hermes")}]
    chat = chat_of(json.dumps({"chat_template": named}))
    assert "Functions: " in chat.prepare(Conversation((QUESTION,), (WEATHER,))).text
    assert chat.guesses == []


def test_a_template_may_write_json():
    assert prepare('{"text": {{ messages[0].content | tojson }}}').text == '{"text": "Rain?"}'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("USER: {{ prompt }}", "leaves the messages out"),
        ("{% for turn in messages %}{{ turn.role }}: {{ turn.text }}{% endfor %}", "leaves the messages out"),
        ("USER: {prompt}", "neither Jinja text nor"),
        ("{{ .System }} {{ .Prompt }}", "not valid Jinja"),
        ('{"bos_token": "<s>"}', "no default 'chat_template'"),
        (json.dumps({"chat_template": PLAIN})[:-5], "JSON file, but is broken"),
    ],
)
def test_a_file_that_would_lose_the_message_stops_start_up(text, cause):
    with pytest.raises(StartupError, match=cause):
        chat_of(text)


def test_such_a_template_in_the_model_fails_only_chats():
    chat = chat_of(metadata={KEY: "USER: {{ prompt }}"})
    assert "leaves the messages out" in chat.guesses[-1]
    with pytest.raises(RequestError, match="leaves the messages out"):
        chat.prepare(Conversation((QUESTION,)))


@pytest.mark.parametrize(
    ("metadata", "guessed"),
    [({}, ["ChatML", "Hermes"]), ({KEY: PLAIN}, ["Hermes"]), ({KEY: template_text("llama")}, [])],
)
def test_each_guess_is_told(metadata, guessed):
    guesses = chat_of(metadata=metadata).guesses
    assert all(word in guess for word, guess in zip(guessed, guesses, strict=True))


def test_thoughts_that_cannot_be_read_are_told():
    vocabulary = ByteVocabulary()
    vocabulary.encode = lambda text, **_: list(text.encode())  # it has no token for a tag
    chat = Chat(vocabulary, {KEY: "Reasoning: {{ reasoning_effort }}" + template_text("llama")}, Config())
    (guess,) = chat.guesses
    assert chat.thinking_tags is None and "thoughts" in guess


def test_llama_servers_variables_are_defined():
    source = (
        "{{ 'On ' + datetime + ', ' + date_string }} {{ preserve_thinking }} {{ clear_thinking }} "
        "{{ reasoning_strength }} {{ messages[0].content }}"
    )
    before = date.today()
    text = prepare(source, variables={"reasoning_effort": "low"}).text
    assert text in {f"On {day:%b %d %Y, %d %b %Y} True False low Rain?" for day in (before, date.today())}
    assert prepare(source, variables={"preserve_reasoning": False}).text.endswith("False True  Rain?")
