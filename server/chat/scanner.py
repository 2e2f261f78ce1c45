"""Reads text that arrives in pieces. Each method is a generator that yields while it needs more.

No method decides anything that later text could change, so the result never depends on where the pieces were cut.
Only a short window of the text is ever searched or copied, so the time is in proportion to the length.
"""

import re
from collections import deque
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import Final, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

WINDOW_CHARACTERS: Final = 1024
_BLANK: Final = re.compile(r"\s*")
_IN_STRING: Final = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_IN_BRACKETS: Final = re.compile(rf'(?:[^"{{}}\[\]]++|"{_IN_STRING.pattern}")*+', re.DOTALL)


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._window = ""
        self._backlog: deque[str] = deque()  # what follows the window
        self._tentative: list[str] | None = None

    def feed(self, text: str) -> None:
        self._backlog.extend(text[at : at + WINDOW_CHARACTERS] for at in range(0, len(text), WINDOW_CHARACTERS))

    def attempt(self, reading: Reading[T]) -> Reading[T]:
        """Puts back what `reading` has read, if it fails before a `commit`."""
        outer, self._tentative = self._tentative, []
        result = yield from reading
        if self._tentative is not None:
            if not result:
                self._put_back(self._tentative)
            elif outer is not None:
                outer += self._tentative
            self._tentative = outer
        return result

    def commit(self) -> None:
        self._tentative = None

    def take(self, count: int) -> str:
        """Reads what `peek` or `ahead` has returned."""
        taken, self._window = self._window[:count], self._window[count:]
        if self._tentative is not None:
            self._tentative.append(taken)
        return taken

    def peek(self) -> Reading[str]:
        """Returns the next character, or nothing at the end."""
        if not self._window:
            yield from self._more()
        return self._window[:1]

    def ahead(self, *literals: str) -> Reading[str]:
        """Returns the longest of `literals` that comes next, or nothing. It stays unread."""
        while _may_become(self._window, literals) and (yield from self._more()):
            pass
        return max(filter(self._window.startswith, literals), key=len, default="")

    def accept(self, *literals: str) -> Reading[str]:
        """Reads blank space and the longest of `literals`, if they come next; otherwise nothing."""
        if (yield from self.peek()).isspace():
            return (yield from self.attempt(self._after_blank(literals)))
        return self.take(len((yield from self.ahead(*literals))))

    def span(self, pattern: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Passes on a run of characters. `pattern` matches such a run of any length."""
        while (yield from self.peek()) and (found := pattern.match(self._window)) and found.end():
            sink(self.take(found.end()))

    def skip_blank(self, sink: Sink = str) -> Reading[None]:
        return self.span(_BLANK, sink)

    def skip_closing(self, marker: str) -> Reading[bool]:
        """Reads `marker` if it comes next, or as much of it as a token limit has left."""
        return bool((yield from self.accept(marker)) or (yield from self.attempt(self._cut_short(marker))))

    def rest(self, sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            sink(self.take(len(self._window)))

    def until(self, markers: tuple[str, ...], sink: Sink, *, trim: bool = True) -> Reading[str]:
        """Passes on the text before the first marker, and returns that, or nothing at the end.

        The marker stays unread. `trim` leaves blank space before it unread too.
        """
        search, has_more = _any_of(markers).search, True
        blank: list[str] = []  # held outside the window, since it may be long
        while True:
            found = search(self._window)
            undecided = _start_of_partial(self._window, markers) if has_more else len(self._window)
            safe = min(found.start(), undecided) if found else undecided
            is_last = not (found or has_more)
            text = len(self._window[:safe].rstrip()) if trim and not is_last else safe
            if text or is_last:
                if self._tentative is not None:
                    self._tentative += blank
                sink("".join(blank) + self.take(text))
                blank = []
            if is_last:
                return ""
            if safe > text:
                blank.append(self._window[: safe - text])
                self._window = self._window[safe - text :]
            if found and safe < undecided:
                self._put_back(blank)
                return found[0]
            has_more = yield from self._more()

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Passes on one string, object or list as it arrives. Only its nesting is checked. False if it never ends."""
        yield from self.skip_blank()
        if (yield from self.peek()) not in ('"', "{", "["):
            return False
        depth, in_string = 0, False
        while character := (yield from self.peek()):
            sink(self.take(1))
            if in_string and character == "\\":
                yield from self.peek()
                sink(self.take(1))
            elif character == '"':
                in_string = not in_string
            elif not in_string:
                depth += (character in "{[") - (character in "}]")
            if depth == 0 and not in_string:
                return True
            if run := (_IN_STRING if in_string else _IN_BRACKETS).match(self._window):
                sink(self.take(run.end()))
        return False

    def _more(self) -> Reading[bool]:
        while not self._backlog:
            if self.ended:
                return False
            yield
        self._window += self._backlog.popleft()
        return True

    def _put_back(self, pieces: list[str]) -> None:
        if any(pieces):
            self._backlog.extendleft(filter(None, reversed([*pieces, self._window])))
            self._window = ""

    def _after_blank(self, literals: tuple[str, ...]) -> Reading[str]:
        yield from self.skip_blank()
        return self.take(len((yield from self.ahead(*literals))))

    def _cut_short(self, marker: str) -> Reading[bool]:
        yield from self.skip_blank()
        yield from self.ahead(marker)  # leaves a beginning of the marker in the window only if the text ends there
        return marker.startswith(self.take(len(self._window)))


@lru_cache(maxsize=256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")


def _may_become(text: str, literals: tuple[str, ...]) -> bool:
    return any(len(text) < len(literal) and literal.startswith(text) for literal in literals)


def _start_of_partial(text: str, markers: tuple[str, ...]) -> int:
    """Finds the first place from which the rest of `text` may still become a marker."""
    first = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        if 0 <= at < first:
            first = at
    return first
