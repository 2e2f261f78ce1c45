"""Where a lazy grammar starts: at a token, or where a pattern first matches the text so far."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import regex

from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.slots.errors import RequestError
from manyslot.slots.request import Constraint

MAX_PATTERNS, MAX_PATTERN_CHARACTERS = 64, 4096
MAX_REPEAT = 1000
RECENT_BYTES = 16
# Searches hold up the step. A request may save up so much of its own thread's CPU time for them, at so much a token.
SEARCH_SECONDS, SEARCH_SECONDS_PER_TOKEN = 0.5, 0.005
# What may look past its match, mean something else backwards, or run over the whole reply: `(?` other than `(?:`,
# escapes such as `\b` and `\1`, possessive repeats, and repeated wildcards.
NOT_LOCAL = regex.compile(r"\((?:\?(?!:)|\*)|\\[^dswnrtx\W]|[*+?}]\+|(?:(?<!\\)\.|\[\^[^\]]{0,64}\])\)*[*+{]")

Part = int | bytes  # a token, or some of its bytes


def _compiled(pattern: str) -> "regex.Pattern[bytes]":
    # `regex` unrolls counted repeats while it compiles, so their product bounds its memory.
    repeats = 1
    for count in regex.findall(r"(?<!\\)\{(\d{1,12})", pattern):
        repeats *= max(int(count), 1)
    if len(pattern) > MAX_PATTERN_CHARACTERS or repeats > MAX_REPEAT:
        raise RequestError(f"The grammar trigger {pattern[:40]!r} is too large. Use a shorter one, with fewer repeats.")
    try:
        return regex.compile(pattern.encode())
    except (regex.error, RecursionError, UnicodeError) as error:
        raise RequestError(f"The grammar trigger {pattern[:200]!r} is not a valid pattern: {error}") from error


def _backwards(patterns: list[str]) -> "regex.Pattern[bytes]":
    """Matches at the end of a text, from the earliest start of a pattern's match that ends in its recent bytes."""
    any_of_them = "|".join(f"(?:{pattern})" for pattern in patterns)
    return regex.compile(f"(?:{any_of_them})(?s:.{{0,{RECENT_BYTES}}})".encode(), regex.REVERSE | regex.POSIX)


class Triggers:
    """A first match must end in the newest bytes, so a local pattern is tried backwards from those alone."""

    def __init__(self, constraint: Constraint, vocabulary: Vocabulary) -> None:
        if len(constraint.trigger_patterns) > MAX_PATTERNS:
            raise RequestError(f"There are too many grammar triggers. Use at most {MAX_PATTERNS}.")
        for token in constraint.trigger_tokens:
            vocabulary.piece(token, special=True)  # refuses an id outside the vocabulary
        self._vocabulary = vocabulary
        self._trigger_tokens = frozenset(constraint.trigger_tokens)
        patterns = {text: _compiled(text) for text in constraint.trigger_patterns}
        local = [text for text in patterns if not NOT_LOCAL.search(text)]
        self._backwards = _backwards(local) if local else None
        self._local_patterns = [patterns.pop(text) for text in local]
        self._other_patterns = list(patterns.values())
        self.are_local = not patterns
        self._last_miss: Part | None = None  # a drawn token is asked about twice
        self._text = bytearray()
        self._parts: list[Part] = []
        self._seconds_left = SEARCH_SECONDS

    def read(self, part: Part) -> None:
        """Takes a part that fired no trigger."""
        self._text += self._spelling(part)
        self._parts.append(part)
        self._last_miss = None
        self._seconds_left = min(self._seconds_left + SEARCH_SECONDS_PER_TOKEN, SEARCH_SECONDS)

    def opening(self, part: Part) -> list[Part] | None:
        """Returns what the grammar would start with, if this part would fire a trigger."""
        if part in self._trigger_tokens:
            return [part]
        if part == self._last_miss:
            return None
        text, old_bytes = self._text, len(self._text)
        text += self._spelling(part)  # in place, since a copy would take longer as the reply grows
        try:
            start = min(self._starts(old_bytes), default=None)
            if start is None:
                self._last_miss = part
                return None
            missing_bytes = len(text) - start
        finally:
            del text[old_bytes:]
        opening: list[Part] = []
        for earlier in (part, *reversed(self._parts)):
            if missing_bytes <= 0:
                break
            piece = self._spelling(earlier)
            opening.append(earlier if len(piece) <= missing_bytes else piece[-missing_bytes:])
            missing_bytes -= len(piece)
        return opening[::-1]

    def _spelling(self, part: Part) -> bytes:
        return part if isinstance(part, bytes) else self._vocabulary.piece(part, special=True)

    def _starts(self, old_bytes: int) -> Iterator[int]:
        """As in llama.cpp, a grammar starts at the first group that holds anything, or else at the match."""
        searches = [(pattern, 0) for pattern in self._other_patterns]
        if (earliest := self._earliest_local_start(old_bytes)) is not None:
            searches += [(pattern, earliest) for pattern in self._local_patterns]
        for pattern, position in searches:
            if match := self._in_time(partial(pattern.search, self._text, position, concurrent=True)):
                yield next((match.start(group) for group in range(1, len(match)) if match[group]), match.start())

    def _earliest_local_start(self, old_bytes: int) -> int | None:
        if self._backwards is None:
            return None
        ends = range(len(self._text), old_bytes - 1, -RECENT_BYTES)
        matches = (self._in_time(partial(self._backwards.match, self._text, endpos=end)) for end in ends)
        return min((match.start() for match in matches if match), default=None)

    def _in_time(self, search: Callable[..., "regex.Match[bytes] | None"]) -> "regex.Match[bytes] | None":
        """`regex` stops by the whole process's CPU time. If other threads have spent that, the search gets more."""
        timeout, spent = self._seconds_left, 0.0
        while spent < self._seconds_left:
            began = time.thread_time()
            try:
                match = search(timeout=timeout)
            except TimeoutError:
                timeout, spent = 2 * timeout, time.thread_time() - began
            else:
                self._seconds_left -= time.thread_time() - began
                return match
        raise RequestError("A grammar trigger takes too long to search for. Use a simpler pattern.")
