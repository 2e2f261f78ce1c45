"""Decides which slots hold pages: admission, prefix reuse and preemption."""

from array import array
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import count
from operator import attrgetter

from manyslot.slots.cache.page_pool import PagePool, SharedPage, pages_for
from manyslot.slots.cache.retention import REWRITTEN_TOKENS
from manyslot.slots.cache.snapshots import SnapshotCache
from manyslot.slots.cache.stock import Stock
from manyslot.slots.events import Shortage
from manyslot.slots.fair_order import fair_order
from manyslot.slots.fairness.holders import Holders, Holding, in_turn
from manyslot.slots.request import Request
from manyslot.slots.runner import PAGE_TOKENS, Runner, Span
from manyslot.slots.slot import Slot

_BY_ARRIVAL = attrgetter("arrival")
_TIMES_SHORTER_TO_PASS = 2
_PATIENCE_IN_OWN_LENGTHS = 2
_TIMES_MORE_TO_PREEMPT = 2  # for a newcomer, a client must hold more than so many times what the newcomer's then will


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
        self.waiting: list[Slot] = []  # without pages
        self.prefilling: list[Slot] = []  # each client's in the order they are served
        self.decoding: list[Slot] = []
        self.shortage: Shortage | None = None  # at the last admission, like the next
        self.followers = 0  # wait for a shared prefix
        self.flex_slots = 0
        self._has_changed = False  # a slot has come or gone since the last admission

    @property
    def running(self) -> int:
        return len(self.prefilling) + len(self.decoding)

    def add(self, slot: Slot) -> None:
        if self.snapshots and not slot.holdings.prompt_tokens:
            slot.holdings = self.snapshots.holdings_for(slot.request)
        self.waiting.append(slot)
        self.flex_slots += slot.request.claim.is_flex
        self._has_changed = True

    def remove(self, slot: Slot) -> None:
        """Releases the slot's pages. The full ones stay cached."""
        self.flex_slots -= slot.request.claim.is_flex
        self._has_changed = True
        if not slot.pages:
            self.waiting.remove(slot)
            return
        slot.charge()
        (self.prefilling if slot in self.prefilling else self.decoding).remove(slot)
        if slot.shared and slot.shared[-1].sequence == slot.sequence:
            self._runner.truncate(slot.sequence, len(slot.shared) * PAGE_TOKENS)
        else:
            self._runner.drop(slot.sequence)
        if self.snapshots:
            self.snapshots.stop(slot.holdings, slot.computed)
        self.pool.release(slot.shared, slot.pages[len(slot.shared) :])
        slot.pages, slot.shared, slot.computed = [], [], 0

    def preempt_until_next_tokens_fit(self) -> list[Slot]:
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
        """Preempts from whoever holds most, until a page is available or `slot` itself has gone."""
        preempted = []
        while slot.pages and not pages.available:
            preempted.append(self._preempt(self._holders(slot, by_pages=pages is self.pool).take() or slot))
        return preempted

    def _holders(self, needy: Slot, *, by_pages: bool, spared: Collection[Slot] = ()) -> Holders[Slot]:
        """The client with the oldest request keeps the first of its own."""
        running = self.prefilling + self.decoding
        oldest = min([needy, *running], key=lambda slot: (slot.request.claim.is_flex, slot.arrival))
        own = (slot for slot in running if slot.shares[1] is oldest.shares[1])
        kept = min(own, key=lambda slot: (slot.request.claim.priority, slot.arrival), default=None)
        return Holders(
            _holding(slot, len(slot.pages) if by_pages else 1, slot is not kept and slot not in spared)
            for slot in running
        )

    def _preempt(self, slot: Slot) -> Slot:
        self.remove(slot)
        self.add(slot)
        return slot

    def admit_while_pages_last(self) -> tuple[list[Slot], list[Slot]]:
        """Returns the slots that start, and those preempted for them. None passes one that lacks pages."""
        admitted: list[Slot] = []
        preempted: list[Slot] = []
        self.shortage, self.followers = None, 0
        may_preempt, self._has_changed = self._has_changed, False
        if may_preempt and len(self.waiting) > 1:
            self._order_waiting()
        for slot in self.waiting[:]:
            while (shortage := self._try_to_start(slot)) and shortage is not Shortage.SHARED_PREFIX and may_preempt:
                by_pages = shortage is Shortage.KV_PAGES
                wanted = pages_for(len(slot.tokens)) if by_pages else 1
                holders = self._holders(slot, by_pages=by_pages, spared=admitted)
                if not (victim := holders.take_for(slot.request.claim, wanted, _TIMES_MORE_TO_PREEMPT)):
                    break
                preempted.append(self._preempt(victim))
            if shortage is Shortage.SHARED_PREFIX:
                self.followers += 1
            elif shortage:
                self.shortage = shortage
                break
            else:
                admitted.append(slot)
        if admitted:
            self.waiting = [slot for slot in self.waiting if not slot.pages]
        return admitted, preempted

    def _order_waiting(self) -> None:
        """Keys and users with nothing running come first, and of those the preempted, whose pages may yet be cached."""
        running = self.prefilling + self.decoding
        turns = [holding.item for holding in in_turn(map(_holding, running + self.waiting)) if not holding.item.pages]
        served = {share for slot in running for share in slot.shares[1:]}

        def precedence(slot: Slot) -> tuple[bool, ...]:
            _, user, key = slot.shares
            return slot.request.claim.is_flex, key in served, user in served, user in served or not slot.started

        self.waiting = sorted(fair_order(turns), key=precedence)

    def _try_to_start(self, slot: Slot) -> Shortage | None:
        if slot.leader in self.prefilling and len(slot.leader.shared) < slot.awaited_pages:
            return Shortage.SHARED_PREFIX
        if self.running >= self._most_running:
            return self._running_limit if self.pool.available else Shortage.KV_PAGES
        # Until pages are released or a prompt advances, looking up its prefix again would find the same.
        if slot.refused_in_state == (state := (self.pool.releases, self._prefill_chunks)):
            return slot.shortage
        cached = self.pool.longest_prefix(slot.request.cache_scope, slot.tokens, slot.reusable_tokens)
        hit = self.snapshots.longest_hit(cached) if self.snapshots else cached
        slot.leader, slot.awaited_pages = self._find_leader(slot, cached, len(hit))
        if slot.leader:
            self._ask_for_snapshot(slot.leader, slot.awaited_pages)
            return Shortage.SHARED_PREFIX
        if shortage := self._start(slot, hit):
            slot.refused_in_state, slot.shortage = state, shortage
        elif not slot.started:
            self._ask_for_snapshot(slot, len(cached))
        return shortage

    def pages_wanted(self, request: Request) -> int:
        """Counts the pages of its prompt that no running request holds already."""
        tokens = array("I", request.tokens)
        cached = self.pool.longest_prefix(request.cache_scope, tokens, (len(tokens) - 1) * request.cache_prompt)
        return pages_for(len(tokens)) - sum(shared.references > 0 for shared in cached)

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
        slot.charge()
        self.publish_full_pages(slot)
        if self.snapshots:
            self.snapshots.advance(slot.holdings, slot.computed)

    def advance_decodes(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            slot.computed += 1
            if not (in_page := slot.computed % PAGE_TOKENS):
                slot.charge()  # by the page, which costs a step next to nothing
                self.publish_full_pages(slot)
            if self.snapshots and in_page in (0, REWRITTEN_TOKENS):
                self.snapshots.advance(slot.holdings, slot.computed)

    def advance_stored(self, slot: Slot, has_window_page: bool) -> None:
        """Follows a page that was read from a slot file."""
        self._prefill_chunks += 1
        slot.charged = slot.computed = slot.computed + PAGE_TOKENS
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
        for other in self._served_about_as_soon(slot, len(slot.tokens) - hit_pages * PAGE_TOKENS):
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

    def _served_about_as_soon(self, slot: Slot, tokens: int) -> list[Slot]:
        """Waiting for a prompt that it would be served well before costs more than computing the prefix twice."""
        own = self._own_prefills(slot)
        firsts = {
            other.shares[1]: other for other in reversed(self.prefilling) if other.shares[1] is not slot.shares[1]
        }
        others = [other for other in firsts.values() if other.request.claim.is_flex <= slot.request.claim.is_flex]
        return own[: _place_among(own, slot, tokens) + 1] + others

    def _own_prefills(self, slot: Slot) -> list[Slot]:
        user = slot.shares[1]
        return [other for other in self.prefilling if other.shares[1] is user]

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
        slot.charged = slot.computed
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
        own = self._own_prefills(slot)
        passed = own[_place_among(own, slot, slot.pending_tokens) :]
        for other in passed:
            other.patience_tokens -= slot.pending_tokens
        slot.patience_tokens = _PATIENCE_IN_OWN_LENGTHS * slot.pending_tokens
        self.prefilling.insert(self.prefilling.index(passed[0]) if passed else len(self.prefilling), slot)


def _holding(slot: Slot, amount: int = 1, may_go: bool = True) -> Holding[Slot]:
    return Holding(slot, slot.request.claim, slot.arrival, amount, may_go)


def _place_among(own: list[Slot], slot: Slot, tokens: int) -> int:
    """A client's prefills run in turn, but a short one may overtake much longer ones until their patience ends."""
    earlier, place = Counter(other.shares[0] for other in own), len(own)
    turn = slot.request.claim.priority, earlier[slot.shares[0]]
    for ahead in reversed(own):
        earlier[ahead.shares[0]] -= 1
        other_turn = ahead.request.claim.priority, earlier[ahead.shares[0]]
        is_patient = ahead.pending_tokens >= _TIMES_SHORTER_TO_PASS * tokens and ahead.patience_tokens >= tokens
        if other_turn <= turn and not (is_patient and other_turn[0] == turn[0]):
            break
        place -= 1
    return place
