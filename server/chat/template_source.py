"""Finds the chat templates: in a flag, a checkpoint's JSON file, the model's metadata, or llama.cpp's library."""

import ctypes
import json
import re
from collections.abc import Mapping
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_void_p
from functools import cache
from typing import Any, Final

from manyslot.native.errors import StartupError
from manyslot.native.tokeniser.llama_library import c_function
from manyslot.server.chat.sandbox import Refusal, RenderLimits

# llama.cpp's library knows it too, but clients read Jinja from /props for it, as they do from llama-server.
CHATML: Final = r"""{% for turn in messages %}
{{ '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>' }}
{% endfor %}
{{ '<|im_start|>assistant\n' if add_generation_prompt }}
"""
_KEY: Final = "tokenizer.chat_template"
_JSON_OBJECT: Final = re.compile(r'\s*\{\s*"')


def template_sources(chosen: str | None, metadata: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """Returns the default template and the one for requests with tools, each as Jinja text or a built-in name.

    `chosen` is what the user gave. Without it, the model's own templates serve.
    """
    if chosen:
        named = _named_templates(chosen.removeprefix("\ufeff"))
    else:
        named = {"default": metadata.get(_KEY), "tool_use": metadata.get(f"{_KEY}.tool_use")}
    default, tool_use = (_checked(str(text)) if (text := named.get(name)) else None for name in ("default", "tool_use"))
    return default or tool_use, tool_use


def is_jinja(source: str) -> bool:
    return "{{" in source or "{%" in source


def _named_templates(text: str) -> Mapping[str, Any]:
    """Reads chat_template.json and tokenizer_config.json, which hold one template or a list of named ones."""
    if not _JSON_OBJECT.match(text):
        return {"default": text}
    try:
        held = json.loads(text).get("chat_template")
    except (ValueError, RecursionError) as error:
        if is_jinja(text) and '"chat_template"' not in text:
            return {"default": text}  # a template that writes JSON
        raise StartupError(f"The chat template looks like a JSON file, but is broken: {error}.") from None
    if isinstance(held, list):
        held = {str(entry.get("name")): entry.get("template") for entry in held if isinstance(entry, dict)}
    named = held if isinstance(held, dict) else {"default": held}
    if not named.get("default"):
        raise StartupError(
            "The chat template is a JSON file, such as tokenizer_config.json, with no default 'chat_template' in it. "
            "Give --chat-template-file the checkpoint's chat_template.jinja."
        )
    return named


def _checked(source: str) -> str:
    source = source.removeprefix("\ufeff").replace("\r\n", "\n")
    if is_jinja(source):
        return source
    if (name := source.strip()) == "chatml":
        return CHATML
    if name not in built_in_names():
        raise StartupError(
            f"The chat template {source[:60]!r} is neither Jinja text nor a built-in name. "
            f"Give a file with --chat-template-file, or one of: {', '.join(built_in_names())}."
        )
    return name


class _ChatMessage(ctypes.Structure):
    _fields_ = (("role", c_char_p), ("content", c_char_p))


@cache
def built_in_names() -> tuple[str, ...]:
    list_names = c_function("llama_chat_builtin_templates", c_int32, c_void_p, c_size_t)
    names = (c_char_p * list_names(None, 0))()
    list_names(names, len(names))
    return tuple(sorted(name.decode() for name in names))


class BuiltInTemplate:
    """llama.cpp knows this one by name and applies it without Jinja. It reads only the messages' roles and contents."""

    def __init__(self, name: str) -> None:
        self._name = name.encode()
        arguments = c_char_p, c_void_p, c_size_t, c_bool, c_char_p, c_int32
        self._apply = c_function("llama_chat_apply_template", c_int32, *arguments)

    def render(self, variables: Mapping[str, Any], limits: RenderLimits) -> str:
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
