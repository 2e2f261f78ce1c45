"""Every template of a llama.cpp checkout, which LLAMA_CPP_SOURCE names, gives calls that the server reads back."""

import pytest

from manyslot.server.chat.conversation import Message
from manyslot.server.chat.formats.base import CONTENT_ONLY
from tests.server.chat.round_trip import ANSWER, ARGUMENTS, THOUGHT, assert_taken, calls_of, written_reply
from tests.server.chat.toy_chat import chat_for, published_templates

END_TOKENS = """
    </s> <|im_end|> <|eot_id|> <|eom_id|> <|end_of_text|> <|endoftext|> <|call|> <|return|> <|calls|> <turn|> <|eot|>
    <sep> <|tool_response> <seed:eos> <|END_OF_TURN_TOKEN|> <|ifm|im_end|> <|end_of_msg|> <end_of_sentence> [e~[
    <SPECIAL_12> <｜end▁of▁sentence｜> <|role_end|> </assistant> <｜hy_eos:opensource｜> <|content_model_end_sampling|>
""".split()  # noqa: SIM905, RUF001
COMMAND_R_INSTRUCTIONS = r"(?s)<\|START_OF_TURN_TOKEN\|><\|SYSTEM_TOKEN\|>.*?<\|END_OF_TURN_TOKEN\|>"
# These templates write text beside a call as thoughts or after the results, or else escape nothing in a string.
TEXT_OUT_OF_PLACE = ("openai-gpt-oss-120b", "llm-jp-llm-jp-4.1-8b-thinking", "google-gemma-4-31B-it")
UNESCAPED_QUOTES = ("LFM2.5-8B-A1B", "LFM2.5-VL")


@pytest.mark.slow
@pytest.mark.parametrize("path", published_templates(), ids=lambda path: path.stem)
def test_what_the_template_writes_is_read_back(path):
    chat = chat_for(path.read_text(), False, "{}")
    if not chat.template.caps["supports_tool_calls"]:
        pytest.skip("It has no tool calls.")
    assert chat.template.format is not CONTENT_ONLY
    calls = calls_of(ARGUMENTS | ({"text": "One line,\nand another."} if path.stem in UNESCAPED_QUOTES else {}))
    counts = []
    for thinking in (True, False):
        beside = ANSWER * (path.stem not in TEXT_OUT_OF_PLACE)
        for content, made in ((ANSWER, ()), ("", calls[:1]), ("", calls), (beside, calls[:1])):
            if len(made) < 2 or chat.template.caps["supports_parallel_tool_calls"]:
                reply = Message("assistant", content, THOUGHT * thinking, made)
                prompt, text = written_reply(chat, reply, thinking, END_TOKENS, COMMAND_R_INSTRUCTIONS)
                counts += [assert_taken(prompt, text, reply)] if text else []
    assert any(counts)
