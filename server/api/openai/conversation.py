"""Reads the body of an OpenAI chat request as a conversation."""

from collections.abc import Iterator
from dataclasses import replace

from manyslot.server.api.chat import (
    json_text,
    read_thinking,
    read_tool,
    read_turn,
    result_text,
    system_text,
    template_variables,
)
from manyslot.server.api.constraints import read_grammar, read_schema
from manyslot.server.chat.conversation import Conversation, Message, Tool, ToolCall, ToolChoice
from manyslot.server.http.fields import Fields


def read_conversation(body: Fields) -> Conversation:
    body.required("messages")
    messages, tools = tuple(_messages(body)), _tools(body)
    conversation = replace(read_settings(body), messages=messages, tools=tools, answer_schema=read_schema(body))
    return refuse_second_constraint(_with_tool_choice(conversation, body), body)


def read_settings(body: Fields) -> Conversation:
    """An empty conversation, with the fields that the Responses API shares."""
    variables, reasoning = template_variables(body), body.object("reasoning")
    effort = body.string("reasoning_effort", "") or reasoning.string("effort", "")
    if effort not in ("", "none"):
        variables["reasoning_effort"] = effort
    thinking, thinking_tokens = read_thinking(body)
    return Conversation(
        messages=(),
        parallel_calls=False if uses_functions(body) else body.boolean("parallel_tool_calls", None),
        add_generation_prompt=body.boolean("add_generation_prompt", True),
        continue_last=True if body.raw("continue_final_message") else None,
        variables=variables,
        thinking=False if effort == "none" else reasoning.boolean("enabled", thinking),
        thinking_tokens=reasoning.integer("max_tokens", thinking_tokens, -1),
        budget_message=body.string("reasoning_budget_message", None),
        reasoning_format=body.string("reasoning_format", None if body.boolean("separate_reasoning", True) else "none"),
    )


def refuse_second_constraint(conversation: Conversation, body: Fields) -> Conversation:
    if read_grammar(body) and (conversation.callable_tools or conversation.answer_schema is not None):
        raise body.error("grammar", "cannot be combined with tools or a JSON schema. Send one of them.")
    return conversation


def uses_functions(body: Fields) -> bool:
    """OpenAI's older form of tools, in which a reply holds one `function_call`."""
    return bool(body.array("functions", None))


def last_reply(body: Fields) -> Message | None:
    """The last message, if it is the assistant's."""
    *_, last = _messages(body)
    return last if last.role == "assistant" else None


def _messages(body: Fields) -> Iterator[Message]:
    """The older form has no ids, by which templates pair a result with its call, so its calls are numbered."""
    call_id = ""
    for index, message in enumerate(body.objects("messages")):
        if "function_call" in message:
            call_id = f"call{index:05}"
        yield from read_message(message, call_id)


def read_message(message: Fields, call_id: str = "") -> Iterator[Message]:
    role = message.required_string("role")
    if role not in ("assistant", "tool", "function") and "content" not in message.values:
        raise message.error("content", "is required.")
    if role not in ("system", "developer"):
        yield from _turn(message, call_id)
    elif (text := system_text(message, "content", "\n")) or not message.raw("content"):
        yield Message(role, text, name=message.string("name", ""))


def _turn(message: Fields, call_id: str) -> Iterator[Message]:
    role, name = message.required_string("role"), message.string("name", "")
    if role in ("tool", "function"):
        answered_id = message.string("tool_call_id", call_id if role == "function" else "")
        yield Message("tool", result_text(message, "\n"), tool_call_id=answered_id, name=name)
        return
    *earlier, last = read_turn(message, role)
    yield from earlier
    calls = tuple(map(_call, message.objects("tool_calls")))
    if not calls and (function := message.object("function_call")).values:
        calls = (_function_call(call_id, function),)
    if last.role == "tool":
        yield last
        if not calls:
            return
        last = Message(role)
    spoken = message.string("refusal", "") or message.object("audio").string("transcript", "")
    thoughts = message.raw(message.first("reasoning_content", "reasoning"))  # text, or some provider's blocks
    yield Message(
        role=role,
        content=last.content or spoken,
        reasoning=result_text(Fields({"content": thoughts}), "") if thoughts else last.reasoning,
        tool_calls=calls or last.tool_calls,  # LangChain keeps a call both ways
        name=name,
    )


def _call(call: Fields) -> ToolCall:
    if "custom" not in call:
        return _function_call(call.string("id", ""), call.object("function"))
    custom = call.object("custom")
    arguments = json_text({"input": custom.string("input", "")})
    return ToolCall(call.string("id", ""), custom.required_string("name"), arguments)


def _function_call(call_id: str, function: Fields) -> ToolCall:
    arguments = function.raw("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else json_text(arguments)
    return ToolCall(call_id, function.required_string("name"), text)


def _tools(body: Fields) -> tuple[Tool, ...]:
    if not uses_functions(body):
        return tuple(map(_tool, body.objects("tools")))
    if body.array("tools", None):
        raise body.error("functions", "cannot be sent together with 'tools'. Put them all in 'tools'.")
    return tuple(read_tool(function, "parameters") for function in body.objects("functions"))


def _tool(tool: Fields) -> Tool:
    if (kind := tool.string("type", "function")) != "function":
        raise tool.error("type", f"must be 'function', but is '{kind}'.")
    return read_tool(tool.object("function"), "parameters")


def _with_tool_choice(conversation: Conversation, body: Fields) -> Conversation:
    name = body.first("tool_choice", "function_call")
    if not isinstance(body.raw(name), dict):
        return replace(conversation, tool_choice=read_mode(body, name))
    choice = body.object(name)
    if (kind := choice.string("type", "function")) in tuple(ToolChoice):
        return replace(conversation, tool_choice=ToolChoice(kind))
    if kind != "allowed_tools":
        return replace(conversation, tool_choice=ToolChoice.REQUIRED, chosen_tool=_tool_name(choice))
    allowed = choice.object(kind) if kind in choice else choice
    allowed.required("tools")
    names = frozenset(map(_tool_name, allowed.objects("tools")))
    if unknown := names - {tool.name for tool in conversation.tools}:
        raise allowed.error("tools", f"names {min(unknown)!r}, which is not among the request's 'tools'.")
    return replace(conversation, tool_choice=read_mode(allowed, "mode"), allowed_tools=names)


def read_mode(holder: Fields, name: str) -> ToolChoice:
    try:
        return ToolChoice(holder.string(name, "auto"))
    except ValueError:
        raise holder.error(name, "must be 'auto', 'none' or 'required'.") from None


def _tool_name(tool: Fields) -> str:
    return (tool if "name" in tool else tool.object("function")).required_string("name")
