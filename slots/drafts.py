"""Speculative decoding: which tokens to draft for a request, and how many of them a step should verify."""

import heapq
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from statistics import median_low

# A match is of the last kind whose length it reaches. Each kind has a rate of its own, learnt within the request.
MATCH_TOKENS = (1, 2, 3, 5, 8, 16)
_FIRST_RATES = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9)
_LEARNING_RATE = 0.125
_RESTING_TOKENS = 64
_SEARCHED_TOKENS = 16384
_TOKEN_BYTES = array("I").itemsize
_KIND_OF = [max(sum(length <= matched for length in MATCH_TOKENS) - 1, 0) for matched in range(MATCH_TOKENS[-1] + 1)]


class Drafter:
    """Guesses a request's next tokens by n-gram lookup: whatever followed the last time its text ended as it does now.

    It learns from every token that it sees drawn, drafted or not, so finding out whether drafts pay costs no step.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens  # the slot's own, which grow
        self._text = bytearray()
        self._rates = list(_FIRST_RATES)
        self._source = self._matched = 0  # where the guess for the next token is, and how many tokens before it match
        self._rests_until = 0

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

    def rest(self) -> None:
        """Stops guessing for a while, for a request that cannot use even right guesses."""
        self._rests_until = len(self._tokens) + _RESTING_TOKENS

    def chances(self) -> Iterator[float]:
        """Yields the chance that the draft is right up to its first token, its second, and so on."""
        chance, matched = 1.0, self._matched
        while matched and len(self._tokens) >= self._rests_until:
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


MOST_DRAFT_TOKENS = 15
_MARGIN = 1.2  # estimates are rough, and a wasted draft slows the neighbours too
_STEPS_BETWEEN_PLAIN_ONES = 48
_DECAY = 0.99  # per step, so a price that has stopped all drafting drifts back to the guess and is tried again
_TOKENS_PER_WEIGHT_READ = 4  # the guess: reading the weights takes as long as so many tokens' arithmetic


class DraftBudget:
    """Weighs drafted tokens' chances against their measured price, which holds for one count of users."""

    def __init__(self) -> None:
        self._users = 0
        self._plain_seconds: deque[float] = deque(maxlen=3)
        self._steps_since_plain = 0
        self._extra_steps = self._drafted_tokens = 0.0

    def record(self, users: int, drafted_tokens: int, seconds: float) -> None:
        """Learns what a drafted token costs. Steps with prefill are left out: their time would hide it."""
        if users != self._users:
            self._users, self._extra_steps, self._drafted_tokens = users, 0.0, 0.0
            self._plain_seconds.clear()
        self._extra_steps *= _DECAY
        self._drafted_tokens *= _DECAY
        if not drafted_tokens:
            self._plain_seconds.append(max(seconds, 1e-9))
            self._steps_since_plain = 0
        else:
            extra_steps = seconds / median_low(self._plain_seconds) - 1
            self._extra_steps += min(max(extra_steps, 0), drafted_tokens)  # a step that was held up says little
            self._drafted_tokens += drafted_tokens
            self._steps_since_plain += 1

    def may_pay(self, users: int) -> bool:
        """Even looking for drafts takes time. A plain step is also due whenever its measurement is missing or old."""
        is_measured = users == self._users and self._steps_since_plain < _STEPS_BETWEEN_PLAIN_ONES
        return is_measured and self._price * users * _MARGIN < 1

    @property
    def _price(self) -> float:
        """A drafted token adds this fraction of a plain step. The guess counts as one measurement."""
        return (self._extra_steps + 1) / (self._drafted_tokens + self._users + _TOKENS_PER_WEIGHT_READ)

    def allot(self, chances: Sequence[Iterator[float]], most_tokens: int) -> list[int]:
        """Returns each user's count. The likeliest tokens go first, while one more raises the tokens per second."""
        price, counts = self._price, [0] * len(chances)
        offers = (zip(islice(own, MOST_DRAFT_TOKENS), repeat(user)) for user, own in enumerate(chances))
        expected_tokens, steps = float(self._users), 1.0
        for chance, user in islice(heapq.merge(*offers, reverse=True), most_tokens):
            if chance / price < _MARGIN * expected_tokens / steps:
                break
            counts[user] += 1
            expected_tokens, steps = expected_tokens + chance, steps + price
        return counts
