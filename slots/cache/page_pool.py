"""The pool of KV pages, whose full pages double as the prefix cache."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from manyslot.slots.runner import PAGE_TOKENS, Runner


@dataclass(eq=False, slots=True)
class Prefix:
    """A run of whole pages' tokens. Its key is the prefix before it, or the scope, and its last page's tokens."""

    key: "tuple[Prefix | bytes, bytes]"
    # Requests that generate the same tokens side by side each have a copy. Merging them would free a page on paper
    # that a runner which caches by sequence still occupies.
    copies: "list[SharedPage]" = field(default_factory=list)


@dataclass(eq=False, slots=True)
class SharedPage:
    """A full page, never written again. Whoever holds it also holds its parent."""

    page: int
    prefix: Prefix
    parent: "SharedPage | None"
    first_position: int
    sequence: int  # computed it, and stays with the runner for as long as the page does
    references: int = 1
    children: int = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    def __init__(self, runner: Runner, on_eviction: Callable[[Prefix], None] | None = None) -> None:
        self._runner, self._on_eviction = runner, on_eviction
        self.size = runner.pool_pages
        self.releases = 0
        # A stack, so that memory already touched is used again before more is committed.
        self.free = list(range(self.size - 1, -1, -1))
        # Least recently used first. Chains are released from their end, so a leaf always precedes its parent.
        self.idle: OrderedDict[SharedPage, None] = OrderedDict()
        # The key holds the tokens themselves, so the dictionary confirms every hash match.
        self.prefixes: dict[tuple[Prefix | bytes, bytes], Prefix] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def longest_prefix(self, scope: bytes, tokens: "array[int]", at_most_tokens: int) -> list[SharedPage]:
        """Returns the cached pages that `tokens` starts with. They are not held yet."""
        prefix: Prefix | None = None
        for end in range(PAGE_TOKENS, at_most_tokens + 1, PAGE_TOKENS):
            longer = self.prefixes.get((prefix or scope, tokens[end - PAGE_TOKENS : end].tobytes()))
            if longer is None:
                break
            prefix = longer
        chain = []
        shared = prefix.copies[-1] if prefix else None
        while shared:
            chain.append(shared)
            shared = shared.parent
        return chain[::-1]

    def hold(self, chain: Sequence[SharedPage]) -> None:
        for shared in chain:
            if not shared.references:
                del self.idle[shared]
            shared.references += 1

    def allocate(self) -> int:
        if not self.free:
            self._evict(next(iter(self.idle)))
        return self.free.pop()

    def publish(self, scope: bytes, chain: list[SharedPage], tokens: "array[int]", page: int, sequence: int) -> None:
        """Extends `chain` by `page`, which `sequence` has just filled with the next page of `tokens`."""
        parent = chain[-1] if chain else None
        start = len(chain) * PAGE_TOKENS
        key = (parent.prefix if parent else scope, tokens[start : start + PAGE_TOKENS].tobytes())
        prefix = self.prefixes.setdefault(key, Prefix(key))
        shared = SharedPage(page, prefix, parent, start, sequence)
        prefix.copies.append(shared)
        chain.append(shared)
        if parent:
            parent.children += 1

    def release(self, chain: Sequence[SharedPage], private_pages: Sequence[int] = ()) -> None:
        self.releases += 1
        self.free.extend(reversed(private_pages))
        for shared in reversed(chain):
            if len(shared.prefix.copies) > 1:
                self._evict_unneeded_copies(shared.prefix)  # or a repeated request would crowd out all the others
            shared.references -= 1
            if not shared.references:
                self.idle[shared] = None

    def forget(self, chain: Sequence[SharedPage]) -> None:
        """Evicts as much of `chain` as no other request or cached prefix builds on."""
        for shared in reversed(chain):
            self._evict_unneeded_copies(shared.prefix)

    def _evict_unneeded_copies(self, prefix: Prefix) -> None:
        for copy in [copy for copy in prefix.copies if not copy.references and not copy.children]:
            self._evict(copy)

    def _evict(self, leaf: SharedPage) -> None:
        assert not leaf.references and not leaf.children
        del self.idle[leaf]
        leaf.prefix.copies.remove(leaf)
        if not leaf.prefix.copies:
            del self.prefixes[leaf.prefix.key]
            if self._on_eviction:
                self._on_eviction(leaf.prefix)
        if leaf.parent:
            leaf.parent.children -= 1
        if leaf.parent and leaf.parent.sequence == leaf.sequence:
            self._runner.truncate(leaf.sequence, leaf.first_position)
        else:
            self._runner.drop(leaf.sequence)
        self.free.append(leaf.page)
