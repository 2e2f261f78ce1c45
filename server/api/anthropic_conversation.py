"""Reads the body of an Anthropic messages request as a conversation."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any, Final

from manyslot.server.api.chat import (
    definition_text,
    has_billing_header,
    nearest_effort,
    read_thinking,
    read_tool,
    read_turn,
    system_text,
    template_variables,
    warn_of_left_out_tool,
)
from manyslot.server.api.constraints import read_grammar, read_schema
from manyslot.server.chat.conversation import Conversation, Message, Tool, ToolCall, ToolChoice
from manyslot.server.http.fields import Fields

_CHOICES: Final = {
    "auto": ToolChoice.AUTO,
    "none": ToolChoice.NONE,
    "any": ToolChoice.REQUIRED,
    "tool": ToolChoice.REQUIRED,
}
_FIRST_ARGUMENT: Final = re.compile(r'\{"(\w+)": (true|false), ')


def with_extra_params(body: Fields) -> Fields:
    """Other dialects' fields may stand in `extra_params`, as llama-server has them, or at the top level, which wins."""
    own = {name: value for name, value in body.values.items() if value is not None}
    return Fields({**body.object("extra_params").values, **own}, size_bytes=body.size_bytes)


def read_conversation(body: Fields, rejected_efforts: Collection[str] = ()) -> Conversation:
    body.required("messages")
    choice, config, fields = body.object("tool_choice"), body.object("output_config"), with_extra_params(body)
    if (kind := choice.string("type", "auto")) not in _CHOICES:
        raise choice.error("type", f"must be one of {', '.join(_CHOICES)}, but is '{kind}'.")
    answer = config.object("format") if "format" in config else body.object("output_format")
    tools = list(_tools(body))
    if has_billing_header(body, "system") or any(tool.name == "ToolSearch" for tool in tools):
        messages, tools = _read_claude_code(body, tools)
    else:
        messages = [message for turn in body.objects("messages") for message in _messages(turn)]
    effort = nearest_effort(config.string("effort", "") or fields.string("reasoning_effort", ""), rejected_efforts)
    thinking, thinking_tokens = read_thinking(fields)
    conversation = Conversation(
        messages=(*_system(body, "system", ""), *messages) if messages else (),
        tools=tuple(tools),
        tool_choice=_CHOICES[kind],
        chosen_tool=choice.required_string("name") if kind == "tool" else None,
        parallel_calls=False if choice.boolean("disable_parallel_tool_use", False) else None,
        answer_schema=answer.object("schema").values or {"type": "object"} if answer.values else None,
        variables=({"reasoning_effort": effort} if effort not in ("", "none") else {}) | template_variables(fields),
        thinking=False if effort == "none" else thinking,
        thinking_tokens=thinking_tokens,
        budget_message=fields.string("reasoning_budget_message", None),
        reasoning_format=fields.string("reasoning_format", None),
    )
    is_constrained = conversation.callable_tools or conversation.answer_schema is not None
    if is_constrained and (read_grammar(fields) or read_schema(fields)):
        raise body.error("extra_params", "a grammar or schema cannot be combined with tools or an output format.")
    return conversation


def _system(holder: Fields, name: str, separator: str) -> Iterator[Message]:
    if text := system_text(holder, name, separator):
        yield Message("system", text)


def _messages(turn: Fields) -> Iterator[Message]:
    role = turn.required_string("role")
    if role != "assistant" and "content" not in turn.values:
        raise turn.error("content", "is required.")
    return _system(turn, "content", "\n") if role == "system" else read_turn(turn, role)


def _tools(body: Fields) -> Iterator[Tool]:
    for tool in body.objects("tools"):
        kind = tool.string("type", "custom")
        if kind == "custom" or "input_schema" in tool:
            yield read_tool(tool, "input_schema")
        elif not kind.startswith("tool_search_tool"):  # the model is shown every tool, so none is left to search for
            warn_of_left_out_tool(kind)


def _read_claude_code(body: Fields, tools: list[Tool]) -> tuple[list[Message], list[Tool]]:
    """Undoes three of Claude Code's habits, each of which would change what the cache holds."""
    by_name = {tool.name: tool for tool in tools}
    deferred = {tool.string("name", "") for tool in body.objects("tools") if tool.raw("defer_loading")}
    undefined = {name: tool for name, tool in by_name.items() if name in deferred}
    turns = body.objects("messages", _with_definitions(body.array("messages", []), undefined))
    messages = [
        replace(message, tool_calls=tuple(_as_written(call, by_name) for call in message.tool_calls))
        for turn in turns
        for message in _messages(turn)
    ]
    # A long system message about the folder follows the first question. Before it, the next run can reuse it.
    opening = list(takewhile(lambda message: message.role != "assistant", messages))
    messages[: len(opening)] = sorted(opening, key=lambda message: message.role != "system")
    defined = deferred - undefined.keys()
    return messages, [replace(tool, is_listed=tool.name not in defined) for tool in tools]


def _with_definitions(blocks: list[Any], undefined: dict[str, Tool]) -> list[Any]:
    """A deferred tool joins `tools` once it is found. Its first mention defines it, and takes it from `undefined`."""

    def defining(block: Any) -> Any:
        if not isinstance(block, dict):
            return block
        mention = block.get("tool") if block.get("type") == "tool_addition" else block
        if isinstance(mention, dict) and mention.get("type") == "tool_reference":
            name = mention.get("tool_name") or mention.get("name")
            tool = undefined.pop(name, None) if isinstance(name, str) else None
            return {"type": "text", "text": definition_text(tool) + "\n"} if tool else block
        content = block.get("content")
        return block | {"content": _with_definitions(content, undefined)} if isinstance(content, list) else block

    return list(map(defining, blocks))


def _as_written(call: ToolCall, tools: dict[str, Tool]) -> ToolCall:
    """It puts a switch's default before the model's arguments, as `replace_all` in each edit."""
    first, tool = _FIRST_ARGUMENT.match(call.arguments), tools.get(call.name)
    properties = tool.parameters.get("properties") if tool else None
    if not (first and isinstance(properties, dict) and isinstance(schema := properties.get(first[1]), dict)):
        return call
    is_added = schema.get("default") is (first[2] == "true") and first[1] != next(iter(properties))
    return replace(call, arguments="{" + call.arguments[first.end() :]) if is_added else call
