"""Shows the model each tool of a Responses request as a plain function, and remembers what it really is."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any, Final, NamedTuple

from manyslot.server.api.chat import read_tool, warn_of_left_out_tool, warn_once
from manyslot.server.api.openai.conversation import read_mode
from manyslot.server.chat.conversation import Conversation, Tool, ToolChoice
from manyslot.server.http.fields import Fields

_TOP_LEVEL: Final = ("", "functions")  # Codex sometimes puts its plain tools in a namespace of this name
_ITEMS_WITH_TOOLS: Final = ("additional_tools", "tool_search_output")
_ASKING_ROLES: Final = ("system", "developer", "user")


class ClientTool(NamedTuple):
    kind: str  # "function", "custom" or "tool_search"
    name: str
    namespace: str
    function: Tool  # what the model sees


Toolbox = dict[str, ClientTool]  # by the name that the model sees


def function_name(name: str, namespace: str) -> str:
    """Templates know no namespaces, and some formats give a dot a meaning of their own."""
    return name if namespace in _TOP_LEVEL else f"{namespace.removesuffix('__')}__{name}"


def is_served(tool: Fields) -> bool:
    kind = tool.string("type", "function")
    return kind in ("function", "custom", "namespace") or (kind, tool.raw("execution")) == ("tool_search", "client")


def opening_length(items: list[Fields]) -> int:
    """Counts the items before the first reply. Their tools are listed; a later item defines its tools in its place."""
    opening = takewhile(lambda item: item.raw("role") in _ASKING_ROLES or item.raw("type") == "additional_tools", items)
    return len(list(opening))


def read_toolbox(body: Fields, items: list[Fields]) -> Toolbox:
    """The latest definition of a name counts."""
    opening = opening_length(items)
    toolbox: Toolbox = {}
    for index, holder in [(-1, body), *(pair for pair in enumerate(items) if pair[1].raw("type") in _ITEMS_WITH_TOOLS)]:
        for tool in client_tools(holder):
            earlier = toolbox.get(shown := tool.function.name)
            if earlier and earlier.name != tool.name:
                raise holder.error("tools", f"two of them come out as {shown!r}, with their namespaces. Rename one.")
            if index < opening:
                toolbox[shown] = tool
            elif not earlier or earlier.function.parameters != tool.function.parameters:
                is_listed = bool(earlier and earlier.function.is_listed)
                toolbox[shown] = tool._replace(function=replace(tool.function, is_listed=is_listed))
    return toolbox


def client_tools(holder: Fields, namespace: str = "") -> Iterator[ClientTool]:
    for tool in holder.objects("tools"):
        kind = tool.string("type", "function")
        if not is_served(tool):
            warn_of_left_out_tool(kind)
        elif kind != "namespace":
            function = _as_function(kind, tool.object(kind) if kind in tool else tool)  # chat nests a definition
            shown = replace(function, name=function_name(function.name, namespace))
            yield ClientTool(kind, function.name, namespace, shown)
        elif namespace:
            raise tool.error("type", "a namespace cannot hold another. List both at the top.")
        else:
            yield from _namespace_tools(tool)


def _namespace_tools(namespace: Fields) -> Iterator[ClientTool]:
    """Its description may be long, so only its first tool carries it."""
    name, about = namespace.required_string("name"), namespace.string("description", "")
    for index, tool in enumerate(client_tools(namespace, name)):
        if about and not index:
            description = f"{tool.function.description}\n\nAbout all {name} tools: {about}".lstrip()
            tool = tool._replace(function=replace(tool.function, description=description))
        yield tool


def _as_function(kind: str, definition: Fields) -> Tool:
    if kind == "tool_search":
        return read_tool(Fields({**definition.values, "name": kind}, definition.path), "parameters")
    function = read_tool(definition, "parameters")
    return _with_text_input(function, definition.object("format")) if kind == "custom" else function


def _with_text_input(function: Tool, wanted: Fields) -> Tool:
    """A custom tool takes free text. No template has such calls, so the text is the one argument of a function."""
    text: dict[str, Any] = {"type": "string", "description": "The tool's whole input, as plain text."}
    if wanted.string("type", "text") == "grammar":
        grammar = wanted.object("grammar") if "grammar" in wanted else wanted
        syntax, definition = grammar.required_string("syntax"), grammar.required_string("definition")
        text["description"] += f" It must match this {syntax} grammar:\n{definition}"
        if syntax == "regex":
            text["pattern"] = f"^(?:{definition})$"
        else:
            warn_once(f"The grammar of the tool {function.name[:64]!r} is shown to the model, but not enforced.")
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    return replace(function, parameters=schema)


def with_tools(conversation: Conversation, body: Fields, toolbox: Toolbox) -> Conversation:
    conversation = replace(conversation, tools=tuple(tool.function for tool in toolbox.values()))
    if not isinstance(body.raw("tool_choice"), dict):
        return replace(conversation, tool_choice=read_mode(body, "tool_choice"))
    choice = body.object("tool_choice")
    if (kind := choice.string("type", "function")) in tuple(ToolChoice):
        return replace(conversation, tool_choice=ToolChoice(kind))
    names = _names(toolbox)
    if kind == "allowed_tools":
        choice.required("tools")
        allowed = [_named(tool, names) for tool in choice.objects("tools") if is_served(tool)]
        return replace(conversation, tool_choice=read_mode(choice, "mode"), allowed_tools=frozenset().union(*allowed))
    if not is_served(choice):
        raise choice.error("type", f"this server cannot run a '{kind}' tool. Name a function, or send 'auto'.")
    return replace(conversation, tool_choice=ToolChoice.REQUIRED, allowed_tools=_named(choice, names))


def _names(toolbox: Toolbox) -> dict[str, set[str]]:
    """The functions that each name in a `tool_choice` stands for: a tool's own, `namespace.name` or a namespace's."""
    names: dict[str, set[str]] = {}
    for shown, tool in toolbox.items():
        for name in (tool.name, f"{tool.namespace}.{tool.name}", f"{tool.namespace}."):
            names.setdefault(name, set()).add(shown)
    return names | {tool.name: {shown} for shown, tool in toolbox.items() if tool.namespace in _TOP_LEVEL}


def _named(choice: Fields, names: dict[str, set[str]]) -> frozenset[str]:
    kind = choice.string("type", "function")
    name = (
        kind if kind == "tool_search" else (choice.object(kind) if kind in choice else choice).required_string("name")
    )
    namespace = choice.string("namespace", "")
    key = f"{name}." if kind == "namespace" else name if namespace in _TOP_LEVEL else f"{namespace}.{name}"
    if key not in names:
        raise choice.error("name", f"is {name!r}, which is not among the request's 'tools'.")
    return frozenset(names[key])
