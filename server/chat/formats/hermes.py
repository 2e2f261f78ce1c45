"""Hermes and Qwen write `<tool_call>{"name": N, "arguments": A}</tool_call>`. Models with no format are taught it."""

import json
from typing import Any, Final

from manyslot.server.chat.formats.base import ChatFormat, ThinkingTags
from manyslot.server.chat.formats.json_calls import call_object_rule, parse_call_object
from manyslot.server.chat.grammar import ReplyGrammar, literal
from manyslot.server.chat.parser import ReplyParser
from manyslot.server.chat.scanner import Reading

OPENING: Final = "<tool_call>"
CLOSING: Final = "</tool_call>"


class Hermes(ChatFormat):
    name = "hermes"
    pattern = r'<tool_call>\s*\{\s*("arguments":\s*\{[^{}]*\},\s*)?"name":\s*"probe_called1"'
    markers = (OPENING, CLOSING)
    thinking = ThinkingTags("<think>", "</think>", "\n")

    def parse_calls(self, parser: ReplyParser) -> Reading[bool]:
        if called := (yield from parse_call_object(parser)):
            yield from parser.skip_closing(CLOSING)
        return called

    def calls_rule(self, grammar: ReplyGrammar) -> str:
        call = f"BLANK? {call_object_rule(grammar)} BLANK? {literal(CLOSING)}"
        return grammar.one_or_more(call, separator=f"BLANK? {literal(OPENING)}") + " BLANK?"


HERMES: Final = Hermes()


def call_text(name: str, arguments: Any) -> str:
    return f"{OPENING}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{CLOSING}"


def result_text(result: str) -> str:
    return f"<tool_response>\n{result}\n</tool_response>"
