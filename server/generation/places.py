"""Counts the places in the queue that each client holds, and picks those to give up when it is full."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator

from manyslot.server.generation.choice import Choice
from manyslot.slots.fairness.holders import Holders, Holding
from manyslot.slots.request import Claim


def _branches(claim: Claim) -> Iterator[tuple[tuple[Hashable, ...], Hashable]]:
    path = claim.is_flex, claim.key, claim.user, *([] if claim.group is None else [claim.group])
    return ((path[:depth], name) for depth, name in enumerate(path))


class Places:
    def __init__(self) -> None:
        self._counts: dict[tuple[Hashable, ...], Counter[Hashable]] = {}  # of tiers, keys, users and requests

    def count(self, claim: Claim, places: int) -> None:
        for parent, name in _branches(claim):
            counts = self._counts.get(parent) or self._counts.setdefault(parent, Counter())
            counts[name] += places
            if not counts[name]:
                del counts[name]
            if not counts:
                del self._counts[parent]

    def of_request(self, claim: Claim) -> int:
        """Counts only for a request with several prompts or choices."""
        return self._counts.get((claim.is_flex, claim.key, claim.user), Counter())[claim.group]

    def has_key(self, key: str) -> bool:
        return (False, key) in self._counts or (True, key) in self._counts

    def to_give_up(self, choices: Collection[Choice], claim: Claim, free: int, wanted: int) -> list[Choice]:
        """Picks choices that have not started, until `wanted` places are free or nobody has more than `claim` would."""
        if not self._has_rival(claim, free + 1):  # the usual case under a flood, which must stay cheap
            return []
        holders = Holders(self._holdings(choices))
        given_up: list[Choice] = []
        for places in range(free + 1, wanted + 1):
            if not (choice := holders.take_for(claim, places, times_more=1)):
                break
            given_up.append(choice)
        return given_up

    def _has_rival(self, claim: Claim, places: int) -> bool:
        if not claim.is_flex and (True,) in self._counts:
            return True
        branches = _branches(claim._replace(group=claim.group or -1))
        siblings = ((self._counts.get(parent), name) for parent, name in branches if parent)
        return any(counts and max(counts.values()) > counts[name] + places for counts, name in siblings)

    def _holdings(self, choices: Collection[Choice]) -> Iterator[Holding[Choice]]:
        """A request that is under way keeps one place, so it never fails for another's sake."""
        seen = set()
        for choice in choices:
            generation, request = choice.generation, choice.request
            is_kept = generation not in seen and any(each.slot >= 0 for each in generation.choices)
            seen.add(generation)
            yield Holding(choice, request.claim, request.id, may_go=choice.slot < 0 and not is_kept)
