"""A call as a JSON object, `{"name": N, "arguments": A}` in any order, which several formats wrap."""

import json
from typing import Final

from manyslot.native.grammar.schema.characters import quoted
from manyslot.server.chat.grammar import ReplyGrammar
from manyslot.server.chat.parser import ReplyParser, is_json_object
from manyslot.server.chat.scanner import Reading, Sink

ARGUMENT_KEYS: Final = ("arguments", "parameters")  # models mix them up, so every format takes both


def parse_call_object(parser: ReplyParser, *, is_marked: bool = True) -> Reading[bool]:
    """It is a call once a known name meets arguments. Without a marker before it, any other JSON is an answer."""
    name, opened = None, False
    early: list[str] = []  # arguments that came before the name
    more = yield from parser.accept("{")
    while more and (key := (yield from _string(parser))) is not None and (yield from parser.accept(":")):
        sink: Sink = str
        if not (is_marked or opened or key in ("name", "type", *ARGUMENT_KEYS)):
            return False
        if key == "name" and name is None:
            if (name := (yield from _string(parser))) not in parser.tools:
                return False
        else:
            if key in ARGUMENT_KEYS and not opened:
                sink, opened = (early.append, False) if name is None else (parser.add_arguments, True)
                if name is not None:
                    parser.open_call(name)
            if not (yield from parser.json_value(sink)):
                break
        if name is not None and early and not opened:
            if not is_json_object("".join(early)):
                return False
            parser.open_call(name)
            parser.add_arguments("".join(early))
            opened = True
        more = yield from parser.accept(",")
    if (yield from parser.accept("}")) and name is not None and is_marked and not opened:
        parser.open_call(name)
        parser.add_arguments("{}")
        return True
    return opened


def _string(parser: ReplyParser) -> Reading[str | None]:
    pieces: list[str] = []
    yield from parser.json_value(pieces.append)
    try:
        value = json.loads("".join(pieces))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, str) else None


def call_object_rule(grammar: ReplyGrammar, extra_member: str = "", *, beside_text: bool = False) -> str:
    """`extra_member` may stand anywhere in the object. `beside_text` says that free text may stand in its place."""
    grammar.define("ARGUMENTS", " | ".join(map(quoted, ARGUMENT_KEYS)))
    before = extra_member and f"({extra_member} COMMA)?"
    extra = extra_member and grammar.define("aside", f"(COMMA {extra_member})?")

    def call(label: str, names: list[str], arguments: str) -> str:
        name = f"{quoted('name')} COLON " + grammar.define(label, " | ".join(map(quoted, names)))
        name_first, arguments_first = f"OPEN_OBJECT {before} {name}", f"OPEN_OBJECT {before} ARGUMENTS COLON"
        if beside_text:
            name_first = grammar.define(f"{label}_FIRST", f"BLANK? {name_first}")
            arguments_first = grammar.define("ARGUMENTS_FIRST", f"BLANK? {arguments_first}")
        return (
            f"{name_first} {extra} COMMA ARGUMENTS COLON {arguments} {extra} CLOSE_OBJECT"
            f" | {arguments_first} {arguments} {extra} COMMA {name} {extra} CLOSE_OBJECT"
        )

    return grammar.any_call(call)
