"""Allots window pages and recurrent states, and caches them as snapshots at the ends of shared pages."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count, islice

from manyslot.slots.cache.page_pool import Prefix, SharedPage, pages_for
from manyslot.slots.cache.retention import REWRITTEN_TOKENS, Retention, Snapshot, Trail, page_end
from manyslot.slots.cache.stock import Stock
from manyslot.slots.events import Shortage
from manyslot.slots.request import Request
from manyslot.slots.runner import DUMMY_PAGE, NO_STATE, PAGE_TOKENS, Runner, Span

QUESTION_TOKENS = 256  # a long prompt often comes again with another ending, as a document does with another question
LONG_SYSTEM_TOKENS = 4096


def window_indices(pages: int, window_tokens: int) -> range:
    """Returns which of a sequence's first so many pages the token after them can see."""
    return range(max(pages * PAGE_TOKENS + 1 - window_tokens, 0) // PAGE_TOKENS, pages) if window_tokens else range(0)


@dataclass(eq=False, slots=True, kw_only=True)
class PrefixSnapshot(Snapshot):
    """What a sequence needs beside the pages of `prefix`, to go on from their end."""

    prefix: Prefix
    window_pages: Sequence[int]
    states: Sequence[int]  # one, if the model has any


@dataclass(eq=False, slots=True)
class Holdings:
    """A slot's window pages and state, and where it should leave snapshots."""

    prompt_tokens: int = 0
    leaves_snapshots: bool = False
    marks: dict[int, bool] = field(default_factory=dict)  # where to keep one, and whether others wait for it there

    # While it runs.
    trail: Trail[PrefixSnapshot] = field(default_factory=Trail)
    chain: Sequence[SharedPage] = ()  # the slot's own, which grows
    computed: int = 0  # when the cache last heard of it
    window_pages: list[int] = field(default_factory=list)
    released_pages: int = 0  # the first so many of them are DUMMY_PAGE
    state: int = NO_STATE
    planned: Sequence[tuple[int, int]] = ()  # the snapshots of its span in this step


class SnapshotCache:
    """Running sequences come first: they evict any snapshot. What snapshots alone hold stays within `most_bytes`."""

    def __init__(self, runner: Runner, most_bytes: int, most_per_request: int) -> None:
        windows, states = runner.windows, runner.states
        self._state_pool, self.window_tokens = states, windows.window_tokens if windows else 0
        self._most_bytes, self._most_per_request = most_bytes, most_per_request
        self.windows = Stock(range(DUMMY_PAGE + 1, windows.pages), windows.page_bytes) if windows else Stock()
        self.states = Stock(range(states.count), states.layers * states.layer_bytes) if states else Stock()
        self.snapshots: dict[Prefix, PrefixSnapshot] = {}
        self.window_page_of: dict[Prefix, int] = {}  # for as long as anybody holds the page
        self._prefix_of: dict[int, Prefix] = {}
        self._retention: Retention[PrefixSnapshot] = Retention()

    @property
    def cached_bytes(self) -> int:
        return self.windows.cached_bytes + self.states.cached_bytes

    def holdings_for(self, request: Request) -> Holdings:
        tokens = request.tokens
        ends = list(islice(compress(count(), map(request.message_ends.__contains__, tokens)), 3))
        # The system prompt is the first message, or the second after one of the template's own, as in gpt-oss.
        system = ends[:1] + ends[1:-1]
        if len(ends) > 1 and (end := next((end for end in system if end >= LONG_SYSTEM_TOKENS), 0)):
            system += [end * 2 // 3, end * 5 // 6, end - QUESTION_TOKENS]  # agents name their folder late in theirs
        question = len(tokens) - QUESTION_TOKENS if len(tokens) > 4 * QUESTION_TOKENS else 0
        marks = dict.fromkeys(map(page_end, (*system, question, len(tokens) - REWRITTEN_TOKENS)), False)
        return Holdings(len(tokens), request.cache_prompt and self._most_per_request > 0, marks)

    def longest_hit(self, chain: list[SharedPage]) -> list[SharedPage]:
        """Returns the longest start of `chain` whose state and last window are still cached."""
        first_missing = len(chain)  # every page from here to the end that is tried has its window page
        for pages in range(len(chain), 0, -1):
            if self.states.size:
                if chain[pages - 1].prefix in self.snapshots:
                    return chain[:pages]
                continue
            first_missing, oldest = min(first_missing, pages), window_indices(pages, self.window_tokens).start
            while first_missing > oldest and chain[first_missing - 1].prefix in self.window_page_of:
                first_missing -= 1
            if first_missing <= oldest:
                return chain[:pages]
        return []

    def window_of(self, hit: Sequence[SharedPage]) -> list[int]:
        return [self.window_page_of[hit[index].prefix] for index in window_indices(len(hit), self.window_tokens)]

    def shortage(self, hit: list[SharedPage], tokens: int, running: Iterable[tuple[Holdings, int]]) -> Shortage | None:
        """A newcomer of so many tokens needs a state, and a window once the others have reached theirs."""
        if self.states.size and not self.states.available:
            return Shortage.STATES
        if not self.window_tokens:
            return None
        most_pages = pages_for(self.window_tokens - 1) + 1
        owed = sum(
            max(min(pages_for(reach), most_pages) - len(held.window_pages) + held.released_pages, 0)
            for held, reach in running
        )
        last_window = hit[window_indices(tokens // PAGE_TOKENS, self.window_tokens).start :]
        in_use = sum(self.window_page_of[shared.prefix] in self.windows.users for shared in last_window)
        fits = self.windows.available >= owed + min(pages_for(tokens), most_pages) - in_use
        return None if fits else Shortage.WINDOW_PAGES

    def start(self, held: Holdings, hit: list[SharedPage]) -> None:
        window = self.window_of(hit)
        self.windows.users.update(window)
        held.trail, held.chain, held.computed = Trail(), hit, len(hit) * PAGE_TOKENS
        held.released_pages = len(hit) - len(window) if self.window_tokens else 0
        held.window_pages = [DUMMY_PAGE] * held.released_pages + window
        if origin := self.snapshots.get(hit[-1].prefix) if hit else None:
            self._go_on_from(held, origin)
        if self._state_pool:
            held.state = self._allocate(self.states)  # may evict the origin, whose state stays intact until a run
            if origin and origin.states[0] != held.state:
                self._state_pool.copy(origin.states[0], held.state)

    def _go_on_from(self, held: Holdings, origin: PrefixSnapshot) -> None:
        self._retention.order.move_to_end(origin)
        held.trail.start_from(origin)
        origin.is_shared |= origin.trail.is_running
        if held.trail.origin and not origin.is_kept:
            # Templates keep the thoughts between tool calls, then drop all since the user's last message.
            prompt_ends = (each for each in reversed(origin.trail.snapshots) if each.is_kept)
            held.trail.anchor = origin.trail.anchor or next(prompt_ends, None)
        if origin.tokens >= (prompt_end := page_end(held.prompt_tokens - REWRITTEN_TOKENS)):
            held.trail.origin = None  # it will leave no later one in its prompt, so the earlier ones stay of use
            origin.is_kept |= origin.tokens == prompt_end

    def cover(self, held: Holdings, tokens: int) -> None:
        """Adds window pages up to so many tokens. The caller has seen that they are available."""
        if self.window_tokens:
            held.window_pages += [
                self._allocate(self.windows) for _ in range(len(held.window_pages), pages_for(tokens))
            ]

    def complete(self, held: Holdings, span: Span, drafted_tokens: int) -> Span:
        """Names the span's window pages and states."""
        if not self._state_pool:
            return span._replace(window_pages=held.window_pages)
        stops = self._stops(held, span.first_position, span.first_position + len(span.tokens) - drafted_tokens)
        held.planned = sorted((stop, state) for stop in stops if (state := self._snapshot_state(held)) != NO_STATE)
        return span._replace(
            window_pages=held.window_pages, state=held.state, snapshots=held.planned, tentative_tokens=drafted_tokens
        )

    def _stops(self, held: Holdings, start: int, end: int) -> list[int]:
        """Returns where to take snapshots between two positions, the most useful first."""
        if not held.leaves_snapshots or page_end(end) <= start:
            return []
        stops = {page_end(end), *(mark for mark in held.marks if start < mark <= end)}
        return sorted(stops, key=lambda stop: (held.marks.get(stop, False), stop in held.marks, stop), reverse=True)

    def advance(self, held: Holdings, computed: int) -> None:
        """Follows a step's span, once its full pages are in `held.chain`."""
        self._publish_window(held)
        if not self._state_pool:
            held.planned = sorted((stop, NO_STATE) for stop in self._stops(held, held.computed, computed))
        for stop, state in held.planned:
            self._attach(held, stop, state)
        held.planned = ()
        if held.trail.snapshots:  # a reply's last tokens may be rewritten too, so one stays a little past the next
            replacing = min(held.trail.snapshots[-1].tokens, page_end(computed - REWRITTEN_TOKENS))
            for snapshot in held.trail.replaced_by(replacing):
                self._drop(snapshot)
        self._slide(held, computed)

    def advance_stored(self, held: Holdings, computed: int, has_window_page: bool) -> None:
        """Follows a page from a slot file, which holds only the window pages of its snapshots."""
        if self.window_tokens and not has_window_page:
            index = computed // PAGE_TOKENS - 1
            self._release_pages(self.windows.users, held.window_pages[index : index + 1])
            held.window_pages[index : index + 1] = [DUMMY_PAGE]
        self._publish_window(held)
        self._slide(held, computed)

    def take_stored(self, held: Holdings, is_kept: bool) -> None:
        """Takes a snapshot of what a slot file has put into the slot's own state and window."""
        if not held.leaves_snapshots:
            return
        if is_kept:
            held.marks.setdefault(held.computed, False)
        elif not held.marks.get(held.computed):  # the file's tokens end with a reply, though they came as a prompt
            held.marks.pop(held.computed, None)
        state = NO_STATE
        if self._state_pool:
            if (state := self._snapshot_state(held)) == NO_STATE:
                return
            self._state_pool.copy(held.state, state)
        self._attach(held, held.computed, state)
        self._trim()

    def stop(self, held: Holdings, computed: int) -> None:
        """Releases what a slot holds. Its snapshots stay cached."""
        self._release_pages(self.windows.users, held.window_pages[held.released_pages :])
        self.states.release(self.states.users, [held.state] if self._state_pool else [])
        self.states.release(self.states.keepers, [state for _, state in held.planned])
        held.window_pages, held.state, held.planned, held.chain = [], NO_STATE, (), ()
        held.trail.only_warms &= computed <= held.prompt_tokens
        held.trail.end()
        self._trim()

    def pin(self, window_pages: Sequence[int], states: Sequence[int]) -> None:
        self.windows.users.update(window_pages)
        self.states.users.update(states)

    def unpin(self, window_pages: Sequence[int], states: Sequence[int]) -> None:
        self._release_pages(self.windows.users, window_pages)
        self.states.release(self.states.users, states)
        self._trim()

    def forget(self, prefix: Prefix) -> None:
        """Follows the eviction of a prefix's last page."""
        if snapshot := self.snapshots.get(prefix):
            self._drop(snapshot)

    def _publish_window(self, held: Holdings) -> None:
        """A prefix has one window page. A sequence that has computed it again swaps its own for that one."""
        for index in range(held.computed // PAGE_TOKENS, len(held.chain) if self.window_tokens else 0):
            prefix, own = held.chain[index].prefix, held.window_pages[index]
            if own == DUMMY_PAGE:
                continue
            page = held.window_pages[index] = self.window_page_of.setdefault(prefix, own)
            self._prefix_of[page] = prefix
            self.windows.users[page] += 1
            self._release_pages(self.windows.users, [own])

    def _slide(self, held: Holdings, computed: int) -> None:
        """Releases the pages behind the window of the last full page."""
        oldest = window_indices(computed // PAGE_TOKENS, self.window_tokens).start
        passed = held.window_pages[held.released_pages : oldest]
        self._release_pages(self.windows.users, passed)
        held.window_pages[held.released_pages : oldest] = [DUMMY_PAGE] * len(passed)
        held.released_pages, held.computed = oldest, computed
        self._trim()

    def _attach(self, held: Holdings, tokens: int, state: int) -> None:
        chain, trail = held.chain[: tokens // PAGE_TOKENS], held.trail
        snapshot = PrefixSnapshot(
            trail=trail,
            tokens=tokens,
            is_kept=tokens in held.marks,
            is_shared=held.marks.get(tokens, False),
            prefix=chain[-1].prefix,
            window_pages=self.window_of(chain),
            states=[state] if self._state_pool else [],
        )
        self.windows.keepers.update(snapshot.window_pages)
        if twin := self.snapshots.get(snapshot.prefix):
            snapshot.is_kept |= twin.is_kept or not twin.trail.is_running
            snapshot.is_shared |= twin.is_shared
            self._drop(twin)
        self.snapshots[snapshot.prefix] = snapshot
        self._retention.outdate_origin(trail)
        self._retention.add(snapshot)
        if len(trail.snapshots) > self._most_per_request:
            self._drop(min(trail.snapshots, key=lambda each: (each.is_shared, each.is_kept)))

    def _snapshot_state(self, held: Holdings) -> int:
        """Returns NO_STATE if there is no room for one."""
        while not self.states.free or self.cached_bytes + self.states.item_bytes > self._most_bytes:
            victim = self._victim(self.states)
            if not victim or victim.is_shared or victim.trail.is_running:
                victim = next(iter(held.trail.replaced_by(held.computed + 1)), victim)
            if not victim:
                return NO_STATE
            self._drop(victim)
        return self.states.allocate(self.states.keepers)

    def _allocate(self, stock: Stock) -> int:
        while not stock.free:
            victim = self._victim(stock)
            assert victim
            self._drop(victim)
        return stock.allocate(stock.users)

    def _trim(self) -> None:
        while self.cached_bytes > self._most_bytes and (victim := self._victim(self.states, self.windows)):
            self._drop(victim)

    def _victim(self, *stocks: Stock) -> PrefixSnapshot | None:
        """Picks among those that keep something unused in `stocks`. Shared ones are spared, up to half of all."""
        order = self._retention.order
        candidates = (each for each in order if any(self._keeps_unused(each, stock) for stock in stocks))
        oldest = next(candidates, None)
        if not oldest or not oldest.is_shared:
            return oldest
        return next((each for each in islice(candidates, len(order) // 2) if not each.is_shared), oldest)

    def _keeps_unused(self, snapshot: PrefixSnapshot, stock: Stock) -> bool:
        numbers = snapshot.states if stock is self.states else snapshot.window_pages
        return any(number not in stock.users for number in numbers)

    def _drop(self, snapshot: PrefixSnapshot) -> None:
        del self.snapshots[snapshot.prefix]
        self._retention.remove(snapshot)
        self._release_pages(self.windows.keepers, snapshot.window_pages)
        self.states.release(self.states.keepers, snapshot.states)

    def _release_pages(self, holders: Counter[int], pages: Sequence[int]) -> None:
        for page in self.windows.release(holders, [page for page in pages if page != DUMMY_PAGE]):
            if prefix := self._prefix_of.pop(page, None):
                del self.window_page_of[prefix]
