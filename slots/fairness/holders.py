"""Finds who holds most of something that has run out: slots, pages or places in the queue."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

from manyslot.slots.request import Claim

Item = TypeVar("Item")
_USER_DEPTH = 3  # below the tier and the key


class Holding(NamedTuple, Generic[Item]):
    item: Item
    claim: Claim
    arrival: int
    amount: int = 1
    may_go: bool = True


def in_turn(holdings: Iterable[Holding[Item]]) -> list[Holding[Item]]:
    """Sorts by priority, then by arrival, but every request's first prompt comes before any request's second."""
    earlier: Counter[int | None] = Counter()
    ranked = []
    for holding in sorted(holdings, key=lambda holding: holding.arrival):
        ranked.append((holding.claim.priority, earlier[holding.claim.group], holding.arrival, holding))
        earlier[holding.claim.group] += holding.claim.group is not None
    return [holding for *_, holding in sorted(ranked)]


def _path(claim: Claim, arrival: int) -> tuple[Hashable, ...]:
    return claim.is_flex, claim.key, claim.user, (arrival,) if claim.group is None else claim.group


class Holders(Generic[Item]):
    """Sums holdings by tier, key, user and request."""

    def __init__(self, holdings: Iterable[Holding[Item]] = (), depth: int = 0) -> None:
        self.amount = self.count = 0
        self._depth = depth
        self._parts: dict[Hashable, Holders[Item]] = {}
        self._offers: dict[int, tuple[Holding[Item], list[Holders[Item]]]] = {}  # by place in turn
        for place, holding in enumerate(in_turn(holdings) if holdings else ()):
            nodes = [self]
            for name in _path(holding.claim, holding.arrival):
                if name not in (parts := nodes[-1]._parts):
                    parts[name] = Holders(depth=len(nodes))
                nodes.append(parts[name])
            for node in nodes:
                node.amount, node.count = node.amount + holding.amount, node.count + 1
                if holding.may_go:
                    node._offers[place] = holding, nodes

    def take(self) -> Item | None:
        """Takes flex first. Of the key that holds most, and of its user who does, it takes the last in turn."""
        if not self._offers:
            return None
        if self._depth < _USER_DEPTH:
            return (self._flex() or self._largest_part(least_count=1) or self).take()
        place = next(reversed(self._offers))
        holding, nodes = self._offers[place]
        for node in nodes:
            node.amount, node.count = node.amount - holding.amount, node.count - 1
            del node._offers[place]
        return holding.item

    def take_for(self, claim: Claim, amount: int, times_more: int) -> Item | None:
        """Takes from flex, or from a key, user or request with several holdings and over `times_more` times what the
        claimant's would have with `amount` added."""
        tier, *names = _path(claim, arrival=-1)
        if not tier and (flex := self._flex()):
            return flex.take()
        node = self._parts.get(tier)
        for name in names:
            if not node:
                break
            own, rival = node._parts.get(name), node._largest_part(least_count=2)
            if rival and rival.amount > times_more * (amount + (own.amount if own else 0)):
                last, _ = rival._offers[next(reversed(rival._offers))]
                if node._depth < _USER_DEPTH or claim.priority <= last.claim.priority:
                    return rival.take()
            node = own
        return None

    def _flex(self) -> "Holders[Item] | None":
        flex = None if self._depth else self._parts.get(True)
        return flex if flex and flex._offers else None

    def _largest_part(self, least_count: int) -> "Holders[Item] | None":
        parts = (part for part in self._parts.values() if part._offers and part.count >= least_count)
        return max(parts, key=lambda part: (part.amount, next(reversed(part._offers))), default=None)
