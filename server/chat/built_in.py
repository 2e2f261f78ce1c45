"""The chat templates that llama.cpp's library knows by name, and applies without Jinja."""

import ctypes
from collections.abc import Mapping
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_void_p
from functools import cache
from typing import Any

from manyslot.native.tokeniser.llama_library import opened_library
from manyslot.server.chat.budget import Budget
from manyslot.server.chat.sandbox import Refusal


class _ChatMessage(ctypes.Structure):
    _fields_ = (("role", c_char_p), ("content", c_char_p))


@cache
def built_in_names() -> tuple[str, ...]:
    list_names = opened_library()["llama_chat_builtin_templates"]
    list_names.restype, list_names.argtypes = c_int32, (c_void_p, c_size_t)
    names = (c_char_p * list_names(None, 0))()
    list_names(names, len(names))
    return tuple(sorted(name.decode() for name in names))


class BuiltInTemplate:
    """Takes the variables that a Jinja template would, and reads the roles and contents of their messages."""

    def __init__(self, name: str) -> None:
        self._name = name.encode()
        self._apply = opened_library()["llama_chat_apply_template"]
        self._apply.restype = c_int32
        self._apply.argtypes = (c_char_p, c_void_p, c_size_t, c_bool, c_char_p, c_int32)

    def render(self, variables: Mapping[str, Any], budget: Budget) -> str:
        if not all(isinstance(message["content"], str) for message in variables["messages"]):
            raise Refusal("A built-in chat template takes plain text only.")
        turns = [_ChatMessage(_c_text(turn["role"]), _c_text(turn["content"])) for turn in variables["messages"]]
        chat = (self._name, (_ChatMessage * len(turns))(*turns), len(turns), variables["add_generation_prompt"])
        prompt = ctypes.create_string_buffer(self._apply(*chat, None, 0))
        self._apply(*chat, prompt, len(prompt))
        return prompt.raw.replace(b"\xff", b"\0").decode(errors="surrogatepass")


def _c_text(text: str) -> bytes:
    """A NUL would end the text, so it travels as a byte that UTF-8 never uses."""
    return text.encode(errors="surrogatepass").replace(b"\0", b"\xff")
