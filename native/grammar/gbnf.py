"""GBNF to llguidance's Lark, with GBNF's meaning.

llguidance's own converter makes a lexeme of every rule that it can, and its lexer is greedy, so that `[a-z]+ "s"` could
never end. Here a grammar is one lexeme, unless it is recursive or names tokens. Then each character is one.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

from manyslot.native.grammar.expansion import MAX_PARTS, lark_parts
from manyslot.native.grammar.schema.characters import EVERY
from manyslot.native.tokeniser.vocabulary import Vocabulary

CHARACTER = r"""\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\["\\\[\]nrt-]|[^\\]"""
LITERAL = re.compile(rf'"((?:(?!")(?:{CHARACTER}))*+)"')
CHARACTER_CLASS = re.compile(rf"\[(\^?+)((?:(?!\])(?:{CHARACTER}))*+)\]")
RANGE = re.compile(rf"({CHARACTER})(?:-({CHARACTER}))?")
TOKENS = re.compile(r"(!?)(?:<\[([0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*)\]>|(<(?!\[)[^>]*>))")
NAME, NUMBER = re.compile(r"[\w-]+"), re.compile(r"[0-9]+")
SPACE, SPACE_AND_LINES = re.compile(r"(?:[ \t]|#[^\r\n]*+)*+"), re.compile(r"(?:[ \t\r\n]|#[^\r\n]*+)*+")

EMPTY, ANY_CHARACTER, NO_CHARACTER = '""', "/(?s:.)/", r"/[^\x{0}-\x{10ffff}]/"
MAX_TOKEN_RANGES = 1024  # they are compared in pairs

Span = tuple[int, int]  # both ends belong to it


class _Tokens(NamedTuple):
    spans: tuple[Span, ...]
    negated: bool

    def __contains__(self, token: object) -> bool:
        return any(token in range(first, last + 1) for first, last in self.spans) != self.negated


def _code_point(spelling: str) -> int:
    letter = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}.get(spelling, spelling[-1])
    return int(spelling[2:], 16) if len(spelling) > 2 else ord(letter)


def _one_of(spans: list[Span], *, negated: bool = False) -> str:
    """Leaves out what no text holds, such as surrogates, which llguidance would refuse."""
    clipped = [(max(first, low), min(last, high)) for first, last in spans for low, high in EVERY]
    ranges = [f"\\x{{{a:x}}}" if a == b else f"\\x{{{a:x}}}-\\x{{{b:x}}}" for a, b in clipped if a <= b]
    if not ranges:
        return ANY_CHARACTER if negated else NO_CHARACTER
    return f"/[{'^' * negated}{''.join(ranges)}]/"


class _Reader:
    """Writes each rule's body in Lark. There `@3` stands for the rule or the set of tokens that has the number 3."""

    def __init__(self, text: str, vocabulary: Vocabulary | None) -> None:
        self._text, self._vocabulary, self._at = text, vocabulary, 0
        self.numbers: dict[str | _Tokens, int] = {"root": 0}
        self.bodies: dict[int, str] = {}
        while self._skip(lines=True) < len(text):
            self._rule()

    def _rule(self) -> None:
        name = self._expect(NAME, "a rule's name")[0]
        if not self._takes("::=", lines=False):
            raise self._error("Expected '::='")
        self._skip(lines=True)
        self.bodies[self._number(name)] = self._alternatives(nested=False)
        if self._text[self._at : self._at + 1] not in "\r\n":
            raise self._error("Expected the end of the rule")

    def _alternatives(self, *, nested: bool) -> str:
        sequences = [self._sequence(nested=nested)]
        while self._takes("|", lines=True):
            self._skip(lines=True)
            sequences.append(self._sequence(nested=nested))
        return " | ".join(sequences)

    def _sequence(self, *, nested: bool) -> str:
        items = []
        while (item := self._item(nested=nested)) is not None:
            while (counts := self._counts(nested=nested)) is not None:
                item = f"({item}){counts}" if counts and item != EMPTY else EMPTY
            items.append(item)
        return " ".join(items) or EMPTY

    def _item(self, *, nested: bool) -> str | None:
        if self._takes("(", lines=nested):
            inner = self._alternatives(nested=True)
            if not self._takes(")", lines=True):
                raise self._error("Expected ')'")
            return f"({inner})"
        if self._takes(".", lines=nested):
            return ANY_CHARACTER
        match self._text[self._skip(lines=nested) : self._at + 1]:
            case '"':
                inside = self._expect(LITERAL, "a string with an end and only known escapes")[1]
                points = map(_code_point, re.findall(CHARACTER, inside))
                return " ".join(_one_of([(point, point)]) for point in points) or EMPTY
            case "[":
                caret, inside = self._expect(CHARACTER_CLASS, "a class with an end and only known escapes").groups()
                spans = [(_code_point(first), _code_point(last or first)) for first, last in RANGE.findall(inside)]
                return _one_of(spans, negated=bool(caret)) if spans else EMPTY
            case "<" | "!":
                return f"@{self._number(self._tokens())}"
        name = self._match(NAME)
        return None if name is None else f"@{self._number(name[0])}"

    def _counts(self, *, nested: bool) -> str | None:
        """Reads a repetition into Lark, which is empty for one of no times."""
        for sign in "*+?":
            if self._takes(sign, lines=nested):
                return sign
        if not self._takes("{", lines=nested):
            return None
        least = self._count()
        most = self._count() if self._takes(",", lines=True) else least or 0
        if not self._takes("}", lines=True):
            raise self._error("Expected '}'")
        if most is not None and most < (least or 0):
            raise self._error(f"A repetition cannot run from {least} down to {most}")
        return "" if most == 0 else f"{{{least or 0},{most or ''}}}"

    def _count(self) -> int | None:
        self._skip(lines=True)
        digits = self._match(NUMBER)
        return None if digits is None else int(digits[0])

    def _tokens(self) -> _Tokens:
        negation, ids, spelling = self._expect(TOKENS, "a token, such as <[7]>, !<[7,9-12]> or <think>").groups()
        if self._vocabulary is None:
            raise self._error("A token cannot be named without a vocabulary")
        if spelling:
            tokens = self._vocabulary.encode(spelling, add_special=False, parse_special=True)
            if len(tokens) != 1:
                raise self._error(f"{spelling[:80]} is not one token of this model. Put it in quotes")
            return _Tokens(((tokens[0], tokens[0]),), bool(negation))
        spans = tuple((int(ends[0]), int(ends[-1])) for ends in (span.split("-") for span in ids.split(",")))
        size = self._vocabulary.size
        if any(first > last for first, last in spans) or not (negation or min(spans)[0] < size):
            raise self._error(f"Token ids must run upwards, between 0 and {size - 1}")
        return _Tokens(spans, bool(negation))

    def _number(self, symbol: str | _Tokens) -> int:
        return self.numbers.setdefault(symbol, len(self.numbers))

    def _skip(self, *, lines: bool) -> int:
        self._match(SPACE_AND_LINES if lines else SPACE)
        return self._at

    def _takes(self, sign: str, *, lines: bool) -> bool:
        """Moves only if the sign comes next, after any blank space."""
        before = self._at
        found = self._text.startswith(sign, self._skip(lines=lines))
        self._at = self._at + len(sign) if found else before
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _expect(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if found := self._match(pattern):
            return found
        raise self._error(f"Expected {what}")

    def _error(self, reason: str) -> ValueError:
        line = self._text.count("\n", 0, self._at) + 1
        return ValueError(f"{reason}, in line {line} before {self._text[self._at : self._at + 30]!r}.")


def _token_rules(sets: dict[int, _Tokens], vocabulary_size: int) -> Iterator[tuple[int, str]]:
    """llguidance gives a token only to the first set that holds it, so sets are cut into parts that do not overlap."""
    spans = [span for tokens in sets.values() for span in tokens.spans]
    if len(spans) > MAX_TOKEN_RANGES:
        raise ValueError(f"it names {len(spans):,} tokens or ranges of them, and the most is {MAX_TOKEN_RANGES:,}.")
    edges = {min(edge, vocabulary_size) for first, last in spans for edge in (first, last + 1)} | {0, vocabulary_size}
    parts: defaultdict[frozenset[int], list[str]] = defaultdict(list)
    for start, stop in pairwise(sorted(edges)):
        parts[frozenset(number for number, tokens in sets.items() if start in tokens)].append(f"{start}-{stop - 1}")
    for number in sets:
        alternatives = (f"<[{','.join(ranges)}]>" for owners, ranges in parts.items() if number in owners)
        yield number, " | ".join(alternatives) or NO_CHARACTER


def _is_recursive(bodies: dict[int, str]) -> bool:
    try:
        TopologicalSorter({number: map(int, re.findall(r"@(\d+)", body)) for number, body in bodies.items()}).prepare()
    except CycleError:
        return True
    return False


def lark_from_gbnf(text: str, vocabulary: Vocabulary | None = None) -> str:
    text = text.removeprefix("\ufeff")
    if text.lstrip().startswith("%llguidance"):  # llama.cpp's mark for a Lark grammar
        return text
    reader = _Reader(text, vocabulary)
    bodies = reader.bodies
    sets = {number: symbol for symbol, number in reader.numbers.items() if isinstance(symbol, _Tokens)}
    if sets and vocabulary is not None:
        bodies.update(_token_rules(sets, vocabulary.size))
    if missing := [symbol for symbol, number in reader.numbers.items() if number not in bodies]:
        raise ValueError(f"it has no rule named '{missing[0]}'.")
    lines = "\n".join(("start: @0", *(f"@{number}: {body}" for number, body in bodies.items())))
    lexemes = lines.replace("@", "LEXEME")
    needs_rules = sets or _is_recursive(bodies) or lark_parts(lexemes) > MAX_PARTS
    return lines.replace("@", "rule") if needs_rules else lexemes
