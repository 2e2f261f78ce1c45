"""Values in the manner of JSON, but with other quotes: Python's, or Gemma 4's `{key:<|"|>text<|"|>}`."""

import json
import re
from dataclasses import dataclass
from typing import Final

from manyslot.native.grammar.schema.notation import JSON, Notation
from manyslot.native.grammar.schema.quoting import PythonQuoting, RawQuoting
from manyslot.server.chat.scanner import Reading, Scanner, Sink

PYTHON_QUOTES: Final = ('"', "'")
WORDS: Final = {"True": "true", "False": "false", "None": "null"}
_WORD_RUN: Final = re.compile(r"[\w.+-]*")
_VALUE_STARTS: Final = (*"{[-0123456789", *WORDS, *WORDS.values())
_UNESCAPED: Final = {quote: re.compile(rf"[^\\{quote}]*") for quote in PYTHON_QUOTES}
_HEX_RUN: Final = re.compile("[0-9a-fA-F]*")
_HEX_DIGITS: Final = {"x": 2, "u": 4, "U": 8}


def escaping(sink: Sink) -> Sink:
    """Returns a sink that passes text on as part of a JSON string."""
    return lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1])


@dataclass(frozen=True)
class Literals:
    """Without `quotes` they are JSON itself. Between a quote that is not Python's, nothing is escaped."""

    quotes: tuple[str, ...] = ()
    has_bare_keys: bool = False

    def notation(self) -> Notation:
        if not self.quotes:
            return JSON
        ways = tuple(PythonQuoting(mark) if mark in PYTHON_QUOTES else RawQuoting(mark, mark) for mark in self.quotes)
        return Notation(ways, ways, self.has_bare_keys, has_python_words=True)

    def parse(self, scanner: Scanner, sink: Sink) -> Reading[bool]:
        """Passes on one value as JSON, as it arrives. False if it never ends."""
        if not self.quotes:
            return (yield from scanner.json_value(sink))
        brackets: list[str] = []
        wants_key = False
        while True:
            yield from scanner.skip_blank()
            if not (sign := (yield from scanner.peek())):
                return False
            if sign in "{[" or (brackets and sign in ",:}]"):
                sink(scanner.take(1))
                if sign in "{[":
                    brackets.append(sign)
                elif sign in "}]":
                    brackets.pop()
                wants_key = sign in "{," and brackets[-1] == "{"
            elif wants_key and self.has_bare_keys:
                sink(json.dumps((yield from self.parse_key(scanner, ":")), ensure_ascii=False))
            elif not (yield from self._parse_scalar(scanner, sink)):
                return False
            if not brackets:
                return True

    def parse_key(self, scanner: Scanner, colon: str) -> Reading[str]:
        """Reads up to the colon that a value follows, since a bare key may hold others."""

        def colon_within() -> Reading[bool]:
            if not (yield from scanner.accept(colon)):
                return False
            return not (yield from scanner.accept(*self.quotes, *_VALUE_STARTS))

        pieces: list[str] = []
        while (yield from scanner.until((colon,), pieces.append)) and (yield from scanner.attempt(colon_within())):
            pieces.append(colon)
        key = "".join(pieces)
        return next((key[len(mark) : -len(mark)] for mark in self.quotes if key.startswith(mark)), key)

    def _parse_scalar(self, scanner: Scanner, sink: Sink) -> Reading[bool]:
        if not (quote := (yield from scanner.accept(*self.quotes))):
            pieces: list[str] = []
            yield from scanner.span(_WORD_RUN, pieces.append)
            sink(WORDS.get(word := "".join(pieces), word))
            return bool(word)
        sink('"')
        if quote in PYTHON_QUOTES:
            is_closed = yield from _parse_python_string(scanner, quote, sink)
        elif is_closed := bool((yield from scanner.until((quote,), escaping(sink), trim=False))):
            scanner.take(len(quote))
        sink('"' * is_closed)
        return is_closed


def _parse_python_string(scanner: Scanner, quote: str, sink: Sink) -> Reading[bool]:
    text = escaping(sink)
    while True:
        yield from scanner.span(_UNESCAPED[quote], text)
        if not (sign := scanner.take(1)):
            return False
        following = yield from scanner.peek()
        if sign == quote:
            if not (following.isascii() and following.isalnum()):
                return True
            text(quote)
        elif (letter := scanner.take(1)) in _HEX_DIGITS:
            yield from _parse_code(scanner, letter, sink)
        elif letter and letter in '"\\/bfnrt':
            sink(sign + letter)
        else:
            text(letter if letter == "'" else sign + letter)


def _parse_code(scanner: Scanner, letter: str, sink: Sink) -> Reading[None]:
    digits = ""
    while len(digits) < _HEX_DIGITS[letter] and (digit := (yield from scanner.peek())) and _HEX_RUN.fullmatch(digit):
        digits += scanner.take(1)
    if len(digits) == _HEX_DIGITS[letter] and int(digits, 16) < 0x110000:
        sink(json.dumps(chr(int(digits, 16)))[1:-1])  # escaped again, since it may be half of a surrogate pair
    else:
        sink(rf"\\{letter}{digits}")
