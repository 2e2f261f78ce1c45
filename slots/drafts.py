"""How many drafted tokens a step should check, from what they have cost and how likely each is."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from statistics import median_low

MOST_DRAFT_TOKENS = 15
_MARGIN = 1.2  # estimates are rough, and a wasted draft slows the neighbours too
_STEPS_BETWEEN_PLAIN_ONES = 48
_MEMORY = 0.99  # a step, so a price that has stopped all drafting drifts back to the guess and is tried again
_TOKENS_IN_A_WEIGHT_READ = 4  # the guess: reading the weights takes as long as so many tokens' arithmetic


class DraftBudget:
    """Prices hold for one count of users, as shares of the step that they take without drafts."""

    def __init__(self) -> None:
        self._users = 0
        self._plain_seconds: deque[float] = deque(maxlen=3)
        self._steps_since_plain = 0
        self._extra_steps = self._drafted_tokens = 0.0

    def record(self, users: int, drafted_tokens: int, seconds: float) -> None:
        """Of a step without prompts."""
        if users != self._users:
            self._users, self._extra_steps, self._drafted_tokens = users, 0.0, 0.0
            self._plain_seconds.clear()
        self._extra_steps *= _MEMORY
        self._drafted_tokens *= _MEMORY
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
        """Of a drafted token. The guess counts as one measurement."""
        return (self._extra_steps + 1) / (self._drafted_tokens + self._users + _TOKENS_IN_A_WEIGHT_READ)

    def share_out(self, chances: Sequence[Iterator[float]], most_tokens: int) -> list[int]:
        """Each user's count. The likeliest tokens go first, for as long as one more raises the tokens a second."""
        price, counts = self._price, [0] * len(chances)
        offers = (zip(islice(own, MOST_DRAFT_TOKENS), repeat(user)) for user, own in enumerate(chances))
        expected_tokens, steps = float(self._users), 1.0
        for chance, user in islice(heapq.merge(*offers, reverse=True), most_tokens):
            if chance / price < _MARGIN * expected_tokens / steps:
                break
            counts[user] += 1
            expected_tokens, steps = expected_tokens + chance, steps + price
        return counts
