"""Drafts with a whole smaller model. It needs only tokens, so it computes nothing until a draft is wanted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from manyslot.slots.cache.retention import REWRITTEN_TOKENS, page_end
from manyslot.slots.drafts.drafter import DraftRunner, Guess, Hidden
from manyslot.slots.drafts.stamps import Stamps
from manyslot.slots.runner import NO_STATE, PAGE_TOKENS, Span
from manyslot.slots.slot import Slot


@dataclass(slots=True)
class Progress:
    computed: int = 0
    guessed: list[int] = field(default_factory=list)  # after those; all but the last have been computed too
    state: int = NO_STATE


class ModelDrafter:
    """A recurrent draft model has a few states of its own. Those that no slot needs are snapshots of prompts' ends."""

    def __init__(self, runner: DraftRunner) -> None:
        self._runner, self._stamps = runner, Stamps()
        self._progress: dict[Slot, Progress] = {}
        self._snapshots: dict[int, int] = {}  # states by their prefix's hash, least recently used first

    def reads_hidden(self, is_prompt: bool) -> bool:
        return False

    def follow(self, hidden: Mapping[Slot, Hidden]) -> None:
        pass

    def backlog(self, slot: Slot) -> int | None:
        if not (progress := self._progress.get(slot) or self._start(slot)):
            return None
        start = progress.computed
        for guessed, token in zip(progress.guessed[:-1], slot.tokens[start:-1], strict=False):
            if guessed != token:
                break
            progress.computed += 1
        progress.guessed.clear()
        self._stamps.stamp(slot, start, progress.computed)
        if not self._runner.states:
            progress.computed = max(progress.computed, self._filled_pages(slot, progress.computed) * PAGE_TOKENS)
        return len(slot.tokens) - progress.computed

    def catch_up(self, slot: Slot, tokens: int) -> None:
        self._compute({slot: min(self._progress[slot].computed + tokens, len(slot.tokens) - 1)}, logit_rows=0)

    def propose(self, slots: Sequence[Slot], depth: int) -> Sequence[Guess]:
        if depth:
            guesses, _ = self._runner.run([self._last_guess(slot) for slot in slots])
        else:
            guesses = self._compute({slot: len(slot.tokens) for slot in slots}, logit_rows=1)
        for slot, guess in zip(slots, guesses, strict=True):
            self._progress[slot].guessed.append(guess.token)
        return guesses

    def forget(self, slot: Slot) -> None:
        self._progress.pop(slot, None)
        self._stamps.forget(slot)

    def _filled_pages(self, slot: Slot, computed: int) -> int:
        """Returns how many of the slot's pages are filled, given that its first so many tokens are."""
        later = range(computed // PAGE_TOKENS, slot.computed // PAGE_TOKENS)
        return later.start + len(list(takewhile(lambda index: self._stamps.holds(slot, index), later)))

    def _start(self, slot: Slot) -> Progress | None:
        progress = Progress()
        if states := self._runner.states:
            hashes = {self._stamps.hash_of(slot, pages): pages for pages in range(self._filled_pages(slot, 0) + 1)}
            if (origin := max(hashes.keys() & self._snapshots, key=hashes.__getitem__, default=None)) is not None:
                source = self._snapshots[origin] = self._snapshots.pop(origin)
                progress.computed = hashes[origin] * PAGE_TOKENS
            progress.state = self._spare_state()  # may evict the origin, whose state stays intact until a run
            if progress.state == NO_STATE:
                return None
            if progress.computed and source != progress.state:
                states.copy(source, progress.state)
        self._progress[slot] = progress
        return progress

    def _spare_state(self, planned: Sequence[int] = ()) -> int:
        """The lowest comes first, since a runner commits memory up to the highest ever used."""
        assert self._runner.states
        used = {*planned, *self._snapshots.values(), *(progress.state for progress in self._progress.values())}
        if free := set(range(self._runner.states.count)) - used:
            return min(free)
        return self._snapshots.pop(next(iter(self._snapshots))) if self._snapshots else NO_STATE

    def _compute(self, ends: Mapping[Slot, int], logit_rows: int) -> list[Guess]:
        """Computes each slot's own tokens up to its end."""
        plan: list[Span] = []
        for slot, end in ends.items():
            start, state = self._progress[slot].computed, self._progress[slot].state
            self._stamps.erase(slot, start, end)
            span = Span(slot.sequence, start, slot.tokens[start:end], slot.pages, logit_rows, state=state)
            stop = page_end(len(slot.request.tokens) - REWRITTEN_TOKENS)
            if state != NO_STATE and slot.request.cache_prompt and start < stop <= end:
                spare = self._spare_state([each for other in plan for _, each in other.snapshots])
                span = span._replace(snapshots=[] if spare == NO_STATE else [(stop, spare)])
            plan.append(span)
        guesses, _ = self._runner.run(plan)
        for (slot, end), span in zip(ends.items(), plan, strict=True):
            self._progress[slot].computed = end
            self._stamps.stamp(slot, span.first_position, end)
            self._snapshots |= {self._stamps.hash_of(slot, at // PAGE_TOKENS): state for at, state in span.snapshots}
        return guesses

    def _last_guess(self, slot: Slot) -> Span:
        progress = self._progress[slot]
        position = progress.computed + len(progress.guessed) - 1
        self._stamps.erase(slot, position, position + 1)
        return Span(
            slot.sequence, position, progress.guessed[-1:], slot.pages, 1, state=progress.state, tentative_tokens=1
        )
