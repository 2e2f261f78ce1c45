"""Writes the llguidance grammar that holds a reply to its tools and its answer's schema."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Final

from manyslot.native.grammar.schema.characters import quoted, spellings, verbatim
from manyslot.server.chat import conventions
from manyslot.server.chat.conventions import CallStyle, ReplyShape
from manyslot.server.chat.conversation import Conversation, ToolChoice
from manyslot.slots.errors import RequestError
from manyslot.slots.request import Constraint, GrammarKind

if TYPE_CHECKING:
    from manyslot.native.grammar.schema.loosening import Rules

_ANY: Final = "(?s:.*)"
_CALL_ID: Final = f"[a-zA-Z0-9]{{{conventions.MISTRAL_ID_LENGTH}}}"
_ASIDES: Final = {  # a member of a call's object beside the name and the arguments
    CallStyle.LLAMA: f"{quoted('type')} COLON {quoted('function')}",
    CallStyle.MISTRAL_LIST: f'{quoted("id")} COLON /"{_CALL_ID}"/',
}


def schema_constraint(schema: Any) -> Constraint:
    """The empty schema means any object."""
    try:
        return Constraint(GrammarKind.JSON_SCHEMA, json.dumps(schema or {"type": "object"}, separators=(",", ":")))
    except RecursionError:
        raise RequestError("The JSON Schema is nested too deeply. Move its inner parts to '$defs'.") from None


def reply_constraint(
    conversation: Conversation, shape: ReplyShape, parallel_calls: bool, control_tokens: Mapping[str, int]
) -> Constraint | None:
    """The grammar covers the whole reply, with no trigger: a call that is only mentioned in thoughts starts nothing."""
    schema = None if conversation.answer_schema is None else schema_constraint(conversation.answer_schema)
    if shape.calls is None and (schema is None or shape.thinking is None):
        return schema
    from manyslot.native.grammar.schema import loosening  # llguidance loads when first needed

    answer = loosening.answer_rules(schema.text) if schema else None

    def grammar(arguments: "list[Rules]", tokens: Mapping[str, int]) -> str:
        return _Grammar(conversation, shape, parallel_calls, tokens).text(answer, arguments)

    tools = [(tool.name, _text_of(tool.parameters)) for tool in conversation.callable_tools]
    arguments = loosening.tool_rules(tools, lambda arguments: grammar(arguments, {}))
    return Constraint(
        GrammarKind.LARK, grammar(arguments, control_tokens), unenforced=answer.unenforced if answer else ()
    )


def _text_of(parameters: Mapping[str, Any]) -> str:
    try:
        return json.dumps(parameters)
    except RecursionError:
        return "{}"


class _Grammar:
    """The lexer is greedy and never goes back. So where free text may begin like something else, that is one lexeme."""

    def __init__(
        self, conversation: Conversation, shape: ReplyShape, parallel_calls: bool, control_tokens: Mapping[str, int]
    ) -> None:
        self._conversation = conversation
        self._shape = shape
        self._parallel_calls = parallel_calls
        self._control_tokens = control_tokens
        self._allows_answer = conversation.tool_choice is not ToolChoice.REQUIRED
        self._allows_text = self._allows_answer and conversation.answer_schema is None
        self._definitions = {"ANY": f"/{_ANY}/", "ARGUMENTS": " | ".join(map(quoted, conventions.ARGUMENT_KEYS))}

    def text(self, answer: "Rules | None", arguments: "list[Rules]") -> str:
        from manyslot.native.grammar.schema.sheet import lark

        ways = []
        for rules in [*arguments, *([answer] if answer else [])]:
            self._definitions |= rules.definitions
        if style := self._shape.calls:
            calls = self._calls(style, arguments)
            ways = self._text_or_calls(style, calls) if self._allows_text else [f"BLANK? {calls}"]
        if answer and self._allows_answer:
            ways.append(f"BLANK? {answer.start}")
        return lark(f"{self._thoughts()} {self._define('answer', ' | '.join(ways))}", self._definitions)

    def _define(self, name: str, body: str, attribute: str = "") -> str:
        self._definitions[name + attribute] = body
        return name

    def _marker(self, spelling: str) -> str:
        token = self._control_tokens.get(spelling)
        return json.dumps(spelling) if token is None else f"<[{token}]>"

    def _up_to(self, name: str, text: str, marker: str) -> str:
        """`text`, a terminal, up to and with the first `marker`. The reader cannot tell a token from its spelling."""
        spelled = self._define(name, f"{text} {json.dumps(marker)}", "[lazy]")
        return f"({spelled} | {text}? {self._marker(marker)})" if marker in self._control_tokens else spelled

    def _thoughts(self) -> str:
        if self._shape.thinking is None:
            return ""
        opening, closing, _ = self._shape.thinking
        thoughts = self._up_to("thoughts", "ANY", closing)
        if self._shape.thinking_open:
            return thoughts
        start = self._define("THINKING", f"BLANK? {json.dumps(opening)}")
        if opening in self._control_tokens:
            start = f"({start} | BLANK? {self._marker(opening)})"
        return f"({start} {thoughts})?"

    def _text_or_calls(self, style: CallStyle, calls: str) -> list[str]:
        openings = [verbatim(self._shape.thinking.opening)] if self._shape.thinking else []
        if style is CallStyle.LLAMA:
            names = "|".join(map(spellings, self._shape.tool_names))
            keys = "|".join(conventions.ARGUMENT_KEYS)
            openings.append(rf'\{{\s*("type"\s*:\s*"[^"]*"\s*,\s*)*("name"\s*:\s*"({names})"|"({keys})"\s*:)')
            openings.append(verbatim(conventions.LLAMA_OPENING))
        text = self._define("TEXT", " & ".join(["ANY", *(rf"~/\s*{opening}{_ANY}/" for opening in openings)]))
        if style is not CallStyle.LLAMA:
            return [f"{text}?", f"{self._up_to('lead', text, style.markers[0])} opened"]
        other_key = self._define("OTHER_KEY", f"STRING & ~{quoted('name')}")
        like_a_call = f"ARGUMENTS_FIRST value (COMMA {other_key} COLON value)* CLOSE_OBJECT ANY?"
        return [f"{text}?", f"BLANK? {calls}", like_a_call]

    def _calls(self, style: CallStyle, arguments: "list[Rules]") -> str:
        """Defines `opened` too: all that follows the first marker."""
        names_by_rule = defaultdict(list)
        for name, rules in zip(self._shape.tool_names, arguments, strict=True):
            names_by_rule[rules.start].append(name)
        write = self._named_call if style is CallStyle.MISTRAL_NAMED else self._call_object
        call = self._define(
            "call", " | ".join(write(f"NAME{index}", *group) for index, group in enumerate(names_by_rule.items()))
        )
        opening = self._marker(style.markers[0])
        match style:
            case CallStyle.HERMES:
                first = f"BLANK? {call} BLANK? {self._marker(conventions.HERMES_CLOSING)}"
                more, end = f"BLANK? {opening} {first}", "BLANK?"
            case CallStyle.LLAMA:
                first, more, end = call, f'BLANK? (";" BLANK?)? {call}', "BLANK?"
                opening = f"({opening} BLANK?)?"
            case CallStyle.MISTRAL_LIST:
                first, more, end = f"BLANK? OPEN_ARRAY {call}", f"COMMA {call}", "CLOSE_ARRAY BLANK?"
            case CallStyle.MISTRAL_NAMED:
                first, more, end = f"BLANK? {call}", f"BLANK? {opening} BLANK? {call}", "BLANK?"
        opened = self._define("opened", f"{first} ({more})* {end}" if self._parallel_calls else f"{first} {end}")
        return f"{opening} {opened}"

    def _named_call(self, label: str, arguments: str, names: list[str]) -> str:
        name = self._define(label, f"/{'|'.join(map(verbatim, names))}/")
        with_id = f"({self._marker(conventions.MISTRAL_ID)} /{_CALL_ID}/)?"
        return f"{name} {with_id} {self._marker(conventions.MISTRAL_ARGUMENTS)} BLANK? {arguments}"

    def _call_object(self, label: str, arguments: str, names: list[str]) -> str:
        """The name and the arguments in either order, for the tools that take the same arguments."""
        style = self._shape.calls
        name = f"{quoted('name')} COLON " + self._define(label, " | ".join(map(quoted, names)))
        before, after = (f"({_ASIDES[style]} COMMA)?", f"(COMMA {_ASIDES[style]})?") if style in _ASIDES else ("", "")
        aside = self._define("aside", after) if after else ""
        name_first, arguments_first = f"OPEN_OBJECT {before} {name}", f"OPEN_OBJECT {before} ARGUMENTS COLON"
        if style is CallStyle.LLAMA and self._allows_text:
            name_first = self._define(f"{label}_FIRST", f"BLANK? {name_first}")
            arguments_first = self._define("ARGUMENTS_FIRST", f"BLANK? {arguments_first}")
        return (
            f"{name_first} {aside} COMMA ARGUMENTS COLON {arguments} {aside} CLOSE_OBJECT"
            f" | {arguments_first} {arguments} {aside} COMMA {name} {aside} CLOSE_OBJECT"
        )
