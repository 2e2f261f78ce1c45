"""Counts the tokens computed for each API key, and within a key for each user. The least served goes first.

This is the Virtual Token Counter (arXiv 2401.00588) on two levels, with a bound on credit and debt. Cached tokens are
free. An account lasts only while it has open requests. A user's tokens also count for its key, so a key gains nothing
by inventing users.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from itertools import count

# No account is further than this ahead of its siblings' clock, or behind it: an hour of chatting buys no hour alone.
MOST_LEAD_TOKENS = 4096
_HEAD_START_TOKENS = 512  # of a new account, so that a short prompt goes before a backlog
_TOKENS_PER_HELD_SLOT = 16  # stands for the work to come, so that slots which free together go to several clients

Standing = tuple[float, int]
_turns = count()


class Share:
    """A node in the tree of tier, key, user and request. It counts the requests below it."""

    def __init__(self, name: Hashable = None, parent: "Share | None" = None) -> None:
        self.name, self.parent = name, parent
        self.children: dict[Hashable, Share] = {}
        self.turn = next(_turns)
        self.open = self.waiting = self.held = 0
        self.displaced = 0  # of those waiting
        self.tokens = parent.clock - _HEAD_START_TOKENS * bool(parent.children) if parent else 0.0
        self.clock: float = 0.0  # the `tokens` that each child would have under perfectly even service
        self.holding: dict[Share, None] = {}  # the children that hold a slot, so at most -np of them
        # The others that wait, best first. Nothing is computed for them, so their order stays as it is.
        self._unserved: list[tuple[Standing, Share]] = []
        self._listed_as: Standing | None = None

    @property
    def standing(self) -> Standing:
        """The lowest gets the next slot. An answer that was cut off goes on while its pages are still cached."""
        if self.displaced and not self.held:
            return -math.inf, self.turn
        return self.tokens + _TOKENS_PER_HELD_SLOT * self.held, self.turn

    def may_displace(self, sibling: "Share") -> bool:
        assert self.parent
        return self.tokens <= max(sibling.tokens, self.parent.clock)

    def unserved(self) -> Iterator["Share"]:
        return (child for _, child in self._unserved)

    def charge(self, tokens: int) -> None:
        if not (parent := self.parent):
            return
        self.tokens = max(self.tokens, parent.clock - MOST_LEAD_TOKENS) + tokens
        if len(parent.children) > 1:
            parent.clock = max(parent.clock + tokens / len(parent.children), self.tokens - MOST_LEAD_TOKENS)
        else:  # what nobody else wanted is no debt
            parent.clock = max(parent.clock, self.tokens)

    def count(self, *, open: int = 0, waiting: int = 0, held: int = 0, displaced: int = 0) -> None:
        """Adds to its counts, and to those of its ancestors."""
        self.open, self.waiting, self.held = self.open + open, self.waiting + waiting, self.held + held
        self.displaced += displaced
        if not (parent := self.parent):
            return
        if self._listed_as:
            del parent._unserved[bisect_left(parent._unserved, (self._listed_as,))]
        self._listed_as = self.standing if self.waiting and not self.held else None
        if self._listed_as:
            insort(parent._unserved, (self._listed_as, self))
        if self.held:
            parent.holding[self] = None
        else:
            parent.holding.pop(self, None)
        if not self.open:
            del parent.children[self.name]
        parent.count(open=open, waiting=waiting, held=held, displaced=displaced)

    def child(self, name: Hashable) -> "Share":
        if name not in self.children:
            self.children[name] = Share(name, self)
        return self.children[name]


class Group(Share):
    """The prompts of one HTTP request. A client's groups take turns, a prompt each, within each priority."""

    def __init__(self, name: Hashable = None, parent: Share | None = None, priority: int = 0) -> None:
        super().__init__(name, parent)
        self.priority = priority

    @property
    def standing(self) -> Standing:
        return self.priority, self.turn

    def may_displace(self, sibling: Share) -> bool:
        return self.priority <= sibling.standing[0]

    def end_turn(self) -> None:
        self.turn = next(_turns)
