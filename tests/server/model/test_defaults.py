"""Where a request's defaults come from: the flag, else the model file, else llama.cpp's."""

import json
import shlex

import pytest

from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.server.api.options import default_options
from manyslot.server.chat.conversation import Conversation, Message
from manyslot.server.flags.parser import parse
from manyslot.server.model.loading import load_model
from tests.server.chat.toy_chat import QUESTION, WEATHER, read_whole, template_text


def loaded(model, line):
    return load_model(GgufFile(model), parse(shlex.split(line), {}).config)


def defaults(model, line="", **sampling):
    file = GgufFile(model)
    file.metadata = {**file.metadata, **{f"general.sampling.{key}": value for key, value in sampling.items()}}
    config = parse(shlex.split(line), {}).config
    return default_options(config, load_model(file, config))


def test_a_flag_beats_the_model_file_which_beats_the_table(tiny_model):
    keys = {"temp": 0.5, "top_k": 3, "penalty_repeat": 1.25, "penalty_last_n": 9, "sequence": "top_k;temperature"}
    got = defaults(tiny_model, "--top-k 7", **keys).sampling
    assert (got.temperature, got.repeat_penalty, got.repeat_last_n, got.chain) == (0.5, 1.25, 9, "kt")
    assert (got.top_k, got.top_p) == (7, 0.95)


def test_an_unusable_default_in_the_file_is_named(tiny_model):
    with pytest.raises(StartupError, match=r"model file.*temperature"):
        defaults(tiny_model, temp="warm")


@pytest.mark.parametrize(("line", "text"), [("--reasoning-effort high", "high"), ("--reasoning-effort default", "own")])
def test_the_reasoning_effort_reaches_the_template(tiny_model, line, text):
    chat = loaded(
        tiny_model, line + """ --chat-template '{{ reasoning_effort or "own" }} {{ messages[0].content }}'"""
    ).chat
    assert chat.prepare(Conversation((Message("user", "hi"),))).text == f"{text} hi"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("as_json", [False, True])
def test_a_template_file_is_read_as_windows_writes_it(tiny_model, tmp_path, encoding, as_json):
    source = "ü\n{{ messages[0].content }}"
    text = json.dumps({"chat_template": source}, indent=2) if as_json else source
    (tmp_path / "template").write_text(text, encoding, newline="\r\n")
    chat = loaded(tiny_model, f"--chat-template-file {tmp_path / 'template'}").chat
    assert chat.prepare(Conversation((QUESTION,))).text == "ü\nRain?"


def test_guesses_about_the_template_are_warnings(tiny_model, caplog):
    file = GgufFile(tiny_model)
    file.metadata = {key: value for key, value in file.metadata.items() if key != "tokenizer.chat_template"}
    guesses = load_model(file, parse([], {}).config).chat.guesses
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == guesses
    assert "ChatML" in guesses[0] and "Hermes" in guesses[1]


def test_without_chat_parsing_a_reply_is_all_content_and_calls_keep_their_grammar(tiny_model):
    line, asked = f"--chat-template {shlex.quote(template_text('hermes'))}", Conversation((QUESTION,), (WEATHER,))
    usual, plain = (loaded(tiny_model, line + flag).chat.prepare(asked) for flag in ("", " --skip-chat-parsing"))
    reply = '<think>Hm</think><tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    assert read_whole(usual.syntax, reply).tool_calls
    assert read_whole(plain.syntax, reply) == Message("assistant", reply)
    assert plain.constraint == usual.constraint
