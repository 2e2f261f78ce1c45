"""Llama 3 writes `{"name": N, "parameters": A}` as the whole reply, and may leave the marker out."""

from typing import Final

from manyslot.native.grammar.schema.characters import quoted, spellings, verbatim
from manyslot.server.chat.formats.base import ChatFormat
from manyslot.server.chat.formats.json_calls import ARGUMENT_KEYS, call_object_rule, parse_call_object
from manyslot.server.chat.grammar import ReplyGrammar, literal
from manyslot.server.chat.parser import ReplyParser
from manyslot.server.chat.scanner import Reading

OPENING: Final = "<|python_tag|>"


class Llama(ChatFormat):
    name = "llama"
    pattern = r'\{"name":\s*"probe_called1",\s*"parameters"'
    markers = (OPENING,)

    def parse_text_and_calls(self, parser: ReplyParser) -> Reading[None]:
        yield from parser.accept(OPENING)
        while (yield from parser.attempt(parse_call_object(parser, is_marked=False))):
            yield from parser.accept(";")
            yield from parser.skip_blank()

    def calls_rule(self, grammar: ReplyGrammar) -> str:
        kind = f"{quoted('type')} COLON {quoted('function')}"
        call = call_object_rule(grammar, kind, beside_text=grammar.allows_text)
        return grammar.one_or_more(call, separator='BLANK? (";" BLANK?)?') + " BLANK?"

    def text_and_calls_rules(self, grammar: ReplyGrammar, calls: str, not_text: list[str]) -> list[str]:
        lead = grammar.define("LEAD", f"BLANK? {literal(OPENING)} BLANK?")
        calls = f"({lead} | BLANK)? {calls}"
        if not grammar.allows_text:
            return [calls]
        names, keys = "|".join(spellings(tool.name) for tool in grammar.tools), "|".join(ARGUMENT_KEYS)
        call_start = rf'\{{\s*("type"\s*:\s*"[^"]*"\s*,\s*)*("name"\s*:\s*"({names})"|"({keys})"\s*:)'
        text = grammar.text_not_starting([*not_text, call_start, verbatim(OPENING)])
        other_key = grammar.define("OTHER_KEY", f"STRING & ~{quoted('name')}")
        like_a_call = f"ARGUMENTS_FIRST value (COMMA {other_key} COLON value)* CLOSE_OBJECT ANY?"
        return [f"{text}?", calls, like_a_call]
