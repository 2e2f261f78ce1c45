"""Keeps the slot manager's endless sequences in llama.cpp's few ids, and knows what can be reused from them.

A running sequence has an id. One that has ended stays cached in its id until another needs that. Where a cache cannot
rewind (a recurrent state, or a sliding window that has moved on), snapshots at the ends of pages are cached in ids too.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

from manyslot.slots.cache.retention import REWRITTEN_TOKENS, Retention, Snapshot, Trail, page_end
from manyslot.slots.runner import PAGE_TOKENS, Span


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


@dataclass(eq=False, slots=True, kw_only=True)
class _Entry(Snapshot):
    """What one of llama.cpp's ids holds: a running sequence, an ended one, or a snapshot."""

    id: int
    sequence: int


@dataclass(slots=True)
class _History:
    pages: Sequence[int]  # a page's number names its cells, and every page before it
    missed_tokens: int  # where it would have started, had a snapshot been there
    trail: Trail[_Entry]
    is_prefilling: bool = True


class Sequences:
    def __init__(self, cache: KvCache, ids: int, most_running: int) -> None:
        assert most_running < ids
        self._cache, self._free = cache, set(range(ids))
        self._takes_snapshots = not cache.rewinds or cache.window_tokens > 0
        # llama.cpp batches recurrent sequences only if their ids are neighbours.
        self._lowest_snapshot_id = 0 if cache.rewinds else most_running
        self._histories: dict[int, _History] = {}
        self._running: dict[int, _Entry] = {}
        self._retention: Retention[_Entry] = Retention()
        self._cached = self._retention.order

    def fork(self, sequence: int, source: int | None, tokens: int) -> int:
        pages = self._histories[source].pages[: tokens // PAGE_TOKENS] if source is not None else ()
        candidates = (*reversed(self._cached), *self._running.values()) if pages else ()
        origin = max(candidates, key=lambda entry: self._reusable_tokens(entry, pages), default=None)
        granted = self._reusable_tokens(origin, pages) if origin else 0
        if origin and granted and origin in self._cached:
            self._cached.move_to_end(origin)
        self._histories[sequence] = history = _History(pages[: granted // PAGE_TOKENS], tokens, Trail())
        self._running[sequence] = entry = self._new_entry(sequence, granted)
        if origin and granted:
            history.trail.start_from(origin)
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
        return {position for position in map(page_end, wanted) if span.first_position < position < end}

    def id_for(self, span: Span) -> int:
        entry = self._running.get(span.sequence) or self._resume(span)
        self._histories[span.sequence].pages = span.pages
        return entry.id

    def advance(self, span: Span) -> None:
        entry, history = self._running[span.sequence], self._histories[span.sequence]
        entry.tokens += len(span.tokens)
        if not self._takes_snapshots:
            return
        history.trail.only_warms &= history.is_prefilling
        if (tokens := page_end(entry.tokens)) > span.first_position and self._reaches(entry, tokens):
            self._take_snapshot(entry, history, tokens)
        if span.logit_rows == 1 and history.is_prefilling:  # more rows score a prompt, and do not tell its end
            # A template may rewrite the reply, as when it drops the thoughts. The next turn then starts here.
            history.is_prefilling = False
            snapshots = sorted(self._cached_of(span.sequence), key=attrgetter("tokens"))
            early_enough = [each for each in snapshots if each.tokens <= entry.tokens - REWRITTEN_TOKENS]
            for snapshot in (early_enough or snapshots)[-1:]:
                snapshot.is_kept = True

    def _take_snapshot(self, entry: _Entry, history: _History, tokens: int) -> None:
        # The prompt's length is not known here, so the snapshot before this one may yet be the one to keep.
        for earlier in history.trail.replaced_by(tokens - PAGE_TOKENS * history.is_prefilling):
            self._release(earlier)
        self._retention.outdate_origin(history.trail)
        snapshot = self._new_entry(entry.sequence, tokens, self._lowest_snapshot_id)
        snapshot.is_shared = tokens == history.missed_tokens
        self._cache.copy(entry.id, snapshot.id, tokens)
        self._retention.add(snapshot)

    def truncate(self, sequence: int, tokens: int) -> None:
        if entry := self._running.pop(sequence, None):
            self._retention.add(entry)
            entry.trail.end()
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
            self._retention.remove(entry)
        elif span.first_position:
            raise RuntimeError("its batch failed, and this model's cache cannot go back")
        self._running[span.sequence] = entry = entry or self._new_entry(span.sequence, 0)
        entry.trail.is_running = True
        return entry

    def _new_entry(self, sequence: int, tokens: int, lowest_id: int = 0) -> _Entry:
        trail = self._histories[sequence].trail
        return _Entry(id=self._take_id(lowest_id), sequence=sequence, tokens=tokens, trail=trail)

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
        return list(self._histories[sequence].trail.snapshots)

    def _take_id(self, lowest: int = 0) -> int:
        while self._cached and max(self._free, default=-1) < lowest:
            self._release(next(iter(self._cached)))
        self._free.remove(id := max(self._free) if lowest else min(self._free))
        return id

    def _release(self, entry: _Entry) -> None:
        self._retention.remove(entry)
        self._cache.cut(entry.id, 0)
        self._free.add(entry.id)
