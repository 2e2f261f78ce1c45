"""Reads text that arrives in pieces. Each method is a generator that yields while it needs more.

No method decides anything that later text could change, so the result never depends on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator
from typing import Final, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_IN_STRING: Final = re.compile(r'["\\]')
_IN_BRACKETS: Final = re.compile(r'["{}\[\]]')


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self._tentative: list[str] | None = None

    def attempt(self, reading: Reading[bool]) -> Reading[bool]:
        """Puts back what `reading` has read, if it fails before a `commit`."""
        self._tentative = []
        if not (succeeded := (yield from reading)):
            self.unread = "".join(self._tentative or ()) + self.unread
        self.commit()
        return succeeded

    def commit(self) -> None:
        self._tentative = None

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        if self._tentative is not None:
            self._tentative.append(taken)
        return taken

    def peek(self) -> Reading[str]:
        """Returns the next character, or nothing at the end."""
        while not self.unread and not self.ended:
            yield
        return self.unread[:1]

    def skip_blank(self) -> Reading[None]:
        while (yield from self.peek()).isspace():
            self.take(len(self.unread) - len(self.unread.lstrip()))

    def accept(self, literal: str) -> Reading[bool]:
        """Reads blank space and `literal` if they come next; otherwise nothing."""
        while len(ahead := self.unread.lstrip()) < len(literal) and literal.startswith(ahead) and not self.ended:
            yield
        if ahead.startswith(literal):
            self.take(len(self.unread) - len(ahead) + len(literal))
        return ahead.startswith(literal)

    def skip_closing(self, marker: str) -> Reading[None]:
        """Reads `marker` if it comes next, or as much of it as a token limit has left."""
        if not (yield from self.accept(marker)) and self.ended and marker.startswith(self.unread.lstrip()):
            self.take(len(self.unread))

    def rest(self, sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            sink(self.take(len(self.unread)))

    def until(self, marker: str, sink: Sink, *, trim: bool = True) -> Reading[bool]:
        """Passes on the text before `marker`, which stays unread. `trim` leaves blank space before it unread too."""
        while (found := self.unread.find(marker)) < 0:
            if self.ended:
                sink(self.take(len(self.unread)))
                return False
            safe = len(self.unread)
            partial = self.unread.find(marker[0], max(0, safe - len(marker) + 1))
            while partial >= 0 and not marker.startswith(self.unread[partial:]):
                partial = self.unread.find(marker[0], partial + 1)
            if partial >= 0:
                safe = partial
            sink(self.take(len(self.unread[:safe].rstrip()) if trim else safe))
            yield
        sink(self.take(len(self.unread[:found].rstrip()) if trim else found))
        return True

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Passes on one string, object or list as it arrives. Only its nesting is checked. False if it never ends."""
        yield from self.skip_blank()
        if (yield from self.peek()) not in ('"', "{", "["):
            return False
        depth, in_string = 0, False
        while (yield from self.peek()):
            found = (_IN_STRING if in_string else _IN_BRACKETS).search(self.unread)
            sink(self.take(found.end() if found else len(self.unread)))
            if found is None:
                continue
            if found[0] == "\\":
                yield from self.peek()
                sink(self.take(1))
            elif found[0] == '"':
                in_string = not in_string
            else:
                depth += 1 if found[0] in "{[" else -1
            if depth == 0 and not in_string:
                return True
        return False
