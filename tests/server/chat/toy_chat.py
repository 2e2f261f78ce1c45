"""A chat over a vocabulary of single bytes and a few control tokens, so that a test can read tokens by eye."""

import json
import os
import re
from functools import cache
from pathlib import Path

from manyslot.server.chat.conversation import Conversation, Message, Tool
from manyslot.server.chat.parser import whole_message
from manyslot.server.chat.prompt import Chat
from manyslot.server.flags.config import Config

CONTROLS = "<s> </s> <|im_start|> <|im_end|> <|user|> <|assistant|> <|end|> <|python_tag|>"
CONTROLS += " [TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK] <|start|> <|channel|> <|message|> <|sep|> <|done|>"
WEATHER = Tool("weather", "", {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]})
CLOCK = Tool("clock", "", {})
QUESTION = Message("user", "Rain?")


class ByteVocabulary:
    bos, eos = 256, 257
    end_tokens = frozenset({eos})

    def __init__(self, adds_bos=False):
        self.adds_bos = adds_bos
        self.special_spellings = {spelling: 256 + index for index, spelling in enumerate(CONTROLS.split())}
        self.pieces = [bytes([byte]) for byte in range(256)] + [spelling.encode() for spelling in CONTROLS.split()]
        self._control = re.compile(f"({'|'.join(map(re.escape, self.special_spellings))})")

    def encode(self, text, *, add_special=False, parse_special=True):
        if not parse_special:
            return list(text.encode())
        parts = self._control.split(text)
        controls = self.special_spellings
        return [token for part in parts for token in ([controls[part]] if part in controls else part.encode())]

    def piece(self, token, *, special):
        return self.pieces[token]


def template_text(name):
    path = Path(__file__).parent / "templates" / f"{name}.jinja"
    return path.read_text() if name.isidentifier() and path.exists() else name


def published_templates():
    """Those of a llama.cpp checkout, but for the ones of speech models, which take no chat."""
    folder = Path(os.environ.get("LLAMA_CPP_SOURCE", "/nowhere")) / "models" / "templates"
    return [path for path in sorted(folder.glob("*.jinja")) if not path.stem.endswith("-tts")]


@cache
def chat_for(template, adds_bos, settings_json):
    return Chat(
        ByteVocabulary(adds_bos), {}, Config(chat_template=template_text(template), **json.loads(settings_json))
    )


def prepare(template, *messages, adds_bos=False, settings=None, **conversation):
    chat = chat_for(template, adds_bos, json.dumps(settings or {}))
    return chat.prepare(Conversation(messages or (QUESTION,), **conversation))


def controls_in(prompt):
    return [CONTROLS.split()[token - 256] for token in prompt.tokens if token >= 256]


def read_whole(syntax, text):
    return whole_message(syntax.parser().read(text, last=True))
