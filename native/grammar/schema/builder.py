"""The Lark definitions that are written for one schema, and the work that they may take."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Final

from manyslot.native.grammar.matcher import failure_of_trial
from manyslot.native.grammar.schema.characters import EVERY, one_of
from manyslot.native.grammar.schema.document import Document

MAX_WORK: Final = 60_000  # about one for each schema that is visited
TRIAL_WORK: Final = 100
EXHAUSTED_TRIAL_WORK: Final = 3000  # one that ran into llguidance's limits
CHARACTERS_PER_WORK: Final = 16
MAX_COUNTED_CHARACTERS: Final = 5000

# Blank space is part of the punctuation. There is room for pretty-printing, but no way to fill a reply with it.
COMMON: Final = {
    "BLANK": r"/[ \t\r\n]{1,16}|[ \t\r\n]{0,4}\n[ \t]{0,40}/",
    "OPEN_OBJECT": '"{" BLANK?',
    "CLOSE_OBJECT": 'BLANK? "}"',
    "OPEN_ARRAY": '"[" BLANK?',
    "CLOSE_ARRAY": 'BLANK? "]"',
    "COMMA": 'BLANK? "," BLANK?',
    "COLON": 'BLANK? ":" BLANK?',
    "CHARACTER": f"/{one_of(EVERY)}/",
    "STRING": '/"/ CHARACTER* /"/',
    "INTEGER": "/-?(0|[1-9][0-9]*)/",
    "NUMBER": r"INTEGER /(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
    "value": '"null" | "true" | "false" | NUMBER | STRING | array | object',
    "array": "OPEN_ARRAY (value (COMMA value)*)? CLOSE_ARRAY",
    "object": "OPEN_OBJECT (STRING COLON value (COMMA STRING COLON value)*)? CLOSE_OBJECT",
}


def lark(start: str, definitions: Mapping[str, str]) -> str:
    # With the same option as a %json has, both share one lexer. Otherwise the parser would commit to one of them.
    lines = (f"{name}: {body}\n" for name, body in {"start": start, **COMMON, **definitions}.items())
    return '%llguidance {"ignore_once": true}\n' + "".join(lines)


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def counts(least: int, most: int | None) -> str:
    return "*" if (least, most) == (0, None) else f"{{{least},{'' if most is None else most}}}"


class TooLarge(Exception):
    pass


class RuleBuilder:
    """Definitions are named after their text, so those of several schemas can be merged, and are shared.

    `trials` has the failure, if any, of each body that was tried, by this builder or an earlier one.
    """

    def __init__(self, document: Document, trials: dict[str, str | None]) -> None:
        self.document = document
        self.unenforced: set[str] = set()
        self.definitions: dict[str, str] = {}
        self.work = 0
        self._counted: set[Hashable] = set()
        self._counted_characters = 0
        self._trials = trials
        self._paid_for: set[str] = set()

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > MAX_WORK:
            raise TooLarge

    def define(self, name: str, body: str) -> str:
        self.spend(1 if name in self.definitions else 1 + len(body) // CHARACTERS_PER_WORK)
        self.definitions[name] = body
        return name

    def terminal(self, body: str) -> str:
        return body if body in COMMON else self.define("T" + digest(body).upper(), body)

    def rule(self, body: str) -> str:
        return self.define("r" + digest(body), body)

    def lazy(self, body: str) -> str:
        """Defines a terminal that ends at its shortest match."""
        return self.define(f"l{digest(body)}[lazy]", self.terminal(body)).removesuffix("[lazy]")

    def either(self, ways: Iterable[str | None]) -> str | None:
        """None stands for a rule that nothing fits."""
        distinct = [way for way in dict.fromkeys(ways) if way is not None]
        return self.rule(" | ".join(distinct)) if len(distinct) > 1 else next(iter(distinct), None)

    def may_count(self, terminal: Hashable, characters: int) -> bool:
        """The lexer keeps some eight states for each place in each counted string, and fails when it has too many."""
        if terminal not in self._counted and self._counted_characters + characters <= MAX_COUNTED_CHARACTERS:
            self._counted.add(terminal)
            self._counted_characters += characters
        return terminal in self._counted

    def can_match(self, body: str) -> bool:
        """Says whether llguidance finds, within its limits, a text that fits. `body` may name common terminals only."""
        if body not in self._paid_for:
            self._paid_for.add(body)
            self.spend(TRIAL_WORK + len(body) // (4 * CHARACTERS_PER_WORK))
            if body not in self._trials:
                name = "tried" if body.startswith("%json") else "TRIED"
                self._trials[body] = failure_of_trial(lark(name, {name: body}))
            if re.search("too (many|big)|fuel", self._trials[body] or ""):
                self.spend(EXHAUSTED_TRIAL_WORK)
        return self._trials[body] is None
