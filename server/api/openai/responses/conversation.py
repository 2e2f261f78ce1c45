"""Reads the body of a Responses request as a conversation."""

from base64 import b64decode, b64encode
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Final

from manyslot.server.api.chat import definition_text, json_text, nearest_effort, parts, readable, result_text
from manyslot.server.api.constraints import read_schema
from manyslot.server.api.openai.conversation import read_message, read_settings, refuse_second_constraint
from manyslot.server.api.openai.responses.tools import Toolbox, client_tools, function_name, opening_length, with_tools
from manyslot.server.chat.conversation import Conversation, Message, ToolCall
from manyslot.server.chat.rewrites import joined
from manyslot.server.http.fields import Fields, describe

_SEND_IT_ALL: Final = "Set 'store' to false, and send the whole conversation in 'input', earlier 'output' included."
_CURES: Final = {
    "previous_response_id": _SEND_IT_ALL,
    "conversation": _SEND_IT_ALL,
    "prompt": "Send the prompt's text in 'instructions' and 'input'.",
    "background": "Leave it out, and use 'stream' to follow a long response.",
}
_ENVELOPE: Final = ("type", "id", "call_id", "status")
_OUR_THOUGHTS: Final = "manyslot:"


def packed_thoughts(text: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. The same item shows the text, so no key."""
    return _OUR_THOUGHTS + b64encode(text.encode()).decode()


def read_conversation(body: Fields, toolbox: Toolbox, rejected_efforts: Collection[str] = ()) -> Conversation:
    for name, cure in _CURES.items():
        if body.raw(name):
            raise body.error(name, f"is not supported: this server stores nothing between requests. {cure}")
    items, text, settings = read_items(body), body.object("text"), read_settings(body)
    variables = {"verbosity": text.raw("verbosity")} if "verbosity" in text else {}
    variables |= settings.variables
    if isinstance(effort := variables.get("reasoning_effort"), str):
        variables["reasoning_effort"] = nearest_effort(effort, rejected_efforts)
    instructions = Fields({"role": "system", "content": body.string("instructions", "")})
    messages = [*(read_message(instructions) if instructions.raw("content") else ()), *_messages(items)]
    if not messages:
        raise body.error("input", "is empty. Send a string, or a list with at least one message.")
    # At OpenAI a last assistant message is history, and agents hand a chat over that way.
    is_unfinished = items and (_kind(items[-1]) == "reasoning" or items[-1].raw("status") == "incomplete")
    conversation = replace(
        settings,
        messages=tuple(messages),
        answer_schema=read_schema(body, text.object("format")),
        continue_last=settings.continue_last or (None if is_unfinished else False),
        variables=variables,
    )
    return refuse_second_constraint(with_tools(conversation, body, toolbox), body)


def read_items(body: Fields) -> list[Fields]:
    value = body.required("input")
    if not isinstance(value, str | list | dict):
        raise body.error("input", f"must be a string or a list of items, but is {describe(value)}.")
    items = value if isinstance(value, list) else [value]
    return list(body.objects("input", [{"role": "user", "content": i} if isinstance(i, str) else i for i in items]))


def _messages(items: list[Fields]) -> Iterator[Message]:
    """The items of one reply become one message again, so that the template writes what the model wrote."""
    opening = opening_length(items)
    unlisted = (item for index, item in enumerate(items) if index >= opening or _kind(item) != "additional_tools")
    pieces = (message for item in unlisted for message in _item_messages(item))
    for is_reply, run in groupby(pieces, lambda message: message.role == "assistant"):
        if not is_reply:
            yield from run
            continue
        said = list(run)
        reply = replace(joined(said), tool_calls=tuple(call for piece in said for call in piece.tool_calls))
        if reply.content or reply.reasoning or reply.tool_calls:
            yield reply


def _kind(item: Fields) -> str:
    return item.string("type", "item_reference" if item.values.keys() == {"id"} else "message")


def _item_messages(item: Fields) -> Iterator[Message]:
    kind = _kind(item)
    if kind == "message":
        yield from read_message(item)
    elif kind == "reasoning":
        yield Message("assistant", reasoning=_thoughts(item))
    elif kind in ("function_call", "custom_tool_call") or (kind.endswith("_call") and "call_id" in item):
        yield Message("assistant", tool_calls=(_call(kind, item),))
    elif kind.endswith("_output"):
        yield Message("tool", _result(kind, item), tool_call_id=item.string(item.first("call_id", "id"), ""))
    elif kind.endswith("_call") or kind.startswith("mcp_"):  # another server ran it, and it holds its own result
        yield Message("assistant", json_text(readable(item.without("id", "result").values)))
    elif kind == "agent_message":  # from one of Codex's agents to another
        yield Message("user", result_text(item, "\n"))
    elif kind in ("item_reference", "compaction"):
        raise item.error("type", f"'{kind}' stands for something that only its own server can read. {_SEND_IT_ALL}")
    elif kind == "additional_tools":
        yield from [Message("system", text)] if (text := _definitions(item)) else []
    else:
        raise item.error("type", f"'{kind}' is not supported. Send messages, reasoning, tool calls and their outputs.")


def _thoughts(item: Fields) -> str:
    def text_of(name: str) -> str:
        return "\n\n".join(part.string("text", "") for part in parts(item, name))

    if text := text_of("content"):
        return text
    if (packed := item.string("encrypted_content", "")).startswith(_OUR_THOUGHTS):
        with suppress(ValueError):
            return b64decode(packed.removeprefix(_OUR_THOUGHTS)).decode()
    return text_of("summary")


def _call(kind: str, item: Fields) -> ToolCall:
    call_id = item.string(item.first("call_id", "id"), "")
    if kind == "custom_tool_call":
        arguments = {"input": item.string("input", "")}
    elif kind in ("function_call", "tool_search_call"):
        arguments = item.raw("arguments") or {}
    else:
        arguments = readable(item.without(*_ENVELOPE).values)
    is_named = kind in ("function_call", "custom_tool_call")
    name = item.required_string("name") if is_named else kind.removesuffix("_call")
    text = arguments if isinstance(arguments, str) else json_text(arguments)
    return ToolCall(call_id, function_name(name, item.string("namespace", "")), text)


def _definitions(item: Fields) -> str:
    return "\n".join(definition_text(tool.function) for tool in client_tools(item))


def _result(kind: str, item: Fields) -> str:
    if kind == "tool_search_output":
        return _definitions(item) or "No tool was found."
    if kind in ("function_call_output", "custom_tool_call_output") and "output" not in item.values:
        raise item.error("output", "is required.")
    return result_text(item, "\n", "output") if "output" in item else item.string("status", "")
