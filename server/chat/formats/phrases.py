"""A phrase is text that a template writes around the parts of a reply, cut into tags, words, signs and blank space.

Models vary the blank space, so that is free between a phrase's parts.
"""

import re
from collections.abc import Sequence
from itertools import dropwhile, takewhile
from typing import Final

from manyslot.server.chat.grammar import literal
from manyslot.server.chat.parser import ReplyParser
from manyslot.server.chat.scanner import Reading

Phrase = tuple[str, ...]

NAME: Final = "\0name"  # stands for a tool's name
ID: Final = "\0id"  # stands for a call's id or number, which the server replaces
_ID_CHARACTERS: Final = "[A-Za-z0-9_-]"
_ID_RUN: Final = re.compile(_ID_CHARACTERS + "*")
_TAG: Final = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]{2,}\]")
_PART: Final = re.compile(rf'{_TAG.pattern}|<[^<>\s"]+|[^\W\d]+|\d+|\s+|.')
_LABEL: Final = re.compile(r"(probe_called\d|probe000\d)")
_JSON_SIGNS: Final = frozenset('{}[],:"')


def phrase_of(text: str) -> Phrase:
    """`text` comes from a chat with PROBE_CALLS, whose names and ids become NAME and ID."""
    parts: list[str] = []
    for stretch in _LABEL.split(text):
        if _LABEL.fullmatch(stretch):
            parts.append(NAME if "called" in stretch else ID)
        else:
            parts += (ID if part.isdigit() else part for part in _PART.findall(stretch))
    return tuple(parts)


def is_tag(part: str) -> bool:
    return _TAG.fullmatch(part) is not None


def solid(phrase: Phrase) -> Phrase:
    return tuple(part for part in phrase if not part.isspace())


def left_stripped(phrase: Phrase) -> Phrase:
    return tuple(dropwhile(str.isspace, phrase))


def right_stripped(phrase: Phrase) -> Phrase:
    return left_stripped(phrase[::-1])[::-1]


def stripped(phrase: Phrase) -> Phrase:
    return right_stripped(left_stripped(phrase))


def fixed_start(phrase: Phrase) -> Phrase:
    return tuple(takewhile(lambda part: part not in (NAME, ID), phrase))


def common_start(*phrases: Phrase) -> Phrase:
    return tuple(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*phrases, strict=False)))


def common_end(*phrases: Phrase) -> Phrase:
    return common_start(*(phrase[::-1] for phrase in phrases))[::-1]


def without_end(phrase: Phrase, end: Phrase) -> Phrase:
    return phrase[: len(phrase) - len(common_end(phrase, end))]


def parse_phrase(parser: ReplyParser, phrase: Phrase) -> Reading[bool]:
    """Reads the phrase if all of it comes next, and otherwise nothing."""

    def parts() -> Reading[bool]:
        for part in solid(phrase):
            if not (yield from _parse_part(parser, part)):
                return False
        return True

    return parser.attempt(parts())


def skip_start_of(parser: ReplyParser, phrase: Phrase) -> Reading[None]:
    """Reads as much of the phrase as comes next. The model's end token, or a token limit, cuts it somewhere."""
    for part in solid(phrase):
        if not (yield from _parse_part(parser, part) if part in (NAME, ID) else parser.skip_closing(part)):
            return


def _parse_part(parser: ReplyParser, part: str) -> Reading[bool]:
    if part == ID:
        yield from parser.skip_blank()
        yield from parser.span(_ID_RUN, str)
        return True
    return bool((yield from parser.accept(*(parser.tools if part == NAME else (part,)))))


def phrase_rule(phrase: Phrase, names: Sequence[str] = ()) -> str:
    """The rule may also be part of a terminal. NAME is one of `names`."""
    return " ".join(_part_rules(phrase, names))


def start_of_rule(phrase: Phrase, names: Sequence[str], then: str = "") -> str:
    """Matches any beginning of the phrase, and after the whole of it `then`."""
    for part in reversed(_part_rules(phrase, names)):
        then = f"({part} {then})?"
    return then


def _part_rules(phrase: Phrase, names: Sequence[str]) -> list[str]:
    rules = []
    for previous, part in zip(("", *phrase), phrase, strict=False):
        if part.isspace():
            rule = "BLANK?"
        elif part == ID:
            rule = f"/{_ID_CHARACTERS}{{1,64}}/"
        elif part == NAME:
            rule = "(" + " | ".join(map(literal, names)) + ")"
        else:
            is_loose = all(is_tag(one) or one in _JSON_SIGNS for one in (previous, part))
            rule = "BLANK? " * is_loose + literal(part)
        rules.append(rule)
    return rules
