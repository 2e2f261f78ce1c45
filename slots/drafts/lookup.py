"""Drafts from a request's own text."""

from array import array
from collections.abc import Iterator, Sequence

# A match is of the last kind whose length it reaches. Each kind has a rate of its own, learnt within the request.
MATCH_TOKENS = (1, 2, 3, 5, 8, 16)
_FIRST_RATES = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9)
_LEARNING_RATE = 0.125
_SEARCHED_TOKENS = 16384
_TOKEN_BYTES = array("I").itemsize
_KIND_OF = [max(sum(length <= matched for length in MATCH_TOKENS) - 1, 0) for matched in range(MATCH_TOKENS[-1] + 1)]


class Lookup:
    """Guesses a request's next tokens by n-gram lookup: whatever followed the last time its text ended as it does now.

    It learns from every token that it sees drawn, drafted or not, so finding out whether drafts pay costs no step.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens  # the slot's own, which grow
        self._text = bytearray()
        self._rates = list(_FIRST_RATES)
        self._source = self._matched = 0  # where the guess for the next token is, and how many tokens before it match

    def catch_up(self) -> None:
        seen = len(self._text) // _TOKEN_BYTES
        self._text += array("I", self._tokens[seen:])
        for token in self._tokens[seen:]:
            if not self._matched:
                break
            is_right, kind = self._tokens[self._source] == token, _kind(self._matched)
            self._rates[kind] += _LEARNING_RATE * (is_right - self._rates[kind])
            self._source, self._matched = self._source + 1, self._matched + 1 if is_right else 0
        if not self._matched and seen < len(self._tokens):
            self._search()

    @property
    def first_chance(self) -> float:
        return self._rates[_kind(self._matched)] if self._matched else 0.0

    def chances(self) -> Iterator[float]:
        """Yields the chance that the draft is right up to its first token, its second, and so on."""
        chance, matched = 1.0, self._matched
        while matched:
            chance *= self._rates[_kind(matched)]
            matched += 1
            yield chance

    def draft(self, count: int) -> Sequence[int]:
        """A match that overlaps the text's end is a loop, and goes round again."""
        known = list(self._tokens[self._source : self._source + count])
        return (known * -(-count // len(known)))[:count]

    def _search(self) -> None:
        text = self._text
        start, end = max(len(text) - _SEARCHED_TOKENS * _TOKEN_BYTES, 0), len(text) - _TOKEN_BYTES
        for length in MATCH_TOKENS:
            ending = text[-length * _TOKEN_BYTES :]
            at = text.rfind(ending, start, end)
            while at > 0 and at % _TOKEN_BYTES:  # the bytes of two neighbours may spell a third token
                at = text.rfind(ending, start, at + len(ending) - 1)
            if at < 0:
                return
            end = at + len(ending)
            self._source, self._matched = end // _TOKEN_BYTES, length


def _kind(matched: int) -> int:
    return _KIND_OF[min(matched, MATCH_TOKENS[-1])]
