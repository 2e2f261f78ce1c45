"""Keeps the slot manager's endless sequences in llama.cpp's few ids, and knows what can be reused from them.

A running sequence has an id. One that has ended stays cached in its id until another needs that. Where a cache cannot
rewind (a recurrent state, or a sliding window that has moved on), snapshots at the ends of pages are cached in ids too.
"""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

from manyslot.slots.runner import PAGE_TOKENS, Span

REWRITTEN_TOKENS = 8  # at a prompt's end, such as the tag that opens the thoughts
SPARED_ORIGINS = 2  # outdated snapshots that stay a while, in case a second request starts from them


class KvCache(Protocol):
    """llama.cpp's cache. A copy shares its cells with the original."""

    @property
    def rewinds(self) -> bool: ...

    @property
    def window_tokens(self) -> int:
        """This is 0 unless some layers forget what lies further back."""

    def copy(self, source: int, target: int, tokens: int) -> None: ...

    def cut(self, id: int, tokens: int) -> None: ...

    def first_position(self, id: int) -> int: ...


@dataclass(eq=False, slots=True)
class _Entry:
    """What one of llama.cpp's ids holds: a running sequence, an ended one, or a snapshot."""

    id: int
    sequence: int
    tokens: int
    is_kept: bool = False  # a snapshot that its sequence's next one does not replace
    is_shared: bool = False  # one that a request has missed, or that several went on from, as after a system prompt
    is_outdated: bool = False  # a request has gone on from it, and left a later one


@dataclass(slots=True)
class _History:
    pages: Sequence[int]  # a page's number names its cells, and every page before it
    missed_tokens: int  # where it would have started, had a snapshot been there
    origin: _Entry | None = None  # in the ended sequence that it continues, whose snapshots its own will outdate
    is_prefilling: bool = True
    only_warms: bool = True  # it continues no chat and has run no reply, so it was sent for others to start from


class Sequences:
    def __init__(self, cache: KvCache, ids: int, most_running: int) -> None:
        assert most_running < ids
        self._cache, self._free = cache, set(range(ids))
        self._takes_snapshots = not cache.rewinds or cache.window_tokens > 0
        # llama.cpp batches recurrent sequences only if their ids are neighbours.
        self._lowest_snapshot_id = 0 if cache.rewinds else most_running
        self._histories: dict[int, _History] = {}
        self._running: dict[int, _Entry] = {}
        self._cached: OrderedDict[_Entry, None] = OrderedDict()  # the first is the next to be forgotten
        self._spared: deque[_Entry] = deque()

    def fork(self, sequence: int, source: int | None, tokens: int) -> int:
        pages = self._histories[source].pages[: tokens // PAGE_TOKENS] if source is not None else ()
        candidates = (*reversed(self._cached), *self._running.values()) if pages else ()
        origin = max(candidates, key=lambda entry: self._reusable_tokens(entry, pages), default=None)
        granted = self._reusable_tokens(origin, pages) if origin else 0
        if origin and granted and origin in self._cached:
            self._cached.move_to_end(origin)
        self._running[sequence] = entry = _Entry(self._take_id(), sequence, granted)
        self._histories[sequence] = history = _History(pages[: granted // PAGE_TOKENS], tokens)
        if origin and granted:
            if not origin.is_shared and origin.sequence not in self._running:
                history.only_warms = False
                history.origin = None if self._histories[origin.sequence].only_warms else origin
            self._cache.copy(origin.id, entry.id, granted)
            if not self._takes_snapshots and origin in self._cached and origin.tokens == granted:
                self._cached.move_to_end(origin, last=False)  # the newcomer holds all of it
        return granted

    def pauses(self, span: Span) -> set[int]:
        """Returns the positions in a span at which a pass must end, for a snapshot."""
        if self._cache.rewinds:
            return set()
        end = span.first_position + len(span.tokens)
        wanted = (end, end - REWRITTEN_TOKENS, self._histories[span.sequence].missed_tokens)
        page_ends = {position - position % PAGE_TOKENS for position in wanted}
        return {position for position in page_ends if span.first_position < position < end}

    def id_for(self, span: Span) -> int:
        entry = self._running.get(span.sequence) or self._resume(span)
        self._histories[span.sequence].pages = span.pages
        return entry.id

    def advance(self, span: Span) -> None:
        entry, history = self._running[span.sequence], self._histories[span.sequence]
        entry.tokens += len(span.tokens)
        if not self._takes_snapshots:
            return
        history.only_warms &= history.is_prefilling
        page_end = entry.tokens - entry.tokens % PAGE_TOKENS
        if page_end > span.first_position and self._reaches(entry, page_end):
            self._take_snapshot(entry, history, page_end)
        if span.logit_rows and history.is_prefilling:
            # A template may rewrite the reply, as when it drops the thoughts. The next turn then starts here.
            history.is_prefilling = False
            snapshots = sorted(self._cached_of(span.sequence), key=attrgetter("tokens"))
            early_enough = [each for each in snapshots if each.tokens <= entry.tokens - REWRITTEN_TOKENS]
            for snapshot in (early_enough or snapshots)[-1:]:
                snapshot.is_kept = True

    def _take_snapshot(self, entry: _Entry, history: _History, tokens: int) -> None:
        for earlier in self._cached_of(entry.sequence):
            may_be_kept_yet = history.is_prefilling and earlier.tokens == tokens - PAGE_TOKENS
            if earlier.is_shared or earlier.is_kept or may_be_kept_yet:
                continue
            self._release(earlier)
        if history.origin:
            self._outdate(history.origin)
        snapshot = _Entry(self._take_id(self._lowest_snapshot_id), entry.sequence, tokens)
        snapshot.is_shared, history.origin = tokens == history.missed_tokens, None
        self._cache.copy(entry.id, snapshot.id, tokens)
        self._cached[snapshot] = None

    def _outdate(self, origin: _Entry) -> None:
        """A chat's last turn is forgotten first. But until a second request comes, a shared prompt looks like one."""
        outdated = [entry for entry in self._cached_of(origin.sequence) if entry is not origin]
        if not origin.is_outdated:
            origin.is_outdated = True
            self._spared.append(origin)
        elif origin in self._cached:
            origin.is_shared = True
            self._cached.move_to_end(origin)
        if len(self._spared) > SPARED_ORIGINS:
            outdated.append(self._spared.popleft())
        for entry in outdated:
            if entry in self._cached and not entry.is_shared:
                self._cached.move_to_end(entry, last=False)

    def truncate(self, sequence: int, tokens: int) -> None:
        if entry := self._running.pop(sequence, None):
            self._cached[entry] = None
        lengths = set()
        for entry in self._cached_of(sequence):
            length = min(entry.tokens, tokens)
            if not length or length in lengths or not self._reaches(entry, length):
                self._release(entry)
                continue
            if length < entry.tokens:
                self._cache.cut(entry.id, length)
            entry.tokens = length
            lengths.add(length)

    def drop(self, sequence: int) -> None:
        self.truncate(sequence, 0)
        del self._histories[sequence]

    def _resume(self, span: Span) -> _Entry:
        """After a batch has failed, its sequences are truncated and tried again."""
        entry = next((entry for entry in self._cached_of(span.sequence) if entry.tokens == span.first_position), None)
        if entry:
            del self._cached[entry]
        elif span.first_position:
            raise RuntimeError("its batch failed, and this model's cache cannot go back")
        self._running[span.sequence] = entry = entry or _Entry(self._take_id(), span.sequence, 0)
        return entry

    def _reusable_tokens(self, entry: _Entry, pages: Sequence[int]) -> int:
        own, comparable = self._histories[entry.sequence].pages, range(min(len(pages), entry.tokens // PAGE_TOKENS))
        tokens = PAGE_TOKENS * bisect_left(comparable, True, key=lambda index: own[index] != pages[index])
        return tokens if tokens and self._reaches(entry, tokens) else 0

    def _reaches(self, entry: _Entry, tokens: int) -> bool:
        cache = self._cache
        if tokens == entry.tokens or not cache.rewinds:
            return tokens == entry.tokens
        return not cache.window_tokens or cache.first_position(entry.id) <= max(0, tokens - cache.window_tokens)

    def _cached_of(self, sequence: int) -> list[_Entry]:
        return [entry for entry in self._cached if entry.sequence == sequence]

    def _take_id(self, lowest: int = 0) -> int:
        while self._cached and max(self._free, default=-1) < lowest:
            self._release(next(iter(self._cached)))
        self._free.remove(id := max(self._free) if lowest else min(self._free))
        return id

    def _release(self, entry: _Entry) -> None:
        del self._cached[entry]
        self._cache.cut(entry.id, 0)
        self._free.add(entry.id)
