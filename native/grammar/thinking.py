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
        """If this piece would complete the tag: what follows the tag in it."""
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
        self._spent = 0
        self._recent: deque[int] = deque(maxlen=len(budget.closing))
        self._text = codecs.getincrementaldecoder("utf-8")("replace")

    def accept(self, token: int) -> None:
        self._recent.append(token)
        self._text.decode(self._vocabulary.piece(token, special=False))
        self._spent += self.is_open
        tag = self._closing if self.is_open else self._opening
        if tag is not None and tag.read(self._vocabulary.piece(token, special=True)) is not None:
            self.is_open = not self.is_open
            self._recent.clear()

    def _tag(self, tokens: tuple[int, ...]) -> Tag | None:
        """The model may write a tag in other tokens than these. SentencePiece puts a space before them."""
        spelling = b"".join(self._vocabulary.piece(token, special=True) for token in tokens)
        return Tag(spelling.strip() or spelling) if spelling else None

    def forced_token(self) -> int | None:
        """The next token of the closing marker once the budget is spent, but not inside a character."""
        closing = self._budget.closing
        if not (self.is_open and closing and self._spent >= self._budget.tokens):
            return None
        # A character has at most three bytes to go; bytes that never complete one must not hold the thought open.
        if self._text.getstate()[0] and self._spent < self._budget.tokens + 3:
            return None
        begun = next((count for count in range(len(closing) - 1, 0, -1) if self._ends_with(closing[:count])), 0)
        return closing[begun]

    def _ends_with(self, tokens: tuple[int, ...]) -> bool:
        return tuple(self._recent)[-len(tokens) :] == tokens
