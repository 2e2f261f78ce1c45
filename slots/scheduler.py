"""Decides which slots hold pages: admission, prefix reuse and preemption."""

from bisect import insort
from itertools import count
from operator import attrgetter

from manyslot.slots.cache.page_pool import PagePool, SharedPage, pages_for
from manyslot.slots.runner import PAGE_TOKENS, Runner
from manyslot.slots.slot import Slot

_BY_ARRIVAL = attrgetter("arrival")
_TIMES_SHORTER_TO_PASS = 2
_PATIENCE_IN_OWN_LENGTHS = 2


class Scheduler:
    """A slot is in one of three lists. The oldest that runs is never preempted for another, so every request ends."""

    def __init__(self, runner: Runner, most_running: int) -> None:
        self._runner = runner
        self._most_running = most_running
        self._sequences = count()
        self._prefill_chunks = 0
        self.pool = PagePool(runner)
        self.waiting: list[Slot] = []  # by arrival, without pages
        self.prefilling: list[Slot] = []  # in the order they are served
        self.decoding: list[Slot] = []

    @property
    def running(self) -> int:
        return len(self.prefilling) + len(self.decoding)

    def add(self, slot: Slot) -> None:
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
        self.pool.release(slot.shared, slot.pages[len(slot.shared) :])
        slot.pages, slot.shared, slot.computed = [], [], 0

    def preempt_newest_until_next_tokens_fit(self) -> list[Slot]:
        preempted = []
        at_page_end = [slot for slot in self.decoding if slot.computed == len(slot.pages) * PAGE_TOKENS]
        for slot in sorted(at_page_end, key=_BY_ARRIVAL):
            while slot.pages and not self.pool.available:
                newest = max(self.prefilling + self.decoding, key=_BY_ARRIVAL)
                self.remove(newest)
                self.add(newest)
                preempted.append(newest)
            if slot.pages:
                slot.pages.append(self.pool.allocate())
        return preempted

    def admit_while_pages_last(self) -> list[Slot]:
        """Slots start in order of arrival, except that one which waits for a shared prefix holds up nobody."""
        admitted = []
        for slot in self.waiting:
            if slot.leader in self.prefilling and len(slot.leader.shared) < slot.awaited_pages:
                continue
            # Until pages are released or a prompt advances, looking up its prefix again would find the same.
            state = (self.pool.releases, self._prefill_chunks)
            if self.running >= self._most_running or slot.refused_in_state == state:
                break
            hit = self.pool.longest_prefix(slot.request.cache_scope, slot.tokens, slot.reusable_tokens)
            slot.leader, slot.awaited_pages = self._find_leader(slot, hit)
            if slot.leader:
                continue
            if not self._start(slot, hit):
                slot.refused_in_state = state
                break
            admitted.append(slot)
        if admitted:
            self.waiting = [slot for slot in self.waiting if not slot.pages]
        return admitted

    def room_for_draft(self, slot: Slot) -> int:
        """So many tokens may follow its last. A draft gets a page only if every neighbour's next one is safe."""
        spare_pages = not self.waiting and self.pool.available >= 2 * self.running
        return min((len(slot.pages) + spare_pages) * PAGE_TOKENS, slot.final_length - 1) - len(slot.tokens)

    def make_room(self, slot: Slot, tokens: int) -> None:
        slot.pages += [self.pool.allocate() for _ in range(len(slot.pages), pages_for(len(slot.tokens) + tokens))]

    def forget_draft(self, slot: Slot) -> None:
        self._runner.truncate(slot.sequence, slot.computed)

    def advance_prefill(self, slot: Slot, tokens: int) -> None:
        self._prefill_chunks += 1
        slot.computed += tokens
        self.publish_full_pages(slot)

    def advance_decode(self, slot: Slot) -> None:
        slot.computed += 1
        if not slot.computed % PAGE_TOKENS:
            self.publish_full_pages(slot)

    def start_decoding(self, slot: Slot) -> None:
        self.prefilling.remove(slot)
        self.decoding.append(slot)

    def publish_full_pages(self, slot: Slot) -> None:
        if slot.request.cache_prompt:
            for index in range(len(slot.shared), slot.computed // PAGE_TOKENS):
                self.pool.publish(slot.request.cache_scope, slot.shared, slot.tokens, slot.pages[index], slot.sequence)

    def _find_leader(self, slot: Slot, hit: list[SharedPage]) -> tuple[Slot | None, int]:
        """Finds a prompt that is about to compute the page after `hit`, and how many pages the two have in common."""
        start, reusable = len(hit) * PAGE_TOKENS, slot.reusable_tokens
        if start + PAGE_TOKENS > reusable:
            return None, 0
        # Waiting for a prompt that it would be served well before costs more than computing the prefix twice.
        for other in self.prefilling[: self._place_among_prefills(len(slot.tokens) - start) + 1]:
            if len(other.shared) != len(hit) or (hit and other.shared[-1].prefix is not hit[-1].prefix):
                continue
            if not other.request.cache_prompt or other.request.cache_scope != slot.request.cache_scope:
                continue
            limit = min(reusable, len(other.tokens) - 1)  # the other's last token may wait for a slow grammar
            end = start + PAGE_TOKENS
            while end <= limit and other.tokens[end - PAGE_TOKENS : end] == slot.tokens[end - PAGE_TOKENS : end]:
                end += PAGE_TOKENS
            if end > start + PAGE_TOKENS:
                return other, end // PAGE_TOKENS - 1
        return None, 0

    def _start(self, slot: Slot, hit: list[SharedPage]) -> bool:
        if not self._fits(slot, hit):
            return False
        sequence = next(self._sequences)
        granted = self._runner.fork(sequence, hit[-1].sequence if hit else None, len(hit) * PAGE_TOKENS)
        if granted < len(hit) * PAGE_TOKENS:
            hit = hit[: granted // PAGE_TOKENS]
            if not self._fits(slot, hit):
                self._runner.drop(sequence)
                return False
            if granted % PAGE_TOKENS:
                self._runner.truncate(sequence, len(hit) * PAGE_TOKENS)
        self.pool.hold(hit)
        slot.sequence, slot.shared, slot.computed = sequence, hit, len(hit) * PAGE_TOKENS
        slot.pages = [shared.page for shared in hit]
        slot.pages += [self.pool.allocate() for _ in range(len(hit), pages_for(len(slot.tokens)))]
        self._join_prefills(slot)
        return True

    def _fits(self, slot: Slot, hit: list[SharedPage]) -> bool:
        spare = self.pool.available - pages_for(len(slot.tokens)) + sum(shared.references > 0 for shared in hit)
        # Without a next page for those that run, the newcomer would be preempted as soon as its prompt was paid for.
        return spare >= self.running or spare >= sum(other.may_grow for other in self.prefilling + self.decoding)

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
