"""Counts who holds each window page or recurrent state."""

from collections import Counter
from collections.abc import Iterable
from heapq import heappop, heappush

from manyslot.slots.events import Usage


class Stock:
    """Running sequences and saves use a number, and snapshots keep it. It is free once nobody does either."""

    def __init__(self, numbers: range = range(0), item_bytes: int = 0) -> None:
        self.size, self.item_bytes = len(numbers), item_bytes
        self.free = list(numbers)  # a heap, since a runner commits memory up to the highest number ever used
        self.users: Counter[int] = Counter()
        self.keepers: Counter[int] = Counter()

    @property
    def available(self) -> int:
        """So many are free, or would be without the snapshots."""
        return self.size - len(self.users)

    @property
    def usage(self) -> Usage:
        return Usage(self.size, len(self.users), self.available - len(self.free))

    @property
    def cached_bytes(self) -> int:
        return (self.available - len(self.free)) * self.item_bytes

    def allocate(self, holders: Counter[int]) -> int:
        """`holders` is `users` or `keepers`, here and in `release`."""
        holders[number := heappop(self.free)] = 1
        return number

    def release(self, holders: Counter[int], numbers: Iterable[int]) -> list[int]:
        """Returns those that are free now."""
        freed = []
        for number in numbers:
            holders[number] -= 1
            if not holders[number]:
                del holders[number]
                if number not in self.users and number not in self.keepers:
                    heappush(self.free, number)
                    freed.append(number)
        return freed
