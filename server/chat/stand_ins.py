"""Rewrites what a template has no place for, so that nothing is dropped: a system message, tools and their calls."""

import json
from collections.abc import Sequence
from dataclasses import replace

from manyslot.server.chat.conventions import HERMES_CLOSING, HERMES_OPENING
from manyslot.server.chat.conversation import Message, Tool
from manyslot.server.chat.template import parsed_arguments, tool_definition


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Teaches the Hermes convention in the system message, and writes earlier calls and results that way."""
    plain: list[Message] = []
    for run in _runs(messages, opener="tool"):  # many templates insist that roles alternate
        if (message := run[0]).role == "tool":
            plain.append(Message("user", "\n".join(map(_result_text, run))))
        else:
            calls = [
                _call_text({"name": call.name, "arguments": parsed_arguments(call)}) for call in message.tool_calls
            ]
            plain.append(replace(message, content="\n".join(filter(None, [message.content, *calls])), tool_calls=()))
    if not tools:
        return plain
    listing = "\n".join(json.dumps(tool_definition(tool), ensure_ascii=False) for tool in tools)
    example = _call_text({"name": "NAME", "arguments": {"PARAMETER": "VALUE"}})
    lesson = f"These functions are at your disposal:\n<tools>\n{listing}\n</tools>\n\nTo use one, write:\n{example}"
    if plain and plain[0].role == "system":
        lesson = f"{plain.pop(0).content}\n\n{lesson}"
    return [Message("system", lesson), *plain]


def with_system_as_user(messages: Sequence[Message]) -> list[Message]:
    """System text opens the user message that follows it."""
    return [
        replace(run[-1], role="user", content="\n".join(message.content for message in run))
        if run[0].role == "system"
        else run[0]
        for run in _runs(messages, opener="system")
    ]


def result_as_user(result: Message) -> Message:
    return Message("user", f"<tool_response>\n{result.content}\n</tool_response>")


def _runs(messages: Sequence[Message], opener: str) -> list[list[Message]]:
    """Neighbours with the role `opener` share a run, with the user message that follows them. Others are alone."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and runs[-1][-1].role == opener and message.role in (opener, "user"):
            runs[-1].append(message)
        else:
            runs.append([message])
    return runs


def _result_text(message: Message) -> str:
    return result_as_user(message).content if message.role == "tool" else message.content


def _call_text(call: dict[str, object]) -> str:
    return f"{HERMES_OPENING}\n{json.dumps(call, ensure_ascii=False)}\n{HERMES_CLOSING}"
