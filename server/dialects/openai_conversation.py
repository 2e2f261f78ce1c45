"""Reads the body of an OpenAI chat request as a conversation."""

import json

from manyslot.server.chat.body import read_tool, text_of
from manyslot.server.chat.conversation import Conversation, Message, Tool, ToolCall, ToolChoice
from manyslot.server.constraints import read_grammar, read_schema
from manyslot.server.fields import Fields


def read_conversation(body: Fields) -> Conversation:
    body.required("messages")
    if body.array("functions", None):
        raise body.error("functions", "is not supported. Send the same definitions as 'tools'.")
    tool_choice, chosen_tool = _tool_choice(body)
    variables = dict(body.object("chat_template_kwargs").values)
    effort = body.string("reasoning_effort", "")
    if effort not in ("", "none"):
        variables["reasoning_effort"] = effort
    conversation = Conversation(
        messages=tuple(map(_message, body.objects("messages"))),
        tools=tuple(map(_tool, body.objects("tools"))),
        tool_choice=tool_choice,
        chosen_tool=chosen_tool,
        parallel_calls=body.boolean("parallel_tool_calls", None),
        answer_schema=read_schema(body),
        add_generation_prompt=body.boolean("add_generation_prompt", True),
        continue_last=True if body.raw("continue_final_message") else None,
        variables=variables,
        thinking=False if effort == "none" else None,
        thinking_tokens=body.integer(body.first("reasoning_budget_tokens", "thinking_budget_tokens"), None, -1),
        reasoning_format=body.string("reasoning_format", None),
    )
    if read_grammar(body) and (conversation.callable_tools or conversation.answer_schema is not None):
        raise body.error("grammar", "cannot be combined with tools or a JSON schema. Send one of them.")
    return conversation


def _message(message: Fields) -> Message:
    role = message.required_string("role")
    calls = tuple(map(_call, message.objects("tool_calls")))
    reasoning = message.string(message.first("reasoning_content", "reasoning"), "")
    if "content" not in message.values and not (role == "assistant" and (calls or reasoning)):
        raise message.error("content", "is required, except in an assistant message with 'tool_calls'.")
    return Message(
        role=role,
        content=text_of(message, "content"),
        reasoning=reasoning,
        tool_calls=calls,
        tool_call_id=message.string("tool_call_id", ""),
        name=message.string("name", ""),
    )


def _call(call: Fields) -> ToolCall:
    function = call.object("function")
    arguments = function.raw("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(call.string("id", ""), function.required_string("name"), text)


def _tool(tool: Fields) -> Tool:
    if (kind := tool.string("type", "function")) != "function":
        raise tool.error("type", f"must be 'function', but is '{kind}'.")
    return read_tool(tool.object("function"), "parameters")


def _tool_choice(body: Fields) -> tuple[ToolChoice, str | None]:
    if isinstance(body.raw("tool_choice"), dict):
        return ToolChoice.REQUIRED, body.object("tool_choice").object("function").required_string("name")
    try:
        return ToolChoice(body.string("tool_choice", "auto")), None
    except ValueError:
        raise body.error("tool_choice", "must be 'auto', 'none', 'required' or a named function.") from None
