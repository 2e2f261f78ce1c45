"""Writes the llguidance grammar that holds a reply to its tools and its answer's schema."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Final

from manyslot.native.grammar.schema.characters import verbatim
from manyslot.native.grammar.schema.notation import Notation
from manyslot.server.chat.conversation import Conversation, ToolChoice
from manyslot.slots.errors import RequestError
from manyslot.slots.request import Constraint, GrammarKind

if TYPE_CHECKING:
    from manyslot.native.grammar.schema.to_grammar import Rules

_ANY: Final = "(?s:.*)"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def schema_constraint(schema: Any) -> Constraint:
    """The empty schema means any object."""
    try:
        return Constraint(GrammarKind.JSON_SCHEMA, json.dumps(schema or {"type": "object"}, separators=(",", ":")))
    except RecursionError:
        raise RequestError("The JSON Schema is nested too deeply. Move its inner parts to '$defs'.") from None


def reply_constraint(
    conversation: Conversation,
    notation: Notation,
    control_tokens: Mapping[str, int],
    write: Callable[["ReplyGrammar"], str],
) -> Constraint:
    """`write` gives the rule of the whole reply. There is no trigger, so a call in the thoughts starts nothing."""
    from manyslot.native.grammar.schema import (
        builder,  # llguidance loads when first needed
        to_grammar,
    )

    schema = conversation.answer_schema
    answer = None if schema is None else to_grammar.answer_rules(schema_constraint(schema).text)

    def text(arguments: "list[Rules]") -> str:
        grammar = ReplyGrammar(conversation, control_tokens, arguments, answer)
        return builder.lark(write(grammar), grammar.definitions)

    tools = [(tool.name, _text_of(tool.parameters)) for tool in conversation.callable_tools]
    return Constraint(
        GrammarKind.LARK,
        text(to_grammar.tool_rules(tools, notation, text)),
        unenforced=answer.unenforced if answer else (),
        spelled_tokens=frozenset(control_tokens.values()),
    )


def _text_of(parameters: Mapping[str, Any]) -> str:
    try:
        return json.dumps(parameters)
    except RecursionError:
        return "{}"


class ReplyGrammar:
    """Holds the Lark definitions of one reply, to which its format adds. Each method returns a part of a rule.

    The lexer is greedy and never goes back. So where free text may begin like something else, that is one lexeme.
    """

    def __init__(
        self, chat: Conversation, control_tokens: Mapping[str, int], arguments: "list[Rules]", answer: "Rules | None"
    ) -> None:
        allows_answer = chat.tool_choice is not ToolChoice.REQUIRED
        self.tools, self.control_tokens = chat.callable_tools, control_tokens
        self.allows_text = allows_answer and answer is None
        self.answer = answer.start if answer and allows_answer else None  # the rule of the answer's schema
        self.definitions = {"ANY": f"/{_ANY}/"}
        for rules in filter(None, [*arguments, answer]):
            self.definitions |= rules.definitions
        self._arguments, self.allows_parallel_calls = arguments, chat.parallel_calls

    def define(self, name: str, body: str, attribute: str = "") -> str:
        self.definitions[name + attribute] = body
        return name

    def text_without(self, name: str, markers: Iterable[str]) -> str:
        return self.define(name, " & ".join(["ANY", *(f"~/{_ANY}{verbatim(marker)}{_ANY}/" for marker in markers)]))

    def text_not_starting(self, patterns: list[str]) -> str:
        return self.define("TEXT", " & ".join(["ANY", *(rf"~/\s*{pattern}{_ANY}/" for pattern in patterns)]))

    def up_to(self, name: str, text: str, marker: str) -> str:
        """Matches the terminal `text` up to and with the first `marker`."""
        return self.define(name, f"{text} {literal(marker)}", "[lazy]")

    def any_call(self, write: Callable[[str, list[str], str], str], name: str = "call") -> str:
        """`write` gets an unused terminal's name, the names of some tools, and the rule of their arguments."""
        names_by_rule = defaultdict(list)
        for tool, rules in zip(self.tools, self._arguments, strict=True):
            names_by_rule[rules.start].append(tool.name)
        calls = (
            write(f"{name.upper()}{index}", names, rule) for index, (rule, names) in enumerate(names_by_rule.items())
        )
        return self.define(name, " | ".join(calls))

    def one_or_more(self, call: str, separator: str) -> str:
        """Matches more than one only if the request allows parallel calls."""
        return f"{call} ({separator} {call})*" if self.allows_parallel_calls else call
