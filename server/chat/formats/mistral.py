"""Mistral's calls follow `[TOOL_CALLS]`: a JSON list in older models, a name and its arguments in later ones."""

import re
from hashlib import sha256
from typing import Any, Final

from manyslot.native.grammar.schema.characters import quoted, verbatim
from manyslot.server.chat.formats.base import ChatFormat, ThinkingTags
from manyslot.server.chat.formats.json_calls import call_object_rule, parse_call_object
from manyslot.server.chat.grammar import ReplyGrammar, literal
from manyslot.server.chat.parser import ReplyParser
from manyslot.server.chat.scanner import Reading

OPENING: Final = "[TOOL_CALLS]"
ID: Final = "[CALL_ID]"
ARGUMENTS: Final = "[ARGS]"
THINKING: Final = ThinkingTags("[THINK]", "[/THINK]", "")
ID_LENGTH: Final = 9  # its templates refuse any other
_ID_PATTERN: Final = f"[a-zA-Z0-9]{{{ID_LENGTH}}}"


def takes_thinking_parts(template: str) -> bool:
    """Its templates read thoughts from a part of the content, whether or not they write calls."""
    return THINKING.opening in template and re.search("['\"]thinking['\"]", template) is not None


class _Mistral(ChatFormat):
    thinking = THINKING
    call_id_length = ID_LENGTH

    def adapt_message(self, message: dict[str, Any]) -> None:
        """A history that was begun with another model has ids of another length."""
        for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
            if key in holder and len(holder[key]) != ID_LENGTH:
                holder[key] = sha256(holder[key].encode()).hexdigest()[:ID_LENGTH]


class MistralList(_Mistral):
    """[TOOL_CALLS][{"name": N, "arguments": A, "id": I}]"""

    name = "mistral_list"
    pattern = r'\[TOOL_CALLS\]\s*\[\{"name":\s*"probe_called1"'
    markers = (OPENING,)

    def parse_calls(self, parser: ReplyParser) -> Reading[bool]:
        if not (yield from parser.accept("[")) or not (yield from parse_call_object(parser)):
            return False
        while (yield from parser.accept(",")) and (yield from parser.attempt(parse_call_object(parser))):
            pass
        yield from parser.accept("]")
        return True

    def calls_rule(self, grammar: ReplyGrammar) -> str:
        call = call_object_rule(grammar, f'{quoted("id")} COLON /"{_ID_PATTERN}"/')
        return f"BLANK? OPEN_ARRAY {grammar.one_or_more(call, separator='COMMA')} CLOSE_ARRAY BLANK?"


class MistralNamed(_Mistral):
    """[TOOL_CALLS]N[CALL_ID]I[ARGS]A, where the latest models leave the id out."""

    name = "mistral_named"
    pattern = r"\[TOOL_CALLS\]probe_called1"
    markers = (OPENING, ID, ARGUMENTS)

    def parse_calls(self, parser: ReplyParser) -> Reading[bool]:
        head: list[str] = []
        if not (yield from parser.until((ARGUMENTS,), head.append)):
            return False
        if (name := "".join(head).partition(ID)[0].strip()) not in parser.tools:
            return False
        yield from parser.accept(ARGUMENTS)
        parser.open_call(name)
        yield from parser.json_value(parser.add_arguments)
        return True

    def calls_rule(self, grammar: ReplyGrammar) -> str:
        def call(label: str, names: list[str], arguments: str) -> str:
            name = grammar.define(label, f"/{'|'.join(map(verbatim, names))}/")
            return f"{name} ({literal(ID)} /{_ID_PATTERN}/)? {literal(ARGUMENTS)} BLANK? {arguments}"

        separator = f"BLANK? {literal(OPENING)}"
        return grammar.one_or_more(f"BLANK? {grammar.any_call(call)}", separator) + " BLANK?"
