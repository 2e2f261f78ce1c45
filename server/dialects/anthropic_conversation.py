"""Reads the body of an Anthropic messages request as a conversation."""

import json
import re
from collections.abc import Iterator
from typing import Final

from manyslot.server.chat.body import part_text, parts, read_tool
from manyslot.server.chat.conversation import Conversation, Message, Tool, ToolCall, ToolChoice
from manyslot.server.constraints import read_grammar, read_schema
from manyslot.server.fields import Fields

_BILLING_HEADER: Final = "x-anthropic-billing-header:"
_CHOICES: Final = {
    "auto": ToolChoice.AUTO,
    "none": ToolChoice.NONE,
    "any": ToolChoice.REQUIRED,
    "tool": ToolChoice.REQUIRED,
}


def read_conversation(body: Fields) -> Conversation:
    body.required("messages")
    choice, thinking, extra = body.object("tool_choice"), body.object("thinking"), body.object("extra_params")
    if (kind := choice.string("type", "auto")) not in _CHOICES:
        raise choice.error("type", f"must be one of {', '.join(_CHOICES)}, but is '{kind}'.")
    config = body.object("output_config")
    answer = config.object("format") if "format" in config else body.object("output_format")
    messages = [message for turn in body.objects("messages") for message in _messages(turn)]
    conversation = Conversation(
        messages=(*_system(body), *messages) if messages else (),
        tools=tuple(map(_tool, body.objects("tools"))),
        tool_choice=_CHOICES[kind],
        chosen_tool=choice.required_string("name") if kind == "tool" else None,
        parallel_calls=False if choice.boolean("disable_parallel_tool_use", False) else None,
        answer_schema=answer.object("schema").values or {"type": "object"} if answer.values else None,
        variables=(body if "chat_template_kwargs" in body else extra).object("chat_template_kwargs").values,
        thinking={"enabled": True, "disabled": False}.get(thinking.string("type", "")),
        thinking_tokens=thinking.integer("budget_tokens", None, 0),
    )
    is_constrained = conversation.callable_tools or conversation.answer_schema is not None
    if is_constrained and (read_grammar(extra) or read_schema(extra)):
        raise body.error("extra_params", "a grammar or schema cannot be combined with tools or an output format.")
    return conversation


def _system(body: Fields) -> list[Message]:
    text = "".join(map(part_text, parts(body, "system")))
    if text.startswith(_BILLING_HEADER):  # its checksum changes with every request, and would defeat the cache
        text = re.sub(r"cch=\w{5}", "cch=fffff", text, count=1)
    return [Message("system", text)] if text else []


def _messages(turn: Fields) -> Iterator[Message]:
    """Each tool result is a message of its own, and comes before the text of its turn."""
    role = turn.required_string("role")
    turn.required("content")
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[ToolCall] = []
    has_results = False
    for block in parts(turn, "content"):
        match block.string("type", "text"):
            case "thinking" | "redacted_thinking":
                thoughts.append(block.string("thinking", ""))
            case "tool_use":
                arguments = json.dumps(block.object("input").values, ensure_ascii=False)
                calls.append(ToolCall(block.string("id", ""), block.required_string("name"), arguments))
            case "tool_result":
                has_results = True
                result = "".join(map(part_text, parts(block, "content")))
                yield Message("tool", result, tool_call_id=block.string("tool_use_id", ""))
            case _:
                texts.append(part_text(block))
    if texts or calls or not has_results:
        yield Message(role, "\n".join(texts), "".join(thoughts), tuple(calls))


def _tool(tool: Fields) -> Tool:
    if (kind := tool.string("type", "custom")) != "custom" and "input_schema" not in tool:
        raise tool.error("type", f"'{kind}' is one of Anthropic's own tools. Define yours with an 'input_schema'.")
    return read_tool(tool, "input_schema")
