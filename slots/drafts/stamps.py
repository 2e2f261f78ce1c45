"""Says which pages hold a drafter's KV for a slot's tokens. The target fills and reuses pages without telling it."""

from manyslot.slots.cache.page_pool import pages_for
from manyslot.slots.runner import PAGE_TOKENS
from manyslot.slots.slot import Slot


class Stamps:
    """A page that the drafter has filled bears a hash of all the tokens up to its end. A collision costs only time."""

    def __init__(self) -> None:
        self._stamps: dict[int, int] = {}
        self._hashes: dict[Slot, list[int]] = {}

    def hash_of(self, slot: Slot, pages: int) -> int:
        """The hash stands for the slot's scope, and for the tokens of its first so many pages."""
        hashes = self._hashes.setdefault(slot, [hash(slot.request.cache_scope)])
        for end in range(len(hashes) * PAGE_TOKENS, pages * PAGE_TOKENS + 1, PAGE_TOKENS):
            hashes.append(hash((hashes[-1], slot.tokens[end - PAGE_TOKENS : end].tobytes())))
        return hashes[pages]

    def holds(self, slot: Slot, index: int) -> bool:
        return self._stamps.get(slot.pages[index]) == self.hash_of(slot, index + 1)

    def erase(self, slot: Slot, start: int, end: int) -> None:
        """Precedes a write to these positions."""
        for page in slot.pages[start // PAGE_TOKENS : pages_for(end)]:
            self._stamps.pop(page, None)

    def stamp(self, slot: Slot, start: int, end: int) -> None:
        """The KV of these positions has become right, as that of their first page's earlier ones was."""
        for index in range(start // PAGE_TOKENS, end // PAGE_TOKENS):
            self._stamps[slot.pages[index]] = self.hash_of(slot, index + 1)

    def forget(self, slot: Slot) -> None:
        self._hashes.pop(slot, None)
