"""Weighs drafted tokens' chances against what the model takes to verify them."""

import heapq
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice, repeat
from statistics import median_low

from manyslot.slots.drafts import MOST_DRAFT_TOKENS

MARGIN = 1.2  # estimates are rough, and a wasted draft slows the neighbours too
_STEPS_BETWEEN_PLAIN_ONES = 48
_DECAY = 0.99  # per step, so a price that has stopped all drafting drifts back to the guess and is tried again
_TOKENS_PER_WEIGHT_READ = 4  # the guess: reading the weights takes as long as so many tokens' arithmetic


class DraftBudget:
    """Costs are counted in plain steps, which are those without drafts or prefill. Each count of users has its own."""

    def __init__(self) -> None:
        self._users = 0
        self._plain_seconds: deque[float] = deque(maxlen=3)
        self._steps_since_plain = 0
        self._spent: dict[int, tuple[float, float]] = {}  # so many extra steps on so many drafted tokens

    def record(self, users: int, drafted_tokens: int, seconds: float) -> None:
        """Learns what a drafted token costs. Steps with prefill are left out: their time would hide it."""
        if users != self._users:
            self._users = users
            self._plain_seconds.clear()
        if drafted_tokens:
            extra_steps = min(max(seconds / self.step_seconds - 1, 0), drafted_tokens)  # a held-up step says little
            self._steps_since_plain += 1
        else:
            self._plain_seconds.append(max(seconds, 1e-9))
            extra_steps = self._steps_since_plain = 0
        steps, tokens = self._spent.get(users, (0, 0))
        self._spent[users] = steps * _DECAY + extra_steps, tokens * _DECAY + drafted_tokens

    def may_pay(self, users: int) -> bool:
        """Even looking for drafts takes time. A plain step is also due whenever its measurement is missing or old."""
        is_measured = users == self._users and self._steps_since_plain < _STEPS_BETWEEN_PLAIN_ONES
        return is_measured and self.least_chance(users) < 1

    def least_chance(self, users: int) -> float:
        """A step's first drafted token pays only if it is so likely."""
        return self.price(users) * users * MARGIN

    @property
    def step_seconds(self) -> float:
        return median_low(self._plain_seconds)

    def price(self, users: int) -> float:
        """A drafted token adds this fraction of a plain step. The guess counts as one measurement."""
        steps, tokens = self._spent.get(users, (0, 0))
        return (steps + 1) / (tokens + users + _TOKENS_PER_WEIGHT_READ)

    def allot(self, chances: Sequence[Iterable[float]], most_tokens: int) -> list[int]:
        """Returns each user's count. The likeliest tokens go first, while one more raises the tokens per second."""
        price, counts = self.price(self._users), [0] * len(chances)
        offers = (zip(islice(own, MOST_DRAFT_TOKENS), repeat(user)) for user, own in enumerate(chances))
        expected_tokens, steps = float(self._users), 1.0
        for chance, user in islice(heapq.merge(*offers, reverse=True), most_tokens):
            if chance / price < MARGIN * expected_tokens / steps:
                break
            counts[user] += 1
            expected_tokens, steps = expected_tokens + chance, steps + price
        return counts
