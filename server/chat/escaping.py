"""Keeps control-token spellings in a client's text from becoming control tokens."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, Final

from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.slots.errors import RequestError

_TAG: Final = re.compile(r"</?\w{2,40}>|\[/?[A-Z_]{2,40}\]")
# Printable, so that neither repr nor JSON escapes them; without case, and no blank to trim.
_MARK_CODES: Final = (range(0x2A000, 0x2A6D0), range(0x20000, 0x2A000))
_NOT_ASCII_OR_MARK: Final = re.compile("[^\0-~\U00020000-\U0002a6cf]+")
_ROLES: Final = frozenset({"system", "user", "assistant", "tool", "ipython"})
_SLICE_CHARACTERS: Final = 1 << 16  # a call into C holds the GIL, however long its text


def unused_mark(*values: Any) -> str:
    text = json.dumps(values, ensure_ascii=False)
    if (usual := chr(_MARK_CODES[0].start)) not in text:
        return usual
    used: set[str] = set()
    for start in range(0, len(text), _SLICE_CHARACTERS):
        used.update(text[start : start + _SLICE_CHARACTERS])
    for code in chain(*_MARK_CODES):
        if chr(code) not in used:
            return chr(code)
    raise RequestError("The conversation uses every character of CJK Extension B; the server needs one for itself.")


def as_ascii(json_text: str) -> str:
    """Escapes what is not ASCII, but for the characters that may be the mark, which must come through the template."""
    return _NOT_ASCII_OR_MARK.sub(lambda run: json.dumps(run[0])[1:-1], json_text)


class Escaper:
    """Puts a mark before each character of the client's that could start a control token.

    The mark goes through the template with the text, so a spelling stays text even if the template assembles it
    from several messages. Tags that the template looks for, such as `</think>`, are left alone unless they are
    control tokens.
    """

    def __init__(self, vocabulary: Vocabulary, template_text: str) -> None:
        self._vocabulary = vocabulary
        spellings = sorted(filter(None, vocabulary.special_spellings), key=len, reverse=True)
        tags = [tag for tag in set(_TAG.findall(template_text)) if not any(_overlap(tag, s) for s in spellings)]
        starts = {spelling if spelling[0].isalnum() or spelling[0].isspace() else spelling[0] for spelling in spellings}
        self._spelling = re.compile(_any_of(spellings))
        self._start = re.compile(f"(?={_any_of(sorted(starts))})(?!{_any_of(tags)})")
        self._lookahead = max(map(len, (*starts, *tags)), default=0)

    def spellings_in(self, text: str) -> list[str]:
        return self._spelling.findall(text)

    def escape(self, value: Any, mark: str) -> Any:
        """`value` is JSON-like; every string in it is marked, keys too."""
        if isinstance(value, str):
            if len(value) <= _SLICE_CHARACTERS:
                return self._start.sub(mark, value)
            return "".join(self._escape_slice(value, start, mark) for start in range(0, len(value), _SLICE_CHARACTERS))
        if isinstance(value, dict | Mapping):
            return {self.escape(key, mark): self.escape(item, mark) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, mark) for item in value]
        return value

    def escape_variables(self, variables: Mapping[str, Any], mark: str) -> dict[str, Any]:
        escaped: dict[str, Any] = self.escape(variables, mark)
        for message in escaped["messages"]:
            if message["role"] not in _ROLES and f"<|{message['role']}|>" in self._vocabulary.special_spellings:
                message["role"] = mark + message["role"]  # some templates make a control token of any role
        return escaped

    def _escape_slice(self, text: str, start: int, mark: str) -> str:
        end = start + _SLICE_CHARACTERS
        escaped = self._start.sub(mark, text[start : end + self._lookahead])
        return escaped.removesuffix(self._start.sub(mark, text[end : end + self._lookahead]))

    def encode(self, rendered: str, mark: str) -> list[int]:
        tokens: list[int] = []
        for text, parse_special in self._runs(rendered, mark):
            if text:
                tokens += self._vocabulary.encode(
                    text.replace(mark, ""), add_special=False, parse_special=parse_special
                )
        return tokens

    def _runs(self, rendered: str, mark: str) -> Iterator[tuple[str, bool]]:
        """Cuts only around stretches that hold a client's spelling, so all else is tokenised as one text would be."""
        done = 0
        for start, end in self._between_control_tokens(rendered, mark):
            stretch = rendered[start:end]
            if mark in stretch and self._spelling.search(stretch.replace(mark, "")):
                yield rendered[done:start], True
                yield stretch, False
                done = end
        yield rendered[done:], True

    def _between_control_tokens(self, rendered: str, mark: str) -> Iterator[tuple[int, int]]:
        start = 0
        for found in self._spelling.finditer(rendered):
            if rendered[found.start() - 1 : found.start()] != mark:
                yield start, found.start()
                start = found.end()
        yield start, len(rendered)


def _overlap(tag: str, spelling: str) -> bool:
    return tag.startswith(spelling) or spelling.startswith(tag)


def _any_of(texts: list[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
