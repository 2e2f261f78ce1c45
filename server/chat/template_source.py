"""Finds the text of the chat templates: in a flag, in a checkpoint's JSON file, or in the model's metadata."""

import json
import re
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from manyslot.native.errors import StartupError
from manyslot.server.chat.built_in import built_in_names

# The library knows it too, but clients read Jinja from /props for it, as they do from llama-server.
CHATML: Final = r"""{% for turn in messages %}
{{ '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>' }}
{% endfor %}
{{ '<|im_start|>assistant\n' if add_generation_prompt }}
"""
_KEY: Final = "tokenizer.chat_template"
_JSON_OBJECT: Final = re.compile(r'\s*\{\s*"')


class Sources(NamedTuple):
    """Each is Jinja text or a built-in name."""

    default: str | None  # None: there is no template at all
    tool_use: str | None  # for requests with tools


def template_sources(chosen: str | None, metadata: Mapping[str, Any]) -> Sources:
    """`chosen` is what the user gave. Without it, the model's own templates serve."""
    if chosen:
        named = _named_templates(chosen.removeprefix("\ufeff"))
    else:
        named = {"default": metadata.get(_KEY), "tool_use": metadata.get(f"{_KEY}.tool_use")}
    default, tool_use = (_checked(str(text)) if (text := named.get(name)) else None for name in ("default", "tool_use"))
    return Sources(default or tool_use, tool_use)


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
