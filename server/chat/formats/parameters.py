"""Arguments that are written one by one, as `<parameter=KEY>VALUE</parameter>` or `KEY=VALUE`, and read into JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

import orjson

from manyslot.native.grammar.schema.argument_types import EVERY_TYPE, ArgumentTypes, Types
from manyslot.native.grammar.schema.document import type_of
from manyslot.native.grammar.schema.notation import Notation
from manyslot.native.grammar.schema.quoting import RawQuoting
from manyslot.server.chat.conversation import Tool
from manyslot.server.chat.formats.literals import WORDS, Literals, escaping
from manyslot.server.chat.formats.phrases import Phrase, parse_phrase, phrase_rule, solid
from manyslot.server.chat.grammar import literal
from manyslot.server.chat.parser import ReplyParser
from manyslot.server.chat.scanner import Reading, Scanner, Sink

CDATA: Final = ("<![CDATA[", "]]>")
_MAX_SCALAR_CHARACTERS: Final = 256  # a longer text is no number, and so need not be held back
_CONTAINERS: Final = {"{": "object", "[": "array"}


class RawStrings(NamedTuple):
    """Strings have no quotes, and end at `closing`. The template's blank space around them is no part of them."""

    closing: str
    blank_before: str
    blank_after: str
    has_cdata: bool

    def quotings(self) -> tuple[RawQuoting, ...]:
        """After the blank space, only `closing` with its own ends a string, so that a line of XML may hold the tag."""
        ways = [RawQuoting(self.blank_before, self.blank_after + self.closing)] if self.blank_before else []
        ways += [RawQuoting(CDATA[0], CDATA[1] + self.closing)] if self.has_cdata else []
        return (*ways, RawQuoting("", self.closing, tuple(way.opening for way in ways)))


@dataclass(frozen=True)
class Parameters:
    """Each is `before_key KEY leads[type] VALUE after_value`. `separator` stands between two, and `closing` last."""

    before_key: Phrase
    leads: Mapping[str, Phrase]
    after_value: Phrase
    separator: Phrase
    closing: str
    literals: Literals
    raw: RawStrings | None  # None if strings have quotes

    @property
    def markers(self) -> tuple[str, ...]:
        phrases = (self.before_key, *self.leads.values(), self.after_value, self.separator, self.literals.quotes)
        return (*map("".join, phrases), self.closing)

    def notation(self) -> Notation:
        literals = self.literals.notation()
        values = replace(
            literals,
            quotings=self.raw.quotings() if self.raw else literals.quotings,
            has_python_words=True,
            leads={kind: phrase_rule(lead) + (" BLANK?" * (not self.raw)) for kind, lead in self.leads.items()},
            ending=f"BLANK? {literal(self.raw.closing)}" if self.raw else "",
            inner=literals,
        )
        return Notation(
            key_quotings=(),
            has_bare_keys=True,
            opening="BLANK?",
            before_key=phrase_rule(self.before_key),
            colon="",
            after_value="" if self.raw else f"BLANK? {phrase_rule(self.after_value)}",
            comma=f"BLANK? {phrase_rule(self.separator)} BLANK?",
            closing=f"BLANK? {literal(self.closing)}",
            inner=values,
        )

    def parse(self, parser: ReplyParser, tool: Tool) -> Reading[bool]:
        """The object stays open if the text does not go on to `closing`: no client may run such a call."""
        types, sink = ArgumentTypes(tool.parameters), parser.add_arguments
        sink("{")
        comma = ""
        while not (yield from parser.accept(self.closing)):
            if not (yield from parse_phrase(parser, (self.separator if comma else ()) + self.before_key)):
                return False
            key = yield from self._parse_key(parser)
            if not (announced := (yield from self._parse_lead(parser))):
                return False
            sink(f"{comma}{json.dumps(key, ensure_ascii=False)}:")
            if self.raw:
                allowed = types.of(key) if announced == EVERY_TYPE else announced
                is_whole = yield from self._parse_unquoted(parser, self.raw, allowed, sink)
            else:
                is_whole = (yield from self.literals.parse(parser, sink)) and (
                    yield from parse_phrase(parser, self.after_value)
                )
            if not is_whole:
                return False
            comma = ","
        sink("}")
        return True

    def _parse_key(self, parser: ReplyParser) -> Reading[str]:
        colon, *more = solid(self.leads["number"])
        yield from parser.skip_blank()
        if not (self.raw or more):
            return (yield from self.literals.parse_key(parser, colon))
        pieces: list[str] = []
        yield from parser.until((colon,), pieces.append)
        return "".join(pieces)

    def _parse_lead(self, parser: ReplyParser) -> Reading[Types]:
        """Returns the types that have this lead."""
        for lead in dict.fromkeys(self.leads.values()):
            if (yield from parse_phrase(parser, lead)):
                return frozenset(kind for kind, own in self.leads.items() if own == lead)
        return frozenset()

    def _parse_unquoted(self, parser: ReplyParser, raw: RawStrings, types: Types, sink: Sink) -> Reading[bool]:
        if "string" not in types and (yield from parser.attempt(self._parse_container(parser, sink))):
            return bool((yield from parser.accept(raw.closing)))
        value = UnquotedValue(types, self.literals, sink)
        closings: tuple[str, ...] = (raw.blank_after + raw.closing, raw.closing)
        if raw.has_cdata and parser.take(len((yield from parser.ahead(CDATA[0])))):
            closings = (CDATA[1] + raw.closing,)
        elif parser.take(len((yield from parser.ahead(raw.blank_before)))) and "string" in types:
            closings = closings if (yield from parser.ahead(raw.closing)) else closings[:1]
        if closing := (yield from parser.until(closings, value.add, trim=False)):
            parser.take(len(closing))
            value.finish()
        return bool(closing)

    def _parse_container(self, parser: ReplyParser, sink: Sink) -> Reading[bool]:
        yield from parser.skip_blank()
        if (yield from parser.peek()) not in _CONTAINERS:
            return False
        parser.commit()
        yield from self.literals.parse(parser, sink)
        return True


class UnquotedValue:
    """A string, unless it reads as another type that the schema allows. It is held back only while it still may."""

    def __init__(self, types: Types, literals: Literals, sink: Sink) -> None:
        self._types, self._literals, self._sink = types - {"string"}, literals, sink
        self._held: list[str] = []
        self._characters, self._first, self._is_string = 0, "", False

    def add(self, text: str) -> None:
        self._held.append(text)
        self._characters += len(text)
        self._first = self._first or text.lstrip()[:1]
        may_be_scalar = self._types and self._characters <= _MAX_SCALAR_CHARACTERS
        may_be_container = _CONTAINERS.get(self._first) in self._types or (self._types and not self._first)
        if not (may_be_scalar or may_be_container):
            self._pass_on()

    def finish(self) -> None:
        if not self._is_string and (written := self._as_other_type("".join(self._held).strip())):
            self._sink(written)
        else:
            self._pass_on()
            self._sink('"')

    def _pass_on(self) -> None:
        self._sink('"' * (not self._is_string))
        escaping(self._sink)("".join(self._held))
        self._held, self._is_string = [], True

    def _as_other_type(self, text: str) -> str:
        text = WORDS.get(text, text)
        if self._literals.quotes and self._first in _CONTAINERS:
            scanner, pieces = Scanner(), list[str]()
            scanner.feed(text)
            scanner.ended = True
            for reading in (self._literals.parse(scanner, pieces.append), scanner.rest(pieces.append)):
                next(reading, None)
            text = "".join(pieces)
        try:
            kind = type_of(orjson.loads(text))
        except orjson.JSONDecodeError:
            return ""
        return text if kind.replace("integer", "number") in self._types else ""
