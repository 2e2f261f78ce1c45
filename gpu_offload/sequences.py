"""Keeps the slot manager's endless sequences in llama.cpp's few ids, and knows what can be reused from them.

A running sequence has an id. One that has ended rests in its id until another needs that. Where a cache cannot go back
(a recurrent state, or a sliding window that has moved on), snapshots at the ends of pages rest there too.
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


class Cells(Protocol):
    """llama.cpp's cache. A copy shares its cells with the original."""

    @property
    def rewinds(self) -> bool: ...

    @property
    def window_tokens(self) -> int:
        """0 unless some layers forget what lies further back."""

    def copy(self, source: int, target: int, tokens: int) -> None: ...

    def cut(self, id: int, tokens: int) -> None: ...

    def first_position(self, id: int) -> int: ...


@dataclass(eq=False, slots=True)
class _Held:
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
    origin: _Held | None = None  # in the ended sequence that it continues, whose snapshots its own will outdate
    is_prompting: bool = True
    only_warms: bool = True  # it continues no chat and has run no reply, so it was sent for others to start from


class Sequences:
    def __init__(self, cells: Cells, ids: int, most_running: int) -> None:
        assert most_running < ids
        self._cells, self._free = cells, set(range(ids))
        self._takes_snapshots = not cells.rewinds or cells.window_tokens > 0
        # llama.cpp batches recurrent sequences only if their ids are neighbours.
        self._lowest_snapshot_id = 0 if cells.rewinds else most_running
        self._histories: dict[int, _History] = {}
        self._running: dict[int, _Held] = {}
        self._resting: OrderedDict[_Held, None] = OrderedDict()  # the first is the next to be forgotten
        self._spared: deque[_Held] = deque()

    def fork(self, sequence: int, source: int | None, tokens: int) -> int:
        pages = self._histories[source].pages[: tokens // PAGE_TOKENS] if source is not None else ()
        candidates = (*reversed(self._resting), *self._running.values()) if pages else ()
        origin = max(candidates, key=lambda held: self._reusable_tokens(held, pages), default=None)
        granted = self._reusable_tokens(origin, pages) if origin else 0
        if origin and granted and origin in self._resting:
            self._resting.move_to_end(origin)
        self._running[sequence] = held = _Held(self._take_id(), sequence, granted)
        self._histories[sequence] = history = _History(pages[: granted // PAGE_TOKENS], tokens)
        if origin and granted:
            if not origin.is_shared and origin.sequence not in self._running:
                history.only_warms = False
                history.origin = None if self._histories[origin.sequence].only_warms else origin
            self._cells.copy(origin.id, held.id, granted)
            if not self._takes_snapshots and origin in self._resting and origin.tokens == granted:
                self._resting.move_to_end(origin, last=False)  # the newcomer holds all of it
        return granted

    def pauses(self, span: Span) -> set[int]:
        """Positions in a span at which a pass must end, for a snapshot."""
        if self._cells.rewinds:
            return set()
        end = span.first_position + len(span.tokens)
        wanted = (end, end - REWRITTEN_TOKENS, self._histories[span.sequence].missed_tokens)
        page_ends = {position - position % PAGE_TOKENS for position in wanted}
        return {position for position in page_ends if span.first_position < position < end}

    def id_for(self, span: Span) -> int:
        held = self._running.get(span.sequence) or self._resume(span)
        self._histories[span.sequence].pages = span.pages
        return held.id

    def advance(self, span: Span) -> None:
        held, history = self._running[span.sequence], self._histories[span.sequence]
        held.tokens += len(span.tokens)
        if not self._takes_snapshots:
            return
        history.only_warms &= history.is_prompting
        page_end = held.tokens - held.tokens % PAGE_TOKENS
        if page_end > span.first_position and self._reaches(held, page_end):
            self._take_snapshot(held, history, page_end)
        if span.logit_rows and history.is_prompting:
            # A template may rewrite the reply, as when it drops the thoughts. The next turn then starts here.
            history.is_prompting = False
            snapshots = sorted(self._resting_of(span.sequence), key=attrgetter("tokens"))
            early_enough = [each for each in snapshots if each.tokens <= held.tokens - REWRITTEN_TOKENS]
            for snapshot in (early_enough or snapshots)[-1:]:
                snapshot.is_kept = True

    def _take_snapshot(self, held: _Held, history: _History, tokens: int) -> None:
        for earlier in self._resting_of(held.sequence):
            may_be_kept_yet = history.is_prompting and earlier.tokens == tokens - PAGE_TOKENS
            if earlier.is_shared or earlier.is_kept or may_be_kept_yet:
                continue
            self._release(earlier)
        if history.origin:
            self._outdate(history.origin)
        snapshot = _Held(self._take_id(self._lowest_snapshot_id), held.sequence, tokens)
        snapshot.is_shared, history.origin = tokens == history.missed_tokens, None
        self._cells.copy(held.id, snapshot.id, tokens)
        self._resting[snapshot] = None

    def _outdate(self, origin: _Held) -> None:
        """A chat's last turn is forgotten first. But until a second request comes, a shared prompt looks like one."""
        outdated = [held for held in self._resting_of(origin.sequence) if held is not origin]
        if not origin.is_outdated:
            origin.is_outdated = True
            self._spared.append(origin)
        elif origin in self._resting:
            origin.is_shared = True
            self._resting.move_to_end(origin)
        if len(self._spared) > SPARED_ORIGINS:
            outdated.append(self._spared.popleft())
        for held in outdated:
            if held in self._resting and not held.is_shared:
                self._resting.move_to_end(held, last=False)

    def truncate(self, sequence: int, tokens: int) -> None:
        if held := self._running.pop(sequence, None):
            self._resting[held] = None
        lengths = set()
        for held in self._resting_of(sequence):
            length = min(held.tokens, tokens)
            if not length or length in lengths or not self._reaches(held, length):
                self._release(held)
                continue
            if length < held.tokens:
                self._cells.cut(held.id, length)
            held.tokens = length
            lengths.add(length)

    def drop(self, sequence: int) -> None:
        self.truncate(sequence, 0)
        del self._histories[sequence]

    def _resume(self, span: Span) -> _Held:
        """After a batch has failed, its sequences are truncated and tried again."""
        held = next((held for held in self._resting_of(span.sequence) if held.tokens == span.first_position), None)
        if held:
            del self._resting[held]
        elif span.first_position:
            raise RuntimeError("its batch failed, and this model's cache cannot go back")
        self._running[span.sequence] = held = held or _Held(self._take_id(), span.sequence, 0)
        return held

    def _reusable_tokens(self, held: _Held, pages: Sequence[int]) -> int:
        own, comparable = self._histories[held.sequence].pages, range(min(len(pages), held.tokens // PAGE_TOKENS))
        tokens = PAGE_TOKENS * bisect_left(comparable, True, key=lambda index: own[index] != pages[index])
        return tokens if tokens and self._reaches(held, tokens) else 0

    def _reaches(self, held: _Held, tokens: int) -> bool:
        cells = self._cells
        if tokens == held.tokens or not cells.rewinds:
            return tokens == held.tokens
        return not cells.window_tokens or cells.first_position(held.id) <= max(0, tokens - cells.window_tokens)

    def _resting_of(self, sequence: int) -> list[_Held]:
        return [held for held in self._resting if held.sequence == sequence]

    def _take_id(self, lowest: int = 0) -> int:
        while self._resting and max(self._free, default=-1) < lowest:
            self._release(next(iter(self._resting)))
        self._free.remove(id := max(self._free) if lowest else min(self._free))
        return id

    def _release(self, held: _Held) -> None:
        del self._resting[held]
        self._cells.cut(held.id, 0)
        self._free.add(held.id)
