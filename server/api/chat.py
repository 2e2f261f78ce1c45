"""What OpenAI's and Anthropic's chats have in common.

Clients carry a history from one API to the other, so each dialect takes the content blocks of both.
"""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, Final

from starlette.requests import Request as HttpRequest

from manyslot.server.api.prompts import truncated
from manyslot.server.api.service import service_of
from manyslot.server.chat.conversation import Conversation, Message, Tool, ToolCall
from manyslot.server.chat.prompt import ChatPrompt
from manyslot.server.errors import ApiError
from manyslot.server.generation.choice import Generation
from manyslot.server.generation.options import Options, Prompt
from manyslot.server.http.fields import Fields, describe

_TEXT_KINDS: Final = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_THOUGHT_KINDS: Final = ("thinking", "redacted_thinking", "reasoning")
_NOTE_KINDS: Final = ("container_upload", "tool_addition", "tool_removal")  # what a user's turn holds beside words
_MEDIA: Final = re.compile(r"(input_|output_)?(image|audio|video|file)(_url|_file|_embeds)?")
_OPAQUE_KEYS: Final = ("encrypted_", "signature", "cache_control")
_MAX_LABEL_CHARACTERS: Final = 256
_EFFORTS: Final = ("minimal", "low", "medium", "high", "xhigh", "max")
_BILLING_NAME: Final = "x-anthropic-billing-header:"
# Proxies join blocks with nothing between them, so words may follow the header's `key=value;` fields on its line.
_BILLING_HEADER: Final = re.compile(
    rf"^[ \t]*+{_BILLING_NAME}(?:(?:[ \t]*+[\w.-]++=[^;\n]*+;)++[ \t]*+(?:[\w.-]++=\S*+[ \t]*+)?|.*)[\r\n]*",
    re.IGNORECASE | re.MULTILINE,
)

log = logging.getLogger(__name__)


async def chat_prompt(http: HttpRequest, body: Fields, read: Callable[[Fields], Conversation]) -> ChatPrompt:
    """Always in a thread: even a short conversation runs the template, which is a program of unknown length."""
    service = service_of(http)
    prompt = await service.threads.run(body.size_bytes, lambda: service.chat.prepare(read(body)))
    return replace(prompt, tokens=truncated(prompt.tokens, body, service.context_tokens))


async def submit_chat(
    http: HttpRequest, body: Fields, read: Callable[[Fields], Conversation], options: Options
) -> Generation:
    """The template adds its grammar and its reply's syntax to `options`."""
    prompt = await chat_prompt(http, body, read)
    constraint, budget, syntax = prompt.constraint, prompt.thinking_budget, prompt.syntax
    if constraint is None and (constraint := options.sampling.constraint):
        is_lazy = constraint.trigger_patterns or constraint.trigger_tokens
        if syntax.thinking and syntax.thinking_open and not is_lazy:
            constraint = replace(constraint, starts_after=syntax.thinking.closing)
        elif not is_lazy:
            budget = None  # the grammar has no place for the forced end of thoughts
    sampling = replace(options.sampling, constraint=constraint, thinking_budget=budget)
    shown = options.preserved_tokens | prompt.shown_tokens
    options = replace(options, sampling=sampling, preserved_tokens=shown, reply_syntax=syntax)
    return await service_of(http).submit(http, [Prompt(prompt.tokens, options)])


def parts(holder: Fields, name: str) -> list[Fields]:
    """Content as typed parts. A string, alone or in the list, is a text part."""
    value = holder.raw(name)
    if not isinstance(value, str | list | dict | None):
        raise holder.error(name, f"must be a string or a list of parts, but is {describe(value)}.")
    items = [value] if isinstance(value, str | dict) else value or []
    return list(holder.objects(name, [{"text": item} if isinstance(item, str) else item for item in items]))


def has_billing_header(holder: Fields, name: str) -> bool:
    return any(_BILLING_NAME in part.string("text", "").lower() for part in parts(holder, name))


def system_text(holder: Fields, name: str, separator: str) -> str:
    """Without Claude Code's billing header, which changes between requests and would defeat the cache."""
    texts = (_part_text(part, strict=True) for part in parts(holder, name))
    cleaned = (_BILLING_HEADER.sub("", text) if _BILLING_NAME in text.lower() else text for text in texts)
    return separator.join(filter(None, cleaned))


def read_turn(turn: Fields, role: str) -> Iterator[Message]:
    """Each tool result is a message of its own: before the text of a user's turn, in its place in an assistant's."""
    said: list[Fields] = []
    has_results = False
    for block in parts(turn, "content"):
        if not _kind(block).endswith("tool_result"):
            said.append(block)
            continue
        if role == "assistant" and said:
            yield _message(role, said)
            said = []
        has_results = True
        text = ("Error: " if block.raw("is_error") else "") + result_text(block, "")
        yield Message("tool", text, tool_call_id=block.string("tool_use_id", ""))
    if said or not has_results:
        yield _message(role, said)


def result_text(result: Fields, separator: str, name: str = "content") -> str:
    """Tools give any JSON. `separator` joins plain text parts."""
    content = result.raw(name)
    items = content if isinstance(content, list) else [content]
    if content is not None and not all(isinstance(item, str) or _is_block(item) for item in items):
        return json_text(content)
    blocks = parts(result, name)
    is_plain = all(_kind(block) in _TEXT_KINDS for block in blocks)
    return (separator if is_plain else "\n").join(map(_result_part_text, blocks))


def _result_part_text(block: Fields) -> str:
    """A tool's own data may have a `type` that is also a block's. What does not read as that block is shown as JSON."""
    with suppress(ApiError):
        if (text := _part_text(block, strict=False)) or "text" in block.values or "content" in block.values:
            return text
    return json_text(readable(block.values))


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_block(item: Any) -> bool:
    return isinstance(item, dict) and (isinstance(item.get("type"), str) or item.keys() == {"text"})


def _kind(block: Fields) -> str:
    return block.string("type", "text")


def _message(role: str, blocks: list[Fields]) -> Message:
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[ToolCall] = []
    for block in blocks:
        if (kind := _kind(block)) in _THOUGHT_KINDS:
            written = parts(block, block.first("thinking", "reasoning", "text", "content", "summary"))
            thoughts += (_part_text(part, strict=False) for part in written)
        elif kind.endswith("tool_use"):
            arguments = given if isinstance(given := block.raw("input") or {}, str) else json_text(given)
            calls.append(ToolCall(block.string("id", ""), block.required_string("name"), arguments))
        elif kind != "fallback":  # which only marks where another model took over
            texts.append(_part_text(block, strict=role != "assistant"))
    return Message(role, "\n".join(texts), "".join(thoughts), tuple(calls))


def _part_text(part: Fields, *, strict: bool) -> str:
    """Only the user's own words are `strict`: nobody can take back what a model or a tool has put in a history."""
    kind = _kind(part)
    if kind in _TEXT_KINDS:
        return part.string("text", "")
    if kind in ("refusal", "compaction"):
        return part.string(part.first("refusal", "content", "text"), "")
    if kind == "tool_reference":
        return f"The tool {part.required_string(part.first('tool_name', 'name'))} is available."
    if kind == "search_result":
        return _lines(part.string("title", ""), part.string("source", ""), *_texts(part, strict=strict))
    if kind == "document":
        return _lines(part.string("title", ""), part.string("context", ""), *_document_texts(part, strict=strict))
    if _MEDIA.fullmatch(kind):
        return _media_note(part, f"'{kind}'", strict=strict)
    if strict and kind not in _NOTE_KINDS:
        raise part.error("type", f"'{kind}' is not supported here. Use 'text'.")
    return json_text(readable(part.values))


def _texts(holder: Fields, *, strict: bool) -> list[str]:
    return [_part_text(part, strict=strict) for part in parts(holder, "content")]


def _document_texts(document: Fields, *, strict: bool) -> list[str]:
    source = document.object("source")
    if _kind(source) not in ("text", "content"):
        return [_media_note(document, "a document that is not plain text", strict=strict)]
    return _texts(source, strict=strict) if _kind(source) == "content" else [source.required_string("data")]


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _media_note(part: Fields, what: str, *, strict: bool) -> str:
    if strict:
        raise part.error("type", f"{what} cannot be read: this server takes text only. Remove it from the message.")
    labels = {key: value for key, value in readable(part.values).items() if _is_label(value)}
    return f"[This cannot be shown, since only text can: {json_text(labels)}]"


def _is_label(value: Any) -> bool:
    """A name, a path or a size is one. Encoded media is not."""
    return isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _MAX_LABEL_CHARACTERS)


def readable(value: Any) -> Any:
    """Without ciphertext and encoded files, which would fill the context and tell the model nothing."""
    if isinstance(value, list):
        return list(map(readable, value))
    if not isinstance(value, dict):
        return value
    is_encoded = value.get("type") == "base64" or "mimeType" in value  # Anthropic's form, or MCP's
    opaque = (*_OPAQUE_KEYS, "data", "blob") if is_encoded else _OPAQUE_KEYS
    return {key: readable(item) for key, item in value.items() if item is not None and not key.startswith(opaque)}


def read_tool(definition: Fields, schema_name: str) -> Tool:
    if not (name := definition.required_string("name")):
        raise definition.error("name", "must not be empty.")
    if isinstance(schema := definition.raw(schema_name), str) and schema:
        raise definition.error(schema_name, "must be an object, but is a string. Send the schema itself, not its text.")
    # `true` is a schema, and PHP writes an empty object as [].
    return Tool(name, definition.string("description", ""), schema if isinstance(schema, dict) else {})


def warn_of_left_out_tool(kind: str) -> None:
    warn_once(f"Tools of type {kind[:64]!r} are left out of requests: this server cannot run them.")


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log.warning("%s", message)


def definition_text(tool: Tool) -> str:
    """For a tool that is not listed."""
    return f"You can now call this tool too: {json_text(tool.definition())}"


def template_variables(body: Fields) -> dict[str, Any]:
    """`chat_template_kwargs`, with the fields that only a template can obey."""
    hints = {name: body.raw(name) for name in ("documents", "verbosity", "enable_thinking") if name in body}
    return {**hints, **body.object("chat_template_kwargs").values}


def nearest_effort(wanted: str, rejected: Collection[str]) -> str:
    """Agents name an effort with every request, and some templates refuse the levels that they lack."""
    if wanted not in _EFFORTS:
        return wanted
    taken = (effort for effort in _EFFORTS if effort not in rejected)
    return min(taken, key=lambda effort: abs(_EFFORTS.index(effort) - _EFFORTS.index(wanted)), default="")


def read_thinking(body: Fields) -> tuple[bool | None, int | None]:
    """Whether the model thinks, and its budget of tokens. None leaves either to the server."""
    budget_name = body.first("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")
    budget = body.integer(budget_name, None, -1)
    if isinstance(switch := body.raw("thinking"), bool):
        return switch, budget
    thinking = body.object("thinking")
    thinks = {"enabled": True, "disabled": False}.get(thinking.string("type", ""))
    return thinks, thinking.integer("budget_tokens", budget, 0)
