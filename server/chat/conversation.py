"""A chat in the one form that every dialect is brought to."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text

    def parsed_arguments(self) -> Any:
        """A call that a token limit cut short comes back as history too: its text is then kept as it is."""
        try:
            return json.loads(self.arguments or "{}")
        except (ValueError, RecursionError):
            return self.arguments


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON Schema
    is_listed: bool = True  # or else a message defines it, where the chat came upon it

    def definition(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class ToolChoice(StrEnum):
    AUTO = "auto"
    NONE = "none"
    REQUIRED = "required"


@dataclass(frozen=True)
class Conversation:
    """None leaves an option to the server's flags, or to the template."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice.AUTO
    chosen_tool: str | None = None  # with REQUIRED: the only one that may be called
    allowed_tools: frozenset[str] | None = None  # only these may be called; the prompt still lists all
    parallel_calls: bool | None = None
    answer_schema: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_last: bool | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    thinking: bool | None = None
    thinking_tokens: int | None = None
    budget_message: str | None = None  # ends thoughts that have spent `thinking_tokens`
    reasoning_format: str | None = None

    @property
    def listed_tools(self) -> tuple[Tool, ...]:
        """The list opens the prompt, so a tool that joined it later would defeat the cache."""
        return tuple(tool for tool in self.tools if tool.is_listed) or self.tools

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        if self.tool_choice is ToolChoice.NONE:
            return ()
        names = self.allowed_tools if self.chosen_tool is None else {self.chosen_tool}
        return tuple(tool for tool in self.tools if names is None or tool.name in names)
