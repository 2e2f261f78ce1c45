"""Decides which slots hold pages: admission, prefix reuse and preemption."""

from bisect import insort
from itertools import count
from operator import attrgetter

from manyslot.slots.cache.page_pool import PagePool, SharedPage, pages_for
from manyslot.slots.cache.retention import REWRITTEN_TOKENS
from manyslot.slots.cache.snapshots import SnapshotCache
from manyslot.slots.cache.stock import Stock
from manyslot.slots.events import Shortage
from manyslot.slots.runner import PAGE_TOKENS, Runner, Span
from manyslot.slots.slot import Slot

_BY_ARRIVAL = attrgetter("arrival")
_TIMES_SHORTER_TO_PASS = 2
_PATIENCE_IN_OWN_LENGTHS = 2


class Scheduler:
    """A slot is in one of three lists. The oldest that runs is never preempted for another, so every request ends."""

    def __init__(
        self,
        runner: Runner,
        most_running: int,
        running_limit: Shortage,
        snapshot_bytes: int,
        snapshots_per_request: int,
    ) -> None:
        """`running_limit` is what allows only `most_running`."""
        self._runner = runner
        self._most_running, self._running_limit = most_running, running_limit
        self._sequences = count()
        self._prefill_chunks = 0
        self._lost: list[Slot] = []  # their states were in a batch that failed
        rewinds = not runner.windows and not runner.states
        self.snapshots = None if rewinds else SnapshotCache(runner, snapshot_bytes, snapshots_per_request)
        self.pool = PagePool(runner, self.snapshots.forget if self.snapshots else None)
        self.waiting: list[Slot] = []  # by arrival, without pages
        self.prefilling: list[Slot] = []  # in the order they are served
        self.decoding: list[Slot] = []
        self.shortage: Shortage | None = None  # at the last admission

    @property
    def running(self) -> int:
        return len(self.prefilling) + len(self.decoding)

    def add(self, slot: Slot) -> None:
        if self.snapshots:
            slot.holdings = self.snapshots.holdings_for(slot.request)
        insort(self.waiting, slot, key=_BY_ARRIVAL)

    def remove(self, slot: Slot) -> None:
        """Releases the slot's pages. The full ones stay cached."""
        if not slot.pages:
            self.waiting.remove(slot)
            return
        (self.prefilling if slot in self.prefilling else self.decoding).remove(slot)
        if slot.shared and slot.shared[-1].sequence == slot.sequence:
            self._runner.truncate(slot.sequence, len(slot.shared) * PAGE_TOKENS)
        else:
            self._runner.drop(slot.sequence)
        if self.snapshots:
            self.snapshots.stop(slot.holdings, slot.computed)
        self.pool.release(slot.shared, slot.pages[len(slot.shared) :])
        slot.pages, slot.shared, slot.computed = [], [], 0

    def preempt_newest_until_next_tokens_fit(self) -> list[Slot]:
        """A slot that has lost its state is preempted too, and so goes back to its last snapshot."""
        preempted = [self._preempt(slot) for slot in self._lost if slot.pages]
        self._lost.clear()
        at_page_end = [slot for slot in self.decoding if slot.computed == len(slot.pages) * PAGE_TOKENS]
        for slot in sorted(at_page_end, key=_BY_ARRIVAL):
            preempted += self._preempt_for(slot, self.pool)
            if slot.pages:
                slot.pages.append(self.pool.allocate())
        if self.snapshots and self.snapshots.window_tokens:
            running = [slot for slot in self.prefilling + self.decoding if slot.pending_tokens]
            at_page_end = [slot for slot in running if slot.computed == len(slot.holdings.window_pages) * PAGE_TOKENS]
            for slot in sorted(at_page_end, key=_BY_ARRIVAL):
                preempted += self._preempt_for(slot, self.snapshots.windows)
                if slot.pages:
                    self.snapshots.cover(slot.holdings, slot.computed + 1)
        return preempted

    def _preempt_for(self, slot: Slot, pages: PagePool | Stock) -> list[Slot]:
        """Preempts the newest slots until a page is available, or `slot` itself has gone."""
        preempted = []
        while slot.pages and not pages.available:
            preempted.append(self._preempt(max(self.prefilling + self.decoding, key=_BY_ARRIVAL)))
        return preempted

    def _preempt(self, slot: Slot) -> Slot:
        self.remove(slot)
        insort(self.waiting, slot, key=_BY_ARRIVAL)
        return slot

    def admit_while_pages_last(self) -> list[Slot]:
        """Slots start in order of arrival, except that one which waits for a shared prefix holds up nobody."""
        admitted, self.shortage = [], None
        for slot in self.waiting:
            if slot.leader in self.prefilling and len(slot.leader.shared) < slot.awaited_pages:
                continue
            # Until pages are released or a prompt advances, looking up its prefix again would find the same.
            state = (self.pool.releases, self._prefill_chunks)
            if self.running >= self._most_running:
                self.shortage = self._running_limit if self.pool.available else Shortage.KV_PAGES
                break
            if slot.refused_in_state == state:
                self.shortage = slot.shortage
                break
            cached = self.pool.longest_prefix(slot.request.cache_scope, slot.tokens, slot.reusable_tokens)
            hit = self.snapshots.longest_hit(cached) if self.snapshots else cached
            slot.leader, slot.awaited_pages = self._find_leader(slot, cached, len(hit))
            if slot.leader:
                self._ask_for_snapshot(slot.leader, slot.awaited_pages)
                continue
            if shortage := self._start(slot, hit):
                slot.refused_in_state, slot.shortage, self.shortage = state, shortage, shortage
                break
            if not slot.started:
                self._ask_for_snapshot(slot, len(cached))
            admitted.append(slot)
        if admitted:
            self.waiting = [slot for slot in self.waiting if not slot.pages]
        return admitted

    def room_for_draft(self, slot: Slot) -> int:
        """So many tokens may follow its last. A draft gets a page only if every neighbour's next one is safe."""
        pages = len(slot.pages) + self._has_spare(self.pool)
        if self.snapshots and self.snapshots.window_tokens:
            pages = min(pages, len(slot.holdings.window_pages) + self._has_spare(self.snapshots.windows))
        room = min(pages * PAGE_TOKENS, slot.final_length - 1) - len(slot.tokens)
        if self._runner.states and slot.request.cache_prompt:  # a tentative token cannot end a page with a snapshot
            room = min(room, PAGE_TOKENS - 1 - len(slot.tokens) % PAGE_TOKENS)
        return room

    def _has_spare(self, pages: PagePool | Stock) -> bool:
        return not self.waiting and pages.available >= 2 * self.running

    def room_for_chunk(self, slot: Slot) -> int:
        """So many of its pending tokens can have their pages. Window pages come chunk by chunk."""
        if not self.snapshots or not self.snapshots.window_tokens:
            return slot.pending_tokens
        pages = len(slot.holdings.window_pages) + self.snapshots.windows.available
        return min(len(slot.tokens), pages * PAGE_TOKENS) - slot.computed

    def make_room(self, slot: Slot, tokens: int) -> None:
        """Adds the pages that the slot lacks for so many tokens in all."""
        slot.pages += [self.pool.allocate() for _ in range(len(slot.pages), pages_for(tokens))]
        if self.snapshots:
            self.snapshots.cover(slot.holdings, tokens)

    def forget_draft(self, slot: Slot) -> None:
        self._runner.truncate(slot.sequence, slot.computed)

    def undo(self, slot: Slot, span: Span) -> bool:
        """Takes back a span whose batch has failed, and says whether it can run again now. A state cannot rewind."""
        self._runner.truncate(span.sequence, span.first_position)
        if self._runner.states:
            slot.runs_alone_until = max(slot.runs_alone_until, span.first_position + len(span.tokens))
            self._lost.append(slot)
        return not self._runner.states

    def advance_prefill(self, slot: Slot, tokens: int) -> None:
        self._prefill_chunks += 1
        slot.computed += tokens
        self.publish_full_pages(slot)
        if self.snapshots:
            self.snapshots.advance(slot.holdings, slot.computed)

    def advance_decode(self, slot: Slot) -> None:
        slot.computed += 1
        if not slot.computed % PAGE_TOKENS:
            self.publish_full_pages(slot)
        if self.snapshots and slot.computed % PAGE_TOKENS in (0, REWRITTEN_TOKENS):
            self.snapshots.advance(slot.holdings, slot.computed)

    def advance_stored(self, slot: Slot, has_window_page: bool) -> None:
        """Follows a page that was read from a slot file."""
        self._prefill_chunks += 1
        slot.computed += PAGE_TOKENS
        self.publish_full_pages(slot)
        if self.snapshots:
            self.snapshots.advance_stored(slot.holdings, slot.computed, has_window_page)

    def start_decoding(self, slot: Slot) -> None:
        self.prefilling.remove(slot)
        self.decoding.append(slot)

    def publish_full_pages(self, slot: Slot) -> None:
        if slot.request.cache_prompt:
            for index in range(len(slot.shared), slot.computed // PAGE_TOKENS):
                self.pool.publish(slot.request.cache_scope, slot.shared, slot.tokens, slot.pages[index], slot.sequence)

    def _find_leader(self, slot: Slot, cached: list[SharedPage], hit_pages: int) -> tuple[Slot | None, int]:
        """Finds a prompt that is about to compute a page after the hit, and how many pages the two have in common."""
        reusable = slot.reusable_tokens
        if (hit_pages + 1) * PAGE_TOKENS > reusable:
            return None, 0
        # Waiting for a prompt that it would be served well before costs more than computing the prefix twice.
        for other in self.prefilling[: self._place_among_prefills(len(slot.tokens) - hit_pages * PAGE_TOKENS) + 1]:
            pages = len(other.shared)  # fewer than are cached, if it computes them again for want of a snapshot
            if not hit_pages <= pages <= len(cached) or (
                pages and other.shared[-1].prefix is not cached[pages - 1].prefix
            ):
                continue
            if not other.request.cache_prompt or other.request.cache_scope != slot.request.cache_scope:
                continue
            limit = min(reusable, len(other.tokens) - 1)  # the other's last token may wait for a slow grammar
            end = (pages + 1) * PAGE_TOKENS
            while end <= limit and other.tokens[end - PAGE_TOKENS : end] == slot.tokens[end - PAGE_TOKENS : end]:
                end += PAGE_TOKENS
            if end > (pages + 1) * PAGE_TOKENS:
                return other, end // PAGE_TOKENS - 1
        return None, 0

    def _ask_for_snapshot(self, slot: Slot, pages: int) -> None:
        """Two prompts part after so many pages, so more are likely to."""
        if self.snapshots and pages > len(slot.shared):
            marks, tokens = slot.holdings.marks, pages * PAGE_TOKENS
            # A chat's own next turn may miss by one page, if its template rewrites the end of the earlier prompt.
            marks[tokens] = marks.get(tokens, False) or pages > len(slot.shared) + 1

    def _start(self, slot: Slot, hit: list[SharedPage]) -> Shortage | None:
        """Returns what keeps it from starting, if anything does."""
        if shortage := self._shortage(slot, hit):
            return shortage
        sequence = next(self._sequences)
        granted = self._runner.fork(sequence, hit[-1].sequence if hit else None, len(hit) * PAGE_TOKENS)
        if granted < len(hit) * PAGE_TOKENS:
            hit = hit[: granted // PAGE_TOKENS]
            if shortage := self._shortage(slot, hit):
                self._runner.drop(sequence)
                return shortage
            if granted % PAGE_TOKENS:
                self._runner.truncate(sequence, len(hit) * PAGE_TOKENS)
        self.pool.hold(hit)
        slot.sequence, slot.shared, slot.computed = sequence, hit, len(hit) * PAGE_TOKENS
        if self.snapshots:  # first, since a new page may evict the later snapshot that keeps the hit's window
            self.snapshots.start(slot.holdings, hit)
        slot.pages = [shared.page for shared in hit]
        slot.pages += [self.pool.allocate() for _ in range(len(hit), pages_for(len(slot.tokens)))]
        self._join_prefills(slot)
        return None

    def _shortage(self, slot: Slot, hit: list[SharedPage]) -> Shortage | None:
        """KV pages come first, since a small pool also caps the window pages and the states."""
        spare = self.pool.available - pages_for(len(slot.tokens)) + sum(shared.references > 0 for shared in hit)
        # Without a next page for those that run, the newcomer would be preempted as soon as its prompt was paid for.
        if spare < self.running and spare < sum(other.may_grow for other in self.prefilling + self.decoding):
            return Shortage.KV_PAGES
        if not self.snapshots:
            return None
        running = self.prefilling + self.decoding
        reaches = ((other.holdings, len(other.tokens) + PAGE_TOKENS * other.may_grow) for other in running)
        return self.snapshots.shortage(hit, len(slot.tokens), reaches)

    def _join_prefills(self, slot: Slot) -> None:
        place = self._place_among_prefills(slot.pending_tokens)
        for passed in self.prefilling[place:]:
            passed.patience_tokens -= slot.pending_tokens
        slot.patience_tokens = _PATIENCE_IN_OWN_LENGTHS * slot.pending_tokens
        self.prefilling.insert(place, slot)

    def _place_among_prefills(self, tokens: int) -> int:
        """Prefills run in order of arrival, but a short one may overtake much longer ones until their patience ends."""
        place = len(self.prefilling)
        for ahead in reversed(self.prefilling):
            if ahead.pending_tokens < _TIMES_SHORTER_TO_PASS * tokens or ahead.patience_tokens < tokens:
                break
            place -= 1
        return place
