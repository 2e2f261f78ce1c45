"""Drafts with an MTP head, which guesses from a token and the target's hidden state of the token before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from manyslot.slots.cache.retention import page_end
from manyslot.slots.drafts.drafter import DraftRunner, Guess, Hidden
from manyslot.slots.drafts.stamps import Stamps
from manyslot.slots.runner import PAGE_TOKENS, Span
from manyslot.slots.slot import Slot


@dataclass(slots=True)
class Trail:
    """What a head has heard of a slot since the last step that it missed."""

    first_page: int
    earlier_pages: list[int]  # those before it that hold the head's KV
    position: int  # of the next token that the head computes
    hidden: Hidden  # the rows that go with that token and those after it


class HeadDrafter:
    """This head has KV of its own, as Qwen3.5's does.

    The KV at a position comes from its token and the hidden state before it, so a page depends on no later token and
    can be shared. Hidden states that the head has missed are gone: it does not attend to their pages.
    """

    def __init__(self, runner: DraftRunner) -> None:
        self._runner, self._stamps = runner, Stamps()
        self._trails: dict[Slot, Trail] = {}
        self._last_hidden: dict[int, Hidden] = {}  # of each filled page, for the token after it
        self._guesses: dict[Slot, tuple[int, Hidden]] = {}

    def reads_hidden(self, is_prompt: bool) -> bool:
        return True

    def follow(self, hidden: Mapping[Slot, Hidden]) -> None:
        """Rows wait for the next draft's first pass, unless they end a page, which another request may soon share."""
        filling = {}
        for slot, rows in hidden.items():
            start = slot.computed - len(rows)
            if not self._has_heard(slot, start):
                self._trails[slot] = self._new_trail(slot, start, rows.shape[1])
            trail = self._trails[slot]
            trail.hidden = np.concatenate([trail.hidden, rows])
            if page_end(slot.computed) > start:
                filling[slot] = start
        if ends := {slot: slot.computed for slot in filling if self._trails[slot].position < slot.computed}:
            self._compute(ends, 0)
        for slot, start in filling.items():
            self._stamps.stamp(slot, start, slot.computed)
            for end in range(page_end(slot.computed), start, -PAGE_TOKENS):
                self._last_hidden[slot.pages[end // PAGE_TOKENS - 1]] = hidden[slot][end - 1 - start].copy()

    def backlog(self, slot: Slot) -> int | None:
        return 1 if self._has_heard(slot, slot.computed) else None  # what waits is too little to count

    def catch_up(self, slot: Slot, tokens: int) -> None:
        pass

    def propose(self, slots: Sequence[Slot], depth: int) -> Sequence[Guess]:
        if depth:
            spans = {slot: (len(slot.tokens) + depth - 1, [self._guesses[slot][0]]) for slot in slots}
            guesses, hidden = self._run(spans, [self._guesses[slot][1] for slot in slots], 1)
        else:
            guesses, hidden = self._compute({slot: len(slot.tokens) for slot in slots}, 1)
        self._guesses = last_guesses(slots, guesses, hidden)
        return guesses

    def forget(self, slot: Slot) -> None:
        self._trails.pop(slot, None)
        self._stamps.forget(slot)

    def _has_heard(self, slot: Slot, tokens: int) -> bool:
        trail = self._trails.get(slot)
        return trail is not None and trail.position - 1 + len(trail.hidden) == tokens

    def _new_trail(self, slot: Slot, start: int, width: int) -> Trail:
        """It begins at the start of a page. Zeros stand for the hidden states that are missing there."""
        first_page, hidden = start // PAGE_TOKENS, np.zeros((1 + start % PAGE_TOKENS, width), np.float32)
        filled = [index for index in range(first_page) if self._stamps.holds(slot, index)]
        if first_page - 1 in filled:
            hidden[0] = self._last_hidden[slot.pages[first_page - 1]]
        return Trail(first_page, [slot.pages[index] for index in filled], page_end(start), hidden)

    def _compute(self, ends: Mapping[Slot, int], logit_rows: int) -> tuple[list[Guess], Hidden]:
        """Computes each slot's own tokens up to its end."""
        spans, hidden = {}, []
        for slot, end in ends.items():
            trail = self._trails[slot]
            spans[slot] = trail.position, slot.tokens[trail.position : end]
            hidden.append(trail.hidden[: end - trail.position])
            trail.position, trail.hidden = end, trail.hidden[end - trail.position :].copy()
        return self._run(spans, hidden, logit_rows)

    def _run(
        self, spans: Mapping[Slot, tuple[int, Sequence[int]]], hidden: Sequence[Hidden], logit_rows: int
    ) -> tuple[list[Guess], Hidden]:
        """Each span is a first position and tokens."""
        plan, positions = [], list[int]()
        for slot, (start, tokens) in spans.items():
            trail = self._trails[slot]
            self._stamps.erase(slot, start, start + len(tokens))
            skipped = (trail.first_page - len(trail.earlier_pages)) * PAGE_TOKENS
            pages = trail.earlier_pages + slot.pages[trail.first_page :]
            plan.append(Span(slot.sequence, start - skipped, tokens, pages, logit_rows))
            positions += range(start, start + len(tokens))
        return self._runner.run(plan, np.concatenate(hidden), positions)


class AssistantDrafter:
    """This head only reads the target's KV, as Gemma 4's does. Every token of a draft has the position of the first."""

    def __init__(self, runner: DraftRunner) -> None:
        self._runner = runner
        self._heard: dict[Slot, tuple[int, Hidden]] = {}  # the last of so many tokens' hidden states
        self._guesses: dict[Slot, tuple[int, Hidden]] = {}

    def reads_hidden(self, is_prompt: bool) -> bool:
        return not is_prompt

    def follow(self, hidden: Mapping[Slot, Hidden]) -> None:
        self._heard |= {slot: (slot.computed, rows[-1:]) for slot, rows in hidden.items()}

    def backlog(self, slot: Slot) -> int | None:
        return 1 if slot in self._heard and self._heard[slot][0] == slot.computed else None

    def catch_up(self, slot: Slot, tokens: int) -> None:
        pass

    def propose(self, slots: Sequence[Slot], depth: int) -> Sequence[Guess]:
        given = [self._guesses[slot] if depth else (slot.tokens[-1], self._heard[slot][1]) for slot in slots]
        plan = [  # the last token has no KV yet
            Span(slot.sequence, slot.computed - 1, [token], slot.pages, 1, window_pages=slot.holdings.window_pages)
            for slot, (token, _) in zip(slots, given, strict=True)
        ]
        hidden = np.concatenate([rows for _, rows in given])
        guesses, hidden = self._runner.run(plan, hidden, [slot.computed for slot in slots])
        self._guesses = last_guesses(slots, guesses, hidden)
        return guesses

    def forget(self, slot: Slot) -> None:
        self._heard.pop(slot, None)


def last_guesses(slots: Sequence[Slot], guesses: Sequence[Guess], hidden: Hidden) -> dict[Slot, tuple[int, Hidden]]:
    """A draft goes on from each guess and the head's own hidden state."""
    return {slot: (guesses[row].token, hidden[row : row + 1]) for row, slot in enumerate(slots)}
