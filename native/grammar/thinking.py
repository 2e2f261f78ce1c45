"""A reply's thoughts: finds their tags, counts their tokens, and forces their end when the budget is spent."""

import codecs
from collections import deque

from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.slots.request import ThinkingBudget


class Tag:
    """Looks for a tag in a text that comes piece by piece, wherever the pieces' edges fall."""

    def __init__(self, spelling: bytes) -> None:
        self._spelling, self._tail = spelling, b""

    def rest(self, piece: bytes) -> bytes | None:
        """Returns what follows the tag in this piece, if the piece would complete it."""
        _, found, rest = (self._tail + piece).partition(self._spelling)
        return rest if found else None

    def read(self, piece: bytes) -> bytes | None:
        rest = self.rest(piece)
        self._tail = (self._tail + piece)[-len(self._spelling) :] if rest is None else b""
        return rest


class Thinking:
    def __init__(self, budget: ThinkingBudget, vocabulary: Vocabulary) -> None:
        self.is_open = budget.already_open
        self._budget, self._vocabulary = budget, vocabulary
        self._opening, self._closing = self._tag(budget.opening), self._tag(budget.closing)
        self._call = Tag(budget.call_opening.encode()) if budget.call_opening else None
        self._spent = self._message_said = 0
        self._recent: deque[int] = deque(maxlen=len(budget.closing))
        self._text = codecs.getincrementaldecoder("utf-8")("replace")

    def accept(self, token: int) -> None:
        self._message_said += self._is_spent() and self._owes_message()
        self._recent.append(token)
        self._text.decode(self._vocabulary.piece(token, special=False))
        self._spent += self.is_open
        tag = self._closing if self.is_open else self._opening
        piece = self._vocabulary.piece(token, special=True)
        if self._call is not None and self._call.read(piece) is not None:
            self.is_open, self._opening = False, None
        elif tag is not None and tag.read(piece) is not None:
            self.is_open = not self.is_open
            self._recent.clear()
            self._message_said = 0

    def _tag(self, tokens: tuple[int, ...]) -> Tag | None:
        """The model may write a tag in other tokens than these. SentencePiece puts a space before them."""
        spelling = b"".join(self._vocabulary.piece(token, special=True) for token in tokens)
        return Tag(spelling.strip() or spelling) if spelling else None

    def forced_token(self) -> int | None:
        """Once the budget is spent, this is the next token of its message, and then of the closing tag."""
        if not self._is_spent():
            return None
        if self._owes_message():
            return self._budget.message[self._message_said]
        return self._budget.closing[self._closing_said()]

    def _is_spent(self) -> bool:
        """A character is finished first. It has at most three bytes to go, so stray bytes cannot keep thoughts open."""
        grace = 3 if self._text.getstate()[0] and not self._message_said else 0
        return self.is_open and bool(self._budget.closing) and self._spent >= self._budget.tokens + grace

    def _owes_message(self) -> bool:
        """A model that has begun the closing tag by itself is not interrupted."""
        return self._message_said < len(self._budget.message) and bool(self._message_said or not self._closing_said())

    def _closing_said(self) -> int:
        closing, recent = self._budget.closing, tuple(self._recent)
        return next((count for count in range(len(closing) - 1, 0, -1) if recent[-count:] == closing[:count]), 0)
